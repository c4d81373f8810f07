//! The cloneable producer and the pulled consumer, with no runtime but a bare executor.

use futures_lite::future::{block_on, poll_once};
use oncewire::*;

use crate::support::*;

/// Commits deliveries up to an op, and returns the checkpoint there.
fn take(deliveries: &Deliveries, last: u64, ops: &mut Vec<Vec<u8>>) -> Checkpoint {
    loop {
        let delivery = block_on(deliveries.next()).unwrap();
        ops.extend(delivery.ops().map(|op| op.payload().to_vec()));
        let checkpoint = delivery.checkpoint().clone();
        delivery.commit();
        if checkpoint.position("p").seq.0 >= last {
            return checkpoint;
        }
    }
}

#[test]
fn an_append_that_is_dropped_at_a_full_ring_has_done_nothing_and_one_that_is_kept_goes_on() {
    let ((near, far), store) = (linked(), Store::default());
    let shared = near.producer("p", Ring::memory(4 * KIB).unwrap()).unwrap().into_shared();
    let stored = (1..)
        .take_while(|&seq| block_on(poll_once(shared.append(&payload(seq)))).is_some())
        .count() as u64;
    assert_eq!(shared.with(|producer| producer.appended()), Seq(stored));
    far.consumer("c").run(store.clone()).unwrap();
    block_on(async {
        for seq in stored + 1..=5000 {
            shared.append(&payload(seq)).await.unwrap();
        }
        shared.wait(Seq(5000), Until::Durable).await.unwrap();
    });
    store.assert_holds("p", 5000);
    drop(near);
    assert!(matches!(block_on(shared.append("late")), Err(AppendError::Stopped(_))));
}

#[test]
fn a_delivery_that_is_dropped_comes_again_and_a_consumer_goes_on_from_where_its_store_is() {
    let ((near, far), mut ops) = (linked(), Vec::new());
    let mut producer = producer(&near, "p");
    assert!(far.consumer("c").inline().pull(Checkpoint::default()).is_err());
    let deliveries = far.consumer("c").pull(Checkpoint::default()).unwrap();
    append(&mut producer, 10);
    drop(deliveries.next_blocking());
    let at_ten = take(&deliveries, 10, &mut ops);

    append(&mut producer, 10);
    take(&deliveries, 20, &mut Vec::new());
    append(&mut producer, 10);
    deliveries.next_blocking().unwrap().resume_from(at_ten);
    let at_thirty = take(&deliveries, 30, &mut ops);

    append(&mut producer, 10);
    drop(deliveries);
    let mut restarted = None;
    eventually(|| {
        restarted = far.consumer("c").pull(at_thirty.clone()).ok();
        restarted.is_some()
    });
    take(restarted.as_ref().unwrap(), 40, &mut ops);
    assert_eq!(ops, payloads(40));
    drop(far);
    assert!(restarted.unwrap().next_blocking().is_none());
}
