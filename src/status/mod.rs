//! A snapshot of a node: how far everything has got, and why it has not got further.

mod health;
mod histogram;
mod holding;
mod parts;
pub(crate) mod queue;
mod source;
mod summary;

pub(crate) use health::{Health, Traffic};
pub use histogram::Histogram;
pub(crate) use holding::describe;
pub use parts::{
    Backlog, ConsumerStatus, Counters, EventStatus, LinkStatus, ProducerStatus, SinkStatus,
    SourceStatus,
};
pub(crate) use parts::{LONG_LAG, age_s};
pub(crate) use source::{ExplainWait, Phase, SourceWatch};
pub use summary::Status;

pub use crate::proto::{MemberStatus, ReplicaStatus};
pub use crate::wire::{Obstacle, Stall, StallCause};
