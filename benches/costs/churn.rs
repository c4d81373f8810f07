//! Producers that come one at a time, deliver an op to another node, and are retired.

use std::alloc::System;
use std::time::Instant;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::support::{LONG, OP, dialler, discard, listener, small_producer};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Retired producers are forgotten 256 at a time, so each stage ends at the same point of that cycle.
const STAGE: usize = 80 * 256;

pub fn run() {
    let near = listener("near");
    let far = dialler("far", &near);
    let consumer = discard(far.consumer("c"));
    for stage in 0..5 {
        let start = Instant::now();
        for name in (stage * STAGE..).take(STAGE).map(|number| format!("p{number}")) {
            let mut producer = small_producer(&near, &name);
            consumer.wait(&name, producer.append(&OP).unwrap(), LONG).unwrap();
            producer.close().unwrap();
            [&near, &far].into_iter().for_each(|node| node.retire(&name).unwrap());
        }
        let stats = ALLOCATOR.stats();
        println!(
            "after {} producers in turn: {} KiB of heap, and {:.0?} for each",
            (stage + 1) * STAGE,
            (stats.bytes_allocated - stats.bytes_deallocated) / 1024,
            start.elapsed() / STAGE as u32
        );
    }
}
