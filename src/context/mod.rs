//! What the threads of one node share, and how they reach its loop.
//!
//! Producers, consumers and channels are built on this, and the loop reads from it. So neither side
//! has to know the other.

mod clock;
mod command;
mod events;
mod local_loop;
mod logs;
mod preset;
mod shared;
mod storage;

pub(crate) use clock::NodeClock;
pub(crate) use command::{Command, Joining};
pub(crate) use events::Events;
pub(crate) use local_loop::{LocalLoop, Registration as LocalLoopRegistration};
pub(crate) use preset::Preset;
pub(crate) use shared::Context;
pub(crate) use storage::FileSystem;
#[cfg(test)]
pub(crate) use storage::Storage;
