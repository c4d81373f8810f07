//! The mapped memory of a ring, and the rules by which threads share it.
//!
//! # Why it is sound
//!
//! An offset counts bytes since the ring was made, and lies at `offset % capacity`. The *head* and
//! the writer's *limit* rise, with `head <= limit <= head + capacity`.
//!
//! - There is one [`MapWriter`], and it writes only within `head..limit`.
//! - A [`Lease`] reads only within `limit - capacity..head`, which is different memory.
//! - Bytes pass from the writer to readers by a release store of the head, which [`Map::lease`]
//!   acquires. The writer's slice borrows the writer, so it is gone by then.
//! - They pass back as with hazard pointers. A reader announces where its lease starts, and then checks
//!   the *floor*. The writer raises the floor, and then checks the announcements. With a full fence
//!   between the two steps on each side, either the reader gives up or the writer sees its lease, and
//!   then keeps its limit at most a capacity above that.
//! - A lease ends with a release store, which the writer acquires before it reuses the bytes.
//! - The head falls or jumps only while there is no lease at all. The writer first shuts new ones out, by
//!   lowering the head or raising the floor, and then checks the announcements. A reader checks both after
//!   its own announcement, so the same fences make this safe.
//!
//! A mapped file is preallocated and its length checked, so no access raises `SIGBUS`. Other
//! processes are kept away by the ring's lock, which lives as long as the mapping; one that ignores
//! the lock is beyond what any mapping can defend against.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};

use crossbeam_utils::CachePadded;
use memmap2::{MmapOptions, MmapRaw};
use slab::Slab;

use crate::base::sync::{Arc, AtomicU64, Mutex, Ordering, fence};

/// So many leases at a time need no lock. More exist only while many sockets are backed up.
const SLOTS: usize = 8;
/// In a slot that announces no lease.
const FREE: u64 = u64::MAX;

/// Memory that is not shared yet.
pub(crate) struct Mapping {
    raw: MmapRaw,
    _locked: Option<File>,
}

impl Mapping {
    pub fn anonymous(capacity: usize) -> io::Result<Self> {
        let raw = MmapRaw::from(MmapOptions::new().len(capacity).map_anon()?);
        // They spare the first lap most of its faults.
        crate::sys::memory::prefer_huge_pages(&raw);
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
    pub fn share(self, filled: Range<u64>) -> (MapWriter, Arc<Map>) {
        let capacity = self.raw.len() as u64;
        assert!(filled.start <= filled.end && filled.end - filled.start <= capacity);
        let map = Arc::new(Map {
            memory: self,
            head: CachePadded::new(AtomicU64::new(filled.end)),
            floor: AtomicU64::new(filled.start),
            slots: CachePadded::new(std::array::from_fn(|_| AtomicU64::new(FREE))),
            overflow: Mutex::new(Slab::new()),
        });
        let writer = MapWriter {
            map: map.clone(),
            head: filled.end,
            index: (filled.end % capacity) as usize,
            limit: filled.start + capacity,
            capacity: capacity as usize,
        };
        (writer, map)
    }
}

/// A number at the start of a mapped file, which outlives the process and cannot be torn by a kill.
pub(crate) struct MappedCounter(Mapping);

impl MappedCounter {
    /// The same conditions hold for the file as in [`Mapping::file`].
    pub fn new(locked: File) -> io::Result<Self> {
        Mapping::file(locked, size_of::<u64>()).map(Self)
    }

    /// Stores the number in little-endian order.
    pub fn store(&self, value: u64) {
        // SAFETY: A mapping starts on a page, so it is aligned, and this one has eight bytes. It is
        // private to this type, which reaches it only atomically.
        let cell =
            unsafe { std::sync::atomic::AtomicU64::from_ptr(self.0.raw.as_mut_ptr().cast()) };
        cell.store(value.to_le(), std::sync::atomic::Ordering::Release);
    }
}

/// Shared memory, as readers see it.
pub(crate) struct Map {
    memory: Mapping,
    head: CachePadded<AtomicU64>,
    /// No new lease may start below this.
    floor: AtomicU64,
    /// Where each live lease starts.
    slots: CachePadded<[AtomicU64; SLOTS]>,
    overflow: Mutex<Slab<u64>>,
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
        let lease = Lease {
            map: map.clone(),
            slot: map.announce(range.start),
            index: (range.start % map.capacity()) as usize,
            len: (range.end - range.start) as usize,
        };
        fence(Ordering::SeqCst);
        (range.start >= map.floor.load(Ordering::Relaxed) && range.end <= map.head())
            .then_some(lease)
    }

    /// Returns the slot that was used. Those of the overflow are numbered from [`SLOTS`].
    fn announce(&self, start: u64) -> usize {
        let claim = |slot: &AtomicU64| {
            slot.compare_exchange(FREE, start, Ordering::Acquire, Ordering::Relaxed).is_ok()
        };
        let claimed = self.slots.iter().position(claim);
        claimed.unwrap_or_else(|| SLOTS + self.overflow.lock().insert(start))
    }

    fn lowest_lease(&self) -> u64 {
        let lowest =
            self.overflow.lock().iter().fold(FREE, |lowest, (_, &start)| lowest.min(start));
        self.slots.iter().fold(lowest, |lowest, slot| lowest.min(slot.load(Ordering::Acquire)))
    }
}

/// While it lives, neither its bytes nor any later ones are overwritten.
pub(crate) struct Lease {
    map: Arc<Map>,
    slot: usize,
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
        // SAFETY: `Map::lease` checked that the range lies in one lap, so in the mapping, and below the
        // head. It was announced before the floor passed it, so the writer keeps away until `drop`.
        unsafe {
            std::slice::from_raw_parts(self.map.memory.raw.as_ptr().add(self.index), self.len)
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.map.slots.get(self.slot) {
            Some(slot) => slot.store(FREE, Ordering::Release),
            None => _ = self.map.overflow.lock().remove(self.slot - SLOTS),
        }
    }
}

/// The sole right to write.
pub(crate) struct MapWriter {
    map: Arc<Map>,
    head: u64,
    /// `head % capacity`.
    index: usize,
    /// It may write up to this offset.
    limit: u64,
    capacity: usize,
}

impl MapWriter {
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
        // SAFETY: The range lies in one lap, so in the mapping, and in `head..limit`,
        // where no lease can be. The slice borrows the only writer, so the head cannot move under it.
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

    /// Moves the head back to `offset`, unless anybody has a lease. Returns whether it has.
    pub fn rewind(&mut self, offset: u64) -> bool {
        assert!((self.limit.saturating_sub(self.capacity as u64)..=self.head).contains(&offset));
        self.map.head.store(offset, Ordering::Release);
        fence(Ordering::SeqCst);
        if self.map.lowest_lease() == FREE {
            self.head = offset;
            self.index = (offset % self.capacity as u64) as usize;
        }
        self.map.head.store(self.head, Ordering::Release);
        self.head == offset
    }

    /// Empties the ring and moves the head on to `offset`, unless anybody has a lease. Returns whether it has.
    pub fn restart(&mut self, offset: u64) -> bool {
        assert!(offset > self.head);
        let floor = self.map.floor.swap(offset, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if self.map.lowest_lease() != FREE {
            self.map.floor.store(floor, Ordering::Relaxed);
            return false;
        }
        self.head = offset;
        self.index = (offset % self.capacity as u64) as usize;
        self.limit = offset + self.capacity as u64;
        self.map.head.store(offset, Ordering::Release);
        true
    }

    /// Takes back the space below `offset`. Returns whether no lease stood in the way.
    pub fn reclaim(&mut self, offset: u64) -> bool {
        let offset = offset.min(self.head);
        self.map.floor.fetch_max(offset, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let free = offset.min(self.map.lowest_lease());
        self.limit = self.limit.max(free + self.capacity as u64);
        free == offset
    }
}
