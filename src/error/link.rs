//! Why a link ends.

use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Why a link went down, or never came up. No op is lost by it, and a dialler tries again.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The connection ended without a word.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer ended or refused the link, and said why.
    #[error("the peer said: {0}")]
    ByPeer(String),
    /// This node ended or refused the link.
    #[error("{0}")]
    ByUs(String),
    /// Nothing arrived for this long, not even a heartbeat.
    #[error("no sign of the peer for {0:.1?}")]
    Silent(Duration),
    /// Something else is at the other end.
    #[error("the other end does not speak oncewire: check the address")]
    NotOncewire,
    /// A certificate was refused at either end, or only one of them speaks TLS.
    #[error("{0}")]
    Tls(String),
    /// Bytes were changed, lost or repeated on the way.
    #[error("{0} failed its checksum")]
    Corrupt(&'static str),
    /// The peer broke a rule of the protocol.
    #[error("the peer broke the protocol: {0}")]
    Violation(&'static str),
    /// The operating system or the resolver reported a failure.
    #[error(transparent)]
    Io(Arc<io::Error>),
}

impl LinkError {
    /// How the goodbye of a node that shuts down in good order ends.
    pub(crate) const FAREWELL: &str = "is shutting down";

    /// Whether the peer has shut down in good order.
    pub(crate) fn is_farewell(&self) -> bool {
        matches!(self, Self::ByPeer(reason) if reason.ends_with(Self::FAREWELL))
    }

    /// Equal for two errors that should be logged only once. A silence's text has its length, which varies.
    pub(crate) fn dedup_key(&self) -> String {
        if let Self::Silent(_) = self { String::new() } else { self.to_string() }
    }

    /// Whether the peer may well be alive, and only out of reach.
    pub(crate) fn is_silence(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self {
            Self::Io(error) => !matches!(error.kind(), BrokenPipe | ConnectionReset),
            error => matches!(error, Self::Silent(_) | Self::Corrupt(_)),
        }
    }
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| Self::Io(Arc::new(error)))
    }
}
