//! Receive buffers, pooled so that a steady stream allocates nothing.

use std::mem;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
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
    classes: [Vec<BytesMut>; CLASSES],
    total: usize,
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
        let bytes = reused.unwrap_or_else(|| {
            let mut bytes = BytesMut::zeroed(size);
            // A split allocates the reference count now, and it then survives each reuse.
            drop(bytes.split_off(size));
            bytes
        });
        Buffer { bytes, pool: self.clone() }
    }

    fn put(&self, bytes: BytesMut) {
        let Some(class) = Self::class(bytes.len()) else { return };
        let mut spare = self.0.lock();
        if spare.total + bytes.len() <= MAX_SPARE {
            spare.total += bytes.len();
            spare.classes[class].push(bytes);
        }
    }
}

/// A buffer that is being filled.
pub(crate) struct Buffer {
    bytes: BytesMut,
    pool: Arc<BufferPool>,
}

impl Buffer {
    pub fn freeze(mut self) -> Chunk {
        let whole = mem::take(&mut self.bytes).freeze();
        Chunk { range: 0..whole.len(), whole, pool: self.pool.clone() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.put(mem::take(&mut self.bytes));
    }
}

/// A part of a filled buffer, which returns to its pool with the last of its parts.
#[derive(Clone)]
pub(crate) struct Chunk {
    whole: Bytes,
    range: Range<usize>,
    pool: Arc<BufferPool>,
}

impl Chunk {
    /// Narrows it to `range`, which counts from its present start.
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
        &self.whole[self.range.clone()]
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Ok(bytes) = mem::take(&mut self.whole).try_into_mut() {
            self.pool.put(bytes);
        }
    }
}
