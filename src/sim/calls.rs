//! Schedules of calls: two callers and three services, one of them on a caller's own node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::cluster::{Cluster, Coverage};
use crate::calls::{Call, CallError, Caller, Pending, Service};

const STEPS: u32 = 2500;
const NODES: usize = 4;
const CALLERS: [usize; 2] = [0, 1];
const LINKS: [(usize, usize); 5] = [(0, 1), (0, 2), (3, 0), (1, 2), (1, 3)];
const DEADLINE: Duration = Duration::from_secs(3);

pub const WANTED: &[&str] =
    &["reply", "failure", "overload", "timeout", "lost call", "second run", "crash", "freeze"];

/// What is known of one call, from its caller and from the handlers.
#[derive(Default)]
struct Record {
    runs: u32,
    max_runs: u32,
}

struct World {
    cluster: Cluster,
    callers: BTreeMap<usize, Caller>,
    /// Each call that has no outcome yet, with its caller's node and its number.
    pending: Vec<(usize, usize, Pending)>,
    records: Arc<Mutex<Vec<Record>>>,
    backlog: usize,
}

pub fn run(seed: u64) -> Coverage {
    fastrand::seed(seed);
    let mut rng = fastrand::Rng::with_seed(seed);
    let backlog = [0, 2, 100][rng.usize(..3)];
    let cluster = Cluster::new(NODES, rng);
    World {
        cluster,
        callers: BTreeMap::new(),
        pending: Vec::new(),
        records: Arc::default(),
        backlog,
    }
    .run()
}

fn should_fail(number: usize) -> bool {
    number.is_multiple_of(7)
}

impl World {
    fn run(mut self) -> Coverage {
        let fault_rate = [0, 5, 20][self.cluster.rng.usize(..3)];
        for _ in 0..STEPS {
            let node = self.cluster.any_node();
            match (self.cluster.rng.u32(..1000) < fault_rate, self.cluster.rng.u8(..10)) {
                (true, 0..=2) => {
                    self.kill(node);
                    self.cluster.count(node, "crash");
                }
                (true, 3 | 4) => {
                    let time = DEADLINE.mul_f64(self.cluster.rng.f64());
                    self.cluster.freeze(node, time);
                }
                (true, _) => self.cluster.disturb(),
                (false, 0) if self.cluster.processes[node].is_none() => self.boot(node),
                (false, 0 | 1) => self.call(node),
                (false, _) => self.cluster.step(node),
            }
            self.take_outcomes();
        }
        self.cluster.end_faults();
        (0..NODES).for_each(|node| self.boot(node));
        self.settle(2 * DEADLINE);
        for node in CALLERS {
            self.call(node);
            assert_eq!(
                self.settle(Duration::ZERO),
                1,
                "a call failed after the faults had stopped"
            );
        }
        for (number, record) in self.records.lock().iter().enumerate() {
            assert!(record.runs <= record.max_runs, "call {number} ran {} times", record.runs);
            if record.runs > 1 {
                self.cluster.coverage.count("second run");
            }
        }
        self.callers.clear();
        self.cluster.finish()
    }

    fn boot(&mut self, node: usize) {
        if self.cluster.processes[node].is_some() {
            return;
        }
        let (process, records) = (self.cluster.start(node, &LINKS), self.records.clone());
        if node != CALLERS[0] {
            let service = Service::builder("s").inline().backlog(self.backlog);
            let running = service.run(&process.node, move |request| {
                let number = usize::from_le_bytes(request.payload().try_into()?);
                records.lock()[number].runs += 1;
                if should_fail(number) {
                    Err("refused".into())
                } else {
                    Ok(number.to_string().into())
                }
            });
            running.unwrap();
        }
        if CALLERS.contains(&node) {
            self.callers.insert(node, Caller::builder("s").run(&process.node).unwrap());
        }
        self.cluster.processes[node] = Some(process);
    }

    fn kill(&mut self, node: usize) {
        self.cluster.crash(node);
        self.callers.remove(&node);
        self.pending.retain(|(from, ..)| *from != node);
    }

    fn call(&mut self, node: usize) {
        let Some(caller) = self.callers.get(&node) else { return };
        let number = self.records.lock().len();
        let (payload, key) = (number.to_le_bytes(), [self.cluster.rng.u8(..)]);
        let call = Call::new(&payload).deadline(DEADLINE);
        let (call, max_runs) = match self.cluster.rng.u8(..6) {
            0 => (call.idempotent(), u32::MAX),
            1 => (call.hedge(Duration::from_millis(5), -1), u32::MAX),
            2 => (call.key(&key), 1),
            _ => (call.priority(self.cluster.rng.i8(-1..=1)), 1),
        };
        self.records.lock().push(Record { runs: 0, max_runs });
        self.pending.push((node, number, caller.start(call)));
    }

    /// Checks the calls that have ended, and returns how many of them a handler has answered.
    fn take_outcomes(&mut self) -> usize {
        (0..NODES).for_each(|node| while self.cluster.next_event(node).is_some() {});
        let mut answered = 0;
        self.pending.retain_mut(|(node, number, pending)| {
            let Some(outcome) = pending.take() else { return true };
            let record = &mut self.records.lock()[*number];
            let what = match outcome {
                Ok(reply) if !should_fail(*number) && reply == number.to_string().as_bytes() => {
                    "reply"
                }
                Err(CallError::Failed(_)) if should_fail(*number) => "failure",
                Err(CallError::Overloaded | CallError::NoWorker) => {
                    // These say that the call has not run, and never will.
                    record.max_runs = 0;
                    "overload"
                }
                Err(CallError::TimedOut) => "timeout",
                Err(CallError::Lost) => "lost call",
                wrong => panic!("call {number} ended with {wrong:?}"),
            };
            if let "reply" | "failure" = what {
                assert!(record.runs > 0, "call {number} was answered without being run");
                answered += 1;
            }
            self.cluster.count(*node, what);
            false
        });
        answered
    }

    /// Runs without faults for `time`, after which no call may be open. Returns how many were answered.
    fn settle(&mut self, time: Duration) -> usize {
        let (until, mut answered) = (self.cluster.elapsed + time, 0);
        loop {
            while self.cluster.round() {}
            answered += self.take_outcomes();
            if self.cluster.elapsed >= until {
                assert!(self.pending.is_empty(), "a call has outlived its deadline");
                return answered;
            }
            self.cluster.pass(Duration::from_millis(50));
        }
    }
}
