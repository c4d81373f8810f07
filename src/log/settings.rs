//! What the owner of a ring chooses for one opening.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use crate::base::fault::Fault;
use crate::wire::{Name, Seq};

/// What a running log is to its producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The producer's own ring, to which the application appends.
    Origin,
    /// A relay's copy of the origin's records.
    Copy,
    /// It has a ring's epochs and registrations, and fetches the records from a source.
    Source,
    /// One of a replica set's rings. It is appended to while it leads, and copies the leader's otherwise.
    Member,
}

/// Makes a snapshot: the last op that it covers, and its bytes.
pub(crate) type Snapshots =
    Arc<dyn Fn() -> Result<(Seq, Box<dyn Read + Send>), Fault> + Send + Sync>;

pub(crate) fn boxed_snapshots<R: Read + Send + 'static>(
    snapshot: impl Fn() -> Result<(Seq, R), Fault> + Send + Sync + 'static,
) -> Snapshots {
    Arc::new(move || snapshot().map(|(seq, state)| (seq, Box::new(state) as _)))
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RetentionPolicy {
    pub overwrites: bool,
    pub minimum: Duration,
}

#[derive(Default)]
pub(super) struct Settings {
    pub retention: RetentionPolicy,
    pub snapshots: Option<Snapshots>,
    /// Whether ops may leave before they are synced.
    pub is_eager: bool,
    pub standbys: Vec<Name>,
    /// For a member, whether its set counts only synced copies.
    pub counts_synced: bool,
}
