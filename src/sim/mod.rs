//! A deterministic simulator. It runs the loop, the protocol, the rings, their syncers and the
//! commit schedule that ship, on one thread, over a network, disks and a clock of its own.
//!
//! A seed decides the topology, the settings and every fault. `SIM_SEED=n` replays one schedule,
//! and `SIM_SEEDS=n` runs so many.

mod checker;
mod host;
mod machine;
mod network;
mod plan;
mod sink;
mod world;

use std::cell::Cell;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::checker::Coverage;
use self::world::World;
use crate::time::Now;

thread_local! {
    /// While this is set, it is what the thread's clocks read.
    pub(crate) static NOW: Cell<Option<Now>> = const { Cell::new(None) };
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

#[test]
fn every_schedule_keeps_the_guarantees_and_delivers_everything_once_faults_stop() {
    let seeds =
        setting("SIM_SEED").map_or(0..setting("SIM_SEEDS").unwrap_or(300), |seed| seed..seed + 1);
    let (next, failed, coverage) =
        (AtomicU64::new(seeds.start), Mutex::new(Vec::new()), Mutex::new(Coverage::default()));
    let run = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed))
            .filter(|seed| seeds.contains(seed) && failed.lock().is_empty())
        {
            match catch_unwind(|| World::new(seed).run()) {
                Ok(covered) => coverage.lock().add(&covered),
                Err(_) => failed.lock().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| drop(scope.spawn(run)))
    });
    if let Some(seed) = failed.lock().iter().min() {
        panic!(
            "a schedule has failed. Replay it with: SIM_SEED={seed} cargo test --lib sim -- --nocapture"
        );
    }
    let coverage = coverage.lock();
    println!("{} schedules: {coverage:?}", seeds.end - seeds.start);
    assert!(
        seeds.end - seeds.start < 300 || coverage.is_complete(),
        "a rare branch never ran: {coverage:?}"
    );
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
