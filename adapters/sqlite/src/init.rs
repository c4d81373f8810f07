//! Makes the tables, and brings older ones up to date.

use oncewire::Fault;
use oncewire_sql::DatabaseError;
use oncewire_sql::database::{check_version, is_current};
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use crate::Sqlite;
use crate::connection::{open, use_wal, version};

/// Makes the database if it is missing, puts it in WAL mode, and makes oncewire's tables unless it has them.
///
/// Tables of an earlier release are [upgraded](upgrade), unless a long transaction is in the way.
///
/// # Errors
/// If it cannot be opened or written, or has tables of a later version.
pub fn init(database: impl Into<Sqlite>) -> Result<(), DatabaseError> {
    set_up(&database.into(), false)
}

/// As [`init`], but it also fails if tables of an earlier release cannot be upgraded now.
///
/// The application, and nodes of that release, may be running meanwhile.
///
/// # Errors
/// As for `init`, and if another writer keeps it waiting for five seconds.
pub fn upgrade(database: impl Into<Sqlite>) -> Result<(), DatabaseError> {
    set_up(&database.into(), true)
}

fn set_up(database: &Sqlite, must_upgrade: bool) -> Result<(), DatabaseError> {
    let work = || -> Result<_, Fault> {
        let mut connection = open(database.path(), OpenFlags::SQLITE_OPEN_CREATE)?;
        let found = version(&connection)?;
        if found.is_some() {
            check_version(found, "it")?;
        }
        use_wal(&connection)?;
        if found.is_some() && is_current::<Sqlite>(&mut connection.transaction()?)? {
            return Ok(());
        }
        match write_tables(&mut connection) {
            Err(fault) if is_busy(&fault) && found.is_some() && !must_upgrade => Ok(()),
            outcome => outcome,
        }
    };
    let path = database.path();
    work().map_err(|fault| Fault::from(format!("cannot set up {path:?}: {fault}")).into())
}

fn is_busy(fault: &Fault) -> bool {
    let code = fault.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    code == Some(ErrorCode::DatabaseBusy)
}

fn write_tables(connection: &mut Connection) -> Result<(), Fault> {
    let mut tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if version(&tx)?.is_none() {
        tx.execute_batch(include_str!("schema.sql"))?;
    }
    if !is_current::<Sqlite>(&mut tx)? {
        tx.execute_batch(include_str!("revision2.sql"))?;
    }
    Ok(tx.commit()?)
}
