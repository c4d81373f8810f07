//! What a node runs in each role, as an application would.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ledger::{Ledger, PathSink};
use super::plan::{Mode, Plan};
use crate::context::Storage;
use crate::sim::cluster::Cluster;
use crate::sim::process::Process;
use crate::{AppendError, Draft, Epoch, Error, Filter, OnFork, Position, Release, Ring, Start};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Idle,
    /// Under this term.
    Origin(u32),
    Relay,
    Consumer,
}

pub struct NodeState {
    pub role: Role,
    /// For an origin, the last epoch in its ring.
    pub epoch: Epoch,
    /// Whether its ring may have lost anything since it was last open.
    pub has_lost_power: bool,
    /// For a consumer, where it stood when its process started.
    pub loaded: Position,
    /// How often it has halted at a gap since the faults stopped.
    pub gaps: u32,
}

/// Every ring is where a relay would keep it, so that a change of role moves nothing.
pub fn ring_dir() -> PathBuf {
    Ring::copy_dir("rings", "p")
}

pub fn run_consumer(
    process: &mut Process,
    plan: &Plan,
    state: &mut NodeState,
    ledger: &Arc<Mutex<Ledger>>,
    rng: &mut fastrand::Rng,
) -> Result<(), Error> {
    let node = process.number;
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
    let builder = if state.gaps > 1 { builder.start(Start::Earliest) } else { builder };
    let builder = if rng.bool() { builder.inline() } else { builder };
    let failure_rate = std::mem::take(&mut ledger.lock().failure_rate);
    process.consumers.push(builder.run(PathSink { consumer: node, ledger: ledger.clone() })?);
    ledger.lock().failure_rate = failure_rate;
    state.loaded = process.consumers[0]
        .producers()
        .pop()
        .map_or(Position::START, |known| known.progress.received);
    Ok(())
}

/// A standby expects nobody, so that only its origin's roster keeps ops for the consumers.
pub fn run_relay(process: &mut Process, plan: &Plan, nodes: &[NodeState]) -> Result<(), Error> {
    let node = process.number;
    let is_reader = |other: &usize| matches!(nodes[*other].role, Role::Relay | Role::Consumer);
    let (readers, gone): (Vec<_>, Vec<_>) = plan.readers(node).partition(is_reader);
    let is_unread = readers.is_empty();
    let readers = if plan.standbys().contains(&node) { Vec::new() } else { readers };
    let [readers, gone] =
        [readers, gone].map(|nodes| Vec::from_iter(nodes.iter().map(|&other| plan.name(other))));
    let builder =
        process.node.relay(&plan.name(node)).window(plan.windows[node]).setup(move |_, ring| {
            readers.iter().for_each(|name| ring.expect_consumer(name).unwrap());
            gone.iter().for_each(|name| _ = ring.forget_consumer(name));
            if is_unread {
                ring.overwrite_when_full();
            }
        });
    let builder =
        if plan.policies[node] == OnFork::Halt { builder } else { builder.roll_back_forks() };
    process.consumers.push(builder.run("rings", plan.ring_len)?);
    Ok(())
}

pub fn recover(
    process: &mut Process,
    plan: &Plan,
    state: &mut NodeState,
    term: u32,
) -> Result<(), Error> {
    let node = process.number;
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
    state.epoch = ring.store().head().epoch;
    let recovery = process.node.recover("p", ring)?;
    assert!(
        state.has_lost_power || recovery.silent().is_empty(),
        "a mere crash waits for {:?}",
        recovery.silent()
    );
    process.recovery = Some(recovery);
    Ok(())
}

/// The guarantee: whatever a consumer has received since it started is in the history.
pub fn check_nothing_received_is_lost(
    cluster: &Cluster,
    plan: &Plan,
    nodes: &[NodeState],
    head: Position,
) {
    for node in plan.consumers.clone() {
        for known in
            cluster.processes[node].iter().flat_map(|process| process.consumers[0].producers())
        {
            let received = known.progress.received;
            let is_lost =
                received.epoch == head.epoch && received > head && received > nodes[node].loaded;
            assert!(
                !is_lost,
                "c{node} has received {received}, but the history goes on from {head}"
            );
        }
    }
}

pub fn append(process: &mut Process, epoch: Epoch, ledger: &mut Ledger, rng: &mut fastrand::Rng) {
    for producer in &mut process.producers {
        let (count, longest) =
            (if rng.u8(..4) == 0 { 3 } else { 1 }, if rng.bool() { 4 } else { 40 });
        let ops =
            Vec::from_iter((0..count).map(|number| {
                (ledger.next_id() + number).to_le_bytes().repeat(rng.usize(1..longest))
            }));
        let before = producer.appended();
        match producer.append_group(ops.iter().map(|payload| Draft::new(payload).key("k"))) {
            Ok(_) => (1..=count)
                .for_each(|number| ledger.appended(Position { epoch, seq: before.plus(number) })),
            Err(AppendError::WouldBlock | AppendError::Stopped(_)) => {}
            Err(error) => panic!("{error}"),
        }
    }
}
