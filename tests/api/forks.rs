//! What a consumer makes of ops that the producer's history turns out to lack.

use std::fs;
use std::path::Path;
use std::sync::mpsc;

use oncewire::*;
use tempfile::TempDir;

use crate::support::*;

/// Appends each character as an op.
fn spell(producer: &mut Producer, text: &str) -> Seq {
    text.as_bytes().chunks(1).for_each(|op| _ = producer.append(op).unwrap());
    producer.appended()
}

fn open(node: &Node, dir: &Path) -> Producer {
    node.producer("p", Ring::open(dir, MIB).unwrap()).unwrap()
}

fn file(path: &Path) -> FileSink {
    FileSink::open(path).unwrap().format(|op, out| out.extend_from_slice(op.payload()))
}

/// A consumer with a file has taken `abc`, then `de` and between those `1` of another producer. The
/// backup has only `abc`.
struct Restored {
    near: Node,
    far: Node,
    consumer: Consumer,
    backup: TempDir,
    work: TempDir,
}

impl Restored {
    /// With `is_reopened`, the last ops are of an epoch that the backup has never known.
    fn new(policy: OnFork, is_reopened: bool) -> Self {
        let ((near, far), work) = (linked(), tempfile::tempdir().unwrap());
        let ring = work.path().join("ring");
        let consumer =
            far.consumer("c").on_fork(policy).run(file(&work.path().join("out"))).unwrap();
        let mut original = open(&near, &ring);
        consumer.wait("p", spell(&mut original, "abc"), LONG).unwrap();
        let backup = copy(&ring);
        if is_reopened {
            original.close().unwrap();
            original = open(&near, &ring);
        }
        consumer.wait("p", spell(&mut original, "d"), LONG).unwrap();
        consumer.wait("q", spell(&mut producer(&near, "q"), "1"), LONG).unwrap();
        consumer.wait("p", spell(&mut original, "e"), LONG).unwrap();
        original.close().unwrap();
        Self { near, far, consumer, backup, work }
    }

    /// Runs the backup, and writes past the old head.
    fn diverge(&self) -> Producer {
        let mut restored = open(&self.near, self.backup.path());
        spell(&mut restored, "XYZ");
        restored
    }

    fn output_once_caught_up(&self) -> String {
        self.consumer.wait("p", Seq(6), LONG).unwrap();
        fs::read_to_string(self.work.path().join("out")).unwrap()
    }
}

#[test]
fn rolling_back_takes_the_losing_ops_out_of_a_file_and_saves_them() {
    let scene = Restored::new(OnFork::RollBack, false);
    let producer = scene.diverge();
    assert_eq!(scene.output_once_caught_up(), "abc1XYZ");
    producer.wait(Seq(6), Until::Durable, LONG).unwrap();
    let Event::Resolved { from, to, rolled_back: true, .. } = told(&scene.far, "has moved") else {
        panic!()
    };
    assert!(to > from && to.seq == Seq(3), "it is resolved to the new epoch and the common seq");
    assert_eq!(
        fs::read(scene.work.path().join(format!("out.lost-{}", from.epoch))).unwrap(),
        b"de"
    );
}

#[test]
fn continuing_keeps_the_losing_ops_and_takes_no_new_one_for_a_duplicate() {
    let scene = Restored::new(OnFork::Continue, false);
    let _producer = scene.diverge();
    assert_eq!(scene.output_once_caught_up(), "abcd1eXYZ");
}

#[test]
fn a_fork_halts_by_default_at_both_ends_until_an_operator_resolves_it() {
    let scene = Restored::new(OnFork::Halt, false);
    assert!(scene.consumer.resolve("p", OnFork::RollBack, None).is_err(), "there is none yet");
    let producer = scene.diverge();
    for outcome in
        [scene.consumer.wait("p", Seq(6), LONG), producer.wait(Seq(5), Until::Committed, LONG)]
    {
        assert!(matches!(cause(outcome), Cause::Fork { common: Seq(3), .. }));
    }
    assert!(scene.consumer.resolve("p", OnFork::RollBack, Some(Seq(4))).is_err());
    scene.consumer.resolve("p", OnFork::RollBack, None).unwrap();
    assert_eq!(scene.output_once_caught_up(), "abc1XYZ");
}

#[test]
fn an_unknown_epoch_halts_under_any_policy_until_an_operator_names_the_common_seq() {
    let scene = Restored::new(OnFork::RollBack, true);
    let _producer = scene.diverge();
    assert!(matches!(cause(scene.consumer.wait("p", Seq(6), LONG)), Cause::UnknownEpoch { .. }));
    for named in [None, Some(Seq(6))] {
        assert!(scene.consumer.resolve("p", OnFork::RollBack, named).is_err());
    }
    scene.consumer.resolve("p", OnFork::RollBack, Some(Seq(2))).unwrap();
    assert_eq!(scene.output_once_caught_up(), "ab1cXYZ");
}

#[test]
fn a_file_whose_index_is_lost_refuses_to_roll_back_and_stays_as_it_is() {
    let scene = Restored::new(OnFork::Halt, false);
    let (_producer, out) = (scene.diverge(), scene.work.path().join("out"));
    scene.consumer.close().unwrap();
    fs::remove_file(out.with_added_extension("position-index")).unwrap();
    let consumer = scene.far.consumer("c").on_fork(OnFork::RollBack).run(file(&out)).unwrap();
    told(&scene.far, "cannot be rolled back");
    consumer.wait("r", spell(&mut producer(&scene.near, "r"), "2"), LONG).unwrap();
    assert_eq!(fs::read(out).unwrap(), b"abcd1e2");
}

#[test]
fn a_clone_beside_its_original_wins_once_and_the_two_never_mix() {
    let ((first, far), dir, second) = (linked(), tempfile::tempdir().unwrap(), listener("second"));
    let (ring, out) = (dir.path().join("ring"), dir.path().join("out"));
    let consumer = far.consumer("c").on_fork(OnFork::RollBack).run(file(&out)).unwrap();
    let mut original = open(&first, &ring);
    consumer.wait("p", spell(&mut original, "ab"), LONG).unwrap();
    let cloned = copy(&ring);
    consumer.wait("p", spell(&mut original, "cd"), LONG).unwrap();
    let mut clone = open(&second, cloned.path());
    far.connect(address(&second)).unwrap();

    eventually(|| {
        matches!(original.try_append("e"), Err(AppendError::Stopped(Stopped::Superseded(_))))
    });
    consumer.wait("p", spell(&mut clone, "WXYZ"), LONG).unwrap();
    assert_eq!(fs::read(out).unwrap(), b"abWXYZ");
    assert!(original.close().is_err());
    let restarted = first.producer("p", Ring::open(&ring, MIB).unwrap());
    assert!(matches!(restarted, Err(Error::Stopped(Stopped::Superseded(_)))));
    assert_eq!(
        events_so_far(&far).iter().filter(|event| matches!(event, Event::Resolved { .. })).count(),
        1
    );
}

#[test]
fn a_consumer_and_a_relay_may_opt_to_follow_each_new_history_of_a_ring_in_memory() {
    let ((near, hub), dir, (seen, ops)) =
        ((listener("near"), listener("hub")), tempfile::tempdir().unwrap(), mpsc::channel());
    hub.relay("hub").follow_new_histories().run(&dir, MIB).unwrap();
    hub.connect(address(&near)).unwrap();
    let (far, sink) = (
        dialler("far", &hub),
        MemorySink::new(move |op| Ok(seen.send((op.seq().0, op.payload()[0]))?)),
    );
    far.consumer("c").follow_new_histories().run(sink).unwrap();
    for text in ["abc", "d", "ef"] {
        let mut life = producer(&near, "p");
        spell(&mut life, text);
        (1..).zip(text.bytes()).for_each(|op| assert_eq!(ops.recv_timeout(LONG), Ok(op)));
        life.close().unwrap();
    }
}

#[test]
fn ops_of_a_losing_branch_that_are_not_committed_yet_are_dropped_and_cause_no_halt() {
    let ((near, far), store, dir) = (linked(), Store::default(), tempfile::tempdir().unwrap());
    let open =
        |dir: &tempfile::TempDir| near.producer("p", Ring::open(dir, 64 * KIB).unwrap()).unwrap();
    let (consumer, mut producer) = (far.consumer("c").run(store.clone()).unwrap(), open(&dir));
    consumer.wait("p", append(&mut producer, 3), LONG).unwrap();
    consumer.pause("for the test");
    let backup = copy(dir.path());
    producer.append("lost").unwrap();
    let received = || consumer.producers()[0].progress.received.seq;
    eventually(|| received() == Seq(4));
    producer.close().unwrap();

    let mut producer = open(&backup);
    append(&mut producer, 2);
    eventually(|| received() == Seq(5));
    consumer.resume();
    consumer.wait("p", Seq(5), LONG).unwrap();
    store.assert_holds("p", 5);
}
