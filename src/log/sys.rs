//! A system call that rustix does not wrap.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

/// Starts to write a file's dirty pages, as the kernel's own write-back would. It is only a hint, and the
/// next sync hears of any failure.
pub(super) fn begin_write_back(file: &File) {
    // SAFETY: The descriptor is open, and the call is given no memory.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
