//! One timer for each of many keys, of which only the earliest costs anything to check.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(crate) struct Timers<K> {
    by_time: BTreeSet<(Instant, K)>,
    by_key: BTreeMap<K, Instant>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Copy + Ord> Timers<K> {
    /// Has the key's timer expire at `time` or sooner.
    ///
    /// A timer that is set for earlier stays, since most deadlines keep moving away and moving the
    /// timer each time would cost more than one needless expiry. So on expiry, check what is due.
    pub fn expire_by(&mut self, key: K, time: Instant) {
        if self.by_key.get(&key).is_none_or(|&old| time < old) {
            self.cancel(key);
            self.by_key.insert(key, time);
            self.by_time.insert((time, key));
        }
    }

    pub fn cancel(&mut self, key: K) {
        if let Some(time) = self.by_key.remove(&key) {
            self.by_time.remove(&(time, key));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(time, _)| time)
    }

    pub fn pop_expired(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|&&(time, _)| time <= now)?;
        self.cancel(key);
        Some(key)
    }
}
