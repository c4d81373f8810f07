//! How numbered ops and their clock are packed in a row of `oncewire_log`.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use oncewire::{Draft, Epoch, Fault, Position, Seq};

const DAMAGED: &str = "a row of oncewire_log is damaged: restore the database";
/// The key length of an op that has no key.
const NO_KEY: u32 = u32::MAX;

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
    /// Returns whether it has room.
    pub fn push(&mut self, key: Option<&[u8]>, payload: &[u8]) -> bool {
        let cost = self.cost + COST_PER_OP + key.map_or(0, <[u8]>::len) + payload.len();
        if self.count > 0 && cost > MAX_COST {
            return false;
        }
        self.bytes.put_u32_le(key.map_or(NO_KEY, |key| key.len() as u32));
        self.bytes.put_u32_le(payload.len() as u32);
        self.bytes.put_slice(key.unwrap_or_default());
        self.bytes.put_slice(payload);
        (self.count, self.cost) = (self.count + 1, cost);
        true
    }
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8], Fault> {
    Ok(bytes.split_off(..len).ok_or(DAMAGED)?)
}

pub(crate) fn take_op<'a>(bytes: &mut &'a [u8]) -> Result<Draft<'a>, Fault> {
    let mut lengths = take(bytes, 8)?;
    let (key_len, len) = (lengths.get_u32_le(), lengths.get_u32_le());
    let key = (key_len != NO_KEY).then(|| take(bytes, key_len as usize)).transpose()?;
    let op = Draft::new(take(bytes, len as usize)?);
    Ok(key.map_or(op, |key| op.key(key)))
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
