//! Ops as a handler sees them: views into checked records.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::codec::Codec;
use super::group::{Headers, Parts, take_left_out};
use super::record::{Kind, Records};
use super::{Dependencies, Position, Seq};
use crate::base::fault::Fault;

/// One op, borrowed from the buffer in which it arrived.
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    producer: &'a str,
    position: Position,
    appended_us: u64,
    clock: &'a [u8],
    parts: Parts<'a>,
}

impl<'a> Op<'a> {
    /// The name of the producer that appended it.
    #[inline]
    pub fn producer(&self) -> &'a str {
        self.producer
    }

    /// Its number within that producer.
    #[inline]
    pub fn seq(&self) -> Seq {
        self.position.seq
    }

    /// Its number, with the epoch in which it was appended.
    #[inline]
    pub fn position(&self) -> Position {
        self.position
    }

    /// When it was appended, by the producer's clock as of its last kernel tick (1 to 10 ms).
    pub fn appended(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.appended_us)
    }

    /// What it depends on beyond the op before it. An op also depends on all that earlier ones do.
    ///
    /// The ops of an atomic group share their dependencies. An op may repeat an earlier one's.
    pub fn dependencies(&self) -> Dependencies<'a> {
        Dependencies(self.clock)
    }

    /// The application's bytes.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.parts.payload
    }

    /// Its payload, as the [codec](crate::codec) `C` reads it.
    ///
    /// # Errors
    /// If the payload is not one of that codec's.
    #[inline]
    pub fn decode<C: Codec>(&self) -> Result<C::Decoded<'a>, Fault> {
        C::decode(self.payload())
    }

    /// Its key, if it was given one.
    #[inline]
    pub fn key(&self) -> Option<&'a [u8]> {
        self.parts.key
    }

    /// Its headers, in the order given.
    #[inline]
    pub fn headers(&self) -> Headers<'a> {
        Headers(self.parts.headers)
    }

    /// The value of the first header with this name.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.headers().find(|header| header.0 == name).map(|header| header.1)
    }
}

/// Consecutive ops of one producer.
#[derive(Clone)]
pub struct Ops<'a> {
    producer: &'a str,
    records: Records<'a>,
    /// What is left of the group record being read.
    group: &'a [u8],
    seq: Seq,
    appended_us: u64,
    clock: &'a [u8],
}

impl<'a> Ops<'a> {
    /// The records must have been checked.
    #[inline]
    pub(crate) fn new(producer: &'a str, records: Records<'a>) -> Self {
        Self {
            producer,
            seq: records.position.seq,
            records,
            group: &[],
            appended_us: 0,
            clock: &[],
        }
    }
}

impl<'a> Iterator for Ops<'a> {
    type Item = Op<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Op<'a>> {
        let parts = loop {
            if take_left_out(&mut self.group) {
                self.seq = self.seq.plus(1);
                continue;
            }
            if !self.group.is_empty() {
                break Parts::take(&mut self.group)?;
            }
            let record = self.records.next()?;
            (self.appended_us, self.clock) = (record.appended_us(), record.clock);
            match record.kind {
                Kind::Plain => break Parts { payload: record.body, ..Parts::default() },
                Kind::Group => self.group = &record.body[4..],
                _ => self.seq = record.after.seq,
            }
        };
        self.seq = self.seq.plus(1);
        let position = Position { epoch: self.records.position.epoch, seq: self.seq };
        Some(Op {
            producer: self.producer,
            position,
            appended_us: self.appended_us,
            clock: self.clock,
            parts,
        })
    }
}

impl fmt::Debug for Ops<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
