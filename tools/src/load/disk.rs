//! The disk controls: plain loops of write and fdatasync, in laps of a preallocated file.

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

/// The median time to overwrite 4 KiB and sync that.
pub fn sync_time(dir: &Path, duration: Duration) -> io::Result<Duration> {
    const PAGE: [u8; 4096] = [0x5a; 4096];
    let (file, places) = (tempfile::tempfile_in(dir)?, (0..WRITE_LEN).step_by(PAGE.len()));
    places.clone().try_for_each(|at| file.write_all_at(&PAGE, at))?;
    file.sync_all()?;
    let (start, mut times) = (Instant::now(), Vec::new());
    for at in places.cycle() {
        let before = Instant::now();
        file.write_all_at(&PAGE, at)?;
        file.sync_data()?;
        times.push(before.elapsed());
        if start.elapsed() >= duration || signals::should_stop() {
            break;
        }
    }
    times.sort();
    Ok(times[times.len() / 2])
}
