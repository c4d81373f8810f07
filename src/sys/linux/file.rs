//! Identifying files, allocating their blocks, and starting to write them.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FallocateFlags, Statx, StatxFlags, fallocate, makedev, statx};
use rustix::io::Errno;

/// A device and an inode.
pub(crate) type FileId = (u64, u64);

/// Asking for a file's times too would make Linux store finer ones at its next write, which slows every sync.
const WANTED: StatxFlags = StatxFlags::INO.union(StatxFlags::SIZE);

fn id_in(about: &Statx) -> FileId {
    (makedev(about.stx_dev_major, about.stx_dev_minor), about.stx_ino)
}

pub(crate) fn id(file: &File) -> io::Result<FileId> {
    Ok(id_in(&statx(file, "", AtFlags::EMPTY_PATH, WANTED)?))
}

pub(crate) fn id_and_len(path: &Path) -> io::Result<(FileId, u64)> {
    let about = statx(CWD, path, AtFlags::empty(), WANTED)?;
    Ok((id_in(&about), about.stx_size))
}

/// Gives the first `len` bytes of a file their blocks.
pub(crate) fn allocate(file: &File, len: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::empty(), 0, len)?)
}

/// Gives a file its own blocks, if it shares them with a copy that was made by reflink. A write to a
/// shared block needs a new one, and through a mapping on a full disk that would be SIGBUS.
pub(crate) fn unshare(file: &File, len: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::UNSHARE_RANGE, 0, len) {
        // File systems that cannot share blocks do not know the flag.
        Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Starts to write a file's dirty pages, as the kernel's own write-back would. It is only a hint, and the
/// next sync hears of any failure.
pub(crate) fn begin_write_back(file: &File) {
    // SAFETY: The descriptor is open, and the call is given no memory.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
