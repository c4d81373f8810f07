//! Tells the server's and the network's faults from those of a statement.

use std::error::Error;
use std::{fmt, io};

use oncewire::Fault;
use oncewire_sql::{Unreachable, causes};
use postgres::error::{DbError, SqlState};

/// An error of the client says little without its source. Neither holds the password.
#[derive(Debug)]
struct Explained(postgres::Error);

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        self.0.source().iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl Error for Explained {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

pub fn explain(error: postgres::Error) -> Fault {
    if is_unreachable(&error) {
        Unreachable(Explained(error).to_string()).into()
    } else {
        Explained(error).into()
    }
}

fn is_unreachable(error: &postgres::Error) -> bool {
    const NOT_NOW: [SqlState; 3] =
        [SqlState::CANNOT_CONNECT_NOW, SqlState::ADMIN_SHUTDOWN, SqlState::TOO_MANY_CONNECTIONS];
    // TLS reports a certificate that it does not trust as invalid data, and waiting does not mend that.
    let network = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    error.is_closed()
        || error.code().is_some_and(|code| NOT_NOW.contains(code))
        || network.is_some_and(|cause| cause.kind() != io::ErrorKind::InvalidData)
}

/// The SQLSTATE with which the server refused something, wherever it lies among the fault's causes.
pub fn state(fault: &Fault) -> Option<&SqlState> {
    causes(fault).find_map(|cause| cause.downcast_ref()).map(DbError::code)
}

/// Whether the same statement may well succeed later.
pub fn is_transient(fault: &Fault) -> bool {
    // Connections; deadlocks and serialisation; resources; shutdowns; the server's own input and output.
    const CLASSES: [&str; 5] = ["08", "40", "53", "57P", "58"];
    const STATES: [SqlState; 3] = [
        SqlState::LOCK_NOT_AVAILABLE,
        SqlState::READ_ONLY_SQL_TRANSACTION,
        SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
    ];
    let is_listed = |state: &SqlState| {
        STATES.contains(state) || CLASSES.iter().any(|class| state.code().starts_with(class))
    };
    fault.is::<Unreachable>()
        || state(fault).is_some_and(is_listed)
        || causes(fault).filter_map(|cause| cause.downcast_ref()).any(is_unreachable)
}
