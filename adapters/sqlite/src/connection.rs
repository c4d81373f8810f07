//! A connection on which nothing commits but oncewire's own transactions.
//!
//! SQLite rolls a transaction back by itself after some errors, and then commits each later statement
//! on its own. A handler that tolerated the error would have effects with no position, and have them
//! again at the retry. So a hook refuses every commit but the one that ends an unbroken transaction.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oncewire::Fault;
use oncewire_sql::database::{Mode, Role, check_version};
use oncewire_sql::{NeedsInit, causes, transient};
use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior, ffi};

use crate::files::{Identity, beside, identity};
use crate::lock::LastBeat;

const BROKEN: &str = "the transaction was rolled back under the handler, which went on. SQLite does that \
    for ON CONFLICT ROLLBACK and on a full disk: pass such an error on, and never commit or roll back";

/// A connection, and the files that it has open. SQLite would go on writing one that had been deleted.
#[derive(Debug)]
pub struct Attached {
    connection: Connection,
    /// The database and its write-ahead log.
    files: [(PathBuf, Identity); 2],
    flags: Arc<HookFlags>,
    pub(crate) last_beat: LastBeat,
}

#[derive(Debug, Default)]
struct HookFlags {
    may_commit: AtomicBool,
    was_rolled_back: AtomicBool,
}

pub fn open(path: &Path, flags: OpenFlags) -> Result<Connection, Fault> {
    let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // An absolute path is never taken for a URI, or for a database in memory.
    let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
    connection.busy_timeout(Duration::from_secs(5))?;
    // Without it, a sync on macOS stops at the drive's cache. Other systems ignore it.
    connection.pragma_update(None, "fullfsync", true)?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

pub fn version(connection: &Connection) -> rusqlite::Result<Option<i64>> {
    let has_tables = connection.table_exists(None, "oncewire_schema")?;
    has_tables
        .then(|| connection.query_row("SELECT version FROM oncewire_schema", (), |row| row.get(0)))
        .transpose()
}

/// Only with one log does a sync of a later commit cover the earlier ones.
pub fn use_wal(connection: &Connection) -> Result<(), Fault> {
    let mode: String = connection.query_row("PRAGMA journal_mode = WAL", (), |row| row.get(0))?;
    if mode == "wal" {
        Ok(())
    } else {
        Err("it cannot be put in WAL mode: keep it on a local file system".into())
    }
}

impl Attached {
    pub(crate) fn open(path: &Path, role: Role) -> Result<Self, Fault> {
        let place = format!("{path:?}");
        if !path.exists() {
            let reason = format!(
                "there is no database at {place}: check the path, or make one (oncewire_sqlite::init)"
            );
            return Err(NeedsInit(reason).into());
        }
        let failed = |fault: Fault| format!("cannot open {place}: {fault}");
        let path = std::path::absolute(path)?;
        let mut connection = open(&path, OpenFlags::empty()).map_err(failed)?;
        check_version(version(&connection).map_err(|error| failed(error.into()))?, &place)?;
        use_wal(&connection).map_err(failed)?;
        // SQLite's own handler soon sleeps for so long that a busy application would keep this out. An
        // outbox has batches to serve meanwhile, so it waits for about 50 ms, and a sink for a second.
        let limit = if role == Role::Outbox { 250 } else { 5000 };
        connection.busy_handler(Some(move |tries| {
            std::thread::sleep(Duration::from_micros(150));
            tries < limit
        }))?;
        // An outbox passes over each page once, so it gains nothing from the usual cache of 2 MiB.
        if role == Role::Outbox {
            connection.pragma_update(None, "cache_size", -256)?;
        }
        // The log is opened by the first read in WAL mode.
        version(&connection).map_err(|error| failed(error.into()))?;
        let log = beside(&path, "-wal")?;
        let (database_id, log_id) = (identity(path.metadata()?), identity(log.metadata()?));

        let flags = Arc::new(HookFlags::default());
        let (on_commit, on_rollback) = (flags.clone(), flags.clone());
        connection.commit_hook(Some(move || !on_commit.may_commit.load(Ordering::Relaxed)))?;
        connection.rollback_hook(Some(move || {
            on_rollback.was_rolled_back.store(true, Ordering::Relaxed)
        }))?;
        Ok(Self { connection, files: [(path, database_id), (log, log_id)], flags, last_beat: None })
    }

    pub(crate) fn transact<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let flags = self.flags.clone();
        let Some(mut tx) = self.begin(mode).map_err(transient)? else { return Ok(None) };
        flags.was_rolled_back.store(false, Ordering::Relaxed);
        let outcome = work(&mut tx);
        let is_broken = flags.was_rolled_back.load(Ordering::Relaxed);
        let result = match outcome {
            Ok(_) if is_broken => return Err(BROKEN.into()),
            Ok(result) => result,
            Err(fault) if codes(&fault).any(is_refused_commit) => return Err(BROKEN.into()),
            Err(fault) => return Err(classify(fault)),
        };
        flags.may_commit.store(true, Ordering::Relaxed);
        let committed = tx.commit();
        flags.may_commit.store(false, Ordering::Relaxed);
        committed.map(|()| Some(result)).map_err(|error| classify(error.into()))
    }

    fn begin(&mut self, mode: Mode) -> Result<Option<Transaction<'_>>, Fault> {
        for (path, id) in &self.files {
            if path.metadata().map(identity).ok() != Some(*id) {
                return Err(format!("{path:?} has been removed or replaced").into());
            }
        }
        let behaviour = match mode {
            Mode::Read => TransactionBehavior::Deferred,
            Mode::Write | Mode::Durable => {
                let level = if mode == Mode::Durable { "FULL" } else { "NORMAL" };
                self.connection.pragma_update(None, "synchronous", level)?;
                TransactionBehavior::Immediate
            }
        };
        match self.connection.transaction_with_behavior(behaviour) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => Ok(None),
            begun => Ok(Some(begun?)),
        }
    }
}

fn codes(fault: &Fault) -> impl Iterator<Item = &ffi::Error> {
    causes(fault).filter_map(|cause| cause.downcast_ref())
}

fn is_refused_commit(error: &ffi::Error) -> bool {
    error.extended_code.get() == ffi::SQLITE_CONSTRAINT_COMMITHOOK
}

/// Marks the failures that any op would have met.
fn classify(fault: Fault) -> Fault {
    use ErrorCode::*;
    let is_transient = codes(&fault).any(|error| {
        matches!(
            error.code,
            DatabaseBusy
                | DatabaseLocked
                | DiskFull
                | SystemIoFailure
                | OutOfMemory
                | ReadOnly
                | CannotOpen
                | DatabaseCorrupt
        )
    });
    if is_transient { transient(fault) } else { fault }
}
