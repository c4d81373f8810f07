//! What job queues tell operators. It is no part of a node's status, as reading it may wait for a disk.

// Without both features, one end of it is missing.
#![cfg_attr(not(all(feature = "admin", feature = "jobs")), allow(dead_code, unnameable_types))]

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// The device and the inode of a queue's directory, which are the same by any path.
pub type StoreId = (u64, u64);

/// `None` if there is no such directory.
pub fn store_id(dir: &Path) -> Option<StoreId> {
    dir.metadata().ok().map(|about| (about.dev(), about.ino()))
}

/// One job queue.
#[derive(Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct QueueStatus {
    /// Its name.
    pub name: String,
    /// The jobs that wait for a worker, or for their time.
    pub waiting: u64,
    /// The jobs that workers have.
    pub leased: u64,
    /// The jobs that have ever been completed.
    pub completed: u64,
    /// The dead letters.
    pub dead: u64,
    /// How long the oldest job that is due has waited for a worker.
    pub oldest_s: f64,
    /// The workers that are linked with it.
    pub workers: usize,
    /// Where its files are.
    pub store: Option<StoreId>,
}

pub(crate) trait QueueProbe: Send + Sync {
    /// It adds whatever is wrong to `problems`.
    fn measure(&self, problems: &mut Vec<String>) -> QueueStatus;
}

/// The queues that run on a node.
#[derive(Default)]
pub(crate) struct QueueTable(Mutex<Vec<Weak<dyn QueueProbe>>>);

impl QueueTable {
    /// The queue is listed for as long as `probe` lives.
    pub fn add(&self, probe: &Arc<dyn QueueProbe>) {
        let mut probes = self.0.lock();
        probes.retain(|probe| probe.strong_count() > 0);
        probes.push(Arc::downgrade(probe));
    }

    pub fn measure(&self, problems: &mut Vec<String>) -> Vec<QueueStatus> {
        let running = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        running.iter().map(|probe| probe.measure(problems)).collect()
    }
}
