//! How numbered ops and their clock are packed in a row of `oncewire_log`.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use oncewire::{Draft, Epoch, Fault, Position, Seq};

use crate::headers;

const DAMAGED: &str = "a row of oncewire_log is damaged: restore the database";
/// The key length of an op that has no key.
const NO_KEY: u32 = u32::MAX;
/// Set in the payload length of an op that has headers.
const HAS_HEADERS: u32 = 1 << 31;

/// What a row's ops may take as records, unless there is only one, so that a row fits a batch.
const MAX_COST: usize = 240 << 10;
const COST_PER_OP: usize = 28;

/// The ops of one row.
#[derive(Default)]
pub(crate) struct Packed {
    pub bytes: Vec<u8>,
    pub count: u64,
    cost: usize,
}

impl Packed {
    /// Returns whether it has room. The headers are packed, and within their limit.
    pub fn push(&mut self, key: Option<&[u8]>, headers: &[u8], payload: &[u8]) -> bool {
        let len = key.map_or(0, <[u8]>::len) + headers.len() + payload.len();
        let cost = self.cost + COST_PER_OP + len;
        if self.count > 0 && cost > MAX_COST {
            return false;
        }
        self.bytes.put_u32_le(key.map_or(NO_KEY, |key| key.len() as u32));
        if headers.is_empty() {
            self.bytes.put_u32_le(payload.len() as u32);
        } else {
            self.bytes.put_u32_le(payload.len() as u32 | HAS_HEADERS);
            self.bytes.put_u16_le(headers.len() as u16);
            self.bytes.put_slice(headers);
        }
        self.bytes.put_slice(key.unwrap_or_default());
        self.bytes.put_slice(payload);
        (self.count, self.cost) = (self.count + 1, cost);
        true
    }
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Fault> {
    Ok(bytes.split_off(..len).ok_or(DAMAGED)?)
}

pub(crate) struct StoredOp<'a> {
    key: Option<&'a [u8]>,
    headers: Vec<(&'a str, &'a [u8])>,
    payload: &'a [u8],
}

impl StoredOp<'_> {
    pub fn draft(&self) -> Draft<'_> {
        let op = Draft::new(self.payload).headers(&self.headers);
        self.key.map_or(op, |key| op.key(key))
    }
}

pub(crate) fn take_op<'a>(bytes: &mut &'a [u8]) -> Result<StoredOp<'a>, Fault> {
    let mut lengths = take(bytes, 8)?;
    let (key_len, len) = (lengths.get_u32_le(), lengths.get_u32_le());
    let headers_len = if len & HAS_HEADERS == 0 { 0 } else { take(bytes, 2)?.get_u16_le() };
    let headers = headers::unpack(take(bytes, headers_len.into())?).ok_or(DAMAGED)?;
    let key = (key_len != NO_KEY).then(|| take(bytes, key_len as usize)).transpose()?;
    Ok(StoredOp { key, headers, payload: take(bytes, (len & !HAS_HEADERS) as usize)? })
}

pub(crate) fn pack_clock(clock: &BTreeMap<String, Position>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (producer, Position { epoch, seq }) in clock {
        bytes.put_u8(producer.len() as u8);
        bytes.put_slice(producer.as_bytes());
        bytes.put_u32_le(epoch.term);
        bytes.put_u64_le(epoch.ordinal);
        bytes.put_u64_le(seq.0);
    }
    bytes
}

pub(crate) fn take_entry<'a>(bytes: &mut &'a [u8]) -> Result<(&'a str, Position), Fault> {
    let len = take(bytes, 1)?[0];
    let (producer, mut numbers) =
        (str::from_utf8(take(bytes, len.into())?).map_err(|_| DAMAGED)?, take(bytes, 20)?);
    let epoch = Epoch { term: numbers.get_u32_le(), ordinal: numbers.get_u64_le() };
    Ok((producer, Position { epoch, seq: Seq(numbers.get_u64_le()) }))
}
