//! Copies appended records to the synced file, in groups, and stores the header.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Parker;

use super::Stopped;
use super::disk::Disk;
use super::header::{Header, RECORDS_AT};
use super::index::Cursor;
use super::log::{Log, State};
use super::map::Map;
use super::witness::Witness;
use crate::base::time::coarse_wall_us;
use crate::wire::{Cause, Halt, Position};

/// The most that one sync covers, so that consumers need not wait for a whole backlog.
const MAX_GROUP_LEN: u64 = 8 << 20;
/// How long the stored synced mark and durable positions may lag.
const HEADER_LAG: Duration = Duration::from_secs(1);

/// The pause after a small sync of ops that have left already. Back to back, such syncs would take a
/// core from the loop and make nothing safer than the consumers have made it.
const EARLY_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Syncer {
    log: Arc<Log>,
    disk: Box<dyn Disk>,
    /// The last header written.
    header: Header,
    /// When the header was first seen to lag.
    lagging_since: Option<Instant>,
    /// The standbys of this opening, as a header stores them.
    standbys: Vec<u64>,
}

/// What one sync is to cover.
struct Plan {
    from: Cursor,
    to: Cursor,
    /// A new header, and the revision of the registry in it.
    header: Option<(Header, u64)>,
}

impl Syncer {
    pub(super) fn new(log: Arc<Log>, disk: Box<dyn Disk>, header: Header) -> Self {
        let standbys = log.mode.hashed_standbys();
        Self { log, disk, header, lagging_since: None, standbys }
    }

    /// Syncs once, if anything is due. Returns whether it did. A failure stops the ring.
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

    /// The last flush of a ring that has stopped, after which nobody holds anything unsynced.
    pub fn close(&mut self, now: Instant) -> Result<(), Stopped> {
        self.flush(now)?;
        let mut state = self.log.lock();
        if state.sent <= state.synced.position {
            state.witness.take().into_iter().for_each(Witness::dismiss);
        }
        Ok(())
    }

    fn plan(&mut self, now: Instant, lag: Duration) -> Option<Plan> {
        let log = &*self.log;
        let mut state = log.lock();
        if let Some(Stopped::SyncFailed(_)) = state.stopped {
            return None;
        }
        let (from, head) = (state.synced, log.map.head());
        let goal = from.offset + MAX_GROUP_LEN.min(log.capacity() / 4);
        let to = state.index.walk(&log.map, from, |from, _| from.offset < goal);
        if to == from && from.offset < head && state.stopped.is_none() {
            drop(state);
            let cause = Cause::damage_at(from.position.seq.plus(1));
            log.stop(Stopped::Damaged(Halt::new(log.producer.clone(), cause)));
            return None;
        }
        state.registry.end_holds(from.position);
        let superseded = superseded(&state);

        let moved = self.move_tail(&mut state, to != from);
        if self.lagging_since.is_none() && self.header_lags(&state) {
            self.lagging_since = Some(now);
        }
        let due = moved
            || state.registry.revision != state.stored_revision
            || self.header.producer.is_none()
            || self.header.superseded != superseded
            || self.header.bookmark != state.bookmark
            || self.header.standbys != self.standbys
            || self.lagging_since.is_some_and(|since| now >= since + lag);
        let header = due.then(|| Header {
            generation: self.header.generation + 1,
            producer: Some(log.producer.clone()),
            is_copy: log.is_copy,
            term: self.header.term,
            superseded,
            demoted: self.header.demoted,
            birth: state.birth,
            tail: state.index.tail,
            tail_clock: state.index.tail_clock.clone(),
            synced: from,
            consumers: state.registry.to_stored().collect(),
            is_mirrored: true,
            bookmark: state.bookmark.clone(),
            standbys: self.standbys.clone(),
        });
        let header = header.map(|header| (header, state.registry.revision));
        (due || to != from).then_some(Plan { from, to, header })
    }

    fn header_lags(&self, state: &State) -> bool {
        self.header.synced != state.synced
            || state.registry.to_stored().ne(self.header.consumers.iter().cloned())
    }

    /// Once the ring is three quarters full, empties it down to half, so that the header that
    /// allows reuse is synced before the writer needs the space.
    fn move_tail(&self, state: &mut State, syncing_anyway: bool) -> bool {
        let (head, capacity, tail) = (self.log.map.head(), self.log.capacity(), state.index.tail);
        let blocked = state.wanted > tail.offset;
        if !blocked && head - tail.offset < capacity / 4 * 3 {
            return false;
        }
        let goal = state.wanted.max(head.saturating_sub(capacity / 2));
        let new = state.free_tail(&self.log.map, goal, state.synced.offset, coarse_wall_us());
        let gain = new.offset - tail.offset;
        let worthwhile = gain > 0 && (blocked || syncing_anyway || gain >= capacity / 16);
        if worthwhile {
            state.move_tail(&self.log.map, new);
        }
        worthwhile
    }

    fn carry_out(&mut self, plan: Plan) -> Result<(), Stopped> {
        if let Err(error) = self.write(&plan) {
            let reason = Stopped::SyncFailed(Arc::new(error));
            self.log.stop(reason.clone());
            return Err(reason);
        }
        let mut state = self.log.lock();
        state.synced = plan.to;
        self.log.synced.store(plan.to.offset, Ordering::Release);
        self.log.has_opened.store(plan.to.position >= state.latest(), Ordering::Release);
        if let Some((header, revision)) = plan.header {
            (state.reusable, state.stored_revision) = (header.tail.offset, revision);
            (self.header, self.lagging_since) = (header, None);
        }
        drop(state);
        self.log.tell_loop();
        self.log.changed.notify_all();
        Ok(())
    }

    fn write(&self, plan: &Plan) -> io::Result<()> {
        let map = &self.log.map;
        let mut offset = plan.from.offset;
        while offset < plan.to.offset {
            let end = plan.to.offset.min(map.lap_end(offset));
            let bytes =
                Map::lease(map, offset..end).expect("the tail never passes the synced mark");
            self.disk.write_at(&bytes, RECORDS_AT + offset % map.capacity())?;
            offset = end;
        }
        let Some((header, _)) = &plan.header else { return self.disk.sync() };
        header.write(&*self.disk)?;
        self.disk.sync()?;
        header.mirror(&*self.disk)
    }

    fn step_or_sleep(&mut self, parker: &Parker) -> Result<bool, Stopped> {
        if self.log.is_early() {
            self.log.append_bell.arm();
        }
        let has_synced = self.step(Instant::now())?;
        if !has_synced && !self.log.stopped.load(Ordering::Relaxed) {
            match self.lagging_since {
                Some(since) => parker.park_deadline(since + HEADER_LAG),
                None => parker.park(),
            }
        }
        Ok(has_synced)
    }

    /// Runs on a thread until the ring stops. `parker` is the one that the syncer's bell wakes.
    pub fn spawn(mut self, parker: Parker) -> io::Result<JoinHandle<()>> {
        let bell = self.log.syncer_bell.clone().expect("a ring on disk has a syncer's bell");
        let run = move || -> Result<(), Stopped> {
            while !self.log.stopped.load(Ordering::Relaxed) {
                let before = (self.log.synced.load(Ordering::Relaxed), self.header.generation);
                let has_synced =
                    self.step(Instant::now())? || bell.park(|| self.step_or_sleep(&parker))?;
                let len = self.log.synced.load(Ordering::Relaxed) - before.0;
                let is_small = len < (self.log.capacity() / 64).min(256 << 10)
                    && self.header.generation == before.1;
                if has_synced && is_small && self.log.is_early() {
                    std::thread::sleep(EARLY_PAUSE);
                }
            }
            self.close(Instant::now())
        };
        // A failure is not lost: it is the reason for which the ring has stopped.
        std::thread::Builder::new().name("oncewire-sync".into()).spawn(move || drop({ run }()))
    }
}

/// It is remembered, or a loser that was restarted would open a later epoch and win.
fn superseded(state: &State) -> Option<Position> {
    let Some(Stopped::Superseded(halt)) = &state.stopped else { return None };
    match *halt.cause() {
        Cause::Superseded { position, .. } => Some(position),
        _ => None,
    }
}
