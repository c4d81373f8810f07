//! A system call that rustix does not wrap.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Starts to write a file's dirty pages, and does not wait. A later sync still hears of any failure.
pub(super) fn begin_write_back(file: &File) -> io::Result<()> {
    // SAFETY: The descriptor is open, and the call is given no memory.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
