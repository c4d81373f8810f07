//! The error of setting up a database, and the marks that an adapter puts on a fault.

use std::error::Error;

use oncewire::{Fault, Transient};

/// A database could not be reached or changed, or lacks oncewire's tables in this version.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct DatabaseError(#[from] Fault);

impl DatabaseError {
    /// Whether the server is down, still starting or out of connections, so that waiting may help.
    pub fn is_unreachable(&self) -> bool {
        self.0.is::<Unreachable>()
    }

    /// Whether the database or oncewire's tables are missing, so that the adapter's `init` would help.
    pub fn needs_init(&self) -> bool {
        self.0.is::<NeedsInit>()
    }
}

/// The fault with which an adapter says that its server cannot be reached now.
#[doc(hidden)]
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

/// The fault with which an adapter says that its `init` has not been run.
#[doc(hidden)]
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NeedsInit(pub String);

/// Marks a fault as no op's doing.
#[doc(hidden)]
pub fn transient(cause: impl Into<Fault>) -> Fault {
    let cause = cause.into();
    if cause.is::<Transient>() { cause } else { Transient::new(cause).into() }
}

/// A fault, and then each of its causes.
#[doc(hidden)]
pub fn causes(fault: &Fault) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(&**fault as &dyn Error), |&error| error.source())
}
