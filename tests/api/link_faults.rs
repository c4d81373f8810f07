//! Networks that lose, change and delay bytes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncewire::*;

use crate::proxy::Proxy;
use crate::support::*;

#[test]
fn bytes_that_are_flipped_cut_or_replayed_drop_the_link_and_nothing_wrong_is_committed() {
    let near = Node::builder("near")
        .listen("127.0.0.1:0")
        .timeout(Duration::from_millis(500))
        .spawn()
        .unwrap();
    let (rng, faults) =
        (Mutex::new(fastrand::Rng::with_seed(1)), Arc::new([const { AtomicUsize::new(0) }; 4]));
    let counts = faults.clone();
    let proxy = Proxy::start(address(&near), move |_, chunk| {
        let mut rng = rng.lock().unwrap();
        let (fault, at) = (rng.usize(..100), rng.usize(..chunk.len().max(1)));
        counts.get(fault).filter(|_| !chunk.is_empty()).is_none_or(|count| {
            count.fetch_add(1, Ordering::SeqCst);
            match fault {
                0 => chunk[at] ^= 1 << rng.u8(..8),
                1 => drop(chunk.drain(at..rng.usize(at + 1..=chunk.len()))),
                2 => chunk.extend_from_within(..),
                _ => chunk.truncate(at),
            }
            fault != 3
        })
    });
    let far = Node::builder("far")
        .connect(proxy.address)
        .timeout(Duration::from_millis(500))
        .spawn()
        .unwrap();
    let (mut producer, store) =
        (near.producer("p", Ring::memory(64 * KIB).unwrap()).unwrap(), Store::default());
    far.consumer("c").run(store.clone()).unwrap();
    while faults.iter().any(|count| count.load(Ordering::SeqCst) < 15) {
        append(&mut producer, 1000);
    }
    producer.wait(producer.appended(), Until::Durable, LONG).unwrap();
    store.assert_holds("p", producer.appended().0);
    told(&far, "failed its checksum");
}

/// A proxy whose first connection swallows everything, its end included, once the flag is set.
fn black_hole(target: &Node) -> (Proxy, Arc<AtomicBool>) {
    let is_open = Arc::new(AtomicBool::new(false));
    let flag = is_open.clone();
    let proxy = Proxy::start(address(target), move |connection, chunk| {
        let is_swallowed = connection == 0 && flag.load(Ordering::SeqCst);
        let is_end = chunk.is_empty();
        chunk.retain(|_| !is_swallowed);
        !(is_swallowed && is_end)
    });
    (proxy, is_open)
}

#[test]
fn traffic_that_vanishes_is_noticed_by_heartbeat_and_the_redial_replaces_the_old_link() {
    // This end would take an hour to notice by itself.
    let near = Node::builder("near").listen("127.0.0.1:0").timeout(60 * LONG).spawn().unwrap();
    let ((proxy, swallows), mut producer, store) =
        (black_hole(&near), producer(&near, "p"), Store::default());
    let far = Node::builder("far")
        .connect(proxy.address)
        .timeout(Duration::from_secs(2))
        .spawn()
        .unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    consumer.wait("p", append(&mut producer, 100), LONG).unwrap();
    swallows.store(true, Ordering::SeqCst);
    consumer.wait("p", append(&mut producer, 100), LONG).unwrap();
    store.assert_holds("p", 200);
    assert!(matches!(told(&far, "is down"), Event::LinkDown { error: LinkError::Silent(_), .. }));
    told(&near, "replaces it");
    assert_eq!(near.peers().len(), 1);
}

#[test]
fn a_restarted_peer_takes_the_place_of_its_dead_link_without_waiting_for_the_timeout() {
    let near = Node::builder("near").listen("127.0.0.1:0").timeout(60 * LONG).spawn().unwrap();
    let ((proxy, swallows), mut producer, store) =
        (black_hole(&near), producer(&near, "p"), Store::default());
    for _ in 0..2 {
        let far = Node::builder("far").connect(proxy.address).spawn().unwrap();
        far.consumer("c")
            .run(store.clone())
            .unwrap()
            .wait("p", append(&mut producer, 100), LONG)
            .unwrap();
        swallows.store(true, Ordering::SeqCst);
    }
    store.assert_holds("p", 200);
}

#[test]
fn a_huge_op_and_a_backlog_on_a_slow_link_cause_no_false_disconnect() {
    let timeout = Duration::from_secs(2);
    let near = Node::builder("near").listen("127.0.0.1:0").timeout(timeout).spawn().unwrap();
    // At 1 MiB a second, the one op takes two timeouts, and no heartbeat can pass it.
    let proxy = Proxy::start(address(&near), |_, chunk| {
        std::thread::sleep(Duration::from_secs(1).mul_f64(chunk.len() as f64 / MIB as f64));
        true
    });
    let far = Node::builder("far").connect(proxy.address).timeout(timeout).spawn().unwrap();
    let (mut producer, store) =
        (near.producer("p", Ring::memory(16 * MIB).unwrap()).unwrap(), Store::default());
    producer.append(&vec![7; 4 << 20]).unwrap();
    let last = append(&mut producer, 40_000);
    far.consumer("c").run(store.clone()).unwrap().wait("p", last, LONG).unwrap();
    assert_eq!(store.of("p").len(), 40_001);
    for node in [&near, &far] {
        assert!(matches!(events_so_far(node)[..], [Event::LinkUp { .. }]));
    }
}

#[test]
fn callers_that_send_garbage_or_nothing_are_dropped_while_a_good_link_goes_on() {
    let near = Node::builder("near")
        .listen("127.0.0.1:0")
        .timeout(Duration::from_secs(1))
        .spawn()
        .unwrap();
    let (far, mut producer) = (dialler("far", &near), producer(&near, "p"));
    let consumer = far.consumer("c").run(Store::default()).unwrap();
    let cases = [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "does not speak"),
        (b"oncewire01234567890123456789", "checksum"),
        (b"once", "no sign"),
    ];
    for (bytes, reason) in cases {
        let mut caller = TcpStream::connect(address(&near)).unwrap();
        caller.write_all(bytes).unwrap();
        told(&near, reason);
        let _ = caller.read_to_end(&mut Vec::new());
        consumer.wait("p", append(&mut producer, 10), LONG).unwrap();
    }
}
