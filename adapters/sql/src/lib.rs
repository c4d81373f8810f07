//! The outbox, the sink and the consumer group that `oncewire-sqlite` and `oncewire-postgres` share.
//!
//! Depend on one of those, which name these types for their database. The methods are documented here.
//!
//! Each of them supplies only a connection, its schema, and the few statements in which the two differ.

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

#[doc(hidden)]
pub mod database;
mod error;
mod external;
mod group;
mod outbox;
mod pages;
mod positions;
mod sink;

pub use error::{DatabaseError, Unreachable};
pub use external::Processor;
pub use group::TableGroup;
pub use outbox::Outbox;
pub use sink::TableSink;
