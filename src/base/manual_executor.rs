//! An executor for tests, whose jobs move only when the test says so.

use std::io;
use std::mem;
use std::time::Instant;

use parking_lot::Mutex;

use super::job::{BoxedJob, Executor, Placement, Step};

#[derive(Default)]
pub struct ManualExecutor(Mutex<Vec<(Placement, BoxedJob, Step)>>);

impl Executor for ManualExecutor {
    fn spawn(&self, placement: Placement, job: BoxedJob) -> io::Result<()> {
        self.0.lock().push((placement, job, Step::Again));
        Ok(())
    }
}

impl ManualExecutor {
    /// Polls the jobs that are due and that `may_run` lets through. Returns whether there were any.
    ///
    /// A job that nobody has woken is not polled, so a lost wake-up shows as a stall.
    pub fn step(&self, now: Instant, mut may_run: impl FnMut(Placement) -> bool) -> bool {
        // A job may spawn another, so the list is not locked while they run.
        let mut jobs = mem::take(&mut *self.0.lock());
        let mut has_polled = false;
        jobs.retain_mut(|(placement, job, next)| {
            let is_due = match *next {
                Step::Sleep(until) => job.is_notified() || until.is_some_and(|at| now >= at),
                Step::Again | Step::Yield | Step::Done => true,
            };
            if is_due && may_run(*placement) {
                *next = job.poll(now);
                has_polled = true;
            }
            *next != Step::Done
        });
        self.0.lock().splice(..0, jobs);
        has_polled
    }

    /// Drops every job, as the end of a process does.
    pub fn clear(&self) {
        let jobs = mem::take(&mut *self.0.lock());
        drop(jobs);
    }
}
