//! A fuzzer's bytes, taken apart into the values that a target needs.

use crate::wire::Position;
use crate::wire::record::{self, HEADER_LEN, Kind, Record};

/// It gives zeros once it has run out.
pub(super) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A length, and so many bytes.
    pub fn piece(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Records of any shape that follow `position`, which is moved past them.
    pub fn records(mut self, position: &mut Position) -> Vec<u8> {
        const KINDS: [Kind; 6] =
            [Kind::Plain, Kind::Group, Kind::Epoch, Kind::Pad, Kind::Skip, Kind::Piece];
        let mut records = Vec::new();
        while !self.0.is_empty() {
            let (shape, start) = (self.byte(), records.len());
            records.extend([0; HEADER_LEN].iter().chain(self.piece()));
            record::finish(
                &mut records[start..],
                KINDS[usize::from(shape & 0x7f) % 6],
                shape > 0x7f,
                *position,
                1,
            );
            *position = Record::parse(&records[start..], *position)
                .map_or(*position, |record| record.after);
        }
        records
    }
}
