//! A producer for many threads or tasks, with futures that need no particular runtime.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::producer::{Producer, close};
use super::wait::{Until, until_room};
use crate::context::Context;
use crate::error::WaitError;
use crate::log::{AppendError, Log, Stopped};
use crate::wire::{Draft, Seq};

/// A [`Producer`] that can be cloned, from [`Producer::into_shared`].
///
/// Its futures never block a thread, and one that is dropped before it is ready has done nothing.
/// They have no timeout, so use the runtime's. Ops are numbered in the order in which they are stored.
#[derive(Clone)]
pub struct SharedProducer {
    producer: Arc<Mutex<Producer>>,
    log: Arc<Log>,
    context: Arc<Context>,
}

impl Producer {
    /// Makes a handle that can be cloned, and whose waits are futures.
    pub fn into_shared(mut self) -> SharedProducer {
        self.set_timeout(Some(Duration::ZERO));
        let (log, context) = (self.log().clone(), self.context().clone());
        SharedProducer { log, context, producer: Arc::new(Mutex::new(self)) }
    }
}

impl SharedProducer {
    /// Appends one op, once there is room.
    ///
    /// # Errors
    /// If the op is too large, or the producer has stopped.
    pub async fn append<'a>(&self, op: impl Into<Draft<'a>>) -> Result<Seq, AppendError> {
        let op = op.into();
        self.append_group(&[op]).await
    }

    /// Appends ops as one record, once there is room, and returns the seq of the last.
    ///
    /// # Errors
    /// As for [`append`](Self::append).
    pub async fn append_group(&self, ops: &[Draft<'_>]) -> Result<Seq, AppendError> {
        self.until_room(|producer| match ops {
            &[op] => producer.append(op),
            _ => producer.append_group(ops.iter().copied()),
        })
        .await
    }

    /// Tries `append` for as long as it finds the ring full.
    pub(crate) async fn until_room<T>(
        &self,
        append: impl Fn(&mut Producer) -> Result<T, AppendError>,
    ) -> Result<T, AppendError> {
        until_room(&self.log, &self.context, || self.with(&append)).await
    }

    /// Waits until op `seq` has got so far at every consumer for which ops are kept. With none, it waits for the first.
    ///
    /// # Errors
    /// If the producer stops, or a consumer halts short of `seq`.
    pub async fn wait(&self, seq: Seq, until: Until) -> Result<(), WaitError> {
        self.log.changed().retry(|| self.producer.lock().wait(seq, until, Duration::ZERO)).await
    }

    /// As [`wait`](Self::wait), but for these consumers only, whether or not they have come yet.
    ///
    /// # Errors
    /// As for `wait`.
    pub async fn wait_for(
        &self,
        consumers: &[&str],
        seq: Seq,
        until: Until,
    ) -> Result<(), WaitError> {
        let attempt = || self.producer.lock().wait_for(consumers, seq, until, Duration::ZERO);
        self.log.changed().retry(attempt).await
    }

    /// Lends the producer, for anything else. Its appends fail at a full ring instead of waiting, and
    /// every clone waits for `use_it`, so that should not block.
    pub fn with<T>(&self, use_it: impl FnOnce(&mut Producer) -> T) -> T {
        use_it(&mut self.producer.lock())
    }

    /// As [`Producer::close`], which blocks for a sync. The ring's directory is let go with the last clone.
    ///
    /// # Errors
    /// As for `Producer::close`.
    pub fn close(self) -> Result<(), Stopped> {
        close(&self.log, &self.context)
    }
}

impl fmt::Debug for SharedProducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedProducer").field(self.log.producer()).finish()
    }
}
