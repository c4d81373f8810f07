//! Schedules of a chain: an origin, a relay that starts late, a second relay, and a far consumer.
//!
//! The far consumer wants everything from op 1, which the relays never had, and it may be lapped.
//! So it lives on snapshots, which the second relay makes at the end of its copy.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use super::counter::{CounterSink, Store, payload, snapshot};
use super::process::Process;
use crate::context::Storage;
use crate::{Error, Event, KIB, Retention, Seq, Start};

const STEPS: u32 = 3000;
const NODES: usize = 4;
const LINKS: [(usize, usize); 3] = [(1, 0), (1, 2), (3, 2)];
const RING: u64 = 4 * KIB;

pub const WANTED: &[&str] =
    &["late relay", "snapshot across a relay", "second snapshot", "crash", "power loss"];

struct World {
    cluster: Cluster,
    /// Of the consumers on the origin's node, on the second relay's, and at the far end.
    near: Arc<Mutex<Store>>,
    mirror: Arc<Mutex<Store>>,
    far: Arc<Mutex<Store>>,
    relay_start: Start,
    far_retention: Retention,
    has_relays: bool,
}

pub fn run(seed: u64) -> Coverage {
    let mut rng = fastrand::Rng::with_seed(seed);
    let world = World {
        near: Arc::default(),
        mirror: Arc::default(),
        far: Arc::default(),
        relay_start: [Start::Latest, Start::Earliest][rng.usize(..2)],
        far_retention: [Retention::Required, Retention::Observer, Retention::UntilLag(9)]
            [rng.usize(..3)],
        has_relays: false,
        cluster: Cluster::new(NODES, rng),
    };
    world.run()
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [0, 4, 15][self.cluster.rng.usize(..3)];
        for step in 0..STEPS {
            self.has_relays = step >= STEPS / 4;
            let node = self.cluster.any_node();
            match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0 | 1) => {
                    self.cluster.crash(node);
                    self.cluster.count(node, "crash");
                }
                (true, 2) => self.cluster.cut_power(node, true),
                (true, 3 | 4) => self.cluster.freeze(node, Duration::from_millis(700)),
                (true, _) => self.cluster.disturb(),
                (false, 0) => {
                    self.boot(node);
                    self.append();
                }
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }
        self.cluster.end_faults();
        self.settle();
        // With the far consumer away, the chain laps it unless it is required.
        self.cluster.wires.lock().partitions.insert((2, 3));
        for _ in 0..20 {
            (0..10).for_each(|_| self.append());
            while self.cluster.round() {}
            self.cluster.pass(Duration::from_millis(60));
        }
        self.cluster.end_faults();
        self.settle();
        let restores = self.far.lock().restores;
        let seen = [
            ("late relay", self.mirror.lock().has_started_late),
            ("snapshot across a relay", restores > 0),
            ("second snapshot", restores > 1),
        ];
        seen.into_iter()
            .filter(|(_, is_seen)| *is_seen)
            .for_each(|(what, _)| self.cluster.count(2, what));
        self.cluster.finish()
    }

    fn boot(&mut self, node: usize) {
        if self.cluster.processes[node].is_some() || node == 1 && !self.has_relays {
            return;
        }
        let mut process = self.cluster.start(node, &LINKS);
        let outcome = self.set_up(&mut process);
        self.cluster.processes[node] = Some(process);
        // The disk may be set to fail.
        if outcome.is_err() {
            self.cluster.crash(node);
        }
    }

    fn set_up(&self, process: &mut Process) -> Result<(), Error> {
        let node = &process.node;
        let consumer = match process.number {
            0 => {
                let mut ring = process.host.open_ring("p".as_ref(), RING)?;
                ring.expect_consumer("near")?;
                process.producers.push(node.producer("p", ring)?);
                node.consumer("near").run(CounterSink::new(&self.near, false))?
            }
            1 => node.relay("r1").start(self.relay_start).expect_consumer("r2").run("r1", RING)?,
            2 => {
                let own = Arc::new(node.lend());
                let relay = node.relay("r2").expect_consumer("mirror").setup(move |_, ring| {
                    let own = Arc::downgrade(&own);
                    ring.offer_snapshots(move || {
                        let status = own.upgrade().ok_or("the relay has stopped")?.status();
                        let seq = status.producers.first().ok_or("it has no copy")?.synced;
                        Ok((Seq(seq), Cursor::new(snapshot(seq))))
                    });
                });
                process.consumers.push(relay.run("r2", RING)?);
                let mirror = node.consumer("mirror").start(Start::Earliest);
                mirror.run(CounterSink::new(&self.mirror, true))?
            }
            _ => {
                let far = node.consumer("far").retention(self.far_retention).accept_snapshots();
                far.run(CounterSink::new(&self.far, false))?
            }
        };
        process.consumers.push(consumer);
        Ok(())
    }

    /// The ring may be full, or have stopped.
    fn append(&mut self) {
        for producer in
            self.cluster.processes[0].iter_mut().flat_map(|process| &mut process.producers)
        {
            let _ = producer.append(&payload(producer.appended().0 + 1));
        }
    }

    /// A late relay reports a gap to each consumer that asks it for earlier ops, so that is no failure.
    /// A consumer that does halt keeps the schedule from settling.
    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            if let Event::ProducerStopped { .. } = event {
                self.cluster.crash(node);
            }
        }
    }

    /// Runs without faults until every consumer has the origin's last op.
    fn settle(&mut self) {
        let deadline = self.cluster.elapsed + Duration::from_secs(120);
        loop {
            (0..NODES).for_each(|node| self.boot(node));
            while self.cluster.round() {}
            (0..NODES).for_each(|node| self.take_events(node));
            let last =
                self.cluster.processes[0].as_ref().map(|origin| origin.producers[0].appended().0);
            let reached =
                [&self.near, &self.mirror, &self.far].map(|store| Some(store.lock().seq("p")));
            if reached == [last; 3] {
                return;
            }
            assert!(self.cluster.elapsed < deadline, "{reached:?}\n{}", self.cluster.describe());
            self.cluster.pass(Duration::from_millis(50));
        }
    }
}
