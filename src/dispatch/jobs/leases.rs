//! The in-memory index of a queue's active leases. Consecutive jobs that were leased together share
//! one record, a *run*.

use std::collections::BTreeMap;
use std::time::Instant;

use super::message::Span;
use crate::base::time::earlier;

#[derive(Default)]
pub(super) struct Leases {
    /// Keyed by chunk number and the index of the run's first job.
    runs: BTreeMap<(u64, u32), Run>,
    /// A lower bound: no lease expires before this. Only [`Self::expire`] makes it exact again.
    pub earliest_expiry: Option<Instant>,
    /// When the leases that were recovered as the store opened expire. Those may be longer than the
    /// configured lease, and a renewal must not shorten them.
    pub recovered_expiry: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Run {
    /// The index after the run's last job.
    end: u32,
    expires_at: Instant,
}

impl Leases {
    pub fn add(&mut self, span: Span, expires_at: Instant) {
        self.runs.insert((span.chunk, span.first), Run { end: span.indexes().end, expires_at });
        self.earliest_expiry = earlier(self.earliest_expiry, Some(expires_at));
    }

    pub fn in_chunk(&self, chunk: u64) -> impl Iterator<Item = Span> {
        self.runs
            .range((chunk, 0)..=(chunk, u32::MAX))
            .map(move |(&(_, first), run)| Span::new(chunk, first..run.end))
    }

    /// Removes the leases within `span`, and returns them in order. A run that is only partly
    /// within `span` is split.
    pub fn remove(&mut self, span: Span) -> Vec<Span> {
        let chunk = span.chunk;
        let wanted = span.indexes();
        let mut removed = Vec::new();
        while let Some((&(_, first), &Run { end, expires_at })) =
            self.runs.range((chunk, 0)..(chunk, wanted.end)).next_back()
            && end > wanted.start
            && !wanted.is_empty()
        {
            self.runs.remove(&(chunk, first));
            for kept in [first..wanted.start, wanted.end..end] {
                if !kept.is_empty() {
                    self.runs.insert((chunk, kept.start), Run { end: kept.end, expires_at });
                }
            }
            removed.push(Span::new(chunk, first.max(wanted.start)..end.min(wanted.end)));
        }
        removed.reverse();
        removed
    }

    /// Removes and returns the leases that have expired. This scans every run.
    pub fn expire(&mut self, now: Instant) -> Vec<Span> {
        let expired = self
            .runs
            .extract_if(.., |_, run| run.expires_at <= now)
            .map(|((chunk, first), run)| Span::new(chunk, first..run.end))
            .collect();
        self.earliest_expiry = self.runs.values().map(|run| run.expires_at).min();
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_removed_once_however_the_runs_are_split() {
        let mut leases = Leases::default();
        let now = Instant::now();
        leases.add(Span::new(7, 0..4), now);
        leases.add(Span::new(7, 6..9), now);
        assert_eq!(leases.remove(Span::new(7, 2..7)), [Span::new(7, 2..4), Span::new(7, 6..7)]);
        assert_eq!(leases.remove(Span::new(7, 2..7)), []);
        assert_eq!(leases.remove(Span::new(7, 1..1)), []);
        assert_eq!(leases.remove(Span { chunk: 8, first: 0, count: u32::MAX }), []);
        assert_eq!(leases.expire(now), [Span::new(7, 0..2), Span::new(7, 7..9)]);
    }
}
