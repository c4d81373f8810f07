//! Appending to a replica set, for as long as one term lasts.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pending::PendingConfirm;
use super::shared::Shared;
use crate::base::deadline::{Deadline, is_done};
use crate::error::WaitError;
use crate::log::{AppendError, LogState, LogWriter, NotLeader, fill_group};
use crate::produce::{DependencyTracker, DependsOn, Until, until_room, wait_on_log};
use crate::wire::record::Kind;
use crate::wire::{Draft, Fate, InvalidName, Seq, group_len};

/// How often a full ring is tried again, since not all that makes room wakes the writer.
const RECHECK: Duration = Duration::from_millis(1);

/// The right to append to a replica set in one term, from [`Replica::lead`](super::Replica::lead).
///
/// An append returns once the op is in this member's ring. Tell nobody of the op before it is
/// [released](Until::Released), since a takeover drops what is not. Once the term is over, appends fail
/// with [`AppendError::NotLeader`]. Several threads may each have a `Leader` of their own.
pub struct Leader {
    shared: Arc<Shared>,
    term: u32,
    tracker: DependencyTracker,
    timeout: Duration,
}

impl Leader {
    pub(super) fn new(shared: Arc<Shared>, term: u32) -> Result<Self, WaitError> {
        let recorded = shared.log.writer(term).map(|writer| writer.clock());
        let recorded = recorded.ok_or_else(|| not_leader(&shared))?;
        let (clock, producer) =
            (shared.context.clock().clone(), shared.log.log().producer().clone());
        let tracker = DependencyTracker::new(clock, producer, recorded);
        Ok(Self { shared, term, tracker, timeout: Duration::MAX })
    }

    /// Its term. With a seq, that names an op whose [fate](super::Replica::fate) can be learnt.
    pub fn term(&self) -> u32 {
        self.term
    }

    /// Limits how long appends wait for room. `None`, the default, waits for as long as it leads.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout.unwrap_or(Duration::MAX);
    }

    /// As [`Producer::depend_on`](crate::Producer::depend_on).
    ///
    /// # Errors
    /// If a name is not valid.
    pub fn depend_on(&mut self, consumers: DependsOn<'_>) -> Result<(), InvalidName> {
        self.tracker.depend_on(consumers)
    }

    /// Appends one op, of a little less than an eighth of the ring at most.
    ///
    /// # Errors
    /// If the term is over, and otherwise as for [`Producer::append`](crate::Producer::append).
    #[inline]
    pub fn append<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        let op = op.into();
        if !op.is_plain() {
            return self.append_group([op]);
        }
        self.store(|writer, clock| {
            writer.append(Kind::Plain, clock, op.payload.len(), Some(Duration::ZERO), |body| {
                body.copy_from_slice(op.payload);
                Ok((body.len(), 1))
            })
        })
    }

    /// Appends ops as one record, which is kept or dropped whole. Returns the seq of the last.
    ///
    /// # Errors
    /// As for [`append`](Self::append).
    pub fn append_group<'a, I>(&mut self, ops: I) -> Result<Seq, AppendError>
    where
        I: IntoIterator<Item: Into<Draft<'a>>, IntoIter: Clone>,
    {
        let ops = ops.into_iter().map(Into::into);
        self.store(|writer, clock| {
            let len = group_len(ops.clone(), writer.max_body())?;
            writer.append(Kind::Group, clock, len, Some(Duration::ZERO), |body| {
                fill_group(ops.clone(), body)
            })
        })
    }

    /// As [`append`](Self::append), but returns [`AppendError::Full`] instead of waiting.
    ///
    /// # Errors
    /// As for `append`.
    pub fn try_append<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        self.without_waiting(|leader| leader.append(op))
    }

    /// The same for [`append_group`](Self::append_group).
    ///
    /// # Errors
    /// As for `append`.
    pub fn try_append_group(&mut self, ops: &[Draft<'_>]) -> Result<Seq, AppendError> {
        self.without_waiting(|leader| leader.append_group(ops.iter().copied()))
    }

    /// As [`append`](Self::append), as a future. One that is dropped has appended nothing.
    ///
    /// # Errors
    /// As for `append`.
    pub async fn append_async<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        let (op, shared) = (op.into(), self.shared.clone());
        until_room(shared.log.log(), &shared.context, || self.try_append(op)).await
    }

    /// The same for [`append_group`](Self::append_group).
    ///
    /// # Errors
    /// As for `append`.
    pub async fn append_group_async(&mut self, ops: &[Draft<'_>]) -> Result<Seq, AppendError> {
        let shared = self.shared.clone();
        until_room(shared.log.log(), &shared.context, || self.try_append_group(ops)).await
    }

    fn without_waiting<T>(&mut self, append: impl FnOnce(&mut Self) -> T) -> T {
        let timeout = std::mem::take(&mut self.timeout);
        let outcome = append(self);
        self.timeout = timeout;
        outcome
    }

    /// The loop needs the writer to end the term, so a full ring is waited for without it.
    #[inline]
    fn store(
        &mut self,
        append: impl Fn(&mut LogWriter, &[u8]) -> Result<Seq, AppendError>,
    ) -> Result<Seq, AppendError> {
        let (shared, mut deadline) = (&*self.shared, None);
        loop {
            let clock = self.tracker.pending()?;
            let Some(mut writer) = shared.log.writer(self.term) else {
                return Err(shared
                    .log
                    .stopped()
                    .map_or_else(|| not_leader(shared).into(), Into::into));
            };
            let before = writer.seq();
            match append(&mut writer, clock) {
                Ok(seq) if seq != before => {
                    self.tracker.recorded();
                    return Ok(seq);
                }
                Err(AppendError::Full) => drop(writer),
                outcome => return outcome,
            }
            let (log, deadline) =
                (shared.log.log(), deadline.get_or_insert_with(|| Deadline::after(self.timeout)));
            deadline.wait_at_most(
                Some(Instant::now() + RECHECK),
                &log.changed().threads,
                &mut log.lock(),
            )?;
        }
    }

    /// Waits until op `seq` is released, and has then got as far as `until` says.
    ///
    /// It may be called after the term is over, and then waits to learn the op's fate from the next
    /// leader. [`Duration::ZERO`] only asks.
    ///
    /// # Errors
    /// [`WaitError::Dropped`] if a later leader has gone on without the op, and otherwise as for
    /// [`Producer::wait`](crate::Producer::wait).
    pub fn wait(&self, seq: Seq, until: Until, timeout: Duration) -> Result<(), WaitError> {
        self.check_appended(seq)?;
        let deadline = Deadline::after(timeout);
        self.shared.wait(deadline, |state| self.outcome(state, seq))?;
        if until == Until::Released {
            return Ok(());
        }
        wait_on_log(self.shared.log.log(), None, seq, until, deadline)
    }

    /// Whether op `seq` is released, and has got as far as `until` says.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self, seq: Seq, until: Until) -> Result<bool, WaitError> {
        is_done(self.wait(seq, until, Duration::ZERO))
    }

    /// As [`wait`](Self::wait), as a future.
    ///
    /// # Errors
    /// As for `wait`.
    pub async fn wait_async(&self, seq: Seq, until: Until) -> Result<(), WaitError> {
        self.shared.log.log().changed().retry(|| self.wait(seq, until, Duration::ZERO)).await
    }

    fn check_appended(&self, seq: Seq) -> Result<(), WaitError> {
        let is_ahead = self.shared.log.writer(self.term).is_some_and(|writer| seq > writer.seq());
        if is_ahead { Err(WaitError::NotAppended(seq)) } else { Ok(()) }
    }

    fn outcome(&self, state: &LogState, seq: Seq) -> Option<Result<(), WaitError>> {
        match state.fate(self.term, seq) {
            Fate::Kept => Some(Ok(())),
            Fate::Dropped => Some(Err(WaitError::Dropped(seq))),
            Fate::Undecided => None,
            Fate::Forgotten => Some(Err(self.shared.not_leader(state).into())),
        }
    }

    /// Has enough standbys confirm that it still leads, and returns the last released op.
    ///
    /// A read of a consumer that has committed that op is linearizable. No clock is trusted, so this takes
    /// a round trip, which calls that overlap share.
    ///
    /// # Errors
    /// If the term is over, or the time runs out.
    pub fn confirm(&self, timeout: Duration) -> Result<Seq, WaitError> {
        let request = self.start_confirm();
        self.shared.wait(Deadline::after(timeout), |state| request.outcome(state))
    }

    /// As [`confirm`](Self::confirm), but only asks, and returns at once.
    pub fn start_confirm(&self) -> PendingConfirm {
        PendingConfirm::ask(self.shared.clone(), self.term)
    }

    /// As [`confirm`](Self::confirm), as a future.
    ///
    /// # Errors
    /// If the term is over.
    pub async fn confirm_async(&self) -> Result<Seq, WaitError> {
        let request = self.start_confirm();
        self.shared.until(|state| request.outcome(state)).await
    }
}

#[cold]
fn not_leader(shared: &Shared) -> NotLeader {
    shared.not_leader(&shared.log.log().lock())
}

impl fmt::Debug for Leader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leader").field("term", &self.term).finish_non_exhaustive()
    }
}
