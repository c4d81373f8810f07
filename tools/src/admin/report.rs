//! All that a running command says of itself: its node's status, its queues, and the verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use indicatif::HumanCount;
use oncewire::Node;
use oncewire::jobs::{Queue, Tally};
use oncewire::status::{Obstacle, Status};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A job that has been due for so many seconds with no worker is not merely on its way to one.
const LONG_WAIT_S: f64 = 1.0;

/// A process has one node, so what the node does not know of itself is kept for the process.
static QUEUES: Mutex<Vec<(Queue, Option<StoreId>)>> = Mutex::new(Vec::new());
static PROBLEMS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

/// The device and the inode of a queue's directory, which are the same by any path.
pub type StoreId = (u64, u64);

pub fn store_id(dir: &Path) -> Option<StoreId> {
    dir.metadata().ok().map(|about| (about.dev(), about.ino()))
}

pub fn add_queue(queue: &Queue, dir: &Path) {
    QUEUES.lock().push((queue.clone(), store_id(dir)));
}

pub(super) fn find_queue(store: StoreId) -> Option<Queue> {
    QUEUES.lock().iter().find(|(_, id)| *id == Some(store)).map(|(queue, _)| queue.clone())
}

/// Sets or clears what is wrong with `subject`. Returns whether that is a new problem.
pub fn set_problem(subject: &str, problem: Option<&str>) -> bool {
    let mut problems = PROBLEMS.lock();
    match problem {
        Some(text) => problems.insert(subject.into(), text.into()).as_deref() != Some(text),
        None => {
            problems.remove(subject);
            false
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    status: Status,
    #[serde(default)]
    pub queues: Vec<QueueStatus>,
    /// A healthy node has none.
    #[serde(default)]
    pub problems: Vec<String>,
    /// The producers that a consumer holds back until they are reinstated.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub held_back: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
pub struct QueueStatus {
    pub name: String,
    pub waiting: u64,
    pub leased: u64,
    pub completed: u64,
    pub dead: u64,
    /// How long the oldest job that is due has waited for a worker.
    pub oldest_s: f64,
    pub workers: usize,
    pub store: Option<StoreId>,
}

impl Report {
    pub fn of(node: &Node) -> Self {
        let mut status = node.status();
        crate::advice::add_to_status(&mut status);
        let mut problems = status.problems();
        problems.extend(PROBLEMS.lock().values().cloned());
        let running = QUEUES.lock().clone();
        let queues = running.iter().map(|(queue, store)| measure(queue, *store, &mut problems));
        let held_back = status.consumers.iter().filter(|one| {
            one.stall.as_ref().is_some_and(|stall| stall.obstacle == Some(Obstacle::MaybeForgotten))
        });
        let held_back = held_back.map(|one| one.producer.clone()).collect();
        Self { queues: queues.collect(), status, problems, held_back }
    }

    /// A node of the first release gives no verdict of its own.
    pub fn judged(mut self) -> Self {
        if self.problems.is_empty() {
            self.problems = self.status.problems();
        }
        self
    }
}

impl Deref for Report {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.status
    }
}

fn measure(queue: &Queue, store: Option<StoreId>, problems: &mut Vec<String>) -> QueueStatus {
    let (name, workers) = (queue.name().to_owned(), queue.workers().len());
    let Tally { waiting, leased, completed, dead, .. } = queue.tally();
    let oldest = queue.longest_wait().unwrap_or_else(|error| {
        problems.push(format!("queue {name:?} cannot be read: {error}"));
        None
    });
    let oldest_s = oldest.unwrap_or_default().as_secs_f64();
    if workers == 0 && oldest_s >= LONG_WAIT_S {
        problems.push(format!(
            "queue {name:?} has no worker, and jobs wait ({}): run `oncewire work` for it",
            HumanCount(waiting)
        ));
    }
    QueueStatus { name, waiting, leased, completed, dead, oldest_s, workers, store }
}
