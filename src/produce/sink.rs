//! A sink whose effects are ops of another producer.

use std::fmt;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::producer::Producer;
use crate::base::deadline::NoBlocking;
use crate::base::fault::{Fault, Transient};
use crate::consume::{Batch, Checkpoint, Group, InputPositions, Sink};
use crate::log::AppendError;
use crate::wire::{Clock, Draft, GroupBody, MAX_CLOCK, Op, Oversize};

/// How long a commit waits for room before it fails, so that its consumer can be closed, or its loop go on.
const ROOM_WAIT: Duration = Duration::from_millis(500);

/// Calls a handler with each op, and appends what that makes of it to a producer, exactly once.
///
/// The ops that one op or atomic group leads to are one atomic group, whose record also holds the
/// consumer's position. The handler is called again for an op whose outputs were not stored, so it
/// should have no other effect.
///
/// The sink uses the ring's [bookmark](Producer::bookmark), which has room for about a hundred inputs.
/// It waits for room in the ring, which the node's loop has to make, so do not make its consumer inline.
///
/// ```
/// # use oncewire::{MIB, Node, ProducerSink, Ring};
/// # let node = Node::builder("office").spawn()?;
/// let invoices = node.producer("invoices", Ring::memory(MIB)?)?;
/// let sink = ProducerSink::new(invoices, |order, invoices| {
///     Ok(invoices.push(&format!("invoice for {}", str::from_utf8(order.payload())?))?)
/// })?;
/// node.consumer("billing").from("orders").run(sink)?;
/// # Ok::<(), oncewire::Fault>(())
/// ```
pub struct ProducerSink<F> {
    producer: Producer,
    handler: F,
    outputs: Outputs,
    inputs: InputPositions,
    /// The ring's clock, as far as the entries for the inputs go.
    recorded: Clock,
    checkpoint: Checkpoint,
    /// The checkpoint in the bookmark. That also has the inputs that led to no op, and so to no record.
    bookmarked: Checkpoint,
}

/// The ops that the handler of a [`ProducerSink`] makes of one op.
#[derive(Debug)]
pub struct Outputs {
    group: GroupBody,
    limit: usize,
}

impl Outputs {
    /// Adds an op, which is appended if the handler succeeds.
    ///
    /// # Errors
    /// If the ops would together be too large for one record.
    pub fn push<'a>(&mut self, op: impl Into<Draft<'a>>) -> Result<(), AppendError> {
        Ok(self.group.push(op.into(), self.limit)?)
    }
}

impl<F> ProducerSink<F>
where
    F: FnMut(Op<'_>, &mut Outputs) -> Result<(), Fault> + Send + 'static,
{
    /// A sink that goes on from the positions in the producer's ring.
    ///
    /// # Errors
    /// If the ring has a bookmark that no such sink stored.
    pub fn new(mut producer: Producer, handler: F) -> Result<Self, Fault> {
        let stored = producer.bookmark().map(|bookmark| Checkpoint::from_bytes(&bookmark.bytes));
        let bookmarked = stored.transpose().map_err(|_| {
            format!(
                "the ring of {:?} has another bookmark: give the sink a ring of its own",
                producer.name()
            )
        })?;
        let bookmarked = bookmarked.unwrap_or_default();
        let inputs = InputPositions::new(xxh3_64(producer.name().as_bytes()));
        let (recorded, mut checkpoint) = (producer.clock(), bookmarked.clone());
        for (input, position) in inputs.read(&recorded)?.iter() {
            checkpoint.advance(input, position);
        }
        producer.set_timeout(Some(ROOM_WAIT));
        let outputs = Outputs { group: GroupBody::default(), limit: producer.max_payload() };
        Ok(Self { producer, handler, outputs, inputs, recorded, checkpoint, bookmarked })
    }

    fn take(&mut self, batch: &Batch) -> Result<(), Fault> {
        let (names, mut ops) = (self.inputs.names(batch.producer())?, batch.ops().peekable());
        for record in batch.records() {
            self.outputs.group.clear();
            while let Some(op) = ops.next_if(|op| op.position() <= record.after) {
                (self.handler)(op, &mut self.outputs)?;
            }
            if !self.outputs.group.is_empty() {
                let mut entries = Clock::default();
                InputPositions::raise(&names, record.after, &self.recorded, &mut entries);
                self.append(&entries).map_err(|error| match error {
                    AppendError::Full => Fault::from(Transient::new(error)),
                    error => error.into(),
                })?;
                self.checkpoint.advance(batch.name(), record.after);
            }
        }
        Ok(())
    }

    fn append(&mut self, entries: &Clock) -> Result<(), AppendError> {
        Oversize::check("clock", self.recorded.encoded_len() + entries.encoded_len(), MAX_CLOCK)?;
        NoBlocking::except(|| self.producer.append_with_entries(&self.outputs.group, entries))?;
        self.recorded.merge(entries);
        Ok(())
    }
}

impl<F> Sink for ProducerSink<F>
where
    F: FnMut(Op<'_>, &mut Outputs) -> Result<(), Fault> + Send + 'static,
{
    fn waits_for_loop(&self) -> bool {
        true
    }

    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        // Positions that a crash left without their filter would be refused.
        if self.checkpoint.adopt_filter(group.filter()) {
            self.sync()?;
        }
        group.batches().try_for_each(|batch| self.take(batch))?;
        self.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        if self.bookmarked != self.checkpoint {
            NoBlocking::except(|| self.producer.store_bookmark(&self.checkpoint.to_bytes()))?;
            self.bookmarked = self.checkpoint.clone();
        }
        Ok(())
    }
}

impl<F> fmt::Debug for ProducerSink<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProducerSink").field(&self.producer).finish()
    }
}
