//! One subscription's hold on a log: its registration, and its place among the records.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::cursor::Cursor;
use super::index::{Span, Unreadable};
use super::read_ahead::{self, ReadAhead};
use super::release::Reach;
use super::settings::Role;
use super::shared::Log;
use super::state::Fetch;
use super::view::Unservable;
use crate::base::pending::Pending;
use crate::wire::{Cause, Clock, Name, Position, Progress, Retention, Seq, Stall, Start};

/// A clock that takes reading more bytes than this is put together on the pool.
const MAX_INLINE_SCAN: u64 = 64 << 10;

/// Dropping it ends the subscription. The consumer stays registered.
pub(crate) struct LogReader {
    log: Arc<Log>,
    consumer: Name,
    cursor: Cursor,
    reach: Reach,
    /// The revision of the registry that must be on disk before anything is sent.
    awaited_revision: u64,
    read_ahead: ReadAhead,
    opening_clock: Option<Pending<Option<Clock>>>,
    /// The last op sent, for the node's status.
    sent: Arc<AtomicU64>,
}

impl LogReader {
    pub fn new(log: Arc<Log>, consumer: Name) -> Self {
        Self {
            reach: Reach { past_sync: false, past_standbys: log.is_standby(&consumer) },
            log,
            consumer,
            cursor: Cursor::default(),
            awaited_revision: 0,
            read_ahead: ReadAhead::default(),
            opening_clock: None,
            sent: Arc::default(),
        }
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    pub fn consumer(&self) -> &Name {
        &self.consumer
    }

    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub fn reach(&self) -> Reach {
        self.reach
    }

    /// What the log knows the consumer to have durably, if it is registered.
    pub fn registered_position(&self) -> Option<Position> {
        self.log.read_registry(|registry| {
            registry.consumers.get(&self.consumer).map(|known| known.progress.durable)
        })
    }

    /// Whether [`Self::register`] would find its records in memory. If not, they are being loaded, and
    /// the loop is notified when they are there.
    pub fn is_ready_to_seek(&mut self, position: Position, start: Start) -> bool {
        if self.log.is_short_of(position) {
            return false;
        }
        let offset = self.log.view(&self.log.lock()).estimate_first_offset(position, start);
        self.read_ahead.limit(&self.log, offset) > offset
    }

    /// Registers the consumer, and moves to its received position, which must be on the history, or to
    /// what `start` names if it has none.
    pub fn register(
        &mut self,
        progress: Progress,
        start: Start,
        retention: Retention,
    ) -> Result<(), Unservable> {
        // Under one lock, so that the tail cannot pass the cursor before the registration pins it.
        self.log.change(|state| {
            let cursor = self.log.view(state).first_cursor(progress.received, start)?;
            state.registry.subscribe(&self.consumer, progress, retention)?;
            self.cursor = cursor;
            self.awaited_revision = state.registry.revision;
            Ok(())
        })
    }

    /// Registers a consumer that is not sent ops now.
    pub fn register_idle(
        &mut self,
        progress: Progress,
        retention: Retention,
    ) -> Result<(), Unservable> {
        self.log.change(|state| {
            state.registry.subscribe(&self.consumer, progress, retention)?;
            self.awaited_revision = state.registry.revision;
            Ok(())
        })
    }

    /// Has ops kept for other consumers too, before anything is sent to this one.
    pub fn expect_others(&mut self, consumers: impl Iterator<Item = Name>, retention: Retention) {
        self.awaited_revision = self.log.change(|state| {
            state.registry.expect(consumers, retention);
            state.registry.revision
        });
    }

    /// The progress to register, such that a consumer which waits for a seq to start at pins no earlier op.
    pub fn as_if_started(&self, progress: Progress, start: Start) -> Progress {
        match start {
            Start::Seq(first) if progress.received == Position::START => {
                let seq = Seq(first.0.saturating_sub(1));
                let last = self.log.view(&self.log.lock()).seek_seq(Reach::default(), seq);
                Progress::at(Position { seq, ..last.position })
            }
            _ => progress,
        }
    }

    /// Where a consumer that is off the history could join it, having the ops up to `common`.
    pub fn junction(&self, common: Seq) -> Result<Position, Unservable> {
        self.log.view(&self.log.lock()).junction(common)
    }

    /// Has the node's status show how far this reader has sent, starting at `seq`.
    pub fn show_sent(&self, seq: Seq) {
        self.note_sent(seq);
        self.log.update(&self.consumer, |known| known.sent = Arc::downgrade(&self.sent));
    }

    pub fn note_sent(&self, seq: Seq) {
        self.sent.store(seq.0, Ordering::Relaxed);
    }

    pub fn report(&self, progress: Progress, stall: Option<Stall>) {
        self.log.change(|state| state.registry.report(&self.consumer, progress, stall));
    }

    /// Lets it read unsynced records, if the log's mode and the consumer's registration allow.
    pub fn allow_unsynced(&mut self) {
        if self.log.parts().gate.is_eager() {
            self.log.change(|state| {
                let epoch = state.latest().epoch;
                if state.stopped.is_none() && state.registry.begin_hold(&self.consumer, epoch) {
                    self.reach.past_sync = true;
                    self.awaited_revision = state.registry.revision;
                }
            });
        }
    }

    /// A consumer that has been forgotten would not be asked for unsynced records, so it gets no more.
    pub fn recheck_unsynced(&mut self) {
        self.reach.past_sync = self.reach.past_sync
            && self.log.read_registry(|registry| {
                registry.consumers.get(&self.consumer).is_some_and(|known| known.holds.is_some())
            });
    }

    /// Whether a restart would find the consumer's registration.
    pub fn is_registration_stored(&self) -> bool {
        !self.log.is_durable() || self.log.lock().has_stored(self.awaited_revision)
    }

    /// Whether the first batch may be sent.
    ///
    /// A consumer cannot hand back what it got before this subscription. So before any unsynced record
    /// may follow on from its position, the synced mark has to reach that.
    ///
    /// The same goes for any reader of a copy. Until the place where a copy begins is synced, a power loss
    /// could have it begin again later, and strand a consumer that had been sent there.
    pub fn may_begin(&self) -> bool {
        let must_be_synced = self.reach.past_sync || self.log.role() == Role::Copy;
        self.is_registration_stored()
            && (!must_be_synced || self.cursor.offset <= self.log.parts().gate.synced())
            && self.opening_clock.as_ref().is_none_or(Pending::is_ready)
    }

    /// All that the ops before the cursor depend on, or `None` while the pool works that out.
    pub fn poll_clock(&mut self) -> Result<Option<Clock>, Cause> {
        // It is taken first, since after a gap the cursor moves on to a snapshot's end, whose clock is another.
        let pending = self.opening_clock.take();
        let offset = self.check_retained()?;
        let found = match pending {
            Some(pending) => match pending.take() {
                Some(Ok(clock)) => clock,
                Some(Err(_)) | None => self.log.clock_at(offset),
            },
            None => match self.log.parts().clocks.nearest(offset) {
                Some((_, records))
                    if !records.is_empty()
                        && (records.end - records.start > MAX_INLINE_SCAN
                            || read_ahead::is_cold(&self.log, records.start)) =>
                {
                    let pending = self.log.read_in_background(move |log| log.clock_at(offset));
                    self.opening_clock = Some(pending);
                    return Ok(None);
                }
                _ => self.log.clock_at(offset),
            },
        };
        match found {
            Some(clock) => Ok(Some(clock)),
            // The tail has passed the offset, but perhaps only over a pad.
            None => self.check_retained().map(|_| None),
        }
    }

    /// Returns the cursor's offset, unless the tail has passed its position.
    fn check_retained(&mut self) -> Result<u64, Cause> {
        let state = self.log.lock();
        // A member that has begun its ring anew may have done so at an earlier position.
        let is_dropped =
            self.cursor.offset < state.tail.offset && self.cursor.position != state.tail.position;
        if self.cursor.position < state.base() || is_dropped {
            return Err(state.gap(self.cursor.position));
        }
        // The tail may have passed a pad before which the cursor still stands.
        self.cursor.offset = self.cursor.offset.max(state.tail.offset);
        Ok(self.cursor.offset)
    }

    /// Whether there are records to read now. If not, the loop is notified once there are.
    #[inline]
    pub fn has_more(&mut self) -> bool {
        let offset = self.cursor.offset;
        match self.log.role() {
            Role::Origin | Role::Copy | Role::Member => {
                self.log.is_released_beyond(offset, self.reach)
                    && self.read_ahead.limit(&self.log, offset) > offset
            }
            Role::Source => self.cursor.position < self.log.lock().synced.position,
        }
    }

    fn readable_end(&mut self) -> u64 {
        self.log.released(self.reach).min(self.read_ahead.limit(&self.log, self.cursor.offset))
    }

    /// The released records after the cursor: at most `max_len` bytes of them, or just one. The cursor
    /// stays where it is until [`Self::advance`].
    pub fn read(&mut self, max_len: usize) -> Result<Option<Span>, Cause> {
        loop {
            let end = self.readable_end();
            match self.log.parts().index.span(&mut self.cursor, end, max_len) {
                Ok(Some(span))
                    if self.reach.past_sync
                        && !self.log.parts().gate.note_sending(span.to.position.seq) =>
                {
                    // The log has stopped, so from now on only what is synced may leave.
                    self.reach.past_sync = false;
                }
                Ok(span) => return Ok(span),
                Err(Unreadable::Reclaimed) => _ = self.check_retained()?,
                Err(Unreadable::Damaged) => {
                    return Err(Cause::damage_at(self.cursor.position.seq.plus(1)));
                }
            }
        }
    }

    /// As [`Self::read`], up to a boundary in the same lap that an earlier read has found. It looks at
    /// no record, and is not for a reader of unsynced ones.
    pub fn read_to(&mut self, to: Cursor) -> Option<Span> {
        if to.offset > self.readable_end() || self.reach.past_sync {
            return None;
        }
        let records = self.log.parts().index.lease(self.cursor.offset, to.offset)?;
        Some(Span { records, from: self.cursor, to })
    }

    pub fn advance(&mut self, to: Cursor) {
        self.cursor = to;
    }

    /// Asks a source for the records after the cursor, or for those from a time on.
    pub fn fetch(&self, since_us: Option<u64>) -> Arc<Fetch> {
        let fetch = Arc::new(Fetch { after: self.cursor.position, since_us, answer: None.into() });
        let mut state = self.log.lock();
        state.fetches.retain(|other| other.strong_count() > 0);
        state.fetches.push(Arc::downgrade(&fetch));
        drop(state);
        self.log.notify_syncer();
        fetch
    }
}

impl Drop for LogReader {
    fn drop(&mut self) {
        let sent = self.log.parts().gate.sent();
        self.log.change(|state| state.registry.unsubscribe(&self.consumer, sent));
    }
}
