//! Two rings of bytes in shared memory, one for each direction.
//!
//! Each end trusts only its own counters, and checks the peer's against them. An end that is about to
//! sleep sets a flag and then looks again, and the other publishes and then reads that flag. With a
//! full fence between the two steps on each side, no wake-up is lost.

use std::io::{self, IoSlice};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::memory::SharedMemory;
use crate::base::sync::{AtomicU64, fence};
use crate::proto::Side;

/// A ring of this size stays in the processor's caches.
pub(super) const CAPACITY: usize = 512 << 10;
/// Each word has cache lines of its own, so that the two ends do not fight over one.
pub(super) const WORD_GAP: usize = 128;
const BYTES_AT: usize = 4096;
const RING_LEN: usize = BYTES_AT + CAPACITY;
pub(super) const MEMORY_LEN: usize = 2 * RING_LEN;

/// The words before a ring's bytes.
#[derive(Clone, Copy)]
enum Word {
    Written,
    Read,
    ReaderSleeps,
    WriterSleeps,
}

pub(super) struct Pipes {
    memory: SharedMemory,
    /// Where each ring begins.
    incoming: usize,
    outgoing: usize,
    /// How many bytes this end has read and written.
    read: u64,
    written: u64,
    /// How many the peer had read when this end last looked.
    read_by_peer: u64,
}

fn broken() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it has spoilt the shared memory")
}

impl Pipes {
    pub fn new(memory: SharedMemory, side: Side) -> Self {
        let [outgoing, incoming] =
            if side == Side::Dialled { [0, RING_LEN] } else { [RING_LEN, 0] };
        Self { memory, incoming, outgoing, read: 0, written: 0, read_by_peer: 0 }
    }

    #[inline]
    fn word(&self, ring: usize, word: Word) -> &AtomicU64 {
        self.memory.word(ring + word as usize * WORD_GAP)
    }

    #[inline]
    pub fn has_input(&self) -> bool {
        self.word(self.incoming, Word::Written).load(Acquire) != self.read
    }

    /// Copies as much as there is, and as fits.
    pub fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let unread = self.word(self.incoming, Word::Written).load(Acquire).wrapping_sub(self.read);
        if unread > CAPACITY as u64 {
            return Err(broken());
        }
        let (len, index) = (buf.len().min(unread as usize), self.read as usize % CAPACITY);
        if len > 0 {
            let (first, second) = buf[..len].split_at_mut(len.min(CAPACITY - index));
            self.memory.read(self.incoming + BYTES_AT + index, first);
            if !second.is_empty() {
                self.memory.read(self.incoming + BYTES_AT, second);
            }
            self.read += len as u64;
            self.word(self.incoming, Word::Read).store(self.read, Release);
        }
        Ok(len)
    }

    /// Copies as much as there is room for.
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let room = self.room_for(slices.iter().map(|slice| slice.len()).sum())?;
        let mut total = 0;
        for slice in slices {
            let (len, index) = (slice.len().min(room - total), self.written as usize % CAPACITY);
            let (first, second) = slice[..len].split_at(len.min(CAPACITY - index));
            self.memory.write(self.outgoing + BYTES_AT + index, first);
            if !second.is_empty() {
                self.memory.write(self.outgoing + BYTES_AT, second);
            }
            self.written += len as u64;
            total += len;
        }
        self.word(self.outgoing, Word::Written).store(self.written, Release);
        Ok(total)
    }

    /// Reading the peer's counter costs a cache miss, so that is done only if the known room is too little.
    fn room_for(&mut self, wanted: usize) -> io::Result<usize> {
        let room = |read| CAPACITY - (self.written - read) as usize;
        if room(self.read_by_peer) < wanted {
            let read = self.word(self.outgoing, Word::Read).load(Acquire);
            if !(self.read_by_peer..=self.written).contains(&read) {
                return Err(broken());
            }
            self.read_by_peer = read;
        }
        Ok(room(self.read_by_peer))
    }

    /// Asks to be woken by the peer's next write. Look for input once more after this.
    pub fn await_input(&self) {
        self.word(self.incoming, Word::ReaderSleeps).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Has the first write of each end wake the other.
    pub fn mark_both_asleep(&self) {
        for ring in [self.incoming, self.outgoing] {
            self.word(ring, Word::ReaderSleeps).store(1, Relaxed);
        }
    }

    pub fn stop_awaiting_input(&self) {
        self.word(self.incoming, Word::ReaderSleeps).store(0, Relaxed);
    }

    /// Asks to be woken by the peer's next read. Try to write once more after this.
    pub fn await_room(&self) {
        self.word(self.outgoing, Word::WriterSleeps).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Whether the peer must be woken after a write.
    pub fn take_sleeping_reader(&self) -> bool {
        take_flag(self.word(self.outgoing, Word::ReaderSleeps))
    }

    /// Whether the peer must be woken after a read.
    pub fn take_sleeping_writer(&self) -> bool {
        take_flag(self.word(self.incoming, Word::WriterSleeps))
    }
}

#[inline]
fn take_flag(flag: &AtomicU64) -> bool {
    fence(SeqCst);
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}
