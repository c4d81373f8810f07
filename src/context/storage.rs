//! Where a relay keeps its copies: the file system, or the simulator's disks.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::log::{Ring, RingError};

pub(crate) trait Storage: Send + Sync {
    fn open_ring(&self, dir: &Path, capacity: u64) -> Result<Ring, RingError>;

    /// Locks `dir`, which is made if it is missing, and lists the directories in it.
    fn claim(&self, dir: &Path) -> io::Result<(Option<File>, Vec<PathBuf>)>;

    /// Renames the directory of a closed ring, if there is one.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
}

pub(crate) struct FileSystem;

impl Storage for FileSystem {
    fn open_ring(&self, dir: &Path, capacity: u64) -> Result<Ring, RingError> {
        Ring::open(dir, capacity)
    }

    fn claim(&self, dir: &Path) -> io::Result<(Option<File>, Vec<PathBuf>)> {
        let locked = crate::base::dir::claim(dir)?;
        let paths: io::Result<Vec<_>> = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect();
        Ok((Some(locked), paths?.into_iter().filter(|path| path.is_dir()).collect()))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        if from.try_exists()? {
            fs::rename(from, to)?;
            File::open(to.with_file_name("."))?.sync_all()?;
        }
        Ok(())
    }
}
