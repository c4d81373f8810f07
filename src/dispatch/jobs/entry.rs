//! How jobs are laid out, both in a queue's store and on their way to a worker.

use bytes::{Buf, BufMut};

use super::JobId;
use crate::wire::{Name, fields};
use crate::{Epoch, Headers, Op, Seq};

const NO_KEY: u16 = u16::MAX;

/// What comes before the entries of a *chunk*: jobs of one producer and epoch that wait side by side.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Head {
    pub producer: Name,
    pub rank: u8,
    /// On the queue's own clock.
    pub due_us: u64,
    pub epoch: Epoch,
}

fields!(Head { producer, rank, due_us, epoch });

impl Head {
    pub fn id(&self, seq: Seq) -> JobId {
        JobId { producer: self.producer.to_string(), epoch: self.epoch, seq }
    }
}

/// One job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry<'a> {
    pub seq: Seq,
    /// The attempts that have failed.
    pub failures: u32,
    pub key: Option<&'a [u8]>,
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// `headers` is where those are encoded.
    #[inline]
    pub fn of(op: &Op<'a>, headers: &'a mut Vec<u8>) -> Self {
        headers.clear();
        for (name, value) in op.headers() {
            headers.put_u8(name.len() as u8);
            headers.put_u16_le(value.len() as u16);
            headers.put(Buf::chain(name.as_bytes(), value));
        }
        Self { seq: op.seq(), failures: 0, key: op.key(), headers, payload: op.payload() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        20 + self.key.map_or(0, <[u8]>::len) + self.headers.len() + self.payload.len()
    }

    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.seq.0);
        out.put_u32_le(self.failures);
        out.put_u16_le(self.key.map_or(NO_KEY, |key| key.len() as u16));
        out.put_u16_le(self.headers.len() as u16);
        out.put_u32_le(self.payload.len() as u32);
        [self.key.unwrap_or_default(), self.headers, self.payload]
            .iter()
            .for_each(|part| out.put_slice(part));
    }

    #[inline]
    pub fn take(input: &mut &'a [u8]) -> Option<Self> {
        let mut numbers = input.split_off(..20)?;
        let (seq, failures, key_len) =
            (Seq(numbers.get_u64_le()), numbers.get_u32_le(), numbers.get_u16_le());
        let key = if key_len == NO_KEY { None } else { Some(input.split_off(..key_len.into())?) };
        let headers = input.split_off(..numbers.get_u16_le().into())?;
        Some(Self {
            seq,
            failures,
            key,
            headers,
            payload: input.split_off(..numbers.get_u32_le() as usize)?,
        })
    }

    pub fn headers(&self) -> Headers<'a> {
        Headers::new(self.headers)
    }
}

/// The entries at the front of `bytes`, up to the first that is not whole.
pub(super) fn entries(mut bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    std::iter::from_fn(move || Entry::take(&mut bytes))
}

/// Takes up to `count` entries off the front, and returns their bytes and how many they are.
pub(super) fn split<'a>(bytes: &mut &'a [u8], count: u32) -> (&'a [u8], u32) {
    let (len, count) = entries(bytes)
        .take(count as usize)
        .fold((0, 0), |(len, count), entry| (len + entry.len(), count + 1));
    let front;
    (front, *bytes) = bytes.split_at(len);
    (front, count)
}
