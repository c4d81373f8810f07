//! Schedules with many producers, in which no history may fork: random steps with faults, and then
//! fair steps until everything is delivered.

mod checker;
mod deployment;
mod plan;
mod sink;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::checker::Checker;
use self::deployment::Deployment;
use self::plan::{Plan, number};
use self::sink::{Model, Store};
use super::cluster::{Cluster, Coverage};
use crate::{AppendError, Draft, Error, Event, RingError, Seq, Stopped, Until};

const STEPS: u32 = 2500;

pub const WANTED: &[&str] = &[
    "op",
    "op with a cause elsewhere",
    "op passed by a filter",
    "late start",
    "snapshot",
    "crash",
    "reset",
    "partition",
    "failed commit",
    "lost reply",
    "failed sync",
    "long wait",
    "power loss",
    "clock step",
    "stopped ring",
];

struct World {
    cluster: Cluster,
    deployment: Deployment,
    has_late_consumers: bool,
}

pub fn run(seed: u64) -> Coverage {
    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = Arc::new(Plan::new(&mut rng));
    let (checker, stores) =
        (Checker::new(plan.clone()), plan.consumers.iter().map(|_| Store::default()).collect());
    let model = Model {
        checker,
        stores,
        floors: Default::default(),
        rng: rng.fork(),
        failure_rate: plan.fault_rate / 3,
    };
    let (cluster, deployment) =
        (Cluster::new(plan.nodes, rng), Deployment { plan, model: Arc::new(Mutex::new(model)) });
    World { cluster, deployment, has_late_consumers: false }.run()
}

impl World {
    fn run(mut self) -> Coverage {
        let nodes = 0..self.deployment.plan.nodes;
        self.cluster.trace(format_args!("{:?}", self.deployment.plan));
        nodes.clone().for_each(|node| self.boot(node));
        for step in 0..STEPS {
            if step == STEPS / 3 {
                self.has_late_consumers = true;
                self.cluster
                    .processes
                    .iter_mut()
                    .flatten()
                    .for_each(|process| self.deployment.run_consumers(process, |is_late| is_late));
            }
            let node = self.cluster.any_node();
            match (
                self.cluster.rng.u32(..1000) < self.deployment.plan.fault_rate,
                self.cluster.rng.u8(..10),
            ) {
                (true, 0 | 1) => {
                    self.cluster.crash(node);
                    self.cluster.count(node, "crash");
                }
                (true, 2) if !self.deployment.plan.is_eager => self.cut_power(node),
                (true, _) => self.cluster.disturb(),
                (false, 0) if self.cluster.processes[node].is_none() => self.boot(node),
                (false, 0) => self.append(node),
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }

        self.cluster.end_faults();
        self.deployment.model.lock().failure_rate = 0;
        self.settle();
        // A second round shows that the rings have been freed, and that paths have been found again.
        (0..20).for_each(|_| nodes.clone().for_each(|node| self.append(node)));
        self.settle();
        let mut coverage = self.cluster.finish();
        coverage.add(&self.deployment.model.lock().checker.coverage);
        coverage
    }

    fn boot(&mut self, node: usize) {
        if self.cluster.processes[node].is_none() {
            let mut process = self.cluster.start(node, &self.deployment.plan.links);
            let outcome = self.deployment.boot(&mut process, self.has_late_consumers);
            self.cluster.processes[node] = Some(process);
            match outcome {
                Err(Error::Ring(RingError::Io { .. }) | Error::Stopped(Stopped::SyncFailed(_))) => {
                    self.cluster.crash(node)
                }
                outcome => outcome.unwrap(),
            }
        }
    }

    fn cut_power(&mut self, node: usize) {
        let mut model = self.deployment.model.lock();
        for index in (0..self.deployment.plan.producers.len())
            .filter(|&index| self.deployment.plan.producers[index].node == node)
        {
            model.floors.entry(index).or_default();
        }
        for producer in self.cluster.processes[node].iter().flat_map(|process| &process.producers) {
            let is_synced =
                |&seq: &u64| producer.wait(Seq(seq), Until::Synced, Duration::ZERO).is_ok();
            model.floors.insert(
                number(producer.name()),
                (0..=producer.appended().0).rfind(is_synced).unwrap(),
            );
        }
        for (store, _) in model
            .stores
            .iter_mut()
            .zip(&self.deployment.plan.consumers)
            .filter(|(_, plan)| plan.node == node)
        {
            store.lose_unsynced();
        }
        drop(model);
        self.cluster.cut_power(node, true);
    }

    fn append(&mut self, node: usize) {
        let rng = &mut self.cluster.rng;
        for producer in
            self.cluster.processes[node].iter_mut().flat_map(|process| &mut process.producers)
        {
            let (count, longest) = (
                if rng.u8(..4) == 0 { rng.usize(2..5) } else { 1 },
                if rng.u8(..8) == 0 { 700 } else { 60 },
            );
            let ops = Vec::from_iter((0..count).map(|_| {
                (rng.u8(..3), Vec::from_iter((0..rng.usize(..longest)).map(|_| rng.u8(..))))
            }));
            match producer.append_group(
                ops.iter().map(|(key, payload)| Draft::new(payload).key(std::slice::from_ref(key))),
            ) {
                Ok(_) => {
                    self.deployment.model.lock().checker.appended(number(producer.name()), ops)
                }
                Err(AppendError::WouldBlock | AppendError::Stopped(Stopped::SyncFailed(_))) => {}
                Err(error) => panic!("{error}"),
            }
        }
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            match event {
                Event::Waiting { .. } => self.cluster.count(node, "long wait"),
                Event::ProducerStopped { reason: Stopped::SyncFailed(_), .. } => {
                    self.cluster.crash(node);
                    self.cluster.count(node, "stopped ring");
                }
                Event::Halted { .. } | Event::ProducerStopped { .. } => panic!("{event}"),
                _ => {}
            }
        }
    }

    /// Runs everything fairly, and lets time pass only when nothing else can happen.
    fn settle(&mut self) {
        let (deadline, nodes) =
            (self.cluster.elapsed + Duration::from_secs(300), 0..self.deployment.plan.nodes);
        loop {
            nodes.clone().for_each(|node| self.boot(node));
            let has_worked = self.cluster.round();
            nodes.clone().for_each(|node| self.take_events(node));
            if !has_worked && self.cluster.processes.iter().all(Option::is_some) {
                let Some(owed) = self.undelivered() else { return };
                assert!(self.cluster.elapsed < deadline, "{owed}\n{}", self.cluster.describe());
                self.cluster.pass(Duration::from_millis(50));
            }
        }
    }

    /// Something that a consumer lacks, or that a producer has not heard is durable.
    fn undelivered(&self) -> Option<String> {
        let model = self.deployment.model.lock();
        for (consumer, plan) in self.deployment.plan.consumers.iter().enumerate() {
            for &producer in &plan.follows {
                let passed = model.stores[consumer].committed.0.passed[producer];
                if let Some(seq) = model.checker.next_wanted(consumer, producer, passed) {
                    return Some(format!("c{consumer} never got op {seq} of p{producer}"));
                }
            }
        }
        let mut producers =
            self.cluster.processes.iter().flatten().flat_map(|process| &process.producers);
        let held =
            producers.find(|producer| producer.consumers().iter().any(|known| known.pins_ring));
        held.map(|producer| format!("the ring of {} is never freed", producer.name()))
    }
}
