//! Batches of records: checking one that has arrived, and the credit that it costs.

use zerocopy::FromBytes;

use super::connection::LOOKAHEAD;
use crate::base::buffer::{BufferPool, Chunk};
use crate::error::LinkError;
use crate::wire::record::{MAX_LEN, intact_prefix};
use crate::wire::{BatchHeader, FrameHeader, MAX_BATCH, Position};

/// The credit that a batch takes: the size of the buffer that its consumer reserves for it.
pub(super) fn charge(records_len: usize) -> usize {
    BufferPool::size_for(BatchHeader::LEN + records_len + LOOKAHEAD)
}

/// Records that are intact, and that follow those before them.
#[derive(Clone)]
pub(crate) struct CheckedBatch {
    pub records: Chunk,
    pub from: Position,
    pub to: Position,
    /// The credit that they took.
    pub charge: usize,
    /// Whether none has a clock or is a piece of a snapshot.
    pub is_plain: bool,
}

impl CheckedBatch {
    /// Refuses a batch by its header, before any memory is reserved for it.
    pub fn check_len(header: &FrameHeader) -> Result<(), LinkError> {
        if header.body_len() > BatchHeader::LEN + MAX_LEN + MAX_BATCH {
            return Err(LinkError::Violation("it sent a batch that is too large"));
        }
        Ok(())
    }

    /// `expected` is the position that it must follow, if that is known.
    pub fn new(
        header: &FrameHeader,
        body: Chunk,
        expected: Option<Position>,
    ) -> Result<Self, LinkError> {
        let (batch, records) = BatchHeader::ref_from_prefix(&body)
            .ok()
            .filter(|_| header.covers(&body[..BatchHeader::LEN]))
            .ok_or(LinkError::Corrupt("a batch's header"))?;
        let [from, to] = batch.span();
        if expected.is_some_and(|expected| from != expected) || to < from || records.is_empty() {
            return Err(LinkError::Violation("it sent a batch out of order"));
        }
        let (intact_len, end, is_plain) = intact_prefix(records, from);
        if (intact_len, end) != (records.len(), to) {
            return Err(LinkError::Corrupt("a record"));
        }
        let (charge, len) = (charge(records.len()), body.len());
        Ok(Self { records: body.narrow(BatchHeader::LEN..len), from, to, charge, is_plain })
    }
}
