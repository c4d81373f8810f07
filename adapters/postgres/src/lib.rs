//! An outbox and a transactional sink for oncewire, in a PostgreSQL database. `docs/databases.md` is the manual.
//!
//! ```no_run
//! use oncewire::Node;
//! use oncewire_postgres::{PostgresOutbox, PostgresSink, init};
//!
//! let url = "postgres://shop@localhost/shop";
//! init(url)?;
//! let node = Node::builder("shop").listen("127.0.0.1:7400").spawn()?;
//! node.source("orders").run(PostgresOutbox::open(url)?)?;
//! node.consumer("stock").from("deliveries").run(PostgresSink::open(url, |tx, op| {
//!     tx.execute("INSERT INTO deliveries (note) VALUES ($1)", &[&op.payload()])?;
//!     Ok(())
//! })?)?;
//! # Ok::<(), oncewire::Fault>(())
//! ```
//!
//! All of this may be called from async code. A sink must not be made inline.

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

mod arbiter;
mod connection;
mod database;
mod error;
mod init;
mod keys;
mod libpq;
mod listener;
mod plan;
mod server;
mod tls;

pub use arbiter::PostgresArbiter;
pub use init::{init, upgrade};
pub use oncewire_sql::{DatabaseError, Processor};
pub use postgres;
pub use server::Postgres;

/// The source of a producer whose ops are inserted in `oncewire_outbox`. It is opened with a URL.
///
/// Its methods are those of [`Outbox`](oncewire_sql::Outbox).
pub type PostgresOutbox = oncewire_sql::Outbox<Postgres>;

/// A sink whose handler is given a [`postgres::Transaction`]. It is opened with a URL.
///
/// Its methods are those of [`TableSink`](oncewire_sql::TableSink).
pub type PostgresSink = oncewire_sql::TableSink<Postgres>;

/// What the [members](oncewire::groups::Member) of consumer groups share. It is opened with a URL.
///
/// Its methods are those of [`TableGroup`](oncewire_sql::TableGroup).
pub type PostgresGroup = oncewire_sql::TableGroup<Postgres>;
