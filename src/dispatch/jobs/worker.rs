//! The public API of a worker: its builder, and the handle from which the application takes jobs.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::JobError;
use super::job::Job;
use super::message::{QUEUE, WORKER};
use super::worker_shared::{WorkerHandle, WorkerShared};
use super::worker_state::WorkerState;
use crate::base::deadline::{Changed, Deadline, is_done, unless_timed_out};
use crate::base::time::Now;
use crate::dispatch::sessions::open_channel;
use crate::error::in_range;
use crate::task::{Next, Place, Task};
use crate::{Error, Fault, Node};

const MAX_PREFETCH: u32 = 1 << 16;

/// Configures a worker. Get one from [`Worker::builder`].
#[derive(Debug)]
#[must_use = "a worker does nothing until it is run"]
pub struct WorkerBuilder {
    queue: String,
    prefetch: u32,
    receive_and_delete: bool,
}

impl WorkerBuilder {
    /// Sets how many jobs to buffer from each queue, in addition to those that threads are waiting
    /// for: none by default, and at most 65,536.
    ///
    /// Each round trip to a queue waits for a disk sync, so short jobs need a prefetch of hundreds.
    /// To choose by priority between the jobs of several queues, a worker needs at least 1.
    ///
    /// A prefetched job that has not been started when half of its lease has passed is given back to
    /// its queue. That does not count as an attempt.
    pub fn prefetch(self, jobs: u32) -> Self {
        Self { prefetch: jobs, ..self }
    }

    /// Makes each job count as completed as soon as it is sent to this worker, so that it is run *at
    /// most* once.
    ///
    /// Such a job has no lease and no result. If the worker dies, the jobs that it was running or had
    /// prefetched are lost.
    pub fn receive_and_delete(self) -> Self {
        Self { receive_and_delete: true, ..self }
    }

    /// Starts the worker. It takes jobs from every queue with its name, on `node` and on its peers.
    ///
    /// # Errors
    /// If the name or a setting is not valid, or the node already has a worker for this queue. Clone
    /// that worker instead.
    pub fn run(self, node: &Node) -> Result<Worker, Error> {
        let Self { queue, prefetch, receive_and_delete } = self;
        in_range("the prefetch", prefetch, 0..=MAX_PREFETCH)?;
        let channel = open_channel(node, &queue, WORKER, QUEUE)?;
        let task = node.task(&format!("the worker for {queue:?}"), Place::Loop);
        channel.set_waker(task.waker());
        let state = WorkerState::new(channel, prefetch, receive_and_delete, Now::read().instant);
        let shared = Arc::new(WorkerShared {
            queue_name: queue,
            state: Mutex::new(state),
            state_changed: Changed::default(),
            waker: task.waker(),
        });
        task.run(WorkerTask(shared.clone()))?;
        Ok(Worker(WorkerHandle::new(shared)))
    }
}

/// Takes jobs from all queues with a given name. Clone it for each thread that runs jobs.
///
/// The worker closes when every clone, job and receipt has been dropped. It then gives back the jobs
/// that it has not started.
#[derive(Clone)]
pub struct Worker(WorkerHandle);

impl Worker {
    /// Starts building a worker for the queues with this name.
    pub fn builder(queue: &str) -> WorkerBuilder {
        WorkerBuilder { queue: queue.into(), prefetch: 0, receive_and_delete: false }
    }

    /// Takes the prefetched job of the highest priority, or waits for a job to arrive.
    ///
    /// # Errors
    /// If no job arrives within `timeout`, or the worker is being drained.
    pub fn next(&self, timeout: Duration) -> Result<Job, JobError> {
        let shared = self.0.shared();
        // Set only if there is a wait, which saves a clock read when a job is buffered.
        let mut deadline = None;
        let mut state = shared.state.lock();
        loop {
            if let Some(job) = self.take_job(&mut state)? {
                return Ok(job);
            }
            state.waiters += 1;
            let waited = deadline
                .get_or_insert_with(|| Deadline::after(timeout))
                .wait(&shared.state_changed.threads, &mut state);
            state.waiters -= 1;
            waited?;
        }
    }

    /// Takes a job if one has arrived, and otherwise asks the queues for one.
    ///
    /// # Errors
    /// As for `next`.
    pub fn try_next(&self) -> Result<Option<Job>, JobError> {
        unless_timed_out(self.next(Duration::ZERO))
    }

    /// As [`next`](Self::next), as a future. One that is dropped has taken no job.
    ///
    /// # Errors
    /// As for `next`.
    pub async fn next_async(&self) -> Result<Job, JobError> {
        let shared = self.0.shared();
        let mut waiter = Waiter { shared, is_counted: false };
        let attempt = || {
            let mut state = shared.state.lock();
            waiter.set_counted(&mut state, false);
            let job = self.take_job(&mut state)?;
            waiter.set_counted(&mut state, job.is_none());
            job.ok_or(JobError::TimedOut)
        };
        shared.state_changed.retry(attempt).await
    }

    #[inline]
    fn take_job(&self, state: &mut WorkerState) -> Result<Option<Job>, JobError> {
        if !state.may_yield_jobs() {
            return Err(JobError::Closed);
        }
        let job = state.take_job(Now::read().instant);
        if state.needs_refill() && state.request_report() {
            self.0.shared().waker.wake_by_ref();
        }
        Ok(job.map(|job| Job::new(self.0.clone(), job)))
    }

    /// Changes the [prefetch](WorkerBuilder::prefetch), to at most 65,536. Jobs that have already
    /// been prefetched are kept.
    pub fn set_prefetch(&self, jobs: u32) {
        self.0.shared().state.lock().set_prefetch(jobs.min(MAX_PREFETCH));
    }

    /// The names of the nodes whose queues this worker is connected to now.
    pub fn queues(&self) -> Vec<String> {
        self.0.shared().state.lock().queue_names()
    }

    /// Shuts the worker down gracefully. It stops taking jobs, and gives back those that it has not
    /// started. It closes once the running jobs are settled and every outcome is on its queue's disk.
    ///
    /// With [`receive_and_delete`](WorkerBuilder::receive_and_delete), jobs cannot be given back, so
    /// [`next`](Self::next) still returns those that were already sent.
    ///
    /// # Errors
    /// If that takes longer than `timeout`. The worker then continues to drain, and this can be
    /// called again.
    pub fn drain(&self, timeout: Duration) -> Result<(), JobError> {
        let shared = self.0.shared();
        let deadline = Deadline::after(timeout);
        let mut state = shared.state.lock();
        if !state.is_stopping() {
            state.begin_drain();
            shared.waker.wake_by_ref();
            shared.state_changed.notify_all();
        }
        while !state.is_drained() {
            if state.is_closed() {
                return Err(JobError::Closed);
            }
            deadline.wait(&shared.state_changed.threads, &mut state)?;
        }
        drop(state);
        shared.close();
        Ok(())
    }

    /// Begins to [drain](Self::drain), and returns whether that is over.
    ///
    /// # Errors
    /// As for `drain`.
    pub fn try_drain(&self) -> Result<bool, JobError> {
        is_done(self.drain(Duration::ZERO))
    }

    /// As [`drain`](Self::drain), as a future. The worker goes on draining if that is dropped.
    ///
    /// # Errors
    /// As for `drain`.
    pub async fn drain_async(&self) -> Result<(), JobError> {
        self.0.shared().state_changed.retry(|| self.drain(Duration::ZERO)).await
    }
}

/// Counts a future among those that wait for a job, until it has one or is dropped.
struct Waiter<'a> {
    shared: &'a WorkerShared,
    is_counted: bool,
}

impl Waiter<'_> {
    fn set_counted(&mut self, state: &mut WorkerState, is_counted: bool) {
        state.waiters = state.waiters + u32::from(is_counted) - u32::from(self.is_counted);
        self.is_counted = is_counted;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.is_counted {
            self.shared.state.lock().waiters -= 1;
        }
    }
}

/// Drives the [`WorkerState`] from the node's event loop.
struct WorkerTask(Arc<WorkerShared>);

impl Task for WorkerTask {
    fn step(&mut self, _: &Node, now: Instant) -> Result<Next, Fault> {
        let mut state = self.0.state.lock();
        let next = state.step(now);
        let should_notify = state.take_should_notify();
        drop(state);
        if should_notify {
            self.0.state_changed.notify_all();
        }
        Ok(next)
    }
}

impl Drop for WorkerTask {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.0.shared().queue_name).finish()
    }
}
