//! Schedules in which a producer goes for good, with ops that others depend on, and is retired.
//!
//! Node 0 has the producer `gone`. Node 1 consumes that and produces `next`. Node 2 follows both, and
//! lacks the last ops of `gone`. Node 3 comes at the end, and never hears of the retirement.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use super::counter::{CounterSink, Store, payload};
use super::process::Process;
use crate::context::Storage;
use crate::{Error, Event, KIB, Start};

const NODES: usize = 4;
const LINKS: [(usize, usize); 4] = [(1, 0), (2, 0), (2, 1), (3, 1)];

pub const WANTED: &[&str] = &["long wait", "op let through by a retirement", "crash"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Healthy,
    /// Node 2 can no longer reach node 0.
    CutOff,
    Gone,
    Retired,
    Newcomer,
}

struct World {
    cluster: Cluster,
    phase: Phase,
    stores: [Arc<Mutex<Store>>; NODES],
    /// For each op of `next`, the last op of `gone` that its node had committed by then.
    causes: Arc<Mutex<Vec<u64>>>,
    is_retired: Arc<AtomicBool>,
}

pub fn run(seed: u64) -> Coverage {
    let world = World {
        cluster: Cluster::new(NODES, fastrand::Rng::with_seed(seed)),
        phase: Phase::Healthy,
        stores: Default::default(),
        causes: Arc::default(),
        is_retired: Arc::default(),
    };
    world.run()
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [0, 4, 15][self.cluster.rng.usize(..3)];
        for phase in [Phase::Healthy, Phase::CutOff, Phase::Gone, Phase::Retired] {
            self.phase = phase;
            self.is_retired.store(phase == Phase::Retired, Ordering::Relaxed);
            (0..600).for_each(|_| self.step(fault_rate));
        }
        self.cluster.end_faults();
        self.settle(2);
        if self.causes.lock().iter().any(|&cause| cause > self.stores[2].lock().seq("gone")) {
            self.cluster.count(2, "op let through by a retirement");
        }
        // The retirement has been stored, so it must outlast a restart with nobody repeating it.
        [1, 2].into_iter().for_each(|node| self.cluster.crash(node));
        self.phase = Phase::Newcomer;
        self.settle(3);
        self.append(1);
        [2, 3].into_iter().for_each(|node| self.settle(node));
        self.cluster.finish()
    }

    fn step(&mut self, fault_rate: u32) {
        match self.phase {
            Phase::Healthy => {}
            Phase::CutOff => _ = self.cluster.wires.lock().partitions.insert((0, 2)),
            _ => self.cluster.crash(0),
        }
        let node = self.cluster.rng.usize(..3);
        match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
            (true, 0..=2) => {
                self.cluster.crash(node);
                self.cluster.count(node, "crash");
            }
            (true, _) => self.cluster.disturb(),
            (false, 0) => {
                self.boot(node);
                self.append(node);
            }
            (false, _) => self.cluster.step(node),
        }
        self.take_events(node);
    }

    fn boot(&mut self, node: usize) {
        let is_due = match node {
            0 => self.phase < Phase::Gone,
            3 => self.phase == Phase::Newcomer,
            _ => true,
        };
        if is_due && self.cluster.processes[node].is_none() {
            let mut process = self.cluster.start(node, &LINKS);
            let outcome = self.set_up(&mut process);
            self.cluster.processes[node] = Some(process);
            // The disk may be set to fail.
            if outcome.is_err() {
                self.cluster.crash(node);
            }
        }
        if let Some(process) =
            self.cluster.processes[node].as_ref().filter(|_| self.phase == Phase::Retired)
        {
            process.node.retire("gone").unwrap();
        }
    }

    fn set_up(&self, process: &mut Process) -> Result<(), Error> {
        let (node, number) = (&process.node, process.number);
        let (causes, is_retired) = (self.causes.clone(), self.is_retired.clone());
        let sink = CounterSink::new(&self.stores[number], number == 3).checking(Box::new(
            move |op, applied| {
                if op.producer() == "next" && !is_retired.load(Ordering::Relaxed) {
                    let cause = causes.lock()[op.seq().0 as usize - 1];
                    assert!(
                        cause <= applied.get("gone").copied().unwrap_or(0),
                        "an op came before its cause"
                    );
                }
            },
        ));
        let consumer = node.consumer(&format!("c{number}"));
        match number {
            0 => {}
            1 => process.consumers.push(consumer.from("gone").run(sink)?),
            2 => process.consumers.push(consumer.run(sink)?),
            _ => process.consumers.push(consumer.start(Start::Latest).run(sink)?),
        }
        if let Some(name) = ["gone", "next"].get(number) {
            let mut ring = process.host.open_ring(name.as_ref(), 16 * KIB)?;
            ["c1", "c2"][number..]
                .iter()
                .try_for_each(|consumer| ring.expect_consumer(consumer))?;
            process.producers.push(node.producer(name, ring)?);
        }
        Ok(())
    }

    /// The ring may be full, or have stopped.
    fn append(&mut self, node: usize) {
        let cause = self.stores[1].lock().seq("gone");
        for producer in
            self.cluster.processes[node].iter_mut().flat_map(|process| &mut process.producers)
        {
            if let (Ok(seq), 1) = (producer.append(&payload(producer.appended().0 + 1)), node) {
                let mut causes = self.causes.lock();
                causes.truncate(seq.0 as usize - 1);
                causes.push(cause);
            }
        }
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            match event {
                Event::Waiting { .. } => self.cluster.count(node, "long wait"),
                Event::ProducerStopped { .. } => self.cluster.crash(node),
                Event::Halted { .. } => panic!("{event}"),
                _ => {}
            }
        }
    }

    /// Runs without faults until the retirement is stored, and the consumer on `node` has all of `next`.
    fn settle(&mut self, node: usize) {
        let deadline = self.cluster.elapsed + Duration::from_secs(120);
        loop {
            (1..NODES).for_each(|node| self.boot(node));
            while self.cluster.round() {}
            (1..NODES).for_each(|node| self.take_events(node));
            let last =
                self.cluster.processes[1].as_ref().map(|process| process.producers[0].appended().0);
            let is_stored = self.stores[1..=2].iter().all(|store| !store.lock().retired.is_empty());
            if is_stored && Some(self.stores[node].lock().seq("next")) == last {
                return;
            }
            assert!(self.cluster.elapsed < deadline, "{}", self.cluster.describe());
            self.cluster.pass(Duration::from_millis(50));
        }
    }
}
