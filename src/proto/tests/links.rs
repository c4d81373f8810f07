use std::sync::Arc;
use std::time::Duration;

use super::pair::{End, LATENCY, Pair, TIMEOUT, identity, name};
use super::ports::FakeConsumer;
use crate::base::time::Now;
use crate::log::Ring;
use crate::proto::connection::Liveness;
use crate::proto::{Action, Authorise, Identity, Origin};
use crate::wire::{Hello, Message};

#[test]
pub fn a_link_comes_up_and_measures_its_round_trip() {
    let pair = Pair::linked();
    let peers = [pair.holder.peer.unwrap(), pair.reader.peer.unwrap()];
    assert_eq!(peers.each_ref().map(|peer| &*peer.name), ["reader", "holder"]);
    assert_eq!(peers.map(|peer| peer.round_trip), [Some(2 * LATENCY); 2]);
}

#[test]
pub fn a_node_that_leaves_says_goodbye() {
    let mut pair = Pair::linked();
    pair.holder.endpoint.leave(pair.holder.now().instant);
    pair.settle();
    assert_eq!(pair.reader.error.unwrap(), r#"the peer said: node "holder" is shutting down"#);
}

#[test]
fn heartbeats_keep_a_link_up_and_silence_ends_it() {
    let mut pair = Pair::linked();
    pair.run_for(3 * TIMEOUT);
    assert!(pair.reader.peer.is_some());
    pair.reader.step(TIMEOUT, &[]);
    assert!(pair.reader.error.unwrap().contains("no sign of the peer"));
}

#[test]
fn a_dialler_from_another_cluster_never_sees_the_link_come_up() {
    let stranger = Identity { cluster: name("other"), ..identity("reader", 2) };
    let mut pair = Pair::of(Pair::holder(1), End::new(stranger, Origin::Accepted, None));
    pair.settle();
    assert!(pair.holder.error.unwrap().contains("cluster"));
    assert!(!pair.reader.has_sent(|message| matches!(message, Message::Hello { .. })));
}

#[test]
fn a_second_hello_ends_the_link() {
    let mut pair = Pair::linked();
    pair.send_to_reader(&Message::Hello { hello: identity("holder", 1).hello(1) });
    assert!(pair.reader.error.unwrap().contains("hello twice"));
}

#[test]
pub fn a_denied_offer_is_reported_at_both_ends_and_ignored() {
    let rules: Authorise = Arc::new(|_, action| action == Action::Link);
    let mut pair =
        Pair::of(Pair::holder(1), End::new(identity("reader", 2), Origin::Accepted, Some(rules)));
    let consumer = pair.reader.consume(FakeConsumer::fresh());
    let _log = pair.holder.serve(Ring::memory(4096).unwrap());
    pair.settle();
    assert!([&pair.holder, &pair.reader].iter().all(|end| end.has_reported("may not supply")));
    assert!(pair.reader.peer.is_some() && !consumer.track().is_subscribed);
}

#[test]
fn a_peer_with_no_version_in_common_is_told_both_versions() {
    let (us, hello) = (identity("us", 1), identity("them", 2).hello(1));
    assert_eq!(
        us.check_peer(&Hello { max_version: 9, features: u64::MAX, ..hello.clone() }),
        Ok(())
    );
    let reason = us.check_peer(&Hello { min_version: 8, max_version: 9, ..hello }).unwrap_err();
    assert!(reason.contains("version 1") && reason.contains("8 to 9"), "{reason}");
}

/// A reading of the clocks, `ms` after `start`, on a host whose wall clock is ahead by `ahead_us`.
fn at(start: Now, ms: u64, ahead_us: i64) -> Now {
    let wall_us = (start.wall_us + ms * 1000).wrapping_add_signed(ahead_us);
    Now { instant: start.instant + Duration::from_millis(ms), wall_us }
}

#[test]
fn heartbeats_measure_the_clock_offset() {
    let start = Now::read();
    let [mut us, mut them] = [(); 2].map(|()| Liveness::new(TIMEOUT, start.instant));
    let answer = them.handle_heartbeat(us.start(TIMEOUT, start), at(start, 15, 7_000_000)).unwrap();
    assert_eq!(us.handle_heartbeat(answer, at(start, 30, 0)), None);
    assert_eq!(us.clock_offset_us(), Some(7_000_000));
}

#[test]
fn a_step_of_the_wall_clock_does_not_spoil_the_shortest_round_trip() {
    for step_us in [-29_000, -60_000_000, 60_000_000] {
        let start = Now::read();
        let [mut us, mut them] = [(); 2].map(|()| Liveness::new(TIMEOUT, start.instant));
        let answer = them.handle_heartbeat(us.start(TIMEOUT, start), at(start, 15, 0)).unwrap();
        us.handle_heartbeat(answer, at(start, 30, step_us));
        assert_eq!(us.shortest_round_trip(), Some(Duration::from_millis(30)));
    }
}

#[test]
fn bytes_keep_a_link_alive_but_do_not_prolong_a_handshake() {
    let start = Now::read();
    let after = |seconds| start.instant + Duration::from_secs(seconds);
    let mut liveness = Liveness::new(TIMEOUT, start.instant);
    liveness.handle_bytes(after(4));
    assert!(liveness.check_alive(after(6)).is_err());
    liveness.start(TIMEOUT, start);
    liveness.handle_bytes(after(4));
    assert!(liveness.check_alive(after(8)).is_ok() && liveness.check_alive(after(9)).is_err());
}
