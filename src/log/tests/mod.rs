mod rig;
mod volume;

use std::sync::Arc;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;

pub use self::rig::Rig;
use self::rig::{CAPACITY, consumer, open, open_on};
pub use self::volume::{Fault, Volume};
use super::disk::Disk;
use super::header::{Header, RECORDS_AT};
use super::registry::Registry;
use super::*;
use crate::base::job::{Executor, Placement, PoolKind};
use crate::base::manual_executor::ManualExecutor;
use crate::base::notifier::Notifier;
use crate::wire::record::{Kind, Records, put_opening};
use crate::wire::tests::{at, record_of, seeded};
use crate::wire::{Cause, Clock, Field, Name, Opening, Position, Progress, Seq};

#[derive(Clone, Debug)]
enum Step {
    Append(usize),
    Sync,
    Deliver(usize),
    Crash,
    CutPower(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (0..400usize).prop_map(Step::Append),
        2 => (400..7600usize).prop_map(Step::Append),
        6 => Just(Step::Sync),
        8 => (0..4000usize).prop_map(Step::Deliver),
        1 => Just(Step::Crash),
        1 => any::<u64>().prop_map(Step::CutPower),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_consumer_gets_just_what_was_appended_whatever_happens_to_the_ring(steps in vec(step(), 0..250)) {
        let mut rig = Rig::new(Cursor::default());
        for step in steps {
            match step {
                Step::Append(len) => drop(rig.append(len)),
                Step::Sync => drop(rig.syncer.step(Instant::now()).unwrap()),
                Step::Deliver(max_len) => drop(rig.deliver(max_len)),
                Step::Crash => {
                    rig.crash().unwrap();
                    prop_assert_eq!(rig.writer.seq().0, rig.model.len() as u64);
                }
                Step::CutPower(seed) => {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    rig.cut_power(|| rng.bool()).unwrap();
                }
            }
        }
        // Whatever state it is in, the largest record fits once the consumer has caught up.
        let largest = rig.writer.max_body();
        let has_fitted = (0..4).any(|_| {
            rig.drain();
            rig.append(largest)
        });
        prop_assert!(has_fitted);
        rig.drain();
    }
}

#[test]
fn counters_near_two_to_the_31_and_32_are_like_any_others() {
    for edge in [1 << 31, 1 << 32] {
        let mut rig = Rig::new(Cursor { offset: edge - 5000, position: at(1, edge - 50) });
        for round in 0..20 {
            (0..10).for_each(|_| assert!(rig.append(100)));
            if round % 3 == 0 {
                rig.crash().unwrap();
            }
            rig.drain();
        }
        assert!(
            rig.reader.cursor().offset > edge
                && rig.reader.cursor().position.seq == Seq(edge + 150)
        );
    }
}

#[test]
fn nothing_is_released_before_a_sync_covers_it() {
    let mut rig = Rig::new(Cursor::default());
    rig.drain();
    assert!(rig.append(10) && !rig.deliver(CAPACITY));
    rig.sync();
    assert!(rig.deliver(CAPACITY));
}

#[test]
fn space_is_reused_only_after_a_synced_header_has_moved_the_tail() {
    let mut rig = Rig::new(Cursor::default());
    while rig.append(100) {}
    rig.sync();
    while rig.deliver(CAPACITY) {}
    assert!(!rig.append(100), "everything is durable at the consumer, but no header says so");
    rig.volume.platter.0.lock().fault = Some((0, Fault::Interrupted));
    assert!(rig.syncer.step(Instant::now()).is_err());
    assert_eq!(rig.writer.log().lock().reusable, 0, "the header is written, but not synced");
    rig.cut_power(|| false).unwrap();
    rig.sync();
    assert!(rig.append(100));
}

#[test]
fn a_full_ring_can_be_opened_any_number_of_times_and_then_drained() {
    let mut rig = Rig::new(Cursor::default());
    while rig.append(0) {}
    (0..40).for_each(|_| rig.crash().unwrap());
    rig.drain();
    assert!(rig.append(100));
    rig.drain();
}

#[test]
fn a_bad_record_below_the_synced_mark_is_damage_and_not_a_torn_end() {
    let mut rig = Rig::new(Cursor::default());
    (0..10).for_each(|_| assert!(rig.append(84)));
    rig.syncer.flush(Instant::now()).unwrap();
    rig.volume
        .platter
        .write_at(b"damage", RECORDS_AT + 48 + 350)
        .and_then(|()| rig.volume.platter.sync())
        .unwrap();
    let outcome = rig.cut_power(|| false);
    assert!(
        matches!(outcome, Err(RingError::Damaged { first: Seq(4), last: Seq(10), .. })),
        "{outcome:?}"
    );
}

#[test]
fn a_failed_sync_ends_the_use_of_the_ring_until_it_is_reopened() {
    let mut rig = Rig::new(Cursor::default());
    rig.drain();
    assert!(rig.append(10));
    rig.volume.platter.0.lock().fault = Some((0, Fault::Failed));
    assert!(matches!(rig.syncer.step(Instant::now()), Err(Stopped::SyncFailed(_))));

    assert!(!rig.syncer.step(Instant::now()).unwrap() && !rig.deliver(CAPACITY));
    let refused = rig.writer.append(Kind::Plain, &[], 0, None, |_| Ok((0, 1)));
    assert!(matches!(refused, Err(AppendError::Stopped(Stopped::SyncFailed(_)))));
    rig.crash().unwrap();
    rig.drain();
    assert_eq!(rig.reader.cursor().position.seq, Seq(1));
}

#[test]
fn a_registration_counts_as_stored_only_after_a_sync() {
    let mut rig = Rig::new(Cursor::default());
    let mut reader = LogReader::new(rig.writer.log().clone(), Name::new("new").unwrap());
    reader.register_idle(Default::default(), Default::default()).unwrap();
    assert!(!reader.is_registration_stored());
    rig.sync();
    assert!(reader.is_registration_stored());
    rig.cut_power(|| false).unwrap();
    assert!(rig.writer.log().lock().registry.consumers.contains_key("new"));
}

#[test]
fn recovery_stays_owed_until_the_new_epoch_record_is_synced() {
    let mut rig = Rig::new(Cursor::default());
    rig.reader.allow_unsynced();
    rig.sync();
    let is_owed = |volume: &Volume| {
        Registry::from_stored(&Header::read(&volume.platter).unwrap().unwrap().consumers).consumers
            ["c"]
            .holds
            .is_some()
    };

    let (_writer, mut syncer) = open(&rig.volume).unwrap();
    rig.volume.platter.0.lock().fault = Some((0, Fault::Interrupted));
    assert!(syncer.flush(Instant::now()).is_err());
    assert!(is_owed(&rig.volume), "this header could reach the disk without the epoch record");
    rig.volume.cut_power(|| false);
    assert_eq!(rig.volume.open(None).unwrap().store().holders_of_lost_ops(), [consumer()].into());
    rig.crash().unwrap();
    assert!(!is_owed(&rig.volume));
}

#[test]
fn a_header_that_was_read_from_the_cache_is_synced_before_it_is_relied_on() {
    let mut rig = Rig::new(Cursor::default());
    rig.volume.platter.0.lock().fault = Some((0, Fault::Interrupted));
    assert!(rig.syncer.step(Instant::now()).is_err());
    rig.volume.platter.0.lock().fault = None;
    let cached = rig.volume.open(None).map(|_| Header::read(&rig.volume.platter).unwrap()).unwrap();
    rig.volume.cut_power(|| false);
    assert_eq!(Header::read(&rig.volume.platter).unwrap(), cached);
}

#[test]
fn a_syncer_that_panics_stops_its_log() {
    let (volume, executor) =
        (Volume::new(CAPACITY, Cursor::default()), Arc::new(ManualExecutor::default()));
    let (writer, syncer) = open_on(&volume, executor.clone()).unwrap();
    executor.spawn(Placement::Pool(PoolKind::Sync), syncer.into_job().0).unwrap();
    volume.platter.0.lock().fault = Some((0, Fault::Panicked));
    executor.step(Instant::now(), |_| true);
    let stopped = writer.log().take_changes().unwrap().stopped.unwrap();
    assert!(stopped.to_string().contains("the driver has a bug"), "{stopped}");
}

#[test]
fn a_reader_that_waits_for_a_sync_ends_the_pause_of_an_eager_ring() {
    let (mut rig, executor, now) =
        (Rig::new(Cursor::default()), ManualExecutor::default(), Instant::now());
    rig.drain();
    let Rig { mut writer, syncer, mut reader, .. } = rig;
    executor.spawn(Placement::Pool(PoolKind::Sync), syncer.into_job().0).unwrap();
    let settle = || while executor.step(now, |_| true) {};
    for _ in 0..2 {
        writer.append(Kind::Plain, &[], 0, None, |_| Ok((0, 1))).unwrap();
        settle();
    }
    let synced = || writer.log().lock().synced.position.seq;
    assert_eq!(synced(), Seq(1));
    let span = reader.read(CAPACITY).unwrap().unwrap();
    reader.advance(span.to);
    assert!(!reader.has_more());
    settle();
    assert!(synced() == Seq(2) && reader.has_more());
}

#[test]
fn unsynced_ops_follow_on_only_from_a_position_that_is_synced() {
    let mut rig = Rig::new(Cursor::default());
    rig.reader.allow_unsynced();
    rig.drain();
    assert!(rig.append(10) && rig.deliver(CAPACITY));
    let mut again = LogReader::new(rig.writer.log().clone(), consumer());
    again
        .register(Progress::at(rig.writer.position()), Default::default(), Default::default())
        .unwrap();
    again.allow_unsynced();
    assert!(again.is_registration_stored() && !again.may_begin());
    rig.sync();
    assert!(again.may_begin());
}

#[test]
fn nothing_leaves_early_until_the_epoch_record_is_synced() {
    let (writer, mut syncer) = open(&Volume::new(CAPACITY, Cursor::default())).unwrap();
    let mut reader = LogReader::new(writer.log().clone(), consumer());
    reader.register(Progress::default(), Default::default(), Default::default()).unwrap();
    reader.allow_unsynced();
    assert!(!reader.has_more());
    syncer.flush(Instant::now()).unwrap();
    assert!(reader.has_more());
}

#[test]
fn only_ops_that_follow_the_head_in_its_epoch_are_taken_back() {
    let rig = Rig::new(Cursor::default());
    let (head, mut ring) = (rig.writer.position(), rig.volume.copy().open(None).unwrap());
    let (after_hole, mut opening) = (Position { seq: Seq(1), ..head }, Vec::new());
    put_opening(&mut opening, Opening { epoch: head.epoch.next(0), parent: head }, 0);
    ring.store_mut().take_back(Records::new(&opening, head));
    ring.store_mut().take_back(Records::new(&record_of(Kind::Plain, b"2", after_hole), after_hole));
    assert_eq!(ring.store().head(), head);
    ring.store_mut().take_back(Records::new(&record_of(Kind::Plain, b"1", head), head));
    assert_eq!(ring.store().head(), after_hole);
}

#[test]
fn a_snapshot_is_not_followed_by_a_clock_that_was_read_before_it() {
    let (executor, cause) = (Arc::new(ManualExecutor::default()), Name::new("cause").unwrap());
    let environment = Environment {
        executor: executor.clone(),
        retired: Arc::default(),
        syncer: Notifier::new(),
    };
    let mut ring = Ring::memory(1 << 20).unwrap();
    ring.overwrite_when_full();
    let (mut writer, _) = ring.start(Name::new("p").unwrap(), Role::Origin, &environment).unwrap();
    let mut reader = LogReader::new(writer.log().clone(), consumer());
    // So long a record has its clock read in the background.
    let mut append_after = |seq| {
        let (mut clock, mut encoded) = (Clock::default(), Vec::new());
        clock.raise(&cause, Position { seq: Seq(seq), ..Position::START });
        clock.put(&mut encoded);
        writer.append(Kind::Plain, &encoded, 100_000, None, |body| Ok((body.len(), 1))).unwrap();
        writer.cursor()
    };
    reader.advance(append_after(1));
    assert_eq!(reader.poll_clock(), Ok(None));
    executor.step(Instant::now(), |_| true);

    let snapshot_end = (2..=20).map(append_after).last().unwrap();
    assert!(matches!(reader.poll_clock(), Err(Cause::Gap { .. })));
    reader.advance(snapshot_end);
    let clock = reader.poll_clock().unwrap().or_else(|| {
        executor.step(Instant::now(), |_| true);
        reader.poll_clock().unwrap()
    });
    assert_eq!(clock.unwrap().get(&cause).seq, Seq(20));
}
