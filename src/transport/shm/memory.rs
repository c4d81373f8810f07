//! Memory that is shared with a process which is not trusted.
//!
//! # Why it is sound
//!
//! - The file is in tmpfs and sealed against shrinking, so no access raises `SIGBUS`.
//! - No reference to the bytes is ever made, except to atomics, for which every value is valid.
//! - Every copy is checked against the mapping's length, whatever the counters in it say.
//! - A copy can race only with a peer that breaks the protocol. It then yields arbitrary bytes, as a socket
//!   might, in a private buffer. That is checked before it is used, and cannot change afterwards.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;

use crate::sys::memory::{create_sealed, is_sealed};

pub(super) struct SharedMemory(MmapRaw);

impl SharedMemory {
    /// Returns it with the descriptor that the peer needs.
    pub fn create(len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = create_sealed(len as u64)?;
        Ok((Self(MmapRaw::map_raw(&file)?), file.into()))
    }

    /// Maps what a peer has made.
    pub fn open(descriptor: OwnedFd, len: usize) -> io::Result<Self> {
        let file = File::from(descriptor);
        if !is_sealed(&file) || file.metadata()?.len() != len as u64 {
            return Err(io::Error::other("its shared memory is not sealed, or has another size"));
        }
        MmapRaw::map_raw(&file).map(Self)
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: It is within the mapping, which begins on a page, so it is aligned. The mapping
        // outlives the reference.
        unsafe { AtomicU64::from_ptr(self.pointer(offset, size_of::<u64>()).cast()) }
    }

    #[inline]
    pub fn read(&self, offset: usize, buf: &mut [u8]) {
        // SAFETY: The source is within the mapping, which no slice points into.
        unsafe {
            self.pointer(offset, buf.len()).copy_to_nonoverlapping(buf.as_mut_ptr(), buf.len())
        }
    }

    /// It takes `&mut self`, so that no reference to a word exists meanwhile.
    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: The destination is within the mapping, which no slice points into.
        unsafe {
            self.pointer(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }
}
