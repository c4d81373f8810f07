//! The suite that every arbiter passes. `connect` gives a new client of one empty store at each call.

use std::thread;
use std::time::Duration;

use oncewire::replica::{Arbiter, Replica, Set};
use oncewire::{MIB, Node, Ring, Seq, Until};

use crate::{LONG, eventually};

pub fn conforms<A: Arbiter>(connect: impl Fn() -> A + Sync) {
    compares_before_it_sets(&connect);
    keeps_any_name_and_any_bytes_apart(&connect);
    lets_one_of_several_rivals_win(&connect);
    sees_a_set_through_a_takeover(&connect);
}

fn compares_before_it_sets<A: Arbiter>(connect: impl Fn() -> A) {
    let (mut one, mut other) = (connect(), connect());
    assert_eq!(one.read("s").unwrap(), None);
    assert!(!one.compare_and_set("s", Some(b"0"), b"1").unwrap());
    assert!(one.compare_and_set("s", None, b"1").unwrap());
    assert!(!other.compare_and_set("s", None, b"2").unwrap());
    assert!(!other.compare_and_set("s", Some(b"0"), b"2").unwrap());
    assert_eq!(other.read("s").unwrap().unwrap(), b"1");
    assert!(other.compare_and_set("s", Some(b"1"), b"2").unwrap());
    assert_eq!(one.read("s").unwrap().unwrap(), b"2");
}

fn keeps_any_name_and_any_bytes_apart<A: Arbiter>(connect: impl Fn() -> A) {
    let (mut arbiter, long) = (connect(), "n".repeat(255));
    let names =
        ["a", "A", "a/", "a/b", "a ", "'; DROP TABLE oncewire_replicas; --", "%_\"é\\", &long];
    let record = |number: usize| Vec::from_iter((0..16 << 10).map(|at| (at + number) as u8));
    for (number, name) in names.iter().enumerate() {
        assert!(arbiter.compare_and_set(name, None, &record(number)).unwrap(), "{name}");
    }
    for (number, name) in names.iter().enumerate() {
        assert!(arbiter.read(name).unwrap() == Some(record(number)), "{name}");
    }
}

/// Every rise of a counter is made by just one of them.
fn lets_one_of_several_rivals_win<A: Arbiter>(connect: impl Fn() -> A + Sync) {
    const GOAL: u8 = 60;
    let rival = || {
        let (mut arbiter, mut wins) = (connect(), Vec::new());
        loop {
            // An error leaves the outcome open, so it is no win.
            let Ok(old) = arbiter.read("counter") else { continue };
            let new = old.as_ref().map_or(1, |old| old[0] + 1);
            if new > GOAL {
                return wins;
            }
            if arbiter.compare_and_set("counter", old.as_deref(), &[new]).unwrap_or(false) {
                wins.push(new);
            }
        }
    };
    let mut wins = thread::scope(|scope| {
        Vec::from_iter(
            [(); 4].map(|()| scope.spawn(rival)).into_iter().flat_map(|it| it.join().unwrap()),
        )
    });
    wins.sort_unstable();
    assert!(wins.len() > usize::from(GOAL / 2) && wins.is_sorted_by(|a, b| a < b), "{wins:?}");
}

fn sees_a_set_through_a_takeover<A: Arbiter>(connect: impl Fn() -> A) {
    let nodes =
        ["a", "b", "c"].map(|name| Node::builder(name).listen("127.0.0.1:0").spawn().unwrap());
    let members = nodes.each_ref().map(|node| (node.name().to_owned(), node.local_addrs()[0]));
    let mut running = Vec::from_iter(nodes.map(|node| {
        let builder = node.replica("ledger", Ring::memory(MIB).unwrap()).members(members.clone());
        (builder.arbiter(connect()).join().unwrap(), node)
    }));
    let mut set = Set::new("ledger", connect()).unwrap();
    let leading = |running: &[(Replica, Node)]| {
        running.iter().position(|(it, _)| it.lead(Duration::ZERO).is_ok())
    };
    eventually(|| set.status().is_ok_and(|status| status.survives_loss));
    for seq in [Seq(1), Seq(2)] {
        eventually(|| leading(&running).is_some());
        let (replica, node) = running.remove(leading(&running).unwrap());
        let mut leader = replica.lead(LONG).unwrap();
        assert_eq!(leader.append("op").unwrap(), seq);
        leader.wait(seq, Until::Released, LONG).unwrap();
        assert_eq!(set.status().unwrap().leader.unwrap(), node.name());
    }
}
