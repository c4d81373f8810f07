//! One process of the world: a node, with what the plan runs on it.

use std::io::Cursor;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::host::SimHost;
use super::network::{Port, Wires};
use super::plan::{Plan, number};
use super::sink::{Books, SimSink, snapshot_at};
use crate::doorbell::Doorbell;
use crate::node::Membership;
use crate::node::event_loop::{Loop, Settings};
use crate::node::host::Host;
use crate::protocol::Identity;
use crate::time::Now;
use crate::wire::Name;
use crate::{Consumer, DependsOn, Filter, Node, Producer, Seq, Start};

pub struct Machine {
    number: usize,
    pub node: Node,
    event_loop: Loop,
    membership: Membership,
    host: Arc<SimHost>,
    pub producers: Vec<Producer>,
    pub consumers: Vec<Consumer>,
}

/// What every machine is given.
pub struct Surroundings {
    pub plan: Arc<Plan>,
    pub wires: Arc<Mutex<Wires>>,
    pub books: Arc<Mutex<Books>>,
}

impl Machine {
    /// Starts the process, consumers first, so that their sinks are loaded before any append.
    pub fn boot(
        number: usize,
        host: Arc<SimHost>,
        around: &Surroundings,
        with_late: bool,
        mut rng: fastrand::Rng,
    ) -> Self {
        let (name, plan) = (Name::new(&format!("n{number}")).unwrap(), &around.plan);
        let identity = Identity {
            cluster: Name::new("sim").unwrap(),
            node: name.clone(),
            instance: rng.u64(..),
            timeout: Duration::from_secs(2),
        };
        let (membership, commands) = Membership::new(Doorbell::new(|| ()), rng, host.clone());
        let port = Box::new(Port(around.wires.clone(), number));
        let event_loop =
            Loop::new(Settings { identity, max_links: 100 }, port, membership.clone(), commands);
        let node = Node::new(name, Vec::new(), membership.clone());
        around.wires.lock().is_listening[number] = true;
        plan.links
            .iter()
            .filter(|link| link.0 == number)
            .for_each(|link| node.connect(format!("127.0.0.1:{}", link.1)).unwrap());

        let mut machine = Self {
            number,
            node,
            event_loop,
            membership,
            host,
            producers: Vec::new(),
            consumers: Vec::new(),
        };
        machine.run_consumers(around, |is_late| with_late || !is_late);
        (0..plan.producers.len())
            .filter(|&index| plan.producers[index].node == number)
            .for_each(|index| machine.open_producer(index, around));
        if plan.relays.contains(&number) {
            let expected = plan.clone();
            let relay = machine.node.relay(&format!("r{number}")).window(plan.relay_window).setup(
                move |producer, ring| {
                    expected
                        .expected(number, self::number(producer))
                        .iter()
                        .for_each(|name| ring.expect_consumer(name).unwrap());
                    // A copy that nobody is to read would fill up, and hold back its origin.
                    if expected.expected(number, self::number(producer)).is_empty() {
                        ring.overwrite_when_full();
                    }
                },
            );
            machine.consumers.push(relay.run("relay", plan.ring_len).unwrap());
        }
        machine
    }

    pub fn run_consumers(&mut self, around: &Surroundings, is_due: impl Fn(bool) -> bool) {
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

    fn open_producer(&mut self, index: usize, around: &Surroundings) {
        let (name, plan) = (format!("p{index}"), &around.plan.producers[index]);
        let mut ring = self.host.open_ring(name.as_ref(), around.plan.ring_len).unwrap();
        assert_eq!(
            ring.appended().0,
            around.books.lock().checker.count(index),
            "a returned append is lost"
        );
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
        let mut producer = self.node.producer(&name, ring).unwrap();
        if plan.names_them {
            let names =
                Vec::from_iter(plan.depends_on.iter().map(|consumer| format!("c{consumer}")));
            producer
                .depends_on(DependsOn::Consumers(&Vec::from_iter(names.iter().map(String::as_str))))
                .unwrap();
        }
        self.producers.push(producer);
    }

    /// Steps the loop only if something would have woken it. Returns whether it did.
    pub fn step_loop(&mut self, wires: &Mutex<Wires>, now: Now) -> bool {
        let readiness = mem::take(&mut wires.lock().readiness[self.number]);
        let has_callers = wires.lock().has_callers(self.number);
        readiness
            .into_iter()
            .for_each(|(key, readiness)| self.event_loop.handle_readiness(key, readiness));
        if has_callers {
            self.event_loop.handle_connection();
        }
        let is_woken = self.event_loop.is_due()
            || self.event_loop.deadline().is_some_and(|at| now.instant >= at);
        if is_woken {
            self.event_loop.step(now);
        }
        is_woken
    }

    /// Steps the threads for which `is_run` says so. Returns whether any had work.
    pub fn step_threads(&mut self, now: Now, mut is_run: impl FnMut() -> bool) -> bool {
        let (mut threads, mut has_worked) = (mem::take(&mut *self.host.threads.lock()), false);
        for syncer in threads.syncers.iter_mut().filter(|_| is_run()) {
            has_worked |= syncer.step(now.instant).unwrap();
        }
        for worker in threads.workers.iter_mut().filter(|_| is_run()) {
            match (worker.job.take(), worker.outcome.take()) {
                (Some(job), _) => worker.outcome = Some(worker.scheduler.run(job)),
                (_, Some(outcome)) => worker.scheduler.lock().finish(outcome, now.instant),
                _ => {
                    worker.job = worker.scheduler.lock().next_job(now.instant);
                    has_worked |= worker.job.is_some();
                    continue;
                }
            }
            has_worked = true;
        }
        has_worked |= threads.asides.extract_if(.., |_| is_run()).map(|work| work()).count() > 0;
        // A relay's job may have started a syncer meanwhile.
        let mut started = self.host.threads.lock();
        threads.syncers.append(&mut started.syncers);
        *started = threads;
        has_worked
    }

    /// Ends it with no chance to do anything more.
    pub fn crash(self, wires: &Mutex<Wires>) {
        *self.host.threads.lock() = Default::default();
        let Self { number, event_loop, membership, .. } = self;
        drop(event_loop);
        membership.abandon();
        let mut wires = wires.lock();
        wires.close(number);
        wires.readiness[number].clear();
    }
}
