//! Ops as a handler sees them: views into checked records.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::record::{Kind, Records};
use super::{Dependencies, Position, Seq};

/// Set in the length of an op within a group when a key and headers come before its payload.
pub(super) const DETAILED: u32 = 1 << 31;
/// Stands alone within a group for an op that a filter has left out.
const LEFT_OUT: [u8; 4] = (1u32 << 30).to_le_bytes();
/// The key length of an op that has no key.
pub(super) const NO_KEY: u16 = u16::MAX;

/// One op, borrowed from the buffer in which it arrived.
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    producer: &'a str,
    position: Position,
    appended_us: u64,
    clock: &'a [u8],
    parts: Parts<'a>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Parts<'a> {
    key: Option<&'a [u8]>,
    headers: &'a [u8],
    payload: &'a [u8],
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
    /// The ops of an atomic group share their dependencies.
    pub fn dependencies(&self) -> Dependencies<'a> {
        Dependencies(self.clock)
    }

    /// The application's bytes.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.parts.payload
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

impl<'a> Parts<'a> {
    /// Takes one op from the front of a group's body.
    #[inline]
    fn take(input: &mut &'a [u8]) -> Option<Self> {
        let word = u32::from_le_bytes(take_array(input)?);
        let mut parts = Self::default();
        if word & DETAILED != 0 {
            let key_len = u16::from_le_bytes(take_array(input)?);
            let headers_len = u16::from_le_bytes(take_array(input)?);
            if key_len != NO_KEY {
                parts.key = Some(input.split_off(..key_len.into())?);
            }
            parts.headers = input.split_off(..headers_len.into())?;
        }
        parts.payload = input.split_off(..(word & !DETAILED) as usize)?;
        Some(parts)
    }
}

#[inline]
fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (array, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*array)
}

/// Whether the body of a group record holds just as many well-formed ops as it says.
pub(super) fn is_whole_group(mut body: &[u8]) -> bool {
    let Some(count) = take_array(&mut body).map(u32::from_le_bytes) else { return false };
    let whole = |parts: Parts<'_>| {
        let mut headers = Headers(parts.headers);
        while !headers.0.is_empty() && headers.next().is_some() {}
        headers.0.is_empty()
    };
    (0..count).all(|_| take_left_out(&mut body) || Parts::take(&mut body).is_some_and(whole))
        && body.is_empty()
}

#[inline]
fn take_left_out(group: &mut &[u8]) -> bool {
    group.strip_prefix(&LEFT_OUT).map(|rest| *group = rest).is_some()
}

/// Adds the body of a checked group to `out`, with only the ops for which `is_kept` says so.
pub(crate) fn put_thinned_group(
    out: &mut Vec<u8>,
    body: &[u8],
    is_kept: impl Iterator<Item = bool>,
) {
    let (count, mut rest) = body.split_at(4);
    out.extend_from_slice(count);
    for is_kept in is_kept {
        let before = rest;
        Parts::take(&mut rest);
        out.extend_from_slice(if is_kept {
            &before[..before.len() - rest.len()]
        } else {
            &LEFT_OUT
        });
    }
}

/// The names and values of an op's headers.
#[derive(Clone, Debug)]
pub struct Headers<'a>(&'a [u8]);

#[cfg(feature = "jobs")]
impl<'a> Headers<'a> {
    pub(crate) fn new(encoded: &'a [u8]) -> Self {
        Self(encoded)
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = (&'a str, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let mut input = self.0;
        let [name_len, low, high] = take_array(&mut input)?;
        let name = str::from_utf8(input.split_off(..name_len.into())?).ok()?;
        let value = input.split_off(..u16::from_le_bytes([low, high]).into())?;
        self.0 = input;
        Some((name, value))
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
