//! A producer between its ring's opening and its first append, while it takes back lost ops.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::producer::Producer;
use crate::base::deadline::{Deadline, is_done};
use crate::context::{Command, Context};
use crate::error::{Error, WaitError};
use crate::log::{Recall, Ring, Role};
use crate::wire::Name;

/// A producer that is not open yet, from [`Node::recover`](crate::Node::recover).
///
/// After a power loss under [`Release::Eager`](crate::Release::Eager) or `Replicated`, consumers
/// may have ops that the ring has lost. The node asks for them on every link. In any other case
/// nobody is waited for. If this is dropped, the next opening asks again.
///
/// ```
/// use std::time::Duration;
/// use oncewire::{MIB, Node, Release, Ring};
/// # let dir = tempfile::tempdir()?;
/// # std::env::set_current_dir(&dir)?;
///
/// let node = Node::builder("desk").listen("127.0.0.1:0").spawn()?;
/// let mut ring = Ring::open("quotes", 64 * MIB)?;
/// ring.set_release(Release::Eager)?;
/// let recovery = node.recover("quotes", ring)?;
/// if recovery.wait(Duration::from_secs(5)).is_err() {
///     eprintln!("going on without {:?}", recovery.silent());
/// }
/// let quotes = recovery.abandon()?;
/// println!("handed back: {:?}", quotes.handed_back());
/// # Ok::<(), oncewire::Fault>(())
/// ```
#[must_use = "the producer is not open until this is finished or abandoned"]
pub struct Recovery {
    recall: Arc<Recall>,
    context: Arc<Context>,
    /// Whether the loop has been told to ask its peers.
    is_asking: bool,
}

impl Recovery {
    pub(crate) fn begin(producer: Name, ring: Ring, context: Arc<Context>) -> Result<Self, Error> {
        ring.store().check_role(&producer, Role::Origin)?;
        let recall = Arc::new(Recall::new(producer, ring));
        let is_asking = !recall.silent().is_empty();
        if is_asking {
            context.send(Command::BeginRecall(recall.clone()))?;
        }
        Ok(Self { recall, context, is_asking })
    }

    /// The consumers that may hold lost ops, and have not answered yet.
    pub fn silent(&self) -> Vec<String> {
        self.recall.silent()
    }

    /// Waits until nobody is silent.
    ///
    /// # Errors
    /// If the time runs out, this thread may not wait, or the node has shut down.
    pub fn wait(&self, timeout: Duration) -> Result<(), WaitError> {
        if self.recall.wait(Deadline::after(timeout))? { Ok(()) } else { Err(WaitError::Closed) }
    }

    /// Whether nobody is silent.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self) -> Result<bool, WaitError> {
        is_done(self.wait(Duration::ZERO))
    }

    /// As [`wait`](Self::wait), as a future.
    ///
    /// # Errors
    /// As for `wait`.
    pub async fn wait_async(&self) -> Result<(), WaitError> {
        self.recall.changed().retry(|| self.wait(Duration::ZERO)).await
    }

    /// Opens the producer, if nobody is silent.
    ///
    /// # Errors
    /// [`Error::Silent`] with their names, or as for [`Node::producer`](crate::Node::producer).
    pub fn finish(self) -> Result<Producer, Error> {
        let consumers = self.silent();
        if consumers.is_empty() {
            return self.abandon();
        }
        Err(Error::Silent { producer: self.recall.producer().to_string(), consumers })
    }

    /// Opens the producer with what has come back so far. A silent consumer that has more will
    /// find a fork when it returns.
    ///
    /// # Errors
    /// As for [`Node::producer`](crate::Node::producer).
    pub fn abandon(self) -> Result<Producer, Error> {
        self.context.wait_for_room()?;
        let ring = self.recall.take_ring().expect("a recovery ends only once");
        let (lost_after, last) = (self.recall.head().seq, ring.appended());
        let writer =
            self.context.logs().start(self.recall.producer().clone(), ring, Role::Origin)?;
        let handed_back = (last > lost_after).then(|| lost_after.plus(1)..=last);
        Ok(Producer::new(writer, self.context.clone(), handed_back))
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        drop(self.recall.take_ring());
        if self.is_asking {
            let _ = self.context.post(Command::EndRecall(self.recall.clone()));
        }
    }
}

impl fmt::Debug for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recovery")
            .field("producer", self.recall.producer())
            .field("silent", &self.silent())
            .finish()
    }
}
