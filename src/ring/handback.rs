//! Takes back, before an epoch is opened, the unsynced ops that consumers hold and the ring has lost.

use std::collections::BTreeSet;

use super::Ring;
use crate::wire::record::{self, HEADER_LEN, Kind, Records};
use crate::wire::{Name, Position};

impl Ring {
    pub(crate) fn head(&self) -> Position {
        self.contents.head.position
    }

    /// The consumers that may hold ops beyond the head.
    pub(crate) fn holders_of_tail(&self) -> BTreeSet<Name> {
        if self.witnessed.is_some_and(|sent| sent <= self.head()) {
            return BTreeSet::new();
        }
        let epoch = self.head().epoch;
        let holding = self
            .registry
            .consumers
            .iter()
            .filter(|(_, known)| known.holds.is_some_and(|until| until.epoch == epoch));
        holding.map(|(name, _)| name.clone()).collect()
    }

    /// Stores those of the checked records that follow the head, without a hole and in its epoch.
    pub(crate) fn take_back(&mut self, mut records: Records<'_>) {
        loop {
            let bytes = records.rest;
            let Some(record) = records.next() else { return };
            if record.before == self.head() && record.has_ops() {
                self.put_back(&bytes[..record.len()]);
            }
        }
    }

    /// What was appended here once will fit again. Anything else is left out.
    fn put_back(&mut self, record: &[u8]) {
        let (contents, mapped) = (&mut self.contents, self.mapping.bytes_mut());
        let capacity = mapped.len();
        let lap_left = capacity - contents.head_index(capacity);
        let padding = if record.len() > lap_left { lap_left } else { 0 };
        if contents.head.offset + (padding + record.len()) as u64
            > contents.index.tail.offset + self.capacity
        {
            return;
        }
        if padding > 0 {
            let pad = &mut mapped[capacity - lap_left..][..lap_left.min(HEADER_LEN)];
            if pad.len() == HEADER_LEN {
                record::finish(pad, Kind::Pad, false, contents.head.position, 0);
            }
            contents.scan(pad, lap_left, capacity);
        }
        let index = contents.head_index(capacity);
        mapped[index..][..record.len()].copy_from_slice(record);
        contents.scan(record, capacity - index, capacity);
    }
}
