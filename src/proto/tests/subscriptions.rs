use std::time::Duration;

use super::pair::{Pair, append, name};
use super::ports::FakeConsumer;
use crate::event::Event;
use crate::log::{LogWriter, Release, Ring};
use crate::proto::ConsumerKind;
use crate::wire::tests::at;
use crate::wire::{
    Asked, Cause, Ending, History, Message, Opening, Position, Progress, RefusalKind, Report, Seq,
    Subscribe, Terms,
};

fn serve(pair: &mut Pair) -> LogWriter {
    pair.holder.serve(Ring::memory(4 << 20).unwrap()).0
}

fn registered(writer: &LogWriter, consumer: &str) -> Progress {
    writer.log().read_registry(|registry| registry.consumers[consumer].progress)
}

fn subscribe(consumer: &str, is_spare: bool) -> Message {
    let subscribe = Subscribe {
        producer: name("p"),
        consumer: name(consumer),
        report: Report::default(),
        terms: Terms::default(),
        is_spare,
        common: None,
        resumes_from_holder: false,
    };
    Message::Subscribe { stream: 99, subscribe }
}

#[test]
pub fn ops_flow_within_their_credit_and_reports_reach_the_log() {
    let mut pair = Pair::linked();
    let (mut writer, consumer) = (serve(&mut pair), pair.reader.consume(FakeConsumer::fresh()));
    (0..3).for_each(|_| append(&mut writer, 200_000));
    for seq in 1..=3 {
        pair.settle();
        assert_eq!(consumer.received(), seq, "any positive credit admits one batch");
        consumer.commit();
    }
    pair.settle();
    assert_eq!(registered(&writer, "c"), Progress::at(writer.position()));
}

#[test]
fn a_consumer_on_the_holders_own_node_is_served_with_nothing_on_any_link() {
    let mut pair = Pair::linked();
    let (mut writer, consumer) = (serve(&mut pair), pair.holder.consume(FakeConsumer::fresh()));
    pair.settle();
    append(&mut writer, 10);
    assert!(pair.holder.step(Duration::ZERO, &[]).is_empty());
    assert_eq!(consumer.received(), 1);
}

#[test]
pub fn a_waiter_has_the_consumer_asked_for_a_report() {
    let mut pair = Pair::linked();
    let (mut writer, consumer) = (serve(&mut pair), pair.reader.consume(FakeConsumer::fresh()));
    let asked = Asked { committed: Seq(1), ..Asked::default() };
    writer.log().ask(&mut writer.log().lock(), asked);
    pair.settle();
    assert_eq!(consumer.track().asked, Asked::default(), "an ask follows the op that it names");
    append(&mut writer, 10);
    pair.settle();
    assert_eq!(consumer.track().asked, asked);
}

#[test]
pub fn a_closed_log_is_withdrawn() {
    let mut pair = Pair::linked();
    let (_writer, consumer) = (serve(&mut pair), pair.reader.consume(FakeConsumer::fresh()));
    pair.settle();
    assert!(consumer.track().is_subscribed);
    pair.holder.endpoint.remove_log(&name("p"), pair.holder.now);
    pair.settle();
    assert!(!consumer.track().is_subscribed);
}

#[test]
pub fn a_fork_is_judged_by_the_holder_which_hears_of_the_halt() {
    let mut pair = Pair::linked();
    let _writer = serve(&mut pair);
    let consumer = pair.reader.consume(FakeConsumer::new("c", ConsumerKind::Sink, at(1, 5)));
    pair.settle();
    let halt = consumer.track().halt.clone().unwrap();
    assert_eq!(*halt.cause(), Cause::Recreated { position: at(1, 5) });
    assert!(
        matches!(&pair.holder.events[..], [Event::Halted { halt: heard, .. }] if *heard == halt)
    );
}

#[test]
fn a_second_consumer_of_one_name_is_refused_with_a_code() {
    let mut pair = Pair::linked();
    let (_writer, _local) = (serve(&mut pair), pair.holder.consume(FakeConsumer::fresh()));
    pair.settle();
    pair.reader.consume(FakeConsumer::fresh());
    pair.run_for(Duration::from_secs(2));
    assert!(matches!(
        pair.reader.events[..],
        [Event::Refused { kind: RefusalKind::NameTaken, .. }]
    ));
    let refusals = pair
        .holder
        .sent
        .iter()
        .filter(|it| matches!(it, Message::End { ending: Ending::Refused { .. }, .. }));
    assert!(refusals.count() > 2, "it keeps asking");
}

#[test]
fn a_holder_is_told_that_a_consumer_has_no_room_for_its_producer() {
    let mut pair = Pair::linked();
    pair.reader.consume(FakeConsumer::fresh()).track().is_full = true;
    let _writer = serve(&mut pair);
    pair.settle();
    assert!([&pair.holder, &pair.reader].iter().all(|end| end.has_reported("4096 producers")));
}

#[test]
pub fn a_spare_subscription_is_told_when_its_holder_has_more() {
    let mut pair = Pair::linked();
    let mut writer = serve(&mut pair);
    append(&mut writer, 10);
    pair.send_to_holder(&subscribe("spare", true));
    assert!(pair.holder.has_sent(|message| *message == Message::Ahead { stream: 99 }));
    assert_eq!(registered(&writer, "spare"), Progress::default(), "ops are kept for it");
    pair.send_to_holder(&Message::Unsubscribe { stream: 99, halt: None });
    assert!(!writer.log().read_registry(|registry| registry.consumers["spare"].is_linked));
}

#[test]
fn a_report_of_ops_that_were_not_sent_ends_the_link() {
    let mut pair = Pair::linked();
    let writer = serve(&mut pair);
    pair.send_to_holder(&subscribe("c", false));
    let report = Report { progress: Progress::at(writer.position()), ..Report::default() };
    pair.send_to_holder(&report.into_message(99));
    assert!(pair.holder.error.unwrap().contains("ops that it was not sent"));
}

#[test]
pub fn a_standby_is_sent_the_roster() {
    let mut pair = Pair::linked();
    let mut ring = Ring::memory(4096).unwrap();
    ring.set_release(Release::Replicated(&["standby"])).unwrap();
    ring.expect_consumer("other").unwrap();
    let (writer, _) = pair.holder.serve(ring);
    let standby =
        pair.reader.consume(FakeConsumer::new("standby", ConsumerKind::Relay, Position::START));
    pair.settle();
    assert!(standby.track().roster.as_ref().unwrap().keys().eq([&name("other")]));
    writer.log().forget("other");
    pair.settle();
    assert_eq!(standby.track().roster, Some([].into()));
}

#[test]
fn a_position_is_judged_by_where_it_lies_against_the_history() {
    let opening = |ordinal, parent| Opening { epoch: at(ordinal, 0).epoch, parent };
    let (base, head) = (at(20, 5), at(40, 15));
    let history = History {
        birth: at(10, 0).epoch,
        base,
        openings: vec![opening(30, at(20, 8)), opening(40, at(30, 12))],
        head,
    };
    for position in [base, at(20, 8), at(30, 8), at(30, 12), at(40, 12), head] {
        assert_eq!(history.check(position), Ok(()), "{position}");
    }
    let judge = |position| history.check(position).unwrap_err();
    for position in [Position::START, at(10, 3), at(20, 4)] {
        assert_eq!(judge(position), Cause::Gap { position, base });
    }
    assert_eq!(judge(at(9, 1)), Cause::Recreated { position: at(9, 1) });
    assert_eq!(judge(at(25, 9)), Cause::UnknownEpoch { position: at(25, 9) });
    for position in [at(40, 16), at(41, 2)] {
        assert_eq!(judge(position), Cause::Superseded { position, head });
    }
    assert_eq!(judge(at(20, 9)), Cause::Fork { position: at(20, 9), common: Seq(8) });
}

#[test]
fn a_snapshot_that_waits_for_a_standby_asks_for_no_turns() {
    let mut pair = Pair::linked();
    let mut ring = Ring::memory(4096).unwrap();
    ring.set_release(Release::Replicated(&["absent"])).unwrap();
    ring.overwrite_when_full();
    ring.offer_snapshots(|| Ok((Seq(100), &b"state"[..])));
    let (mut writer, _) = pair.holder.serve(ring);
    (0..100).for_each(|_| append(&mut writer, 100));
    let consumer = pair.reader.consume(FakeConsumer::fresh().accepting_snapshots());
    pair.settle();
    assert_eq!((consumer.received(), pair.holder.endpoint.connections().queued()), (0, 0));
    writer.log().forget("absent");
    pair.settle();
    assert_eq!(consumer.received(), 100);
}
