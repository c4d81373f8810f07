//! A producer's lock: `flock` on a file beside the database.
//!
//! The kernel frees it when its holder dies, but not when the holder freezes. So the holder also
//! locks a second file, and writes a heartbeat to it. A waiter that sees no beat for long enough
//! replaces both files. The old holder then finds that its lock has gone, and the outbox's
//! compare-and-set keeps it from writing before it does. A node of the first release has no
//! heartbeat, and never loses the lock.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::task::Waker;
use std::time::{Instant, UNIX_EPOCH};

use oncewire::Fault;
use oncewire_sql::database::{Lock, MAX_SILENCE};
use xxhash_rust::xxh3::xxh3_64;

use crate::files::{beside, create_like, identity};
#[cfg(target_os = "linux")]
use crate::watch::watch;

pub struct FileLock {
    path: PathBuf,
    file: File,
    heartbeat: File,
    _watch: Option<OwnedFd>,
}

/// The holder's last heartbeat, and when a waiter first saw it.
pub type LastBeat = Option<([u8; 8], Instant)>;

impl FileLock {
    pub fn take(
        database: &Path,
        producer: &str,
        last_beat: &mut LastBeat,
        waker: Waker,
    ) -> Result<Option<Self>, Fault> {
        let path = beside(database, &format!("-oncewire-{:016x}", xxh3_64(producer.as_bytes())))?;
        let mut heartbeat_path = path.clone().into_os_string();
        heartbeat_path.push("-alive");
        let heartbeat_path = Path::new(&heartbeat_path);
        let take = || {
            let file = open_or_create(database, &path)?;
            if !try_lock(file.try_lock())? {
                if is_frozen(heartbeat_path, last_beat)? {
                    remove(heartbeat_path).and_then(|()| remove(&path))?;
                }
                return Ok(None);
            }
            remove(heartbeat_path)?;
            let heartbeat = create_like(database, heartbeat_path)?;
            heartbeat.lock()?;
            // Without a watch, new rows are found by polling.
            let _watch = watch(&beside(database, "-wal")?, waker).ok();
            Ok(Some(Self { path: path.clone(), file, heartbeat, _watch }))
        };
        take().map_err(|error: io::Error| {
            format!("cannot take the lock {path:?}: {error}; this user must be able to read it, and to write its directory").into()
        })
    }
}

impl Lock for FileLock {
    fn renew(&mut self) -> Result<(), Fault> {
        if self.path.metadata().map(identity).ok() != Some(identity(self.file.metadata()?)) {
            return Err("another node has taken its lock over".into());
        }
        let beat = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        // On a full disk the outbox's own failure says more.
        let _ = self.heartbeat.write_all_at(&beat.to_le_bytes(), 0);
        Ok(())
    }
}

/// Locking needs no right to write, which a file of another user may not give.
fn open_or_create(database: &Path, path: &Path) -> io::Result<File> {
    match create_like(database, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => File::open(path),
        created => created,
    }
}

fn try_lock(outcome: Result<(), TryLockError>) -> io::Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn is_frozen(heartbeat: &Path, last_beat: &mut LastBeat) -> io::Result<bool> {
    let earlier = last_beat.take();
    let Ok(file) = File::open(heartbeat) else { return Ok(false) };
    // If it is not locked, it is left over from an earlier holder.
    if try_lock(file.try_lock_shared())? {
        return Ok(false);
    }
    let mut beat = [0; 8];
    file.read_at(&mut beat, 0)?;
    let since = earlier.filter(|(old, _)| *old == beat).map_or(Instant::now(), |(_, since)| since);
    *last_beat = Some((beat, since));
    Ok(since.elapsed() >= MAX_SILENCE)
}

#[cfg(not(target_os = "linux"))]
fn watch(_log: &Path, _: Waker) -> io::Result<OwnedFd> {
    Err(io::ErrorKind::Unsupported.into())
}
