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
#[doc(hidden)]
pub mod headers;
mod outbox;
mod positions;
mod session;
mod sink;

pub use error::{DatabaseError, NeedsInit, Unreachable, causes, transient};
pub use external::Processor;
pub use group::TableGroup;
pub use outbox::Outbox;
pub use sink::TableSink;
