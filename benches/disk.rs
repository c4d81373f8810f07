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

/// Writes and syncs whatever is due at `rate` bytes a second, while `busy` other threads spin.
/// Returns the longest wait of a usual 100 ms, in ms.
fn paced(rate: f64, busy: usize) -> f64 {
    const SECONDS: f64 = 2.0;
    let (file, bytes, start) = (preallocated(), vec![7; RING_LEN], Instant::now());
    let (mut written, mut longest) = (0, [0_f64; 10 * SECONDS as usize]);
    std::thread::scope(|scope| {
        (0..busy).for_each(|_| {
            _ = scope.spawn(|| {
                while start.elapsed().as_secs_f64() < SECONDS {
                    std::thread::yield_now()
                }
            })
        });
        while let began @ ..SECONDS = start.elapsed().as_secs_f64() {
            let at = written % RING_LEN;
            let len = ((began * rate) as usize).saturating_sub(written).clamp(1, RING_LEN - at);
            file.write_all_at(&bytes[..len], at as u64).and_then(|()| file.sync_data()).unwrap();
            let step = &mut longest[(began * 10.0) as usize];
            *step = step.max(start.elapsed().as_secs_f64() - written as f64 / rate);
            written += len;
        }
    });
    longest.sort_by(f64::total_cmp);
    longest[longest.len() / 2] * 1e3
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
    let half_rate = f64::from(2 << 20) / time(Way::Write, 4 << 20).as_secs_f64();
    for busy in [0, std::thread::available_parallelism().unwrap().get()] {
        let longest = paced(half_rate, busy);
        println!(
            "at half its rate, beside {busy} busy threads, the worst of a usual 100 ms is {longest:.1} ms"
        );
    }
}
