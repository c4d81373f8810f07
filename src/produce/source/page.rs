//! Turns a source's ops into the records of one batch.

use std::fmt;
use std::time::SystemTime;

use crate::base::fault::Fault;
use crate::log::AppendError;
use crate::wire::record::{self, HEADER_LEN, Kind};
use crate::wire::{
    Clock, Draft, History, MAX_BATCH, MAX_CLOCK, MAX_RECORD, Name, Oversize, Position, Seq,
    encode_group, group_len, wall_us,
};

/// Takes consecutive ops from [`Source::read`](super::Source::read).
pub struct Page<'a> {
    producer: &'a Name,
    history: &'a History,
    /// The last op that it takes.
    limit: Seq,
    pub(super) records: Vec<u8>,
    pub(super) position: Position,
    /// When its first op was appended, once it has one.
    pub(super) first_us: Option<u64>,
    appended_us: u64,
    /// What the ops so far depend on, and the part of that which no record holds yet.
    whole: Clock,
    changed: Clock,
}

impl<'a> Page<'a> {
    pub(super) fn new(
        producer: &'a Name,
        history: &'a History,
        position: Position,
        limit: Seq,
    ) -> Self {
        let mut page = Self {
            producer,
            history,
            limit,
            records: Vec::new(),
            position,
            first_us: None,
            appended_us: 0,
            whole: Clock::default(),
            changed: Clock::default(),
        };
        page.enter_epochs();
        page
    }

    /// Sets when the ops from here on were appended, which is 1970 unless set. It should never fall.
    pub fn appended_at(&mut self, time: SystemTime) {
        self.appended_us = wall_us(time);
    }

    /// Has the ops from here on depend on a position in another producer. Every page begins with no
    /// dependencies, so give it all that its first op has.
    ///
    /// # Errors
    /// If the name is not valid, or the dependencies take over 512 KiB.
    pub fn depend_on(&mut self, producer: &str, position: Position) -> Result<(), Fault> {
        let producer = Name::new(producer)?;
        if producer != *self.producer && self.whole.raise(&producer, position) {
            self.changed.raise(&producer, position);
        }
        Oversize::check("clock", self.whole.encoded_len(), MAX_CLOCK).map_err(AppendError::from)?;
        Ok(())
    }

    /// Adds the next op, and returns whether it did. Once it has not, it takes no more.
    ///
    /// # Errors
    /// If the op is over a limit.
    pub fn push<'d>(&mut self, op: impl Into<Draft<'d>>) -> Result<bool, Fault> {
        let op = op.into();
        let len = if op.is_plain() {
            Oversize::check("record", op.payload.len(), MAX_RECORD)
        } else {
            group_len([op].into_iter(), MAX_RECORD)
        };
        let len = len.map_err(AppendError::from)?;
        let is_full = self.first_us.is_some()
            && self.records.len() + HEADER_LEN + self.changed.encoded_len() + len > MAX_BATCH;
        if is_full || !self.wants_ops() {
            self.limit = self.position.seq;
            return Ok(false);
        }
        let kind = if op.is_plain() { Kind::Plain } else { Kind::Group };
        record::put(
            &mut self.records,
            kind,
            &self.changed,
            self.position,
            self.appended_us,
            |body| {
                if op.is_plain() {
                    return body.extend_from_slice(op.payload);
                }
                let start = body.len();
                body.resize(start + len, 0);
                encode_group([op].into_iter(), &mut body[start..]);
            },
        );
        if !self.changed.is_empty() {
            self.changed.clear();
        }
        self.position.seq = self.position.seq.plus(1);
        self.first_us.get_or_insert(self.appended_us);
        self.enter_epochs();
        Ok(true)
    }

    pub(super) fn wants_ops(&self) -> bool {
        self.position.seq < self.limit
    }

    /// Adds the epoch records that come next. A page that they alone fill takes no op.
    fn enter_epochs(&mut self) {
        let openings = &self.history.openings;
        for opening in
            &openings[openings.partition_point(|opening| opening.epoch <= self.position.epoch)..]
        {
            if opening.parent != self.position {
                return;
            }
            if self.records.len() >= MAX_BATCH - 1024 {
                self.limit = self.position.seq;
                return;
            }
            record::put_opening(&mut self.records, *opening, opening.epoch.ordinal);
            self.position = opening.start();
        }
    }
}

impl fmt::Debug for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Page").field("position", &self.position).finish_non_exhaustive()
    }
}
