//! The application's end of a producer: appending, waiting for consumers, recovering, and sources.

mod claim;
mod dependencies;
mod producer;
mod recovery;
mod shared;
mod sink;
mod source;
mod wait;

pub use claim::Claim;
pub(crate) use dependencies::DependencyTracker;
pub use dependencies::DependsOn;
pub use producer::Producer;
pub use recovery::Recovery;
pub use shared::SharedProducer;
pub use sink::{Outputs, ProducerSink};
pub(crate) use source::SourceTable;
pub use source::{Opened, Page, Source, SourceBuilder, Sourced};
pub use wait::Until;
pub(crate) use wait::{until_room, wait_on_log};
