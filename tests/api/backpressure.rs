//! A slow consumer holds back its producer, and nobody else.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use oncewire::*;

use crate::support::*;

/// Runs a consumer whose commits wait while `gate` is locked for writing.
fn gated(node: &Node, name: &str, gate: &Arc<RwLock<()>>) -> (Consumer, Store) {
    let (store, gate) = (Store::default(), gate.clone());
    let sink = store
        .hooked(move |store, group| gate.read().map(drop).map_or(Ok(()), |()| store.commit(group)));
    (node.consumer(name).window(64 << 10).run(sink).unwrap(), store)
}

fn fill(producer: &mut Producer) -> Seq {
    loop {
        match producer.try_append(&payload(producer.appended().0 + 1)) {
            Err(AppendError::Full) => return producer.appended(),
            outcome => drop(outcome.unwrap()),
        }
    }
}

#[test]
fn a_producer_that_outruns_its_consumer_is_told_full_and_nothing_is_dropped() {
    let ((near, far), gate) = (linked(), Arc::<RwLock<()>>::default());
    let shut = gate.write().unwrap();
    let (mut producer, (consumer, store)) = (producer(&near, "p"), gated(&far, "c", &gate));
    let full = fill(&mut producer);
    assert!(matches!(
        producer.append_timeout(&[0; 200], Duration::from_millis(200)),
        Err(AppendError::Full)
    ));
    assert!(matches!(
        producer.wait(full, Until::Received, Duration::from_millis(200)),
        Err(WaitError::TimedOut)
    ));
    let held: usize = consumer
        .producers()
        .iter()
        .flat_map(|p| payloads(p.progress.received.seq.0))
        .map(|op| op.len() + 16)
        .sum();
    assert!(held <= (64 + 256) << 10, "{held} bytes are more than the window and one batch");

    let blocked = std::thread::spawn(move || (append(&mut producer, 100_000), producer));
    drop(shut);
    let (last, producer) = blocked.join().unwrap();
    producer.wait(last, Until::Committed, LONG).unwrap();
    store.assert_holds("p", full.0 + 100_000);
}

#[test]
fn when_one_of_three_consumers_stalls_the_others_go_on_until_the_ring_is_full() {
    let ((near, far), gate) = (linked(), Arc::<RwLock<()>>::default());
    let mut ring = Ring::memory(4 * MIB).unwrap();
    ["a", "b", "stalled"].into_iter().for_each(|name| ring.expect_consumer(name).unwrap());
    let (mut producer, shut) = (near.producer("p", ring).unwrap(), gate.write().unwrap());
    // All three share a link, so the stalled one must not hold up the socket either.
    let stores = [
        gated(&far, "stalled", &gate),
        gated(&far, "a", &Arc::default()),
        gated(&far, "b", &Arc::default()),
    ];
    let full = fill(&mut producer);
    producer.wait_for(&["a", "b"], full, Until::Durable, LONG).unwrap();
    assert_eq!((fill(&mut producer), stores[0].1.of("p").len()), (full, 0));

    drop(shut);
    let last = append(&mut producer, 100_000);
    producer.wait(last, Until::Committed, LONG).unwrap();
    stores.iter().for_each(|(_, store)| store.assert_holds("p", last.0));
}

#[test]
fn a_ring_keeps_its_ops_for_the_first_consumer_and_for_an_absent_one_until_it_is_forgotten() {
    let ((near, far), store) = (linked(), Store::default());
    let mut first = producer(&near, "first");
    let full = fill(&mut first);
    let mut ring = Ring::memory(MIB).unwrap();
    ring.expect_consumer("absent").unwrap();
    let mut pinned = near.producer("pinned", ring).unwrap();
    fill(&mut pinned);

    far.consumer("c").run(store.clone()).unwrap();
    first.wait(full, Until::Durable, LONG).unwrap();
    store.assert_holds("first", full.0);
    pinned.wait_for(&["c"], full, Until::Durable, LONG).unwrap();
    assert_eq!(fill(&mut pinned), full);
    assert!(pinned.forget("absent") && !pinned.forget("absent"));
    assert!(fill(&mut pinned) > full);
}

#[test]
fn each_stage_of_a_wait_is_reached_only_when_it_is_true() {
    let ((near, far), gate, dir) =
        (linked(), Arc::<RwLock<()>>::default(), tempfile::tempdir().unwrap());
    let mut producer = near.producer("p", Ring::open(&dir, MIB).unwrap()).unwrap();
    let last = append(&mut producer, 10);
    assert!(matches!(producer.wait(Seq(11), Until::Synced, LONG), Err(WaitError::NotAppended(_))));
    producer.wait(last, Until::Synced, LONG).unwrap();
    assert!(matches!(
        producer.wait(last, Until::Received, Duration::ZERO),
        Err(WaitError::TimedOut)
    ));

    let shut = gate.write().unwrap();
    let (_consumer, store) = gated(&far, "c", &gate);
    producer.wait(last, Until::Received, LONG).unwrap();
    assert!(matches!(
        producer.wait(last, Until::Committed, Duration::from_millis(100)),
        Err(WaitError::TimedOut)
    ));
    drop(shut);
    producer.wait(last, Until::Durable, Duration::MAX).unwrap();
    assert_eq!(store.0.lock().unwrap().synced.position("p").seq, last);
}

#[test]
fn a_blocked_append_ends_when_the_node_does() {
    let node = listener("n");
    let mut producer = producer(&node, "p");
    fill(&mut producer);
    let blocked = std::thread::spawn(move || producer.append(&[0; 200]));
    drop(node);
    assert!(matches!(blocked.join().unwrap(), Err(AppendError::Stopped(Stopped::Closed))));
}
