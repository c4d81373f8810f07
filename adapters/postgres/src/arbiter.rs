//! An arbiter for replica sets.

use std::fmt;

use oncewire::Fault;
use oncewire::replica::Arbiter;
use oncewire_sql::database::apart;
use postgres::types::Type;
use postgres::{Client, Transaction};

use crate::connection::{DURABLE, KEEPALIVES};
use crate::error::explain;
use crate::server::{Postgres, READ_ONLY};

/// A member that freezes in a transaction must not keep the others from taking over from it.
const LIMITS: &str =
    "SET LOCAL statement_timeout = '3s'; SET LOCAL idle_in_transaction_session_timeout = '200ms';";
const CREATE: &str = "SELECT pg_advisory_xact_lock(hashtextextended('oncewire replicas', 0)); \
    CREATE TABLE IF NOT EXISTS oncewire_replicas (name text PRIMARY KEY, record bytea NOT NULL)";

/// Keeps the records of replica sets in the table `oncewire_replicas`, which it makes if need be.
///
/// If the server can fail over, its standby must be synchronous. Otherwise a change may be lost, and the
/// members then refuse the older record until it is [restored](oncewire::replica::Replica::restore_record).
pub struct PostgresArbiter {
    database: Postgres,
    client: Option<Client>,
}

impl PostgresArbiter {
    /// It connects at its first call, and again after a failure.
    pub fn new(database: impl Into<Postgres>) -> Self {
        Self { database: database.into(), client: None }
    }

    fn transact<T: Send>(
        &mut self,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, postgres::Error> + Send,
    ) -> Result<T, Fault> {
        apart(|| {
            let mut client = self.client.take().map_or_else(|| connect(&self.database), Ok)?;
            let mut tx = begin(&mut client)?;
            let result = work(&mut tx).map_err(explain)?;
            tx.commit().map_err(explain)?;
            self.client = Some(client);
            Ok(result)
        })
    }
}

fn connect(database: &Postgres) -> Result<Client, Fault> {
    let mut client = database.client()?;
    // A user who may not make tables can still use one that has been made.
    let row = client.query_typed_one("SELECT to_regclass('oncewire_replicas') IS NULL", &[]);
    if row.and_then(|row| row.try_get(0)).map_err(explain)? {
        let mut tx = begin(&mut client)?;
        tx.batch_execute(CREATE).and_then(|()| tx.commit()).map_err(explain)?;
    }
    Ok(client)
}

/// A standby may be behind, so not even a read is taken from one.
fn begin(client: &mut Client) -> Result<Transaction<'_>, Fault> {
    let mut tx = client.transaction().map_err(explain)?;
    let settings =
        format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {LIMITS}{KEEPALIVES}{DURABLE}");
    tx.batch_execute(&settings).map_err(explain)?;
    let row = tx.query_typed_one("SELECT pg_is_in_recovery()", &[]);
    if row.and_then(|row| row.try_get(0)).map_err(explain)? {
        Err(READ_ONLY.into())
    } else {
        Ok(tx)
    }
}

impl Arbiter for PostgresArbiter {
    fn read(&mut self, set: &str) -> Result<Option<Vec<u8>>, Fault> {
        const SELECT: &str = "SELECT record FROM oncewire_replicas WHERE name = $1";
        self.transact(|tx| {
            tx.query_typed_opt(SELECT, &[(&set, Type::TEXT)])?.map(|row| row.try_get(0)).transpose()
        })
    }

    fn compare_and_set(
        &mut self,
        set: &str,
        expected: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, Fault> {
        const INSERT: &str = "INSERT INTO oncewire_replicas VALUES ($1, $2) ON CONFLICT DO NOTHING";
        const UPDATE: &str =
            "UPDATE oncewire_replicas SET record = $2 WHERE name = $1 AND record = $3";
        let changed = self.transact(|tx| match expected {
            None => tx.execute_typed(INSERT, &[(&set, Type::TEXT), (&new, Type::BYTEA)]),
            Some(old) => tx.execute_typed(
                UPDATE,
                &[(&set, Type::TEXT), (&new, Type::BYTEA), (&old, Type::BYTEA)],
            ),
        })?;
        Ok(changed == 1)
    }
}

impl Drop for PostgresArbiter {
    fn drop(&mut self) {
        let client = self.client.take();
        let _ = apart(move || {
            drop(client);
            Ok(())
        });
    }
}

impl fmt::Debug for PostgresArbiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresArbiter").finish_non_exhaustive()
    }
}
