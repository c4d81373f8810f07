//! Schedules with a producer and a group of three members over 16 partitions, which are all killed and frozen.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use crate::context::Storage;
use crate::groups::{GroupStore, Member};
use crate::{Checkpoint, Consumer, ConsumerBuilder, Draft, Event, Fault, Group, KIB, Sink};

const STEPS: u32 = 6000;
const NODES: usize = 4;
const LINKS: [(usize, usize); 3] = [(1, 0), (2, 0), (0, 3)];
const PARTITIONS: u16 = 16;

pub const WANTED: &[&str] =
    &["op", "stale commit", "lost reply", "left", "cut off", "crash", "freeze"];

/// The database that the members share.
#[derive(Default)]
struct Database {
    roll: Vec<u8>,
    checkpoints: BTreeMap<u16, Checkpoint>,
    /// The seqs that have been committed for each key, in that order.
    effects: BTreeMap<u8, Vec<u64>>,
    /// The life of each node whose connections work.
    connected: BTreeMap<usize, u64>,
    loses_next_reply: bool,
    coverage: Coverage,
}

#[derive(Clone)]
struct Connection {
    database: Arc<Mutex<Database>>,
    node: usize,
    life: u64,
    partition: u16,
}

impl Connection {
    fn with<T>(&self, use_it: impl FnOnce(&mut Database) -> Result<T, Fault>) -> Result<T, Fault> {
        let mut database = self.database.lock();
        if database.connected.get(&self.node) != Some(&self.life) {
            return Err("the database is out of reach".into());
        }
        let result = use_it(&mut database)?;
        if std::mem::take(&mut database.loses_next_reply) {
            database.coverage.count("lost reply");
            return Err("the reply is lost".into());
        }
        Ok(result)
    }
}

impl GroupStore for Connection {
    fn read(&mut self, _: &str) -> Result<(Vec<u8>, u64), Fault> {
        self.with(|database| Ok((database.roll.clone(), 0)))
    }

    fn swap(&mut self, _: &str, old: &[u8], new: &[u8]) -> Result<bool, Fault> {
        self.with(|database| {
            Ok((database.roll == old).then(|| database.roll = new.into()).is_some())
        })
    }

    fn run(
        &mut self,
        _: &str,
        _: u64,
        partition: u16,
        consumer: ConsumerBuilder,
    ) -> Result<Consumer, Fault> {
        Ok(consumer.run(Self { partition, ..self.clone() })?)
    }
}

impl Sink for Connection {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        self.with(|database| Ok(database.checkpoints.entry(self.partition).or_default().clone()))
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.with(|Database { checkpoints, effects, coverage, .. }| {
            let checkpoint = checkpoints.entry(self.partition).or_default();
            if group
                .advances()
                .iter()
                .any(|advance| checkpoint.position(advance.producer()) != advance.from())
            {
                coverage.count("stale commit");
                return Err("the position has moved".into());
            }
            checkpoint.apply(&group);
            for op in group.ops() {
                effects.entry(op.key().unwrap()[0]).or_default().push(op.seq().0);
                coverage.count("op");
            }
            Ok(())
        })
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.with(|_| Ok(()))
    }
}

struct World {
    cluster: Cluster,
    database: Arc<Mutex<Database>>,
    lives: [u64; NODES],
    members: BTreeMap<usize, Member>,
    /// The seqs that have been appended for each key.
    appended: BTreeMap<u8, Vec<u64>>,
    lease: Duration,
}

pub fn run(seed: u64) -> Coverage {
    fastrand::seed(seed);
    let mut rng = fastrand::Rng::with_seed(seed);
    let (lease, (database, lives, members, appended)) =
        (Duration::from_millis([300, 1000][rng.usize(..2)]), Default::default());
    World { cluster: Cluster::new(NODES, rng), database, lives, members, appended, lease }.run()
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [2, 6, 15][self.cluster.rng.usize(..3)];
        for _ in 0..STEPS {
            let node = self.cluster.any_node();
            match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0 | 1) => {
                    self.kill(node);
                    self.cluster.count(node, "crash");
                }
                (true, 2..=4) => {
                    let time = self.lease.mul_f64(4.0 * self.cluster.rng.f64());
                    self.cluster.freeze(node, time);
                }
                (true, 5) => self.database.lock().loses_next_reply = true,
                (true, 6) => self
                    .database
                    .lock()
                    .connected
                    .remove(&node)
                    .into_iter()
                    .for_each(|_| self.cluster.count(node, "cut off")),
                (true, 7) => self
                    .members
                    .get(&node)
                    .into_iter()
                    .for_each(|member| _ = member.leave(Duration::ZERO)),
                (true, _) => self.cluster.disturb(),
                (false, 0) if !self.cluster.is_frozen(node) => self.tend(node, node == 0),
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }
        self.cluster.end_faults();
        // One that stays cut off from the database, though not from the producer, must not hold the others up.
        self.database.lock().connected.remove(&1);
        self.settle(&[0, 2, 3], &[8, 8]);
        self.settle(&[0, 1, 2, 3], &[5, 5, 6]);
        (0..NODES).for_each(|node| self.kill(node));
        let mut coverage = self.cluster.finish();
        coverage.add(&self.database.lock().coverage);
        coverage
    }

    /// Starts a node that is down or has left, and otherwise lets it append, or reach the database again.
    fn tend(&mut self, node: usize, appends: bool) {
        if self.members.get(&node).is_some_and(Member::has_left) {
            self.kill(node);
            self.cluster.count(node, "left");
        }
        let Some(process) = &mut self.cluster.processes[node] else { return self.boot(node) };
        if self.cluster.rng.u8(..20) == 0 {
            self.database.lock().connected.insert(node, self.lives[node]);
        }
        let key = self.cluster.rng.u8(..40);
        if let Some(seq) = process
            .producers
            .first_mut()
            .filter(|_| appends)
            .and_then(|p| p.append(Draft::new("op").key(&[key])).ok())
        {
            self.appended.entry(key).or_default().push(seq.0);
        }
    }

    fn boot(&mut self, node: usize) {
        let mut process = self.cluster.start(node, &LINKS);
        self.database.lock().connected.insert(node, self.lives[node]);
        let has_started = if node == 0 {
            let producer = process
                .host
                .open_ring("p".as_ref(), 4 * KIB)
                .ok()
                .and_then(|ring| process.node.producer("p", ring).ok());
            producer.map(|producer| process.producers.push(producer)).is_some()
        } else {
            let connection = Connection {
                database: self.database.clone(),
                node,
                life: self.lives[node],
                partition: 0,
            };
            let member = Member::builder("g")
                .partitions(PARTITIONS)
                .lease(self.lease)
                .run(&process.node, connection);
            member.map(|member| self.members.insert(node, member)).is_ok()
        };
        self.cluster.processes[node] = Some(process);
        if !has_started {
            self.kill(node);
        }
    }

    fn kill(&mut self, node: usize) {
        self.database.lock().connected.remove(&node);
        self.lives[node] += 1;
        self.members.remove(&node);
        self.cluster.crash(node);
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            match event {
                Event::ProducerStopped { .. } => self.kill(node),
                // The holder cannot tell a gap from a member whose position is out of date, but the member can.
                Event::Halted { .. } if node > 0 => panic!("{event}"),
                _ => {}
            }
        }
    }

    /// Runs these nodes until every op has taken effect, once and in order, and the members have these shares.
    fn settle(&mut self, nodes: &[usize], shares: &[usize]) {
        let deadline = self.cluster.elapsed + Duration::from_secs(60);
        for round in 0.. {
            nodes.iter().for_each(|&node| self.tend(node, node == 0 && round < 20));
            while self.cluster.round() {}
            (0..NODES).for_each(|node| self.take_events(node));
            let mut held = Vec::from_iter(
                nodes.iter().filter_map(|node| Some(self.members.get(node)?.partitions().len())),
            );
            held.sort();
            let effects = self.database.lock().effects.clone();
            assert!(
                effects.iter().all(|(key, seqs)| self.appended[key].starts_with(seqs)),
                "{effects:?}"
            );
            if round >= 20 && held == shares && effects == self.appended {
                return;
            }
            assert!(
                self.cluster.elapsed < deadline,
                "the members have {held:?}\n{}",
                self.cluster.describe()
            );
            self.cluster.pass(Duration::from_millis(50));
        }
    }
}
