//! The preset, and the short ways of an append and of a reply.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oncewire::*;

use crate::support::*;

fn preset(name: &str) -> NodeBuilder {
    Node::builder(name).low_latency().idle(Idle::Block)
}

#[test]
fn under_the_preset_a_consumer_runs_on_the_loop_unless_it_has_workers_or_is_pulled_from() {
    let (node, (send, threads)) = (preset("n").spawn().unwrap(), mpsc::channel());
    for builder in [node.consumer("a"), node.consumer("b").workers(1)] {
        let send = send.clone();
        let tell = move |_: Op<'_>| Ok(send.send(thread::current().name().map(String::from))?);
        builder.run(MemorySink::new(tell)).unwrap();
    }
    let pulled = node.consumer("c").pull(Checkpoint::default()).unwrap();
    append(&mut producer(&node, "p"), 1);
    // A delivery that is not yet answered would stop the loop, if it came from there.
    let _held = pulled.next_blocking().unwrap();
    let mut names = [(); 2].map(|()| threads.recv_timeout(LONG).unwrap().unwrap());
    names.sort();
    assert_eq!(names, ["oncewire-loop", "oncewire-work"]);
    node.producer("q", Ring::memory(MIB).unwrap()).unwrap().close().unwrap();
}

#[test]
fn under_the_preset_a_poll_syncs_a_ring_through_many_laps() {
    let (dir, far, store) = (tempfile::tempdir().unwrap(), listener("far"), Store::default());
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    let (near, mut driver) = preset("near").connect(address(&far)).build().unwrap();
    let mut producer = near.producer("p", Ring::open(&dir, 16 * KIB).unwrap()).unwrap();
    for seq in 1..=2000 {
        while producer.try_append(&payload(seq)).is_err() {
            driver.poll(Duration::from_millis(10)).unwrap();
        }
        if seq % 500 == 0 {
            let is_synced = || producer.wait(Seq(seq), Until::Synced, Duration::ZERO).is_ok();
            assert!(!is_synced());
            driver.poll(Duration::ZERO).unwrap();
            eventually(|| driver.poll(Duration::ZERO).is_ok() && is_synced());
        }
    }
    eventually(|| {
        driver.poll(Duration::ZERO).is_ok() && consumer.wait("p", Seq(2000), Duration::ZERO).is_ok()
    });
    store.assert_holds("p", 2000);
    producer.append(&payload(2001)).unwrap();
    producer.close().unwrap();
    assert_eq!(Ring::open_existing(&dir).unwrap().appended(), Seq(2001));
}

#[test]
fn under_the_preset_a_producer_sink_keeps_its_thread_and_closes_between_two_polls() {
    let (dir, store, (node, mut driver)) =
        (tempfile::tempdir().unwrap(), Store::default(), preset("n").build().unwrap());
    let (mut input, driving) = (producer(&node, "in"), thread::current().id());
    let output = node.producer("p", Ring::open(&dir, 16 * KIB).unwrap()).unwrap();
    let reader = node.consumer("reader").from("p").run(store.clone()).unwrap();
    let sink = ProducerSink::new(output, move |op, outputs| {
        assert_ne!(thread::current().id(), driving);
        Ok(outputs.push(op.payload())?)
    });
    let forward = node.consumer("forward").from("in").run(sink.unwrap()).unwrap();
    append(&mut input, 500);
    eventually(|| {
        driver.poll(Duration::from_millis(10)).is_ok()
            && reader.wait("p", Seq(500), Duration::ZERO).is_ok()
    });
    forward.close().unwrap();
    store.assert_holds("p", 500);
}

#[test]
fn a_panic_in_append_each_leaves_no_op_that_a_reopening_would_add() {
    let (dir, node) = (tempfile::tempdir().unwrap(), listener("n"));
    let mut producer = node.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    let ops = (0..).map(|nth| if nth < 5 { "early" } else { panic!("no more") });
    assert!(catch_unwind(AssertUnwindSafe(|| producer.append_each(ops))).is_err());
    assert_eq!(producer.append("later").unwrap(), Seq(6));
    producer.close().unwrap();
    assert_eq!(Ring::open_existing(&dir).unwrap().appended(), Seq(6));
}

#[test]
fn append_each_passes_many_laps_with_ops_of_every_kind() {
    let ((near, far), store) = (linked(), Store::default());
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    let mut producer = near.producer("p", Ring::memory(16 * KIB).unwrap()).unwrap();
    let payloads = payloads(20_000);
    let ops = payloads.iter().enumerate().map(|(at, payload)| match at % 1000 {
        0 => Draft::new(payload).key("k"),
        _ => Draft::new(payload),
    });
    assert_eq!(producer.append_each(ops).unwrap(), Seq(20_000));
    consumer.wait("p", Seq(20_000), LONG).unwrap();
    store.assert_holds("p", 20_000);
}

#[test]
fn append_each_keeps_the_ops_before_one_that_fails() {
    let node = listener("n");
    let (mut producer, large) = (producer(&node, "p"), vec![0; 2 << 20]);
    let outcome = producer.append_each([&b"1"[..], b"2", b"3", &large, b"5"]);
    assert!(matches!(outcome, Err(AppendError::TooLarge { .. })), "{outcome:?}");
    assert_eq!(producer.appended(), Seq(3));
}

#[test]
fn an_op_in_the_middle_of_append_each_depends_on_what_was_committed_before_it() {
    let (node, (send, seen)) = (listener("n"), mpsc::channel());
    let (mut causes, mut effects) = (producer(&node, "causes"), producer(&node, "effects"));
    let first = node.consumer("first").from("causes").run(Store::default()).unwrap();
    effects
        .append_each((1..=5).map(|seq| {
            if seq == 4 {
                first.wait("causes", append(&mut causes, 1), LONG).unwrap();
            }
            "effect"
        }))
        .unwrap();
    let count = move |op: Op<'_>| Ok(send.send(op.dependencies().count())?);
    node.consumer("second").from("effects").run(MemorySink::new(count)).unwrap();
    assert_eq!([(); 5].map(|()| seen.recv_timeout(LONG).unwrap()), [0, 0, 0, 1, 0]);
}

#[test]
fn a_loop_is_woken_after_each_long_burst() {
    let (near, far) = (Node::builder("near").listen("127.0.0.1:0"), Node::builder("far"));
    // With heartbeats this rare, only an append can wake the loop in time.
    let near = near.timeout(60 * LONG).idle(Idle::Block).spawn().unwrap();
    let far = far.timeout(60 * LONG).connect(address(&near)).spawn().unwrap();
    let consumer = far.consumer("c").run(MemorySink::new(|_| Ok(()))).unwrap();
    let mut producer = producer(&near, "p");
    for burst in 0..200 {
        consumer.wait("p", append(&mut producer, 10 * burst + 1), LONG).unwrap();
    }
}
