#![doc = include_str!("../docs/library.md")]
#![warn(missing_debug_implementations, unnameable_types)]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs, clippy::missing_errors_doc)]

#[cfg(not(all(any(target_os = "linux", target_os = "macos"), target_pointer_width = "64")))]
compile_error!("oncewire needs 64-bit Linux, or macOS for development");

mod base;
pub mod channel;
mod consume;
mod context;
mod dispatch;
mod error;
mod event;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod log;
mod node;
mod produce;
mod proto;
pub mod replica;
mod runtime;
#[cfg(test)]
mod sim;
pub mod status;
mod sys;
mod transport;
mod wire;

pub use base::fault::{Failure, Fault, Transient};
#[doc(hidden)]
pub use base::thread::spawn_helper;
pub use consume::{
    Advance, Batch, Checkpoint, CheckpointError, Consumer, ConsumerBuilder, Deliveries, Delivery,
    FileSink, FileSinkError, Followed, Group, MemorySink, OnFailure, OnFork, Piece, RelayBuilder,
    Sink,
};
#[cfg(feature = "jobs")]
pub use dispatch::jobs;
pub use dispatch::{calls, groups};
pub use error::{Error, LinkError, WaitError};
pub use event::Event;
pub use log::{AppendError, Bookmark, Inspection, Registered, Release, Ring, RingError, Stopped};
#[cfg(feature = "admin")]
#[doc(hidden)]
pub use node::admin;
pub use node::{Driver, Node, NodeBuilder};
pub use produce::{
    Claim, DependsOn, Outputs, Producer, ProducerSink, Recovery, SharedProducer, Until,
};
pub use proto::{Action, Peer, Side};
pub use runtime::Idle;
pub use transport::{Tls, Trust};
pub use wire::{
    Cause, Dependencies, Draft, Epoch, Filter, Halt, Headers, InvalidName, MAX_RECORD, Op, Ops,
    Position, Progress, RefusalKind, Retention, Seq, Start, check_name,
};

/// Typed ops: values that are encoded as they are appended, and decoded in the handler.
pub mod codec {
    #[cfg(feature = "json")]
    pub use crate::wire::Json;
    pub use crate::wire::{Codec, InPlace};
}

/// Producers whose ops come from a store of your own, from [`Node::source`].
pub mod source {
    pub use crate::produce::{Opened, Page, Source, SourceBuilder, Sourced};
}

/// State machines that a node steps, from [`Node::task`].
pub mod task {
    pub use crate::node::{Next, Place, Task, TaskBuilder};
}

/// 1,024 bytes, for sizing a [`Ring`].
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB, for sizing a [`Ring`].
pub const MIB: u64 = 1 << 20;

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/getting-started.md")]
struct GettingStarted;

#[cfg(all(doctest, feature = "admin", feature = "tokio"))]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[cfg(doctest)]
#[doc = include_str!("../docs/topologies.md")]
struct Topologies;

#[cfg(doctest)]
#[doc = include_str!("../docs/replicas.md")]
struct Replicas;

#[cfg(doctest)]
#[doc = include_str!("../docs/security.md")]
struct Security;
