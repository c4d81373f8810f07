//! Consumers: batches are prepared on any worker, and committed to a sink in causal order.
//!
//! A consumer has a *track* for each producer that it follows, and a *lane* for each of its sinks.
//!
//! ```text
//! protocol ──batch──▶ gate ──▶ track's queue ──▶ lane ──group──▶ worker ──▶ sink
//!          ◀─progress─────────────┘
//! ```
//!
//! The `schedule` holds the tracks and the lanes, and decides what is to be done. A `worker` does it,
//! on a thread of its own or on the node's loop. The `scheduler` is the lock that they share.

mod agenda;
mod batch;
mod builder;
mod checkpoint;
mod copies;
mod diagnosis;
mod draining;
mod failure;
mod file;
mod forgetting;
mod fork;
mod gate;
mod group;
mod handle;
mod input_positions;
mod intake;
mod lane;
mod memory;
mod policy;
mod presence;
mod pull;
mod queue;
mod relay;
mod retirements;
mod schedule;
mod scheduler;
mod sink;
mod sink_stats;
mod table;
mod track;
mod tracks;
mod work;
mod worker;

pub use batch::Batch;
pub use builder::ConsumerBuilder;
pub use checkpoint::{Checkpoint, CheckpointError};
pub use file::{FileSink, FileSinkError};
#[cfg(any(test, fuzzing))]
pub(crate) use group::with_advance;
pub use group::{Advance, Group};
pub use handle::{Consumer, Followed};
pub(crate) use input_positions::InputPositions;
pub use memory::MemorySink;
pub use policy::{OnFailure, OnFork};
pub use pull::{Deliveries, Delivery};
pub use relay::RelayBuilder;
pub use sink::{Piece, Sink};
pub(crate) use table::ConsumerTable;
