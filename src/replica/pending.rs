//! Requests to a set's other members, which have been made and wait for an answer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use crate::base::deadline::{Deadline, is_done, unless_timed_out};
use crate::error::WaitError;
use crate::log::LogState;
use crate::proto::Handover;
use crate::wire::{Name, Seq};

/// A confirmation that has been asked for, with [`Leader::start_confirm`](super::Leader::start_confirm).
#[must_use = "it confirms nothing until `try_wait` says so"]
pub struct PendingConfirm {
    shared: Arc<Shared>,
    term: u32,
    round: u64,
}

impl PendingConfirm {
    pub(super) fn ask(shared: Arc<Shared>, term: u32) -> Self {
        Self { round: shared.ask_round(), shared, term }
    }

    /// The last released op, if enough standbys have confirmed the term.
    ///
    /// A read that began after `start_confirm` needs a confirmation of its own.
    ///
    /// # Errors
    /// If the term is over.
    pub fn try_wait(&self) -> Result<Option<Seq>, WaitError> {
        let now = Deadline::after(Duration::ZERO);
        unless_timed_out(self.shared.wait(now, |state| self.outcome(state)))
    }

    pub(super) fn outcome(&self, state: &LogState) -> Option<Result<Seq, WaitError>> {
        let member = state.member();
        if member.leadership.is_none_or(|(term, _)| term != self.term) {
            return Some(Err(self.shared.not_leader(state).into()));
        }
        (member.confirmed_round >= self.round).then_some(Ok(state.replicated.position.seq))
    }
}

impl fmt::Debug for PendingConfirm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingConfirm").field("term", &self.term).finish_non_exhaustive()
    }
}

/// A handover that has been asked for, with [`Replica::start_hand_over`](super::Replica::start_hand_over).
///
/// Dropping it withdraws the request, though a handover that has begun goes on. A later request replaces it.
#[must_use = "dropping it withdraws the request"]
pub struct PendingHandover {
    shared: Arc<Shared>,
    successor: Option<Name>,
    /// The number of the request, until it has been met.
    number: Option<u64>,
}

impl PendingHandover {
    pub(super) fn ask(shared: Arc<Shared>, successor: Option<&str>) -> Result<Self, WaitError> {
        let successor = successor.map(Name::new).transpose()?;
        let number = shared.ask_handover(successor.clone().map_or(Handover::ToAny, Handover::To));
        Ok(Self { shared, successor, number: Some(number) })
    }

    /// Whether the successor has become active. Once this is `true`, the request is over.
    ///
    /// # Errors
    /// If the ring has stopped.
    pub fn try_wait(&mut self) -> Result<bool, WaitError> {
        let now = Deadline::after(Duration::ZERO);
        if self.number.is_some() && is_done(self.shared.wait(now, |state| self.outcome(state)))? {
            self.withdraw();
        }
        Ok(self.number.is_none())
    }

    fn withdraw(&mut self) {
        if let Some(number) = self.number.take() {
            self.shared.withdraw_handover(number);
        }
    }

    pub(super) fn outcome(&self, state: &LogState) -> Option<Result<(), WaitError>> {
        let leader = state.member().stored.record.active_leader()?;
        let is_done = match &self.successor {
            Some(successor) => leader == successor,
            None => *leader != self.shared.node,
        };
        is_done.then_some(Ok(()))
    }
}

impl Drop for PendingHandover {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl fmt::Debug for PendingHandover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PendingHandover").field(&self.successor).finish()
    }
}
