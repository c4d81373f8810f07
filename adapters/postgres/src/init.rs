//! Makes the tables, and brings older ones up to date.

use std::thread;
use std::time::{Duration, Instant};

use oncewire::Fault;
use oncewire_sql::DatabaseError;
use oncewire_sql::database::{apart, check_version, is_current};
use postgres::error::SqlState;
use postgres::{Client, Transaction};

use crate::connection::version;
use crate::error::{explain, state};
use crate::server::Postgres;

/// While an upgrade waits for a table, the table's writers wait behind it. So it waits briefly, and often.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '250ms'";
const PAUSE: Duration = Duration::from_millis(250);
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Makes oncewire's tables in the first schema of the search path, unless they are there.
///
/// Tables of an earlier release are [upgraded](upgrade), unless they belong to another role or a
/// long transaction is in the way.
///
/// # Errors
/// If the database cannot be reached or written, that schema is missing, or it has tables of a later version.
pub fn init(database: impl Into<Postgres>) -> Result<(), DatabaseError> {
    set_up(&database.into(), false)
}

/// As [`init`], but it also fails if tables of an earlier release cannot be upgraded now.
///
/// The application, and nodes of that release, may be running meanwhile.
///
/// # Errors
/// As for `init`, if this role does not own the tables, and if they stay in use for ten seconds on end.
pub fn upgrade(database: impl Into<Postgres>) -> Result<(), DatabaseError> {
    set_up(&database.into(), true)
}

fn set_up(database: &Postgres, must_upgrade: bool) -> Result<(), DatabaseError> {
    Ok(apart(|| {
        let mut client = database.client()?;
        make_tables(&mut client)?;
        let began = Instant::now();
        while let Err(fault) = upgrade_tables(&mut client) {
            let way_out = match state(&fault) {
                Some(&SqlState::LOCK_NOT_AVAILABLE | &SqlState::T_R_DEADLOCK_DETECTED) => {
                    if began.elapsed() < MAX_WAIT {
                        thread::sleep(PAUSE);
                        continue;
                    }
                    "try again when no long transaction or backup is using them"
                }
                Some(&SqlState::INSUFFICIENT_PRIVILEGE) => "run this as their owner",
                _ => return Err(fault),
            };
            let refusal = format!("the tables work, but cannot be upgraded ({fault}): {way_out}");
            return if must_upgrade { Err(refusal.into()) } else { Ok(()) };
        }
        Ok(())
    })?)
}

/// Begins a transaction that no other `init` runs beside.
fn begin(client: &mut Client) -> Result<Transaction<'_>, Fault> {
    let mut tx = client.transaction().map_err(explain)?;
    let sql = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
        SELECT pg_advisory_xact_lock(hashtextextended('oncewire init', 0))";
    tx.batch_execute(sql).map_err(explain)?;
    Ok(tx)
}

fn make_tables(client: &mut Client) -> Result<(), Fault> {
    let mut tx = begin(client)?;
    let sql = "SELECT current_setting('search_path'), coalesce(current_schema(), '')::text, EXISTS (\
        SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'oncewire_schema')";
    let row = tx.query_typed_one(sql, &[]).map_err(explain)?;
    let (wanted, current): (_, &str) = (first_schema(row.try_get(0)?), row.try_get(1)?);
    // The server passes over a schema that is missing, and the tables would then be another tenant's.
    if !["$user", "pg_temp", current].contains(&wanted.as_str()) {
        return Err(format!(
            "the first schema of the search path, {wanted:?}, does not exist or is not open to this role: \
             create it, or correct the search path, where a name with capitals needs double quotes"
        )
        .into());
    }
    if row.try_get(2)? {
        check_version(version(&mut tx).map_err(explain)?, "the database")?;
    } else {
        tx.batch_execute(include_str!("schema.sql")).map_err(explain)?;
        tx.batch_execute(include_str!("revision2.sql")).map_err(explain)?;
    }
    tx.commit().map_err(explain)
}

fn upgrade_tables(client: &mut Client) -> Result<(), Fault> {
    let mut tx = begin(client)?;
    if !is_current::<Postgres>(&mut tx)? {
        tx.batch_execute(LOCK_TIMEOUT).map_err(explain)?;
        tx.batch_execute(include_str!("revision2.sql")).map_err(explain)?;
    }
    tx.commit().map_err(explain)
}

/// The first name in a search path, as the server reads it.
fn first_schema(path: &str) -> String {
    let path = path.trim_start();
    match path.strip_prefix('"') {
        // Within quotes, a quote is doubled.
        Some(rest) => {
            rest.replace("\"\"", "\0").split('"').next().unwrap_or_default().replace('\0', "\"")
        }
        None => path.split(',').next().unwrap_or_default().trim_end().to_ascii_lowercase(),
    }
}
