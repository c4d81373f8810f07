//! Links within one host: `unix:` and `shm:`.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use oncewire::*;

use crate::support::*;

const SCHEMES: [&str; 2] = ["unix", "shm"];

fn at(scheme: &str, dir: &Path) -> String {
    format!("{scheme}:{}", dir.join("link").display())
}

#[test]
fn ops_of_every_size_flow_both_ways_however_the_nodes_wait() {
    for (scheme, idle) in SCHEMES.into_iter().flat_map(|scheme| {
        [Idle::Block, Idle::Adaptive, Idle::SpinThenBlock(Duration::from_micros(5))]
            .map(|idle| (scheme, idle))
    }) {
        let dir = tempfile::tempdir().unwrap();
        // A heartbeat would make up for a wake-up that is lost.
        let builder = |name| Node::builder(name).idle(idle).timeout(Duration::from_secs(3600));
        let near = builder("near").listen(at(scheme, dir.path())).spawn().unwrap();
        let far = builder("far").connect(at(scheme, dir.path())).spawn().unwrap();
        for (from, to) in [(&near, &far), (&far, &near)] {
            let (name, store) = (from.name(), Store::default());
            let mut ops = from.producer(name, Ring::memory(16 * MIB).unwrap()).unwrap();
            let consumer = to.consumer("c").from(name).run(store.clone()).unwrap();
            for count in [1; 500].into_iter().chain([100_000]) {
                consumer.wait(name, append(&mut ops, count), LONG).unwrap();
            }
            store.assert_holds(name, 100_500);
            let large = ops.append(&vec![7; 5 * MIB as usize]).unwrap();
            ops.wait(large, Until::Committed, LONG).unwrap();
        }
        assert_eq!(near.peers()[0].address, at(scheme, dir.path()));
    }
}

#[test]
fn a_listener_serves_more_links_than_it_polls() {
    let dir = tempfile::tempdir().unwrap();
    let builder = |name: &str| Node::builder(name).timeout(Duration::from_secs(3600));
    let hub = builder("hub").listen(at("shm", dir.path())).spawn().unwrap();
    let (store, names) = (Store::default(), Vec::from_iter((0..20).map(|it| format!("p{it}"))));
    let consumer = hub.consumer("c").run(store.clone()).unwrap();
    std::thread::scope(|scope| {
        for name in &names {
            scope.spawn(|| {
                let node = builder(name).connect(at("shm", dir.path())).spawn().unwrap();
                let mut ops = producer(&node, name);
                (0..100).for_each(|_| consumer.wait(name, append(&mut ops, 10), LONG).unwrap());
            });
        }
    });
    names.iter().for_each(|name| store.assert_holds(name, 1000));
}

#[test]
fn a_node_dials_until_its_peer_listens_and_again_after_that_has_gone() {
    for scheme in SCHEMES {
        let (dir, store) = (tempfile::tempdir().unwrap(), Store::default());
        let far = Node::builder("far").connect(at(scheme, dir.path())).spawn().unwrap();
        let consumer = far.consumer("c").run(store.clone()).unwrap();
        told(&far, "no such socket");
        for _ in 0..3 {
            let near = Node::builder("near").listen(at(scheme, dir.path())).spawn().unwrap();
            let ring = Ring::open(dir.path().join("ring"), MIB).unwrap();
            let mut ops = near.producer("p", ring).unwrap();
            consumer.wait("p", append(&mut ops, 100), LONG).unwrap();
        }
        store.assert_holds("p", 300);
        assert!(!dir.path().join("link").exists());
    }
}

#[test]
fn only_a_socket_that_nobody_listens_on_is_replaced() {
    for scheme in SCHEMES {
        let dir = tempfile::tempdir().unwrap();
        let (path, listen) =
            (dir.path().join("link"), || Node::builder("n").listen(at(scheme, dir.path())).spawn());
        let refusal = || listen().unwrap_err().to_string();
        fs::write(&path, "precious").unwrap();
        assert!(refusal().contains("not a socket"));
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        fs::remove_file(&path).unwrap();

        let other = UnixListener::bind(&path).unwrap();
        assert!(refusal().contains("another program"));
        drop(other);
        let _node = listen().unwrap();
        assert!(refusal().contains("another node"));
    }
}

#[test]
fn a_caller_of_the_wrong_kind_or_a_path_that_is_too_long_is_explained() {
    let dir = tempfile::tempdir().unwrap();
    let _near = Node::builder("near").listen(at("unix", dir.path())).spawn().unwrap();
    let far = Node::builder("far").connect(at("shm", dir.path())).spawn().unwrap();
    told(&far, "give both ends unix:, or both shm:");
    let error = far.connect(format!("unix:{}", "x".repeat(108))).unwrap_err();
    assert!(error.to_string().contains("at most 107 bytes"), "{error}");
}

#[test]
fn rules_hold_on_a_local_link() {
    for scheme in SCHEMES {
        let dir = tempfile::tempdir().unwrap();
        let near = Node::builder("near").authorise(|peer, _| peer == "friend");
        let near = near.listen(at(scheme, dir.path())).spawn().unwrap();
        let [_friend, stranger] = ["friend", "stranger"]
            .map(|name| Node::builder(name).connect(at(scheme, dir.path())).spawn().unwrap());
        told(&stranger, "may not link");
        eventually(|| near.peers().iter().map(|peer| &peer.name).eq(["friend"]));
    }
}
