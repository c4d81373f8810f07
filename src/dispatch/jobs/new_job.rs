//! A job is an ordinary op with two optional headers. This file writes and parses those headers.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use super::entry::MAX_PAYLOAD;
use super::id::JobId;
use crate::dispatch::limits::MAX_DURATION;
use crate::{AppendError, Draft, Op, Producer, SharedProducer};

const PRIORITY: &str = "job-priority";
const DELAY_MS: &str = "job-delay-ms";

/// An op's append time comes from a coarse clock, which can be up to one kernel tick behind.
const APPEND_CLOCK_TICK: Duration = Duration::from_millis(10);

/// A job with a priority or a delay. Any other op is a job too, of priority 0 and due at once.
///
/// It only sets the headers `job-priority` and `job-delay-ms`, to decimal numbers.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NewJob<'a> {
    payload: &'a [u8],
    key: Option<&'a [u8]>,
    headers: &'a [(&'a str, &'a [u8])],
    priority: i8,
    delay: Duration,
}

impl<'a> NewJob<'a> {
    /// A job with this payload.
    pub fn new(payload: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            payload: payload.as_ref(),
            key: None,
            headers: &[],
            priority: 0,
            delay: Duration::ZERO,
        }
    }

    /// Sets the key, as [`Draft::key`] does.
    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    /// Sets the headers, as [`Draft::headers`] does.
    pub fn headers(self, headers: &'a [(&'a str, &'a [u8])]) -> Self {
        Self { headers, ..self }
    }

    /// Sets the priority. Among the jobs that are due, the highest priority goes first. Jobs of equal
    /// priority go in the order in which they became due.
    pub fn priority(self, priority: i8) -> Self {
        Self { priority, ..self }
    }

    /// Hides the job from workers for this long after its append, up to ten years.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Appends the job, as [`Producer::append`] does.
    ///
    /// # Errors
    /// As for [`Producer::append`], and if the payload is over [`MAX_PAYLOAD`].
    pub fn append_to(self, producer: &mut Producer) -> Result<JobId, AppendError> {
        crate::wire::Oversize::check("job", self.payload.len(), MAX_PAYLOAD)?;
        let priority = self.priority.to_string();
        let delay_ms = self.delay.as_micros().div_ceil(1000).to_string();
        // A missing header means 0, so a header with that value is left out.
        let job_headers = [(PRIORITY, priority.as_bytes()), (DELAY_MS, delay_ms.as_bytes())]
            .into_iter()
            .filter(|(_, value)| value != b"0");
        let headers = Vec::from_iter(job_headers.chain(self.headers.iter().copied()));
        let op = Draft::new(self.payload).headers(&headers);
        let seq = producer.append(self.key.map_or(op, |key| op.key(key)))?;
        Ok(JobId { producer: producer.name().into(), epoch: producer.epoch(), seq })
    }

    /// Appends the job once there is room, as [`SharedProducer::append`] does.
    ///
    /// # Errors
    /// As for [`SharedProducer::append`], and if the payload is over [`MAX_PAYLOAD`].
    pub async fn append_to_shared(self, producer: &SharedProducer) -> Result<JobId, AppendError> {
        producer.until_room(|producer| self.append_to(producer)).await
    }
}

/// When a job should run, according to its headers.
#[derive(Clone, Copy, Default)]
pub(super) struct Schedule {
    pub priority: i8,
    /// The part of the job's delay that has not passed since its append.
    pub remaining_delay: Duration,
}

impl Schedule {
    /// Parses an op's headers. The error says why the op cannot be a job, and becomes the reason in
    /// its dead letter.
    #[inline]
    pub fn of(op: &Op<'_>, now: SystemTime) -> Result<Self, String> {
        if op.payload().len() > MAX_PAYLOAD {
            return Err(format!(
                "its {} bytes are over the limit of {MAX_PAYLOAD} for a job",
                op.payload().len()
            ));
        }
        let priority = numeric_header(op, PRIORITY)
            .ok_or_else(|| format!("its header {PRIORITY} is not a number from -128 to 127"))?;
        let delay_ms: u128 = numeric_header(op, DELAY_MS)
            .ok_or_else(|| format!("its header {DELAY_MS} is not a whole number"))?;
        if delay_ms == 0 {
            return Ok(Self { priority, remaining_delay: Duration::ZERO });
        }
        let delay = Duration::from_millis(delay_ms.min(MAX_DURATION.as_millis()) as u64);
        // One tick is not counted, so that the job never runs early.
        let elapsed =
            now.duration_since(op.appended()).unwrap_or_default().saturating_sub(APPEND_CLOCK_TICK);
        Ok(Self { priority, remaining_delay: delay.saturating_sub(elapsed) })
    }
}

/// Parses a decimal header. Returns 0 if it is missing, and `None` if it is malformed.
fn numeric_header<T: FromStr + Default>(op: &Op<'_>, name: &str) -> Option<T> {
    match op.header(name) {
        Some(text) => str::from_utf8(text).ok()?.trim().parse().ok(),
        None => Some(T::default()),
    }
}
