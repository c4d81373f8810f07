//! The encoding of jobs, which is the same in a queue's store and in messages to a worker.
//!
//! Jobs are stored in *chunks*, many to a row: a [`ChunkHeader`], followed by one [`Entry`] for
//! each job.

use bytes::{Buf, BufMut};

use super::id::JobId;
use crate::wire::{Name, fields};
use crate::{Epoch, Headers, Op, Seq};

/// The maximum size of a job's payload, and of its result, in bytes. A larger op becomes a dead letter.
pub const MAX_PAYLOAD: usize = 950 << 10;

/// The size of an entry's fixed fields: the seq, the failure count and three lengths.
const FIXED_LEN: usize = 20;
/// The key length that marks a job with no key, as opposed to an empty key.
const NO_KEY: u16 = u16::MAX;

/// What all jobs in a chunk have in common.
///
/// `epoch` must stay the last field: headers that differ only in their epoch have to sort together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkHeader {
    pub producer: Name,
    pub rank: u8,
    /// When the jobs may first be leased, on the queue's clock.
    pub due_us: u64,
    pub epoch: Epoch,
}

fields!(ChunkHeader { producer, rank, due_us, epoch });

impl ChunkHeader {
    pub fn job_id(&self, seq: Seq) -> JobId {
        JobId { producer: self.producer.to_string(), epoch: self.epoch, seq }
    }
}

/// One job in a chunk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry<'a> {
    pub seq: Seq,
    /// How many attempts have failed so far.
    pub failures: u32,
    pub key: Option<&'a [u8]>,
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// Makes the entry for an op. Its headers are encoded into `header_buffer`, which can be reused.
    #[inline]
    pub fn from_op(op: &Op<'a>, header_buffer: &'a mut Vec<u8>) -> Self {
        header_buffer.clear();
        for (name, value) in op.headers() {
            header_buffer.put_u8(name.len() as u8);
            header_buffer.put_u16_le(value.len() as u16);
            header_buffer.put(Buf::chain(name.as_bytes(), value));
        }
        Self {
            seq: op.seq(),
            failures: 0,
            key: op.key(),
            headers: header_buffer,
            payload: op.payload(),
        }
    }

    #[inline]
    pub fn encoded_len(&self) -> usize {
        FIXED_LEN + self.key.map_or(0, <[u8]>::len) + self.headers.len() + self.payload.len()
    }

    /// Appends the encoded entry to `out`.
    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.seq.0);
        out.put_u32_le(self.failures);
        out.put_u16_le(self.key.map_or(NO_KEY, |key| key.len() as u16));
        out.put_u16_le(self.headers.len() as u16);
        out.put_u32_le(self.payload.len() as u32);
        out.put_slice(self.key.unwrap_or_default());
        out.put_slice(self.headers);
        out.put_slice(self.payload);
    }

    /// Decodes one entry from the front of `input`. Returns `None` if it is truncated.
    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let mut fixed = input.split_off(..FIXED_LEN)?;
        let seq = Seq(fixed.get_u64_le());
        let failures = fixed.get_u32_le();
        let key_len = fixed.get_u16_le();
        let key = if key_len == NO_KEY { None } else { Some(input.split_off(..key_len.into())?) };
        let headers = input.split_off(..fixed.get_u16_le().into())?;
        let payload = input.split_off(..fixed.get_u32_le() as usize)?;
        Some(Self { seq, failures, key, headers, payload })
    }

    pub fn headers(&self) -> Headers<'a> {
        Headers::new(self.headers)
    }
}

/// Decodes the entries in `bytes`, and stops at the first that is truncated.
pub(super) fn entries(mut bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    std::iter::from_fn(move || Entry::take(&mut bytes))
}

/// Splits up to `max_count` entries off the front of `bytes`. Returns them, still encoded, and
/// their count.
pub(super) fn split_entries<'a>(bytes: &mut &'a [u8], max_count: u32) -> (&'a [u8], u32) {
    let mut len = 0;
    let mut count = 0;
    for entry in entries(bytes).take(max_count as usize) {
        len += entry.encoded_len();
        count += 1;
    }
    let (front, rest) = bytes.split_at(len);
    *bytes = rest;
    (front, count)
}
