//! The application's end of a worker.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::bench::Bench;
use super::message::{QUEUE, WORKER};
use super::{Job, JobError};
use crate::base::patience::Patience;
use crate::base::time::Now;
use crate::dispatch::{channel, in_range};
use crate::task::{Next, Place, Task};
use crate::{Error, Fault, Node};

const MAX_PREFETCH: u32 = 1 << 16;

/// A worker that is being set up, from [`Worker::builder`].
#[derive(Debug)]
#[must_use = "a worker does nothing until it is run"]
pub struct WorkerBuilder {
    queue: String,
    prefetch: u32,
    deletes: bool,
}

impl WorkerBuilder {
    /// Keeps up to so many jobs of each queue at hand, beyond those that are being waited for: by
    /// default none, and at most 65,536.
    ///
    /// It takes at least 1 for a worker to compare the priorities of several queues' jobs.
    /// Each round trip to a queue waits for its disk, so short jobs need hundreds. A job that is still
    /// unbegun when half its lease has gone is given back, and that counts as no attempt.
    pub fn prefetch(self, jobs: u32) -> Self {
        Self { prefetch: jobs, ..self }
    }

    /// Has each job count as completed as soon as it is sent here, so that it is run *at most* once.
    ///
    /// It has no lease and no result, and is lost if the worker ends with it, prefetched or not.
    pub fn receive_and_delete(self) -> Self {
        Self { deletes: true, ..self }
    }

    /// Takes jobs from each queue of that name on a peer of `node`, or on `node` itself.
    ///
    /// # Errors
    /// If the name or a setting is not valid, or the node has such a worker: clone that.
    pub fn run(self, node: &Node) -> Result<Worker, Error> {
        let Self { queue, prefetch, deletes } = self;
        in_range("the prefetch", prefetch, 0..=MAX_PREFETCH)?;
        let channel = channel(node, &queue, [WORKER, QUEUE])?;
        let task = node.task(&format!("the worker for {queue:?}"), Place::Loop);
        channel.set_waker(task.waker());
        let bench = Mutex::new(Bench::new(channel, prefetch, deletes, Now::read().instant));
        let shared =
            Arc::new(Shared { queue, bench, changed: Condvar::new(), waker: task.waker() });
        task.run(Working(shared.clone())).map(|()| Worker(Arc::new(Handle(shared))))
    }
}

/// Takes jobs from the queues of one name. Clone it for each thread that runs them.
///
/// It ends with its last clone and its last job, and gives back the jobs that it has not begun.
#[derive(Clone)]
pub struct Worker(Arc<Handle>);

struct Handle(Arc<Shared>);

pub(super) struct Shared {
    queue: String,
    pub bench: Mutex<Bench>,
    pub changed: Condvar,
    pub waker: Waker,
}

impl Worker {
    /// Begins a worker for the queues with this name.
    pub fn builder(queue: &str) -> WorkerBuilder {
        WorkerBuilder { queue: queue.into(), prefetch: 0, deletes: false }
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Takes the most urgent job that is at hand, or waits for one.
    ///
    /// # Errors
    /// If none comes within `timeout`, or the worker is being drained.
    pub fn next(&self, timeout: Duration) -> Result<Job, JobError> {
        let (shared, mut patience) = (self.shared(), None);
        let mut bench = shared.bench.lock();
        while bench.has_more() {
            let job = bench.take(Now::read().instant);
            if bench.is_short() && bench.hurry() {
                shared.waker.wake_by_ref();
            }
            if let Some((grant, place, entry)) = job {
                return Ok(Job::new(self.clone(), grant, place, entry));
            }
            bench.waiters += 1;
            let waited = patience
                .get_or_insert_with(|| Patience::new(Some(timeout)))
                .wait(&shared.changed, &mut bench);
            bench.waiters -= 1;
            waited?;
        }
        Err(JobError::Closed)
    }

    /// Changes its [prefetch](WorkerBuilder::prefetch), to at most 65,536. Jobs that are at hand stay so.
    pub fn set_prefetch(&self, jobs: u32) {
        self.shared().bench.lock().set_prefetch(jobs.min(MAX_PREFETCH));
    }

    /// The nodes whose queue it is linked with now, by name.
    pub fn queues(&self) -> Vec<String> {
        self.shared().bench.lock().queues()
    }

    /// Takes no more jobs, and gives back those that it has not begun. Then waits until the rest are
    /// settled and every outcome is on its queue's disk, and ends the worker.
    ///
    /// Jobs that were deleted as they were sent cannot be given back, so [`next`](Self::next) still hands those out.
    ///
    /// # Errors
    /// If that takes longer than `timeout`. It then goes on draining, and this can be called again.
    pub fn drain(&self, timeout: Duration) -> Result<(), JobError> {
        let (shared, patience) = (self.shared(), Patience::new(Some(timeout)));
        let mut bench = shared.bench.lock();
        bench.begin_drain();
        shared.waker.wake_by_ref();
        shared.changed.notify_all();
        while !bench.is_drained() {
            if bench.is_closed {
                return Err(JobError::Closed);
            }
            patience.wait(&shared.changed, &mut bench)?;
        }
        drop(bench);
        shared.close();
        Ok(())
    }
}

impl Shared {
    fn close(&self) {
        self.bench.lock().close(Now::read().instant);
        self.changed.notify_all();
        self.waker.wake_by_ref();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
    }
}

struct Working(Arc<Shared>);

impl Task for Working {
    fn step(&mut self, _: &Node, now: Instant) -> Result<Next, Fault> {
        let mut bench = self.0.bench.lock();
        let next = bench.step(now);
        let has_news = bench.take_news();
        drop(bench);
        if has_news {
            self.0.changed.notify_all();
        }
        Ok(next)
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.shared().queue).finish()
    }
}
