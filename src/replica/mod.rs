//! Replica sets: one producer whose history is held by several nodes, and which outlives any of them.
//!
//! Each node [joins](crate::Node::replica) with a ring of its own. One of them [leads](Replica::lead) and
//! appends, and an op is *released* once enough of the others have it. Consumers get only released ops,
//! from any member. Who leads is decided by an [`Arbiter`], which is not on the path of an op.

mod arbiter;
mod arbiter_job;
mod builder;
mod handle;
mod leader;
mod pending;
mod set;
mod shared;
mod table;
mod writers;

pub use arbiter::{Arbiter, MemoryArbiter};
pub(crate) use builder::JoiningNode;
pub use builder::ReplicaBuilder;
pub use handle::Replica;
pub use leader::Leader;
pub use pending::{PendingConfirm, PendingHandover};
pub use set::{Set, SetError};
pub(crate) use table::ReplicaTable;

pub use crate::error::{Remedy, SetProblem};
pub use crate::log::NotLeader;
pub use crate::wire::Fate;
