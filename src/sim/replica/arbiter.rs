//! An arbiter that fails, loses its replies, and carries out a change long after it was asked to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Fault;
use crate::replica::Arbiter;
use crate::wire::{Quorum, SetRecord};

#[derive(Default)]
pub struct Store {
    record: Option<Vec<u8>>,
    decoded: Option<SetRecord>,
    /// For each term, the last record from before its leader was active.
    claims: BTreeMap<u32, SetRecord>,
    /// The changes that are on their way, each as what it expects and what it stores.
    delayed: Vec<(Option<Vec<u8>>, Vec<u8>)>,
    pub rng: fastrand::Rng,
    /// Of a hundred calls, so many fail.
    pub failure_rate: u32,
    pub cut_off: BTreeSet<usize>,
    pub unknown_outcomes: u64,
    pub late_changes: u64,
}

impl Store {
    pub fn record(&self) -> Option<SetRecord> {
        self.decoded.clone()
    }

    pub fn quorum(&self) -> Option<&Quorum> {
        self.decoded.as_ref().map(|record| &record.quorum)
    }

    pub fn claim(&self, term: u32) -> Option<&SetRecord> {
        self.claims.get(&term)
    }

    fn swap(&mut self, expected: Option<&[u8]>, new: &[u8]) -> bool {
        let is_expected = self.record.as_deref() == expected;
        if is_expected {
            self.record = Some(new.into());
            let record = self.decoded.insert(SetRecord::decode(new).unwrap());
            if !record.is_active {
                self.claims.insert(record.term, record.clone());
            }
        }
        is_expected
    }

    /// Carries out one of the delayed changes.
    pub fn deliver_one(&mut self) {
        if !self.delayed.is_empty() {
            let (expected, new) = self.delayed.swap_remove(self.rng.usize(..self.delayed.len()));
            self.late_changes += u64::from(self.swap(expected.as_deref(), &new));
        }
    }
}

/// One node's way to the store. An operator's has no node, and never fails.
pub struct SimArbiter {
    pub store: Arc<Mutex<Store>>,
    pub node: Option<usize>,
}

impl SimArbiter {
    fn fails(&self, store: &mut Store) -> bool {
        self.node.is_some() && store.rng.u32(..100) < store.failure_rate
    }

    fn reach(&self, store: &Store) -> Result<(), Fault> {
        if self.node.is_some_and(|node| store.cut_off.contains(&node)) {
            Err("it is down".into())
        } else {
            Ok(())
        }
    }
}

impl Arbiter for SimArbiter {
    fn read(&mut self, _: &str) -> Result<Option<Vec<u8>>, Fault> {
        let store = &mut *self.store.lock();
        self.reach(store)?;
        if self.fails(store) { Err("it has timed out".into()) } else { Ok(store.record.clone()) }
    }

    fn compare_and_set(
        &mut self,
        _: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        let store = &mut *self.store.lock();
        self.reach(store)?;
        if !self.fails(store) {
            return Ok(store.swap(expected, new));
        }
        store.unknown_outcomes += 1;
        match store.rng.u8(..3) {
            0 => _ = store.swap(expected, new),
            1 => store.delayed.push((expected.map(Vec::from), new.into())),
            _ => {}
        }
        // Its next calls tend to fail too, so that it stays in doubt for a while.
        if store.rng.bool() {
            store.cut_off.extend(self.node);
        }
        Err("it has timed out".into())
    }
}
