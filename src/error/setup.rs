//! The errors of setting up, and of waiting.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeInclusive;

use crate::base::deadline::GaveUp;
use crate::base::fault::Fault;
use crate::log::{NotLeader, RingError, Stopped};
use crate::wire::{Halt, InvalidName, Name, Seq};

/// A node, a producer, a consumer or a channel could not be set up, directed or closed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name or a pattern is not valid.
    #[error(transparent)]
    Name(#[from] InvalidName),
    /// The text is not an address.
    #[error(
        "{0:?} is not an address: write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400, or unix:PATH or shm:PATH"
    )]
    Address(String),
    /// An address cannot be listened on.
    #[error(
        "cannot listen on {address}: {error}. Choose a free port on an address of this host, or a free path"
    )]
    #[non_exhaustive]
    Listen {
        /// The address as it was given.
        address: String,
        /// What the operating system said.
        error: io::Error,
    },
    /// Ops would leave this host unprotected.
    #[error(
        "{0} is beyond this host, and the node has no TLS: give it a certificate, or allow plaintext (NodeBuilder::plaintext)"
    )]
    Plaintext(String),
    /// A certificate or a key cannot be used.
    #[error("{0}")]
    Tls(String),
    /// The node already has something of this kind and name.
    #[error("this node already has a {kind} called {name:?}: choose another name")]
    #[non_exhaustive]
    Taken {
        /// Producer, consumer or channel.
        kind: &'static str,
        /// The name.
        name: String,
    },
    /// A setting is out of range, or a limit has been reached.
    #[error("{0}")]
    Setting(String),
    /// The ring cannot serve this producer.
    #[error(transparent)]
    Ring(#[from] RingError),
    /// The producer stopped before its first op.
    #[error(transparent)]
    Stopped(#[from] Stopped),
    /// Consumers that may hold ops which the ring has lost did not answer. Nothing is lost by trying again.
    #[error(
        "producer {producer:?} may have lost unsynced ops that consumers {consumers:?} hold, and they have not answered: run them and open it again, or abandon them, which forks any that has such ops"
    )]
    #[non_exhaustive]
    Silent {
        /// The producer's name.
        producer: String,
        /// The names of the consumers.
        consumers: Vec<String>,
    },
    /// The sink could not be loaded or synced.
    #[error("the sink failed: {0}")]
    Sink(Fault),
    /// The sink's positions were reached under another filter.
    #[error(
        "the filter is not the one stored in the sink: use that one, or a new consumer with an empty sink"
    )]
    FilterChanged,
    /// The node has shut down.
    #[error("the node has shut down")]
    Closed,
    /// The call would have to wait for the node's loop or its workers, on a thread that runs a loop or a handler.
    #[error("this cannot be finished inside a loop or a handler, which may not wait: {0}")]
    WouldBlock(&'static str),
    /// The operating system refused a thread or a descriptor.
    #[error("the operating system refused: {0}. Check its limits on open files and threads")]
    Io(io::Error),
}

/// Not derived, which would make the cause a source too, and so have it printed twice.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Checks a setting.
pub(crate) fn in_range<T: PartialOrd + Debug>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::Setting(format!("{what} cannot be {value:?}: choose from {least:?} to {most:?}")))
}

/// Checks that one more of a `kind` of thing can be added to a node under this name.
pub(crate) fn check_vacancy<T>(
    existing: &BTreeMap<Name, T>,
    kind: &'static str,
    name: &Name,
    limit: usize,
) -> Result<(), Error> {
    if existing.contains_key(name) {
        return Err(Error::Taken { kind, name: name.to_string() });
    }
    if existing.len() >= limit {
        return Err(Error::Setting(format!(
            "a node has at most {limit} {kind}s: use another node"
        )));
    }
    Ok(())
}

/// A wait ended before what it waited for.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WaitError {
    /// The time ran out. Ops that were waited for are still on their way.
    #[error("the wait timed out")]
    TimedOut,
    /// This thread may not wait, because it runs a node's loop or a handler.
    #[error("a loop or a handler may not wait, as it could be waiting for itself: ask again later")]
    WouldBlock,
    /// The op does not exist.
    #[error("op {0} has not been appended: wait for a seq that an append returned")]
    NotAppended(Seq),
    /// A consumer will never get that far.
    #[error(transparent)]
    Halted(#[from] Halt),
    /// The producer has stopped.
    #[error(transparent)]
    Stopped(#[from] Stopped),
    /// The consumer was closed, or the node has shut down.
    #[error("what was waited on has been closed")]
    Closed,
    /// A later leader of the replica set has gone on without the op. No consumer ever gets it.
    #[error("op {0} was dropped when another member took over: append it again there")]
    Dropped(Seq),
    /// This member does not lead its replica set.
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
    /// The name of a successor is not valid.
    #[error(transparent)]
    Name(#[from] InvalidName),
}

impl From<GaveUp> for WaitError {
    fn from(reason: GaveUp) -> Self {
        match reason {
            GaveUp::TimedOut => Self::TimedOut,
            GaveUp::WouldBlock => Self::WouldBlock,
        }
    }
}
