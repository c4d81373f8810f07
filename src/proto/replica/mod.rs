//! Replica sets: one producer's history, held by several members of which one leads.
//!
//! Who leads is decided by compare-and-set on one record, which an *arbiter* keeps. Each member tells
//! the others its state whenever that changes, and every decision follows from those states.
//!
//! ```text
//!            enough have lost the leader,       enough have answered, and       k have its epoch
//!            and it has taken the next term     it has the best history         record
//!  standby ───────────────────────────────▶ candidate ─────────────▶ starting ─────────────▶ active
//!     ▲                                         │                       │                      │
//!     └──────────── a higher term, a timeout, or a handover ────────────┴──────────────────────┘
//! ```

mod arbiter;
mod election;
mod feed;
mod feeds;
mod fetch;
mod fetcher;
mod leadership;
mod member;
mod peers;
mod port;
mod reporter;
mod status;
mod table;
mod view;

pub(crate) use port::{ArbiterCall, ArbiterReply, Handover, ReplicaPort, Requests};
pub use status::{MemberStatus, ReplicaStatus};
pub(super) use table::Replicas;
