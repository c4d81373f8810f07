//! Connections, transactions and the producer's lock in SQLite.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::task::Waker;
use std::time::Duration;

use oncewire::{Fault, Group};
use oncewire_sql::DatabaseError;
use oncewire_sql::database::{Database, Mode, Role, Row, Value, Visit, check_version};
use rusqlite::types::ValueRef;
use rusqlite::{
    CachedStatement, Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior,
    params_from_iter,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::watch::watch;

/// The place of an SQLite database. Any path converts into it.
#[derive(Clone, Debug)]
pub struct Sqlite(PathBuf);

impl<P: AsRef<Path>> From<P> for Sqlite {
    fn from(path: P) -> Self {
        Self(path.as_ref().into())
    }
}

/// Makes the database if it is missing, puts it in WAL mode, and makes oncewire's tables unless it has them.
///
/// # Errors
/// If it cannot be opened or written, or has tables of a later version.
pub fn init(database: impl Into<Sqlite>) -> Result<(), DatabaseError> {
    let database = database.into();
    let make = || -> Result<_, Fault> {
        let mut connection = database.open(OpenFlags::SQLITE_OPEN_CREATE)?;
        if let Some(version) = version(&connection)? {
            return check_version(Some(version), "it").and_then(|()| use_wal(&connection));
        }
        use_wal(&connection)?;
        let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if version(&tx)?.is_none() {
            tx.execute_batch(include_str!("schema.sql"))?;
        }
        Ok(tx.commit()?)
    };
    make().map_err(|fault| Fault::from(format!("cannot set up {:?}: {fault}", database.0)).into())
}

impl Sqlite {
    fn open(&self, flags: OpenFlags) -> Result<Connection, Fault> {
        // An absolute path is never taken for a URI, or for a database in memory.
        let (path, flags) = (
            std::path::absolute(&self.0)?,
            flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        );
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(Duration::from_secs(5))?;
        connection.set_prepared_statement_cache_capacity(64);
        Ok(connection)
    }
}

/// A connection, and the files that it has open. SQLite would go on writing one that had been deleted.
#[doc(hidden)]
#[derive(Debug)]
pub struct Attached {
    connection: Connection,
    /// The database and its write-ahead log, each with its device and inode.
    files: [(PathBuf, (u64, u64)); 2],
}

fn identity(path: &Path) -> std::io::Result<(u64, u64)> {
    path.metadata().map(|about| (about.dev(), about.ino()))
}

/// The path of a file that goes with the database, as its log does.
fn beside(database: &Path, suffix: &str) -> std::io::Result<PathBuf> {
    let mut name = database.canonicalize()?.into_os_string();
    name.push(suffix);
    Ok(name.into())
}

fn version(connection: &Connection) -> rusqlite::Result<Option<i64>> {
    let has_tables = connection.table_exists(None, "oncewire_schema")?;
    has_tables
        .then(|| connection.query_row("SELECT version FROM oncewire_schema", (), |row| row.get(0)))
        .transpose()
}

/// Only with one log does a sync of a later commit cover the earlier ones.
fn use_wal(connection: &Connection) -> Result<(), Fault> {
    let mode: String = connection.query_row("PRAGMA journal_mode = WAL", (), |row| row.get(0))?;
    if mode == "wal" {
        Ok(())
    } else {
        Err("it cannot be put in WAL mode: keep it on a local file system".into())
    }
}

fn prepare<'a>(tx: &'a Transaction<'_>, sql: &str) -> rusqlite::Result<CachedStatement<'a>> {
    tx.prepare_cached(&sql.replace('$', "?"))
}

fn bind<'a>(values: &'a [Value<'_>]) -> impl rusqlite::Params + 'a {
    params_from_iter(values.iter().map(|value| match *value {
        Value::Int(number) => ValueRef::Integer(number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Bytes(bytes) => bytes.map_or(ValueRef::Null, ValueRef::Blob),
    }))
}

struct Columns<'a>(&'a rusqlite::Row<'a>);

impl Row for Columns<'_> {
    fn int(&self, column: usize) -> Result<i64, Fault> {
        Ok(self.0.get_ref(column)?.as_i64()?)
    }

    fn text(&self, column: usize) -> Result<&str, Fault> {
        Ok(self.0.get_ref(column)?.as_str()?)
    }

    fn bytes(&self, column: usize) -> Result<Option<&[u8]>, Fault> {
        Ok(self.0.get_ref(column)?.as_bytes_or_null()?)
    }
}

impl Database for Sqlite {
    type Connection = Attached;
    type Transaction<'a> = Transaction<'a>;
    /// The connection has one of its own.
    type Cache = ();

    const IS_EXCLUSIVE: bool = true;
    /// Text is sent as UTF-8 whatever the database's encoding, and a number as its digits.
    const NEXT_ROWS: &'static str = "SELECT id, iif(typeof(key) = 'blob', key, CAST(key AS TEXT)), \
        iif(typeof(payload) = 'blob', payload, CAST(payload AS TEXT)) FROM oncewire_outbox \
        WHERE producer = $1 AND id > $2 AND id <= $3 ORDER BY id LIMIT $4";

    fn connect(&self, role: Role) -> Result<Attached, Fault> {
        let place = format!("{:?}", self.0);
        if !self.0.exists() {
            return Err(format!(
                "there is no database at {place}: check the path, or make one with `oncewire init`"
            )
            .into());
        }
        let failed = |fault: Fault| format!("cannot open {place}: {fault}");
        let path = std::path::absolute(&self.0)?;
        let mut connection = self.open(OpenFlags::empty()).map_err(failed)?;
        check_version(version(&connection).map_err(|error| failed(error.into()))?, &place)?;
        use_wal(&connection).map_err(failed)?;
        // SQLite's own handler soon sleeps for so long that a busy application would keep this out. An
        // outbox has batches to serve meanwhile, so it waits for about 50 ms, and a sink for a second.
        let limit = if role == Role::Outbox { 250 } else { 5000 };
        connection.busy_handler(Some(move |tries| {
            std::thread::sleep(Duration::from_micros(150));
            tries < limit
        }))?;
        // The log is opened by the first read in WAL mode.
        version(&connection).map_err(|error| failed(error.into()))?;
        let log = beside(&path, "-wal")?;
        let (database_id, log_id) = (identity(&path)?, identity(&log)?);
        Ok(Attached { connection, files: [(path, database_id), (log, log_id)] })
    }

    fn lock(
        &self,
        _: &mut Attached,
        producer: &str,
        waker: Waker,
    ) -> Result<Option<Box<dyn Send>>, Fault> {
        let lock = beside(&self.0, &format!("-oncewire-{:016x}", xxh3_64(producer.as_bytes())))?;
        let file = File::options()
            .append(true)
            .create(true)
            .open(&lock)
            .map_err(|error| format!("cannot make {lock:?}: {error}"))?;
        match file.try_lock() {
            // Without a watch, new rows are found by polling.
            Ok(()) => Ok(Some(Box::new((file, watch(&beside(&self.0, "-wal")?, waker).ok())))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn begin(attached: &mut Attached, mode: Mode) -> Result<Option<Transaction<'_>>, Fault> {
        let Attached { connection, files } = attached;
        if let Some((path, _)) = files.iter().find(|(path, id)| identity(path).ok() != Some(*id)) {
            return Err(format!("{path:?} has been removed or replaced").into());
        }
        let behaviour = match mode {
            Mode::Read => TransactionBehavior::Deferred,
            Mode::Write | Mode::Durable => {
                connection.pragma_update(
                    None,
                    "synchronous",
                    if mode == Mode::Durable { "FULL" } else { "NORMAL" },
                )?;
                TransactionBehavior::Immediate
            }
        };
        match connection.transaction_with_behavior(behaviour) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => Ok(None),
            begun => Ok(Some(begun?)),
        }
    }

    fn commit(tx: Transaction<'_>) -> Result<(), Fault> {
        Ok(tx.commit()?)
    }

    fn execute(
        tx: &mut Transaction<'_>,
        (): &mut (),
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault> {
        Ok(prepare(tx, sql)?.execute(bind(values))? as u64)
    }

    fn query(
        tx: &mut Transaction<'_>,
        (): &mut (),
        sql: &'static str,
        values: &[Value<'_>],
        visit: Visit<'_>,
    ) -> Result<(), Fault> {
        let mut statement = prepare(tx, sql)?;
        let mut rows = statement.query(bind(values))?;
        while let Some(row) = rows.next()?
            && visit(&Columns(row))?
        {}
        Ok(())
    }

    fn fill_inbox(tx: &mut Transaction<'_>, group: &Group<'_>) -> Result<(), Fault> {
        let mut insert = tx.prepare_cached(
            "INSERT INTO oncewire_inbox (producer, seq, key, payload) VALUES (?, ?, ?, ?)",
        )?;
        for op in group.ops() {
            insert.execute((op.producer(), op.seq().0 as i64, op.key(), op.payload()))?;
        }
        Ok(())
    }
}
