//! What one consumer's reading of a log costs the node, and the other consumers.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use oncewire::{Consumer, Draft, Filter, MIB, Producer, Retention, Ring, Seq, Start, Until};

use crate::support::{
    LONG, OP, compare, dialler, discard, listener, quantile, quiet, small_producer,
};

/// The longest poll of a node while a consumer subscribes to a ring in which every record has a clock.
pub fn subscribing() {
    let [mut long, mut short] = [1_000_000, 10_000].map(|records| {
        let (node, mut driver) = quiet("n").build().unwrap();
        let mut causes = small_producer(&node, "causes");
        let reader = discard(node.consumer("reader").from("causes").inline());
        let mut effects = node.producer("effects", Ring::memory(128 * MIB).unwrap()).unwrap();
        for _ in 0..records {
            let seq = loop {
                match causes.try_append("") {
                    Ok(seq) => break seq,
                    Err(_) => driver.poll(Duration::ZERO).unwrap(),
                }
            };
            while reader.wait("causes", seq, Duration::ZERO).is_err() {
                driver.poll(Duration::ZERO).unwrap();
            }
            effects.append("").unwrap();
        }
        let mut rounds = 0;
        move || {
            rounds += 1;
            let late = node.consumer(&format!("late{rounds}")).from("effects").start(Start::Latest);
            let (late, mut longest) = (discard(late.inline()), Duration::ZERO);
            while late.wait("effects", effects.appended(), Duration::ZERO).is_err() {
                let start = Instant::now();
                driver.poll(Duration::ZERO).unwrap();
                longest = longest.max(start.elapsed());
            }
            longest.as_secs_f64() * 1e6
        }
    });
    compare(
        "µs of the longest poll for a subscription after 1 M clocks, against 10 k",
        11,
        &mut long,
        &mut short,
    );
}

pub fn partitions() {
    partitions_of(64, 4_000_000);
    partitions_of(1024, 500_000);
}

fn partitions_of(len: usize, ops: u64) {
    let (origin, op) = (listener("origin"), vec![7; len]);
    let mut producer =
        origin.producer("p", Ring::memory(ops * (len as u64 + 64)).unwrap()).unwrap();
    (0..ops).for_each(|key| _ = producer.append(Draft::new(&op).key(&key.to_le_bytes())).unwrap());
    let rate = |count: u16| {
        let node = quiet("reader").spawn().unwrap();
        let consumers = Vec::from_iter((0..count).map(|index| {
            let filter =
                if count > 1 { Filter::new().partition(index, count) } else { Filter::new() };
            discard(
                node.consumer(&format!("g/{index}")).filter(filter).retention(Retention::Observer),
            )
        }));
        let start = Instant::now();
        node.connect(origin.local_addrs()[0]).unwrap();
        consumers.iter().for_each(|consumer| consumer.wait("p", Seq(ops), LONG).unwrap());
        ops as f64 / start.elapsed().as_secs_f64() / 1e6
    };
    compare(
        &format!("M ops/s of {len} B for 64 partitions, against one consumer"),
        7,
        || rate(64),
        || rate(1),
    );
}

/// Drops a mapped file's pages from memory.
#[allow(unsafe_code)]
fn evict(path: &Path) {
    let file = File::open(path).unwrap();
    file.sync_all().unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.ends_with(path.to_str().unwrap())).unwrap();
    let mut bounds = line.split(['-', ' ']).map(|word| usize::from_str_radix(word, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    // SAFETY: The range is a shared mapping of a file, so the next access reads the same bytes from that.
    unsafe { rustix::mm::madvise(start as *mut _, end - start, rustix::mm::Advice::LinuxDontNeed) }
        .unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// The p99 in microseconds from an append to its commit, at an op each millisecond, while `other` runs.
fn live_p99(live: &mut Producer, consumer: &Consumer, other: impl FnOnce() + Send) -> f64 {
    let (is_over, mut times) = (AtomicBool::new(false), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            other();
            is_over.store(true, Ordering::Relaxed);
        });
        while !is_over.load(Ordering::Relaxed) {
            let start = Instant::now();
            consumer.wait("live", live.append(&OP).unwrap(), LONG).unwrap();
            times.push(start.elapsed().as_secs_f64() * 1e6);
            thread::sleep(Duration::from_millis(1));
        }
    });
    quantile(times, 0.99)
}

pub fn replay() {
    let (origin, dir) =
        (listener("origin"), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let mut old = origin.producer("old", Ring::open(&dir, 1100 * MIB).unwrap()).unwrap();
    (0..1 << 20).for_each(|_| _ = old.append(&[7; 1008]).unwrap());
    old.wait(old.appended(), Until::Synced, LONG).unwrap();
    let mut live = origin.producer("live", Ring::memory(MIB).unwrap()).unwrap();
    let reader = dialler("reader", &origin);
    let consumer = discard(reader.consumer("live").from("live"));
    // The replayer stands for another machine, so its threads take only the CPU that is left over.
    let replay = || {
        let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
        assert!(
            Command::new("chrt")
                .args(["--idle", "--pid", "0", &thread])
                .status()
                .unwrap()
                .success()
        );
        let node = dialler("replayer", &origin);
        let consumer =
            discard(node.consumer("replay").from("old").retention(Retention::Observer).inline());
        consumer.wait("old", Seq(1 << 20), LONG).unwrap();
    };
    let live = std::cell::RefCell::new(&mut live);
    let p99 = |other: &(dyn Fn() + Sync)| live_p99(&mut live.borrow_mut(), &consumer, other);
    let cold = || {
        evict(&dir.path().canonicalize().unwrap().join("ring.mapped"));
        p99(&replay)
    };
    let alone = || p99(&|| thread::sleep(Duration::from_secs(1)));
    compare(
        "µs of a live consumer's p99 during a replay of 1 GiB from the disk, against none",
        7,
        cold,
        alone,
    );
    compare("the same, against a replay from memory", 7, cold, || p99(&replay));
}
