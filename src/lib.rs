#![doc = include_str!("../docs/library.md")]

mod consume;
mod doorbell;
mod error;
mod event;
mod node;
mod patience;
mod produce;
mod protocol;
mod ring;
mod sync;
mod time;
mod wire;

pub use consume::{
    Advance, BadCheckpoint, Batch, Checkpoint, Consumer, ConsumerBuilder, Fault, FileSink,
    FileSinkError, Followed, Group, MemorySink, OnFailure, Sink,
};
pub use error::{Error, WaitError};
pub use event::Event;
pub use node::{
    Channel, ChannelError, ChannelSender, Driver, Idle, Node, NodeBuilder, Peer, Received,
};
pub use produce::{Producer, Registered, Until};
pub use protocol::LinkError;
pub use ring::{AppendError, Ring, RingError, Stopped};
pub use wire::{
    Cause, Draft, Epoch, Halt, Headers, InvalidName, MAX_RECORD, Op, Ops, Position, Progress, Seq,
    check_name,
};

/// 1,024 bytes, for sizing a [`Ring`].
pub const KIB: u64 = 1 << 10;
/// 1,024 KiB, for sizing a [`Ring`].
pub const MIB: u64 = 1 << 20;

/// Compiles and runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
