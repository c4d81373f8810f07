//! A connection whose settings last one transaction each, so that it can go through a pooler.

use std::fmt::{self, Write};

use oncewire::Fault;
use oncewire_sql::database::{Mode, Owner, Role, check_version};
use oncewire_sql::{Unreachable, transient};
use postgres::{Client, GenericClient, IsolationLevel, SimpleQueryMessage, Transaction};

use crate::error::{explain, is_transient};
use crate::keys;
use crate::server::{Postgres, READ_ONLY};

/// Only the commits that claim to be durable wait, and those for no less than the server is set to.
pub(crate) const DURABLE: &str = "SELECT set_config('synchronous_commit', 'on', true) \
    WHERE current_setting('synchronous_commit') <> 'remote_apply';";
const NOT_DURABLE: &str = "SET LOCAL synchronous_commit = off;";

/// A wait for a lock ends, so that it is reported and a stuck holder can be evicted.
const LOCK_TIMEOUT: &str =
    "SELECT set_config('lock_timeout', '5s', true) WHERE current_setting('lock_timeout') = '0';";

/// The server notices within a quarter of a minute that this host has vanished, and frees its locks.
pub(crate) const KEEPALIVES: &str = "SET LOCAL tcp_keepalives_idle = 5; SET LOCAL tcp_keepalives_interval = 5; \
    SET LOCAL tcp_keepalives_count = 2; SET LOCAL tcp_user_timeout = 15000;";

/// An outbox's tables swing between empty and huge, so the planner's statistics say nothing about them.
const OUTBOX: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; \
    SET LOCAL enable_sort = off; SET LOCAL jit = off;";
/// Its prepared statements are planned once. With the settings above, no values would give another plan.
const KEEP_PLANS: &str = "SET LOCAL plan_cache_mode = force_generic_plan;";

/// A member that freezes while it changes the list of members must not keep the others from it.
const GROUP: &str = "SET LOCAL idle_in_transaction_session_timeout = '500ms';";

const POOLED: &str = "an outbox cannot go through a pooler in transaction mode, such as PgBouncer, as its lock \
    and LISTEN need a session: connect it to the server itself, or through a pool in session mode";

pub struct Connection {
    pub(crate) client: Client,
    role: Role,
    owner: Owner,
    /// The server's process that ran the last transaction.
    pub(crate) pid: i32,
    /// Names the tables that the search path led to in the first transaction.
    tables: Option<String>,
    /// Whether the server's process has ever changed, as it does behind a pooler.
    is_pooled: bool,
    /// The process whose commits no sync has covered yet.
    unsynced_in: Option<i32>,
}

/// The version of the first tables in the search path, if it has any.
pub fn version(client: &mut impl GenericClient) -> Result<Option<i64>, postgres::Error> {
    let sql = "SELECT to_regclass('oncewire_schema') IS NOT NULL";
    let has_tables: bool = client.query_typed(sql, &[])?[0].try_get(0)?;
    if !has_tables {
        return Ok(None);
    }
    let rows = client.query_typed("SELECT version FROM oncewire_schema", &[])?;
    rows.first().map(|row| row.try_get(0)).transpose()
}

fn backend_pid(client: &mut Client) -> Result<i32, Fault> {
    let row = client.query_typed_one("SELECT pg_backend_pid()", &[]);
    row.and_then(|row| row.try_get(0)).map_err(explain)
}

/// A pooler either gives two clients one process in turn, or gives one client several.
fn is_pooled(database: &Postgres, client: &mut Client, pid: i32) -> Result<bool, Fault> {
    if backend_pid(client)? != pid {
        return Ok(true);
    }
    // With no second connection to be had, the first transaction in another process tells.
    let Ok(mut other) = database.client() else { return Ok(false) };
    let others = [backend_pid(&mut other)?, backend_pid(&mut other)?];
    Ok(others.contains(&pid) || others[0] != others[1] || backend_pid(client)? != pid)
}

impl Connection {
    pub(crate) fn open(database: &Postgres, role: Role) -> Result<Self, Fault> {
        let mut client = database.client()?;
        check_version(version(&mut client).map_err(explain)?, "the database")?;
        let pid = backend_pid(&mut client)?;
        if role == Role::Outbox && is_pooled(database, &mut client, pid)? {
            return Err(POOLED.into());
        }
        let owner = Owner::default();
        Ok(Self { client, role, owner, pid, tables: None, is_pooled: false, unsynced_in: None })
    }

    pub(crate) fn set_owner(&mut self, owner: &Owner) {
        self.owner = owner.clone();
    }

    /// Has the server look for a vanished host between transactions too. Only an outbox, which has a
    /// session of its own, holds a lock then.
    pub(crate) fn keep_alive(&mut self) -> Result<(), Fault> {
        self.client.batch_execute(&KEEPALIVES.replace("LOCAL ", "")).map_err(explain)
    }

    fn settings(&self, mode: Mode) -> String {
        let mut sql = String::from(LOCK_TIMEOUT);
        sql += match mode {
            Mode::Read => "",
            Mode::Write if !self.is_pooled => NOT_DURABLE,
            Mode::Write | Mode::Durable => DURABLE,
        };
        sql += match self.role {
            Role::Outbox => OUTBOX,
            Role::Sink => KEEPALIVES,
            // A reader keeps no member from anything, so a pause need not cost it its connection.
            Role::Group if mode == Mode::Read => KEEPALIVES,
            Role::Group => GROUP,
        };
        if (self.role, mode) == (Role::Outbox, Mode::Durable) {
            sql += KEEP_PLANS;
        }
        if let Some(label) = &self.owner.label {
            let _ = write!(sql, "SET LOCAL application_name = '{label}';");
        }
        if let Some(consumer) = &self.owner.consumer {
            let _ =
                write!(sql, "SELECT pg_advisory_xact_lock_shared({});", keys::consumer(consumer));
        }
        sql + "SELECT pg_backend_pid(), current_setting('transaction_read_only'), \
            to_regclass('oncewire_schema')::oid"
    }

    pub(crate) fn transact<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        // A handler may have turned the loss of the connection into an error of its own.
        self.run(mode, work).map_err(|fault| {
            if is_transient(&fault) || self.client.is_closed() { transient(fault) } else { fault }
        })
    }

    fn run<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let (settings, was_pooled) = (self.settings(mode), self.is_pooled);
        let (mut tx, pid, tables) =
            begin(&mut self.client, self.role, &settings).map_err(transient)?;
        // Prepared statements would move to the new tables one by one, and so mix the two sets.
        if self.role == Role::Outbox && *self.tables.get_or_insert_with(|| tables.clone()) != tables
        {
            return Err("other tables have been made earlier in its search path".into());
        }
        if std::mem::replace(&mut self.pid, pid) != pid {
            if self.role == Role::Outbox {
                return Err(POOLED.into());
            }
            self.is_pooled = true;
        }
        // A pooler hides a restart of the server, which loses the commits that were not synced. So
        // each commit is synced once a pooler has shown, and the sink must first check where it stands.
        if mode != Mode::Read && self.unsynced_in.take_if(|earlier| *earlier != pid).is_some() {
            return Err(transient("it goes through a pooler, so it will sync each commit"));
        }
        let result = work(&mut tx)?;
        if self.role == Role::Sink && mode != Mode::Read {
            // After an error that a handler has swallowed, `COMMIT` rolls back and reports success.
            // This fails then, and also if the handler has ended the transaction.
            tx.batch_execute("SAVEPOINT oncewire").map_err(explain)?;
        }
        tx.commit().map_err(explain)?;
        if mode != Mode::Read {
            let is_unsynced = mode == Mode::Write && !was_pooled && self.owner.consumer.is_some();
            self.unsynced_in = is_unsynced.then_some(pid);
        }
        Ok(result)
    }
}

/// Also returns the server's process, and the oid by which the tables are known.
fn begin<'a>(
    client: &'a mut Client,
    role: Role,
    settings: &str,
) -> Result<(Transaction<'a>, i32, String), Fault> {
    let mut builder = client.build_transaction();
    if role == Role::Outbox {
        builder = builder.isolation_level(IsolationLevel::RepeatableRead);
    }
    let mut tx = builder.start().map_err(explain)?;
    let answers = tx.simple_query(settings).map_err(explain)?;
    let last_row = answers.iter().rev().find_map(|answer| match answer {
        SimpleQueryMessage::Row(row) => {
            Some((row.try_get(0).ok()??, row.try_get(1).ok()??, row.try_get(2).ok()?))
        }
        _ => None,
    });
    match last_row.ok_or("the server does not say which process it is")? {
        (pid, "off", tables) => Ok((tx, pid.parse()?, tables.unwrap_or_default().into())),
        _ => Err(Unreachable(READ_ONLY.into()).into()),
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("pid", &self.pid).finish_non_exhaustive()
    }
}
