//! The index of the output: which bytes each op became, so that ops can be rolled back.
//!
//! It is a sequence of sealed blocks, each followed by its length so that it can be read backwards.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::wire::{Field, Name, Seq, fields, seal, unseal};

/// No block that this code wrote is so long.
const MAX_BLOCK: u64 = 16 << 20;

/// The ops of one write to the output.
#[derive(Debug)]
pub(super) struct Block {
    /// Where in the output the first begins.
    pub from: u64,
    runs: Vec<Run>,
}

fields!(Block { from, runs });

/// Ops of one producer.
#[derive(Debug)]
struct Run {
    producer: Name,
    last: Seq,
    /// For each, in LEB128, how far its seq is above that of the one before, and its length.
    ops: Vec<u8>,
}

fields!(Run { producer, last, ops });

impl Block {
    pub fn new(from: u64) -> Self {
        Self { from, runs: Vec::new() }
    }

    pub fn push(&mut self, producer: &Name, seq: Seq, len: usize) {
        if self.runs.last().is_none_or(|run| run.producer != *producer) {
            self.runs.push(Run { producer: producer.clone(), last: Seq(0), ops: Vec::new() });
        }
        let run = self.runs.last_mut().expect("there is one now");
        for number in [seq.0.wrapping_sub(run.last.0), len as u64] {
            leb128::write::unsigned(&mut run.ops, number).expect("a vector can be written");
        }
        run.last = seq;
    }

    /// Whether it should be ended however little has been written for its ops.
    pub fn is_full(&self) -> bool {
        self.runs.len() >= 1024 || self.runs.last().is_some_and(|run| run.ops.len() >= 8 << 10)
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// The producer, the seq and the length of each op.
    pub fn ops(&self) -> impl Iterator<Item = (&Name, Seq, u64)> {
        self.runs.iter().flat_map(|run| {
            let (mut rest, mut seq) = (&run.ops[..], Seq(0));
            std::iter::from_fn(move || {
                seq = seq.plus(leb128::read::unsigned(&mut rest).ok()?);
                Some((&run.producer, seq, leb128::read::unsigned(&mut rest).ok()?))
            })
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        seal(self, out);
        ((out.len() - start) as u32).put(out);
    }

    /// The block that begins at `start`, and where it ends.
    pub fn after(index: &File, start: u64) -> io::Result<(Self, u64)> {
        let len = 8 + read_len(index, start)?;
        Ok((Self::read(index, start, len)?, start + len + 4))
    }

    /// The block that ends at `end`, and where it begins.
    pub fn before(index: &File, end: u64) -> io::Result<(Self, u64)> {
        let len = read_len(index, end.saturating_sub(4))?;
        let start = end.saturating_sub(4 + len);
        Ok((Self::read(index, start, len)?, start))
    }

    fn read(index: &File, start: u64, len: u64) -> io::Result<Self> {
        let mut bytes = vec![0; len.min(MAX_BLOCK) as usize];
        index.read_exact_at(&mut bytes, start)?;
        unseal(&mut &bytes[..]).map_err(|_| io::Error::other("its `.position-index` file has been lost or damaged, so these ops cannot be rolled back: continue instead, or start with an empty file"))
    }
}

fn read_len(index: &File, at: u64) -> io::Result<u64> {
    let mut bytes = [0; 4];
    index.read_exact_at(&mut bytes, at).map(|()| u32::from_le_bytes(bytes).into())
}
