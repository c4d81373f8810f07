//! What can go wrong with a ring.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::header::{self, MAX_CAPACITY, MIN_CAPACITY};
use super::registry;
use crate::base::deadline::GaveUp;
use crate::wire::{Halt, InvalidName, Oversize, Seq, unknown_version};

/// A ring cannot be opened or set up. Nothing in it has been lost by trying.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// The capacity is out of range.
    #[error(
        "a ring of {0} bytes is not possible: choose from {min} KiB to {max} GiB",
        min = MIN_CAPACITY >> 10,
        max = MAX_CAPACITY >> 30
    )]
    Capacity(u64),
    /// The ring is open elsewhere.
    #[error(
        "the ring in {0:?} is in use: stop the process that has it open, or choose another directory"
    )]
    Locked(PathBuf),
    /// The file system cannot hold the ring.
    #[error(
        "no space for the ring in {dir:?}, which needs {needed} bytes: free some, or choose a smaller ring"
    )]
    #[non_exhaustive]
    NoSpace {
        /// The ring's directory.
        dir: PathBuf,
        /// What its files take together.
        needed: u64,
    },
    /// A file of the ring is missing, cut short, or not a ring's at all.
    #[error(
        "{path:?} is not a usable ring file: {reason}. Rebuild it (Ring::mend), restore the ring's directory, or choose an empty one"
    )]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The ring was written in a format that this release does not know.
    #[error("the ring in {dir:?} {}", unknown_version(*.version, header::VERSION))]
    #[non_exhaustive]
    Version {
        /// The ring's directory.
        dir: PathBuf,
        /// Its version.
        version: u32,
    },
    /// Ops that had been synced fail their checksums, in both of the ring's files.
    #[error(
        "damage in the ring in {dir:?}: synced ops {first} to {last} cannot be read. Restore the directory from a backup, or promote a relay's copy"
    )]
    #[non_exhaustive]
    Damaged {
        /// The ring's directory.
        dir: PathBuf,
        /// The producer whose ops it holds.
        producer: String,
        /// The first op that cannot be read.
        first: Seq,
        /// The last op known to have been synced.
        last: Seq,
    },
    /// The ring holds another producer's ops.
    #[error(
        "this ring belongs to producer {owner:?}, not {wanted:?}: use that name, or another directory"
    )]
    #[non_exhaustive]
    OtherProducer {
        /// The name under which the ring was first used.
        owner: String,
        /// The name given now.
        wanted: String,
    },
    /// A relay's copy was opened as a producer's own ring, or the other way round.
    #[error(
        "this ring cannot serve both a relay and the producer {0:?} itself: promote or demote it, or use another directory"
    )]
    OtherRole(String),
    /// The ring of a replica set's member was opened as something else, promoted or demoted.
    #[error(
        "this ring of {0:?} belongs to a member of a replica set: run it as that, or use another directory"
    )]
    OfMember(String),
    /// The ring of a producer or a relay was opened as a member's.
    #[error("this ring of {0:?} was not made for a member of a replica set: use another directory")]
    NotOfMember(String),
    /// A ring cannot be made so small, as its consumers lack too many ops.
    #[error(
        "the ops that its consumers lack need a ring of {needed} bytes: choose that, or let them catch up first"
    )]
    #[non_exhaustive]
    TooSmall {
        /// The least capacity that would hold them.
        needed: u64,
    },
    /// There is no ring to open, or it has never held a producer.
    #[error("there is no ring in {0:?}: check the path")]
    Missing(PathBuf),
    /// A promotion needs a higher term.
    #[error(
        "term {given} is not above term {highest}, which this ring has seen: choose one above every term that the producer has had"
    )]
    #[non_exhaustive]
    Term {
        /// The term that was asked for.
        given: u32,
        /// The highest that the ring knows of.
        highest: u32,
    },
    /// No more consumers can be registered.
    #[error("a ring registers at most {} consumers: forget some", registry::MAX_CONSUMERS)]
    TooManyConsumers,
    /// A consumer's name is not valid.
    #[error(transparent)]
    Name(#[from] InvalidName),
    /// The operating system refused.
    #[error("cannot {action}: {error}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
        /// What it said.
        error: io::Error,
    },
}

/// Why a producer takes no more ops.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Stopped {
    /// It was closed, or its node was.
    #[error("the producer is closed")]
    Closed,
    /// After a failed sync nothing is known of what reached the disk.
    #[error("the ring could not be synced: {0}. Mend the disk, then open the ring again")]
    SyncFailed(Arc<io::Error>),
    /// A later opening of the same producer is at work elsewhere.
    #[error(transparent)]
    Superseded(Halt),
    /// A record that was appended and not yet synced can no longer be read.
    #[error(transparent)]
    Damaged(Halt),
}

/// Nothing was appended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AppendError {
    /// No room came free in the time allowed.
    #[error("the ring is full: wait for its consumers, or use a larger ring")]
    Full,
    /// The ring is full, and this thread may not wait because it runs a node's loop or a handler.
    #[error("the ring is full, and a loop or a handler may not wait for room: try again later")]
    WouldBlock,
    /// The op or the group can never fit.
    #[error("a {part} of {len} bytes is over the limit of {limit} bytes: {}", way_out(part, *limit))]
    #[non_exhaustive]
    TooLarge {
        /// What is too large: a record, a clock, a key, a header name, a set of headers or a bookmark.
        part: &'static str,
        /// Its length, as far as it was counted.
        len: usize,
        /// The most that it may be.
        limit: usize,
    },
    /// The producer depends on a consumer that has not loaded its sink yet.
    #[error("this producer depends on consumer {0:?}: run that on the same node before appending")]
    NotLoaded(String),
    /// The caller's encoder failed.
    #[error("the op could not be encoded: {0}")]
    Encode(io::Error),
    /// The producer has stopped.
    #[error(transparent)]
    Stopped(#[from] Stopped),
    /// The term in which this member led its replica set is over.
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
}

/// A member of a replica set does not lead, or no longer in the same term.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this member does not lead the replica set: {}", match leader {
    Some(leader) => format!("go to {leader:?}, which does"),
    None => "it knows of no other that does yet, so try again".into(),
})]
#[non_exhaustive]
pub struct NotLeader {
    /// The member that leads instead, as far as this one knows.
    pub leader: Option<String>,
}

fn way_out(part: &str, limit: usize) -> &'static str {
    match part {
        "record" if limit < crate::wire::MAX_RECORD => "split it, or use a larger ring",
        "record" | "job" => "split it",
        "record with its clock" => "use a larger ring",
        "clock" => "retire producers that have gone for good, or depend on fewer consumers",
        "bookmark" => "store less",
        _ => "move the bytes to the payload",
    }
}

impl From<Oversize> for AppendError {
    fn from(Oversize { part, len, limit }: Oversize) -> Self {
        Self::TooLarge { part, len, limit }
    }
}

impl From<GaveUp> for AppendError {
    fn from(reason: GaveUp) -> Self {
        match reason {
            GaveUp::TimedOut => Self::Full,
            GaveUp::WouldBlock => Self::WouldBlock,
        }
    }
}
