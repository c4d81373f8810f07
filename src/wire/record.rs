//! Records: the unit that is stored, checksummed and sent.

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Clock, Field, MAX_CLOCK, Opening, Position, Seq, clock, group};

/// The most bytes that one append can store: an op's payload, or a whole atomic group.
pub const MAX_RECORD: usize = 32 << 20;
/// The bytes before a record's body.
pub(crate) const HEADER_LEN: usize = 16;
/// The length of an epoch record's body.
pub(crate) const OPENING_LEN: usize = 32;
/// The longest record: its header, a clock after its length, and its body.
pub(crate) const MAX_LEN: usize = HEADER_LEN + 4 + MAX_CLOCK + MAX_RECORD;
/// Set in the kind of a record whose body comes after a clock.
const CLOCKED: u8 = 0x80;
/// The longest body that is checked with XXH3.
const SHORT_BODY: usize = 128;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    check: U32,
    body_len: U32,
    /// The kind in the low byte; above it, the append time in microseconds since 1970.
    stamp: U64,
}
const _: () = assert!(size_of::<Header>() == HEADER_LEN);

impl Header {
    #[inline(always)]
    fn new(tag: u8, contents: &[u8], before: Position, appended_us: u64) -> Self {
        let stamp = appended_us << 8 | u64::from(tag);
        Self {
            check: checksum(before, stamp, contents).into(),
            body_len: (contents.len() as u32).into(),
            stamp: stamp.into(),
        }
    }
}

/// What a record's body holds. No kind is zero, so blank space never parses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The payload of one op that has no key and no headers.
    Plain = 1,
    /// A count, then that many ops.
    Group = 2,
    /// An [`Opening`].
    Epoch = 3,
    /// Nothing. It marks the rest of a ring's lap as unused, and is never sent.
    Pad = 4,
    /// The position to go on from, past ops that are not sent. Its clock is what those depend on.
    Skip = 5,
    /// An offset in a snapshot, and the bytes there.
    Piece = 6,
}

/// A record whose shape is sound. Only [`Record::is_intact`] vouches for its contents.
#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    header: &'a Header,
    pub kind: Kind,
    /// The clock, if there is one, and the body.
    contents: &'a [u8],
    /// The entries of the producer's clock that have changed since the record before.
    pub clock: &'a [u8],
    pub body: &'a [u8],
    pub before: Position,
    pub after: Position,
}

impl<'a> Record<'a> {
    /// Reads the record at the front of `bytes`, as the one that follows `before`.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], before: Position) -> Option<Self> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let contents = rest.get(..header.body_len.get() as usize)?;
        let (mut tag, mut clock, mut body) = (header.stamp.get() as u8, &[][..], contents);
        let past = |ops: u32| Position { seq: before.seq.plus(ops.into()), ..before };
        // The commonest record leaves early, so that loops over records keep their state in registers.
        if tag == Kind::Plain as u8 {
            let (kind, after) = (Kind::Plain, past(1));
            return Some(Self { header, kind, contents, clock, body, before, after });
        }
        if tag & CLOCKED != 0 {
            let (len, rest) = contents.split_first_chunk()?;
            (clock, body) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            tag ^= CLOCKED;
        }
        let (kind, after) = match tag {
            1 => (Kind::Plain, past(1)),
            2 => (Kind::Group, past(u32::from_le_bytes(*body.first_chunk()?))),
            _ => parse_rare(tag, body, before)?,
        };
        Some(Self { header, kind, contents, clock, body, before, after })
    }

    #[inline]
    pub fn has_ops(&self) -> bool {
        matches!(self.kind, Kind::Plain | Kind::Group)
    }

    /// The length that the header at the front of `bytes` gives, unchecked.
    pub fn claimed_len(bytes: &[u8]) -> Option<usize> {
        Some(HEADER_LEN + Header::ref_from_prefix(bytes).ok()?.0.body_len.get() as usize)
    }

    /// The bytes taken by the header and the body.
    #[inline]
    pub fn len(&self) -> usize {
        HEADER_LEN + self.contents.len()
    }

    #[inline]
    pub fn appended_us(&self) -> u64 {
        self.header.stamp.get() >> 8
    }

    /// Whether these are the very bytes that were appended at this position.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        self.header.check.get() == checksum(self.before, self.header.stamp.get(), self.contents)
            && self.len() <= MAX_LEN
            && (self.clock.is_empty() || clock::is_whole(self.clock))
            && match self.kind {
                Kind::Group => self.after > self.before && group::is_whole_group(self.body),
                _ => true,
            }
    }
}

#[inline(never)]
fn parse_rare(tag: u8, mut body: &[u8], before: Position) -> Option<(Kind, Position)> {
    match tag {
        3 => {
            let opening = Opening::take(&mut body).ok()?;
            (opening.parent == before && opening.epoch > before.epoch)
                .then(|| (Kind::Epoch, opening.start()))
        }
        4 => Some((Kind::Pad, before)),
        5 => Position::take(&mut body)
            .ok()
            .filter(|&after| after >= before)
            .map(|after| (Kind::Skip, after)),
        6 => (body.len() >= 8).then_some((Kind::Piece, before)),
        _ => None,
    }
}

/// Completes a record by writing its header. Its clock, if it has one, and its body must be in
/// place, and must end `record`.
#[inline(always)]
pub(crate) fn finish(
    record: &mut [u8],
    kind: Kind,
    has_clock: bool,
    before: Position,
    appended_us: u64,
) {
    let (header, body) = record.split_at_mut(HEADER_LEN);
    let tag = kind as u8 | if has_clock { CLOCKED } else { 0 };
    header.copy_from_slice(Header::new(tag, body, before, appended_us).as_bytes());
}

/// Writes a whole record of one plain op. The checksum is taken from `payload`, so that it need not wait for the copy.
#[inline(always)]
pub(crate) fn write_plain(record: &mut [u8], payload: &[u8], before: Position, appended_us: u64) {
    let (header, body) = record.split_at_mut(HEADER_LEN);
    header.copy_from_slice(Header::new(Kind::Plain as u8, payload, before, appended_us).as_bytes());
    body.copy_from_slice(payload);
}

/// Adds a whole record to `out`, with the body that `put_body` adds.
#[inline]
pub(crate) fn put(
    out: &mut Vec<u8>,
    kind: Kind,
    clock: &Clock,
    before: Position,
    appended_us: u64,
    put_body: impl FnOnce(&mut Vec<u8>),
) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_LEN]);
    if !clock.is_empty() {
        clock.put(out);
    }
    put_body(out);
    finish(&mut out[start..], kind, !clock.is_empty(), before, appended_us);
}

/// Adds a skip mark to `out`.
#[inline]
pub(crate) fn put_skip(out: &mut Vec<u8>, clock: &Clock, from: Position, to: Position) {
    put(out, Kind::Skip, clock, from, 0, |body| to.put(body));
}

/// Adds an epoch record to `out`.
pub(crate) fn put_opening(out: &mut Vec<u8>, opening: Opening, appended_us: u64) {
    put(out, Kind::Epoch, &Clock::default(), opening.parent, appended_us, |body| opening.put(body));
}

/// The checksum of the body, mixed with the header's fields and the position that it follows.
///
/// The position makes a leftover from an earlier lap or epoch fail the check. The header is mixed
/// in from registers, and apart from the body, so that the processor works on both at once.
///
/// CRC-32 is the faster for a long body, but has a fixed cost that XXH3 does not.
#[inline(always)]
fn checksum(before: Position, stamp: u64, body: &[u8]) -> u32 {
    fn fold(a: u64, b: u64) -> u64 {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    }
    // The fractional parts of the square roots of 2, 3 and 5.
    const SALT: [u64; 3] = [0x6a09_e667_f3bc_c908, 0xbb67_ae85_84ca_a73b, 0x3c6e_f372_fe94_f82b];

    let place = fold(before.epoch.ordinal ^ SALT[0], before.seq.0 ^ SALT[1]);
    let shape = u64::from(before.epoch.term) << 32 | body.len() as u64;
    let contents =
        if body.len() <= SHORT_BODY { xxh3_64(body) as u32 } else { crc32fast::hash(body) };
    contents ^ fold(place ^ stamp, shape ^ SALT[2]) as u32
}

/// Consecutive records, up to the first that does not parse.
#[derive(Clone)]
pub(crate) struct Records<'a> {
    pub rest: &'a [u8],
    pub position: Position,
}

impl<'a> Records<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], from: Position) -> Self {
        Self { rest: bytes, position: from }
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let record = Record::parse(self.rest, self.position)?;
        self.rest = &self.rest[record.len()..];
        self.position = record.after;
        Some(record)
    }
}

/// The length and the last position of the intact records, pads excluded, that begin `bytes`, and
/// whether they are all without a clock or a piece of a snapshot.
pub(crate) fn intact_prefix(bytes: &[u8], from: Position) -> (usize, Position, bool) {
    // As a fold this is less than half as fast: the padding of its state is copied for each record.
    let (mut rest, mut position, mut is_plain) = (bytes, from, true);
    loop {
        position.seq = pass_short_ops(&mut rest, position);
        match Record::parse(rest, position) {
            Some(record) if record.kind != Kind::Pad && record.is_intact() => {
                (rest, position) = (&rest[record.len()..], record.after);
                is_plain &= record.kind != Kind::Piece && record.clock.is_empty();
            }
            _ => break,
        }
    }
    (bytes.len() - rest.len(), position, is_plain)
}

/// Moves past the intact records that hold one short op and no clock, and returns the last seq.
/// With no other case to provide for, this loop is much faster than the general one.
#[inline(never)]
fn pass_short_ops(bytes: &mut &[u8], mut position: Position) -> Seq {
    let mut rest = *bytes;
    while let Ok((header, after)) = Header::ref_from_prefix(rest)
        && header.stamp.get() as u8 == Kind::Plain as u8
        && let len @ ..=SHORT_BODY = header.body_len.get() as usize
        && let Some((body, after)) = after.split_at_checked(len)
        && header.check.get() == checksum(position, header.stamp.get(), body)
    {
        (rest, position.seq) = (after, position.seq.plus(1));
    }
    *bytes = rest;
    position.seq
}
