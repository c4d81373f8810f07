//! Background work, written as state machines that are polled.
//!
//! A job does not know whether it has a thread of its own, shares a pool, runs on the node's loop or
//! is stepped by the simulator. So all of those run the same code.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::fault::{Failure, guarded};
use super::notifier::Notifier;
use super::thread::Spawner;

pub(crate) trait Job: Send {
    /// Does a bounded piece of work. It may be called when there is none.
    fn poll(&mut self, now: Instant) -> Step;

    /// Stops whatever depends on the job, after `poll` has panicked. The job is then dropped.
    fn handle_panic(&mut self, panic: Failure);
}

/// When a job is to be polled next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Again,
    /// As `Again`, but on a node's loop it is polled within the same step, once the links have been written.
    Yield,
    /// When it is notified, or at this time.
    Sleep(Option<Instant>),
    Done,
}

/// A job, with the notifier that wakes it.
pub(crate) struct BoxedJob {
    job: Box<dyn Job>,
    notifier: Arc<Notifier>,
}

impl BoxedJob {
    pub fn new(job: impl Job + 'static, notifier: Arc<Notifier>) -> Self {
        Self { job: Box::new(job), notifier }
    }

    /// The job must be polled once after this without being woken.
    pub fn attach(&self, waker: Waker) {
        self.notifier.attach(waker);
    }

    pub fn poll(&mut self, now: Instant) -> Step {
        self.notifier.clear();
        guarded(|| Ok(self.job.poll(now))).unwrap_or_else(|panic| {
            self.job.handle_panic(panic);
            Step::Done
        })
    }

    #[cfg(test)]
    pub fn is_notified(&self) -> bool {
        self.notifier.is_pending()
    }
}

/// Where a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// On a thread of its own, which gets this name.
    Thread(&'static str),
    Pool(PoolKind),
}

/// Each kind of blocking work has its own threads, so that one which hangs cannot starve the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolKind {
    Sync,
    /// Reading the parts of a ring that may no longer be in memory.
    Read,
    Snapshot,
    NameLookup,
}

pub(crate) trait Executor: Send + Sync {
    /// Polls the job until it is done.
    fn spawn(&self, placement: Placement, job: BoxedJob) -> io::Result<()>;

    /// Keeps no idle thread from now on. It still takes jobs.
    fn close(&self) {}

    /// For threads whose work is no job.
    fn spawner(&self) -> Spawner {
        Spawner::default()
    }
}
