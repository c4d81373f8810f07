//! The result of one piece of blocking work, which a pool computes while the caller goes on.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::fault::{Failure, Fault, guarded};
use super::job::{BoxedJob, Executor, Job, Placement, PoolKind, Step};
use super::notifier::Notifier;

type Slot<T> = Mutex<Option<Result<T, Failure>>>;

/// Dropping it cancels work that has not begun.
pub(crate) struct Pending<T>(Arc<Slot<T>>);

impl<T: Send + 'static> Pending<T> {
    /// Starts `work`. `when_done` is notified once the result can be taken.
    pub fn spawn(
        executor: &dyn Executor,
        pool: PoolKind,
        when_done: Arc<Notifier>,
        work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> Self {
        let slot = Arc::default();
        let job = RunOnce { work: Some(work), slot: Arc::downgrade(&slot), when_done };
        let job = BoxedJob::new(job, Notifier::new());
        if let Err(error) = executor.spawn(Placement::Pool(pool), job) {
            *slot.lock() = Some(Err(Failure::new(error)));
        }
        Self(slot)
    }

    pub fn is_ready(&self) -> bool {
        self.0.lock().is_some()
    }

    /// The result, once there is one. It is given only once.
    pub fn take(&self) -> Option<Result<T, Failure>> {
        self.0.lock().take()
    }
}

struct RunOnce<F, T> {
    work: Option<F>,
    slot: Weak<Slot<T>>,
    when_done: Arc<Notifier>,
}

impl<F, T> RunOnce<F, T> {
    fn finish(&self, result: Result<T, Failure>) {
        if let Some(slot) = self.slot.upgrade() {
            *slot.lock() = Some(result);
            self.when_done.notify();
        }
    }
}

impl<F: FnOnce() -> Result<T, Fault> + Send, T: Send> Job for RunOnce<F, T> {
    fn poll(&mut self, _: Instant) -> Step {
        if let Some(work) = self.work.take().filter(|_| self.slot.strong_count() > 0) {
            self.finish(guarded(work));
        }
        Step::Done
    }

    fn handle_panic(&mut self, panic: Failure) {
        self.finish(Err(panic));
    }
}
