//! A ring's two files in memory, where what was not synced can be lost.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::mem;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::log::disk::Disk;
use crate::log::header::Header;
use crate::log::map::Mapping;
use crate::log::store::Store;
use crate::log::{Cursor, Ring, RingError};

/// Small, so that even a header of a tiny ring can be torn.
const SECTOR: usize = 128;

pub struct Volume {
    pub platter: Platter,
    mapped: File,
    /// The mapped file as the kernel last wrote it back.
    written_back: Vec<u8>,
}

impl Volume {
    /// An empty ring whose counters stand at `tail`.
    pub fn new(capacity: usize, tail: Cursor) -> Self {
        let platter = Platter::default();
        Header { tail, synced: tail, is_mirrored: true, ..Header::default() }
            .write(&platter)
            .and_then(|()| platter.sync())
            .unwrap();
        Self::with(platter, vec![0; capacity])
    }

    fn with(platter: Platter, written_back: Vec<u8>) -> Self {
        let mapped = File::from(memfd_create("ring", MemfdFlags::CLOEXEC).unwrap());
        mapped.write_all_at(&written_back, 0).unwrap();
        Self { platter, mapped, written_back }
    }

    pub fn open(&self, marks_dir: Option<PathBuf>) -> Result<Ring, RingError> {
        let mapping =
            Mapping::file(self.mapped.try_clone().unwrap(), self.written_back.len()).unwrap();
        Store::recover(Path::new("ring"), mapping, Box::new(self.platter.clone()), marks_dir)
            .map(Ring::new)
    }

    /// Both files as they can be read at this instant.
    pub fn copy(&self) -> Self {
        let (cache, mut mapped) = (self.platter.0.lock().cache.clone(), self.written_back.clone());
        self.mapped.read_exact_at(&mut mapped, 0).unwrap();
        let surface = Surface { durable: cache.clone(), cache, ..Surface::default() };
        Self::with(Platter(Arc::new(Mutex::new(surface))), mapped)
    }

    pub fn write_back(&mut self) {
        self.mapped.read_exact_at(&mut self.written_back, 0).unwrap();
    }

    /// Each sector that is not synced, in either file, is old or new.
    pub fn cut_power(&mut self, mut is_kept: impl FnMut() -> bool) {
        let surface = &mut *self.platter.0.lock();
        surface.store(&mut is_kept);
        (surface.cache, surface.fault) = (surface.durable.clone(), None);
        let mut old = self.written_back.clone();
        self.write_back_into(&mut old, is_kept);
        self.mapped.write_all_at(&old, 0).unwrap();
        self.written_back = old;
    }

    fn write_back_into(&self, old: &mut [u8], mut is_kept: impl FnMut() -> bool) {
        let mut new = vec![0; old.len()];
        self.mapped.read_exact_at(&mut new, 0).unwrap();
        for (old, new) in old.chunks_mut(SECTOR).zip(new.chunks(SECTOR)) {
            if old != new && is_kept() {
                old.copy_from_slice(new);
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Platter(pub Arc<Mutex<Surface>>);

#[derive(Default)]
pub struct Surface {
    /// The sectors as they are read, and as they would be found after a power loss.
    cache: BTreeMap<usize, [u8; SECTOR]>,
    durable: BTreeMap<usize, [u8; SECTOR]>,
    dirty: BTreeSet<usize>,
    /// What happens to syncs, once so many more have succeeded.
    pub fault: Option<(u32, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The process or the power goes before the sync has done anything, so it never returns.
    Interrupted,
    /// It fails once, and as on Linux what it did not store stays readable but is no longer dirty.
    Failed,
    /// The thread that syncs panics.
    Panicked,
}

impl Surface {
    fn store(&mut self, mut is_kept: impl FnMut() -> bool) {
        for sector in mem::take(&mut self.dirty).into_iter().filter(|_| is_kept()) {
            self.durable.insert(sector, self.cache[&sector]);
        }
    }
}

/// Each sector that a range touches, with the part of it, and where in the range that part begins.
fn sectors(
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (usize, std::ops::Range<usize>, usize)> {
    let (start, end) = (offset as usize, offset as usize + len);
    (start / SECTOR..end.div_ceil(SECTOR)).map(move |sector| {
        let (from, to) = (start.max(sector * SECTOR), end.min((sector + 1) * SECTOR));
        (sector, from - sector * SECTOR..to - sector * SECTOR, from - start)
    })
}

impl Disk for Platter {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let surface = self.0.lock();
        for (sector, part, at) in sectors(offset, buf.len()) {
            buf[at..at + part.len()]
                .copy_from_slice(&surface.cache.get(&sector).unwrap_or(&[0; SECTOR])[part]);
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let surface = &mut *self.0.lock();
        for (sector, part, at) in sectors(offset, bytes.len()) {
            surface.cache.entry(sector).or_insert([0; SECTOR])[part.clone()]
                .copy_from_slice(&bytes[at..at + part.len()]);
            surface.dirty.insert(sector);
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let surface = &mut *self.0.lock();
        match &mut surface.fault {
            Some((0, Fault::Interrupted)) => return Err(io::Error::other("the lights are out")),
            Some((0, Fault::Panicked)) => panic!("the driver has a bug"),
            Some((0, Fault::Failed)) => {
                let mut is_kept = true;
                surface.store(|| {
                    is_kept = !is_kept;
                    is_kept
                });
                surface.fault = None;
                return Err(io::Error::other("the disk is on fire"));
            }
            Some((left, _)) => *left -= 1,
            None => {}
        }
        surface.store(|| true);
        Ok(())
    }
}
