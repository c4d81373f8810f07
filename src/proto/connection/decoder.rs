//! Cuts a stream of bytes into frames.
//!
//! A large body is read straight into a buffer of its own, together with the headers that follow
//! it, so in a stream of batches each takes one read and no op is copied. Small frames share a
//! small buffer.

use std::mem;
use std::sync::Arc;

use crate::base::buffer::{Buffer, BufferPool, Chunk};
use crate::error::LinkError;
use crate::wire::{BatchHeader, FrameHeader, MAGIC};

/// How far a read goes past the end of a large body.
pub(crate) const LOOKAHEAD: usize = FrameHeader::LEN + BatchHeader::LEN;

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// The next part of the stream.
pub(crate) enum Arrival {
    /// An intact header. Check its length, or [skip](Decoder::skip_body) its body, before reading on.
    Header(FrameHeader),
    /// The whole body, not yet checked.
    Body(FrameHeader, Chunk),
}

#[derive(Default)]
pub(crate) struct Decoder {
    store: Store,
    /// The bytes of the store that have arrived and are not yet decoded.
    start: usize,
    end: usize,
    expecting: Expecting,
    frames: u32,
}

#[derive(Default)]
enum Store {
    #[default]
    Empty,
    Filling(Buffer),
    Frozen(Chunk),
}

#[derive(Clone, Copy, Default)]
enum Expecting {
    #[default]
    Magic,
    Header,
    Body(FrameHeader),
    Unwanted(usize),
}

impl Decoder {
    fn unread(&self) -> &[u8] {
        match &self.store {
            Store::Empty => &[],
            Store::Filling(buffer) => &buffer[self.start..self.end],
            Store::Frozen(chunk) => &chunk[self.start..self.end],
        }
    }

    /// Where the next bytes go. Call it only when [`Self::next`] has nothing more.
    pub fn space(&mut self, pool: &Arc<BufferPool>) -> &mut [u8] {
        let wanted = match self.expecting {
            Expecting::Body(header) => header.body_len(),
            _ => 0,
        } + LOOKAHEAD;
        if !matches!(&self.store, Store::Filling(buffer) if self.start + wanted <= buffer.len()) {
            let (mut buffer, unread) = (pool.take(wanted), self.unread());
            buffer[..unread.len()].copy_from_slice(unread);
            (self.start, self.end) = (0, unread.len());
            self.store = Store::Filling(buffer);
        }
        let Store::Filling(buffer) = &mut self.store else { unreachable!("it was just filled in") };
        &mut buffer[self.end..BufferPool::SMALLEST.max(self.start + wanted)]
    }

    /// Notes that `len` bytes were put in the space.
    pub fn advance(&mut self, len: usize) {
        self.end += len;
    }

    pub fn next(&mut self) -> Result<Option<Arrival>, LinkError> {
        loop {
            let unread = self.unread();
            match self.expecting {
                Expecting::Magic if unread.first() == Some(&TLS_HANDSHAKE) => {
                    return Err(LinkError::Tls(
                        "the peer speaks TLS, and this node only plaintext: give both certificates"
                            .into(),
                    ));
                }
                Expecting::Magic if !MAGIC.iter().zip(unread).all(|(a, b)| a == b) => {
                    return Err(LinkError::NotOncewire);
                }
                Expecting::Magic if unread.len() >= MAGIC.len() => self.pass(MAGIC.len()),
                Expecting::Unwanted(len) if unread.len() >= len => self.pass(len),
                Expecting::Unwanted(len) => {
                    self.expecting = Expecting::Unwanted(len - unread.len());
                    self.start = self.end;
                    return Ok(None);
                }
                Expecting::Header => {
                    let Some(bytes) = unread.first_chunk() else { return Ok(None) };
                    let header = FrameHeader::parse(bytes, self.frames);
                    let header = header.ok_or(LinkError::Corrupt("a frame's header"))?;
                    self.frames = self.frames.wrapping_add(1);
                    self.start += FrameHeader::LEN;
                    self.expecting = Expecting::Body(header);
                    return Ok(Some(Arrival::Header(header)));
                }
                Expecting::Body(header) if unread.len() >= header.body_len() => {
                    let body = self.freeze().narrow(self.start..self.start + header.body_len());
                    self.pass(header.body_len());
                    return Ok(Some(Arrival::Body(header, body)));
                }
                Expecting::Magic | Expecting::Body(_) => return Ok(None),
            }
        }
    }

    fn pass(&mut self, len: usize) {
        self.start += len;
        self.expecting = Expecting::Header;
    }

    fn freeze(&mut self) -> Chunk {
        let chunk = match mem::take(&mut self.store) {
            Store::Filling(buffer) => buffer.freeze(),
            Store::Frozen(chunk) => chunk,
            Store::Empty => unreachable!("a body, even an empty one, follows bytes that were read"),
        };
        self.store = Store::Frozen(chunk.clone());
        chunk
    }

    /// Discards the body of the header just returned, without reserving memory for it.
    pub fn skip_body(&mut self) {
        if let Expecting::Body(header) = self.expecting {
            self.expecting = Expecting::Unwanted(header.body_len());
        }
    }

    /// Lets go of a buffer that holds nothing unread, so that an idle link has none.
    pub fn release_buffer(&mut self) {
        if self.start == self.end {
            self.store = Store::Empty;
            (self.start, self.end) = (0, 0);
        }
    }
}
