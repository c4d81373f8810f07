//! Appends records in place.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::AppendError;
use super::index::Cursor;
use super::log::Log;
use super::map::Pen;
use crate::doorbell::Doorbell;
use crate::patience::Patience;
use crate::time::coarse_wall_us;
use crate::wire::record::{self, HEADER_LEN, Kind, OPENING_LEN};
use crate::wire::{Asked, Field, MAX_RECORD, Opening, Oversize, Position, Seq};

pub(crate) struct Writer {
    pub log: Arc<Log>,
    pen: Pen,
    position: Position,
    /// The syncer's bell, or the log's own if there is nothing to sync.
    bell: Arc<Doorbell>,
    next_mark: u64,
    /// A record that ends by this offset needs no further check.
    clear_to: u64,
    /// Room that ops leave free, so that a full ring can take the epoch record of its next opening.
    reserve: usize,
    /// The epoch record of this opening, until it is written.
    opening: Option<Opening>,
}

impl Writer {
    /// Writes the epoch record. If earlier openings of a full ring have used up the reserve, that
    /// waits for the first append instead: the ring must open, or it could never be drained.
    pub(super) fn open(log: Arc<Log>, pen: Pen, opening: Opening) -> Self {
        let mut writer = Self {
            bell: log.syncer_bell.as_ref().unwrap_or(&log.append_bell).clone(),
            reserve: (log.capacity() / 16).min(4096) as usize,
            log,
            pen,
            position: opening.parent,
            next_mark: 0,
            clear_to: 0,
            opening: Some(opening),
        };
        let _ = writer.write_opening(Patience::new(Some(Duration::ZERO)));
        writer
    }

    /// The last op appended.
    #[inline]
    pub fn seq(&self) -> Seq {
        self.position.seq
    }

    /// The longest body that a record can have in this ring.
    #[inline]
    pub fn max_body(&self) -> usize {
        MAX_RECORD.min(self.log.capacity() as usize - self.reserve - HEADER_LEN)
    }

    /// Appends one record. `fill` is given `max_len` bytes, and returns how many of them make the
    /// body and how many ops that holds. A record of no ops is not stored.
    #[inline(always)]
    pub fn append(
        &mut self,
        kind: Kind,
        max_len: usize,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut [u8]) -> Result<(usize, u32), AppendError>,
    ) -> Result<Seq, AppendError> {
        let len = HEADER_LEN.saturating_add(max_len);
        if len as u64 > self.clear_to.saturating_sub(self.pen.head())
            || self.log.stopped.load(Ordering::Relaxed)
        {
            self.clear_the_way(max_len, timeout)?;
        }
        let spare = self.pen.spare(len);
        let (body_len, ops) = fill(&mut spare[HEADER_LEN..])?;
        if ops > 0 {
            let len = HEADER_LEN + body_len;
            record::finish(&mut spare[..len], kind, self.position, coarse_wall_us());
            self.position.seq = self.position.seq.plus(ops.into());
            self.publish(len);
        }
        Ok(self.position.seq)
    }

    #[inline(always)]
    fn publish(&mut self, len: usize) {
        self.pen.publish(len);
        if self.pen.head() >= self.next_mark {
            self.mark();
        }
        self.bell.ring();
    }

    #[cold]
    fn mark(&mut self) {
        let index = &mut self.log.lock().index;
        index.mark(Cursor { offset: self.pen.head(), position: self.position });
        self.next_mark = index.next_mark();
    }

    #[cold]
    fn clear_the_way(
        &mut self,
        max_len: usize,
        timeout: Option<Duration>,
    ) -> Result<(), AppendError> {
        let len = HEADER_LEN + Oversize::check("record", max_len, self.max_body())?;
        let patience = Patience::new(timeout);
        self.write_opening(patience)?;
        self.make_room(len, self.reserve, patience)?;
        let clear = (self.pen.room() - self.reserve).min(self.pen.lap_left()).min(MAX_RECORD);
        self.clear_to = self.pen.head() + clear as u64;
        Ok(())
    }

    fn write_opening(&mut self, patience: Patience) -> Result<(), AppendError> {
        const LEN: usize = HEADER_LEN + OPENING_LEN;
        let Some(opening) = self.opening else { return Ok(()) };
        self.make_room(LEN, 0, patience)?;
        let mut record = vec![0; HEADER_LEN];
        opening.put(&mut record);
        record::finish(&mut record, Kind::Epoch, self.position, coarse_wall_us());
        self.pen.spare(LEN).copy_from_slice(&record);
        (self.position, self.opening) = (opening.start(), None);
        self.publish(LEN);
        Ok(())
    }

    /// Makes `len` bytes fit the lap, with `reserve` bytes of room to spare.
    fn make_room(
        &mut self,
        len: usize,
        reserve: usize,
        patience: Patience,
    ) -> Result<(), AppendError> {
        let lap_left = self.pen.lap_left();
        if len > lap_left {
            self.wait_for_room(lap_left + reserve, patience)?;
            if lap_left >= HEADER_LEN {
                record::finish(self.pen.spare(HEADER_LEN), Kind::Pad, self.position, 0);
            }
            self.publish(lap_left);
        }
        self.wait_for_room(len + reserve, patience)
    }

    fn wait_for_room(&mut self, room: usize, patience: Patience) -> Result<(), AppendError> {
        let log = &*self.log;
        let wanted = (self.pen.head() + room as u64).saturating_sub(log.capacity());
        let mut state = log.lock();
        loop {
            if let Some(reason) = &state.stopped {
                return Err(reason.clone().into());
            }
            if !log.is_on_disk() && state.reusable < wanted {
                // Only a little at a time, so that freed ops stay readable for late comers.
                let goal = wanted + log.capacity() / 16;
                let tail = state.free_tail(&log.map, goal, self.pen.head());
                state.move_tail(tail);
                state.reusable = tail.offset;
            }
            let unleased = self.pen.reclaim(state.reusable);
            if self.pen.room() >= room {
                return Ok(());
            }
            state.wanted = wanted;
            log.ask(&mut state, Asked { durable: self.position.seq, ..Asked::default() });
            log.tell_syncer();
            // A lease on freed ops is rare and ends unannounced.
            let recheck = (!unleased).then(|| Instant::now() + Duration::from_millis(1));
            patience.wait_at_most(recheck, &log.changed, &mut state)?;
        }
    }
}
