//! How far a ring's tail may move, and which consumers are evicted to let it.

use super::cursor::Cursor;
use super::index::{Index, Move};
use super::registry::Registration;
use super::settings::RetentionPolicy;
use super::state::LogState;
use crate::wire::{Name, Position, Retention, Seq, micros};

/// A search for a new tail.
#[derive(Clone, Copy)]
pub(super) struct TailSearch {
    /// The tail need go no further than this offset.
    pub goal: u64,
    /// It never passes this one.
    pub limit: u64,
    pub now_us: u64,
}

impl TailSearch {
    /// Whether nothing but a consumer could keep the tail from making this move.
    fn allows(self, policy: RetentionPolicy, step: Move) -> bool {
        let age_us = self.now_us.saturating_sub(step.appended_us);
        step.from.offset < self.goal
            && step.to.offset <= self.limit
            && age_us >= micros(policy.minimum)
    }

    /// The furthest that the tail can go, if every consumer has the ops up to `freed`.
    pub fn walk(
        self,
        index: &Index,
        tail: Cursor,
        policy: RetentionPolicy,
        freed: Position,
    ) -> Cursor {
        index.walk(tail, |step| {
            self.allows(policy, step) && (step.to.position <= freed || policy.overwrites)
        })
    }

    /// As [`Self::walk`], and evicts consumers that are past their limits if the writer is blocked.
    pub fn walk_and_evict(self, index: &Index, state: &mut LogState, standbys: &[Name]) -> Cursor {
        loop {
            let policy = state.retention;
            let tail = self.walk(index, state.tail, policy, state.freed());
            if tail.offset >= state.wanted_tail || !may_evict(state) {
                return tail;
            }
            let next = index.walk(tail, |step| {
                step.from.position == tail.position && self.allows(policy, step)
            });
            let waited_us = index.appended_us(tail).map_or(0, |us| self.now_us.saturating_sub(us));
            let head = index.walk(tail, |_| true).position.seq;
            // While a standby lacks an op nobody else is sent it, so the others are not to blame.
            let is_standby = |name: &Name, known: &Registration| {
                standbys.contains(name) && known.progress.committed < next.position
            };
            let lags = |_: &Name, known: &Registration| known.progress.durable < next.position;
            if !evict(state, is_standby, head, waited_us) && !evict(state, lags, head, waited_us) {
                return tail;
            }
        }
    }
}

fn may_evict(state: &LogState) -> bool {
    let mut consumers = state.registry.consumers.values();
    consumers.any(|known| known.pins() && known.retention != Retention::Required)
}

/// Whether room can come with time alone, so that a blocked writer has to look again.
pub(super) fn frees_with_time(state: &LogState) -> bool {
    !state.retention.minimum.is_zero() || may_evict(state)
}

/// Evicts the consumers that lag, if every one of them is past its limit.
fn evict(
    state: &mut LogState,
    lags: impl Fn(&Name, &Registration) -> bool,
    head: Seq,
    waited_us: u64,
) -> bool {
    let consumers = state.registry.consumers.iter_mut();
    let mut laggards =
        Vec::from_iter(consumers.filter(|(name, known)| known.pins() && lags(name, known)));
    let is_due = laggards.iter().all(|(_, known)| match known.retention {
        Retention::UntilLag(ops) => head.0.saturating_sub(known.progress.durable.seq.0) > ops,
        Retention::UntilAge(age) => waited_us > micros(age),
        Retention::Required | Retention::Observer => false,
    });
    if !is_due || laggards.is_empty() {
        return false;
    }
    for (name, known) in &mut laggards {
        known.is_evicted = true;
        state.evicted.push((*name).clone());
    }
    state.registry.revision += 1;
    true
}
