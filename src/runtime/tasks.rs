//! The application's tasks that are running, so that a shutdown can stop them and wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use slab::Slab;

use crate::base::doorbell::Doorbell;
use crate::base::notifier::Notifier;

pub(crate) struct TaskTable {
    running: Mutex<Slab<Arc<Notifier>>>,
    is_stopping: AtomicBool,
    loop_bell: Arc<Doorbell>,
}

/// Keeps a task in the table.
pub(crate) struct RunningTask {
    table: Arc<TaskTable>,
    key: usize,
}

impl TaskTable {
    pub(super) fn new(loop_bell: Arc<Doorbell>) -> Arc<Self> {
        Arc::new(Self { running: Mutex::default(), is_stopping: AtomicBool::new(false), loop_bell })
    }

    /// `notifier` wakes the task.
    pub fn add(self: &Arc<Self>, notifier: Arc<Notifier>) -> RunningTask {
        RunningTask { table: self.clone(), key: self.running.lock().insert(notifier) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.lock().is_empty()
    }

    pub(super) fn stop_all(&self) {
        let running = self.running.lock();
        self.is_stopping.store(true, Ordering::Release);
        running.iter().for_each(|(_, notifier)| notifier.notify());
    }
}

impl RunningTask {
    pub fn must_stop(&self) -> bool {
        self.table.is_stopping.load(Ordering::Acquire)
    }
}

impl Drop for RunningTask {
    fn drop(&mut self) {
        self.table.running.lock().remove(self.key);
        self.table.loop_bell.ring();
    }
}
