//! How numbered ops and their clock are packed in a row of `oncewire_log`.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use bytes::{Buf, BufMut};
use oncewire::source::Page;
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

/// A row of `oncewire_log`.
pub(crate) struct LogRow<'a> {
    /// The seq before its first op.
    pub after: u64,
    pub at_us: i64,
    pub clock: &'a [u8],
    pub ops: &'a [u8],
}

impl LogRow<'_> {
    /// Adds its ops from seq `next` on to a page, and moves `next` past them. Returns whether the
    /// following row could add more.
    pub fn fill(mut self, page: &mut Page<'_>, next: &mut u64) -> Result<bool, Fault> {
        page.appended_at(UNIX_EPOCH + Duration::from_micros(self.at_us.try_into()?));
        while !self.clock.is_empty() {
            let (producer, position) = take_entry(&mut self.clock)?;
            page.depend_on(producer, position)?;
        }
        let mut seq = self.after;
        while !self.ops.is_empty() {
            let op = take_op(&mut self.ops)?;
            seq = seq.wrapping_add(1);
            if seq > *next || seq == *next && !page.push(op.draft())? {
                return Ok(false);
            }
            *next += u64::from(seq == *next);
        }
        Ok(true)
    }
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Fault> {
    Ok(bytes.split_off(..len).ok_or(DAMAGED)?)
}

struct StoredOp<'a> {
    key: Option<&'a [u8]>,
    headers: Vec<(&'a str, &'a [u8])>,
    payload: &'a [u8],
}

impl StoredOp<'_> {
    fn draft(&self) -> Draft<'_> {
        let op = Draft::new(self.payload).headers(&self.headers);
        self.key.map_or(op, |key| op.key(key))
    }
}

fn take_op<'a>(bytes: &mut &'a [u8]) -> Result<StoredOp<'a>, Fault> {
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

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Result<(&'a str, Position), Fault> {
    let len = take(bytes, 1)?[0];
    let (producer, mut numbers) =
        (str::from_utf8(take(bytes, len.into())?).map_err(|_| DAMAGED)?, take(bytes, 20)?);
    let epoch = Epoch { term: numbers.get_u32_le(), ordinal: numbers.get_u64_le() };
    Ok((producer, Position { epoch, seq: Seq(numbers.get_u64_le()) }))
}
