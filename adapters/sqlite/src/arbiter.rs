//! An arbiter for the members of a replica set that share one host.

use std::fmt;
use std::path::{Path, PathBuf};

use oncewire::Fault;
use oncewire::replica::Arbiter;
use oncewire_sql::DatabaseError;
use rusqlite::{Connection, OpenFlags, OptionalExtension};

use crate::connection::{open, use_wal};
use crate::files::{Identity, identity};

/// Keeps the records of replica sets in the table `oncewire_replicas`, which it makes if need be.
///
/// SQLite's locks do not work across hosts, so this is for members on one host: a set that is to
/// outlive its processes or their disks, or one that is being tried out.
pub struct SqliteArbiter {
    path: PathBuf,
    /// With the file that it has open. SQLite would go on using one that had been deleted.
    open: (Connection, Identity),
}

impl SqliteArbiter {
    /// Opens the database, which is made if it is missing.
    ///
    /// # Errors
    /// If it cannot be opened, or is not a database.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, DatabaseError> {
        let path = std::path::absolute(path).map_err(Fault::from)?;
        Ok(Self { open: connect(&path)?, path })
    }

    fn connection(&mut self) -> Result<&Connection, Fault> {
        if self.path.metadata().map(identity).ok() != Some(self.open.1) {
            self.open = connect(&self.path)?;
        }
        Ok(&self.open.0)
    }
}

fn connect(path: &Path) -> Result<(Connection, Identity), Fault> {
    const SET_UP: &str = "PRAGMA synchronous = FULL; \
        CREATE TABLE IF NOT EXISTS oncewire_replicas (name TEXT PRIMARY KEY, record BLOB NOT NULL)";
    let connect = || -> Result<_, Fault> {
        // Members start together, and SQLite does not wait for another's change of the journal mode.
        let turn = std::fs::File::open(path.parent().unwrap_or(path))?;
        turn.lock()?;
        let connection = open(path, OpenFlags::SQLITE_OPEN_CREATE)?;
        use_wal(&connection)?;
        connection.execute_batch(SET_UP)?;
        Ok((connection, identity(path.metadata()?)))
    };
    connect().map_err(|fault| format!("cannot open {path:?}: {fault}").into())
}

impl Arbiter for SqliteArbiter {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        let mut select = self
            .connection()?
            .prepare_cached("SELECT record FROM oncewire_replicas WHERE name = ?")?;
        Ok(select.query_row([set], |row| row.get(0)).optional()?)
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        const INSERT: &str = "INSERT INTO oncewire_replicas VALUES (?, ?) ON CONFLICT DO NOTHING";
        const UPDATE: &str =
            "UPDATE oncewire_replicas SET record = ?2 WHERE name = ?1 AND record = ?3";
        let connection = self.connection()?;
        let changed = match expected {
            None => connection.execute(INSERT, (set, new))?,
            Some(expected) => connection.execute(UPDATE, (set, new, expected))?,
        };
        Ok(changed == 1)
    }
}

impl fmt::Debug for SqliteArbiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqliteArbiter").field(&self.path).finish()
    }
}
