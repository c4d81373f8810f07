//! The patterns of a message broker: consumer groups, job queues and request-reply calls.
//!
//! Each is a [`Task`](crate::task::Task) that drives its node through the public API. From inside
//! the crate they use only helpers: the clock, the wire encoding and timed waits.

pub mod calls;
mod codec;
mod consumer_setup;
pub mod groups;
#[cfg(feature = "jobs")]
pub mod jobs;
mod limits;
mod sessions;
