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
pub struct PendingConfirm {
    shared: Arc<Shared>,
    term: u32,
    round: u64,
}

impl PendingConfirm {
    pub(super) fn ask(shared: Arc<Shared>, term: u32) -> Self {
        Self { round: shared.ask_round(), shared, term }
    }

    /// The last released op, if enough standbys have confirmed the term. It serves only reads that began
    /// before the confirmation was asked for.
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
/// Dropping it acts as running out of time does in [`hand_over`](super::Replica::hand_over).
#[must_use = "dropping it withdraws the request"]
pub struct PendingHandover {
    shared: Arc<Shared>,
    successor: Option<Name>,
}

impl PendingHandover {
    pub(super) fn ask(shared: Arc<Shared>, successor: Option<&str>) -> Result<Self, WaitError> {
        let successor = successor.map(Name::new).transpose()?;
        shared.set_handover(Some(successor.clone().map_or(Handover::ToAny, Handover::To)));
        Ok(Self { shared, successor })
    }

    /// Whether the successor is active.
    ///
    /// # Errors
    /// If the ring has stopped.
    pub fn try_wait(&self) -> Result<bool, WaitError> {
        is_done(self.shared.wait(Deadline::after(Duration::ZERO), |state| self.outcome(state)))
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
        self.shared.set_handover(None);
    }
}

impl fmt::Debug for PendingHandover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PendingHandover").field(&self.successor).finish()
    }
}
