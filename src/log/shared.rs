//! A running log: what its writer, its syncer and its readers share.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::clock_index::ClockIndex;
use super::cursor::Cursor;
use super::index::{Index, Span};
use super::registry::{Registration, Registry};
use super::release::{Reach, ReleaseGate};
use super::retired::RetiredProducers;
use super::settings::{Role, Snapshots};
use super::state::LogState;
use super::view::LogView;
use super::{Bookmark, Stopped};
use crate::base::deadline::Changed;
use crate::base::doorbell::Doorbell;
use crate::base::fault::Fault;
use crate::base::job::{Executor, PoolKind};
use crate::base::notifier::Notifier;
use crate::base::pending::Pending;
use crate::wire::{Asked, Clock, Epoch, History, Name, Offer, Position, Roster, Seq};

/// What a log is made of, and which never changes while it runs.
pub(super) struct LogParts {
    pub producer: Name,
    pub role: Role,
    pub index: Index,
    pub clocks: Arc<ClockIndex>,
    pub gate: ReleaseGate,
    pub standbys: Vec<Name>,
    /// For a copy that used to be the origin, its last epoch as that.
    pub demoted: Option<Epoch>,
    pub snapshots: Option<Snapshots>,
    pub retired: Arc<RetiredProducers>,
    pub executor: Arc<dyn Executor>,
    /// Wakes the syncer, or the job of a source, which takes a syncer's place.
    pub syncer: Arc<Notifier>,
}

pub(crate) struct Log {
    parts: LogParts,
    state: Mutex<LogState>,
    /// Notified when there may be room, or progress that somebody waits for.
    changed: Changed,
    /// Notified when a member begins to lead, or the log stops. A standby's waiter sleeps through releases.
    leadership_changed: Changed,
    /// Wakes the loop, for new records or for a change of the state.
    readers: Arc<Notifier>,
    has_changes: AtomicBool,
    /// Rung by each append that may leave at once. It is armed only while a reader or the syncer has
    /// run out of records, so appends to a backlog wake nobody.
    append_bell: Arc<Doorbell>,
    /// Armed while the syncer sleeps.
    syncer_bell: Arc<Doorbell>,
    /// Set when a reader of an `Eager` ring has to wait for a sync. The syncer clears it, and skips its pause.
    is_sync_awaited: AtomicBool,
    /// Held for reading by background reads, which keep the files open, and set once there may be no more.
    is_closed: Arc<RwLock<bool>>,
}

/// What the loop has to act on, besides new records.
pub(crate) struct LogChanges {
    pub offer: Offer,
    pub asked: Asked,
    pub synced: Position,
    pub stopped: Option<Stopped>,
    pub evicted: Vec<Name>,
    pub forgotten_standbys: Vec<(Name, usize)>,
    /// The writer waits for bytes that slow links have yet to send, so those should be copied.
    pub wants_leases_back: bool,
}

impl Log {
    pub(super) fn new(parts: LogParts, state: LogState) -> Arc<Self> {
        let (readers, syncer) = (Notifier::new(), parts.syncer.clone());
        let syncer_bell = Arc::new(Doorbell::new(move || syncer.notify()));
        let append_bell = {
            let (readers, syncer_bell) = (readers.clone(), syncer_bell.clone());
            Doorbell::new(move || {
                readers.notify();
                syncer_bell.ring();
            })
        };
        Arc::new(Self {
            parts,
            state: Mutex::new(state),
            changed: Changed::default(),
            leadership_changed: Changed::default(),
            readers,
            has_changes: AtomicBool::new(true),
            append_bell: Arc::new(append_bell),
            syncer_bell,
            is_sync_awaited: AtomicBool::new(false),
            is_closed: Arc::default(),
        })
    }

    pub fn producer(&self) -> &Name {
        &self.parts.producer
    }

    pub fn role(&self) -> Role {
        self.parts.role
    }

    #[inline]
    pub fn capacity(&self) -> u64 {
        self.parts.index.capacity()
    }

    /// Whether a syncer or a source makes it durable, unlike a ring in memory.
    pub fn is_durable(&self) -> bool {
        self.parts.gate.has_sync()
    }

    /// Whether it is a producer's own ring, whose ops all wait for a sync.
    pub fn is_synced_origin(&self) -> bool {
        self.role() == Role::Origin && self.is_durable() && !self.parts.gate.sends_unsynced()
    }

    pub fn is_standby(&self, consumer: &Name) -> bool {
        self.parts.standbys.contains(consumer)
    }

    pub fn offers_snapshots(&self) -> bool {
        self.parts.snapshots.is_some()
    }

    #[inline]
    pub(super) fn parts(&self) -> &LogParts {
        &self.parts
    }

    pub fn lock(&self) -> MutexGuard<'_, LogState> {
        self.state.lock()
    }

    pub fn changed(&self) -> &Changed {
        &self.changed
    }

    pub fn leadership_changed(&self) -> &Changed {
        &self.leadership_changed
    }

    pub(super) fn view<'a>(&'a self, state: &'a LogState) -> LogView<'a> {
        LogView { role: self.role(), index: &self.parts.index, gate: &self.parts.gate, state }
    }

    pub fn history(&self) -> History {
        self.view(&self.lock()).history()
    }

    /// The position of the last record that may be sent.
    pub fn last_released(&self, reach: Reach) -> Position {
        self.view(&self.lock()).last_released(reach).position
    }

    /// The last op that may go to a consumer which waits for nothing more than it must.
    pub fn released_seq(&self, state: &LogState) -> Seq {
        self.view(state).last_released(Reach { past_sync: true, past_standbys: false }).position.seq
    }

    pub fn offer(&self) -> Offer {
        self.view(&self.lock()).offer()
    }

    pub fn stopped(&self) -> Option<Stopped> {
        self.lock().stopped.clone()
    }

    /// The offset up to which records may be sent.
    #[inline]
    pub(super) fn released(&self, reach: Reach) -> u64 {
        self.parts.gate.released(reach, || self.parts.index.head())
    }

    /// Whether anything is released beyond `offset`. If not, the loop is notified once there is.
    #[inline]
    pub(super) fn is_released_beyond(&self, offset: u64, reach: Reach) -> bool {
        offset < self.released(reach) || {
            self.append_bell.arm();
            if self.parts.gate.is_eager() && !reach.past_sync {
                self.await_sync(offset);
            }
            offset < self.released(reach)
        }
    }

    fn await_sync(&self, offset: u64) {
        let is_unsynced = (self.parts.gate.synced()..self.parts.index.head()).contains(&offset);
        if is_unsynced && !self.is_sync_awaited.swap(true, Ordering::Relaxed) {
            self.parts.syncer.notify();
        }
    }

    pub(super) fn take_sync_awaited(&self) -> bool {
        self.is_sync_awaited.swap(false, Ordering::Relaxed)
    }

    /// The bytes of the ops after `position` that are here, and when the first of those was appended.
    pub fn backlog(&self, position: Position) -> (u64, Option<u64>) {
        // Old records may have to come from the disk, so they are read without the lock.
        let (index, tail) = (&self.parts.index, self.lock().tail);
        let from = index.walk(tail, |step| step.to.position.seq <= position.seq);
        (index.head().saturating_sub(from.offset), index.appended_us(from))
    }

    /// A copy's records after `position`, synced or not, until there are `len` bytes of them.
    pub fn spans_after(&self, position: Position, mut len: usize, max_each: usize) -> Vec<Span> {
        let (index, mut spans) = (&self.parts.index, Vec::new());
        let Ok(mut cursor) = self.view(&self.lock()).cursor_at(position) else { return spans };
        while len > 0
            && let Ok(Some(span)) = index.span(&mut cursor, index.head(), max_each)
        {
            cursor = span.to;
            len = len.saturating_sub(span.records.len());
            spans.push(span);
        }
        spans
    }

    /// Completes a clock from [`ClockIndex::nearest`], unless those records have been reclaimed.
    pub(super) fn complete_clock(&self, mut clock: Clock, records: Range<u64>) -> Option<Clock> {
        self.parts.index.visit_clocks(records, |entries| clock.fold(entries)).ok()?;
        self.parts.retired.remove_from(&mut clock);
        Some(clock)
    }

    /// All that the ops below `offset` depend on, unless the tail has passed it.
    pub(super) fn clock_at(&self, offset: u64) -> Option<Clock> {
        loop {
            // If the tail overtakes the records, the next try starts from the tail.
            let (clock, records) = self.parts.clocks.nearest(offset)?;
            if let Some(clock) = self.complete_clock(clock, records) {
                return Some(clock);
            }
        }
    }

    pub(super) fn move_tail(&self, state: &mut LogState, tail: Cursor) {
        let clock = self.clock_at(tail.offset).expect("the tail only moves forwards");
        self.parts.clocks.move_tail(tail.offset, clock);
        state.tail = tail;
        state.openings.retain(|opening| opening.epoch > tail.position.epoch);
    }

    /// Drops producers that were retired long ago from the clocks with which subscriptions begin.
    pub fn forget_producers(&self, producers: &BTreeSet<Name>) {
        self.parts.clocks.forget(producers);
    }

    /// Reads the log on the pool. The result is `None` if the log is closed first.
    pub(super) fn read_in_background<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self) -> Option<T> + Send + 'static,
    ) -> Pending<Option<T>> {
        let (log, is_closed) = (Arc::downgrade(self), self.is_closed.clone());
        self.run_in_background(PoolKind::Read, move || {
            let is_closed = is_closed.read();
            let log = if *is_closed { None } else { log.upgrade() };
            Ok(log.and_then(|log| read(&log)))
        })
    }

    /// The loop is notified when `work` is done.
    pub(super) fn run_in_background<T: Send + 'static>(
        &self,
        pool: PoolKind,
        work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> Pending<T> {
        Pending::spawn(&*self.parts.executor, pool, self.readers.clone(), work)
    }

    /// Waits for the background reads that are under way, and allows no more.
    pub fn end_background_reads(&self) {
        *self.is_closed.write() = true;
    }

    /// What wakes the loop when there is something to send or to act on.
    pub fn notifier(&self) -> &Notifier {
        &self.readers
    }

    /// For the loop, once it has been notified.
    pub fn take_changes(&self) -> Option<LogChanges> {
        self.readers.clear();
        if !self.has_changes.load(Ordering::Acquire) {
            return None;
        }
        self.has_changes.swap(false, Ordering::AcqRel);
        let mut state = self.lock();
        if !state.evicted.is_empty() && !self.parts.standbys.is_empty() {
            self.update_replicated(&mut state);
            self.changed.notify_all();
        }
        Some(LogChanges {
            offer: self.view(&state).offer(),
            asked: state.asked,
            synced: state.synced.position,
            stopped: state.stopped.clone(),
            evicted: mem::take(&mut state.evicted),
            forgotten_standbys: mem::take(&mut state.forgotten_standbys),
            wants_leases_back: mem::take(&mut state.wants_leases_back),
        })
    }

    pub(super) fn notify_loop(&self) {
        self.has_changes.store(true, Ordering::Release);
        self.readers.notify();
    }

    pub(super) fn notify_syncer(&self) {
        self.syncer_bell.ring();
    }

    /// Has anything new wake the syncer, which must look for work once more after this.
    pub(super) fn arm_syncer(&self) {
        self.syncer_bell.arm();
        if self.parts.gate.sends_unsynced() {
            self.arm_append_bell();
        }
    }

    /// Has the next append wake the loop, which must look for records once more after this.
    pub(super) fn arm_append_bell(&self) {
        self.append_bell.arm();
    }

    /// What an append rings: the syncer's bell if the op must wait for a sync, or else the readers'.
    pub(super) fn writers_bell(&self) -> Arc<Doorbell> {
        let must_wait = self.is_durable() && !self.parts.gate.sends_unsynced();
        if must_wait { &self.syncer_bell } else { &self.append_bell }.clone()
    }

    /// Has consumers report these stages promptly.
    pub fn ask(&self, state: &mut LogState, asked: Asked) {
        let merged = state.asked.merge(asked);
        if mem::replace(&mut state.asked, merged) != merged {
            self.notify_loop();
        }
    }

    pub fn read_registry<T>(&self, read: impl FnOnce(&Registry) -> T) -> T {
        read(&self.lock().registry)
    }

    /// Makes a change that may free space, release ops or end a wait.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut LogState) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        if !self.parts.standbys.is_empty() || self.parts.demoted.is_some() {
            self.update_replicated(&mut state);
            self.notify_loop();
        } else if self.role() == Role::Member {
            // The other members are told what its consumers have.
            self.notify_loop();
        }
        drop(state);
        self.changed.notify_all();
        self.notify_syncer();
        result
    }

    /// Releases what every standby that still counts has committed to its copy. A demoted
    /// origin has lost track of that, so it releases nothing until it has joined its successor.
    fn update_replicated(&self, state: &mut LogState) {
        let least = self.counted_standbys(state).map(|known| known.progress.committed).min();
        let limit = least.map_or(u64::MAX, |goal| {
            let from = std::cmp::max_by_key(state.replicated, state.tail, |cursor| cursor.offset);
            state.replicated = self.parts.index.walk(from, |step| step.to.position <= goal);
            state.replicated.offset
        });
        let is_in_doubt = self.parts.demoted.is_some_and(|epoch| state.latest().epoch <= epoch);
        self.parts.gate.set_replicated(if is_in_doubt { 0 } else { limit });
    }

    /// The standbys that have been neither forgotten nor evicted.
    fn counted_standbys<'a>(
        &'a self,
        state: &'a LogState,
    ) -> impl Iterator<Item = &'a Registration> {
        let known =
            self.parts.standbys.iter().filter_map(|name| state.registry.consumers.get(name));
        known.filter(|known| !known.is_evicted)
    }

    /// Changes what is known of a consumer, if it is registered.
    pub fn update(&self, consumer: &Name, change: impl FnOnce(&mut Registration)) {
        self.change(|state| state.registry.consumers.get_mut(consumer).map(change));
    }

    /// Has a standby's copy keep ops for the consumers of its origin.
    pub fn inherit(&self, roster: &Roster) {
        self.change(|state| {
            state.registry.inherit(roster);
            // Whatever the leader forgets from now on is forgotten here too, wherever it first came.
            if self.role() == Role::Member {
                let known = state.registry.consumers.iter_mut();
                known.for_each(|(name, known)| known.is_inherited |= roster.contains_key(name));
            }
        });
    }

    /// Whether a consumer at `position` must wait, as it has got further elsewhere than this member
    /// knows to be released.
    pub fn is_short_of(&self, position: Position) -> bool {
        self.role() == Role::Member && {
            let state = self.lock();
            state.replicated.position < position && !state.is_of_earlier_set(position)
        }
    }

    pub fn is_of_earlier_set(&self, position: Position) -> bool {
        self.role() == Role::Member && self.lock().is_of_earlier_set(position)
    }

    /// Whether it is a member whose set may have gone far beyond the ops that it has.
    pub fn may_be_stale(&self) -> bool {
        self.role() == Role::Member && !self.lock().member().is_current
    }

    /// Returns whether the consumer was registered.
    pub fn forget(&self, consumer: &str) -> bool {
        let was_registered = self.change(|state| {
            let was_registered = state.registry.remove(consumer);
            let standby =
                self.parts.standbys.iter().find(|&name| was_registered && **name == *consumer);
            let left = self.counted_standbys(state).count();
            state.forgotten_standbys.extend(standby.map(|name| (name.clone(), left)));
            was_registered
        });
        self.notify_loop();
        was_registered
    }

    /// Has the syncer store a bookmark at `seq`, which must be synced. Returns the revision to wait for.
    pub fn set_bookmark(&self, bytes: &[u8], seq: Seq) -> u64 {
        self.change(|state| {
            let epoch = state.latest().epoch;
            state.bookmark = Some(Bookmark { bytes: bytes.into(), seq, last: seq, epoch });
            state.registry.revision += 1;
            state.registry.revision
        })
    }

    /// Refuses further appends. The first reason stands, except that a failure outranks a close.
    pub fn stop(&self, reason: Stopped) {
        let mut state = self.lock();
        if matches!(state.stopped, None | Some(Stopped::Closed)) {
            state.stopped = Some(reason);
        }
        self.parts.gate.stop();
        state.registry.cap_holds(self.parts.gate.sent());
        drop(state);
        self.changed.notify_all();
        self.leadership_changed.notify_all();
        self.parts.syncer.notify();
        self.notify_loop();
    }
}
