//! Places between records.

use crate::wire::record::{Kind, Record};
use crate::wire::{Position, fields};

/// A boundary between two records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// The bytes that had been written before it, since the ring was made.
    pub offset: u64,
    pub position: Position,
}
fields!(Cursor { offset, position });

impl Cursor {
    /// The boundary after `record`, which starts here, with `lap_left` bytes left in the lap.
    pub fn past(self, record: &Record<'_>, lap_left: usize) -> Self {
        let len = if record.kind == Kind::Pad { lap_left } else { record.len() };
        Self { offset: self.offset + len as u64, position: record.after }
    }
}
