//! A machine whose disks are in memory. It outlives the processes that run on it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::context::Storage;
use crate::log::tests::{Fault, Volume};
use crate::log::{Cursor, Ring, RingError};

#[derive(Default)]
pub struct SimHost {
    pub volumes: Mutex<BTreeMap<PathBuf, Volume>>,
    /// Where sent marks are kept. It outlives a crash too, but not a reboot.
    memory: Mutex<Option<TempDir>>,
}

impl SimHost {
    pub fn set_fault(&self, fault: Option<(u32, Fault)>) {
        self.volumes.lock().values().for_each(|volume| volume.platter.0.lock().fault = fault);
    }

    /// The volumes lose none, some or all of what is not synced.
    pub fn cut_power(&self, is_reboot: bool, rng: &mut fastrand::Rng) {
        let kept = [0, 0, 50, 90, 100][rng.usize(..5)];
        self.volumes
            .lock()
            .values_mut()
            .for_each(|volume| volume.cut_power(|| rng.u8(..100) < kept));
        if is_reboot {
            *self.memory.lock() = None;
        }
    }
}

impl Storage for SimHost {
    fn open_ring(&self, dir: &Path, capacity: u64) -> Result<Ring, RingError> {
        let marks_dir = self
            .memory
            .lock()
            .get_or_insert_with(|| tempfile::tempdir_in("/dev/shm").unwrap())
            .path()
            .to_owned();
        self.volumes
            .lock()
            .entry(dir.into())
            .or_insert_with(|| Volume::new(capacity as usize, Cursor::default()))
            .open(Some(marks_dir))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut volumes = self.volumes.lock();
        if let Some(volume) = volumes.remove(from) {
            volumes.insert(to.into(), volume);
        }
        Ok(())
    }

    fn claim(&self, dir: &Path) -> io::Result<(Option<File>, Vec<PathBuf>)> {
        Ok((
            None,
            self.volumes.lock().keys().filter(|path| path.starts_with(dir)).cloned().collect(),
        ))
    }
}
