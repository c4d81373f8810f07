//! Checks of the rings, sinks, stores and sockets that a config names, which only read them.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use oncewire::jobs::Queue;
use oncewire::{Checkpoint, FileSink, FileSinkError, Ring, RingError};
use rustix::fs::{Access, access, statvfs};

use crate::args::Usage;
use crate::{inspect, opening};

pub struct Files {
    /// Whether the node itself runs, so that it is no fault for its files to be in use.
    pub is_running: bool,
    claimed: BTreeSet<PathBuf>,
}

impl Files {
    pub fn new(is_running: bool) -> Self {
        Self { is_running, claimed: BTreeSet::new() }
    }

    /// Returns what the ring holds, in words.
    pub fn check_ring(
        &mut self,
        dir: &Path,
        size: Option<u64>,
        producer: &str,
        is_member: bool,
    ) -> anyhow::Result<String> {
        let size = size.unwrap_or(opening::DEFAULT_RING_SIZE);
        let existing = self.claim(dir)?;
        let ring = match Ring::inspect(dir) {
            Err(RingError::Missing(_)) => {
                check_ring_size(size)?;
                let room = statvfs(&existing).map_err(io::Error::from)?;
                if room.f_blocks > 0 && room.f_bavail.saturating_mul(room.f_frsize) < 2 * size {
                    bail!(
                        "no space for the ring in {dir:?}, which needs {} bytes: free some, or choose a smaller ring",
                        2 * size
                    );
                }
                return Ok(format!("its ring would be made in {dir:?}"));
            }
            found => found?,
        };
        if !self.is_free(&dir.join("ring.mapped"))? {
            return Ok(format!("its ring in {dir:?} has reached op {}", ring.head.seq));
        }
        inspect::require_intact(dir, &ring)?;
        match &ring.producer {
            Some(owner) if owner != producer => {
                bail!(
                    "the ring in {dir:?} belongs to producer {owner:?}: use that name, or another directory"
                )
            }
            Some(owner) if ring.is_member && !is_member => {
                bail!(RingError::OfMember(owner.clone()))
            }
            Some(owner) if is_member && !ring.is_member => {
                bail!(RingError::NotOfMember(owner.clone()))
            }
            Some(owner) if ring.is_copy => bail!(RingError::OtherRole(owner.clone())),
            _ if ring.superseded.is_some() => {
                bail!(
                    "the ring in {dir:?} has been superseded by a later opening of its producer: demote it"
                )
            }
            _ => Ok(format!("its ring in {dir:?} is intact up to op {}", ring.head.seq)),
        }
    }

    pub fn check_copies(&mut self, dir: &Path, ring_size: u64) -> anyhow::Result<()> {
        check_ring_size(ring_size)?;
        self.claim(dir)?;
        if self.is_free(dir)? {
            // A relay starts with a copy that has damaged ops, but not with one that it cannot open.
            for copy in inspect::rings(dir).iter().filter(|copy| *copy != dir) {
                match Ring::inspect(copy) {
                    Ok(_) | Err(RingError::Missing(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }

    pub fn check_queue(&mut self, dir: &Path) -> anyhow::Result<()> {
        self.claim(dir)?;
        if dir.exists() && self.is_free(dir)? {
            Queue::verify(dir)?;
        }
        Ok(())
    }

    /// Returns the positions that go with the file.
    pub fn check_output(&mut self, path: &Path) -> anyhow::Result<Checkpoint> {
        self.claim_file(path)?;
        match FileSink::verify(path) {
            Err(FileSinkError::Locked(_)) if self.is_running => Ok(Checkpoint::default()),
            checkpoint => Ok(checkpoint?),
        }
    }

    /// A node locks a file beside the socket that it listens on.
    pub fn check_socket(&mut self, path: &Path) -> anyhow::Result<()> {
        SocketAddr::from_pathname(path).context("choose a shorter path, or a relative one")?;
        self.claim_file(path)?;
        if path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket()) {
            bail!("that file is not a socket: choose another path");
        }
        self.is_free(&path.with_added_extension("lock")).map(drop)
    }

    /// Checks that a file can be made at `path`.
    fn claim_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let absolute = std::path::absolute(path)?;
        let dir = absolute.parent().unwrap_or(&absolute);
        require_writable(dir).with_context(|| format!("cannot write {path:?}"))?;
        let real = dir.canonicalize()?.join(absolute.file_name().unwrap_or_default());
        Ok(self.claim_once(path, real)?)
    }

    /// Checks that `dir` can be made or written. Returns the nearest directory that exists.
    fn claim(&mut self, dir: &Path) -> anyhow::Result<PathBuf> {
        let absolute = std::path::absolute(dir)?;
        let existing = absolute.ancestors().find(|dir| dir.exists()).unwrap_or(&absolute);
        require_writable(existing).with_context(|| format!("cannot keep files in {dir:?}"))?;
        self.claim_once(dir, existing.canonicalize()?.join(absolute.strip_prefix(existing)?))?;
        Ok(existing.into())
    }

    fn claim_once(&mut self, as_written: &Path, real: PathBuf) -> Result<(), Usage> {
        if self.claimed.insert(real) {
            return Ok(());
        }
        Err(Usage(format!("{as_written:?} is named by two tables: give each its own")))
    }

    /// Whether no process has locked `path`. It fails if one has, unless the node itself is running.
    fn is_free(&self, path: &Path) -> anyhow::Result<bool> {
        match File::open(path).map(|file| file.try_lock_shared()) {
            Ok(Err(TryLockError::WouldBlock)) if self.is_running => Ok(false),
            Ok(Err(TryLockError::WouldBlock)) => {
                bail!(
                    "{path:?} is in use: stop the process that has it, or choose another directory"
                )
            }
            _ => Ok(true),
        }
    }
}

fn require_writable(dir: &Path) -> io::Result<()> {
    if !dir.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(access(dir, Access::WRITE_OK | Access::EXEC_OK)?)
}

fn check_ring_size(size: u64) -> Result<(), RingError> {
    match Ring::memory(size) {
        Err(error @ RingError::Capacity(_)) => Err(error),
        // A ring on disk may be larger than one in memory can.
        _ => Ok(()),
    }
}
