//! Knows what each op is and what it truly depends on, from nothing but what the application did.

use std::sync::Arc;

use super::plan::Plan;
use crate::sim::cluster::Coverage;

/// For each producer, how many of its ops.
pub type Past = [u64; 4];

fn join(past: &mut Past, other: Past) {
    past.iter_mut().zip(other).for_each(|(count, other)| *count = other.max(*count));
}

struct Appended {
    payload: Vec<u8>,
    key: u8,
    /// The first seq of its record.
    record: u64,
    past: Past,
}

/// What a consumer's store holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    /// The last op of each producer that was applied, or that a snapshot or a late start stands for.
    pub passed: Past,
    /// The ops that were applied, and all that they depend on.
    pub past: Past,
}

pub struct Checker {
    plan: Arc<Plan>,
    ops: [Vec<Appended>; 4],
    /// For each consumer, what its process has seen in a commit, whether or not that succeeded.
    pub seen: Vec<Past>,
    pub coverage: Coverage,
}

impl Checker {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            ops: Default::default(),
            seen: vec![Past::default(); plan.consumers.len()],
            coverage: Coverage::default(),
            plan,
        }
    }

    pub fn count(&self, producer: usize) -> u64 {
        self.ops[producer].len() as u64
    }

    /// Notes that a power loss has left only so many ops.
    pub fn lost_after(&mut self, producer: usize, count: u64) {
        self.ops[producer].truncate(count as usize);
    }

    /// Notes a record whose append has returned.
    pub fn appended(&mut self, producer: usize, ops: Vec<(u8, Vec<u8>)>) {
        let mut past = self.ops[producer].last().map_or_else(Past::default, |last| last.past);
        self.plan.producers[producer]
            .depends_on
            .iter()
            .for_each(|&consumer| join(&mut past, self.seen[consumer]));
        let record = self.count(producer) + 1;
        for (key, payload) in ops {
            past[producer] = self.count(producer) + 1;
            self.ops[producer].push(Appended { payload, key, record, past });
        }
    }

    /// The first op after `passed` that the consumer wants.
    pub fn next_wanted(&self, consumer: usize, producer: usize, passed: u64) -> Option<u64> {
        let key = self.plan.consumers[consumer].key;
        (passed + 1..=self.count(producer))
            .find(|&seq| key.is_none_or(|key| key == self.ops[producer][seq as usize - 1].key))
    }

    /// Checks that an op is the next, is unchanged, and comes after its causes; and applies it.
    pub fn apply(
        &mut self,
        consumer: usize,
        effects: &mut Effects,
        producer: usize,
        seq: u64,
        payload: &[u8],
    ) {
        let (op, follows) =
            (&self.ops[producer][seq as usize - 1], &self.plan.consumers[consumer].follows);
        assert!(
            follows.contains(&producer) && op.payload == payload,
            "c{consumer} got a wrong op {seq} of p{producer}"
        );
        assert_eq!(
            Some(seq),
            self.next_wanted(consumer, producer, effects.passed[producer]),
            "c{consumer} got a wrong seq of p{producer}"
        );
        for &other in follows.iter().filter(|&&other| other != producer) {
            let missing = self
                .next_wanted(consumer, other, effects.passed[other])
                .filter(|&next| next <= op.past[other]);
            assert_eq!(
                missing, None,
                "c{consumer} got op {seq} of p{producer} before its cause in p{other}"
            );
        }
        let (past, has_skipped) = (op.past, seq > effects.passed[producer] + 1);
        let has_cause = follows.iter().any(|&other| other != producer && past[other] > 0);
        effects.passed[producer] = seq;
        join(&mut effects.past, past);
        join(&mut self.seen[consumer], past);
        let counts = [
            ("op", true),
            ("op with a cause elsewhere", has_cause),
            ("op passed by a filter", has_skipped),
        ];
        counts.into_iter().filter(|count| count.1).for_each(|count| self.coverage.count(count.0));
    }

    /// Checks that a commit which reaches `seq` has left out no wanted op, and has split no record.
    pub fn reached(&self, consumer: usize, effects: &Effects, producer: usize, seq: u64) {
        let next = self.next_wanted(consumer, producer, effects.passed[producer]);
        assert!(
            next.is_none_or(|next| next > seq) && effects.passed[producer] <= seq,
            "c{consumer} is wrongly at op {seq} of p{producer}"
        );
        assert!(
            self.ops[producer].get(seq as usize).is_none_or(|next| next.record == seq + 1),
            "a record was split"
        );
    }

    /// A snapshot stands for the ops up to `seq`, and so for all that they depend on.
    pub fn restored(&mut self, consumer: usize, effects: &mut Effects, producer: usize, seq: u64) {
        assert!(seq >= effects.passed[producer], "a snapshot has turned c{consumer} back");
        effects.passed[producer] = seq;
        if let Some(last) = self.ops[producer][..seq as usize].last() {
            join(&mut effects.past, last.past);
            join(&mut self.seen[consumer], last.past);
        }
        self.coverage.count("snapshot");
    }
}
