//! Resuming, and positions that are not on a producer's history.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use oncewire::*;

use crate::support::*;

/// Opens the ring, appends `count` ops, and runs a consumer until it has them all or halts.
fn session(dir: &Path, count: u64, store: &Store) -> (Result<(), WaitError>, Result<(), Stopped>) {
    let (near, far) = linked();
    let mut producer = near.producer("p", Ring::open(dir, MIB).unwrap()).unwrap();
    let last = append(&mut producer, count);
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    // A consumer that is off the history may stand at a seq beyond `last`.
    eventually(|| {
        producer.consumers().iter().any(|known| known.is_linked)
            || consumer.producers().iter().any(|p| p.halt.is_some())
    });
    let halt = consumer.producers().pop().and_then(|followed| followed.halt);
    (
        halt.map_or_else(|| producer.wait(last, Until::Durable, LONG), |halt| Err(halt.into())),
        producer.close(),
    )
}

#[test]
fn a_consumer_resumes_from_its_sink_across_openings_that_it_saw_and_that_it_missed() {
    let (dir, store) = (tempfile::tempdir().unwrap(), Store::default());
    for _ in 0..3 {
        session(dir.path(), 5000, &store).0.unwrap();
        append(
            &mut listener("unheard").producer("p", Ring::open(&dir, MIB).unwrap()).unwrap(),
            5000,
        );
    }
    session(dir.path(), 0, &store).0.unwrap();
    store.assert_holds("p", 30_000);
}

#[test]
fn a_recreated_store_halts_its_old_consumer() {
    let (store, dirs) = (Store::default(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    session(dirs[0].path(), 10, &store).0.unwrap();
    assert!(matches!(cause(session(dirs[1].path(), 20, &store).0), Cause::Recreated { .. }));
    store.assert_holds("p", 10);
}

#[test]
fn no_policy_for_forks_takes_a_consumer_into_a_recreated_store() {
    for policy in [OnFork::Continue, OnFork::RollBack] {
        let (store, dir, (near, far)) = (Store::default(), tempfile::tempdir().unwrap(), linked());
        session(dir.path(), 10, &store).0.unwrap();
        let last = append(&mut near.producer("p", Ring::memory(MIB).unwrap()).unwrap(), 20);
        let consumer = far.consumer("c").on_fork(policy).run(store.clone()).unwrap();
        assert!(matches!(cause(consumer.wait("p", last, LONG)), Cause::Recreated { .. }));
        store.assert_holds("p", 10);
    }
}

#[test]
fn a_backup_that_is_restored_and_written_past_the_old_head_is_a_fork() {
    let ((near, far), dir, store) = (linked(), tempfile::tempdir().unwrap(), Store::default());
    let mut producer = near.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    let last = append(&mut producer, 10);
    producer.wait(last, Until::Synced, LONG).unwrap();
    let backup = copy(dir.path());
    far.consumer("c")
        .run(store.clone())
        .unwrap()
        .wait("p", append(&mut producer, 5), LONG)
        .unwrap();
    drop((far, near));
    assert!(matches!(
        cause(session(backup.path(), 20, &store).0),
        Cause::Fork { common: Seq(10), .. }
    ));
    store.assert_holds("p", 15);
}

#[test]
fn an_old_copy_stops_as_superseded_when_it_meets_a_consumer_of_a_newer_one() {
    let ((near, far), dir, store) = (linked(), tempfile::tempdir().unwrap(), Store::default());
    let mut old = near.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    session(copy(dir.path()).path(), 10, &store).0.unwrap();
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    told(&far, "superseded");
    assert!(consumer.producers()[0].halt.is_none(), "it waits for the newer one");
    assert!(matches!(old.append("more"), Err(AppendError::Stopped(Stopped::Superseded(_)))));
    told(&near, "has stopped");
}

#[test]
fn a_late_comer_halts_at_a_gap_while_its_other_producers_go_on() {
    let (near, far) = linked();
    let mut lapped = producer(&near, "p");
    far.consumer("early").from("p").run(Store::default()).unwrap();
    append(&mut lapped, 50_000);
    let late = far.consumer("late").run(Store::default()).unwrap();
    assert!(matches!(
        cause(late.wait("p", Seq(1), LONG)),
        Cause::Gap { position: Position::START, .. }
    ));
    late.wait("other", append(&mut producer(&near, "other"), 10), LONG).unwrap();
    let last = append(&mut lapped, 50_000);
    lapped.wait(last, Until::Durable, LONG).unwrap();
}

#[test]
fn damage_in_a_live_ring_is_a_typed_error_at_both_ends_and_reopening_mends_it() {
    let ((near, far), dir, store) = (linked(), tempfile::tempdir().unwrap(), Store::default());
    let mut producer = near.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    let last = append(&mut producer, 10_000);
    producer.wait(last, Until::Synced, LONG).unwrap();
    let offset: usize = payloads(7000).iter().map(|op| 16 + op.len()).sum();
    let mapped = fs::File::options().write(true).open(dir.path().join("ring.mapped")).unwrap();
    mapped.write_all_at(b"!", 48 + offset as u64 - 1).unwrap();

    let consumer = far.consumer("c").run(store.clone()).unwrap();
    for outcome in [consumer.wait("p", last, LONG), producer.wait(last, Until::Committed, LONG)] {
        assert!(matches!(cause(outcome), Cause::Damage { first: Seq(7000), .. }));
    }
    store.assert_holds("p", 6999);
    producer.close().unwrap();
    drop((far, near));
    session(dir.path(), 0, &store).0.unwrap();
    store.assert_holds("p", 10_000);
}

#[test]
fn a_second_consumer_of_one_name_waits_until_the_first_has_gone() {
    let (near, far) = linked();
    let (twin, mut producer, store) =
        (dialler("twin", &near), producer(&near, "p"), Store::default());
    let first = far.consumer("c").run(store.clone()).unwrap();
    first.wait("p", append(&mut producer, 10), LONG).unwrap();
    let second = twin.consumer("c").run(store.clone()).unwrap();
    told(&twin, r#"another consumer called "c""#);
    first.wait("p", append(&mut producer, 10), LONG).unwrap();
    first.close().unwrap();
    second.wait("p", append(&mut producer, 10), LONG).unwrap();
    store.assert_holds("p", 30);
}

#[test]
fn a_producer_that_is_closed_and_reopened_at_once_is_followed_again() {
    let (near, far) = linked();
    let consumer = far.consumer("c").run(Store::default()).unwrap();
    told(&far, "linked");
    for name in ["a", "b", "c", "d", "e"] {
        let dir = tempfile::tempdir().unwrap();
        let second = Ring::open(&dir, MIB).unwrap();
        // Both offers must be on their way before the first subscription arrives.
        let (held, hold) = std::sync::mpsc::sync_channel::<()>(0);
        let blocker = MemorySink::new(move |_| Ok(held.send(()).and_then(|()| held.send(()))?));
        far.consumer(&format!("blocker-{name}"))
            .from(&format!("block-{name}"))
            .inline()
            .run(blocker)
            .unwrap();
        append(&mut producer(&near, &format!("block-{name}")), 1);
        hold.recv_timeout(LONG).unwrap();
        producer(&near, name).close().unwrap();
        let last = append(&mut near.producer(name, second).unwrap(), 1);
        hold.recv_timeout(LONG).unwrap();
        consumer.wait(name, last, LONG).unwrap();
    }
}

#[test]
fn a_consumer_keeps_its_name_until_its_last_commit_has_ended() {
    let ((near, far), store) = (linked(), Store::default());
    let (committing, commit) = std::sync::mpsc::sync_channel::<()>(0);
    let slow = store.hooked(move |store, group| {
        committing.send(()).and_then(|()| committing.send(()))?;
        store.commit(group)
    });
    let mut producer = producer(&near, "p");
    append(&mut producer, 1);
    let consumer = far.consumer("c").run(slow).unwrap();
    commit.recv_timeout(LONG).unwrap();
    // With a driver on this thread, the stop cannot wait.
    let driven = Node::builder("driven").build().unwrap();
    consumer.close().unwrap();
    drop(driven);
    assert!(matches!(far.consumer("c").run(store.clone()), Err(Error::Taken { .. })));
    commit.recv_timeout(LONG).unwrap();
    eventually(|| far.consumer("c").run(store.clone()).is_ok());
    let last = append(&mut producer, 1);
    producer.wait(last, Until::Committed, LONG).unwrap();
    store.assert_holds("p", 2);
}

#[test]
fn damage_below_the_synced_mark_is_reported_with_its_range_at_both_ends_and_a_torn_end_is_not() {
    let ((near, far), dir) = (linked(), tempfile::tempdir().unwrap());
    let mut producer = near.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    append(&mut producer, 100);
    producer.close().unwrap();
    let synced = fs::File::options().write(true).open(dir.path().join("ring.synced")).unwrap();
    let records_at = synced.metadata().unwrap().len() - MIB;
    let end_of =
        |seq| records_at + 48 + payloads(seq).iter().map(|op| 16 + op.len() as u64).sum::<u64>();

    synced.write_all_at(&[1; 40], end_of(100)).unwrap();
    let found = Ring::inspect(&dir).unwrap();
    assert_eq!((found.damage, found.head.seq), (None, Seq(100)));
    assert_eq!(Ring::open(&dir, MIB).unwrap().appended(), Seq(100));

    synced.write_all_at(b"!", end_of(70) - 1).unwrap();
    let found = Ring::inspect(&dir).unwrap();
    assert_eq!((found.damage, found.mendable), (None, Some(Seq(70))));
    assert!(Ring::open(&dir, MIB).unwrap().repairs()[0].contains("damaged at op 70"));
    assert_eq!(Ring::inspect(&dir).unwrap().mendable, None);

    let mapped = fs::File::options().write(true).open(dir.path().join("ring.mapped")).unwrap();
    synced.write_all_at(b"!", end_of(70) - 1).unwrap();
    mapped.write_all_at(b"!", end_of(70) - 1 - records_at).unwrap();
    assert_eq!(Ring::inspect(&dir).unwrap().damage, Some(Seq(70)..=Seq(100)));
    let error = Ring::open(&dir, MIB).unwrap_err();
    assert!(matches!(error, RingError::Damaged { first: Seq(70), last: Seq(100), .. }));
    assert!(near.report_damage(&error));
    let consumer = far.consumer("c").run(Store::default()).unwrap();
    assert!(matches!(
        cause(consumer.wait("p", Seq(1), LONG)),
        Cause::Damage { first: Seq(70), last: Seq(100), .. }
    ));

    let mut saved = Vec::new();
    Ring::export(&dir, Seq(0), |op| {
        saved.push(op.payload().to_vec());
        Ok(())
    })
    .unwrap();
    assert_eq!(saved, payloads(69));
}
