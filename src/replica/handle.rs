//! The application's handle on a member.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arbiter::{Arbiter, MAX_ATTEMPTS};
use super::leader::Leader;
use super::pending::PendingHandover;
use super::set::SetError;
use super::shared::{Shared, SharedRef};
use crate::base::deadline::{Deadline, unless_timed_out};
use crate::consume::{Consumer, ConsumerTable};
use crate::error::WaitError;
use crate::log::Stopped;
use crate::proto::{ConsumerKind, ConsumerPort, ReplicaStatus};
use crate::wire::{Fate, Seq, SetRecord};

/// This node's member of a replica set. Dropping the handle leaves the member running.
#[derive(Clone)]
pub struct Replica {
    shared: Arc<Shared>,
    shared_ref: Arc<SharedRef>,
    consumers: Arc<ConsumerTable>,
}

impl Replica {
    pub(super) fn new(
        shared: Arc<Shared>,
        shared_ref: Arc<SharedRef>,
        consumers: Arc<ConsumerTable>,
    ) -> Self {
        Self { shared, shared_ref, consumers }
    }

    /// The producer that the set holds.
    pub fn name(&self) -> &str {
        self.shared.log.log().producer()
    }

    /// Who leads, how far each member has got, and whether the set could survive a loss.
    pub fn status(&self) -> ReplicaStatus {
        self.shared.status()
    }

    /// Waits until this member leads, and the node's own consumers of the set have committed every op of
    /// earlier leaders. So their state is the set's, and the next op may be based on it.
    ///
    /// # Errors
    /// [`WaitError::NotLeader`] if the time runs out before it leads, and otherwise as for
    /// [`Consumer::wait`](crate::Consumer::wait).
    pub fn lead(&self, timeout: Duration) -> Result<Leader, WaitError> {
        let began = Instant::now();
        let (term, after) =
            unless_timed_out(self.shared.await_leadership(Deadline::after(timeout)))?
                .ok_or_else(|| self.shared.not_leader(&self.shared.log.log().lock()))?;
        for consumer in self.consumers.followers_of(self.name()) {
            consumer.wait(self.name(), after, timeout.saturating_sub(began.elapsed()))?;
        }
        Leader::new(self.shared.clone(), term)
    }

    /// The right to append, if [`lead`](Self::lead) would give it without waiting.
    ///
    /// # Errors
    /// As for `lead`.
    pub fn try_lead(&self) -> Result<Option<Leader>, WaitError> {
        match self.lead(Duration::ZERO) {
            Err(WaitError::NotLeader(_)) => Ok(None),
            outcome => unless_timed_out(outcome),
        }
    }

    /// As [`lead`](Self::lead), as a future.
    ///
    /// # Errors
    /// As for `lead`.
    pub async fn lead_async(&self) -> Result<Leader, WaitError> {
        let attempt = || self.shared.await_leadership(Deadline::after(Duration::ZERO));
        let (term, after) = self.shared.log.log().leadership_changed().retry(attempt).await?;
        for consumer in self.consumers.followers_of(self.name()) {
            consumer.wait_async(self.name(), after).await?;
        }
        Leader::new(self.shared.clone(), term)
    }

    /// What has become of op `seq`, which the leader of [`term`](Leader::term) appended. Any member can tell.
    pub fn fate(&self, term: u32, seq: Seq) -> Fate {
        self.shared.log.log().lock().fate(term, seq)
    }

    /// If this member leads, has another take over once that has every op, and waits until it is active.
    ///
    /// With no `successor` named, it is the standby that has the most. Appends fail from when the handover
    /// begins. If the time runs out before that, or the successor fails, this member goes on leading.
    ///
    /// # Errors
    /// If `successor` is no valid name, the time runs out, or the ring stops.
    pub fn hand_over(&self, successor: Option<&str>, timeout: Duration) -> Result<(), WaitError> {
        let request = self.start_hand_over(successor)?;
        self.shared.wait(Deadline::after(timeout), |state| request.outcome(state))
    }

    /// As [`hand_over`](Self::hand_over), but only asks, and returns at once.
    ///
    /// # Errors
    /// If `successor` is no valid name.
    pub fn start_hand_over(&self, successor: Option<&str>) -> Result<PendingHandover, WaitError> {
        PendingHandover::ask(self.shared.clone(), successor)
    }

    /// As [`hand_over`](Self::hand_over), as a future. Dropping it acts as running out of time does.
    ///
    /// # Errors
    /// As for `hand_over`.
    pub async fn hand_over_async(&self, successor: Option<&str>) -> Result<(), WaitError> {
        let request = self.start_hand_over(successor)?;
        self.shared.until(|state| request.outcome(state)).await
    }

    /// Gives the arbiter this member's record of the set, if it has an older one, none, or that of a new
    /// set which has never had a leader.
    ///
    /// This is for an arbiter that has been restored from a backup, or replaced. Call it on the member that
    /// led last. If another has seen a later record, that one goes on refusing the arbiter.
    ///
    /// # Errors
    /// If the arbiter fails, or has another set of this name.
    pub fn restore_record(&self, arbiter: &mut dyn Arbiter) -> Result<(), SetError> {
        let own = self.shared.log.stored_record();
        if own.version == 0 {
            return Err(SetError::Missing(self.name().into()));
        }
        for _ in 0..MAX_ATTEMPTS {
            let found = arbiter.read(self.name()).map_err(SetError::Arbiter)?;
            match found.as_deref().map(SetRecord::decode) {
                Some(Ok(found)) if found.id != own.id && found.term > 0 => {
                    let reason = "the arbiter has another set of this name: use another arbiter";
                    return Err(SetError::Refused(reason.into()));
                }
                Some(Ok(found)) if found.follows(&own) => return Ok(()),
                _ => {}
            }
            let swapped = arbiter.compare_and_set(self.name(), found.as_deref(), &own.encode());
            if swapped.map_err(SetError::Arbiter)? {
                return Ok(());
            }
        }
        Err(SetError::Contended)
    }

    /// Syncs the ring and takes the member off its node. It stays a member, and if it led, another takes over.
    ///
    /// The ring's directory is let go once every clone and every [`Leader`] has been dropped.
    ///
    /// # Errors
    /// If the ring could not be synced.
    pub fn close(self) -> Result<(), Stopped> {
        let Shared { context, log, intake, .. } = &*self.shared;
        self.shared_ref.detach();
        intake.lock().take().into_iter().for_each(|(_, intake)| intake.ask_to_close());
        context.logs().remove(log.log());
        // The intake of this term or an earlier one holds the ring until it has ended. What it leaves
        // unreleased, its writers still have.
        let found = self.consumers.find(self.name());
        if let Some(intake) = found.filter(|it| it.profile().kind == ConsumerKind::Intake) {
            let _ = Consumer::new(intake).close();
        }
        context.await_loop();
        log.stopped().filter(|reason| !matches!(reason, Stopped::Closed)).map_or(Ok(()), Err)
    }

    #[cfg(test)]
    pub(crate) fn log(&self) -> &crate::log::MemberLog {
        &self.shared.log
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.name()).finish()
    }
}
