//! What a consumer has counted and timed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use oncewire::{Batch, Op};
use serde::{Deserialize, Serialize};

use super::payload::{self, DUE, END, Payloads};
use super::verify::{Faults, Verifier};

const HOUR_NS: u64 = 3_600_000_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub ops: u64,
    pub faults: Faults,
    pub latency: Latency,
    /// The ops in each step of time, from the first op on.
    pub timeline: Vec<u64>,
    /// The median, the 99th percentile and the highest latency in each step, in nanoseconds. Of several
    /// consumers, it is the worst one's.
    #[serde(default)]
    pub latency_timeline: Vec<[u64; 3]>,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.faults.add(other.faults);
        self.timeline.resize(self.timeline.len().max(other.timeline.len()), 0);
        self.timeline
            .iter_mut()
            .zip(&other.timeline)
            .for_each(|(own, other)| *own = own.saturating_add(*other));
        let steps = self.latency_timeline.len().max(other.latency_timeline.len());
        self.latency_timeline.resize(steps, [0; 3]);
        for (own, other) in self.latency_timeline.iter_mut().zip(&other.latency_timeline) {
            *own = std::array::from_fn(|at| own[at].max(other[at]));
        }
        self.latency.0.add(&other.latency.0).expect("both have the same bounds");
    }
}

/// Times in nanoseconds, to three digits, up to an hour.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Latency(pub Histogram<u64>);

impl Latency {
    pub fn record(&mut self, nanos: u64) {
        self.0.saturating_record(nanos);
    }
}

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new_with_bounds(16, HOUR_NS, 3).expect("the bounds are valid"))
    }
}

impl From<Vec<(u64, u64)>> for Latency {
    fn from(counts: Vec<(u64, u64)>) -> Self {
        let mut latency = Self::default();
        counts.into_iter().for_each(|(nanos, count)| latency.0.saturating_record_n(nanos, count));
        latency
    }
}

impl From<Latency> for Vec<(u64, u64)> {
    fn from(latency: Latency) -> Self {
        latency
            .0
            .iter_recorded()
            .map(|step| (step.value_iterated_to(), step.count_at_value()))
            .collect()
    }
}

/// Verifies the ops of several producers, until each has sent its end.
pub struct Checker {
    payloads: Arc<Payloads>,
    verifiers: BTreeMap<String, Verifier>,
    /// How many producers have yet to end.
    running: u64,
    /// What to add to this host's clock to get the producers'.
    pub clock_offset_ns: i64,
    step: Duration,
    began: Option<Instant>,
    /// The latencies of the step under way, to two digits.
    step_latency: Histogram<u64>,
    pub tally: Tally,
}

impl Checker {
    pub fn new(payloads: Arc<Payloads>, producers: u64, step: Duration) -> Self {
        Self {
            payloads,
            verifiers: BTreeMap::new(),
            running: producers,
            clock_offset_ns: 0,
            step,
            began: None,
            step_latency: Histogram::new_with_bounds(64, HOUR_NS, 2).expect("the bounds are valid"),
            tally: Tally::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.running == 0
    }

    /// For a latency that the op does not carry with it.
    pub fn record_latency(&mut self, nanos: u64) {
        self.tally.latency.record(nanos);
        self.step_latency.saturating_record(nanos);
    }

    pub fn check_batch(&mut self, batch: &Batch) {
        self.check(batch.producer(), batch.ops());
    }

    #[inline]
    pub fn check<'a>(&mut self, producer: &str, ops: impl Iterator<Item = Op<'a>>) {
        let verifier = match self.verifiers.get_mut(producer) {
            Some(verifier) => verifier,
            None => self.verifiers.entry(producer.into()).or_default(),
        };
        let (mut now_ns, before) = (None, self.tally.ops);
        for op in ops {
            match op.headers().next() {
                Some((END, sent)) => {
                    self.tally.faults.add(verifier.finish(payload::number(sent).unwrap_or(0)));
                    self.running = self.running.saturating_sub(1);
                    continue;
                }
                Some((DUE, due)) => {
                    let now_ns = *now_ns.get_or_insert_with(|| {
                        payload::wall_ns().saturating_add_signed(self.clock_offset_ns)
                    });
                    let nanos = now_ns.saturating_sub(payload::number(due).unwrap_or(0));
                    self.tally.latency.record(nanos);
                    self.step_latency.saturating_record(nanos);
                }
                _ => {}
            }
            verifier.see(self.payloads.identify(op.payload(), op.seq().0.wrapping_sub(1)));
            self.tally.ops += 1;
        }
        self.note(self.tally.ops - before);
    }

    fn note(&mut self, ops: u64) {
        const MAX_STEPS: usize = 4096;
        let mut is_step_over = self.is_over();
        if ops > 0 {
            let (now, timeline) = (Instant::now(), &mut self.tally.timeline);
            let step = ((now - *self.began.get_or_insert(now)).div_duration_f64(self.step)
                as usize)
                .min(MAX_STEPS);
            is_step_over |= step >= timeline.len().max(1);
            timeline.resize(step + 1, 0);
            timeline[step] += ops;
        }
        if is_step_over && !self.step_latency.is_empty() {
            // A stall shows at its end, with the ops that it delayed.
            let (steps, latencies) =
                (self.tally.timeline.len().max(1), &mut self.tally.latency_timeline);
            latencies.resize(steps, [0; 3]);
            for (slot, quantile) in latencies[steps - 1].iter_mut().zip([0.5, 0.99, 1.0]) {
                *slot = self.step_latency.value_at_quantile(quantile).max(*slot);
            }
            self.step_latency.reset();
        }
    }
}
