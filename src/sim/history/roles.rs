//! Starts what a node runs, and opens the producer as an application would.

use std::path::PathBuf;
use std::time::Duration;

use super::World;
use super::ledger::PathSink;
use super::plan::{Mode, Upheaval};
use crate::base::time::Now;
use crate::context::Storage;
use crate::sim::process::Process;
use crate::{
    AppendError, Draft, Epoch, Error, Filter, OnFork, Position, Release, Ring, RingError, Start,
    Stopped,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Idle,
    /// Under this term.
    Origin(u32),
    Relay,
    Consumer,
}

/// Every ring is where a relay would keep it, so that a change of role moves nothing.
pub fn ring_dir() -> PathBuf {
    Ring::copy_dir("rings", "p")
}

impl World {
    pub fn boot(&mut self, node: usize) {
        if self.ground.processes[node].is_some() || self.nodes[node].role == Role::Idle {
            return;
        }
        let mut process = self.ground.start(node, &self.plan.links);
        let outcome = match self.nodes[node].role {
            Role::Origin(term) => self.recover(&mut process, term),
            Role::Relay => self.run_relay(&mut process),
            _ => self.run_consumer(&mut process),
        };
        self.ground.processes[node] = Some(process);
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
                if self.ground.rng.bool() || self.plan.spares_others && node != 0 {
                    return self.crash(node);
                }
                self.cut_power(node);
                self.ground.count(node, "power loss while opening");
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn run_consumer(&mut self, process: &mut Process) -> Result<(), Error> {
        let (node, plan) = (process.number, &self.plan);
        let builder = process
            .node
            .consumer(&plan.name(node))
            .window(plan.windows[node])
            .on_fork(plan.policies[node]);
        let builder = if plan.is_filtered[node] {
            builder.filter(Filter::new().key_prefix("k"))
        } else {
            builder
        };
        let builder =
            if self.nodes[node].gaps > 1 { builder.start(Start::Earliest) } else { builder };
        let builder = if self.ground.rng.bool() { builder.inline() } else { builder };
        let failure_rate = std::mem::take(&mut self.ledger.lock().failure_rate);
        process
            .consumers
            .push(builder.run(PathSink { consumer: node, ledger: self.ledger.clone() })?);
        self.ledger.lock().failure_rate = failure_rate;
        self.nodes[node].loaded = process.consumers[0]
            .producers()
            .pop()
            .map_or(Position::START, |known| known.progress.received);
        Ok(())
    }

    /// A standby expects nobody, so that only its origin's roster keeps ops for the consumers.
    fn run_relay(&mut self, process: &mut Process) -> Result<(), Error> {
        let (node, plan) = (process.number, &self.plan);
        let is_reader =
            |other: &usize| matches!(self.nodes[*other].role, Role::Relay | Role::Consumer);
        let (readers, gone): (Vec<_>, Vec<_>) = plan.readers(node).partition(is_reader);
        let is_unread = readers.is_empty();
        let readers = if plan.standbys().contains(&node) { Vec::new() } else { readers };
        let [readers, gone] = [readers, gone]
            .map(|nodes| Vec::from_iter(nodes.iter().map(|&other| plan.name(other))));
        let builder = process.node.relay(&plan.name(node)).window(plan.windows[node]).setup(
            move |_, ring| {
                readers.iter().for_each(|name| ring.expect_consumer(name).unwrap());
                gone.iter().for_each(|name| _ = ring.forget_consumer(name));
                if is_unread {
                    ring.overwrite_when_full();
                }
            },
        );
        let builder =
            if plan.policies[node] == OnFork::Halt { builder } else { builder.roll_back_forks() };
        process.consumers.push(builder.run("rings", plan.ring_len)?);
        Ok(())
    }

    fn recover(&mut self, process: &mut Process, term: u32) -> Result<(), Error> {
        let (node, plan) = (process.number, &self.plan);
        let mut ring = process.host.open_ring(&ring_dir(), plan.ring_len)?;
        if term == 0 {
            plan.readers(node).try_for_each(|reader| ring.expect_consumer(&plan.name(reader)))?;
        }
        let standbys = Vec::from_iter(plan.standbys().map(|standby| plan.name(standby)));
        let standbys = Vec::from_iter(standbys.iter().map(String::as_str));
        ring.set_release(match plan.mode {
            Mode::Synced => Release::Synced,
            _ if term > 0 => Release::Synced,
            Mode::Eager => Release::Eager,
            Mode::Replicated(_) => Release::Replicated(&standbys),
        })?;
        self.nodes[node].epoch = ring.store().head().epoch;
        let recovery = process.node.recover("p", ring)?;
        assert!(
            self.nodes[node].has_lost_power || recovery.silent().is_empty(),
            "a mere crash waits for {:?}",
            recovery.silent()
        );
        process.recovery = Some(recovery);
        Ok(())
    }

    /// Opens the producer if its recovery is over, or if this schedule abandons the silent.
    pub fn open(&mut self, node: usize) {
        let (Role::Origin(term), Some(process)) =
            (self.nodes[node].role, &mut self.ground.processes[node])
        else {
            return;
        };
        let abandons = self.plan.upheaval == Upheaval::Abandon && self.ground.rng.u8(..4) == 0;
        let Some(recovery) =
            process.recovery.take_if(|recovery| abandons || recovery.silent().is_empty())
        else {
            return;
        };
        let is_abandoned = !recovery.silent().is_empty();
        self.ground.pass(Duration::from_micros(1));
        let parent = self.nodes[node].epoch;
        let epoch = Epoch { term, ..parent.next(Now::read().wall_us) };
        if is_abandoned {
            self.may_fork = true;
            self.ground.count(node, "abandon");
        }
        let outcome = recovery.abandon().map(|producer| {
            self.ground.trace(format_args!(
                "n{node} opens epoch {epoch} after op {}",
                producer.appended()
            ));
            if producer.handed_back().is_some() {
                self.ground.count(node, "hand-back");
            }
            if matches!(self.plan.upheaval, Upheaval::None) {
                self.check_nothing_received_is_lost(Position {
                    epoch: parent,
                    seq: producer.appended(),
                });
            }
            (self.nodes[node].epoch, self.nodes[node].has_lost_power) = (epoch, false);
            self.ground.processes[node].as_mut().unwrap().producers.push(producer);
        });
        // A superseded ring is refused before it writes an epoch. After any other failure it may have one.
        if !matches!(outcome, Err(Error::Stopped(Stopped::Superseded(_)))) {
            self.ledger.lock().opened(epoch, parent);
        }
        self.survive(node, outcome);
    }

    /// The guarantee: whatever a consumer has received since it started is in the history.
    fn check_nothing_received_is_lost(&self, head: Position) {
        for node in self.plan.consumers.clone() {
            for known in self.ground.processes[node]
                .iter()
                .flat_map(|process| process.consumers[0].producers())
            {
                let received = known.progress.received;
                let is_lost = received.epoch == head.epoch
                    && received > head
                    && received > self.nodes[node].loaded;
                assert!(
                    !is_lost,
                    "c{node} has received {received}, but the history goes on from {head}"
                );
            }
        }
    }

    pub fn append(&mut self, node: usize) {
        let (rng, ledger) = (&mut self.ground.rng, &mut *self.ledger.lock());
        for producer in
            self.ground.processes[node].iter_mut().flat_map(|process| &mut process.producers)
        {
            let (count, longest) =
                (if rng.u8(..4) == 0 { 3 } else { 1 }, if rng.bool() { 4 } else { 40 });
            let ops = Vec::from_iter((0..count).map(|number| {
                (ledger.next_id() + number).to_le_bytes().repeat(rng.usize(1..longest))
            }));
            let before = producer.appended();
            match producer.append_group(ops.iter().map(|payload| Draft::new(payload).key("k"))) {
                Ok(_) => (1..=count).for_each(|number| {
                    ledger.appended(Position {
                        epoch: self.nodes[node].epoch,
                        seq: before.plus(number),
                    })
                }),
                Err(AppendError::WouldBlock | AppendError::Stopped(_)) => {}
                Err(error) => panic!("{error}"),
            }
        }
    }
}
