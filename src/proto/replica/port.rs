//! How the protocol talks to the application's end of a member, and through that to the arbiter.

use super::status::ReplicaStatus;
use crate::wire::{Name, SetRecord};

/// It wakes the loop through the notifier of the member's log.
pub(crate) trait ReplicaPort: Send + Sync {
    /// Returns `None` if nothing has changed since the last call.
    fn take_requests(&self) -> Option<Requests>;

    /// A hash of the patterns of its writers, by which members find that they differ.
    fn writers_digest(&self) -> u64;

    /// The last round in which a read wants the leader's term confirmed.
    fn asked_round(&self) -> u64;

    /// Begins a call. There is one at a time, and its reply comes among the requests.
    fn call_arbiter(&self, call: ArbiterCall);

    /// Has the node keep a link to each of the other members.
    fn dial_members(&self, record: &SetRecord);

    /// Says in which term the member is the active leader, if in any.
    fn set_led_term(&self, term: Option<u32>);

    fn publish(&self, status: ReplicaStatus);
}

#[derive(Default)]
pub(crate) struct Requests {
    pub reply: Option<ArbiterReply>,
    /// It stands until the application withdraws it.
    pub handover: Option<Handover>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Handover {
    To(Name),
    /// To the standby that has the most.
    ToAny,
}

pub(crate) enum ArbiterCall {
    Read,
    /// If the record is no longer `old`, it is read instead.
    Swap {
        old: Box<SetRecord>,
        new: Box<SetRecord>,
    },
}

/// The arbiter's record after a call, if it has one. After a failure a swap may or may not take effect,
/// even much later.
pub(crate) type ArbiterReply = Result<Option<SetRecord>, String>;
