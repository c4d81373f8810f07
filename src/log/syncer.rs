//! Copies appended records to the synced file, in groups, and stores the header.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Stopped;
use super::cursor::Cursor;
use super::cut::Cut;
use super::disk::Disk;
use super::header::{Header, RECORDS_AT, hash_standby};
use super::membership::Membership;
use super::registry::MAX_CONSUMERS;
use super::retention::TailSearch;
use super::settings::Role;
use super::shared::Log;
use super::state::LogState;
use crate::base::fault::Failure;
use crate::base::job::{BoxedJob, Job, Step};
use crate::base::time::{Now, coarse_wall_us};
use crate::wire::{Cause, Halt, Position};

/// The most that one sync covers, so that consumers need not wait for a whole backlog.
const MAX_GROUP_LEN: u64 = 8 << 20;
/// How long the stored synced mark and durable positions may lag.
const HEADER_LAG: Duration = Duration::from_secs(1);
/// Where ops leave before they are synced, the syncer sleeps this long between small syncs to save CPU.
const EAGER_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Syncer {
    log: Arc<Log>,
    disk: Box<dyn Disk>,
    /// The last header written.
    header: Header,
    /// When the header was first seen to lag.
    lagging_since: Option<Instant>,
    paused_until: Option<Instant>,
    /// The standbys of this opening, as a header stores them.
    standbys: Vec<u64>,
}

/// What one sync is to cover.
struct Plan {
    from: Cursor,
    to: Cursor,
    /// A new header, and the revision of the registry in it.
    header: Option<(Header, u64)>,
    cut: Option<Cut>,
}

impl Syncer {
    pub(super) fn new(log: Arc<Log>, disk: Box<dyn Disk>, header: Header) -> Self {
        let standbys = BTreeSet::from_iter(log.parts().standbys.iter().map(hash_standby));
        let standbys = standbys.into_iter().take(MAX_CONSUMERS).collect();
        Self { log, disk, header, lagging_since: None, paused_until: None, standbys }
    }

    /// A job that runs it until its log stops.
    pub fn into_job(self) -> (BoxedJob, SyncerHandle) {
        let notifier = self.log.parts().syncer.clone();
        let handle = SyncerHandle(Arc::new(Mutex::new(Some(self))));
        (BoxedJob::new(handle.clone(), notifier), handle)
    }

    /// Syncs once, if anything is due. Returns whether it did. A failure stops the log.
    #[cfg(test)]
    pub fn step(&mut self, now: Instant) -> Result<bool, Stopped> {
        self.plan(now, HEADER_LAG).map_or(Ok(false), |plan| self.carry_out(plan).map(|()| true))
    }

    /// Syncs everything, including a header that says so.
    pub fn flush(&mut self, now: Instant) -> Result<(), Stopped> {
        while let Some(plan) = self.plan(now, Duration::ZERO) {
            self.carry_out(plan)?;
        }
        Ok(())
    }

    /// The last flush of a log that has stopped. A failure becomes the reason for which it has.
    fn close(&mut self, now: Instant) {
        let is_flushed = self.flush(now).is_ok();
        let gate = &self.log.parts().gate;
        if is_flushed && gate.sent() <= self.log.lock().synced.position {
            gate.remove_sent_mark();
        }
    }

    fn poll(&mut self, now: Instant) -> Step {
        if self.log.parts().gate.is_stopped() {
            self.close(now);
            return Step::Done;
        }
        // The pause ends for a reader that is sent only synced ops, and for a promise that a takeover needs.
        if self.log.take_sync_awaited() {
            self.paused_until = None;
        }
        if self.paused_until.is_some_and(|until| now < until)
            && !self.log.lock().is_header_awaited()
        {
            return Step::Sleep(self.paused_until);
        }
        let plan = self.plan(now, HEADER_LAG).or_else(|| {
            self.log.arm_syncer();
            self.plan(now, HEADER_LAG)
        });
        let Some(plan) = plan else {
            return Step::Sleep(self.lagging_since.map(|since| since + HEADER_LAG));
        };
        let is_small = plan.header.is_none()
            && plan.to.offset - plan.from.offset < (self.log.capacity() / 64).min(256 << 10);
        if self.carry_out(plan).is_err() {
            return Step::Done;
        }
        let gate = &self.log.parts().gate;
        if is_small && gate.sends_unsynced() && !gate.counts_synced() {
            self.paused_until = Some(Now::read().instant + EAGER_PAUSE);
        }
        Step::Again
    }

    fn plan(&mut self, now: Instant, lag: Duration) -> Option<Plan> {
        let log = &*self.log;
        let mut state = log.lock();
        if let Some(Stopped::SyncFailed(_)) = state.stopped {
            return None;
        }
        let (index, from) = (&log.parts().index, state.synced);
        match state.cut.clone() {
            Some(cut) if cut.is_stored => return None,
            Some(cut) => {
                let mut header = self.next_header(&state);
                cut.apply_to(&mut header);
                let header = Some((header, state.registry.revision));
                return Some(Plan { from, to: from, header, cut: Some(cut) });
            }
            None => {}
        }
        let (head, goal) = (index.head(), from.offset + MAX_GROUP_LEN.min(log.capacity() / 4));
        let to = index.walk(from, |step| step.from.offset < goal);
        if to == from && from.offset < head && state.stopped.is_none() {
            drop(state);
            let cause = Cause::damage_at(from.position.seq.plus(1));
            log.stop(Stopped::Damaged(Halt::new(log.producer().clone(), cause)));
            return None;
        }
        let has_tail_moved = move_tail(log, &mut state, to != from);
        state.registry.end_holds(from.position);
        let superseded = superseded(&state);

        if self.lagging_since.is_none() && self.header_lags(&state) {
            self.lagging_since = Some(now);
        }
        let is_header_due = has_tail_moved
            || state.registry.revision != state.stored_revision
            || self.header.producer.is_none()
            || self.header.superseded != superseded
            || self.header.bookmark != state.bookmark
            || self.header.standbys != self.standbys
            || self.header.membership.as_ref().map(|it| (it.opening, it.is_closed))
                != state.member.as_ref().map(|it| (it.stored.opening, self.is_closed(&state)))
            || self.lagging_since.is_some_and(|since| now >= since + lag);
        let header = is_header_due.then(|| (self.next_header(&state), state.registry.revision));
        (is_header_due || to != from).then_some(Plan { from, to, header, cut: None })
    }

    /// Whether it has been closed, and has nothing left to sync.
    fn is_closed(&self, state: &LogState) -> bool {
        matches!(state.stopped, Some(Stopped::Closed))
            && state.synced.offset == self.log.parts().index.head()
            && state.cut.is_none()
    }

    fn header_lags(&self, state: &LogState) -> bool {
        self.header.synced != state.synced
            || state.registry.to_stored().ne(self.header.consumers.iter().cloned())
    }

    fn next_header(&self, state: &LogState) -> Header {
        let parts = self.log.parts();
        let mut tail_clock = parts.clocks.tail_clock();
        parts.retired.remove_from(&mut tail_clock);
        Header {
            generation: self.header.generation + 1,
            producer: Some(parts.producer.clone()),
            is_copy: matches!(parts.role, Role::Copy | Role::Member),
            term: self.header.term,
            superseded: superseded(state),
            demoted: self.header.demoted,
            birth: state.birth,
            tail: state.tail,
            tail_clock,
            synced: state.synced,
            consumers: state.registry.to_stored().collect(),
            is_mirrored: true,
            bookmark: state.bookmark.clone(),
            standbys: self.standbys.clone(),
            membership: state.member.as_ref().map(|member| Membership {
                is_closed: self.is_closed(state),
                ..member.stored.clone()
            }),
        }
    }

    fn carry_out(&mut self, plan: Plan) -> Result<(), Stopped> {
        if let Err(error) = self.write(&plan) {
            let reason = Stopped::SyncFailed(Arc::new(error));
            self.log.stop(reason.clone());
            return Err(reason);
        }
        let mut state = self.log.lock();
        state.synced = plan.to;
        self.log.parts().gate.set_synced(plan.to.offset, plan.to.position);
        if let Some((header, revision)) = plan.header {
            match state.cut.as_mut().filter(|_| plan.cut.is_some()) {
                Some(cut) => cut.is_stored = true,
                None => state.reusable = header.tail.offset,
            }
            state.stored_revision = revision;
            self.header = header;
            self.lagging_since = None;
        }
        drop(state);
        self.log.notify_loop();
        self.log.changed().notify_all();
        Ok(())
    }

    fn write(&self, plan: &Plan) -> io::Result<()> {
        let index = &self.log.parts().index;
        let mut offset = plan.from.offset;
        while offset < plan.to.offset {
            let bytes =
                index.lease(offset, plan.to.offset).expect("the tail never passes the synced mark");
            self.disk.write_at(&bytes, RECORDS_AT + offset % index.capacity())?;
            offset += bytes.len() as u64;
        }
        match &plan.header {
            Some((header, _)) => header.store(&*self.disk)?,
            None => self.disk.sync()?,
        }
        plan.cut.iter().try_for_each(|cut| cut.blank(&*self.disk, index.capacity()))
    }
}

/// Once the ring is three quarters full, empties it down to half, so that the header that allows reuse
/// is synced before the writer needs the space. Returns whether the tail has moved.
fn move_tail(log: &Log, state: &mut MutexGuard<'_, LogState>, is_syncing_anyway: bool) -> bool {
    let (index, tail) = (&log.parts().index, state.tail);
    let (head, capacity) = (index.head(), index.capacity());
    let is_writer_blocked = state.wanted_tail > tail.offset;
    if !is_writer_blocked && head - tail.offset < capacity / 4 * 3 {
        return false;
    }
    let search = TailSearch {
        goal: state.wanted_tail.max(head.saturating_sub(capacity / 2)),
        limit: state.synced.offset.min(log.parts().gate.tail_limit()),
        now_us: coarse_wall_us(),
    };
    // The loop takes this lock too. So records that may have to come from the disk are first read without it.
    let (policy, freed) = (state.retention, state.freed());
    let is_worthwhile = |new: Cursor| match new.offset - tail.offset {
        0 => false,
        gain => is_writer_blocked || is_syncing_anyway || gain >= capacity / 16,
    };
    let may_move = MutexGuard::unlocked(state, || {
        let new = search.walk(index, tail, policy, freed);
        is_worthwhile(new) && log.clock_at(new.offset).is_some()
    });
    if !may_move && !is_writer_blocked {
        return false;
    }
    let new = search.walk_and_evict(index, state, &log.parts().standbys);
    if is_worthwhile(new) {
        log.move_tail(state, new);
    }
    is_worthwhile(new)
}

/// It is stored, or an origin that has lost would open a later epoch at its next start, and win.
fn superseded(state: &LogState) -> Option<Position> {
    let Some(Stopped::Superseded(halt)) = &state.stopped else { return None };
    match *halt.cause() {
        Cause::Superseded { position, .. } => Some(position),
        _ => None,
    }
}

/// A syncer that runs as a job. It is absent once it has closed.
#[derive(Clone)]
pub(crate) struct SyncerHandle(Arc<Mutex<Option<Syncer>>>);

impl SyncerHandle {
    /// Syncs everything on this thread. A failure stops the log.
    pub fn flush(&self) {
        self.0.lock().iter_mut().for_each(|syncer| _ = syncer.flush(Now::read().instant));
    }

    /// Returns once a log that has stopped has had its last sync, on this thread or in its job.
    pub fn close(&self) {
        let mut slot = self.0.lock();
        if let Some(mut syncer) = slot.take() {
            syncer.close(Now::read().instant);
        }
    }
}

impl Job for SyncerHandle {
    fn poll(&mut self, now: Instant) -> Step {
        let mut slot = self.0.lock();
        let step = slot.as_mut().map_or(Step::Done, |syncer| syncer.poll(now));
        if step == Step::Done {
            *slot = None;
        }
        step
    }

    fn handle_panic(&mut self, panic: Failure) {
        if let Some(syncer) = self.0.lock().take() {
            syncer.log.stop(Stopped::SyncFailed(Arc::new(io::Error::other(panic))));
        }
    }
}
