//! The error of setting up a database.

use oncewire::Fault;

/// A database could not be reached or changed, or lacks oncewire's tables in this version.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct DatabaseError(#[from] Fault);

impl DatabaseError {
    /// Whether the server is down, still starting or out of connections, so that waiting may help.
    pub fn is_unreachable(&self) -> bool {
        self.0.is::<Unreachable>()
    }
}

/// The fault with which an adapter says that its server cannot be reached now.
#[doc(hidden)]
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);
