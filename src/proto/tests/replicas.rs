//! A set of two members. The simulator has larger ones, and their faults.

use std::sync::Arc;
use std::time::Duration;

use super::pair::{End, Pair, append, name};
use super::ports::{FakeArbiter, FakeMember};
use crate::log::MemberLog;
use crate::wire::{Ack, Member, Message, Position, Quorum, ReplicaMessage, Seq, SetRecord};

fn join(end: &mut End, arbiter: &FakeArbiter) -> Arc<MemberLog> {
    let members = ["holder", "reader"].map(|node| Member::new(name(node), format!("{node}:1")));
    let standbys = members.iter().map(|member| member.name.clone()).collect();
    let quorum = Quorum { standbys, acks: 1 };
    let first = SetRecord { members: members.into(), quorum, ..SetRecord::default() };
    end.join(Arc::new(FakeMember::new(arbiter.clone())), first)
}

/// Returns the logs of the leader, which is the holder, and of the standby.
fn led_pair() -> (Pair, [Arc<MemberLog>; 2]) {
    let (mut pair, arbiter) = (Pair::linked(), FakeArbiter::default());
    let logs = [join(&mut pair.holder, &arbiter), join(&mut pair.reader, &arbiter)];
    pair.settle();
    assert!(pair.reader.has_reported("\"holder\" leads"), "{:?}", pair.reader.events);
    (pair, logs)
}

#[test]
pub fn an_op_is_released_once_the_standby_has_acknowledged_it() {
    let (mut pair, logs) = led_pair();
    append(&mut logs[0].writer(1).unwrap(), 10);
    let mut steps = Vec::new();
    for _ in 0..20 {
        pair.run_for(Duration::from_millis(1));
        steps.push([logs[1].head(), logs[0].released(), logs[1].released()].map(|it| it.seq.0));
    }
    steps.dedup();
    assert_eq!(steps, [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]);
}

#[test]
fn an_acknowledgement_of_what_was_never_sent_ends_the_link_and_releases_nothing() {
    let (mut pair, logs) = led_pair();
    let stream = pair.reader.sent.iter().rev().find_map(|message| match message {
        Message::Replica { message: ReplicaMessage::Ack { stream, .. }, .. } => Some(*stream),
        _ => None,
    });
    let ahead = Position { seq: Seq(5), ..logs[0].head() };
    let ack = Ack { copied: ahead, held: Some(ahead), round: 0 };
    let message = ReplicaMessage::Ack { stream: stream.unwrap(), ack };
    pair.send_to_holder(&Message::Replica { producer: name("p"), message });
    assert!(pair.holder.error.as_ref().unwrap().contains("what it was not sent"));
    append(&mut logs[0].writer(1).unwrap(), 10);
    pair.settle();
    assert_eq!(logs[0].released().seq, Seq(0));
}
