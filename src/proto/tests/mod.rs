//! Two real endpoints, joined by queues in memory, on virtual time.

mod channels;
mod framing;
mod hand_back;
mod links;
mod pair;
mod ports;
mod replicas;
mod subscriptions;

use pair::SENT_TAGS;

use crate::wire::{Field, Malformed, Message};

/// The decoder is asked which tags exist, so a new message fails this until it has a test.
#[test]
fn the_tests_here_exchange_every_message() {
    links::a_link_comes_up_and_measures_its_round_trip();
    links::a_node_that_leaves_says_goodbye();
    links::a_denied_offer_is_reported_at_both_ends_and_ignored();
    subscriptions::ops_flow_within_their_credit_and_reports_reach_the_log();
    subscriptions::a_waiter_has_the_consumer_asked_for_a_report();
    subscriptions::a_closed_log_is_withdrawn();
    subscriptions::a_fork_is_judged_by_the_holder_which_hears_of_the_halt();
    subscriptions::a_spare_subscription_is_told_when_its_holder_has_more();
    subscriptions::a_standby_is_sent_the_roster();
    hand_back::unsynced_ops_come_back_after_a_power_loss();
    channels::messages_flow_within_their_credit_until_a_close();
    replicas::an_op_is_released_once_the_standby_has_acknowledged_it();

    let decodes = |tag: u8| {
        let fields: [&[u8]; 3] = [&[0; 512], &[1; 512], b"\x01p\x02"];
        let bodies = fields.into_iter().map(|fields| [&[tag], fields].concat());
        bodies.map(|body| Message::take(&mut &body[..])).any(|outcome| outcome != Err(Malformed))
    };
    let sent = SENT_TAGS.take();
    let last = *sent.last().unwrap();
    assert_eq!(Vec::from_iter(sent), Vec::from_iter(1..=last));
    assert!(decodes(last) && !decodes(last + 1));
}
