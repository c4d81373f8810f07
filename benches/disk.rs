//! The ways of getting appended bytes to the disk, side by side: `cargo bench --bench disk`.
//!
//! This is the measurement behind a ring's two files. It writes below the target directory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use rustix::fs::{FallocateFlags, fallocate};

const RING_LEN: usize = 64 << 20;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
enum Way {
    /// No mapping, so an append would be a system call. This is the disk's own speed.
    Write,
    /// Append to a mapping, and sync that.
    SyncedMapping,
    /// Append to a mapping that is never synced, copy to a second file, and sync that.
    TwoFiles,
}

fn preallocated() -> File {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, RING_LEN as u64).unwrap();
    file
}

/// The time for `len` bytes and their sync, after a first lap.
fn time(way: Way, len: usize) -> Duration {
    let (mapped, synced, bytes) = (preallocated(), preallocated(), vec![7; RING_LEN]);
    #[allow(unsafe_code)]
    // SAFETY: The file has no name, so nothing else can change it.
    let mut map = unsafe { MmapMut::map_mut(&mapped) }.unwrap();
    let mut step = |at: usize, len: usize| {
        if !matches!(way, Way::Write) {
            map[at..at + len].copy_from_slice(&bytes[..len]);
        }
        match way {
            Way::Write => {
                synced.write_all_at(&bytes[..len], at as u64).and_then(|()| synced.sync_data())
            }
            Way::SyncedMapping => map.flush_range(at, len),
            Way::TwoFiles => {
                synced.write_all_at(&map[at..at + len], at as u64).and_then(|()| synced.sync_data())
            }
        }
        .unwrap();
    };
    (0..RING_LEN).step_by(4 << 20).for_each(|at| step(at, 4 << 20));
    let (start, mut steps) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(500) {
        step(steps * len % RING_LEN, len);
        steps += 1;
    }
    start.elapsed() / steps as u32
}

fn main() {
    let ways = [
        ("write, no mapping", Way::Write),
        ("sync the mapping", Way::SyncedMapping),
        ("two files", Way::TwoFiles),
    ];
    let rounds = Vec::from_iter(
        (0..ROUNDS).map(|_| ways.map(|(_, way)| [time(way, 4 << 20), time(way, 4 << 10)])),
    );
    println!("{:<20}{:>22}{:>22}", "", "4 MiB a sync, MB/s", "4 KiB a sync, µs");
    for (way, (name, _)) in ways.iter().enumerate() {
        let [large, small] = [0, 1].map(|size| {
            let mut times = Vec::from_iter(rounds.iter().map(|round| round[way][size]));
            times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64()
        });
        println!("{name:<20}{:>22.0}{:>22.0}", f64::from(4 << 20) / large / 1e6, small * 1e6);
    }
}
