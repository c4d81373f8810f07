//! Ops that leave before they are synced: hand-back, standbys and promotion.
//!
//! A backup taken while a consumer is linked stands in for a ring that has lost its tail.

use std::path::Path;
use std::time::Duration;

use oncewire::*;

use crate::support::*;

const SHORT: Duration = Duration::from_millis(200);

fn ring(dir: &Path, release: Release<'_>) -> Ring {
    let mut ring = Ring::open(dir, 64 * KIB).unwrap();
    ring.set_release(release).map(|()| ring).unwrap()
}

#[test]
fn a_clean_restart_waits_for_nobody() {
    let (dir, store) = (tempfile::tempdir().unwrap(), Store::default());
    for _ in 0..3 {
        let (near, far) = linked();
        let recovery = near.recover("p", ring(dir.path(), Release::Eager)).unwrap();
        let mut producer = recovery.finish().unwrap();
        let consumer = far.consumer("c").window(1).run(store.clone()).unwrap();
        consumer.wait("p", append(&mut producer, 5000), LONG).unwrap();
        assert!(
            producer.handed_back().is_none()
                && Ring::inspect(&dir).unwrap().consumers[0].holds_tail
        );
        producer.close().unwrap();
    }
    store.assert_holds("p", 15_000);
}

#[test]
fn only_a_direct_unfiltered_registered_consumer_is_trusted_with_unsynced_ops() {
    let ((near, far), dir) = (linked(), tempfile::tempdir().unwrap());
    let mut ring = ring(dir.path(), Release::Eager);
    ring.expect_consumer_with("observer", Retention::Observer).unwrap();
    let mut producer = near.producer("p", ring).unwrap();
    let builders = [
        far.consumer("direct"),
        far.consumer("filtered").filter(Filter::new().key_prefix("k")),
        near.consumer("local"),
        far.consumer("observer"),
    ];
    let last = append(&mut producer, 10);
    builders
        .into_iter()
        .for_each(|builder| builder.run(Store::default()).unwrap().wait("p", last, LONG).unwrap());
    let holders = Ring::inspect(&dir).unwrap().consumers.into_iter().filter(|kept| kept.holds_tail);
    assert_eq!(Vec::from_iter(holders.map(|kept| kept.name)), ["direct"]);
}

#[test]
fn a_silent_consumer_is_named_at_every_opening_until_it_is_abandoned_and_then_finds_a_fork() {
    let ((near, far), dir, store) = (linked(), tempfile::tempdir().unwrap(), Store::default());
    let mut producer = near.producer("p", ring(dir.path(), Release::Eager)).unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    consumer.wait("p", append(&mut producer, 10), LONG).unwrap();
    let short = copy(dir.path());
    consumer.wait("p", append(&mut producer, 10), LONG).unwrap();
    drop((far, near));

    let near = listener("near");
    let recover = || near.recover("p", ring(short.path(), Release::Synced)).unwrap();
    for _ in 0..2 {
        let recovery = recover();
        assert!(matches!(recovery.wait(SHORT), Err(WaitError::TimedOut)));
        assert!(
            matches!(recovery.finish(), Err(Error::Silent { consumers, .. }) if consumers == ["c"])
        );
    }
    let mut producer = recover().abandon().unwrap();
    let far = dialler("far", &near);
    let outcome = far.consumer("c").run(store).unwrap().wait("p", append(&mut producer, 20), LONG);
    assert!(matches!(cause(outcome), Cause::Fork { common: Seq(10), .. }));
}

#[test]
fn a_relay_hands_back_from_its_copy_even_after_a_restart_and_the_application_is_told() {
    let ((near, far), [dir, copies]) = (linked(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let mut producer = near.producer("p", ring(dir.path(), Release::Eager)).unwrap();
    let relay = far.relay("r").run(&copies, MIB).unwrap();
    relay.wait("p", append(&mut producer, 10), LONG).unwrap();
    let short = copy(dir.path());
    relay.wait("p", append(&mut producer, 500), LONG).unwrap();
    relay.close().unwrap();
    drop((far, near));

    let (near, far) = linked();
    let recovery = near.recover("p", ring(short.path(), Release::Eager)).unwrap();
    assert_eq!(recovery.silent(), ["r"]);
    let relay = far.relay("r").run(&copies, MIB).unwrap();
    recovery.wait(LONG).unwrap();
    let mut producer = recovery.finish().unwrap();
    assert_eq!(producer.handed_back(), Some(Seq(11)..=Seq(510)));
    relay.wait("p", append(&mut producer, 10), LONG).unwrap();
    let store = Store::default();
    near.consumer("c").run(store.clone()).unwrap().wait("p", Seq(520), LONG).unwrap();
    store.assert_holds("p", 520);
}

#[test]
fn nothing_reaches_the_rest_before_the_standby_has_it_or_is_forgotten() {
    let ((near, far), [dir, copies]) = (linked(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let mut producer =
        near.producer("p", ring(dir.path(), Release::Replicated(&["standby"]))).unwrap();
    let (consumer, other) =
        (far.consumer("c").run(Store::default()).unwrap(), dialler("other", &near));
    let is_held_back = |producer: &mut Producer| {
        let last = append(producer, 10);
        producer.wait(last, Until::Synced, LONG).unwrap();
        matches!(consumer.wait("p", Seq(last.0 - 9), SHORT), Err(WaitError::TimedOut))
    };
    assert!(is_held_back(&mut producer));
    let standby = other.relay("standby").run(&copies, MIB).unwrap();
    consumer.wait("p", Seq(10), LONG).unwrap();
    standby.close().unwrap();
    assert!(is_held_back(&mut producer));
    assert!(producer.forget("standby"));
    consumer.wait("p", Seq(20), LONG).unwrap();
}

#[test]
fn a_promoted_standby_takes_over_its_consumers_and_the_old_origin_rejoins_as_a_relay() {
    let (dir, [store, absent]) = (tempfile::tempdir().unwrap(), [(); 2].map(|()| Store::default()));
    let (own, copies, second) = (
        Ring::copy_dir(dir.path().join("first"), "p"),
        dir.path().join("second"),
        listener("second"),
    );
    let (first, reader) = (dialler("first", &second), listener("reader"));
    [&first, &second].iter().for_each(|holder| holder.connect(address(&reader)).unwrap());
    let mut primary = ring(&own, Release::Replicated(&["second"]));
    primary.expect_consumer("absent").unwrap();
    let (mut primary, standby) =
        (first.producer("p", primary).unwrap(), second.relay("second").run(&copies, MIB).unwrap());
    let consumer = reader.consumer("c").run(store.clone()).unwrap();
    consumer.wait("p", append(&mut primary, 100), LONG).unwrap();

    // The primary is still alive, and what it appends now is never released.
    standby.close().unwrap();
    primary.append("too late").unwrap();
    let mut promoted = Ring::open_existing(Ring::copy_dir(&copies, "p")).unwrap();
    assert!(matches!(promoted.promote(0), Err(RingError::Term { .. })));
    promoted.promote(1).unwrap();
    let mut successor = second.producer("p", promoted).unwrap();
    consumer.wait("p", append(&mut successor, 100), LONG).unwrap();
    store.assert_holds("p", 200);
    assert!(successor.consumers().iter().any(|known| known.name == "absent" && known.pins_ring));

    told(&first, "superseded");
    assert!(matches!(primary.close(), Err(Stopped::Superseded(_))));
    let reopened = listener("alone").producer("p", Ring::open(&own, MIB).unwrap());
    assert!(matches!(reopened, Err(Error::Stopped(Stopped::Superseded(_)))));

    let mut lost = Vec::new();
    Ring::export(&own, Seq(100), |op| {
        lost.push(op.payload().to_vec());
        Ok(())
    })
    .unwrap();
    assert_eq!(lost, [b"too late"]);
    Ring::open_existing(&own).unwrap().demote().unwrap();
    let first = listener("rejoined");
    let rejoined =
        first.relay("first").roll_back_forks().run(dir.path().join("first"), MIB).unwrap();
    let late = first.consumer("absent").run(absent.clone()).unwrap();
    assert!(
        matches!(late.wait("p", Seq(1), SHORT), Err(WaitError::TimedOut)),
        "the copy is in doubt"
    );
    first.connect(address(&second)).unwrap();
    rejoined.wait("p", Seq(200), LONG).unwrap();
    late.wait("p", Seq(200), LONG).unwrap();
    absent.assert_holds("p", 200);
}

#[test]
fn a_dead_standby_that_may_be_evicted_is_so_once_the_ring_is_full() {
    let (dir, (near, far), store) = (tempfile::tempdir().unwrap(), linked(), Store::default());
    let mut ring = Ring::open(&dir, 64 * KIB).unwrap();
    ring.expect_consumer("c").unwrap();
    ring.expect_consumer_with("standby", Retention::UntilLag(100)).unwrap();
    ring.set_release(Release::Replicated(&["standby"])).unwrap();
    let mut producer = near.producer("p", ring).unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    let last = append(&mut producer, 5000);
    told(&near, "has evicted consumer \"standby\"");
    consumer.wait("p", last, LONG).unwrap();
    store.assert_holds("p", 5000);
}

#[test]
fn an_op_is_released_only_by_its_standbys_and_forgetting_those_is_told() {
    let (dir, node) = (tempfile::tempdir().unwrap(), listener("near"));
    let mut producer =
        node.producer("p", ring(dir.path(), Release::Replicated(&["a", "b"]))).unwrap();
    let seq = append(&mut producer, 1);
    producer.wait(seq, Until::Synced, LONG).unwrap();
    for (standby, event) in [("a", "standbys left: 1"), ("b", "its last standby")] {
        assert!(matches!(
            producer.wait(seq, Until::Released, Duration::ZERO),
            Err(WaitError::TimedOut)
        ));
        assert!(producer.forget(standby));
        told(&node, event);
    }
    producer.wait(seq, Until::Released, LONG).unwrap();
}
