//! What a ring's writer, its syncer and the node's loop share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::index::{Cursor, Index, Span, Unreadable};
use super::map::Map;
use super::registry::{Registration, Registry};
use super::release::{Mode, Reach};
use super::retention::Policy;
use super::witness::Witness;
use super::{Bookmark, Fetch, Snapshots, Stopped};
use crate::base::doorbell::Doorbell;
use crate::base::patience::Changed;
use crate::wire::{Asked, Cause, Epoch, Heirs, Name, Offer, Opening, Position, Report, Seq};

pub(crate) struct Log {
    pub producer: Name,
    /// Whether it is a relay's copy, and not the origin.
    pub is_copy: bool,
    /// Whether its records are fetched from a source.
    pub is_sourced: bool,
    pub(super) demoted: Option<Epoch>,
    pub snapshots: Option<Snapshots>,
    pub(super) mode: Mode,
    pub(super) map: Arc<Map>,
    pub(super) state: Mutex<State>,
    /// Notified when there may be room, or progress that somebody waits for.
    pub changed: Changed,
    /// `state.synced.offset`, readable without the lock.
    pub(super) synced: AtomicU64,
    /// Whether this opening's epoch record is synced. Until then nothing leaves early.
    pub(super) has_opened: AtomicBool,
    /// The offset that all standbys have reached, or the highest there is if there are none.
    pub(super) replicated: AtomicU64,
    /// `state.stopped.is_some()`, readable without the lock.
    pub(super) stopped: AtomicBool,
    /// Counts the changes to the state that the loop has to act on.
    pub(super) news: AtomicU64,
    pub(super) loop_bell: Arc<Doorbell>,
    /// Rung by each append that may leave at once, and armed only while somebody waits for one. It
    /// counts in `answers` and rings the other bells, so appends to a backlog wake nobody.
    pub(super) append_bell: Arc<Doorbell>,
    pub(super) answers: Arc<AtomicU64>,
    /// A ring in memory has no syncer.
    pub syncer_bell: Option<Arc<Doorbell>>,
}

pub(crate) struct State {
    pub(super) index: Index,
    pub(super) birth: Epoch,
    /// The openings above the tail.
    pub(super) openings: Vec<Opening>,
    pub registry: Registry,
    pub(super) policy: Policy,
    /// Consumers that have been evicted since the loop last looked.
    pub evicted: Vec<Name>,
    /// The writer is kept waiting by nothing but a batch that a slow link has not taken yet.
    pub wants_leases_back: bool,
    /// The revision of the registry in the last synced header.
    pub(super) stored_revision: u64,
    /// The tail in the last synced header. Space below it may be reused.
    pub(super) reusable: u64,
    /// Where a writer that lacks room needs the tail to be.
    pub(super) wanted: u64,
    pub synced: Cursor,
    pub(super) replicated: Cursor,
    /// The furthest that unsynced ops have been sent, and the note of that.
    pub(super) sent: Position,
    pub(super) witness: Option<Witness>,
    pub(super) fetches: Vec<Weak<Fetch>>,
    pub(super) asked: Asked,
    pub stopped: Option<Stopped>,
    pub bookmark: Option<Bookmark>,
    /// Why the application is not appending, in its own words.
    pub input_stall: Option<String>,
}

impl State {
    /// Whether a synced header has this revision of the registry.
    pub fn has_stored(&self, revision: u64) -> bool {
        self.stored_revision >= revision
    }

    /// The first position that the ring has in its latest epoch.
    pub(super) fn latest(&self) -> Position {
        self.openings.last().map_or(self.index.base(), |opening| opening.start())
    }
}

impl Log {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn capacity(&self) -> u64 {
        self.map.capacity()
    }

    pub fn is_on_disk(&self) -> bool {
        self.syncer_bell.is_some()
    }

    /// Notes that a copy has entered an epoch.
    pub(super) fn entered(&self) {
        self.replicate(&mut self.lock());
        self.tell_loop();
    }

    pub fn offer(&self) -> Offer {
        Offer { latest: self.lock().latest(), is_copy: self.is_copy }
    }

    /// Changes whenever the loop has something new to send or to do.
    pub fn version(&self) -> (u64, u64) {
        (self.answers.load(Ordering::Acquire), self.news.load(Ordering::Acquire))
    }

    /// Whether anything is released after `cursor`. If not, the version changes once there is.
    pub fn has_more(&self, cursor: Cursor, reach: Reach) -> bool {
        cursor.offset < self.released(reach) || {
            self.append_bell.arm();
            cursor.offset < self.released(reach)
        }
    }

    pub fn tell_loop(&self) {
        self.news.fetch_add(1, Ordering::Release);
        self.loop_bell.ring();
    }

    pub(super) fn tell_syncer(&self) {
        if let Some(bell) = &self.syncer_bell {
            bell.ring();
        }
    }

    /// Has the syncer store a bookmark at `seq`, which must be synced. Returns the revision to wait for.
    pub fn set_bookmark(&self, bytes: &[u8], seq: Seq) -> u64 {
        self.change_registry(|state| {
            let epoch = state.latest().epoch;
            state.bookmark = Some(Bookmark { bytes: bytes.into(), seq, last: seq, epoch });
            state.registry.revision += 1;
            state.registry.revision
        })
    }

    pub fn has_stored(&self, revision: u64) -> bool {
        !self.is_on_disk() || self.lock().has_stored(revision)
    }

    pub fn report(&self, consumer: &Name, report: Report) {
        self.change_registry(|state| {
            if let Some(known) = state.registry.consumers.get_mut(consumer) {
                state.registry.moves +=
                    u64::from(known.progress.durable != report.progress.durable);
                (known.progress, known.stall) = (report.progress, report.stall);
            }
        });
    }

    /// Changes what is known of a consumer, if it is registered.
    pub fn update(&self, consumer: &Name, change: impl FnOnce(&mut Registration)) {
        self.change_registry(|state| state.registry.consumers.get_mut(consumer).map(change));
    }

    pub fn unsubscribe(&self, consumer: &Name) {
        self.change_registry(|state| state.registry.unsubscribe(consumer, state.sent));
    }

    pub fn inherit(&self, roster: &Heirs) {
        self.change_registry(|state| state.registry.inherit(roster));
    }

    pub(super) fn change_registry<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        if !self.mode.standbys.is_empty() || self.demoted.is_some() {
            self.replicate(&mut state);
            self.tell_loop();
        }
        drop(state);
        self.progressed();
        result
    }

    /// Leaves a producer out of the clocks with which subscriptions begin.
    pub fn retire(&self, producer: &Name) {
        self.lock().index.retire(producer);
    }

    pub fn reinstate(&self, producer: &Name) {
        self.lock().index.reinstate(producer);
    }

    /// Returns whether the consumer was registered.
    pub fn forget(&self, consumer: &str) -> bool {
        let removed = self.change_registry(|state| state.registry.remove(consumer));
        self.tell_loop();
        removed
    }

    fn progressed(&self) {
        self.changed.notify_all();
        self.tell_syncer();
    }

    /// The released records after `cursor`: at most `max_len` bytes of them, or just one.
    pub fn span(
        &self,
        cursor: &mut Cursor,
        reach: Reach,
        max_len: usize,
    ) -> Result<Option<Span>, Cause> {
        // Under the lock, so that nothing leaves early once a stop has fixed what has been sent.
        let mut state = self.lock();
        let span = state.index.span(&self.map, cursor, self.released(reach), max_len).map_err(
            |error| match error {
                Unreadable::Reclaimed => {
                    Cause::Gap { position: cursor.position, base: state.index.base() }
                }
                Unreadable::Damaged => Cause::damage_at(cursor.position.seq.plus(1)),
            },
        )?;
        if let Some(span) =
            span.as_ref().filter(|span| reach.is_early && span.to.position > state.sent)
        {
            state.sent = span.to.position;
            state.witness.iter_mut().for_each(|witness| witness.note(span.to.position.seq));
        }
        Ok(span)
    }

    /// What waiters and a blocked writer want consumers to report promptly.
    pub fn asked(&self) -> Asked {
        self.lock().asked
    }

    pub fn ask(&self, state: &mut State, asked: Asked) {
        let merged = state.asked.merge(asked);
        if merged != state.asked {
            state.asked = merged;
            self.tell_loop();
        }
    }

    /// Refuses further appends. The first reason stands, except that a failure outranks a close.
    pub fn stop(&self, reason: Stopped) {
        let mut state = self.lock();
        if matches!(state.stopped, None | Some(Stopped::Closed)) {
            state.stopped = Some(reason);
        }
        self.stopped.store(true, Ordering::Relaxed);
        let sent = state.sent;
        state.registry.cap_holds(sent);
        drop(state);
        self.progressed();
        self.tell_loop();
    }
}
