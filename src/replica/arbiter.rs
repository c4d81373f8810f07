//! The store that decides who leads.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::fault::Fault;
use crate::wire::SetRecord;

/// How often a change is tried, where others keep changing the record first.
pub(super) const MAX_ATTEMPTS: usize = 100;

/// Keeps one small record for each replica set, and changes it only by compare-and-set.
///
/// Both calls must be linearizable: each sees every change that was complete when it began, whichever
/// member made it. A change that has succeeded must survive the loss of any machine that the set is to
/// survive. The calls come from a thread of their own, and should give up after a few seconds.
pub trait Arbiter: Send + 'static {
    /// The record of a set, if there is one.
    ///
    /// # Errors
    /// If the store cannot be reached.
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault>;

    /// Stores `new` if the record is `expected`, where `None` is no record. Returns whether it did.
    ///
    /// # Errors
    /// If the outcome is unknown. The change may still take effect later, as long as it compares first.
    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault>;
}

impl Arbiter for Box<dyn Arbiter> {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        (**self).read(set)
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        (**self).compare_and_set(set, expected, new)
    }
}

pub(super) fn read_record(
    arbiter: &mut dyn Arbiter,
    set: &str,
) -> Result<Option<SetRecord>, Fault> {
    let found = arbiter.read(set)?.map(|bytes| SetRecord::decode(&bytes));
    Ok(found.transpose().map_err(|fault| format!("its record of the set {fault}"))?)
}

/// An arbiter for members that share one process, as in a test. Its clones share their records.
#[derive(Clone, Debug, Default)]
pub struct MemoryArbiter(Arc<Mutex<BTreeMap<String, Vec<u8>>>>);

impl Arbiter for MemoryArbiter {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.0.lock().get(set).cloned())
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        let mut records = self.0.lock();
        let is_expected = records.get(set).map(Vec::as_slice) == expected;
        if is_expected {
            records.insert(set.into(), new.into());
        }
        Ok(is_expected)
    }
}
