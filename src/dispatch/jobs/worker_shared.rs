//! The state that a worker's handles, jobs and receipts share with its task.

use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;

use super::worker_state::WorkerState;
use crate::base::deadline::Changed;
use crate::base::time::Now;

pub(super) struct WorkerShared {
    pub queue_name: String,
    pub state: Mutex<WorkerState>,
    /// Wakes whoever waits for a job, for a confirmation or for a drain to finish.
    pub state_changed: Changed,
    /// Wakes the worker's task.
    pub waker: Waker,
}

impl WorkerShared {
    pub fn close(&self) {
        self.state.lock().close(Now::read().instant);
        self.state_changed.notify_all();
        self.waker.wake_by_ref();
    }
}

/// The application's reference to a worker, held by each `Worker`, `Job` and `Receipt`. Dropping the
/// last one closes the worker.
#[derive(Clone)]
pub(super) struct WorkerHandle(Arc<CloseOnDrop>);

/// Counted apart from the task's reference, which must not keep the worker open.
struct CloseOnDrop(Arc<WorkerShared>);

impl WorkerHandle {
    pub fn new(shared: Arc<WorkerShared>) -> Self {
        Self(Arc::new(CloseOnDrop(shared)))
    }

    pub fn shared(&self) -> &WorkerShared {
        &self.0.0
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}
