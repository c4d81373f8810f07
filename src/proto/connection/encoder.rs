//! Frames that wait for the socket, in the order of their numbers.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Deref;

use zerocopy::IntoBytes;

use crate::wire::{BatchHeader, Field, FrameHeader, FrameKind, MAGIC, Message, Position};

/// The most memory that an empty encoder keeps, and the most that a busy one wastes.
const SLACK: usize = 16 << 10;

/// Headers and messages are encoded here. Records stay where they lie, behind an `R`.
pub(crate) struct Encoder<R> {
    bytes: Vec<u8>,
    bytes_sent: usize,
    /// Each with the index in `bytes` at which it belongs.
    records: VecDeque<(usize, R)>,
    /// How much of the first has gone.
    records_sent: usize,
    /// The index in `bytes` after the last bulk data that was copied there.
    bulk_end: usize,
    frames: u32,
}

impl<R: Deref<Target = [u8]>> Encoder<R> {
    pub fn new() -> Self {
        Self {
            bytes: MAGIC.to_vec(),
            bytes_sent: 0,
            records: VecDeque::new(),
            records_sent: 0,
            bulk_end: 0,
            frames: 0,
        }
    }

    pub fn control(&mut self, message: &Message) {
        self.frame(FrameKind::Control, 0, 0, |body| message.put(body));
    }

    pub fn batch(&mut self, stream: u32, from: Position, to: Position, records: R) {
        self.span(FrameKind::Batch, stream, from, to, records);
    }

    /// A batch on its way back to a producer that has lost it.
    pub fn returned_batch(&mut self, stream: u32, from: Position, to: Position, records: R) {
        self.span(FrameKind::Returned, stream, from, to, records);
    }

    /// A batch from one member of a replica set to another.
    pub fn replicated_batch(&mut self, stream: u32, from: Position, to: Position, records: R) {
        self.span(FrameKind::Replicated, stream, from, to, records);
    }

    fn span(&mut self, kind: FrameKind, stream: u32, from: Position, to: Position, records: R) {
        let header = BatchHeader::new(from, to);
        self.frame(kind, stream, records.len(), |body| body.extend_from_slice(header.as_bytes()));
        self.records.push_back((self.bytes.len(), records));
    }

    pub fn channel(&mut self, stream: u32, messages: &[u8]) {
        self.frame(FrameKind::Channel, stream, 0, |body| body.extend_from_slice(messages));
        self.bulk_end = self.bytes.len();
    }

    fn frame(
        &mut self,
        kind: FrameKind,
        stream: u32,
        records_len: usize,
        put: impl FnOnce(&mut Vec<u8>),
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; FrameHeader::LEN]);
        put(&mut self.bytes);
        let (header, body) = self.bytes[start..].split_at_mut(FrameHeader::LEN);
        header.copy_from_slice(
            FrameHeader::new(self.frames, kind, stream, body, records_len).as_bytes(),
        );
        self.frames = self.frames.wrapping_add(1);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes_sent == self.bytes.len() && self.records.is_empty()
    }

    /// Whether a batch or a channel's frame is still waiting, in whole or in part.
    pub fn holds_bulk(&self) -> bool {
        !self.records.is_empty() || self.bytes_sent < self.bulk_end
    }

    /// The unsent bytes that it holds in memory of its own.
    pub fn backlog(&self) -> usize {
        self.bytes.len() - self.bytes_sent
    }

    /// The bytes of records that are waiting.
    pub fn records_len(&self) -> usize {
        self.records.iter().map(|(_, records)| records.len()).sum()
    }

    /// Points the first of `slices` at what is to be written next, and returns those.
    pub fn gather<'a, 's>(&'a self, slices: &'s mut [IoSlice<'a>]) -> &'s [IoSlice<'a>] {
        let (mut start, mut sent, mut count) = (self.bytes_sent, self.records_sent, 0);
        let max_records = slices.len();
        let mut add = |piece: &'a [u8]| {
            if let Some(slice) = slices.get_mut(count).filter(|_| !piece.is_empty()) {
                (*slice, count) = (IoSlice::new(piece), count + 1);
            }
        };
        for (at, records) in self.records.iter().take(max_records) {
            add(&self.bytes[start..*at]);
            add(&records[sent..]);
            (start, sent) = (*at, 0);
        }
        add(&self.bytes[start..]);
        &slices[..count]
    }

    /// Notes that `len` bytes were written.
    pub fn advance(&mut self, mut len: usize) {
        while let Some((at, records)) = self.records.front() {
            let own = len.min(at - self.bytes_sent);
            let lent = (len - own).min(records.len() - self.records_sent);
            self.bytes_sent += own;
            self.records_sent += lent;
            len -= own + lent;
            if self.bytes_sent < *at || self.records_sent < records.len() {
                break;
            }
            self.records.pop_front();
            self.records_sent = 0;
        }
        self.bytes_sent += len;
        if self.is_empty() || self.bytes_sent > SLACK.max(self.backlog()) {
            self.bytes.drain(..self.bytes_sent);
            self.bytes.shrink_to(SLACK);
            self.records.iter_mut().for_each(|(at, _)| *at -= self.bytes_sent);
            self.bulk_end = self.bulk_end.saturating_sub(self.bytes_sent);
            self.bytes_sent = 0;
        }
    }

    /// The records that have not gone yet. They may be swapped for the same bytes elsewhere.
    pub fn records_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.records.iter_mut().map(|(_, records)| records)
    }
}

/// A whole stream that only says why the connection is about to be closed.
pub(crate) fn goodbye_bytes(reason: &str) -> Vec<u8> {
    let mut encoder = Encoder::<Vec<u8>>::new();
    encoder.control(&Message::Goodbye { reason: reason.into() });
    encoder.bytes
}
