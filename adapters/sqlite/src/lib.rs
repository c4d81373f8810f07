//! An outbox and a transactional sink for oncewire, in an SQLite database. `docs/databases.md` is the manual.
//!
//! ```
//! use std::time::Duration;
//! use oncewire::{Node, Seq};
//! use oncewire_sqlite::{SqliteOutbox, SqliteSink, init, rusqlite::Connection};
//!
//! let dir = tempfile::tempdir()?;
//! let (shop, office) = (dir.path().join("shop.db"), dir.path().join("office.db"));
//! init(&shop)?;
//! init(&office)?;
//! Connection::open(&office)?.execute("CREATE TABLE bills (item BLOB)", ())?;
//!
//! let node = Node::builder("demo").spawn()?;
//! node.source("orders").run(SqliteOutbox::open(&shop)?)?;
//! let billing = node.consumer("billing").run(SqliteSink::open(&office, |tx, op| {
//!     tx.execute("INSERT INTO bills VALUES (?)", [op.payload()])?;
//!     Ok(())
//! })?)?;
//!
//! Connection::open(&shop)?.execute("INSERT INTO oncewire_outbox (producer, payload) VALUES ('orders', 'two teas')", ())?;
//! billing.wait("orders", Seq(1), Duration::from_secs(60))?;
//! # Ok::<(), oncewire::Fault>(())
//! ```

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

mod arbiter;
mod connection;
mod database;
mod files;
mod init;
mod lock;
#[cfg(target_os = "linux")]
mod watch;

pub use arbiter::SqliteArbiter;
pub use database::Sqlite;
pub use init::{init, upgrade};
pub use oncewire_sql::{DatabaseError, Processor};
pub use rusqlite;

/// The source of a producer whose ops are inserted in `oncewire_outbox`. It is opened with a path.
///
/// Its methods are those of [`Outbox`](oncewire_sql::Outbox).
pub type SqliteOutbox = oncewire_sql::Outbox<Sqlite>;

/// A sink whose handler is given a [`rusqlite::Transaction`]. It is opened with a path.
///
/// Its methods are those of [`TableSink`](oncewire_sql::TableSink).
pub type SqliteSink = oncewire_sql::TableSink<Sqlite>;

/// What the [members](oncewire::groups::Member) of consumer groups share. It is opened with a path.
///
/// Its methods are those of [`TableGroup`](oncewire_sql::TableGroup).
pub type SqliteGroup = oncewire_sql::TableGroup<Sqlite>;

/// Compiles and runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/patterns.md")]
struct Patterns;
