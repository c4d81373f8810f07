//! When a member calls its arbiter, and what it makes of the replies.

use std::time::{Duration, Instant};

use super::port::{ArbiterCall, ArbiterReply, ReplicaPort};
use crate::error::{Remedy, SetProblem};
use crate::wire::SetRecord;

/// How often the record is read, for the changes that operators make to it.
const READ_GAP: Duration = Duration::from_millis(250);
/// A call that has taken this long counts as a failure until it ends.
const LONG_CALL: Duration = Duration::from_secs(2);

const OTHER_SET: &str = "it has another set of this name. Check its address, or move this member's set to \
    an arbiter that has none";

pub(super) struct ArbiterClient {
    call: Option<Call>,
    read_at: Instant,
    /// Why the last call failed.
    failure: Option<SetProblem>,
    has_answered: bool,
}

struct Call {
    began: Instant,
    /// The record that was known then. The reply can be no older, unless the arbiter has gone back.
    known: SetRecord,
}

impl ArbiterClient {
    pub fn new(now: Instant) -> Self {
        Self { call: None, read_at: now, failure: None, has_answered: false }
    }

    /// Whether it has given a record since this member started.
    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    pub fn is_usable(&self, now: Instant) -> bool {
        self.failure.is_none() && self.call.as_ref().is_none_or(|call| now < call.began + LONG_CALL)
    }

    pub fn problem(&self, now: Instant) -> Option<SetProblem> {
        let slow = || SetProblem::new(unusable("it does not answer"));
        (!self.is_usable(now)).then(|| self.failure.clone().unwrap_or_else(slow))
    }

    /// Whether a change that is proposed now would be sent.
    pub fn is_free(&self) -> bool {
        self.call.is_none() && self.failure.is_none()
    }

    /// Sends the proposal if it [is free](Self::is_free). Otherwise it reads the record when that is due.
    pub fn poll(
        &mut self,
        known: &SetRecord,
        proposal: Option<SetRecord>,
        port: &dyn ReplicaPort,
        now: Instant,
    ) {
        let call = match proposal.filter(|_| self.is_free()) {
            Some(new) => ArbiterCall::Swap { old: Box::new(known.clone()), new: Box::new(new) },
            None if self.call.is_none() && now >= self.read_at => ArbiterCall::Read,
            None => return,
        };
        self.call = Some(Call { began: now, known: known.clone() });
        port.call_arbiter(call);
    }

    /// Returns the arbiter's record, if it can be believed.
    pub fn handle_reply(&mut self, reply: ArbiterReply, now: Instant) -> Option<SetRecord> {
        let known = self.call.take()?.known;
        self.read_at = now + READ_GAP;
        let reply = reply.map_err(|failure| SetProblem::new(unusable(&failure)));
        let verdict = reply.and_then(|found| {
            let fault = match &found {
                _ if known.version == 0 => return Ok(found),
                None => "it has no record of the set",
                Some(newer) if newer.follows(&known) => return Ok(found),
                Some(other) if other.id != known.id && other.term > 0 => {
                    return Err(SetProblem::new(unusable(OTHER_SET)));
                }
                Some(other) if other.id != known.id => "it has only a new, empty set of this name",
                Some(_) => "its record of the set is older than this member's",
            };
            let reason = format!(
                "{fault}. Check its address. If it has been restored or replaced, have the member that led \
                last give it the record again (Replica::restore_record)"
            );
            Err(SetProblem::with_remedy(unusable(&reason), Remedy::RestoreRecord))
        });
        self.failure = verdict.as_ref().err().cloned();
        verdict.ok().flatten().inspect(|_| self.has_answered = true)
    }
}

fn unusable(reason: &str) -> String {
    format!("no takeover is possible, as its arbiter cannot be used: {reason}")
}
