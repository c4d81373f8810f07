//! A consumer that the application pulls from, in async code or not, instead of giving it a sink.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_channel::TryRecvError;
use futures_lite::Stream;

use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::group::Group;
use super::handle::Consumer;
use super::sink::Sink;
use crate::base::fault::Fault;
use crate::error::{Error, WaitError};
use crate::wire::Op;

/// The application's end of a consumer, from [`ConsumerBuilder::pull`](crate::ConsumerBuilder::pull). Dropping it stops the consumer.
///
/// It is a [`Stream`], which ends when the node shuts down.
pub struct Deliveries {
    deliveries: Pin<Box<async_channel::Receiver<Delivery>>>,
    consumer: Consumer,
}

/// Ops in causal order, with the checkpoint that they lead to.
///
/// Store their effects and the checkpoint in one durable transaction, and then [`commit`](Self::commit).
/// If it is dropped instead, that counts as a failure and the ops come again. No other comes meanwhile.
#[must_use = "its ops come again unless it is committed"]
pub struct Delivery {
    batches: Vec<Batch>,
    checkpoint: Checkpoint,
    /// Where the application's store stands now.
    answer: crossbeam_channel::Sender<Checkpoint>,
}

/// Hands each group to the application, and waits for its answer.
pub(super) struct Bridge {
    deliveries: async_channel::Sender<Delivery>,
    checkpoint: Checkpoint,
}

impl Deliveries {
    /// `run` starts a consumer on the sink that it is given.
    pub(super) fn start(
        checkpoint: Checkpoint,
        run: impl FnOnce(Bridge) -> Result<Consumer, Error>,
    ) -> Result<Self, Error> {
        let (sender, deliveries) = async_channel::bounded(1);
        let consumer = run(Bridge { deliveries: sender, checkpoint })?;
        Ok(Self { deliveries: Box::pin(deliveries), consumer })
    }

    /// The next delivery, or `None` once the node has shut down. Dropping the future loses nothing.
    pub async fn next(&self) -> Option<Delivery> {
        self.deliveries.recv().await.ok()
    }

    /// As [`next`](Self::next), but blocks the thread.
    pub fn next_blocking(&self) -> Option<Delivery> {
        self.deliveries.recv_blocking().ok()
    }

    /// The next delivery, if one is ready.
    ///
    /// # Errors
    /// [`WaitError::Closed`] once the node has shut down.
    pub fn try_next(&self) -> Result<Option<Delivery>, WaitError> {
        match self.deliveries.try_recv() {
            Ok(delivery) => Ok(Some(delivery)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Closed) => Err(WaitError::Closed),
        }
    }

    /// The consumer, to see how far it has got or to resolve a fork.
    pub fn consumer(&self) -> &Consumer {
        &self.consumer
    }
}

impl Stream for Deliveries {
    type Item = Delivery;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Delivery>> {
        self.deliveries.as_mut().poll_next(context)
    }
}

impl Drop for Deliveries {
    fn drop(&mut self) {
        self.consumer.ask_to_close();
        self.deliveries.close();
        drop(self.deliveries.try_recv());
    }
}

impl Delivery {
    /// Every op, in the order in which to apply them. There are none if only a position moves.
    pub fn ops(&self) -> impl Iterator<Item = Op<'_>> {
        self.batches.iter().flat_map(Batch::ops)
    }

    /// What to store with the effects.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Says that the effects and the checkpoint are stored durably.
    pub fn commit(self) {
        let _ = self.answer.send(self.checkpoint);
    }

    /// Goes on from what the store turns out to hold, after a transaction whose outcome was in doubt.
    pub fn resume_from(self, stored: Checkpoint) {
        let _ = self.answer.send(stored);
    }
}

impl Sink for Bridge {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let (answer, answered) = crossbeam_channel::bounded(1);
        let mut checkpoint = self.checkpoint.clone();
        checkpoint.apply(&group);
        let delivery = Delivery {
            batches: group.batches().map(Batch::share).collect(),
            checkpoint: checkpoint.clone(),
            answer,
        };
        self.deliveries
            .send_blocking(delivery)
            .map_err(|_| "nobody takes its deliveries any more")?;
        self.checkpoint =
            answered.recv().map_err(|_| "the delivery was dropped, and not committed")?;
        if self.checkpoint == checkpoint {
            Ok(())
        } else {
            Err("the application's store is elsewhere".into())
        }
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

impl fmt::Debug for Deliveries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Deliveries").field(&self.consumer.name()).finish()
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Delivery").field(&self.batches).finish()
    }
}
