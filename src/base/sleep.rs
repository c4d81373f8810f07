//! A pause for a future, timed by whatever runs a job.

use std::time::{Duration, Instant};

use async_channel::Sender;

use super::fault::Failure;
use super::job::{BoxedJob, Job, Step};
use super::notifier::Notifier;
use super::time::Now;

/// A job that is done after `time`, and a future that ends when that job is dropped.
pub(crate) fn sleep(time: Duration) -> (BoxedJob, impl Future<Output = ()>) {
    let (_alive, ended) = async_channel::bounded(1);
    let timer = Timer { until: Now::read().instant + time, _alive };
    (BoxedJob::new(timer, Notifier::new()), async move { _ = ended.recv().await })
}

struct Timer {
    until: Instant,
    _alive: Sender<()>,
}

impl Job for Timer {
    fn poll(&mut self, now: Instant) -> Step {
        if now < self.until { Step::Sleep(Some(self.until)) } else { Step::Done }
    }

    fn handle_panic(&mut self, _: Failure) {}
}
