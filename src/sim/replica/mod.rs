//! Schedules with a replica set of three or five members, whose machines, links, disks and arbiter all fail.
//!
//! Whatever is lost, no application may ever be told of two histories. Once the faults stop, the set
//! must go on by itself, unless the schedule has been one that may lose several disks at a time.

mod application;
mod arbiter;
mod checker;
mod copies;
mod deployment;
mod fences;
mod plan;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::application::{Appended, Application};
use self::arbiter::{SimArbiter, Store};
use self::checker::{Checker, WRITER_IDS, payload};
use self::copies::Copies;
use self::deployment::{Deployment, address};
use self::fences::Fences;
use self::plan::Plan;
use super::cluster::{Cluster, Coverage};
use crate::error::Remedy;
use crate::log::Standing;
use crate::log::tests::Volume;
use crate::replica::Set;
use crate::{Epoch, Error, Event, Until};

pub const WANTED: &[&str] = &[
    "takeover",
    "dropped op",
    "writer's op",
    "read",
    "refused read",
    "crash",
    "freeze",
    "one-way cut",
    "power loss",
    "power loss everywhere",
    "wiped disk",
    "restored backup",
    "snapshot",
    "handover",
    "member added",
    "member removed",
    "unknown outcome",
    "late change",
    "accepted loss",
    "flapping link",
];

struct World {
    plan: Plan,
    cluster: Cluster,
    arbiter: Arc<Mutex<Store>>,
    checker: Arc<Mutex<Checker>>,
    copies: Copies,
    fences: Fences,
    applications: Vec<Option<Application>>,
    /// The ops whose fate no member has been asked for, or none has known.
    undecided: Vec<Appended>,
    /// The nodes that have not been seen intact since they may have lost something.
    in_doubt: BTreeSet<usize>,
    /// A copy of a node's ring, and the opening that it was made in.
    backup: Option<(usize, Volume, Epoch)>,
    has_accepted_loss: bool,
}

pub fn run(seed: u64) -> Coverage {
    let mut rng = fastrand::Rng::with_seed(seed);
    let plan = Plan::draw(&mut rng);
    let mut store = Store::default();
    store.rng = rng.fork();
    store.failure_rate = [0, 5, 25][rng.usize(..3)];
    World {
        cluster: Cluster::new(plan.members + 2, rng),
        arbiter: Arc::new(Mutex::new(store)),
        checker: Arc::default(),
        copies: Copies::default(),
        fences: Fences::default(),
        applications: (0..=plan.members).map(|_| None).collect(),
        undecided: Vec::new(),
        in_doubt: (0..=plan.members).collect(),
        backup: None,
        has_accepted_loss: false,
        plan,
    }
    .run()
}

impl World {
    fn far(&self) -> usize {
        self.plan.far()
    }

    fn run(mut self) -> Coverage {
        self.cluster.trace(format_args!("{:?}", self.plan));
        for _ in 0..self.plan.steps {
            let node = self.cluster.any_node();
            if self.cluster.rng.u32(..1000) < self.plan.fault_rate {
                self.disturb(node);
            } else {
                self.step(node);
            }
            self.attend(node);
        }
        self.cluster.end_faults();
        self.arbiter.lock().failure_rate = 0;
        self.arbiter.lock().cut_off.clear();
        // More than a lap of the smaller ring shows that every member's is freed.
        self.settle(if self.plan.ring_len == 8 << 10 { 160 } else { 10 });
        match self.cluster.rng.u8(..8) {
            0 => self.flap(),
            1 => {
                self.wipe(0);
                self.settle(10);
            }
            _ => {}
        }
        let store = self.arbiter.lock();
        let seen = [
            ("unknown outcome", store.unknown_outcomes),
            ("late change", store.late_changes),
            ("snapshot", self.checker.lock().restores),
        ];
        seen.iter()
            .filter(|(_, count)| *count > 0)
            .for_each(|(what, _)| self.cluster.count(0, what));
        drop(store);
        self.applications.clear();
        self.cluster.finish()
    }

    fn step(&mut self, node: usize) {
        match self.cluster.rng.u8(..40) {
            0..=2 => self.boot(node),
            3 => (0..self.far()).for_each(|node| _ = self.append(node)),
            4 => self.write(),
            5 => self
                .applications
                .iter_mut()
                .flatten()
                .for_each(|it| it.begin_read(&self.checker.lock())),
            6 if self.cluster.rng.u8(..8) == 0 => _ = self.arbiter.lock().cut_off.remove(&node),
            7 if self.cluster.rng.u8(..8) == 0 => self.arbiter.lock().deliver_one(),
            // A takeover takes many steps in turn, and would seldom end between two faults without this.
            8..=11 => {
                (0..=self.far()).for_each(|node| (0..3).for_each(|_| self.cluster.step(node)))
            }
            _ => self.cluster.step(node),
        }
    }

    fn leader(&self) -> Option<usize> {
        self.arbiter.lock().record()?.leader?[1..].parse().ok()
    }

    fn disturb(&mut self, node: usize) {
        let node = self.leader().filter(|_| self.cluster.rng.bool()).unwrap_or(node);
        let other = self.cluster.any_node();
        match self.cluster.rng.u8(..24) {
            0..=3 => {
                self.lose_state(node);
                self.cluster.count(node, "crash");
            }
            4 | 5 => self.cluster.freeze(node, Duration::from_secs(3)),
            6 | 7 => self.lose_storage(node),
            8 if self.plan.counts_synced || self.plan.is_harsh => {
                (0..self.far()).for_each(|node| self.cut_power(node));
                self.cluster.count(node, "power loss everywhere");
            }
            9 => {
                self.cluster.wires.lock().one_way_cuts.insert((node, other));
                self.cluster.count(node, "one-way cut");
            }
            10 => {
                let cuts = (0..self.far()).flat_map(|other| [(node, other), (other, node)]);
                self.cluster.wires.lock().one_way_cuts.extend(cuts);
                self.cluster.count(node, "isolation");
            }
            11 | 12 => {
                let mut wires = self.cluster.wires.lock();
                wires.one_way_cuts.clear();
                wires.partitions.clear();
            }
            13 => self.arbiter.lock().cut_off.extend([node, other]),
            14 | 15 => self.operate(node, other),
            _ => self.cluster.disturb(),
        }
    }

    fn operator(&self) -> Set {
        Set::new("p", SimArbiter { store: self.arbiter.clone(), node: None }).unwrap()
    }

    fn operate(&mut self, node: usize, other: usize) {
        let Some(record) = self.arbiter.lock().record() else { return };
        let staying = record.members.iter().filter(|member| !member.is_leaving).count();
        let (name, other_name) = (format!("n{node}"), format!("n{other}"));
        let absent = (0..self.far()).find(|node| !record.is_staying(&format!("n{node}")));
        match (self.cluster.rng.u8(..3), absent) {
            (0, Some(absent)) => {
                self.operator().add_member(&format!("n{absent}"), &address(absent)).unwrap();
                self.cluster.count(absent, "member added");
            }
            (1, _)
                if staying > 3 && node >= self.plan.local_consumers && record.is_staying(&name) =>
            {
                self.operator().remove_member(&name).unwrap();
                self.cluster.count(node, "member removed");
            }
            _ if record.is_staying(&other_name) => {
                self.operator().set_successor(Some(&other_name)).unwrap();
                self.cluster.count(other, "handover");
            }
            _ => {}
        }
    }

    fn crash(&mut self, node: usize) {
        self.applications.get_mut(node).map(Option::take);
        self.cluster.crash(node);
    }

    fn cut_power(&mut self, node: usize) {
        self.crash(node);
        let is_reboot = self.cluster.rng.bool();
        self.cluster.cut_power(node, is_reboot);
        if !self.plan.counts_synced {
            self.in_doubt.insert(node);
        }
    }

    fn lose_storage(&mut self, node: usize) {
        let Some(record) = self.arbiter.lock().record().filter(|_| node != self.far()) else {
            return;
        };
        let is_member = |node: usize| record.member(&format!("n{node}")).is_some();
        if !self.plan.is_harsh
            && self.in_doubt.iter().any(|&other| other != node && is_member(other))
        {
            return;
        }
        match (self.cluster.rng.u8(..4), self.backup.take_if(|(owner, ..)| *owner == node)) {
            // With synced copies, only the arbiter can tell a backup from a ring whose power has failed.
            (_, Some((_, backup, opening)))
                if !self.plan.counts_synced
                    || record
                        .member(&format!("n{node}"))
                        .is_some_and(|own| own.opening > opening) =>
            {
                self.cut_power(node);
                self.cluster.hosts[node].volumes.lock().insert("p".into(), backup);
                self.in_doubt.insert(node);
                self.cluster.count(node, "restored backup");
            }
            (0, _) => self.wipe(node),
            (1, _) => {
                let copy =
                    self.cluster.hosts[node].volumes.lock().values().next().map(Volume::copy);
                let opening = self.applications[node].as_ref().map(|it| it.replica.log().opening());
                self.backup = copy.zip(opening).map(|(copy, opening)| (node, copy, opening));
            }
            _ => self.cut_power(node),
        }
    }

    fn wipe(&mut self, node: usize) {
        self.lose_state(node);
        self.cluster.hosts[node].volumes.lock().clear();
        self.in_doubt.insert(node);
        self.cluster.count(node, "wiped disk");
    }

    /// A crash, in which a consumer that can be rebuilt loses all that it has.
    fn lose_state(&mut self, node: usize) {
        self.crash(node);
        if self.plan.has_snapshots && node != self.far() && !self.has_accepted_loss {
            self.checker.lock().stores.remove(&node);
        }
    }

    fn boot(&mut self, node: usize) {
        if self.cluster.processes[node].is_none() {
            let links = Vec::from_iter((0..self.far()).map(|member| (self.far(), member)));
            let mut process = self.cluster.start(node, &links);
            let deployment = Deployment {
                plan: &self.plan,
                arbiter: &self.arbiter,
                checker: &self.checker,
                has_accepted_loss: self.has_accepted_loss,
                is_inline: self.cluster.rng.bool(),
            };
            let outcome = deployment.set_up(&mut process, self.applications.get_mut(node));
            self.cluster.processes[node] = Some(process);
            // The disk may be set to fail.
            if let Err(error) = outcome {
                assert!(
                    matches!(error, Error::Ring(crate::RingError::Io { .. }) | Error::Stopped(_)),
                    "{error}"
                );
                self.crash(node);
            }
        }
    }

    /// Returns how many ops it has appended.
    fn append(&mut self, node: usize) -> usize {
        let count = [1, 1, 3][self.cluster.rng.usize(..3)];
        let Some(application) = &mut self.applications[node] else { return 0 };
        let ops = application.append(count, &mut self.checker.lock());
        self.undecided.extend(&ops);
        ops.len()
    }

    fn write(&mut self) {
        let far = self.far();
        for writer in self.cluster.processes[far].iter_mut().flat_map(|it| &mut it.producers) {
            if writer.append(&payload(WRITER_IDS + writer.appended().0 + 1)).is_ok() {
                self.cluster.coverage.count("writer's op");
            }
        }
    }

    /// Takes what a node has to tell.
    fn attend(&mut self, node: usize) {
        self.copies.check(&self.applications, &self.arbiter.lock());
        self.fences.check(&self.applications, &self.arbiter.lock());
        if let Some(Some(application)) = self.applications.get_mut(node) {
            let (checker, coverage) = (&mut *self.checker.lock(), &mut self.cluster.coverage);
            application.listen(checker, coverage);
            if self.cluster.rng.u8(..16) == 0 {
                self.undecided.retain(|op| !op.check_fate(&application.replica, checker, coverage));
            }
            let log = application.replica.log();
            if log.standing() == Standing::Intact && log.vouch().is_some() {
                self.in_doubt.remove(&node);
            }
        }
        while let Some(event) = self.cluster.next_event(node) {
            match event {
                Event::NewLeader { term: 2.., .. } => self.cluster.count(node, "takeover"),
                Event::ProducerStopped { .. } => self.crash(node),
                Event::Halted { ref halt, .. } if halt.cause().forked_at().is_some() => {
                    panic!("{event}")
                }
                _ => {}
            }
        }
    }

    /// Runs without faults until so many more ops have been appended, and have reached everybody.
    fn settle(&mut self, mut ops: usize) {
        let deadline = self.cluster.elapsed + Duration::from_secs(120);
        loop {
            (0..=self.far()).for_each(|node| self.boot(node));
            while self.cluster.round() {}
            (0..=self.far()).for_each(|node| self.attend(node));
            self.accept_loss_if_needed();
            (0..ops.min(3)).for_each(|_| self.write());
            for node in (0..self.far()).cycle().take(if ops > 0 { 8 * self.far() } else { 0 }) {
                ops = ops.saturating_sub(self.append(node));
            }
            let Some(owed) = (ops > 0).then(|| "appends fail".into()).or_else(|| self.unsettled())
            else {
                return;
            };
            assert!(self.cluster.elapsed < deadline, "{owed}\n{}", self.describe());
            self.cluster.pass(Duration::from_millis(100));
        }
    }

    /// A standby's links with the leader fail in either direction, time and again, and the clock steps.
    fn flap(&mut self) {
        let before = self.arbiter.lock().record().unwrap();
        let leader = self.leader().unwrap();
        let standby = before.quorum.standbys.first().unwrap()[1..].parse().unwrap();
        for cut in [(leader, standby), (standby, leader)].repeat(2) {
            self.cluster.wires.lock().one_way_cuts = [cut].into();
            self.cluster.lag = Duration::from_secs(self.cluster.rng.u64(..100));
            for _ in 0..self.cluster.rng.u8(1..20) {
                self.cluster.pass(Duration::from_millis(250));
                while self.cluster.round() {}
            }
        }
        assert_eq!(
            self.arbiter.lock().record().unwrap().term,
            before.term,
            "the leader has flapped"
        );
        self.cluster.count(standby, "flapping link");
    }

    fn accept_loss_if_needed(&mut self) {
        // Until every member answers, the set may only be waiting for one that is intact.
        let is_stuck = |application: &Application| {
            let problems = application.replica.status().problems;
            problems.iter().any(|problem| {
                problem.remedy == Some(Remedy::AcceptLoss) && !problem.detail.contains("Bring back")
            })
        };
        if self.applications.iter().flatten().any(is_stuck) {
            assert!(self.plan.is_harsh, "it has not recovered by itself\n{}", self.describe());
            (0..=self.far()).for_each(|node| self.crash(node));
            self.checker.lock().forget_everything();
            self.undecided.clear();
            self.has_accepted_loss = true;
            self.operator().accept_loss().unwrap();
            self.cluster.count(0, "accepted loss");
        }
    }

    fn unsettled(&mut self) -> Option<String> {
        let record = self.arbiter.lock().record().expect("ops have been appended");
        let leader = self.applications[self.leader()?].as_ref().map(|it| &it.replica);
        let Some(leader) = leader.filter(|_| record.is_active) else {
            return Some("nobody leads".into());
        };
        let (head, checker) = (leader.log().head(), &mut *self.checker.lock());
        self.undecided.retain(|op| !op.check_fate(leader, checker, &mut self.cluster.coverage));
        let lags = |node: &usize| {
            let is_member = record.member(&format!("n{node}")).is_some();
            is_member
                && self.applications[*node]
                    .as_ref()
                    .is_none_or(|it| it.replica.log().released() != head)
        };
        let is_settled = record.quorum.standbys.len() + 1 == record.members.len()
            && record.quorum.acks == record.wanted_acks()
            && record.members.iter().all(|member| !member.is_leaving)
            && record.successor.is_none();
        let behind = checker.stores.iter().find(|(_, store)| store.position("p") != head);
        let writer =
            self.cluster.processes[self.far()].as_ref().and_then(|it| it.producers.first());
        let is_unwritten = writer.is_some_and(|writer| {
            behind.is_none() && checker.count_writes() != writer.appended().0
                || writer.wait(writer.appended(), Until::Durable, Duration::ZERO).is_err()
        });
        let owed = [
            is_unwritten.then(|| "the writer's ops never all get into the set".into()),
            (!is_settled).then(|| "the standbys are not the members".into()),
            (0..self.far()).find(lags).map(|node| format!("n{node} never releases {head}")),
            behind.map(|(node, _)| format!("the consumer on n{node} never reaches {head}")),
            self.undecided.first().map(|op| format!("the fate of {op:?} is never known")),
        ];
        owed.into_iter().flatten().next()
    }

    fn describe(&self) -> String {
        let mut text = format!("{:?}\n", self.arbiter.lock().record());
        for (node, application) in self.applications.iter().enumerate() {
            text.extend(application.as_ref().map(|it| format!("n{node}: {}\n", it.describe())));
        }
        text + &self.cluster.describe()
    }
}
