//! A deterministic simulator. It runs the loop, the protocol, the rings, their syncers and the
//! commit schedule that ship, on one thread, over a network, disks and a clock of its own.
//!
//! A seed decides the topology, the settings and every fault. `SIM_SEED=n` replays one schedule,
//! and `SIM_SEEDS=n` runs so many.

mod calls;
mod causal;
mod chain;
mod cluster;
mod counter;
mod groups;
mod history;
mod host;
#[cfg(feature = "jobs")]
mod jobs;
mod network;
mod process;
mod replica;
mod retiring;
mod sources;

use std::cell::Cell;
use std::panic::{self, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use self::cluster::{Coverage, setting};
use crate::base::deadline::NoBlocking;

/// Returns `None` after any panic, even one that was caught. A checker complains from inside a sink, where
/// a panic is a failed commit, and the retry may well succeed.
fn run_checked(schedule: fn(u64) -> Coverage, seed: u64) -> Option<Coverage> {
    thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            report(panic);
        }));
    });
    let coverage = catch_unwind(|| schedule(seed)).ok();
    if HAS_PANICKED.take() { None } else { coverage }
}

/// A kind that is `weight` times as slow gets that share of the seeds.
fn explore(kind: &str, weight: u64, schedule: fn(u64) -> Coverage, wanted: &[&str]) {
    let count = setting("SIM_SEEDS").unwrap_or(300);
    let seeds = setting("SIM_SEED").map_or(0..count / weight, |seed| seed..seed + 1);
    let (next, failed, coverage) =
        (AtomicU64::new(seeds.start), Mutex::new(Vec::new()), Mutex::new(Coverage::default()));
    let run = || {
        let _no_blocking = NoBlocking::on_this_thread();
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed))
            .filter(|seed| seeds.contains(seed) && failed.lock().is_empty())
        {
            match run_checked(schedule, seed) {
                Some(covered) => coverage.lock().add(&covered),
                None => failed.lock().push(seed),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| drop(scope.spawn(run)))
    });
    if let Some(seed) = failed.lock().iter().min() {
        panic!(
            "a schedule has failed. Replay it with: SIM_SEED={seed} cargo test --lib sim::every_{kind} -- --nocapture"
        );
    }
    let coverage = coverage.lock();
    println!("{} schedules: {coverage:?}", seeds.end - seeds.start);
    let missed = Vec::from_iter(wanted.iter().filter(|what| !coverage.0.contains_key(**what)));
    assert!(
        (seeds.end - seeds.start) * weight < 300 || missed.is_empty(),
        "these never happened: {missed:?}"
    );
}

#[test]
fn every_causal_schedule_keeps_the_guarantees_and_delivers_everything_once_faults_stop() {
    explore("causal", 1, causal::run, causal::WANTED);
}

#[test]
fn every_history_schedule_loses_nothing_that_it_promises_and_mixes_no_branches() {
    explore("history", 1, history::run, history::WANTED);
}

#[test]
#[cfg(feature = "jobs")]
fn every_jobs_schedule_ends_each_job_once_and_never_has_two_leases_of_it_live() {
    explore("jobs", 5, jobs::run, jobs::WANTED);
}

#[test]
fn every_groups_schedule_commits_each_op_once_and_in_the_order_of_its_key() {
    explore("groups", 10, groups::run, groups::WANTED);
}

#[test]
fn every_calls_schedule_runs_a_plain_call_at_most_once_and_ends_each_by_its_deadline() {
    explore("calls", 5, calls::run, calls::WANTED);
}

#[test]
fn every_chain_schedule_serves_a_far_consumer_through_a_late_relay_and_snapshots() {
    explore("chain", 3, chain::run, chain::WANTED);
}

#[test]
fn every_retiring_schedule_holds_ops_for_their_causes_until_those_are_retired() {
    explore("retiring", 3, retiring::run, retiring::WANTED);
}

#[test]
fn every_sources_schedule_delivers_each_op_once_whichever_node_holds_the_lock() {
    explore("sources", 3, sources::run, sources::WANTED);
}

#[test]
fn every_replica_schedule_keeps_one_history_and_loses_nothing_that_was_released() {
    explore("replica", 1, replica::run, replica::WANTED);
}

#[test]
fn a_panic_that_is_caught_fails_its_schedule() {
    let schedule = |_| catch_unwind(|| panic!("on purpose")).unwrap_or_default();
    assert!(run_checked(schedule, 0).is_none());
}

#[test]
fn a_seed_replays_exactly() {
    let _no_blocking = NoBlocking::on_this_thread();
    for seed in 0..10 {
        assert_eq!(causal::run(seed), causal::run(seed));
        assert_eq!(history::run(seed), history::run(seed));
    }
    for run in [groups::run, calls::run, chain::run, retiring::run, sources::run, replica::run] {
        assert_eq!(run(0), run(0));
    }
    #[cfg(feature = "jobs")]
    assert_eq!(jobs::run(0), jobs::run(0));
}
