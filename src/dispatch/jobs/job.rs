//! A job that the application is running, and the receipt for its outcome.

use std::fmt;
use std::time::{Duration, Instant};

use super::entry::{Entry, MAX_PAYLOAD};
use super::error::JobError;
use super::id::JobId;
use super::message::{Blob, Outcome};
use super::outcomes::ConfirmationSlot;
use super::prefetch::ReceivedJob;
use super::worker_shared::WorkerHandle;
use crate::base::deadline::{Deadline, is_done};
use crate::dispatch::codec::rank_to_priority;
use crate::wire::{Headers, micros};

/// One attempt at a job. No other worker gets the job until its lease [expires](Self::expires).
///
/// Dropping a job [abandons](Self::abandon) it. To make its effects exactly once, store its
/// [id](Self::id) in the same transaction as the effects, and skip a job whose id is already stored.
pub struct Job {
    /// `None` once the job is settled, so that dropping it reports nothing more.
    worker: Option<WorkerHandle>,
    received: ReceivedJob,
    /// The lease's expiry, not counting `last_renewal`.
    expires_at: Option<Instant>,
    last_renewal: Option<Receipt>,
}

/// Tells whether the queue has accepted a job's outcome or renewal. Those are sent even if the
/// receipt is dropped.
#[derive(Clone)]
pub struct Receipt {
    worker: WorkerHandle,
    /// An error here was found by the worker itself, and takes the place of the queue's confirmation.
    confirmation: Result<ConfirmationSlot, JobError>,
    /// The job's index in its chunk, as one confirmation can cover many jobs.
    index: u32,
}

impl Job {
    pub(super) fn new(worker: WorkerHandle, received: ReceivedJob) -> Self {
        let expires_at = received.batch.expires_at;
        Self { worker: Some(worker), received, expires_at, last_renewal: None }
    }

    #[inline]
    fn entry(&self) -> Entry<'_> {
        Entry::take(&mut &*self.received.entry).expect("it was checked as it arrived")
    }

    /// The job's id, which is the same at every attempt.
    pub fn id(&self) -> JobId {
        self.received.batch.header.job_id(self.entry().seq)
    }

    /// The application's bytes.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.entry().payload
    }

    /// The job's key, if it was given one.
    pub fn key(&self) -> Option<&[u8]> {
        self.entry().key
    }

    /// The value of the first header with this name.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().find(|&(other, _)| other == name).map(|(_, value)| value)
    }

    /// The job's headers, in the order in which they were given.
    pub fn headers(&self) -> Headers<'_> {
        self.entry().headers()
    }

    /// The job's priority.
    pub fn priority(&self) -> i8 {
        rank_to_priority(self.received.batch.header.rank)
    }

    /// Which attempt this is, counting from 1.
    pub fn attempt(&self) -> u32 {
        self.entry().failures.saturating_add(1)
    }

    /// The earliest time at which the lease can expire. `None` with
    /// [`receive_and_delete`](super::WorkerBuilder::receive_and_delete), which has no leases.
    pub fn expires(&self) -> Option<Instant> {
        let expires_at = self.expires_at?;
        match self.last_renewal.as_ref().and_then(Receipt::result) {
            Some(Ok(renewed)) => Some(renewed.max(expires_at)),
            _ => Some(expires_at),
        }
    }

    /// Asks the queue to restart the lease at its full length. Once the queue has confirmed that,
    /// [`expires`](Self::expires) returns the new time.
    pub fn renew(&mut self) -> Receipt {
        if let Some(in_flight) = &self.last_renewal
            && in_flight.result().is_none()
        {
            return in_flight.clone();
        }
        self.expires_at = self.expires();
        let worker = self.worker.clone().expect("it is not settled");
        let renewal = self.report(worker, Outcome::Renew);
        self.last_renewal.insert(renewal).clone()
    }

    /// Acknowledges the job as done.
    #[inline]
    pub fn complete(self) -> Receipt {
        self.settle(Outcome::Complete { result: None })
    }

    /// Acknowledges the job as done, with a result for [`Queue::result`](super::Queue::result).
    pub fn complete_with(self, result: impl AsRef<[u8]>) -> Receipt {
        let result = result.as_ref();
        if result.len() > MAX_PAYLOAD {
            let error = JobError::TooLarge(result.len());
            let receipt = self.reject(&error);
            return Receipt { confirmation: Err(error), ..receipt };
        }
        self.settle(Outcome::Complete { result: Some(Blob(result.into())) })
    }

    /// Fails this attempt. The job is retried after the queue's backoff, or becomes a dead letter if
    /// this was its last attempt.
    pub fn abandon(self, reason: impl fmt::Display) -> Receipt {
        self.settle(Outcome::Abandon { reason: reason.to_string(), backoff_us: None })
    }

    /// Like [`abandon`](Self::abandon), but waits for `pause` in place of the queue's backoff.
    pub fn abandon_for(self, pause: Duration, reason: impl fmt::Display) -> Receipt {
        self.settle(Outcome::Abandon {
            reason: reason.to_string(),
            backoff_us: Some(micros(pause)),
        })
    }

    /// Requeues the job at once, without counting an attempt.
    pub fn release(self) -> Receipt {
        self.settle(Outcome::Release)
    }

    /// Makes the job a dead letter at once, with no further attempts.
    pub fn reject(self, reason: impl fmt::Display) -> Receipt {
        self.settle(Outcome::Reject { reason: reason.to_string() })
    }

    #[inline]
    fn settle(mut self, outcome: Outcome) -> Receipt {
        let worker = self.worker.take().expect("it is settled only once");
        self.report(worker, outcome)
    }

    #[inline]
    fn report(&self, worker: WorkerHandle, outcome: Outcome) -> Receipt {
        let shared = worker.shared();
        let (slot, needs_wake) = shared.state.lock().record_outcome(&self.received, outcome);
        if needs_wake {
            shared.waker.wake_by_ref();
        }
        Receipt { worker, confirmation: Ok(slot), index: self.received.index }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            let reason = "its worker dropped it, or panicked".into();
            self.report(worker, Outcome::Abandon { reason, backoff_us: None });
        }
    }
}

impl Receipt {
    /// `None` until the queue has replied. For an accepted renewal, the value is the new expiry.
    fn result(&self) -> Option<Result<Instant, JobError>> {
        let confirmation = match &self.confirmation {
            Ok(slot) => slot.get()?,
            Err(error) => return Some(Err(error.clone())),
        };
        Some(if !confirmation.refused.contains(&self.index) {
            Ok(confirmation.expires_at)
        } else if confirmation.is_retry {
            Err(JobError::InDoubt)
        } else {
            Err(JobError::LeaseEnded)
        })
    }

    /// Waits until the queue has accepted the outcome and synced it to disk. With
    /// [`Duration::ZERO`], checks without waiting.
    ///
    /// # Errors
    /// If the lease had already ended, or `timeout` passes, as it will while the queue is unreachable.
    pub fn wait(&self, timeout: Duration) -> Result<(), JobError> {
        let shared = self.worker.shared();
        let deadline = Deadline::after(timeout);
        if !timeout.is_zero() {
            self.hurry();
        }
        let mut state = shared.state.lock();
        loop {
            match self.result() {
                Some(result) => return result.map(drop),
                None if state.is_closed() => return Err(JobError::Closed),
                None => deadline.wait(&shared.state_changed.threads, &mut state)?,
            }
        }
    }

    /// Whether the queue has accepted the outcome.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self) -> Result<bool, JobError> {
        is_done(self.wait(Duration::ZERO))
    }

    /// As [`wait`](Self::wait), as a future.
    ///
    /// # Errors
    /// As for `wait`.
    pub async fn wait_async(&self) -> Result<(), JobError> {
        self.hurry();
        self.worker.shared().state_changed.retry(|| self.wait(Duration::ZERO)).await
    }

    /// Somebody is about to wait for this outcome, so it should not linger in the worker.
    fn hurry(&self) {
        let shared = self.worker.shared();
        if self.result().is_none() && shared.state.lock().request_report() {
            shared.waker.wake_by_ref();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job({}, attempt {})", self.id(), self.attempt())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receipt").field(&self.result().map(|result| result.map(drop))).finish()
    }
}
