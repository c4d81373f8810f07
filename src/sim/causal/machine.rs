//! What the plan runs on one node.

use std::io::Cursor;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::plan::{Plan, number};
use super::sink::{Books, SimSink, snapshot_at};
use crate::context::Storage;
use crate::sim::process::Process;
use crate::{DependsOn, Error, Filter, Release, Seq, Start};

/// What every node is given.
pub struct Surroundings {
    pub plan: Arc<Plan>,
    pub books: Arc<Mutex<Books>>,
}

impl Process {
    /// Consumers come first, so that their sinks are loaded before any append.
    pub(super) fn boot(&mut self, around: &Surroundings, with_late: bool) -> Result<(), Error> {
        let (plan, node) = (around.plan.clone(), self.number);
        self.run_consumers(around, |is_late| with_late || !is_late);
        (0..plan.producers.len())
            .filter(|&index| plan.producers[index].node == node)
            .try_for_each(|index| self.open_producer(index, around))?;
        if plan.relays.contains(&node) {
            let relay = self.node.relay(&format!("r{node}")).window(plan.relay_window).setup(
                move |producer, ring| {
                    let expected = plan.expected(node, number(producer));
                    expected.iter().for_each(|name| ring.expect_consumer(name).unwrap());
                    // A copy that nobody is to read would fill up, and hold back its origin.
                    if expected.is_empty() {
                        ring.overwrite_when_full();
                    }
                },
            );
            self.consumers.push(relay.run("relay", around.plan.ring_len)?);
        }
        Ok(())
    }

    pub(super) fn run_consumers(&mut self, around: &Surroundings, is_due: impl Fn(bool) -> bool) {
        let failure_rate = mem::take(&mut around.books.lock().failure_rate);
        for (index, plan) in around
            .plan
            .consumers
            .iter()
            .enumerate()
            .filter(|(_, plan)| plan.node == self.number && is_due(plan.is_late))
        {
            let past = around.books.lock().stores[index].committed.0.past;
            around.books.lock().checker.seen[index] = past;
            let mut builder = self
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
                books: around.books.clone(),
                staged: Default::default(),
            };
            self.consumers.push(builder.run_lanes((0..plan.lanes).map(sink)).unwrap());
        }
        around.books.lock().failure_rate = failure_rate;
    }

    fn open_producer(&mut self, index: usize, around: &Surroundings) -> Result<(), Error> {
        let (name, plan) = (format!("p{index}"), &around.plan.producers[index]);
        let mut ring = self.host.open_ring(name.as_ref(), around.plan.ring_len)?;
        let (mut books, appended) = (around.books.lock(), ring.appended().0);
        let count = books.checker.count(index);
        assert!(
            (books.floors.get(&index).copied().unwrap_or(count)..=count).contains(&appended),
            "an op is lost"
        );
        books.checker.lost_after(index, appended);
        drop(books);
        ring.set_release(if around.plan.is_eager { Release::Eager } else { Release::Synced })?;
        let expected = around.plan.expected(self.number, index);
        expected.iter().for_each(|consumer| ring.expect_consumer(consumer).unwrap());
        if plan.overwrites {
            let books = around.books.clone();
            ring.overwrite_when_full();
            ring.offer_snapshots(move || {
                let seq = books.lock().checker.count(index);
                Ok((Seq(seq), Cursor::new(snapshot_at(seq))))
            });
        }
        let mut producer = self.node.producer(&name, ring)?;
        around.books.lock().floors.remove(&index);
        if plan.names_them {
            let names =
                Vec::from_iter(plan.depends_on.iter().map(|consumer| format!("c{consumer}")));
            producer
                .depend_on(DependsOn::Consumers(&Vec::from_iter(names.iter().map(String::as_str))))
                .unwrap();
        }
        self.producers.push(producer);
        Ok(())
    }
}
