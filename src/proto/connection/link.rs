//! One connection: its phase, and the bytes on their way in and out.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::decoder::Decoder;
use super::encoder::Encoder;
use super::liveness::Liveness;
use crate::base::buffer::{BufferPool, Chunk};
use crate::error::LinkError;
use crate::log::Lease;
use crate::proto::peer::Origin;
use crate::wire::{FrameHeader, FrameKind, Hello, Name};

/// The longest control message; and before the handshake, one that needs no larger buffer.
const MAX_CONTROL: usize = 64 << 10;
const MAX_HELLO: usize = BufferPool::SMALLEST / 2;
/// The most bytes of control messages that may wait for a peer which does not read.
const MAX_BACKLOG: usize = 16 << 20;
/// The most denials that are reported on one link.
const MAX_DENIALS: usize = 256;

/// The records of a batch that is being sent.
pub(crate) enum Payload {
    /// A part of a ring, which is sent from where it lies.
    Leased(Lease),
    /// A batch that was received, on its way back.
    Received(Chunk),
    Owned(Vec<u8>),
}

impl Deref for Payload {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Leased(lease) => lease,
            Self::Received(chunk) => chunk,
            Self::Owned(bytes) => bytes,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Phase {
    Handshake,
    /// With what the peer has said of itself.
    Up(Hello),
    /// The link is down. The connection stays open until the peer has closed its end, or until this
    /// time: closing it with unread input would reset it, and the peer could lose the goodbye.
    Closing(Instant),
}

pub(crate) struct Connection {
    pub origin: Origin,
    pub address: String,
    pub opened_at: Instant,
    pub phase: Phase,
    pub liveness: Liveness,
    pub decoder: Decoder,
    pub encoder: Encoder<Payload>,
    /// Whether it is waiting for a turn at sending.
    pub is_queued: bool,
    /// A hash of each denial that has been reported.
    denials: BTreeSet<u64>,
    last_stream: u32,
}

impl Connection {
    pub fn new(origin: Origin, address: String, timeout: Duration, now: Instant) -> Self {
        Self {
            origin,
            address,
            opened_at: now,
            phase: Phase::Handshake,
            liveness: Liveness::new(timeout, now),
            decoder: Decoder::default(),
            encoder: Encoder::new(),
            is_queued: false,
            denials: BTreeSet::new(),
            last_stream: 0,
        }
    }

    /// What the peer has said of itself, if the link is up.
    pub fn peer(&self) -> Option<&Hello> {
        if let Phase::Up(hello) = &self.phase { Some(hello) } else { None }
    }

    /// The peer's name, if the link is up and the peer is another node.
    pub fn remote_peer(&self) -> Option<&Name> {
        self.peer().filter(|_| !self.origin.is_local()).map(|hello| &hello.node)
    }

    /// A number for a subscription, which this link has never used.
    pub fn new_stream(&mut self) -> u32 {
        self.last_stream = self.last_stream.wrapping_add(1);
        self.last_stream
    }

    /// The kind of a frame that may come now, or `None` if its body is to be ignored.
    pub fn check_header(&self, header: &FrameHeader) -> Result<Option<FrameKind>, LinkError> {
        let (kind, len) = (header.kind(), header.body_len());
        let violation = match (&self.phase, kind) {
            (Phase::Closing(_), _) => return Ok(None),
            (Phase::Handshake, Some(FrameKind::Control)) if len <= MAX_HELLO => return Ok(kind),
            (Phase::Handshake, _) => "it did not begin with a hello",
            (Phase::Up(_), Some(FrameKind::Control)) if len > MAX_CONTROL => {
                "it sent a message that is too large"
            }
            (Phase::Up(_), Some(_)) => return Ok(kind),
            (Phase::Up(_), None) => "it sent a frame of an unknown kind",
        };
        Err(LinkError::Violation(violation))
    }

    pub fn check_backlog(&self) -> Result<(), LinkError> {
        if self.encoder.backlog() > MAX_BACKLOG {
            return Err(LinkError::Violation("it does not read what it is sent"));
        }
        Ok(())
    }

    /// Returns whether this denial should be reported, which each is once.
    pub fn note_denial(&mut self, reason: &str) -> bool {
        self.denials.len() < MAX_DENIALS && self.denials.insert(xxh3_64(reason.as_bytes()))
    }

    /// Copies the records that have yet to be written, so that they keep no ring from being reused or closed.
    pub fn return_leases(&mut self) {
        for payload in self.encoder.records_mut() {
            if let Payload::Leased(lease) = payload {
                *payload = Payload::Owned(lease.to_vec());
            }
        }
    }
}
