//! Futures, streams and `try_` forms, with no runtime but a bare executor.

use std::time::Duration;

use futures_lite::StreamExt;
use futures_lite::future::{block_on, poll_once, zip};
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

#[test]
fn deliveries_and_events_are_streams_that_end_with_their_node() {
    let (near, far) = linked();
    let mut deliveries = far.consumer("c").pull(Checkpoint::default()).unwrap();
    assert!(deliveries.try_next().unwrap().is_none());
    append(&mut producer(&near, "p"), 100);
    let mut ops = Vec::new();
    let is_last = |delivery: Delivery| {
        ops.extend(delivery.ops().map(|op| op.payload().to_vec()));
        delivery.commit();
        ops.len() == 100
    };
    assert!(block_on(deliveries.any(is_last)));
    assert_eq!(ops, payloads(100));

    let mut events = far.events();
    assert!(matches!(block_on(events.next()), Some(Event::LinkUp { .. })));
    let rest = std::thread::spawn(|| block_on(events.count()));
    drop(far);
    rest.join().unwrap();
    assert!(block_on(StreamExt::next(&mut deliveries)).is_none());
    assert!(matches!(deliveries.try_next(), Err(WaitError::Closed)));
}

#[test]
fn a_wait_for_an_event_blocks_no_driver_and_ends_at_a_shutdown() {
    let (node, driver) = Node::builder("desk").build().unwrap();
    assert!(matches!(node.wait_event(Duration::ZERO), Err(WaitError::TimedOut)));
    assert!(matches!(node.wait_event(LONG), Err(WaitError::WouldBlock)));
    let waiting = std::thread::spawn(move || node.wait_event(LONG));
    drop(driver);
    assert!(matches!(waiting.join().unwrap(), Err(WaitError::Closed)));
}

#[test]
fn a_try_form_says_not_yet_and_its_future_ends_when_the_time_has_come() {
    let (near, far) = linked();
    let (mut producer, consumer) = (producer(&near, "p"), far.consumer("c").run(Store::default()));
    let consumer = consumer.unwrap();
    assert!(!consumer.try_wait("p", Seq(1)).unwrap());
    finish_after(consumer.wait_async("p", Seq(1)), || _ = append(&mut producer, 1)).unwrap();
    assert!(consumer.try_wait("p", Seq(1)).unwrap());
    assert!(!producer.try_wait_for(&["absent"], Seq(1), Until::Received).unwrap());
    assert!(matches!(producer.try_wait(Seq(2), Until::Synced), Err(WaitError::NotAppended(_))));

    let mut ring = Ring::memory(4 * KIB).unwrap();
    ring.expect_consumer("absent").unwrap();
    let (mut full, half) = (near.producer("full", ring).unwrap(), [0; 2048]);
    full.try_append_group(&[Draft::new(&half)]).unwrap();
    assert!(matches!(full.try_append_group(&[Draft::new(&half)]), Err(AppendError::Full)));
    assert!(matches!(full.try_claim(half.len()), Err(AppendError::Full)));
    assert!(matches!(full.try_append_as::<codec::InPlace<[u8]>>(&half), Err(AppendError::Full)));
}

#[test]
fn a_channel_has_futures_that_lose_no_message_when_they_are_dropped() {
    let (near, far) = linked();
    let (ours, mut theirs) = (near.channel("chat", 0).unwrap(), None);
    assert!(ours.try_to("far").unwrap().is_none());
    let sender = finish_after(ours.to_async("far"), || theirs = far.channel("chat", 0).ok());
    let (sender, theirs) = (sender.unwrap(), theirs.unwrap());
    assert!(theirs.try_recv().unwrap().is_none());
    assert!(block_on(poll_once(theirs.recv_async())).is_none());
    let message = |number: usize| [number as u8; 10_000];
    let queued = (0..).take_while(|&number| sender.try_send(message(number)).unwrap()).count();
    let send = async {
        for number in queued..queued + 1000 {
            sender.send_async(message(number)).await.unwrap();
        }
    };
    block_on(zip(send, async {
        for number in 0..queued + 1000 {
            assert_eq!(theirs.recv_async().await.unwrap().payload, message(number));
        }
    }));
}

#[cfg(feature = "jobs")]
#[test]
fn a_worker_whose_futures_keep_being_dropped_does_each_job_once() {
    use oncewire::jobs::{NewJob, Queue, Worker};

    let ((near, far), dir) = (linked(), tempfile::tempdir().unwrap());
    let queue = Queue::builder("q").run(&near, dir.path()).unwrap();
    let (mut jobs, worker) = (producer(&near, "p"), Worker::builder("q").run(&far).unwrap());
    assert!(worker.try_next().unwrap().is_none());
    for number in 1..=20 {
        (0..5).for_each(|_| assert!(block_on(poll_once(worker.next_async())).is_none()));
        let mut id = None;
        let add = || id = NewJob::new(&payload(number)).append_to(&mut jobs).ok();
        let (job, id) = (finish_after(worker.next_async(), add).unwrap(), id.unwrap());
        assert_eq!((job.payload(), job.attempt()), (&*payload(number), 1));
        assert_eq!(queue.try_result(&id), Ok(None));
        let mut receipt = None;
        let complete = || receipt = Some(job.complete_with("done"));
        assert_eq!(finish_after(queue.result_async(&id), complete).unwrap(), b"done");
        block_on(receipt.as_ref().unwrap().wait_async()).unwrap();
        assert_eq!(receipt.unwrap().try_wait(), Ok(true));
    }
    jobs.append("last").unwrap();
    let job = block_on(worker.next_async()).unwrap();
    assert_eq!(worker.try_drain(), Ok(false));
    finish_after(worker.drain_async(), || _ = job.complete()).unwrap();
    assert_eq!(queue.tally().completed, 21);
}
