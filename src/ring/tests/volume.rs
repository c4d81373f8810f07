//! A ring's two files in memory, where what was not synced can be lost.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::ring::disk::Disk;
use crate::ring::header::{Header, RECORDS_AT};
use crate::ring::map::Mapping;
use crate::ring::{Cursor, Ring, RingError};

pub const SECTOR: usize = 512;

pub struct Volume {
    pub platter: Platter,
    pub mapped: File,
    capacity: usize,
}

impl Volume {
    /// An empty ring whose counters stand at `tail`.
    pub fn new(capacity: usize, tail: Cursor) -> Self {
        let [durable, mapped] = [RECORDS_AT, 0].map(|extra| {
            let file = File::from(memfd_create("ring", MemfdFlags::CLOEXEC).unwrap());
            file.set_len(extra + capacity as u64).map(|()| file).unwrap()
        });
        let platter = Platter(Arc::new(Mutex::new(Surface {
            durable,
            unsynced: Vec::new(),
            fails_syncs: false,
        })));
        Header { tail, synced: tail, ..Header::default() }
            .write(&platter)
            .and_then(|()| platter.sync())
            .unwrap();
        Self { platter, mapped, capacity }
    }

    pub fn open(&self) -> Result<Ring, RingError> {
        let mapping = Mapping::file(self.mapped.try_clone().unwrap(), self.capacity).unwrap();
        Ring::recover(Path::new("ring"), mapping, Box::new(self.platter.clone()))
    }
}

#[derive(Clone)]
pub struct Platter(pub Arc<Mutex<Surface>>);

pub struct Surface {
    pub durable: File,
    unsynced: Vec<(usize, Vec<u8>)>,
    pub fails_syncs: bool,
}

impl Disk for Platter {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let (surface, start) = (self.0.lock(), offset as usize);
        surface.durable.read_at(buf, offset)?;
        for (at, bytes) in &surface.unsynced {
            let overlap = start.max(*at)..(start + buf.len()).min(at + bytes.len());
            overlap.for_each(|index| buf[index - start] = bytes[index - at]);
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let sectors = (offset as usize..).step_by(SECTOR).zip(bytes.chunks(SECTOR).map(Vec::from));
        self.0.lock().unsynced.extend(sectors);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        if self.0.lock().fails_syncs {
            return Err(io::Error::other("the disk is on fire"));
        }
        self.settle(|| true);
        Ok(())
    }
}

impl Platter {
    pub fn settle(&self, mut is_kept: impl FnMut() -> bool) {
        let Surface { durable, unsynced, .. } = &mut *self.0.lock();
        for (at, bytes) in unsynced.drain(..).filter(|_| is_kept()) {
            durable.write_at(&bytes, at as u64).unwrap();
        }
    }
}
