//! Room in a ring, in which the application writes one op by itself.

use std::time::Duration;
use std::{fmt, io};

use super::dependencies::DependencyTracker;
use crate::log::{AppendError, LogWriter};
use crate::wire::Seq;
use crate::wire::record::Kind;

/// Room for one op, from [`Producer::claim`](crate::Producer::claim). Dropping it appends nothing.
///
/// The op depends on what the node's consumers had committed when the room was claimed.
///
/// ```
/// # let node = oncewire::Node::builder("shop").spawn()?;
/// # let mut orders = node.producer("orders", oncewire::Ring::memory(1 << 20)?)?;
/// let mut claim = orders.claim(64)?;
/// claim.bytes()[..8].copy_from_slice(b"two teas");
/// assert_eq!(claim.publish(8)?, orders.appended());
/// # Ok::<(), oncewire::Fault>(())
/// ```
#[must_use = "nothing is appended unless it is published"]
pub struct Claim<'a> {
    writer: &'a mut LogWriter,
    tracker: &'a mut DependencyTracker,
    max_len: usize,
}

impl<'a> Claim<'a> {
    pub(super) fn new(
        writer: &'a mut LogWriter,
        tracker: &'a mut DependencyTracker,
        max_len: usize,
        timeout: Option<Duration>,
    ) -> Result<Self, AppendError> {
        // A record of no ops is given its room, and is not stored.
        writer.append(Kind::Plain, tracker.pending()?, max_len, timeout, |_| Ok((0, 0)))?;
        Ok(Self { writer, tracker, max_len })
    }

    /// The room, which holds leftovers.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.writer.next_body(self.tracker.last_pending().len(), self.max_len)
    }

    /// Appends the first `len` bytes as one op. It never waits.
    ///
    /// # Errors
    /// If that is more than was claimed, or the producer has stopped.
    pub fn publish(self, len: usize) -> Result<Seq, AppendError> {
        if len > self.max_len {
            return Err(overrun());
        }
        let (clock, no_wait) = (self.tracker.last_pending(), Some(Duration::ZERO));
        let seq = self.writer.append(Kind::Plain, clock, len, no_wait, |_| Ok((len, 1)))?;
        self.tracker.recorded();
        Ok(seq)
    }
}

#[cold]
pub(super) fn overrun() -> AppendError {
    AppendError::Encode(io::Error::other("its length is more than the room that it was given"))
}

impl fmt::Debug for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim").field("max_len", &self.max_len).finish_non_exhaustive()
    }
}
