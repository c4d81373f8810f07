//! Appending from a handler, exactly once.

use std::path::Path;
use std::sync::mpsc;

use oncewire::{Consumer, Draft, Filter, KIB, MIB, Node, ProducerSink, Ring, Seq, Until};

use crate::support::*;

/// Passes the ops of `in` on as `p`, but for those that are empty, and fails once at each hundredth.
fn forward(node: &Node, dir: &Path, on_op: impl Fn(Seq) + Send + 'static) -> Consumer {
    let mut ring = Ring::open(dir, MIB).unwrap();
    ring.expect_consumer("reader").unwrap();
    let mut failed_at = Seq(0);
    let sink = ProducerSink::new(node.producer("p", ring).unwrap(), move |op, outputs| {
        on_op(op.seq());
        if !op.payload().is_empty() {
            outputs.push(op.payload())?;
        }
        if op.seq().0 % 100 == 0 && op.seq() > failed_at {
            failed_at = op.seq();
            return Err("not yet".into());
        }
        Ok(())
    });
    let filter = Filter::new().key_prefix("eu/");
    node.consumer("forward").from("in").filter(filter).run(sink.unwrap()).unwrap()
}

#[test]
fn each_output_is_appended_once_through_failures_and_a_crash_within_a_commit() {
    let (source, dir) = (listener("source"), tempfile::tempdir().unwrap());
    let mut ring = Ring::memory(MIB).unwrap();
    ring.retain_for(LONG);
    let mut input = source.producer("in", ring).unwrap();
    for seq in 1..=100 {
        input.append_group([Draft::new("").key("eu/"), Draft::new("other").key("us/")]).unwrap();
        input.append(Draft::new(&payload(seq)).key("eu/")).unwrap();
    }

    let (first, (crashed, copies), path) =
        (dialler("first", &source), mpsc::channel(), dir.path().to_owned());
    let consumer = forward(&first, dir.path(), move |seq| {
        if seq == Seq(150) {
            crashed.send(copy(&path)).unwrap();
        }
    });
    consumer.wait("in", input.appended(), LONG).unwrap();
    drop(first);

    let crashed = copies.recv().unwrap();
    for dir in [crashed.path(), dir.path()] {
        let (node, store) = (dialler("second", &source), Store::default());
        forward(&node, dir, |_| {}).wait("in", input.appended(), LONG).unwrap();
        assert_eq!(node.status().producers[0].appended, 100);
        node.consumer("reader")
            .from("p")
            .run(store.clone())
            .unwrap()
            .wait("p", Seq(100), LONG)
            .unwrap();
        store.assert_holds("p", 100);
    }
}

#[test]
fn inputs_that_lead_to_no_op_are_freed_and_not_asked_for_again() {
    let (source, dir) = (listener("source"), tempfile::tempdir().unwrap());
    let mut ring = Ring::memory(4 * KIB).unwrap();
    ring.expect_consumer("forward").unwrap();
    let mut input = source.producer("in", ring).unwrap();
    for _ in 0..2 {
        let node = dialler("between", &source);
        forward(&node, dir.path(), |_| {});
        (0..300).for_each(|_| _ = input.append_timeout(Draft::new("").key("eu/"), LONG).unwrap());
        input.wait(input.appended(), Until::Durable, LONG).unwrap();
    }
}

#[test]
fn a_ring_with_another_bookmark_is_refused() {
    let node = listener("a");
    let mut producer = producer(&node, "p");
    producer.store_bookmark(b"line 12").unwrap();
    let refusal = ProducerSink::new(producer, |_, _| Ok(())).unwrap_err();
    assert!(refusal.to_string().contains("a ring of its own"));
}
