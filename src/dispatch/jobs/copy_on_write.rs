//! A file as it would be after writes that are only kept in memory, for trying a store without changing it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

#[derive(Debug)]
pub(super) struct CopyOnWrite {
    file: File,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// How much of the file itself still shows. What lies beyond reads as zeros.
    file_len: u64,
    /// The blocks that have been written, by number.
    blocks: BTreeMap<u64, Vec<u8>>,
}

const BLOCK_LEN: u64 = 4096;

impl CopyOnWrite {
    pub fn new(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        let changes = Changes { len, file_len: len, blocks: BTreeMap::new() };
        Ok(Self { file, changes: Mutex::new(changes) })
    }

    /// Calls `visit` with each block that a range touches, the part of it, and where in the range that begins.
    fn each_block(
        &self,
        offset: u64,
        len: usize,
        mut visit: impl FnMut(&mut Changes, u64, std::ops::Range<usize>, usize) -> io::Result<()>,
    ) -> Result<(), BackendError> {
        let mut changes = self.changes.lock();
        let end = offset.checked_add(len as u64).filter(|&end| end <= changes.len);
        let end = end.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?;
        for block in offset / BLOCK_LEN..end.div_ceil(BLOCK_LEN) {
            let start = block * BLOCK_LEN;
            let (from, to) = (offset.max(start), end.min(start + BLOCK_LEN));
            let part = (from - start) as usize..(to - start) as usize;
            visit(&mut changes, block, part, (from - offset) as usize)?;
        }
        Ok(())
    }

    fn read_block(&self, changes: &Changes, block: u64) -> io::Result<Vec<u8>> {
        if let Some(written) = changes.blocks.get(&block) {
            return Ok(written.clone());
        }
        let (start, mut bytes) = (block * BLOCK_LEN, vec![0; BLOCK_LEN as usize]);
        let shown = changes.file_len.saturating_sub(start).min(BLOCK_LEN) as usize;
        self.file.read_exact_at(&mut bytes[..shown], start).map(|()| bytes)
    }
}

impl StorageBackend for CopyOnWrite {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.each_block(offset, out.len(), |changes, block, part, at| {
            out[at..at + part.len()].copy_from_slice(&self.read_block(changes, block)?[part]);
            Ok(())
        })
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.each_block(offset, data.len(), |changes, block, part, at| {
            let mut bytes = self.read_block(changes, block)?;
            bytes[part.clone()].copy_from_slice(&data[at..at + part.len()]);
            changes.blocks.insert(block, bytes);
            Ok(())
        })
    }

    /// redb only ever sets a length of whole pages.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut changes = self.changes.lock();
        (changes.len, changes.file_len) = (len, changes.file_len.min(len));
        changes.blocks.retain(|block, _| block * BLOCK_LEN < len);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }
}
