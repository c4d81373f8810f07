//! What the application implements to be a source.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::task::Waker;

use super::page::Page;
use crate::base::fault::Fault;
use crate::status::{Backlog, ExplainWait};
use crate::wire::Seq;

/// Where a producer's ops come from when not from a ring. Run it with [`Node::source`](crate::Node::source).
///
/// It gives only durable ops, and always the same op for a seq. It need not store a queue: it may
/// compute its ops from other data. Its methods are called on a thread of its own, and after any
/// failure or panic it is closed and opened again, with pauses that grow to a second.
pub trait Source: Send + 'static {
    /// Takes the lock that makes this the producer's only server, or returns `None` if another has it.
    ///
    /// Waking `waker` has [`advance`](Self::advance) called without waiting for the next poll.
    ///
    /// # Errors
    /// If the store cannot be reached.
    fn open(&mut self, producer: &str, waker: Waker) -> Result<Option<Opened>, Fault>;

    /// Makes any new ops durable, with a record of the last one's seq, and returns that seq.
    ///
    /// If the seq has risen it is called again, once a consumer has read that far or none is reading.
    /// That takes at most 20 ms, and no wake-up makes it sooner.
    ///
    /// # Errors
    /// If the store fails, or the lock has been lost.
    fn advance(&mut self) -> Result<Seq, Fault>;

    /// Pushes the ops that follow `after`: at least one, and then for as long as `page` takes them.
    ///
    /// # Errors
    /// If the store fails, or the page refuses an op.
    fn read(&mut self, after: Seq, page: &mut Page<'_>) -> Result<(), Fault>;

    /// Stores the node's own record of epochs and consumers, durably and in the store of the ops, so
    /// that a restored backup is found out. Returns `false` if the store is busy for now.
    ///
    /// # Errors
    /// If it may not have been stored.
    fn save(&mut self, state: &[u8]) -> Result<bool, Fault>;

    /// May drop the ops up to `freed`, which every consumer has. Returns the last op that is gone.
    /// The default drops none.
    ///
    /// # Errors
    /// If the store fails.
    fn trim(&mut self, freed: Seq) -> Result<Seq, Fault> {
        let _ = freed;
        Ok(Seq(0))
    }

    /// Says what the store holds, for the node's [status](crate::Node::status). It is asked once a
    /// second while the source is served. The default says nothing.
    ///
    /// # Errors
    /// If the store fails.
    fn measure(&mut self) -> Result<Backlog, Fault> {
        Ok(Backlog::default())
    }

    /// Lets go of the lock. It also follows an `open` that failed or found the lock taken. The default does nothing.
    fn close(&mut self) {}
}

/// What a [`Source`] holds as it is opened.
#[derive(Clone)]
pub struct Opened {
    pub(super) state: Vec<u8>,
    pub(super) head: Seq,
    pub(super) explain_wait: Option<ExplainWait>,
}

impl Opened {
    /// `state` is what was last saved, or empty. `head` is the last seq that `advance` has recorded,
    /// in this opening's store: ops beyond it, which no consumer can have had from here, are new.
    pub fn new(state: Vec<u8>, head: Seq) -> Self {
        Self { state, head, explain_wait: None }
    }

    /// Gives the node's status a way to ask why one of the source's methods has not returned.
    /// `explain` is called on another thread, and must not wait.
    #[must_use]
    pub fn explain_waits(
        self,
        explain: impl Fn() -> Option<String> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self { explain_wait: Some(Arc::new(explain)), ..self }
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Opened").field("head", &self.head).finish_non_exhaustive()
    }
}
