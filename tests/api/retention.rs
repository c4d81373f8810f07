//! For whom ops are kept, and where a late comer begins.

use std::io::{self, Read};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use oncewire::*;

use crate::support::*;

/// A ring of each kind that holds about a thousand ops.
fn rings(dir: &tempfile::TempDir) -> [Ring; 2] {
    [Ring::memory(64 * KIB).unwrap(), Ring::open(dir, 64 * KIB).unwrap()]
}

#[track_caller]
fn assert_gap(outcome: Result<(), WaitError>) {
    assert!(
        matches!(&outcome, Err(WaitError::Halted(halt)) if matches!(halt.cause(), Cause::Gap { .. })),
        "{outcome:?}"
    );
}

#[test]
fn an_overwriting_ring_never_blocks_and_a_consumer_that_it_laps_halts_at_a_gap() {
    for mut ring in rings(&tempfile::tempdir().unwrap()) {
        ring.overwrite_when_full();
        let ((near, far), store, (go_on, held)) =
            (linked(), Store::default(), mpsc::channel::<()>());
        let mut producer = near.producer("p", ring).unwrap();
        let slow = store
            .hooked(move |store, group| held.recv().err().map_or(Ok(()), |_| store.commit(group)));
        let consumer = far.consumer("c").window(1).run(slow).unwrap();
        eventually(|| producer.consumers().len() == 1);
        let last = append(&mut producer, 20_000);
        drop(go_on);
        assert_gap(consumer.wait("p", last, LONG));
        store.assert_holds("p", store.of("p").len() as u64);
    }
}

#[test]
fn a_consumer_below_the_base_takes_a_snapshot_in_pieces_and_goes_on_from_it() {
    for mut ring in rings(&tempfile::tempdir().unwrap()) {
        let ((near, far), calls, counter) = (linked(), AtomicU64::new(0), Counter::default());
        ring.overwrite_when_full();
        ring.offer_snapshots(move || match calls.fetch_add(1, Ordering::SeqCst) {
            0 => Err("the database is busy".into()),
            _ => Ok((
                Seq(4990),
                io::repeat(0).take(MIB).chain(io::Cursor::new(4990u64.to_le_bytes())),
            )),
        });
        let (mut producer, count) = (near.producer("p", ring).unwrap(), counter.0.clone());
        let last = append(&mut producer, 5000);
        far.consumer("c")
            .accept_snapshots()
            .window(1)
            .run(counter)
            .unwrap()
            .wait("p", last, LONG)
            .unwrap();
        assert_eq!(count.load(Ordering::SeqCst), 5000);
        told(&far, "its snapshot failed: the database is busy");
        assert_gap(
            far.consumer("unwilling").run(Counter::default()).unwrap().wait("p", last, LONG),
        );
    }
}

#[test]
fn a_consumer_that_never_comes_back_is_named_as_what_pins_the_ring_and_can_be_forgotten() {
    for ring in rings(&tempfile::tempdir().unwrap()) {
        let (near, far) = linked();
        let mut producer = near.producer("p", ring).unwrap();
        let [gone, steady] =
            ["gone", "steady"].map(|name| far.consumer(name).run(Store::default()).unwrap());
        gone.wait("p", append(&mut producer, 10), LONG)
            .and_then(|()| steady.wait("p", Seq(10), LONG))
            .unwrap();
        gone.close().unwrap();
        while producer.append_timeout(&[0; 100], Duration::from_millis(200)).is_ok() {}
        let pinning = || {
            Vec::from_iter(
                producer
                    .consumers()
                    .into_iter()
                    .filter(|known| known.pins_ring)
                    .map(|known| (known.name, known.is_linked)),
            )
        };
        eventually(|| pinning() == [("gone".into(), false)]);
        assert!(producer.forget("gone"));
        steady.wait("p", append(&mut producer, 5000), LONG).unwrap();
    }
}

#[test]
fn a_full_ring_evicts_a_consumer_only_once_it_is_past_its_lag_or_its_age() {
    let age = Duration::from_millis(300);
    for (retention, is_evicted) in [
        (Retention::UntilLag(100), true),
        (Retention::UntilAge(age), true),
        (Retention::UntilLag(1 << 20), false),
    ] {
        for mut ring in rings(&tempfile::tempdir().unwrap()) {
            ring.expect_consumer_with("absent", retention).unwrap();
            let (node, start) = (listener("n"), Instant::now());
            let mut producer = node.producer("p", ring).unwrap();
            append(&mut producer, 500);
            assert!(!producer.consumers()[0].is_evicted, "there is room still");
            let patience = if is_evicted { LONG } else { age };
            assert_eq!(
                (0..2000).all(|_| producer.append_timeout(&[0; 100], patience).is_ok()),
                is_evicted
            );
            assert_eq!(producer.consumers()[0].is_evicted, is_evicted);
            if is_evicted {
                told(&node, r#"has evicted consumer "absent""#);
                assert!(retention != Retention::UntilAge(age) || start.elapsed() >= age * 9 / 10);
            }
        }
    }
}

#[test]
fn an_observer_holds_nothing_back_and_is_known_only_while_it_is_there() {
    let ((near, far), (_never, held)) = (linked(), mpsc::channel::<()>());
    let mut producer = producer(&near, "p");
    let stuck = Store::default().hooked(move |_, _| Ok(held.recv()?));
    let watcher = dialler("watcher", &near);
    watcher.consumer("observer").retention(Retention::Observer).run(stuck).unwrap();
    far.consumer("c").run(Store::default()).unwrap();
    eventually(|| producer.consumers().len() == 2);
    let last = append(&mut producer, 100_000);
    producer.wait(last, Until::Durable, LONG).unwrap();
    drop(watcher);
    eventually(|| producer.consumers().len() == 1);
}

#[test]
fn a_minimum_retention_keeps_ops_that_everybody_has() {
    let minimum = Duration::from_millis(400);
    for mut ring in rings(&tempfile::tempdir().unwrap()) {
        ring.retain_for(minimum);
        let ((near, far), start) = (linked(), Instant::now());
        far.consumer("c").run(Store::default()).unwrap();
        append(&mut near.producer("p", ring).unwrap(), 1500);
        assert!(start.elapsed() >= minimum * 9 / 10);
    }
}

#[test]
fn a_late_comer_starts_at_the_earliest_or_the_latest_op_or_at_a_seq_or_a_time() {
    let (near, far) = linked();
    let mut ring = Ring::memory(MIB).unwrap();
    ring.overwrite_when_full();
    let mut producer = near.producer("p", ring).unwrap();
    append(&mut producer, 50_000);
    // Append times are those of the last kernel tick.
    let time = SystemTime::now();
    eventually(|| time.elapsed().is_ok_and(|passed| passed > Duration::from_millis(50)));
    append(&mut producer, 1000);

    let starts = [
        Start::Latest,
        Start::Seq(Seq(49_000)),
        Start::Seq(Seq(51_005)),
        Start::Time(time),
        Start::Earliest,
    ];
    let firsts = Vec::from_iter(starts.iter().enumerate().map(|(number, &start)| {
        let (seen, seqs) = mpsc::channel();
        let consumer = far
            .consumer(&format!("c{number}"))
            .start(start)
            .run(MemorySink::new(move |op| Ok(seen.send(op.seq().0)?)))
            .unwrap();
        if start != Start::Seq(Seq(51_005)) {
            consumer.wait("p", Seq(51_000), LONG).unwrap();
        }
        seqs
    }));
    append(&mut producer, 10);
    let firsts = Vec::from_iter(firsts.iter().map(|seqs| seqs.recv_timeout(LONG).unwrap()));
    assert!(
        firsts[..4] == [51_001, 49_000, 51_005, 50_001] && (30_000..40_000).contains(&firsts[4]),
        "{firsts:?}"
    );
    assert_gap(
        far.consumer("too early").start(Start::Seq(Seq(5))).run(Store::default()).unwrap().wait(
            "p",
            Seq(5),
            LONG,
        ),
    );
}

#[test]
fn a_producer_that_is_short_of_the_seq_to_start_at_holds_up_nothing_and_is_not_pinned() {
    let ((near, far), store) = (linked(), Store::default());
    let (mut cause, mut effect) = (producer(&near, "cause"), producer(&near, "effect"));
    let local = near.consumer("local").from("cause").run(Store::default()).unwrap();
    let late = far.consumer("late").start(Start::Seq(Seq(90_000))).run(store.clone()).unwrap();
    eventually(|| cause.consumers().len() == 2 && effect.consumers().len() == 1);
    local.wait("cause", append(&mut cause, 1), LONG).unwrap();
    late.wait("effect", append(&mut effect, 90_001), LONG).unwrap();
    assert_eq!(store.of("effect"), [payload(90_000), payload(90_001)]);

    let tomorrow = Start::Time(SystemTime::now() + Duration::from_secs(86_400));
    assert!(matches!(far.consumer("c").start(tomorrow).run(store), Err(Error::Setting(_))));
}
