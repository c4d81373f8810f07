//! Makes any use after `fork` an error, where it would otherwise hang or spoil the parent's ring.
//!
//! A child has copies of its parent's objects, and none of its threads. The locks that those held stay locked
//! and their queues stay half changed, including the process-wide ones of parking_lot. So if any such thread
//! ran, the child cannot start a node of its own either.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::errors::raise;

/// How many forks lie between the process that imported the package and this one.
static FORKS: AtomicU64 = AtomicU64::new(0);
static NODES: AtomicU64 = AtomicU64::new(0);
static THREADS: AtomicU64 = AtomicU64::new(0);
static WAS_FORKED_WHILE_ACTIVE: AtomicBool = AtomicBool::new(false);

/// Must be called before each fork. The threads of a node that has just been closed take a moment to end.
#[pyfunction]
pub fn prepare_fork(py: Python<'_>) {
    let deadline = Instant::now() + Duration::from_secs(2);
    py.detach(|| {
        while has_any(&THREADS) && !has_any(&NODES) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

fn has_any(count: &AtomicU64) -> bool {
    count.load(Ordering::Acquire) > 0
}

/// Must be called in the child of each fork.
#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    WAS_FORKED_WHILE_ACTIVE.store(has_any(&NODES) || has_any(&THREADS), Ordering::Relaxed);
}

fn error(what: &str) -> PyErr {
    raise::ForkError::new_err(format!(
        "{what}: make nodes only after the last fork, or start processes with \
         multiprocessing.get_context(\"spawn\")"
    ))
}

/// Counts a node that runs, or one of its threads.
pub struct Activity(&'static AtomicU64);

impl Activity {
    pub fn of_node() -> PyResult<Self> {
        if WAS_FORKED_WHILE_ACTIVE.load(Ordering::Relaxed) {
            return Err(error("this process was forked while a node ran, so it cannot run one"));
        }
        Ok(Self::new(&NODES))
    }

    /// Counts the calling thread until it ends.
    pub fn count_this_thread() {
        thread_local!(static THREAD: Activity = Activity::new(&THREADS));
        THREAD.with(|_| ());
    }

    fn new(count: &'static AtomicU64) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

/// A value that only the process which made it may use, or drop.
pub struct Local<T> {
    /// Absent only while this is dropped.
    value: Option<T>,
    forks: u64,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), forks: FORKS.load(Ordering::Relaxed) }
    }

    pub fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Ordering::Relaxed)
    }

    pub fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| !self.is_inherited());
        value.ok_or_else(|| {
            error("this belongs to the parent process, and does not work after a fork")
        })
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
