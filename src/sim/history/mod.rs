//! Schedules with one producer whose history is put to the test: power losses under each release
//! mode, abandoned tails, restored backups, live clones and promotion.
//!
//! No store may ever mix two branches. A fork or a gap may be met only where the schedule has done
//! something that allows it, and once the faults stop an operator brings everybody to one history.

mod ledger;
mod plan;
mod roles;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::ledger::{Ledger, Store};
use self::plan::{Mode, Plan, Upheaval};
use self::roles::{NodeState, Role, ring_dir};
use super::cluster::{Cluster, Coverage};
use crate::base::time::Now;
use crate::context::Storage;
use crate::log::tests::{Fault, Volume};
use crate::{Cause, Epoch, Error, Event, Followed, OnFork, Position, RingError, Seq, Stopped};

const STEPS: u32 = 3000;

pub const WANTED: &[&str] = &[
    "hand-back",
    "abandon",
    "power loss",
    "volume loss",
    "power loss while opening",
    "clock step",
    "stopped ring",
    "restore",
    "clone",
    "promotion",
    "superseded",
    "demotion",
    "fork resolved",
    "copy cut back",
    "operator's ruling",
];

struct World {
    plan: Plan,
    cluster: Cluster,
    ledger: Arc<Mutex<Ledger>>,
    nodes: Vec<NodeState>,
    /// The node whose history is to win.
    origin: usize,
    backup: Option<Volume>,
    /// Whether anything has happened that may leave a consumer on a losing branch.
    may_fork: bool,
    is_settling: bool,
}

pub fn run(seed: u64) -> Coverage {
    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = Plan::new(&mut rng);
    let mut ledger = Ledger::default();
    (ledger.rng, ledger.failure_rate) = (rng.fork(), plan.fault_rate / 5);
    ledger.stores.resize_with(plan.nodes, Store::default);
    let nodes = Vec::from_iter((0..plan.nodes).map(|node| {
        let role = match node {
            0 => Role::Origin(0),
            _ if plan.relays.contains(&node) => Role::Relay,
            _ if plan.consumers.contains(&node) => Role::Consumer,
            _ => Role::Idle,
        };
        NodeState {
            role,
            epoch: Epoch::default(),
            has_lost_power: false,
            loaded: Position::START,
            gaps: 0,
        }
    }));
    let (cluster, ledger) = (Cluster::new(plan.nodes, rng), Arc::new(Mutex::new(ledger)));
    World {
        plan,
        cluster,
        ledger,
        nodes,
        origin: 0,
        backup: None,
        may_fork: false,
        is_settling: false,
    }
    .run()
}

impl World {
    fn run(mut self) -> Coverage {
        self.cluster.trace(format_args!("{:?}", self.plan));
        for _ in 0..STEPS {
            let node =
                if self.cluster.rng.u8(..4) == 0 { self.origin } else { self.cluster.any_node() };
            let may_fail = node == 0 || !self.plan.spares_others;
            match (self.cluster.rng.u32(..1000) < self.plan.fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0) if may_fail => self.crash(node),
                (true, 1..=3) if may_fail => self.cut_power(node),
                (true, 4 | 5) => self.upheave(),
                (true, _) => self.cluster.disturb(),
                (false, 0 | 1) => {
                    if self.cluster.processes[node].is_none() && self.cluster.rng.u8(..8) == 0 {
                        self.cluster.hosts[node]
                            .set_fault(Some((self.cluster.rng.u32(..3), Fault::Interrupted)));
                    }
                    self.attend(node);
                    self.mend(node);
                    self.append(node);
                }
                (false, _) => self.cluster.step(node),
            }
            self.take_events(node);
        }

        self.cluster.end_faults();
        (self.ledger.lock().failure_rate, self.is_settling) = (0, true);
        self.choose_a_winner();
        self.settle();
        // A second round shows that the rings have been freed, and that paths have been found again.
        for _ in 0..3 {
            (0..20).for_each(|_| self.append(self.origin));
            self.settle();
        }
        self.cluster.finish()
    }

    fn attend(&mut self, node: usize) {
        self.boot(node);
        self.open(node);
    }

    fn boot(&mut self, node: usize) {
        if self.cluster.processes[node].is_some() || self.nodes[node].role == Role::Idle {
            return;
        }
        let mut process = self.cluster.start(node, &self.plan.links);
        let outcome = match self.nodes[node].role {
            Role::Origin(term) => {
                roles::recover(&mut process, &self.plan, &mut self.nodes[node], term)
            }
            Role::Relay => roles::run_relay(&mut process, &self.plan, &self.nodes),
            _ => roles::run_consumer(
                &mut process,
                &self.plan,
                &mut self.nodes[node],
                &self.ledger,
                &mut self.cluster.rng,
            ),
        };
        self.cluster.processes[node] = Some(process);
        self.survive(node, outcome);
    }

    fn survive(&mut self, node: usize, outcome: Result<(), Error>) {
        match outcome {
            Ok(()) => {}
            Err(Error::Stopped(Stopped::Superseded(_))) => self.superseded(node),
            Err(
                Error::Ring(RingError::Io { .. })
                | Error::Stopped(Stopped::SyncFailed(_))
                | Error::Sink(_),
            ) => {
                self.nodes[node].has_lost_power = true;
                if self.cluster.rng.bool() || self.plan.spares_others && node != 0 {
                    return self.crash(node);
                }
                self.cut_power(node);
                self.cluster.count(node, "power loss while opening");
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// Opens the producer if its recovery is over, or if this schedule gives up on silent consumers.
    fn open(&mut self, node: usize) {
        let (Role::Origin(term), Some(process)) =
            (self.nodes[node].role, &mut self.cluster.processes[node])
        else {
            return;
        };
        let abandons = self.plan.upheaval == Upheaval::Abandon && self.cluster.rng.u8(..4) == 0;
        let Some(recovery) =
            process.recovery.take_if(|recovery| abandons || recovery.silent().is_empty())
        else {
            return;
        };
        let is_abandoned = !recovery.silent().is_empty();
        self.cluster.pass(Duration::from_micros(1));
        let parent = self.nodes[node].epoch;
        let epoch = Epoch { term, ..parent.next(Now::read().wall_us) };
        if is_abandoned {
            self.may_fork = true;
            self.cluster.count(node, "abandon");
        }
        let outcome = recovery.abandon().map(|producer| {
            self.cluster.trace(format_args!(
                "n{node} opens epoch {epoch} after op {}",
                producer.appended()
            ));
            if producer.handed_back().is_some() {
                self.cluster.count(node, "hand-back");
            }
            if matches!(self.plan.upheaval, Upheaval::None) {
                let head = Position { epoch: parent, seq: producer.appended() };
                roles::check_nothing_received_is_lost(&self.cluster, &self.plan, &self.nodes, head);
            }
            (self.nodes[node].epoch, self.nodes[node].has_lost_power) = (epoch, false);
            self.cluster.processes[node].as_mut().unwrap().producers.push(producer);
        });
        // A superseded ring is refused before it writes an epoch. After any other failure it may have one.
        if !matches!(outcome, Err(Error::Stopped(Stopped::Superseded(_)))) {
            self.ledger.lock().opened(epoch, parent);
        }
        self.survive(node, outcome);
    }

    fn append(&mut self, node: usize) {
        if let Some(process) = &mut self.cluster.processes[node] {
            roles::append(
                process,
                self.nodes[node].epoch,
                &mut self.ledger.lock(),
                &mut self.cluster.rng,
            );
        }
    }

    /// A consumer that dies takes with it the tail that it held. A standby keeps that in its copy.
    fn crash(&mut self, node: usize) {
        self.may_fork |= self.plan.mode == Mode::Eager && self.nodes[node].role == Role::Consumer;
        self.cluster.crash(node);
    }

    fn cut_power(&mut self, node: usize) {
        self.may_fork |= self.plan.mode != Mode::Synced
            && self.nodes[node].role == Role::Relay
            && !self.plan.spares_others;
        self.crash(node);
        let is_reboot = self.cluster.rng.bool();
        self.cluster.cut_power(node, is_reboot);
        self.nodes[node].has_lost_power = true;
        let store = &mut self.ledger.lock().stores[node];
        store.committed = store.synced.clone();
    }

    fn upheave(&mut self) {
        let copy = self.cluster.hosts[0].volumes.lock().get(&ring_dir()).map(Volume::copy);
        let clone = self.plan.nodes - 1;
        match self.plan.upheaval {
            Upheaval::Restore => match self.backup.take() {
                None => self.backup = copy,
                Some(backup) => self.replace_ring(0, backup, "restore"),
            },
            Upheaval::Clone => {
                copy.into_iter().for_each(|copy| self.replace_ring(clone, copy, "clone"))
            }
            Upheaval::Promote if self.origin == 0 => self.promote(),
            _ => {}
        }
    }

    fn replace_ring(&mut self, node: usize, volume: Volume, what: &'static str) {
        self.cluster.crash(node);
        self.cluster.hosts[node].volumes.lock().insert(ring_dir(), volume);
        (self.nodes[node].role, self.nodes[node].has_lost_power, self.may_fork) =
            (Role::Origin(0), true, true);
        self.cluster.count(node, what);
    }

    /// The old origin may well be alive. With one standby, no consumer may fork even so.
    fn promote(&mut self) {
        let node = self.cluster.rng.usize(self.plan.relays.clone());
        self.cluster.crash(node);
        let mut ring = self.cluster.hosts[node].open_ring(&ring_dir(), self.plan.ring_len).unwrap();
        if ring.promote(1).is_ok() {
            (self.nodes[node].role, self.origin) = (Role::Origin(1), node);
            self.may_fork |= self.plan.mode != Mode::Replicated(1) || node != 1;
            self.cluster.count(node, "promotion");
        }
    }

    /// The old origin of a promotion rejoins as a relay. Any other just stops.
    fn superseded(&mut self, node: usize) {
        self.cluster.count(node, "superseded");
        assert!(self.may_fork || node != self.origin, "the one origin is superseded");
        self.cluster.crash(node);
        if self.plan.upheaval == Upheaval::Promote
            && node != self.origin
            && (self.is_settling || self.cluster.rng.bool())
        {
            let mut ring =
                self.cluster.hosts[node].open_ring(&ring_dir(), self.plan.ring_len).unwrap();
            if ring.demote().is_err() {
                self.cluster.hosts[node].volumes.lock().clear();
            }
            self.nodes[node].role = Role::Relay;
            self.cluster.count(node, "demotion");
        }
    }

    /// Stops any clone, has the origin win, and has relays forget one that was promoted.
    fn choose_a_winner(&mut self) {
        if matches!(self.plan.upheaval, Upheaval::Restore | Upheaval::Clone) {
            self.cluster.pass(Duration::from_secs(3600));
            self.nodes[self.plan.nodes - 1].role = Role::Idle;
            [0, self.plan.nodes - 1].into_iter().for_each(|node| self.cluster.crash(node));
            if self.cluster.hosts[0]
                .open_ring(&ring_dir(), self.plan.ring_len)
                .unwrap()
                .promote(1)
                .is_ok()
            {
                self.nodes[0].role = Role::Origin(1);
            }
        }
        // After an upheaval a restart also has everybody tell of any gap again.
        let others = (0..self.plan.nodes).filter(|&other| {
            self.may_fork && other != self.origin
                || self.origin != 0 && self.nodes[other].role == Role::Relay
        });
        others.for_each(|other| self.cluster.crash(other));
    }

    fn take_events(&mut self, node: usize) {
        while let Some(event) = self.cluster.next_event(node) {
            let is_consumer = self.nodes[node].role == Role::Consumer;
            match event {
                Event::ProducerStopped { reason: Stopped::Superseded(_), .. } => {
                    self.superseded(node)
                }
                Event::ProducerStopped { reason: Stopped::SyncFailed(_), .. } => {
                    self.cluster.crash(node);
                    self.cluster.count(node, "stopped ring");
                }
                Event::ProducerStopped { .. } => panic!("{event}"),
                Event::Refused { reason, .. } if self.is_settling && reason.contains("gap") => {
                    self.mend_gap(node)
                }
                Event::Resolved { .. } => {
                    assert!(self.may_fork(node), "{event}");
                    self.cluster
                        .count(node, if is_consumer { "fork resolved" } else { "copy cut back" });
                }
                Event::Halted { consumer, halt } if consumer == self.plan.name(node) => {
                    let is_gap = matches!(halt.cause(), Cause::Gap { .. });
                    assert!(
                        is_gap || self.may_fork(node) && halt.cause().forked_at().is_some(),
                        "n{node}: {halt}"
                    );
                }
                _ => {}
            }
        }
    }

    /// After a promotion a relay may have what the standby lacked: the old origin does, at least.
    fn may_fork(&self, node: usize) -> bool {
        self.may_fork || self.nodes[node].role == Role::Relay && self.origin != 0
    }

    fn followed(&self, node: usize) -> Option<Followed> {
        self.cluster.processes[node].as_ref()?.consumers.first()?.producers().pop()
    }

    /// Does what the message of a halt tells an operator to.
    fn mend(&mut self, node: usize) {
        let Some(halt) = self.followed(node).and_then(|known| known.halt) else { return };
        let common = match halt.cause() {
            Cause::Gap { .. } => return self.mend_gap(node),
            Cause::Fork { .. } => None,
            _ if self.nodes[node].role == Role::Relay => None,
            // Only with one history left can the operator say what a store has in common with that.
            _ => {
                let is_on = |relay, head: Position| {
                    self.followed(relay).is_some_and(|known| {
                        self.ledger.lock().descends(head.epoch, known.progress.committed.epoch)
                            && known.halt.is_none()
                    })
                };
                let is_sole = |&head: &Position| {
                    self.is_settling
                        && (0..self.plan.nodes).all(|other| {
                            self.nodes[other].role != Role::Relay || is_on(other, head)
                        })
                };
                let Some(head) = self.head().filter(is_sole) else { return };
                Some(self.common(node, head))
            }
        };
        self.cluster.processes[node].as_ref().unwrap().consumers[0]
            .resolve("p", OnFork::RollBack, common)
            .unwrap();
        self.cluster.count(node, "operator's ruling");
    }

    /// The first time, the holder that has the ops may only have been out of reach.
    fn mend_gap(&mut self, node: usize) {
        self.nodes[node].gaps += u32::from(self.is_settling);
        self.crash(node);
        if self.nodes[node].gaps > 1 {
            assert!(self.may_fork(node), "n{node} has a gap");
            self.ledger.lock().stores[node] = Store::default();
            self.cluster.hosts[node].volumes.lock().clear();
            self.cluster.count(node, "emptied at a gap");
        }
    }

    fn head(&self) -> Option<Position> {
        let producer = self.cluster.processes[self.origin].as_ref()?.producers.first()?;
        Some(Position { epoch: self.nodes[self.origin].epoch, seq: producer.appended() })
    }

    fn common(&self, node: usize, head: Position) -> Seq {
        let ledger = self.ledger.lock();
        let pairs = ledger.path(head).into_iter().zip(&ledger.stores[node].committed.path);
        Seq(pairs.take_while(|(theirs, ours)| theirs == *ours).count() as u64)
    }

    /// Runs everything fairly, and lets time pass only when nothing else can happen.
    fn settle(&mut self) {
        let deadline = self.cluster.elapsed + Duration::from_secs(300);
        loop {
            (0..self.plan.nodes).for_each(|node| self.attend(node));
            let has_worked = self.cluster.round();
            (0..self.plan.nodes).for_each(|node| self.take_events(node));
            if !has_worked {
                let Some(owed) = self.unsettled() else { return };
                assert!(self.cluster.elapsed < deadline, "{owed}\n{}", self.cluster.describe());
                self.cluster.pass(Duration::from_millis(50));
                (0..self.plan.nodes).for_each(|node| self.mend(node));
                // A ring that was opened when it was full writes its epoch record with its first append.
                if self.cluster.elapsed + Duration::from_secs(280) > deadline
                    && self.cluster.rng.u8(..100) == 0
                {
                    self.append(self.origin);
                }
            }
        }
    }

    fn unsettled(&self) -> Option<String> {
        let Some(head) = self.head() else { return Some("the producer never opens".into()) };
        for (node, state) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|&(node, state)| node != self.origin && state.role != Role::Idle)
        {
            let durable = self.followed(node).map(|known| known.progress.durable);
            // An epoch record may be waiting for room.
            if durable.is_none_or(|durable| durable.seq != head.seq) {
                return Some(format!("n{node}, {:?}, never reaches {head}", state.role));
            }
            let ledger = self.ledger.lock();
            if state.role == Role::Consumer && ledger.stores[node].synced.path != ledger.path(head)
            {
                return Some(format!("c{node} stays on another branch"));
            }
        }
        let producer = &self.cluster.processes[self.origin].as_ref()?.producers[0];
        producer
            .consumers()
            .iter()
            .find(|known| known.pins_ring)
            .map(|known| format!("{} pins the ring", known.name))
    }
}
