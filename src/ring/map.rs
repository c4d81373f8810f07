//! The mapped memory of a ring, and the rules by which threads share it.
//!
//! This is the only unsafe code in the library.
//!
//! # Why it is sound
//!
//! An offset counts bytes since the ring was made, and lies at `offset % capacity`. Two offsets
//! only rise: the *floor* and the *head*, with `floor <= head <= floor + capacity`.
//!
//! - There is one [`Pen`], and it writes only within `head..floor + capacity`.
//! - A [`Lease`] reads only within `floor..head`, which is different memory.
//! - Bytes pass from the pen to readers by a release store of the head, which [`Map::lease`]
//!   acquires. The pen's slice borrows the pen, so it is gone by then.
//! - They pass back by a rise of the floor. A lease begins and ends under the mutex under which
//!   the floor rises, and the floor never passes the start of a live lease.
//!
//! A mapped file is preallocated and its length checked, so no access raises `SIGBUS`. Other
//! processes are kept away by the ring's lock, which lives as long as the mapping; one that ignores
//! the lock is beyond what any mapping can defend against.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};

use crossbeam_utils::CachePadded;
use memmap2::{Advice, MmapOptions, MmapRaw};
use slab::Slab;

use crate::base::sync::{Arc, AtomicU64, Mutex, Ordering};

/// Memory that is not shared yet.
pub(crate) struct Mapping {
    raw: MmapRaw,
    _locked: Option<File>,
}

impl Mapping {
    pub fn anonymous(capacity: usize) -> io::Result<Self> {
        let raw = MmapRaw::from(MmapOptions::new().len(capacity).map_anon()?);
        // Only advice: huge pages spare the first lap most of its faults.
        let _ = raw.advise(Advice::HugePage);
        Ok(Self { raw, _locked: None })
    }

    /// Maps a file whose blocks are all allocated, and which this process has locked, or has made
    /// where no other would write it.
    pub fn file(locked: File, capacity: usize) -> io::Result<Self> {
        if locked.metadata()?.len() < capacity as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self { raw: MmapOptions::new().len(capacity).map_raw(&locked)?, _locked: Some(locked) })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: The mapping is valid and initialised for its whole length, and `&mut self` is the
        // only way to it until `share` consumes it.
        unsafe { std::slice::from_raw_parts_mut(self.raw.as_mut_ptr(), self.raw.len()) }
    }

    /// Shares the memory, in which the offsets `filled` are already written.
    pub fn share(self, filled: Range<u64>) -> (Pen, Arc<Map>) {
        let capacity = self.raw.len() as u64;
        assert!(filled.start <= filled.end && filled.end - filled.start <= capacity);
        let map = Arc::new(Map {
            memory: self,
            head: CachePadded::new(AtomicU64::new(filled.end)),
            readers: Mutex::new(Readers { floor: filled.start, leases: Slab::new() }),
        });
        let index = (filled.end % capacity) as usize;
        let (head, limit) = (filled.end, filled.start + capacity);
        (Pen { map: map.clone(), head, index, limit, capacity: capacity as usize }, map)
    }
}

/// Shared memory, as readers see it.
pub(crate) struct Map {
    memory: Mapping,
    head: CachePadded<AtomicU64>,
    readers: Mutex<Readers>,
}

struct Readers {
    floor: u64,
    /// Where each live lease starts.
    leases: Slab<u64>,
}

impl Map {
    #[inline]
    pub fn capacity(&self) -> u64 {
        self.memory.raw.len() as u64
    }

    /// The offset after the last published byte.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head.load(Ordering::Acquire)
    }

    /// The offset at which the lap that holds `offset` ends.
    pub fn lap_end(&self, offset: u64) -> u64 {
        offset - offset % self.capacity() + self.capacity()
    }

    /// Borrows published bytes of one lap, unless their space has been reclaimed.
    pub fn lease(map: &Arc<Self>, range: Range<u64>) -> Option<Lease> {
        if range.start > range.end || range.end > map.head().min(map.lap_end(range.start)) {
            return None;
        }
        let mut readers = map.readers.lock();
        (range.start >= readers.floor).then(|| Lease {
            map: map.clone(),
            key: readers.leases.insert(range.start),
            index: (range.start % map.capacity()) as usize,
            len: (range.end - range.start) as usize,
        })
    }
}

/// Bytes that will not be overwritten while this lives.
pub(crate) struct Lease {
    map: Arc<Map>,
    key: usize,
    index: usize,
    len: usize,
}

impl Lease {
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Lease {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `Map::lease` checked that the range lies in one lap, so in the mapping, and in
        // `floor..head`. The floor stays at or below it until `drop`, so the pen cannot write here.
        unsafe {
            std::slice::from_raw_parts(self.map.memory.raw.as_ptr().add(self.index), self.len)
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.map.readers.lock().leases.remove(self.key);
    }
}

/// The sole right to write.
pub(crate) struct Pen {
    map: Arc<Map>,
    head: u64,
    /// `head % capacity`.
    index: usize,
    /// `floor + capacity`.
    limit: u64,
    capacity: usize,
}

impl Pen {
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The bytes that can be published before more must be reclaimed.
    #[inline]
    pub fn room(&self) -> usize {
        (self.limit - self.head) as usize
    }

    /// The bytes from the head to the end of its lap.
    #[inline]
    pub fn lap_left(&self) -> usize {
        self.capacity - self.index
    }

    /// The next `len` bytes, which must fit both the room and the lap.
    #[inline]
    pub fn spare(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.room() && len <= self.lap_left());
        // SAFETY: The range lies in one lap, so in the mapping, and in `head..floor + capacity`,
        // where no lease can be. The slice borrows the only pen, so the head cannot move under it.
        unsafe {
            std::slice::from_raw_parts_mut(self.map.memory.raw.as_mut_ptr().add(self.index), len)
        }
    }

    /// Hands the next `len` bytes to readers.
    #[inline]
    pub fn publish(&mut self, len: usize) {
        assert!(len <= self.room() && len <= self.lap_left());
        self.index = if len == self.lap_left() { 0 } else { self.index + len };
        self.head += len as u64;
        self.map.head.store(self.head, Ordering::Release);
    }

    /// Takes back the space below `offset`. Returns whether no lease stood in the way.
    pub fn reclaim(&mut self, offset: u64) -> bool {
        let offset = offset.min(self.head);
        let mut readers = self.map.readers.lock();
        let free = readers.leases.iter().fold(offset, |free, (_, &start)| free.min(start));
        readers.floor = readers.floor.max(free);
        self.limit = readers.floor + self.capacity as u64;
        free == offset
    }
}
