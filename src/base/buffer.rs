//! Receive buffers, pooled so that a steady stream allocates nothing.

use std::mem;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

const CLASSES: usize = 9;
const LARGEST: usize = BufferPool::SMALLEST << (CLASSES - 1);
/// The most memory that a node keeps in buffers that are not in use.
const MAX_SPARE: usize = 8 << 20;

/// Spare buffers, in powers of two from 4 KiB to 1 MiB. A larger one is made to measure.
#[derive(Default)]
pub(crate) struct BufferPool(Mutex<Spare>);

#[derive(Default)]
struct Spare {
    classes: [Vec<Arc<Storage>>; CLASSES],
    total: usize,
}

struct Storage {
    bytes: Box<[u8]>,
    pool: Weak<BufferPool>,
}

impl BufferPool {
    pub const SMALLEST: usize = 4 << 10;

    /// The size of the buffer that holds `len` bytes.
    pub fn size_for(len: usize) -> usize {
        if len > LARGEST { len } else { len.next_power_of_two().max(Self::SMALLEST) }
    }

    fn class(size: usize) -> Option<usize> {
        (Self::SMALLEST..=LARGEST).contains(&size).then(|| (size / Self::SMALLEST).ilog2() as usize)
    }

    /// A buffer for `len` bytes. The last one returned comes first, as it may still be in a cache.
    pub fn take(self: &Arc<Self>, len: usize) -> Buffer {
        let size = Self::size_for(len);
        let reused = Self::class(size).and_then(|class| {
            let mut spare = self.0.lock();
            spare.classes[class].pop().inspect(|_| spare.total -= size)
        });
        let new = || Arc::new(Storage { bytes: vec![0; size].into(), pool: Arc::downgrade(self) });
        Buffer(Chunk { storage: Some(reused.unwrap_or_else(new)), range: 0..size })
    }

    fn put(&self, storage: Arc<Storage>) {
        let size = storage.bytes.len();
        let Some(class) = Self::class(size) else { return };
        let mut spare = self.0.lock();
        if spare.total + size <= MAX_SPARE {
            spare.total += size;
            spare.classes[class].push(storage);
        }
    }
}

/// A buffer that is being filled.
pub(crate) struct Buffer(Chunk);

impl Buffer {
    pub fn freeze(self) -> Chunk {
        self.0
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let storage = self.0.storage.as_mut().and_then(Arc::get_mut);
        &mut storage.expect("it is not shared until it is frozen").bytes
    }
}

/// A part of a filled buffer, which returns to its pool with the last of its parts.
#[derive(Clone)]
pub(crate) struct Chunk {
    /// It is absent only while it is being dropped.
    storage: Option<Arc<Storage>>,
    range: Range<usize>,
}

impl Chunk {
    /// Narrows it to `range`, which counts from its present start.
    #[inline]
    pub fn narrow(mut self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        self.range = self.range.start + range.start..self.range.start + range.end;
        self
    }
}

impl Deref for Chunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.storage.as_ref().map_or(&[], |storage| &storage.bytes[self.range.clone()])
    }
}

impl Drop for Chunk {
    #[inline]
    fn drop(&mut self) {
        if let Some(storage) = mem::take(&mut self.storage).filter(|it| Arc::strong_count(it) == 1)
            && let Some(pool) = storage.pool.upgrade()
        {
            pool.put(storage);
        }
    }
}
