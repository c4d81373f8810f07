//! What each of the near end's stations does: append a stream, or keep a ping going.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use oncewire::{AppendError, Draft, Fault, MemorySink, Op, Producer, Seq};
use parking_lot::Mutex;

use crate::load::exchange::{far_name, near_name};
use crate::load::pace::{BYTES_PER_POLL, BYTES_PER_TIMING, Next, Pace};
use crate::load::payload::{DUE, END, Payloads};
use crate::load::plan::Plan;
use crate::load::station::Post;
use crate::load::tally::{Checker, Tally};
use crate::signals::{self, TICK};

/// What the stations share with the thread that watches them.
pub struct Run {
    plan: Plan,
    dir: Option<PathBuf>,
    ring_size: u64,
    payloads: Arc<Payloads>,
    ready: AtomicU64,
    has_started: AtomicBool,
    pub appended: AtomicU64,
    results: Mutex<Results>,
}

struct Results {
    tally: Tally,
    /// One is due from each consumer, and in a ping from each producer as well.
    awaited: u64,
    last_at: Instant,
}

impl Run {
    pub fn new(plan: Plan, dir: Option<PathBuf>, ring_size: u64) -> Self {
        let awaited = plan.consumers + if plan.ping { plan.producers } else { 0 };
        Self {
            plan,
            dir,
            ring_size,
            payloads: Arc::new(Payloads::new(plan.size)),
            ready: AtomicU64::new(0),
            has_started: AtomicBool::new(false),
            appended: AtomicU64::new(0),
            results: Mutex::new(Results {
                tally: Tally::default(),
                awaited,
                last_at: Instant::now(),
            }),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed) == self.plan.producers
    }

    pub fn start(&self) {
        self.has_started.store(true, Ordering::Relaxed);
    }

    /// The sum of the results, and when the last came, once all are in.
    pub fn results(&self) -> Option<(Tally, Instant)> {
        let results = self.results.lock();
        (results.awaited == 0).then(|| (results.tally.clone(), results.last_at))
    }

    fn add_result(&self, tally: &Tally) {
        let mut results = self.results.lock();
        results.tally.add(tally);
        (results.awaited, results.last_at) = (results.awaited.saturating_sub(1), Instant::now());
    }

    pub fn work(self: Arc<Self>, number: u64, post: &mut Post) -> anyhow::Result<()> {
        let name = near_name(number);
        let mut ring = self.plan.ring(self.dir.as_deref(), &name, self.ring_size)?;
        (0..self.plan.consumers)
            .try_for_each(|consumer| ring.expect_consumer(&far_name(consumer)))?;
        let mut producer = post.node.producer(&name, ring)?;
        producer.set_timeout(Some(TICK));
        if number == 0 {
            let run = self.clone();
            let gather = move |op: Op<'_>| {
                run.add_result(&serde_json::from_slice(op.payload())?);
                Ok(())
            };
            post.consumer("results").from("result-*").run(MemorySink::new(gather))?;
        }
        self.ready.fetch_add(1, Ordering::Relaxed);
        while !self.has_started.load(Ordering::Relaxed) {
            post.idle(TICK / 10 * if self.plan.inline { 1 } else { 200 })?;
        }
        if self.plan.ping { self.ping(number, producer, post) } else { self.stream(producer, post) }
    }

    fn stream(&self, mut producer: Producer, post: &mut Post) -> anyhow::Result<()> {
        let Plan { group, each, rate, producers, duration, .. } = self.plan;
        let (payloads, size) = (&*self.payloads, self.payloads.size);
        let append_len = 16 + group * (self.plan.size + 4);
        let untimed = if rate.is_some() { 0 } else { BYTES_PER_TIMING / append_len };
        let (mut scratch, mut filled) = (vec![0; group as usize * size], None);
        let mut append_group = |producer: &mut Producer, first: u64, headers: &[(&str, &[u8])]| {
            payloads.refill(filled.replace(first), first, &mut scratch);
            // A call that has found the ring full may have appended some of its ops already.
            let done = (producer.appended().0 - first) as usize;
            let op = |nth: usize| &scratch[nth * size..][..size];
            let draft = |nth| Draft::new(op(nth)).headers(if nth == 0 { headers } else { &[] });
            let left = done..group as usize;
            match (each, headers) {
                (false, []) => producer.append_group(left.map(op)),
                (false, _) => producer.append_group(left.map(draft)),
                (true, []) => producer.append_each(left.map(op)),
                (true, _) => producer.append_each(left.map(draft)),
            }
        };

        let pace = Pace::start(duration, rate.map(|rate| rate as f64 / producers as f64));
        let (mut index, mut unpolled) = (0, 0);
        loop {
            let due_ns = match pace.next(index) {
                Next::Due(due_ns) => due_ns.to_le_bytes(),
                Next::Wait(time) => {
                    post.idle(time)?;
                    continue;
                }
                Next::Over => break,
            };
            post.insist(|| append_group(&mut producer, index, &[(DUE, &due_ns)]))?;
            index += group;
            for _ in 0..untimed {
                if group == 1 {
                    post.insist(|| append_payload(&mut producer, payloads, index))?;
                } else {
                    post.insist(|| append_group(&mut producer, index, &[]))?;
                }
                index += group;
            }
            self.appended.fetch_add((1 + untimed) * group, Ordering::Relaxed);
            unpolled += (1 + untimed) * append_len;
            if unpolled >= BYTES_PER_POLL {
                unpolled = 0;
                post.idle(Duration::ZERO)?;
            }
        }
        post.insist(|| append_end(&mut producer, index)).map(drop)
    }

    /// The handler of the echoes appends the next ping, so no other thread has a part in it.
    fn ping(
        self: Arc<Self>,
        number: u64,
        mut producer: Producer,
        post: &mut Post,
    ) -> anyhow::Result<()> {
        let (plan, start) = (self.plan, Instant::now());
        let mut checker = Checker::new(self.payloads.clone(), plan.consumers, plan.step());
        let ping = |producer: &mut Producer, payloads: &Payloads| {
            append_payload(producer, payloads, producer.appended().0)
        };
        post.insist(|| ping(&mut producer, &self.payloads))?;
        let (mut sent, mut echoes) = (start, 0);
        let on_echo = move |op: Op<'_>| -> Result<(), Fault> {
            if op.header(END).is_none() && echoes + 1 == plan.consumers {
                let now = Instant::now();
                if now - start < plan.duration && !signals::should_stop() {
                    ping(&mut producer, &self.payloads)?;
                } else {
                    let count = producer.appended().0;
                    append_end(&mut producer, count)?;
                }
                // The first round trip includes subscribing.
                if op.seq() > Seq(1) {
                    checker.record_latency((now - sent).as_nanos() as u64);
                }
                sent = now;
                self.appended.fetch_add(1, Ordering::Relaxed);
            }
            echoes = (echoes + 1) % plan.consumers;
            checker.check(op.producer(), std::iter::once(op));
            if checker.is_over() {
                // The far end has counted these ops already.
                self.add_result(&Tally { ops: 0, timeline: Vec::new(), ..checker.tally.clone() });
            }
            Ok(())
        };
        post.consumer(&near_name(number))
            .from(&format!("echo-{number}-*"))
            .run(MemorySink::new(on_echo))?;
        Ok(())
    }
}

#[inline]
fn append_payload(
    producer: &mut Producer,
    payloads: &Payloads,
    index: u64,
) -> Result<Seq, AppendError> {
    producer.append_with(payloads.size, |out| {
        payloads.fill(index, out);
        Ok(out.len())
    })
}

fn append_end(producer: &mut Producer, count: u64) -> Result<Seq, AppendError> {
    producer.append(Draft::new("").headers(&[(END, &count.to_le_bytes())]))
}
