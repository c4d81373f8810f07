//! Frames: how bytes are delimited and checked on a link.

use std::mem::offset_of;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Epoch, Position, Seq};

/// What each end sends before its first frame.
pub(crate) const MAGIC: &[u8; 8] = b"oncewire";

/// The most bytes of records in a batch, unless it is one record. With its header, and the headers of
/// the next frame, such a batch fills a 256 KiB buffer.
pub(crate) const MAX_BATCH: usize = (256 << 10) - 2 * BatchHeader::LEN - FrameHeader::LEN;

/// What a frame's body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// One [`Message`](super::Message).
    Control = 1,
    /// A [`BatchHeader`], then records.
    Batch = 2,
    /// A channel's messages, each after its length.
    Channel = 3,
    /// As a batch, but on its way back to a producer that has lost it.
    Returned = 4,
    /// As a batch, but from one member of a replica set to another.
    Replicated = 5,
}

/// The fixed-layout start of every frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct FrameHeader {
    kind: u8,
    reserved: [u8; 3],
    /// The subscription or channel, by the number that its receiving end gave it.
    stream: U32,
    body_len: U32,
    /// Covers the body, except for records, which have their own checksums.
    body_check: U32,
    /// Covers the fields above. Its seed is the count of earlier frames, so a frame that is
    /// dropped, repeated or moved fails as a damaged one does.
    check: U32,
}
const _: () = assert!(FrameHeader::LEN == 20 && offset_of!(FrameHeader, check) == 16);

impl FrameHeader {
    pub const LEN: usize = size_of::<Self>();

    /// The header of frame `number`, whose body is `checked` and then `records_len` more bytes.
    pub fn new(
        number: u32,
        kind: FrameKind,
        stream: u32,
        checked: &[u8],
        records_len: usize,
    ) -> Self {
        let mut header = Self {
            kind: kind as u8,
            reserved: [0; 3],
            stream: stream.into(),
            body_len: ((checked.len() + records_len) as u32).into(),
            body_check: crc32fast::hash(checked).into(),
            check: 0.into(),
        };
        header.check = header.checksum(number).into();
        header
    }

    /// Reads the header of frame `number`, if it is intact.
    pub fn parse(bytes: &[u8; Self::LEN], number: u32) -> Option<Self> {
        let header: Self = zerocopy::transmute!(*bytes);
        (header.check.get() == header.checksum(number)).then_some(header)
    }

    fn checksum(&self, number: u32) -> u32 {
        let mut crc = crc32fast::Hasher::new_with_initial(number);
        crc.update(&self.as_bytes()[..offset_of!(Self, check)]);
        crc.finalize()
    }

    pub fn kind(&self) -> Option<FrameKind> {
        use FrameKind::{Batch, Channel, Control, Replicated, Returned};
        let kinds = [Control, Batch, Channel, Returned, Replicated];
        kinds.into_iter().find(|&kind| kind as u8 == self.kind)
    }

    pub fn stream(&self) -> u32 {
        self.stream.get()
    }

    pub fn body_len(&self) -> usize {
        self.body_len.get() as usize
    }

    /// Whether `checked` is what the sender covered with the body's checksum.
    pub fn covers(&self, checked: &[u8]) -> bool {
        self.body_check.get() == crc32fast::hash(checked)
    }
}

/// The positions before and after the records of a batch.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct BatchHeader {
    from: PackedPosition,
    to: PackedPosition,
}
const _: () = assert!(BatchHeader::LEN == 40);

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct PackedPosition {
    term: U32,
    ordinal: U64,
    seq: U64,
}

impl BatchHeader {
    pub const LEN: usize = size_of::<Self>();

    pub fn new(from: Position, to: Position) -> Self {
        let [from, to] = [from, to].map(|Position { epoch, seq }| PackedPosition {
            term: epoch.term.into(),
            ordinal: epoch.ordinal.into(),
            seq: seq.0.into(),
        });
        Self { from, to }
    }

    /// The positions before and after.
    pub fn span(&self) -> [Position; 2] {
        [self.from, self.to].map(|packed| Position {
            epoch: Epoch { term: packed.term.get(), ordinal: packed.ordinal.get() },
            seq: Seq(packed.seq.get()),
        })
    }
}
