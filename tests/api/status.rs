//! A node's status, and acting on what it shows.

use oncewire::status::*;
use oncewire::*;

use crate::support::*;

fn at_holder(node: &Node) -> ConsumerStatus {
    node.status().producers.remove(0).consumers.remove(0)
}

#[test]
fn positions_lag_and_the_time_until_the_ring_is_full_are_shown_and_an_absent_consumer_can_be_forgotten()
 {
    let (near, far) = linked();
    let (mut producer, consumer) =
        (producer(&near, "p"), far.consumer("c").run(Store::default()).unwrap());
    let last = append(&mut producer, 10);
    producer.wait(last, Until::Durable, LONG).unwrap();
    let ConsumerStatus {
        sent, received, committed, durable, lag_ops, lag_s, pins_ring, stall, ..
    } = at_holder(&near);
    assert_eq!(
        (sent, received, committed, durable, lag_ops, lag_s, pins_ring, stall),
        (Some(10), 10, 10, 10, 0, Some(0.0), false, None)
    );
    assert!(
        matches!(&far.status().consumers[..], [own] if own.durable == 10 && own.stall.is_none())
    );

    consumer.close().unwrap();
    eventually(|| at_holder(&near).sent.is_none());
    (0..1024).for_each(|_| _ = producer.append(&[0; 240]).unwrap());
    eventually(|| near.status().producers[0].full_in_s.is_some());
    let ProducerStatus { appended, pinned, full_in_s, mut consumers, .. } =
        near.status().producers.remove(0);
    let absent = consumers.remove(0);
    assert_eq!((appended, pinned, absent.lag_ops, absent.pins_ring), (1034, MIB / 4, 1024, true));
    assert!((full_in_s.unwrap() / absent.lag_s.unwrap() - 3.0).abs() < 0.01);
    let stall = absent.stall.unwrap();
    assert!(stall.cause == StallCause::DeadConsumer && stall.detail.contains("Node::forget"));
    assert_eq!(
        [near.forget("q", "c"), near.forget("p", "c"), near.forget("p", "c")],
        [false, true, false]
    );
    assert!(near.status().events.iter().any(|event| event.text.contains("linked with \"far\"")));
}

#[test]
fn just_the_record_that_fails_can_be_skipped_whether_it_is_retried_or_halted_at() {
    for policy in [OnFailure::Retry, OnFailure::Halt] {
        let ((near, far), store) = (linked(), Store::default());
        let sink = store.hooked(|store, group| {
            if group.ops().any(|op| op.seq() == Seq(3)) {
                Err("no".into())
            } else {
                store.commit(group)
            }
        });
        let (mut producer, consumer) =
            (producer(&near, "p"), far.consumer("c").on_failure(policy).run(sink).unwrap());
        assert!(consumer.skip("p", Seq(3)).is_err());
        let last = append(&mut producer, 5);
        let cause =
            if policy == OnFailure::Halt { StallCause::Halted } else { StallCause::FailingOp };
        let is_named = |one: &ConsumerStatus| {
            one.stall.as_ref().is_some_and(|stall| {
                stall.cause == cause && stall.detail.contains("Consumer::skip")
            })
        };
        eventually(|| near.status().producers[0].consumers.iter().any(is_named));
        let obstacle =
            near.status().producers[0].consumers[0].stall.clone().unwrap().obstacle.unwrap();
        assert!(matches!(obstacle, Obstacle::Halt(_) | Obstacle::FailingRecord(Seq(3))));
        assert!(consumer.skip("p", Seq(4)).unwrap_err().to_string().contains("ends with op 3"));
        far.find_consumer("c").unwrap().skip("p", Seq(3)).unwrap();
        told(&far, "skipped ops 3 to 3");
        consumer.wait("p", last, LONG).unwrap();
        assert_eq!(store.of("p"), [1, 2, 4, 5].map(payload));
    }
}

#[test]
fn a_gap_can_be_skipped() {
    let ((near, far), store, mut ring) =
        (linked(), Store::default(), Ring::memory(4 * KIB).unwrap());
    ring.overwrite_when_full();
    let last = append(&mut near.producer("p", ring).unwrap(), 500);
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    let Cause::Gap { base, .. } = cause(consumer.wait("p", last, LONG)) else { panic!() };
    consumer.skip("p", base.seq).unwrap();
    consumer.wait("p", last, LONG).unwrap();
    assert_eq!(store.of("p"), payloads(500)[base.seq.0 as usize..]);
}

#[test]
fn a_consumer_that_is_denied_is_shown_as_refused_at_both_ends() {
    let near = Node::builder("near")
        .listen("127.0.0.1:0")
        .authorise(|_, action| action == Action::Link)
        .spawn()
        .unwrap();
    let (far, mut ring) = (dialler("far", &near), Ring::memory(MIB).unwrap());
    ring.expect_consumer("c").unwrap();
    near.producer("p", ring).unwrap();
    far.consumer("c").run(Store::default()).unwrap();
    let is_refused = |one: &ConsumerStatus| {
        one.stall.as_ref().is_some_and(|stall| {
            stall.cause == StallCause::Refused && stall.detail.contains("may not read")
        })
    };
    eventually(|| is_refused(&at_holder(&near)) && far.status().consumers.iter().any(is_refused));
}
