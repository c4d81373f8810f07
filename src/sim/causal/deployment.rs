//! What the plan runs on one node.

use std::io::Cursor;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::plan::{Plan, number};
use super::sink::{Model, SimSink, snapshot_at};
use crate::context::Storage;
use crate::sim::process::Process;
use crate::{DependsOn, Error, Filter, Release, Seq, Start};

/// The plan, and the model that every node's sinks and producers answer to.
pub struct Deployment {
    pub plan: Arc<Plan>,
    pub model: Arc<Mutex<Model>>,
}

impl Deployment {
    /// Consumers come first, so that their sinks are loaded before any append.
    pub fn boot(&self, process: &mut Process, with_late: bool) -> Result<(), Error> {
        let (plan, node) = (self.plan.clone(), process.number);
        self.run_consumers(process, |is_late| with_late || !is_late);
        (0..plan.producers.len())
            .filter(|&index| plan.producers[index].node == node)
            .try_for_each(|index| self.open_producer(process, index))?;
        if plan.relays.contains(&node) {
            let relay = process.node.relay(&format!("r{node}")).window(plan.relay_window).setup(
                move |producer, ring| {
                    let expected = plan.expected(node, number(producer));
                    expected.iter().for_each(|name| ring.expect_consumer(name).unwrap());
                    // A copy that nobody is to read would fill up, and hold back its origin.
                    if expected.is_empty() {
                        ring.overwrite_when_full();
                    }
                },
            );
            process.consumers.push(relay.run("relay", self.plan.ring_len)?);
        }
        Ok(())
    }

    pub fn run_consumers(&self, process: &mut Process, is_due: impl Fn(bool) -> bool) {
        let failure_rate = mem::take(&mut self.model.lock().failure_rate);
        for (index, plan) in self
            .plan
            .consumers
            .iter()
            .enumerate()
            .filter(|(_, plan)| plan.node == process.number && is_due(plan.is_late))
        {
            let past = self.model.lock().stores[index].committed.0.past;
            self.model.lock().checker.seen[index] = past;
            let mut builder = process
                .node
                .consumer(&format!("c{index}"))
                .from("nobody")
                .window(plan.window)
                .accept_snapshots();
            builder = plan
                .follows
                .iter()
                .fold(builder, |builder, producer| builder.from(&format!("p{producer}")));
            builder = plan
                .key
                .into_iter()
                .fold(builder, |builder, key| builder.filter(Filter::new().key_prefix([key])));
            builder = if plan.is_late { builder.start(Start::Latest) } else { builder };
            builder =
                if plan.is_inline { builder.inline() } else { builder.workers(plan.lanes + 1) };
            builder = if plan.prepares { builder.prepare(|_| Ok(())) } else { builder };
            let sink = |_| SimSink {
                consumer: index,
                plan: plan.clone(),
                model: self.model.clone(),
                staged: Default::default(),
            };
            process.consumers.push(builder.run_lanes((0..plan.lanes).map(sink)).unwrap());
        }
        self.model.lock().failure_rate = failure_rate;
    }

    fn open_producer(&self, process: &mut Process, index: usize) -> Result<(), Error> {
        let (name, plan) = (format!("p{index}"), &self.plan.producers[index]);
        let mut ring = process.host.open_ring(name.as_ref(), self.plan.ring_len)?;
        let (mut model, appended) = (self.model.lock(), ring.appended().0);
        let count = model.checker.count(index);
        assert!(
            (model.floors.get(&index).copied().unwrap_or(count)..=count).contains(&appended),
            "an op is lost"
        );
        model.checker.lost_after(index, appended);
        drop(model);
        ring.set_release(if self.plan.is_eager { Release::Eager } else { Release::Synced })?;
        let expected = self.plan.expected(process.number, index);
        expected.iter().for_each(|consumer| ring.expect_consumer(consumer).unwrap());
        if plan.overwrites {
            let model = self.model.clone();
            ring.overwrite_when_full();
            ring.offer_snapshots(move || {
                let seq = model.lock().checker.count(index);
                Ok((Seq(seq), Cursor::new(snapshot_at(seq))))
            });
        }
        let mut producer = process.node.producer(&name, ring)?;
        self.model.lock().floors.remove(&index);
        if plan.names_them {
            let names =
                Vec::from_iter(plan.depends_on.iter().map(|consumer| format!("c{consumer}")));
            producer
                .depend_on(DependsOn::Consumers(&Vec::from_iter(names.iter().map(String::as_str))))
                .unwrap();
        }
        process.producers.push(producer);
        Ok(())
    }
}
