//! SQLite's statements, and its way with rows and values.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::task::Waker;

use oncewire::{Fault, Group};
use oncewire_sql::database::{Database, Lock, Mode, Role, Row, Value, Visit, stores_headers};
use oncewire_sql::headers;
use rusqlite::types::ValueRef;
use rusqlite::{CachedStatement, Transaction, params_from_iter};

use crate::connection::Attached;
use crate::files::{beside, create_like};
use crate::lock::FileLock;

/// The place of an SQLite database. Any path converts into it.
#[derive(Clone, Debug)]
pub struct Sqlite(PathBuf);

impl<P: AsRef<Path>> From<P> for Sqlite {
    fn from(path: P) -> Self {
        Self(path.as_ref().into())
    }
}

impl Sqlite {
    pub(crate) fn path(&self) -> &Path {
        &self.0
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

/// Text is sent as UTF-8 whatever the database's encoding, and a number as its digits.
const SELECT_ROWS: &str = "SELECT id, iif(typeof(key) = 'blob', key, CAST(key AS TEXT)), \
    iif(typeof(payload) = 'blob', payload, CAST(payload AS TEXT))";
const FROM_OUTBOX: &str =
    " FROM oncewire_outbox WHERE producer = $1 AND id > $2 AND id <= $3 ORDER BY id LIMIT $4";

impl Database for Sqlite {
    type Connection = Attached;
    type Transaction<'a> = Transaction<'a>;
    type Prepared = ();

    const IS_EXCLUSIVE: bool = true;
    /// The outer `revision` is found only if the table has no such column.
    const READ_REVISION: &'static str =
        "SELECT (SELECT revision FROM oncewire_schema) FROM (SELECT 1 AS revision)";
    const NEXT_ROWS: &'static str = const_format::concatcp!(SELECT_ROWS, FROM_OUTBOX);
    const NEXT_ROWS_WITH_HEADERS: &'static str = const_format::concatcp!(
        SELECT_ROWS,
        ", headers, CAST(coalesce(priority, 0) AS INTEGER), CAST(coalesce(delay_ms, 0) AS INTEGER)",
        FROM_OUTBOX
    );

    fn connect(&self, role: Role) -> Result<Attached, Fault> {
        Attached::open(&self.0, role)
    }

    fn lock(
        &self,
        attached: &mut Attached,
        producer: &str,
        waker: Waker,
    ) -> Result<Option<Box<dyn Lock>>, Fault> {
        let lock = FileLock::take(&self.0, producer, &mut attached.last_beat, waker)?;
        Ok(lock.map(|lock| Box::new(lock) as _))
    }

    fn transact<T>(
        attached: &mut Attached,
        mode: Mode,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        attached.transact(mode, work)
    }

    fn execute(
        tx: &mut Transaction<'_>,
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault> {
        Ok(prepare(tx, sql)?.execute(bind(values))? as u64)
    }

    fn query(
        tx: &mut Transaction<'_>,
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
        let has_headers = stores_headers::<Self>(tx, group)?;
        let mut insert = tx.prepare_cached(if has_headers {
            "INSERT INTO oncewire_inbox (producer, seq, key, payload, headers) VALUES (?, ?, ?, ?, ?)"
        } else {
            "INSERT INTO oncewire_inbox (producer, seq, key, payload) VALUES (?, ?, ?, ?)"
        })?;
        for op in group.ops() {
            let (producer, seq) = (op.producer(), op.seq().0 as i64);
            if has_headers {
                insert.execute((producer, seq, op.key(), op.payload(), headers::to_json(&op)))?;
            } else {
                insert.execute((producer, seq, op.key(), op.payload()))?;
            }
        }
        Ok(())
    }

    /// Readers watch this file for being closed after writing. It is only a hint, so it may fail.
    fn announce_inbox(&self) {
        let _ = beside(&self.0, "-oncewire-inbox").and_then(|path| {
            File::options().write(true).open(&path).or_else(|_| create_like(&self.0, &path))
        });
    }
}
