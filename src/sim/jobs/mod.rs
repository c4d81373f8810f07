//! Schedules with a producer, its queue and three workers, which are all killed and frozen.
//!
//! The ledger knows only what applications see: jobs, their leases and their receipts.

mod disk;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use crate::base::time::Now;
use crate::context::Storage;
use crate::jobs::{Job, JobError, NewJob, Queue, Receipt, Tally, Worker};
use crate::{Event, KIB};

const STEPS: u32 = 6000;
const NODES: usize = 4;
const LINKS: [(usize, usize); 3] = [(1, 0), (2, 0), (0, 3)];
const ATTEMPTS: u32 = 3;

pub const WANTED: &[&str] = &[
    "completed",
    "dead",
    "renewed",
    "late outcome",
    "outcome in doubt",
    "later attempt",
    "replayed",
    "full queue",
    "crash",
    "freeze",
    "power loss",
    "failed store",
];

struct World {
    cluster: Cluster,
    file: Arc<Mutex<disk::File>>,
    lease: Duration,
    capacity: u64,
    queue: Option<Queue>,
    hands: BTreeMap<usize, Hands>,
    /// By seq, from 1.
    ledger: Vec<Entry>,
    is_calm: bool,
}

/// What a worker's application holds.
struct Hands {
    worker: Worker,
    jobs: Vec<Job>,
    completions: Vec<(usize, Receipt)>,
    renewals: Vec<Receipt>,
}

#[derive(Debug, Default)]
struct Entry {
    payload: Vec<u8>,
    /// The latest that a worker which was killed believed its lease to last.
    orphaned_until: Option<Instant>,
    last_attempt: u32,
    was_completed: bool,
    is_confirmed: bool,
}

pub fn run(seed: u64) -> Coverage {
    fastrand::seed(seed);
    let mut rng = fastrand::Rng::with_seed(seed);
    let (lease, capacity) = (
        Duration::from_millis([300, 1000, 4000][rng.usize(..3)]),
        [2 * KIB, 1024 * KIB][rng.usize(..2)],
    );
    World {
        cluster: Cluster::new(NODES, rng),
        file: Default::default(),
        lease,
        capacity,
        queue: None,
        hands: Default::default(),
        ledger: Default::default(),
        is_calm: false,
    }
    .run()
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [2, 6, 15][self.cluster.rng.usize(..3)];
        (0..NODES).for_each(|node| self.boot(node));
        for _ in 0..STEPS {
            let node = self.cluster.any_node() * usize::from(self.cluster.rng.u8(..4) > 0);
            match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0 | 1) => self.crash(node),
                (true, 2) => self.cut_power(),
                (true, 3..=5) => {
                    let time = self.lease.mul_f64(2.0 * self.cluster.rng.f64());
                    self.cluster.freeze(node, time);
                }
                (true, 6) => self.file.lock().fails_next_sync = true,
                (true, _) => self.cluster.disturb(),
                (false, 0 | 1) if self.cluster.is_frozen(node) => {}
                (false, 0) if self.cluster.processes[node].is_none() => self.boot(node),
                (false, 0) if node == 0 => self.produce(),
                (false, 0 | 1) => self.work(node),
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }
        self.settle();
        (0..NODES).for_each(|node| self.kill(node));
        self.cluster.finish()
    }

    fn boot(&mut self, node: usize) {
        let mut process = self.cluster.start(node, &LINKS);
        if node > 0 {
            let prefetch = [0, 2, 16][self.cluster.rng.usize(..3)];
            let worker = Worker::builder("q").prefetch(prefetch).run(&process.node).unwrap();
            self.hands.insert(
                node,
                Hands { worker, jobs: Vec::new(), completions: Vec::new(), renewals: Vec::new() },
            );
            return self.cluster.processes[node] = Some(process);
        }
        let pause = Duration::from_millis(20);
        let queue = Queue::builder("q")
            .lease(self.lease)
            .attempts(ATTEMPTS)
            .backoff(pause, 4 * pause)
            .capacity(self.capacity);
        self.queue = queue.run_on(&process.node, disk::opener(&self.file)).ok();
        let ring = process.host.open_ring("p".as_ref(), 8 * KIB).ok();
        process.producers.extend(ring.and_then(|ring| process.node.producer("p", ring).ok()));
        let appended = process.producers.first().map(|producer| producer.appended().0 as usize);
        self.cluster.processes[0] = Some(process);
        match appended.filter(|_| self.queue.is_some()) {
            // A power loss takes ops that were never synced, which no worker can have had.
            Some(appended) => {
                assert!(self.ledger.drain(appended..).all(|lost| lost.last_attempt == 0))
            }
            None => self.kill(0),
        }
    }

    fn kill(&mut self, node: usize) {
        if node == 0 {
            self.file.lock().crash();
            self.queue = None;
        }
        self.cluster.crash(node);
        for job in self.hands.remove(&node).into_iter().flat_map(|hands| hands.jobs) {
            let entry = &mut self.ledger[job.id().seq.0 as usize - 1];
            entry.orphaned_until = entry.orphaned_until.max(job.expires());
        }
    }

    fn crash(&mut self, node: usize) {
        self.kill(node);
        self.cluster.count(node, "crash");
    }

    fn cut_power(&mut self) {
        self.kill(0);
        self.file.lock().cut_power(&mut self.cluster.rng.fork());
        self.cluster.cut_power(0, true);
    }

    fn produce(&mut self) {
        let (rng, Some(process)) = (&mut self.cluster.rng, &mut self.cluster.processes[0]) else {
            return;
        };
        for _ in 0..rng.usize(..3) {
            let payload = Vec::from_iter((0..rng.usize(..40)).map(|_| rng.u8(..)));
            let delay = Duration::from_millis(rng.u64(..400) * u64::from(rng.u8(..4) == 0));
            if NewJob::new(&payload)
                .priority(rng.i8(-1..=1))
                .delay(delay)
                .append_to(&mut process.producers[0])
                .is_ok()
            {
                self.ledger.push(Entry { payload, ..Entry::default() });
            }
        }
        if process.producers[0]
            .consumers()
            .iter()
            .any(|queue| queue.stall.as_ref().is_some_and(|stall| stall.detail.contains("full")))
        {
            self.cluster.count(0, "full queue");
        }
        if self.cluster.rng.u8(..30) == 0 {
            self.replay();
        }
    }

    fn replay(&mut self) {
        let Some(letters) = self.queue.as_ref().map(Queue::dead_letters) else { return };
        for letter in letters.list(None).unwrap_or_default() {
            let entry = &mut self.ledger[letter.id.seq.0 as usize - 1];
            assert!(
                !entry.is_confirmed && letter.payload == entry.payload,
                "{letter:?} is dead, but {entry:?}"
            );
            entry.last_attempt = 1;
            if letters.replay([&letter.id]) == Ok(1) {
                self.cluster.count(0, "replayed");
            }
        }
    }

    fn work(&mut self, node: usize) {
        let Some(hands) = self.hands.get_mut(&node) else { return };
        let (rng, mut counts) = (&mut self.cluster.rng, Vec::new());
        hands.completions.retain(|(index, receipt)| {
            counts.push(match receipt.wait(Duration::ZERO) {
                Ok(()) => {
                    assert!(
                        !std::mem::replace(&mut self.ledger[*index].is_confirmed, true),
                        "job {index} is completed twice"
                    );
                    "completed"
                }
                Err(JobError::LeaseEnded) => "late outcome",
                Err(JobError::InDoubt) => "outcome in doubt",
                Err(JobError::TimedOut) => return true,
                Err(error) => panic!("{error}"),
            });
            false
        });
        counts.extend(
            hands
                .renewals
                .extract_if(.., |receipt| receipt.wait(Duration::ZERO).is_ok())
                .map(|_| "renewed"),
        );
        if !hands.jobs.is_empty() {
            let mut job = hands.jobs.swap_remove(rng.usize(..hands.jobs.len()));
            match if self.is_calm { 0 } else { rng.u8(..16) } {
                0..=7 => {
                    let index = job.id().seq.0 as usize - 1;
                    self.ledger[index].was_completed = true;
                    hands.completions.push((index, job.complete()));
                }
                8 => drop(job.abandon("no")),
                9 => drop(job.release()),
                10 if rng.u8(..4) == 0 => drop(job.reject("never")),
                _ => {
                    hands.renewals.push(job.renew());
                    hands.jobs.push(job);
                }
            }
        }
        if let Some(job) =
            (hands.jobs.len() < 3).then(|| hands.worker.next(Duration::ZERO).ok()).flatten()
        {
            self.check_new(&job);
            counts.extend((job.attempt() > 1).then_some("later attempt"));
            self.hands.entry(node).and_modify(|hands| hands.jobs.push(job));
        }
        counts.into_iter().for_each(|what| self.cluster.count(node, what));
    }

    fn check_new(&mut self, job: &Job) {
        let (now, entry) = (Now::read().instant, &mut self.ledger[job.id().seq.0 as usize - 1]);
        assert!(job.expires() > Some(now), "{job:?} is handed out after its lease");
        assert!(
            job.payload() == entry.payload && !entry.is_confirmed,
            "{job:?} is handed out, but {entry:?}"
        );
        assert!(
            (entry.last_attempt..=ATTEMPTS).contains(&job.attempt()),
            "{job:?} follows {entry:?}"
        );
        entry.last_attempt = job.attempt();
        let others = self
            .hands
            .values()
            .flat_map(|hands| &hands.jobs)
            .filter(|other| other.id() == job.id());
        let latest = others.map(Job::expires).chain([entry.orphaned_until]).max().flatten();
        assert!(latest <= Some(now), "{job:?} has two live leases");
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            match event {
                Event::ProducerStopped { .. } => self.kill(node),
                Event::TaskFailing { .. } => self.cluster.count(node, "failed store"),
                Event::Halted { .. } => panic!("{event}"),
                _ => {}
            }
        }
    }

    fn settle(&mut self) {
        self.cluster.end_faults();
        (self.is_calm, self.file.lock().fails_next_sync) = (true, false);
        let deadline = self.cluster.elapsed + Duration::from_secs(120);
        let tally = loop {
            for node in 0..NODES {
                if self.cluster.processes[node].is_none() {
                    self.boot(node);
                }
                self.work(node);
            }
            while self.cluster.round() {}
            (0..NODES).for_each(|node| self.take_events(node));
            match self.queue.as_ref().map(Queue::tally) {
                Some(tally @ Tally { waiting: 0, leased: 0, .. })
                    if tally.completed + tally.dead >= self.ledger.len() as u64 =>
                {
                    break tally;
                }
                // Dead letters alone can fill it.
                Some(Tally { waiting: 0, leased: 0, bytes, .. }) if bytes >= self.capacity => {
                    self.replay()
                }
                tally => assert!(
                    self.cluster.elapsed < deadline,
                    "{tally:?} of {}\n{}",
                    self.ledger.len(),
                    self.cluster.describe()
                ),
            }
            self.cluster.pass(Duration::from_millis(20));
        };
        (1..NODES).for_each(|node| self.work(node));
        let dead = self.queue.as_ref().unwrap().dead_letters().list(None).unwrap();
        let dead = BTreeSet::from_iter(dead.iter().map(|letter| letter.id.seq.0 as usize - 1));
        assert_eq!(
            (tally.completed, tally.dead),
            ((self.ledger.len() - dead.len()) as u64, dead.len() as u64)
        );
        assert!(tally.dead > 0 || tally.bytes == 0, "{tally:?}");
        for (index, entry) in self.ledger.iter().enumerate() {
            assert!(
                if dead.contains(&index) { !entry.is_confirmed } else { entry.was_completed },
                "job {index}: {entry:?}"
            );
        }
        dead.iter().for_each(|_| self.cluster.count(0, "dead"));
    }
}
