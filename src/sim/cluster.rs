//! What every kind of schedule runs on: machines, the wires between them, and time.

use std::collections::BTreeMap;
use std::fmt::{Arguments, Debug};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::host::SimHost;
use super::network::Wires;
use super::process::Process;
use crate::base::time::{Now, SIMULATED};
use crate::log::tests::Fault;
use crate::{Event, LinkError, Progress};

/// Far enough from 1970 for clocks to be set back.
const FIRST_WALL_US: u64 = 1 << 40;

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

/// How often each rare thing happened. A run that lacks one has not tested it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage(pub BTreeMap<&'static str, u64>);

impl Coverage {
    pub fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }
}

pub struct Cluster {
    pub rng: fastrand::Rng,
    start: Instant,
    pub elapsed: Duration,
    /// How far the wall clock has been set back.
    pub lag: Duration,
    pub wires: Arc<Mutex<Wires>>,
    pub hosts: Vec<Arc<SimHost>>,
    pub processes: Vec<Option<Process>>,
    pub coverage: Coverage,
    /// Until when each process stands still.
    thaws: Vec<Duration>,
    /// A syncer moves at one in so many steps of its threads.
    disk_slowness: u8,
    is_traced: bool,
    /// The rounds in which there has been work since time last passed.
    busy: u32,
}

impl Cluster {
    pub fn new(nodes: usize, mut rng: fastrand::Rng) -> Self {
        let wires = Arc::new(Mutex::new(Wires::new(nodes, rng.fork())));
        let (hosts, processes) = (0..nodes).map(|_| (Arc::default(), None)).unzip();
        let disk_slowness = [1, 4, 20][rng.usize(..3)];
        let mut cluster = Self {
            thaws: vec![Duration::ZERO; nodes],
            disk_slowness,
            rng,
            start: Instant::now(),
            elapsed: Duration::ZERO,
            lag: Duration::ZERO,
            wires,
            hosts,
            processes,
            coverage: Coverage::default(),
            is_traced: setting("SIM_SEED").is_some(),
            busy: 0,
        };
        cluster.pass(Duration::ZERO);
        cluster
    }

    pub fn trace(&self, what: Arguments<'_>) {
        if self.is_traced {
            println!("{:>10.3?} {what}", self.elapsed);
        }
    }

    pub fn count(&mut self, node: usize, what: &'static str) {
        self.trace(format_args!("n{node}: {what}"));
        self.coverage.count(what);
    }

    pub fn pass(&mut self, time: Duration) {
        (self.elapsed, self.busy) = (self.elapsed + time, 0);
        let wall_us = FIRST_WALL_US + self.elapsed.as_micros() as u64 - self.lag.as_micros() as u64;
        SIMULATED.set(Some(Now { instant: self.start + self.elapsed, wall_us }));
    }

    pub fn any_node(&mut self) -> usize {
        self.rng.usize(..self.processes.len())
    }

    pub fn start(&mut self, node: usize, links: &[(usize, usize)]) -> Process {
        self.trace(format_args!("n{node} starts"));
        Process::start(node, self.hosts[node].clone(), &self.wires, links, self.rng.fork())
    }

    /// Ends a process, perhaps in the middle of a sync.
    pub fn crash(&mut self, node: usize) {
        if let Some(mut process) = self.processes[node].take() {
            self.hosts[node].set_fault(Some((0, Fault::Interrupted)));
            if self.rng.bool() {
                process.step_syncers(Now::read());
            }
            process.crash(&self.wires);
        }
        self.hosts[node].set_fault(None);
    }

    /// Has a process stand still, with its connections open.
    pub fn freeze(&mut self, node: usize, time: Duration) {
        self.thaws[node] = self.elapsed + time;
        self.count(node, "freeze");
    }

    pub fn is_frozen(&self, node: usize) -> bool {
        self.elapsed < self.thaws[node]
    }

    pub fn cut_power(&mut self, node: usize, is_reboot: bool) {
        self.crash(node);
        self.hosts[node].cut_power(is_reboot, &mut self.rng);
        self.count(node, if is_reboot { "power loss" } else { "volume loss" });
    }

    /// A fault that needs no answer from the schedule.
    pub fn disturb(&mut self) {
        let [a, b] = [(); 2].map(|()| self.any_node());
        match self.rng.u8(..16) {
            0..=3 => {
                self.wires.lock().reset_one();
                self.count(a, "reset");
            }
            4..=7 if a < b => {
                self.wires.lock().partitions.insert((a, b));
                self.count(a, "partition");
            }
            4..=7 => drop(self.wires.lock().partitions.pop_first()),
            8 => {
                self.lag =
                    Duration::from_micros(self.rng.u64(..100_000_000) * u64::from(self.rng.bool()));
                self.count(a, "clock step");
            }
            9 => self.hosts[a].set_fault(Some((self.rng.u32(..3), Fault::Failed))),
            10 => self.hosts[a].volumes.lock().values_mut().for_each(|volume| volume.write_back()),
            _ => {
                let pause = Duration::from_millis(self.rng.u64(..1500));
                self.pass(pause);
            }
        }
    }

    /// Lets a little time pass, and moves a node's loop, its threads or the wires.
    pub fn step(&mut self, node: usize) {
        let time = Duration::from_micros(self.rng.u64(..2000));
        self.pass(time);
        let is_frozen = self.is_frozen(node);
        match (self.rng.u8(..9), self.processes[node].as_mut().filter(|_| !is_frozen)) {
            (0..=2, Some(process)) => _ = process.step_loop(&self.wires, Now::read()),
            (3..=6, Some(process)) => {
                _ = process.step_threads(
                    Now::read(),
                    self.rng.u8(..self.disk_slowness) == 0,
                    || self.rng.u8(..4) > 0,
                )
            }
            _ => _ = self.wires.lock().carry(false),
        }
    }

    pub fn end_faults(&mut self) {
        self.trace(format_args!("the faults stop"));
        self.wires.lock().partitions.clear();
        self.wires.lock().one_way_cuts.clear();
        self.thaws.fill(Duration::ZERO);
        self.hosts.iter().for_each(|host| host.set_fault(None));
        self.lag = Duration::ZERO;
    }

    /// Moves everything once. Returns whether anything had work.
    pub fn round(&mut self) -> bool {
        let mut has_worked = self.wires.lock().carry(true);
        for process in self.processes.iter_mut().flatten() {
            has_worked |= process.step_loop(&self.wires, Now::read())
                | process.step_threads(Now::read(), true, || true);
        }
        self.busy += 1;
        assert!(self.busy < 200_000, "the world is busy without any time passing");
        has_worked
    }

    /// The next event of a node, unless it is one that can only be a bug.
    pub fn next_event(&self, node: usize) -> Option<Event> {
        let event = self.processes[node].as_ref()?.node.next_event(Duration::ZERO)?;
        self.trace(format_args!("n{node}: {event}"));
        match &event {
            Event::Failing { reason, .. } | Event::TaskFailing { reason, .. } => {
                assert!(!reason.contains("damage"), "{event}")
            }
            Event::Panicked { .. }
            | Event::LinkDown { error: LinkError::Violation(_) | LinkError::Corrupt(_), .. } => {
                panic!("{event}")
            }
            _ => {}
        }
        Some(event)
    }

    pub fn describe(&self) -> String {
        let mut text = String::new();
        let mut line = |who: &str, whom: &str, progress: Progress, rest: &dyn Debug| {
            let Progress { received, committed, durable } = progress;
            text += &format!("{who}, {whom}: {received}, {committed}, {durable}; {rest:?}\n");
        };
        for process in self.processes.iter().flatten() {
            for producer in &process.producers {
                for known in producer.consumers() {
                    line(
                        producer.name(),
                        &known.name,
                        known.progress,
                        &(producer.appended(), known.is_linked, known.stall),
                    );
                }
            }
            for consumer in &process.consumers {
                for known in consumer.producers() {
                    line(consumer.name(), &known.name, known.progress, &(known.stall, known.halt));
                }
            }
        }
        text
    }

    pub fn finish(mut self) -> Coverage {
        (0..self.processes.len()).for_each(|node| self.crash(node));
        SIMULATED.set(None);
        self.coverage
    }
}
