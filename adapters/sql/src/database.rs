//! What an adapter supplies. It is no part of the API that applications may rely on.

use std::task::Waker;
use std::thread;
use std::time::Duration;

use oncewire::source::Opened;
use oncewire::{Fault, Group};

use crate::error::NeedsInit;

/// The only version of the tables that this release knows.
pub const SCHEMA_VERSION: i64 = 1;
/// The latest revision of that version. A revision only adds to the tables, so older nodes can use them.
pub const REVISION: i64 = 2;

/// A holder of a lock that has been silent for so long is taken to be frozen or cut off.
pub const MAX_SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Int(i64),
    Text(&'a str),
    Bytes(Option<&'a [u8]>),
}

impl<'a> Value<'a> {
    pub(crate) fn bytes(bytes: &'a [u8]) -> Self {
        Self::Bytes(Some(bytes))
    }

    /// No seq or time comes near the sign bit.
    pub(crate) fn count(number: u64) -> Self {
        Self::Int(number as i64)
    }
}

pub trait Row {
    fn int(&self, column: usize) -> Result<i64, Fault>;
    fn text(&self, column: usize) -> Result<&str, Fault>;
    fn bytes(&self, column: usize) -> Result<Option<&[u8]>, Fault>;
}

/// Is shown each row, and returns whether it wants another.
pub type Visit<'a> = &'a mut dyn FnMut(&dyn Row) -> Result<bool, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Outbox,
    Sink,
    /// It keeps the list of a consumer group's members.
    Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    /// Its commit waits for no sync.
    Write,
    /// Its commit syncs it, and every commit before it.
    Durable,
}

/// Says whose a connection's transactions are, so that a successor can end one that is stuck.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    /// For [`Database::evict`].
    pub consumer: Option<String>,
    /// For [`Database::FENCE`]. It has only letters, digits and spaces.
    pub label: Option<String>,
}

/// A producer's lock. It is held until this or its connection is dropped.
pub trait Lock: Send {
    /// Shows that the holder is alive, and fails if the lock has been taken over. It is called once a second.
    fn renew(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether the application is so busy that the outbox is woken by a timer, and not by each commit.
    fn is_polled(&self) -> bool {
        false
    }

    /// Lets the status say what the connection waits for, if the database tells that.
    fn explain_waits(&self, opened: Opened) -> Opened {
        opened
    }
}

/// Where a database is, and how to speak to it. Statements number their parameters from `$1`.
///
/// An outbox's transactions must each see one snapshot.
pub trait Database: Clone + Send + Sync + 'static {
    type Connection: Send;
    type Transaction<'a>;
    /// A cache of one connection's prepared statements, if the client library has none.
    type Prepared: Default + Send;

    /// Whether it has one writer at a time.
    const IS_EXCLUSIVE: bool;
    /// Gives the revision of the tables.
    const READ_REVISION: &'static str;
    /// The id, key and payload of up to `$4` rows of producer `$1` with ids above `$2` and up to `$3`,
    /// by id. It may leave out those that come after 4 MiB of others.
    const NEXT_ROWS: &'static str;
    /// The same from revision 2 on, followed by the headers as UTF-8, the priority and the delay.
    const NEXT_ROWS_WITH_HEADERS: &'static str;

    /// Keeps every other transaction from moving a position, where that takes a statement.
    const LOCK_POSITIONS: Option<&'static str> = None;
    /// Ends the connections that are in a transaction under a label which begins with `$1`, and whose
    /// rest is not in `$2`. It is absent where no connection can be ended by another.
    const FENCE: Option<&'static str> = None;

    /// Also checks the version of the tables.
    fn connect(&self, role: Role) -> Result<Self::Connection, Fault>;

    fn set_owner(connection: &mut Self::Connection, owner: &Owner) {
        let _ = (connection, owner);
    }

    /// Takes a producer's lock, and wakes `waker` when its outbox may have grown. The lock is taken
    /// from a holder that has been silent for [`MAX_SILENCE`], though perhaps only by a later call.
    fn lock(
        &self,
        connection: &mut Self::Connection,
        producer: &str,
        waker: Waker,
    ) -> Result<Option<Box<dyn Lock>>, Fault>;

    /// Ends the connections that hold `consumer`'s positions or the inbox, and have been silent for
    /// `silence`. Returns whether there were any.
    fn evict(
        transaction: &mut Self::Transaction<'_>,
        consumer: &str,
        silence: Duration,
    ) -> Result<bool, Fault> {
        let _ = (transaction, consumer, silence);
        Ok(false)
    }

    /// Commits all that `work` does, or none of it. Returns `None`, with nothing done, if another
    /// writer keeps it waiting. A failure that `work` cannot have caused is [`oncewire::Transient`].
    fn transact<T>(
        connection: &mut Self::Connection,
        mode: Mode,
        work: impl FnOnce(&mut Self::Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault>;

    fn execute(
        transaction: &mut Self::Transaction<'_>,
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault>;

    fn query(
        transaction: &mut Self::Transaction<'_>,
        sql: &'static str,
        values: &[Value<'_>],
        visit: Visit<'_>,
    ) -> Result<(), Fault>;

    /// As [`execute`](Self::execute), for a connection that may keep the statement prepared.
    fn execute_prepared(
        transaction: &mut Self::Transaction<'_>,
        prepared: &mut Self::Prepared,
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault> {
        let _ = prepared;
        Self::execute(transaction, sql, values)
    }

    /// The same for [`query`](Self::query).
    fn query_prepared(
        transaction: &mut Self::Transaction<'_>,
        prepared: &mut Self::Prepared,
        sql: &'static str,
        values: &[Value<'_>],
        visit: Visit<'_>,
    ) -> Result<(), Fault> {
        let _ = prepared;
        Self::query(transaction, sql, values, visit)
    }

    /// Adds the ops to `oncewire_inbox`, so that ids rise in the order of commits.
    fn fill_inbox(transaction: &mut Self::Transaction<'_>, group: &Group<'_>) -> Result<(), Fault>;

    /// Wakes the inbox's readers after a commit, where the commit cannot do that itself.
    fn announce_inbox(&self) {}
}

/// `found` is `None` if there are no tables.
pub fn check_version(found: Option<i64>, place: &str) -> Result<(), Fault> {
    match found {
        Some(SCHEMA_VERSION) => Ok(()),
        Some(version) => Err(format!("the tables in {place} have version {version}, and this oncewire reads version {SCHEMA_VERSION}: upgrade it").into()),
        None => Err(NeedsInit(format!("{place} has no oncewire tables: make them (the adapter's `init`)")).into()),
    }
}

/// Whether the tables have the latest revision, with its columns for headers.
pub fn is_current<D: Database>(transaction: &mut D::Transaction<'_>) -> Result<bool, Fault> {
    let mut revision = 0;
    D::query(transaction, D::READ_REVISION, &[], &mut |row| {
        revision = row.int(0)?;
        Ok(false)
    })?;
    Ok(revision >= REVISION)
}

/// Whether the inbox is to be given a column of headers for these ops.
pub fn stores_headers<D: Database>(
    transaction: &mut D::Transaction<'_>,
    group: &Group<'_>,
) -> Result<bool, Fault> {
    Ok(group.ops().any(|op| op.headers().next().is_some()) && is_current::<D>(transaction)?)
}

/// Runs `work` on a thread of its own, as a client that embeds a runtime panics on a thread of another.
pub fn apart<T: Send>(work: impl FnOnce() -> Result<T, Fault> + Send) -> Result<T, Fault> {
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, work)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
