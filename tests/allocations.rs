//! The plain path allocates nothing for an op. It has a binary of its own, to count in peace.

use std::alloc::System;
use std::time::Duration;

use oncewire::{MIB, MemorySink, Node, Ring, Until};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_steady_stream_allocates_neither_for_each_op_nor_for_each_batch() {
    let dir = tempfile::tempdir().unwrap();
    // A header is stored up to 16 times a lap, as the timing has it, so the ring on disk is large.
    for (is_inline, ring) in
        [(false, Ring::memory(MIB)), (true, Ring::memory(MIB)), (false, Ring::open(&dir, 32 * MIB))]
    {
        let near = Node::builder("near").listen("127.0.0.1:0").spawn().unwrap();
        let far = Node::builder("far").connect(near.local_addrs()[0]).spawn().unwrap();
        let mut producer = near.producer("ops", ring.unwrap()).unwrap();
        let consumer = far.consumer("count").window(256 << 10);
        if is_inline { consumer.inline() } else { consumer }
            .run(MemorySink::new(|_| Ok(())))
            .unwrap();

        let mut count = |batches, ops| {
            let region = Region::new(ALLOCATOR);
            for _ in 0..batches {
                let last = (0..ops).map(|_| producer.append(&[7; 64]).unwrap()).last().unwrap();
                producer.wait(last, Until::Committed, Duration::from_secs(60)).unwrap();
            }
            region.change().allocations + region.change().reallocations
        };
        assert!(count(1, 200_000) > 0, "the first buffers are counted");
        // What is left is heartbeats, ring headers, and pools that reach a new depth.
        let (stream, singles) = (count(1, 1_000_000), count(5000, 1));
        assert!(
            stream < 1000 && singles < 500,
            "{stream} for a million ops, {singles} for 5,000 batches"
        );
    }
}
