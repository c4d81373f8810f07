//! A call as it arrives at a service.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::message::CallId;
use crate::dispatch::sessions::SessionId;

/// A call, as its handler sees it.
#[derive(Clone)]
pub struct Request {
    pub(super) caller_id: SessionId,
    pub(super) call_id: CallId,
    /// The whole message as it was received, so that the payload need not be copied out of it.
    pub(super) message: Vec<u8>,
    pub(super) payload_start: usize,
    pub(super) deadline: Instant,
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl Request {
    /// The bytes that the caller sent.
    pub fn payload(&self) -> &[u8] {
        &self.message[self.payload_start..]
    }

    /// When the caller gives up. This is later than the caller's own deadline by the time that the
    /// request spent in transit.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Whether the caller has stopped waiting for the reply. A slow handler can check this and
    /// return early.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("len", &self.payload().len()).finish_non_exhaustive()
    }
}
