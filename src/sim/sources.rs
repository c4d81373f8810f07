//! Schedules of a source: two nodes share its store and take its lock in turn, and two consumers follow
//! it from a third. The store fails at any call, before or after that has taken effect.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use super::counter::{CounterSink, Store, payload};
use crate::source::{Opened, Page, Source};
use crate::{Event, Fault, Seq};

const STEPS: u32 = 3000;
const NODES: usize = 3;
const LINKS: [(usize, usize); 2] = [(2, 0), (1, 2)];
const CONSUMERS: [&str; 2] = ["pooled", "inline"];

pub const WANTED: &[&str] = &["takeover", "failed call", "lost lock", "crash"];

/// The store that both nodes reach.
struct Database {
    /// The last op that has been inserted, numbered, and dropped.
    inserted: u64,
    numbered: u64,
    trimmed: u64,
    state: Vec<u8>,
    /// The node that holds the lock, and how to wake it.
    holder: Option<(usize, Waker)>,
    /// How many calls in a thousand fail.
    failure_rate: u32,
    rng: fastrand::Rng,
}

struct SimSource {
    database: Arc<Mutex<Database>>,
    node: usize,
}

impl SimSource {
    fn call<T>(&self, effect: impl FnOnce(&mut Database) -> Result<T, Fault>) -> Result<T, Fault> {
        let database = &mut *self.database.lock();
        if database.holder.as_ref().is_none_or(|(node, _)| *node != self.node) {
            return Err("the lock is lost".into());
        }
        let fails = database.rng.u32(..1000) < database.failure_rate;
        if fails && database.rng.bool() {
            return Err("the call is lost".into());
        }
        effect(database)
            .and_then(|result| if fails { Err("the reply is lost".into()) } else { Ok(result) })
    }
}

impl Source for SimSource {
    fn open(&mut self, _: &str, waker: Waker) -> Result<Option<Opened>, Fault> {
        if self.database.lock().holder.get_or_insert((self.node, waker)).0 != self.node {
            return Ok(None);
        }
        self.call(|database| Ok(Some(Opened::new(database.state.clone(), Seq(database.numbered)))))
    }

    fn advance(&mut self) -> Result<Seq, Fault> {
        self.call(|database| {
            database.numbered = database.inserted;
            Ok(Seq(database.numbered))
        })
    }

    fn read(&mut self, after: Seq, page: &mut Page<'_>) -> Result<(), Fault> {
        self.call(|database| {
            assert!(after.0 >= database.trimmed, "an op was trimmed while it was needed");
            let last = database.numbered.min(after.0 + database.rng.u64(1..20));
            (after.0 + 1..=last).try_for_each(|seq| page.push(&payload(seq)).map(drop))
        })
    }

    fn save(&mut self, state: &[u8]) -> Result<bool, Fault> {
        self.call(|database| {
            let is_busy = database.rng.u32(..1000) < database.failure_rate;
            if !is_busy {
                database.state = state.into();
            }
            Ok(!is_busy)
        })
    }

    fn trim(&mut self, freed: Seq) -> Result<Seq, Fault> {
        self.call(|database| {
            database.trimmed = database.trimmed.max(freed.0);
            Ok(Seq(database.trimmed))
        })
    }

    fn close(&mut self) {
        self.database.lock().holder.take_if(|(node, _)| *node == self.node);
    }
}

struct World {
    cluster: Cluster,
    database: Arc<Mutex<Database>>,
    stores: [Arc<Mutex<Store>>; 2],
    last_server: Option<usize>,
}

pub fn run(seed: u64) -> Coverage {
    let mut rng = fastrand::Rng::with_seed(seed);
    let database = Database {
        inserted: 0,
        numbered: 0,
        trimmed: 0,
        state: Vec::new(),
        holder: None,
        failure_rate: [0, 10, 50][rng.usize(..3)],
        rng: rng.fork(),
    };
    let database = Arc::new(Mutex::new(database));
    World {
        cluster: Cluster::new(NODES, rng),
        database,
        stores: Default::default(),
        last_server: None,
    }
    .run()
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [0, 4, 15][self.cluster.rng.usize(..3)];
        for _ in 0..STEPS {
            let node = self.cluster.any_node();
            match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0 | 1) => {
                    self.cluster.crash(node);
                    self.database.lock().holder.take_if(|(holder, _)| *holder == node);
                    self.cluster.count(node, "crash");
                }
                (true, 2 | 3) => {
                    self.database.lock().holder = None;
                    self.cluster.count(node, "lost lock");
                }
                (true, 4) => self.cluster.freeze(node, Duration::from_millis(700)),
                (true, _) => self.cluster.disturb(),
                (false, 0) => {
                    self.boot(node);
                    self.insert();
                }
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }
        self.cluster.end_faults();
        self.database.lock().failure_rate = 0;
        self.insert();
        self.settle();
        self.cluster.finish()
    }

    /// Only some inserts wake the source, so the others are found by polling.
    fn insert(&mut self) {
        let mut database = self.database.lock();
        database.inserted += self.cluster.rng.u64(1..4);
        database
            .holder
            .iter()
            .filter(|_| self.cluster.rng.bool())
            .for_each(|(_, waker)| waker.wake_by_ref());
    }

    fn boot(&mut self, number: usize) {
        if self.cluster.processes[number].is_some() {
            return;
        }
        let mut process = self.cluster.start(number, &LINKS);
        let node = &process.node;
        if number == 2 {
            let builders =
                [node.consumer(CONSUMERS[0]), node.consumer(CONSUMERS[1]).inline().window(1)];
            for (builder, store) in builders.into_iter().zip(&self.stores) {
                process.consumers.push(builder.run(CounterSink::new(store, false)).unwrap());
            }
        } else {
            let builder =
                CONSUMERS.iter().fold(node.source("p"), |it, name| it.expect_consumer(name));
            builder.run(SimSource { database: self.database.clone(), node: number }).unwrap();
        }
        self.cluster.processes[number] = Some(process);
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            match &event {
                Event::SourceUp { .. }
                    if self.last_server.replace(node).is_some_and(|last| last != node) =>
                {
                    self.cluster.count(node, "takeover");
                }
                Event::SourceDown { failure: Some(failure), .. } => {
                    assert!(!failure.is_panic(), "{event}");
                    self.cluster.count(node, "failed call");
                }
                Event::Halted { .. } | Event::ProducerStopped { .. } => panic!("{event}"),
                _ => {}
            }
        }
    }

    /// Runs without faults until both consumers have every op, and the store has dropped them all.
    fn settle(&mut self) {
        let deadline = self.cluster.elapsed + Duration::from_secs(120);
        loop {
            (0..NODES).for_each(|node| self.boot(node));
            while self.cluster.round() {}
            (0..NODES).for_each(|node| self.take_events(node));
            let Database { inserted, trimmed, .. } = *self.database.lock();
            let reached = self.stores.each_ref().map(|store| store.lock().seq("p"));
            assert!(
                reached.iter().all(|&seq| seq >= trimmed),
                "an op was trimmed before it was stored"
            );
            if trimmed == inserted {
                return;
            }
            assert!(
                self.cluster.elapsed < deadline,
                "{reached:?} of {inserted}\n{}",
                self.cluster.describe()
            );
            self.cluster.pass(Duration::from_millis(50));
        }
    }
}
