//! One schedule: random steps with faults, and then fair steps until everything is delivered.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::checker::{Checker, Coverage};
use super::host::SimHost;
use super::machine::{Machine, Surroundings};
use super::network::Wires;
use super::plan::{Plan, number};
use super::sink::{Books, Store};
use super::{NOW, setting};
use crate::patience::NoBlocking;
use crate::time::Now;
use crate::{AppendError, Draft, Event, Progress};

const STEPS: u32 = 2500;

pub struct World {
    rng: fastrand::Rng,
    start: Instant,
    elapsed: Duration,
    around: Surroundings,
    hosts: Vec<Arc<SimHost>>,
    machines: Vec<Option<Machine>>,
    has_late_consumers: bool,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let plan = Arc::new(Plan::new(&mut rng));
        let (checker, stores) =
            (Checker::new(plan.clone()), plan.consumers.iter().map(|_| Store::default()).collect());
        let books = Arc::new(Mutex::new(Books {
            checker,
            stores,
            rng: rng.fork(),
            failure_rate: plan.fault_rate / 3,
        }));
        let wires = Arc::new(Mutex::new(Wires::new(plan.nodes, rng.fork())));
        let (hosts, machines) = (0..plan.nodes).map(|_| (Arc::default(), None)).unzip();
        let (around, is_traced) =
            (Surroundings { plan, wires, books }, setting("SIM_SEED").is_some());
        Self {
            rng,
            start: Instant::now(),
            elapsed: Duration::ZERO,
            around,
            hosts,
            machines,
            has_late_consumers: false,
            is_traced,
        }
    }

    pub fn run(mut self) -> Coverage {
        let _no_blocking = NoBlocking::on_this_thread();
        self.pass(Duration::ZERO);
        self.trace(format_args!("{:?}", self.around.plan));
        (0..self.machines.len()).for_each(|node| self.boot(node));
        for step in 0..STEPS {
            if step == STEPS / 3 {
                self.has_late_consumers = true;
                self.machines
                    .iter_mut()
                    .flatten()
                    .for_each(|machine| machine.run_consumers(&self.around, |is_late| is_late));
            }
            if self.rng.u32(..1000) < self.around.plan.fault_rate {
                self.fault()
            } else {
                self.step()
            }
        }

        self.trace(format_args!("the faults stop"));
        self.around.books.lock().failure_rate = 0;
        self.around.wires.lock().partitions.clear();
        (0..self.machines.len()).for_each(|node| self.boot(node));
        self.settle();
        // A second round shows that the rings have been freed, and that paths have been found again.
        for _ in 0..20 {
            (0..self.machines.len()).for_each(|node| self.append(node));
        }
        self.settle();
        self.machines.drain(..).flatten().for_each(|machine| machine.crash(&self.around.wires));
        NOW.set(None);
        self.around.books.lock().checker.coverage.clone()
    }

    fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>10.3?} {what}", self.elapsed);
        }
    }

    fn pass(&mut self, time: Duration) {
        self.elapsed += time;
        NOW.set(Some(Now {
            instant: self.start + self.elapsed,
            wall_us: 1_000_000 + self.elapsed.as_micros() as u64,
        }));
    }

    fn boot(&mut self, node: usize) {
        if self.machines[node].is_none() {
            self.trace(format_args!("n{node} starts"));
            self.machines[node] = Some(Machine::boot(
                node,
                self.hosts[node].clone(),
                &self.around,
                self.has_late_consumers,
                self.rng.fork(),
            ));
        }
    }

    fn count(&self, what: &'static str) {
        self.trace(format_args!("{what}"));
        self.around.books.lock().checker.coverage.count(what);
    }

    fn fault(&mut self) {
        let [a, b] = [(); 2].map(|()| self.rng.usize(..self.machines.len()));
        match self.rng.u8(..8) {
            0 | 1 => {
                self.machines[a]
                    .take()
                    .into_iter()
                    .for_each(|machine| machine.crash(&self.around.wires));
                self.count("crash");
            }
            2 | 3 => {
                self.around.wires.lock().reset_one();
                self.count("reset");
            }
            4 | 5 if a < b => {
                self.around.wires.lock().partitions.insert((a, b));
                self.count("partition");
            }
            4 | 5 => drop(self.around.wires.lock().partitions.pop_first()),
            _ => {
                let pause = Duration::from_millis(self.rng.u64(..1500));
                self.pass(pause);
            }
        }
    }

    fn step(&mut self) {
        let (node, time) =
            (self.rng.usize(..self.machines.len()), Duration::from_micros(self.rng.u64(..2000)));
        self.pass(time);
        match (self.rng.u8(..10), &mut self.machines[node]) {
            (0, None) => self.boot(node),
            (0, Some(_)) => self.append(node),
            (1..=3, Some(machine)) => _ = machine.step_loop(&self.around.wires, Now::read()),
            (4..=7, Some(machine)) => {
                _ = machine.step_threads(Now::read(), || self.rng.u8(..4) > 0)
            }
            _ => _ = self.around.wires.lock().carry(false),
        }
        self.take_events(node);
    }

    fn append(&mut self, node: usize) {
        let rng = &mut self.rng;
        for producer in self.machines[node].iter_mut().flat_map(|machine| &mut machine.producers) {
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
                Ok(_) => self.around.books.lock().checker.appended(number(producer.name()), ops),
                Err(error) => assert!(matches!(error, AppendError::WouldBlock), "{error}"),
            }
        }
    }

    fn take_events(&self, node: usize) {
        while let Some(event) =
            self.machines[node].as_ref().and_then(|machine| machine.node.next_event(Duration::ZERO))
        {
            self.trace(format_args!("n{node}: {event}"));
            match &event {
                Event::Waiting { .. } => self.count("long wait"),
                // The checker's own complaints come out of a sink as panics.
                Event::Failing { reason, .. } => assert!(!reason.contains("panic"), "{event}"),
                Event::Halted { .. } | Event::ProducerStopped { .. } => panic!("{event}"),
                Event::LinkDown {
                    error: crate::LinkError::Violation(_) | crate::LinkError::Corrupt(_),
                    ..
                } => panic!("{event}"),
                _ => {}
            }
        }
    }

    /// Runs everything fairly, and lets time pass only when nothing else can happen.
    fn settle(&mut self) {
        let (deadline, mut busy) = (self.elapsed + Duration::from_secs(300), 0);
        loop {
            let mut has_worked = self.around.wires.lock().carry(true);
            for node in 0..self.machines.len() {
                let machine = self.machines[node].as_mut().unwrap();
                has_worked |= machine.step_loop(&self.around.wires, Now::read())
                    | machine.step_threads(Now::read(), || true);
                self.take_events(node);
            }
            busy = if has_worked { busy + 1 } else { 0 };
            assert!(busy < 200_000, "the world is busy without any time passing");
            if !has_worked {
                let Some(owed) = self.undelivered() else { return };
                assert!(self.elapsed < deadline, "{owed}\n{}", self.describe());
                self.pass(Duration::from_millis(50));
            }
        }
    }

    /// Something that a consumer lacks, or that a producer has not heard is durable.
    fn undelivered(&self) -> Option<String> {
        let books = self.around.books.lock();
        for (consumer, plan) in self.around.plan.consumers.iter().enumerate() {
            for &producer in &plan.follows {
                if let Some(seq) = books.checker.next_wanted(
                    consumer,
                    producer,
                    books.stores[consumer].committed.0.passed[producer],
                ) {
                    return Some(format!("c{consumer} never got op {seq} of p{producer}"));
                }
            }
        }
        let mut producers = self.machines.iter().flatten().flat_map(|machine| &machine.producers);
        let held =
            producers.find(|producer| producer.consumers().iter().any(|known| known.pins_ring));
        held.map(|producer| format!("the ring of {} is never freed", producer.name()))
    }

    fn describe(&self) -> String {
        let mut text = String::new();
        let mut line = |who: &str, whom: &str, progress: Progress, rest: &dyn Debug| {
            let Progress { received, committed, durable } = progress;
            text += &format!("{who}, {whom}: {received}, {committed}, {durable}; {rest:?}\n");
        };
        for machine in self.machines.iter().flatten() {
            for producer in &machine.producers {
                for known in producer.consumers() {
                    line(
                        producer.name(),
                        &known.name,
                        known.progress,
                        &(producer.appended(), known.linked, known.stall),
                    );
                }
            }
            for consumer in &machine.consumers {
                for known in consumer.producers() {
                    line(consumer.name(), &known.name, known.progress, &(known.stall, known.halt));
                }
            }
        }
        text
    }
}
