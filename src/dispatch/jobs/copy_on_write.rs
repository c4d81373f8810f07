//! A redb backend that reads from a file but keeps all writes in memory, so that a store can be
//! opened and checked without being changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

#[derive(Debug)]
pub(super) struct CopyOnWrite {
    file: File,
    overlay: Mutex<Overlay>,
}

#[derive(Debug)]
struct Overlay {
    len: u64,
    /// How much of the real file has not been truncated away. Unwritten bytes beyond it read as zeros.
    visible_file_len: u64,
    /// The blocks that have been written, by number.
    blocks: BTreeMap<u64, Vec<u8>>,
}

const BLOCK_LEN: u64 = 4096;

impl CopyOnWrite {
    pub fn new(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        let overlay = Overlay { len, visible_file_len: len, blocks: BTreeMap::new() };
        Ok(Self { file, overlay: Mutex::new(overlay) })
    }

    /// Calls `visit` for each block that overlaps `len` bytes at `offset`. It is passed the block's
    /// number, the overlap as a range within the block, and the overlap's distance from `offset`.
    fn for_each_block(
        &self,
        offset: u64,
        len: usize,
        mut visit: impl FnMut(&mut Overlay, u64, std::ops::Range<usize>, usize) -> io::Result<()>,
    ) -> Result<(), BackendError> {
        let mut overlay = self.overlay.lock();
        let end = offset.checked_add(len as u64).filter(|&end| end <= overlay.len);
        let end = end.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?;
        for block in offset / BLOCK_LEN..end.div_ceil(BLOCK_LEN) {
            let start = block * BLOCK_LEN;
            let from = offset.max(start);
            let to = end.min(start + BLOCK_LEN);
            let part = (from - start) as usize..(to - start) as usize;
            visit(&mut overlay, block, part, (from - offset) as usize)?;
        }
        Ok(())
    }

    fn read_block(&self, overlay: &Overlay, block: u64) -> io::Result<Vec<u8>> {
        if let Some(written) = overlay.blocks.get(&block) {
            return Ok(written.clone());
        }
        let start = block * BLOCK_LEN;
        let mut bytes = vec![0; BLOCK_LEN as usize];
        let visible = overlay.visible_file_len.saturating_sub(start).min(BLOCK_LEN) as usize;
        self.file.read_exact_at(&mut bytes[..visible], start).map(|()| bytes)
    }
}

impl StorageBackend for CopyOnWrite {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.overlay.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.for_each_block(offset, out.len(), |overlay, block, part, at| {
            out[at..at + part.len()].copy_from_slice(&self.read_block(overlay, block)?[part]);
            Ok(())
        })
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.for_each_block(offset, data.len(), |overlay, block, part, at| {
            let mut bytes = self.read_block(overlay, block)?;
            bytes[part.clone()].copy_from_slice(&data[at..at + part.len()]);
            overlay.blocks.insert(block, bytes);
            Ok(())
        })
    }

    /// redb only sets lengths that are whole pages, so no block ever has to be cut in part.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut overlay = self.overlay.lock();
        overlay.len = len;
        overlay.visible_file_len = overlay.visible_file_len.min(len);
        overlay.blocks.retain(|block, _| block * BLOCK_LEN < len);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }
}
