//! What a ring's writer, its syncer and the node's loop share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::index::{Cursor, Index, Span, Unreadable};
use super::map::Map;
use super::registry::{Registration, Registry};
use super::retention::Policy;
use super::{Snapshots, Stopped};
use crate::doorbell::Doorbell;
use crate::wire::{Asked, Cause, Epoch, Name, Opening, Report};

pub(crate) struct Log {
    pub producer: Name,
    /// Whether it is a relay's copy, and not the origin.
    pub is_copy: bool,
    pub snapshots: Option<Snapshots>,
    pub(super) map: Arc<Map>,
    pub(super) state: Mutex<State>,
    /// Notified when there may be room, or progress that somebody waits for.
    pub changed: Condvar,
    /// `state.synced.offset`, readable without the lock.
    pub(super) synced: AtomicU64,
    /// `state.stopped.is_some()`, readable without the lock.
    pub(super) stopped: AtomicBool,
    /// Counts the changes to the state that the loop has to act on.
    pub(super) news: AtomicU64,
    pub(super) loop_bell: Arc<Doorbell>,
    /// Rung by each append to a ring in memory, and armed only while a subscription waits for one.
    /// It counts in `answers` and rings the loop's bell, so appends to a backlog wake nobody.
    pub(super) append_bell: Arc<Doorbell>,
    pub(super) answers: Arc<AtomicU64>,
    /// A ring in memory has no syncer.
    pub(super) syncer_bell: Option<Arc<Doorbell>>,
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
    pub(super) asked: Asked,
    pub stopped: Option<Stopped>,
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

    /// The offset up to which records may be sent.
    #[inline]
    pub(super) fn released(&self) -> u64 {
        if self.is_on_disk() { self.synced.load(Ordering::Acquire) } else { self.map.head() }
    }

    /// Changes whenever the loop has something new to send or to do.
    pub fn version(&self) -> (u64, u64) {
        (self.answers.load(Ordering::Acquire), self.news.load(Ordering::Acquire))
    }

    /// Whether anything is released after `cursor`. If not, the version changes once there is.
    pub fn has_more(&self, cursor: Cursor) -> bool {
        cursor.offset < self.released() || {
            self.append_bell.arm();
            cursor.offset < self.released()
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

    pub fn has_stored(&self, revision: u64) -> bool {
        !self.is_on_disk() || self.lock().stored_revision >= revision
    }

    pub fn report(&self, consumer: &Name, report: Report) {
        self.update(consumer, |known| {
            (known.progress, known.stall) = (report.progress, report.stall)
        });
    }

    /// Changes what is known of a consumer, if it is registered.
    pub fn update(&self, consumer: &Name, change: impl FnOnce(&mut Registration)) {
        self.lock().registry.consumers.get_mut(consumer).map(change);
        self.progressed();
    }

    pub fn unsubscribe(&self, consumer: &Name) {
        self.lock().registry.unsubscribe(consumer);
        self.progressed();
    }

    /// Leaves a producer out of the clocks with which subscriptions begin.
    pub fn retire(&self, producer: &Name) {
        self.lock().index.retire(producer);
    }

    /// Returns whether the consumer was registered.
    pub fn forget(&self, consumer: &str) -> bool {
        let removed = self.lock().registry.remove(consumer);
        self.progressed();
        removed
    }

    pub(super) fn progressed(&self) {
        self.changed.notify_all();
        self.tell_syncer();
    }

    /// The released records after `cursor`: at most `max_len` bytes of them, or just one.
    pub fn span(&self, cursor: &mut Cursor, max_len: usize) -> Result<Option<Span>, Cause> {
        let released = self.released();
        if cursor.offset >= released {
            return Ok(None);
        }
        let state = self.lock();
        state.index.span(&self.map, cursor, released, max_len).map_err(|error| match error {
            Unreadable::Reclaimed => {
                Cause::Gap { position: cursor.position, base: state.index.base() }
            }
            Unreadable::Damaged => Cause::Damage { first: cursor.position.seq.plus(1) },
        })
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
        drop(state);
        self.progressed();
        self.tell_loop();
    }
}
