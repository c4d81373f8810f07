//! Consumer groups: members divide the partitions of some producers among themselves, and
//! coordinate through a shared database.
//!
//! Each partition is an ordinary consumer, named `GROUP/NUMBER`, with a
//! [partition filter](crate::Filter::partition). Leases decide only which member *should* run a
//! partition, and correctness does not depend on them. A partition's sink advances its positions by
//! compare-and-set, so effects are exactly once, and in order for each key, even if two members
//! briefly run the same partition.
//!
//! The SQLite and PostgreSQL adapters each have a [`GroupStore`], with an example.

mod member;
mod member_state;
mod membership;
mod partition;
mod rebalancer;
mod settings;
mod store;

pub use member::{Member, MemberBuilder};
pub use partition::{MAX_PARTITIONS, consumer_name};
pub use store::GroupStore;
