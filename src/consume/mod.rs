//! Consumers: batches are prepared on any worker, and committed to a sink in order.
//!
//! `schedule` decides what is to be done and `job` does it, so the same code runs on a pool of
//! threads (`pool`) or inline on the node's loop.

mod batch;
mod builder;
mod checkpoint;
mod copies;
mod file;
mod group;
mod handle;
mod job;
mod lane;
mod memory;
pub(crate) mod pool;
mod pull;
mod relay;
mod schedule;
mod scheduler;
mod sink;
mod track;

pub use batch::Batch;
pub use builder::{ConsumerBuilder, OnFailure, OnFork};
pub use checkpoint::{BadCheckpoint, Checkpoint};
pub use file::{FileSink, FileSinkError};
pub use group::{Advance, Group};
pub use handle::{Consumer, Followed};
pub(crate) use job::guarded;
#[cfg(test)]
pub(crate) use job::{Job, Outcome};
pub use memory::MemorySink;
pub use pull::{Deliveries, Delivery};
pub use relay::RelayBuilder;
pub(crate) use schedule::{MAX_PRODUCERS, Schedule};
pub(crate) use scheduler::{Scheduler, Urgency};
pub use sink::{Fault, Piece, Sink};
