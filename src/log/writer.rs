//! Appends records in place.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::AppendError;
use super::cursor::Cursor;
use super::indexer::Indexer;
use super::map::MapWriter;
use super::retention::{self, TailSearch};
use super::shared::Log;
use crate::base::deadline::Deadline;
use crate::base::doorbell::FrequentRinger;
use crate::base::time::coarse_wall_us;
use crate::wire::record::{self, HEADER_LEN, Kind, OPENING_LEN, Record, Records};
use crate::wire::{
    Asked, Clock, Draft, MAX_RECORD, Opening, Oversize, Position, Seq, encode_group,
};

/// Ringing a bell so many times costs about as much as unmuting it once.
const MUTE_AFTER: u64 = 256;

pub(crate) struct LogWriter {
    log: Arc<Log>,
    map: MapWriter,
    indexer: Indexer,
    position: Position,
    bell: FrequentRinger,
    /// A record that ends by this offset is known to fit.
    fits_up_to: u64,
    /// Room that ops leave free, so that a full ring can take the epoch record of its next opening.
    reserve: usize,
    /// The longest record that it takes, if that is less than fits.
    max_len: usize,
    /// The epoch record of this opening, until it is written.
    opening: Option<Opening>,
}

impl LogWriter {
    pub(super) fn new(log: Arc<Log>, map: MapWriter, indexer: Indexer, position: Position) -> Self {
        Self {
            bell: FrequentRinger::new(log.writers_bell(), MUTE_AFTER),
            reserve: (log.capacity() / 16).min(4096) as usize,
            log,
            map,
            indexer,
            position,
            fits_up_to: 0,
            max_len: usize::MAX,
            opening: None,
        }
    }

    /// Writes the epoch record. If earlier openings of a full ring have used up the reserve, that
    /// waits for the first append instead: the ring must open, or it could never be drained.
    pub(super) fn open_epoch(&mut self, opening: Opening) {
        self.opening = Some(opening);
        let _ = self.write_opening(Deadline::after(Duration::ZERO));
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// The last op appended.
    #[inline]
    pub fn seq(&self) -> Seq {
        self.position.seq
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// What the ops so far depend on.
    pub fn clock(&self) -> Clock {
        self.log.clock_at(self.map.head()).expect("the tail never passes the head")
    }

    /// The longest body that a record can have in this ring.
    #[inline]
    pub fn max_body(&self) -> usize {
        MAX_RECORD.min(self.max_contents())
    }

    /// The same for a body with its clock.
    fn max_contents(&self) -> usize {
        self.max_len.min(self.log.capacity() as usize - self.reserve) - HEADER_LEN
    }

    pub(super) fn cursor(&self) -> Cursor {
        Cursor { offset: self.map.head(), position: self.position }
    }

    /// Sets the room that records leave free, and the length of the longest.
    pub(super) fn set_limits(&mut self, reserve: usize, max_len: usize) {
        if (self.reserve, self.max_len) != (reserve, max_len) {
            self.reserve = reserve;
            self.max_len = max_len;
            self.fits_up_to = 0;
        }
    }

    /// Drops the records after `head`, unless anybody has a lease. Returns whether it has.
    pub(super) fn rewind(&mut self, head: Cursor) -> bool {
        let clock = self.log.clock_at(head.offset).expect("the tail never passes a cut");
        let has_moved = self.map.rewind(head.offset);
        if has_moved {
            self.indexer.rewind(head.offset, clock);
            self.begin_at(head.position);
        }
        has_moved
    }

    /// As [`Self::rewind`], but drops every record. The ops before `head` depend on `clock`.
    pub(super) fn restart(&mut self, head: Cursor, clock: Clock) -> bool {
        let has_moved = self.map.restart(head.offset);
        if has_moved {
            self.indexer.restart(head.offset, clock);
            self.begin_at(head.position);
        }
        has_moved
    }

    /// Spoils whatever lies at the head, so that a recovery ends there.
    fn begin_at(&mut self, position: Position) {
        self.position = position;
        self.fits_up_to = 0;
        let len = HEADER_LEN.min(self.map.room()).min(self.map.lap_left());
        self.map.spare(len).fill(0);
    }

    /// Whether a record of `len` bytes can be [written](Self::write) with no further check.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        len as u64 <= self.fits_up_to.saturating_sub(self.map.head())
            && !self.log.parts().gate.is_stopped()
    }

    /// Waits for room, and then does as [`write`](Self::write).
    pub fn append(
        &mut self,
        kind: Kind,
        clock: &[u8],
        max_len: usize,
        timeout: Option<Duration>,
        fill: impl FnOnce(&mut [u8]) -> Result<(usize, u32), AppendError>,
    ) -> Result<Seq, AppendError> {
        if !self.has_room((HEADER_LEN + clock.len()).saturating_add(max_len)) {
            self.reserve_record(clock.len(), max_len, timeout)?;
        }
        self.write(kind, clock, max_len, fill)
    }

    /// Writes one record for which there is room, with an encoded clock unless that is empty.
    ///
    /// `fill` is given `max_len` bytes, and returns how many of them make the body and how many ops
    /// that holds. A record of no ops is not stored.
    #[inline(always)]
    pub fn write(
        &mut self,
        kind: Kind,
        clock: &[u8],
        max_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(usize, u32), AppendError>,
    ) -> Result<Seq, AppendError> {
        let body_at = HEADER_LEN + clock.len();
        let offset = self.map.head();
        let spare = self.map.spare(body_at + max_len);
        let (body_len, ops) = fill(&mut spare[body_at..])?;
        if ops > 0 {
            let (len, now_us) = (body_at + body_len, coarse_wall_us());
            // An encoded clock is its length, and then its entries.
            if let Some((_, entries)) = clock.split_first_chunk::<4>() {
                spare[HEADER_LEN..body_at].copy_from_slice(clock);
                self.indexer.note_clock(offset..offset + len as u64, entries);
            }
            record::finish(&mut spare[..len], kind, !clock.is_empty(), self.position, now_us);
            self.position.seq = self.position.seq.plus(ops.into());
            self.publish(len, now_us);
        }
        Ok(self.position.seq)
    }

    /// Where the body of the next record will lie, once there is room for it.
    pub fn next_body(&mut self, clock_len: usize, max_len: usize) -> &mut [u8] {
        let body_at = HEADER_LEN + clock_len;
        &mut self.map.spare(body_at + max_len)[body_at..]
    }

    #[inline]
    pub fn begin_run(&mut self) -> Run<'_> {
        let head = self.map.head();
        Run {
            len: 0,
            room: if self.has_room(0) { self.fits_up_to.saturating_sub(head) as usize } else { 0 },
            until_mark: self.indexer.next_mark().saturating_sub(head) as usize,
            position: self.position,
            appended_us: coarse_wall_us(),
            writer: self,
        }
    }

    /// Takes the next records of another log in one copy, for as long as they follow the head, hold
    /// nothing but ops, and are known to fit.
    pub(super) fn append_plain_copies(&mut self, records: &mut Records<'_>) {
        let (bytes, start, mut len) = (records.rest, self.map.head(), 0);
        if records.position != self.position || !self.has_room(0) {
            return;
        }
        while let Some(record) = Record::parse(&bytes[len..], self.position)
            && record.has_ops()
            && record.clock.is_empty()
            && start + (len + record.len()) as u64 <= self.fits_up_to
        {
            (len, self.position) = (len + record.len(), record.after);
            let end = Cursor { offset: start + len as u64, position: self.position };
            self.indexer.note_boundary(end, record.appended_us());
        }
        if len > 0 {
            self.map.spare(len).copy_from_slice(&bytes[..len]);
            self.map.publish(len);
            self.bell.ring();
            *records = Records::new(&bytes[len..], self.position);
        }
    }

    /// Appends another log's record, whose bytes these are, if there is room now.
    pub(super) fn append_copy(
        &mut self,
        bytes: &[u8],
        record: &Record<'_>,
    ) -> Result<(), AppendError> {
        if !self.has_room(bytes.len()) {
            let contents_len = bytes.len() - HEADER_LEN;
            let body_len = contents_len.min(MAX_RECORD);
            self.reserve_record(contents_len - body_len, body_len, Some(Duration::ZERO))?;
        }
        let offset = self.map.head();
        self.map.spare(bytes.len()).copy_from_slice(bytes);
        if !record.clock.is_empty() {
            self.indexer.note_clock(offset..offset + bytes.len() as u64, record.clock);
        }
        // The history changes first, so that no reader is ever ahead of it.
        if !record.has_ops() {
            let mut state = self.log.lock();
            match record.kind {
                Kind::Skip => state.began = record.after,
                Kind::Epoch => {
                    let epoch = record.after.epoch;
                    state.openings.push(Opening { epoch, parent: record.before });
                    if record.before == Position::START {
                        state.birth = epoch;
                    }
                }
                _ => {}
            }
        }
        self.position = record.after;
        self.publish(bytes.len(), record.appended_us());
        if record.after.epoch != record.before.epoch {
            // A demoted origin releases its ops from here on, and peers get a new offer.
            self.log.change(|_| ());
            self.log.notify_loop();
        }
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, appended_us: u64) {
        let end = Cursor { offset: self.map.head() + len as u64, position: self.position };
        self.indexer.note_boundary(end, appended_us);
        self.map.publish(len);
        self.bell.ring();
    }

    #[cold]
    fn reserve_record(
        &mut self,
        clock_len: usize,
        max_len: usize,
        timeout: Option<Duration>,
    ) -> Result<(), AppendError> {
        let limit = self.max_contents();
        Oversize::check("record", max_len, self.max_body())?;
        let len =
            HEADER_LEN + Oversize::check("record with its clock", clock_len + max_len, limit)?;
        let deadline = timeout.map_or(Deadline::NEVER, Deadline::after);
        self.write_opening(deadline)?;
        self.make_room(len, self.reserve, deadline)?;
        let room = (self.map.room() - self.reserve).min(self.map.lap_left());
        self.fits_up_to = self.map.head() + room.min(MAX_RECORD).min(self.max_len) as u64;
        Ok(())
    }

    fn write_opening(&mut self, deadline: Deadline) -> Result<(), AppendError> {
        const LEN: usize = HEADER_LEN + OPENING_LEN;
        let Some(opening) = self.opening else { return Ok(()) };
        self.make_room(LEN, 0, deadline)?;
        let (mut record, now_us) = (Vec::new(), coarse_wall_us());
        record::put_opening(&mut record, opening, now_us);
        self.map.spare(LEN).copy_from_slice(&record);
        self.position = opening.start();
        self.opening = None;
        self.publish(LEN, now_us);
        Ok(())
    }

    /// Makes `len` bytes fit the lap, with `reserve` bytes of room to spare.
    fn make_room(
        &mut self,
        len: usize,
        reserve: usize,
        deadline: Deadline,
    ) -> Result<(), AppendError> {
        let lap_left = self.map.lap_left();
        if len > lap_left {
            self.wait_for_room(lap_left + reserve, deadline)?;
            if lap_left >= HEADER_LEN {
                record::finish(self.map.spare(HEADER_LEN), Kind::Pad, false, self.position, 0);
            }
            self.publish(lap_left, coarse_wall_us());
        }
        self.wait_for_room(len + reserve, deadline)
    }

    fn wait_for_room(&mut self, room: usize, deadline: Deadline) -> Result<(), AppendError> {
        let log = &*self.log;
        let wanted_tail = (self.map.head() + room as u64).saturating_sub(log.capacity());
        let mut state = log.lock();
        loop {
            if let Some(reason) = &state.stopped {
                return Err(reason.clone().into());
            }
            state.wanted_tail = wanted_tail;
            // A ring in memory has no syncer to move its tail.
            if !log.is_durable() && state.reusable < wanted_tail {
                let search = TailSearch {
                    // Only a little at a time, so that freed ops stay readable for late consumers.
                    goal: wanted_tail + log.capacity() / 16,
                    limit: self.map.head().min(log.parts().gate.tail_limit()),
                    now_us: coarse_wall_us(),
                };
                let tail =
                    search.walk_and_evict(&log.parts().index, &mut state, &log.parts().standbys);
                log.move_tail(&mut state, tail);
                state.reusable = tail.offset;
            }
            let is_leased = !self.map.reclaim(state.reusable);
            let has_room = self.map.room() >= room;
            if !state.evicted.is_empty() || is_leased && !has_room {
                state.wants_leases_back |= is_leased;
                log.notify_loop();
            }
            if has_room {
                return Ok(());
            }
            log.ask(&mut state, Asked { durable: self.position.seq, ..Asked::default() });
            log.notify_syncer();
            // Neither the end of a lease nor the passing of time wakes this thread.
            let pause_ms =
                if is_leased { Some(1) } else { retention::frees_with_time(&state).then_some(10) };
            let recheck = pause_ms.map(|ms| Instant::now() + Duration::from_millis(ms));
            deadline.wait_at_most(recheck, &log.changed().threads, &mut state)?;
        }
    }
}

/// Plain ops that share one reading of the clock, and are published together when this is dropped.
///
/// That happens even in a panic. Records that were left beyond the head could be taken for ops by a recovery.
pub(crate) struct Run<'a> {
    writer: &'a mut LogWriter,
    /// The bytes that it has written, and that are known to fit.
    len: usize,
    room: usize,
    /// The index must hear of the record that reaches this length, so that one is the last.
    until_mark: usize,
    position: Position,
    appended_us: u64,
}

impl Run<'_> {
    /// Returns whether the op has been written. If not, the run is full.
    #[inline(always)]
    pub fn push(&mut self, payload: &[u8]) -> bool {
        let end = self.len + HEADER_LEN + payload.len();
        let fits = end <= self.room && self.len < self.until_mark;
        if fits {
            let record = &mut self.writer.map.spare(end)[self.len..];
            record::write_plain(record, payload, self.position, self.appended_us);
            self.len = end;
            self.position.seq = self.position.seq.plus(1);
        }
        fits
    }
}

impl Drop for Run<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.len > 0 {
            self.writer.position = self.position;
            self.writer.publish(self.len, self.appended_us);
        }
    }
}

/// The `fill` of [`LogWriter::write`] for a group whose length has been measured.
#[inline]
pub(crate) fn fill_group<'a>(
    ops: impl Iterator<Item = Draft<'a>>,
    body: &mut [u8],
) -> Result<(usize, u32), AppendError> {
    let grown = || AppendError::Encode(io::Error::other("the group grew after it was measured"));
    encode_group(ops, body).ok_or_else(grown)
}
