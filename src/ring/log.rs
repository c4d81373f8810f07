//! What a ring's writer, its syncer and the node's loop share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Stopped;
use super::index::{Cursor, Index, Span, Unreadable};
use super::map::Map;
use super::registry::{Registration, Registry, RegistryFull};
use crate::doorbell::Doorbell;
use crate::wire::record::intact_prefix;
use crate::wire::{Asked, Cause, Epoch, History, Name, Opening, Position, Progress, Report, Seq};

pub(crate) struct Log {
    pub producer: Name,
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

/// Why a consumer cannot be served.
#[derive(Debug)]
pub(crate) enum Refusal {
    Halt(Cause),
    RegistryFull,
}

impl State {
    /// Where the tail could move: up to `goal`, over what is both synced and freed.
    pub(super) fn free_tail(&self, map: &Arc<Map>, goal: u64, synced: u64) -> Cursor {
        let freed = self.registry.freed();
        self.index.walk(map, self.index.tail, |from, to| {
            from.offset < goal && to.offset <= synced && to.position <= freed
        })
    }

    pub(super) fn move_tail(&mut self, tail: Cursor) {
        self.index.move_tail(tail);
        self.openings.retain(|opening| opening.epoch > tail.position.epoch);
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

    /// The offset up to which records may be sent.
    #[inline]
    fn released(&self) -> u64 {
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

    pub(super) fn tell_loop(&self) {
        self.news.fetch_add(1, Ordering::Release);
        self.loop_bell.ring();
    }

    pub(super) fn tell_syncer(&self) {
        if let Some(bell) = &self.syncer_bell {
            bell.ring();
        }
    }

    pub fn history(&self) -> History {
        let state = self.lock();
        let published = self.map.head();
        let reached = state.index.walk(&self.map, state.index.tail, |_, _| true);
        // Damage hides the head, and must not make a consumer seem to be ahead of it.
        let seq = if reached.offset < published { Seq(u64::MAX) } else { reached.position.seq };
        let head = Position { seq, ..reached.position };
        History {
            birth: state.birth,
            base: state.index.tail.position,
            openings: state.openings.clone(),
            // The last epoch record may still be waiting for room.
            head: state.openings.last().map_or(head, |opening| head.max(opening.start())),
        }
    }

    /// Registers a consumer whose received position is on the history, and finds that position.
    ///
    /// Nothing may be sent to it until [`Self::has_stored`] says so of the revision returned.
    pub fn register(&self, consumer: &Name, progress: Progress) -> Result<(Cursor, u64), Refusal> {
        let position = progress.received;
        let mut state = self.lock();
        let tail = state.index.tail;
        if position < tail.position {
            return Err(Refusal::Halt(Cause::Gap { position, base: tail.position }));
        }
        let cursor = state.index.walk(&self.map, tail, |_, to| to.position <= position);
        if cursor.position != position {
            let next = state.index.span(&self.map, &mut { cursor }, self.map.head(), 0);
            let common = cursor.position.seq;
            return Err(Refusal::Halt(match next {
                Ok(Some(span)) if intact_prefix(&span.records, span.from).0 > 0 => {
                    Cause::Fork { position, common }
                }
                _ => Cause::Damage { first: common.plus(1) },
            }));
        }
        let known = state.registry.enter(consumer).map_err(|RegistryFull| Refusal::RegistryFull)?;
        *known = Registration { progress, linked: true, stall: None, halt: None };
        let revision = state.registry.revision;
        drop(state);
        self.progressed();
        Ok((cursor, revision))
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

    /// Returns whether the consumer was registered.
    pub fn forget(&self, consumer: &str) -> bool {
        let removed = self.lock().registry.remove(consumer);
        self.progressed();
        removed
    }

    fn progressed(&self) {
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
                Cause::Gap { position: cursor.position, base: state.index.tail.position }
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
