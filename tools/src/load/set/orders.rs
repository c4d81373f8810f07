//! What `load` and the members that it has started say to each other, as lines of JSON.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::load::plan::Plan;
use crate::load::tally::Tally;

pub const PRODUCER: &str = "load";

/// A member's only argument.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub plan: Plan,
    pub name: String,
    /// It has the arbiter, and the rings if those are on disk.
    pub dir: PathBuf,
    pub ring_size: u64,
    pub counts_synced: bool,
    pub timeout: Option<Duration>,
}

impl Setup {
    /// Where the member listens, unless that is on a port.
    pub fn socket(&self) -> Option<String> {
        self.plan.transport.address_beside(&self.dir.join(&self.name), "socket")
    }
}

/// Each is answered with an [`Answer`].
#[derive(Serialize, Deserialize)]
pub enum Order {
    Answer,
    /// Be a follower in the control, whose leader listens at this address.
    Echo(String),
    /// Join the set of these names and addresses.
    Join(Vec<(String, String)>),
    /// The load begins at this time on the wall clock.
    Start(u64),
    HandOver,
    /// Keep no more ops for the consumer on this member, which has gone for good.
    Forget(String),
    /// End the load early.
    Stop,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub address: String,
    /// Whether every other member is a standby of this one.
    pub leads_all: bool,
    pub progress: Progress,
    /// What its consumer has verified, and the latencies of the ops that it has appended.
    pub tally: Tally,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    /// How many ops it found in the set when it last began to lead.
    pub inherited: Option<u64>,
    /// The last op that it has, as a leader, seen released.
    pub released: u64,
    /// The longest that its consumer has gone without an op.
    pub longest_pause: Duration,
    /// When its consumer got the end of the load, on the wall clock.
    pub ended_ns: Option<u64>,
}
