//! A job in a worker's hands, and the queue's answer to what became of it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::bench::{Answer, Grant};
use super::entry::Entry;
use super::message::{Blob, Verdict};
use super::{JobError, JobId, MAX_PAYLOAD, Worker};
use crate::base::patience::Patience;
use crate::dispatch::rank;
use crate::wire::{Headers, micros};

/// One attempt at a job. Until it [expires](Self::expires), no other worker has the job.
///
/// Dropping it abandons it. To make its effects exactly once, store its [id](Self::id) in the
/// transaction that holds them, and skip a job whose id is there.
pub struct Job {
    /// Absent once it is settled.
    worker: Option<Worker>,
    grant: Arc<Grant>,
    place: u32,
    entry: Bytes,
    until: Option<Instant>,
    renewal: Option<Receipt>,
}

/// Tells whether the queue has taken a worker's word. That is sent whether or not this is kept.
#[derive(Clone)]
pub struct Receipt {
    worker: Worker,
    answer: Result<Arc<OnceLock<Answer>>, JobError>,
    place: u32,
}

impl Job {
    pub(super) fn new(worker: Worker, grant: Arc<Grant>, place: u32, entry: Bytes) -> Self {
        Self { worker: Some(worker), until: grant.until, grant, place, entry, renewal: None }
    }

    #[inline]
    fn entry(&self) -> Entry<'_> {
        Entry::take(&mut &*self.entry).expect("it was checked as it arrived")
    }

    /// Its id, which is the same at every attempt.
    pub fn id(&self) -> JobId {
        self.grant.head.id(self.entry().seq)
    }

    /// The application's bytes.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.entry().payload
    }

    /// Its key, if it was given one.
    pub fn key(&self) -> Option<&[u8]> {
        self.entry().key
    }

    /// The value of its first header with this name.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().find(|header| header.0 == name).map(|header| header.1)
    }

    /// Its headers, in the order given.
    pub fn headers(&self) -> Headers<'_> {
        self.entry().headers()
    }

    /// Its priority.
    pub fn priority(&self) -> i8 {
        rank(self.grant.head.rank as i8) as i8
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.entry().failures.saturating_add(1)
    }

    /// The earliest that its lease can end, or `None` if it was [deleted](super::WorkerBuilder::receive_and_delete).
    pub fn expires(&self) -> Option<Instant> {
        let renewed = self.renewal.as_ref().and_then(|renewal| renewal.answered()?.ok());
        self.until.map(|until| renewed.map_or(until, |renewed| renewed.max(until)))
    }

    /// Asks for a whole lease again. Once the queue has agreed, [`expires`](Self::expires) shows it.
    pub fn renew(&mut self) -> Receipt {
        if let Some(open) = self.renewal.as_ref().filter(|renewal| renewal.answered().is_none()) {
            return open.clone();
        }
        self.until = self.expires();
        let worker = self.worker.clone().expect("it is not settled");
        let renewal = self.tell(worker, Verdict::Renew);
        self.renewal.insert(renewal).clone()
    }

    /// Ends it as done.
    #[inline]
    pub fn complete(self) -> Receipt {
        self.settle(Verdict::Complete { result: None })
    }

    /// Ends it as done, with a result for [`Queue::result`](super::Queue::result).
    pub fn complete_with(self, result: impl AsRef<[u8]>) -> Receipt {
        let result = result.as_ref();
        if result.len() > MAX_PAYLOAD {
            let error = JobError::TooLarge(result.len());
            let receipt = self.reject(&error);
            return Receipt { answer: Err(error), ..receipt };
        }
        self.settle(Verdict::Complete { result: Some(Blob(result.into())) })
    }

    /// Fails this attempt. The job is tried again after the queue's back-off, unless this was its last.
    pub fn abandon(self, reason: impl fmt::Display) -> Receipt {
        self.settle(Verdict::Abandon { reason: reason.to_string(), pause_us: None })
    }

    /// As [`abandon`](Self::abandon), with a pause of the worker's choosing.
    pub fn abandon_for(self, pause: Duration, reason: impl fmt::Display) -> Receipt {
        self.settle(Verdict::Abandon { reason: reason.to_string(), pause_us: Some(micros(pause)) })
    }

    /// Gives it back at once, and has no attempt counted.
    pub fn release(self) -> Receipt {
        self.settle(Verdict::Release)
    }

    /// Makes it a dead letter at once.
    pub fn reject(self, reason: impl fmt::Display) -> Receipt {
        self.settle(Verdict::Reject { reason: reason.to_string() })
    }

    #[inline]
    fn settle(mut self, verdict: Verdict) -> Receipt {
        let worker = self.worker.take().expect("it is settled only once");
        self.tell(worker, verdict)
    }

    #[inline]
    fn tell(&self, worker: Worker, verdict: Verdict) -> Receipt {
        let (answer, needs_step) =
            worker.shared().bench.lock().settle(&self.grant, self.place, verdict);
        if needs_step {
            worker.shared().waker.wake_by_ref();
        }
        Receipt { worker, answer: Ok(answer), place: self.place }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.tell(
                worker,
                Verdict::Abandon {
                    reason: "its worker dropped it, or panicked".into(),
                    pause_us: None,
                },
            );
        }
    }
}

impl Receipt {
    /// If the word was taken, when a lease that it renewed ends.
    fn answered(&self) -> Option<Result<Instant, JobError>> {
        match self.answer.as_ref().map(|answer| answer.get()) {
            Err(error) => Some(Err(error.clone())),
            Ok(answer) => answer.map(|answer| match answer.refused.contains(&self.place) {
                false => Ok(answer.until),
                true if answer.is_repeat => Err(JobError::InDoubt),
                true => Err(JobError::LeaseEnded),
            }),
        }
    }

    /// Waits until the queue has taken it, and has that on its disk. [`Duration::ZERO`] only asks.
    ///
    /// # Errors
    /// If the lease had ended, or the time runs out, as it does while the queue is out of reach.
    pub fn wait(&self, timeout: Duration) -> Result<(), JobError> {
        let (shared, patience) = (self.worker.shared(), Patience::new(Some(timeout)));
        let mut bench = shared.bench.lock();
        if self.answered().is_none() && !timeout.is_zero() && bench.hurry() {
            shared.waker.wake_by_ref();
        }
        loop {
            match self.answered() {
                Some(answer) => return answer.map(drop),
                None if bench.is_closed => return Err(JobError::Closed),
                None => patience.wait(&shared.changed, &mut bench)?,
            }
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
        f.debug_tuple("Receipt").field(&self.answered().map(|answer| answer.map(drop))).finish()
    }
}
