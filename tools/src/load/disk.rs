//! The disk control: a plain loop of write and fdatasync, in laps of a preallocated file.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};

use crate::signals;

/// Large enough that the cost of a sync call no longer shows.
const WRITE_LEN: u64 = 4 << 20;
const FILE_LEN: u64 = 16 * WRITE_LEN;

/// Bytes a second.
pub fn measure(dir: &Path, duration: Duration) -> io::Result<f64> {
    let (file, bytes) = (tempfile::tempfile_in(dir)?, vec![0x5a; WRITE_LEN as usize]);
    fallocate(&file, FallocateFlags::empty(), 0, FILE_LEN)?;
    let (start, mut written) = (Instant::now(), 0);
    while written == 0 || start.elapsed() < duration && !signals::should_stop() {
        file.write_all_at(&bytes, written % FILE_LEN)?;
        file.sync_data()?;
        written += WRITE_LEN;
    }
    Ok(written as f64 / start.elapsed().as_secs_f64())
}
