//! Consumers: batches are prepared on any worker, and committed to a sink in order.
//!
//! `schedule` decides what is to be done and `work` does it, so the same code runs on a pool of
//! threads (`pool`) or inline on the node's loop.

mod batch;
mod builder;
mod checkpoint;
mod copies;
mod file;
mod group;
mod handle;
mod home;
mod lane;
mod memory;
mod policy;
pub(crate) mod pool;
mod pull;
mod relay;
mod schedule;
mod scheduler;
mod sink;
mod track;
mod work;

pub use batch::Batch;
pub use builder::ConsumerBuilder;
pub use checkpoint::{Checkpoint, CheckpointError};
pub use file::{FileSink, FileSinkError};
pub use group::{Advance, Group};
pub use handle::{Consumer, Followed};
pub(crate) use home::ConsumerHome;
pub use memory::MemorySink;
pub use policy::{OnFailure, OnFork};
pub use pull::{Deliveries, Delivery};
pub use relay::RelayBuilder;
pub(crate) use schedule::{MAX_PRODUCERS, Schedule};
pub(crate) use scheduler::{Scheduler, Urgency};
pub use sink::{Piece, Sink};
pub(crate) use track::LastHolder;
#[cfg(test)]
pub(crate) use work::{Outcome, Work};

use crate::base::fault::Fault;
