//! PostgreSQL's statements, and its way with rows and values.
//!
//! Only an outbox keeps statements prepared. For any other connection, a pooler may run the next
//! transaction in another process.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::task::Waker;
use std::time::Duration;

use const_format::concatcp;
use oncewire::{Fault, Group, Op};
use oncewire_sql::database::{
    Database, Lock, MAX_SILENCE, Mode, Owner, Role, Row, Value, Visit, stores_headers,
};
use oncewire_sql::headers;
use postgres::binary_copy::BinaryCopyInWriter;
use postgres::types::{ToSql, Type};
use postgres::{Statement, Transaction};

use crate::connection::Connection;
use crate::error::explain;
use crate::keys;
use crate::listener::Listener;
use crate::server::Postgres;

fn bind<'a>(values: &'a [Value<'_>]) -> Vec<(&'a (dyn ToSql + Sync), Type)> {
    let bind = |value: &'a Value<'_>| -> (&'a (dyn ToSql + Sync), Type) {
        match value {
            Value::Int(number) => (number, Type::INT8),
            Value::Text(text) => (text, Type::TEXT),
            Value::Bytes(bytes) => (bytes, Type::BYTEA),
        }
    };
    values.iter().map(bind).collect()
}

fn prepare<'a>(
    tx: &mut Transaction<'_>,
    prepared: &'a mut HashMap<&'static str, Statement>,
    sql: &'static str,
    types: &[Type],
) -> Result<&'a Statement, Fault> {
    Ok(match prepared.entry(sql) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(tx.prepare_typed(sql, types).map_err(explain)?),
    })
}

fn show(rows: Vec<postgres::Row>, visit: Visit<'_>) -> Result<(), Fault> {
    for row in rows {
        if !visit(&Columns(row))? {
            break;
        }
    }
    Ok(())
}

struct Columns(postgres::Row);

impl Row for Columns {
    fn int(&self, column: usize) -> Result<i64, Fault> {
        self.0.try_get(column).map_err(explain)
    }

    fn text(&self, column: usize) -> Result<&str, Fault> {
        self.0.try_get(column).map_err(explain)
    }

    fn bytes(&self, column: usize) -> Result<Option<&[u8]>, Fault> {
        self.0.try_get(column).map_err(explain)
    }
}

impl Database for Postgres {
    type Connection = Connection;
    type Transaction<'a> = Transaction<'a>;
    type Prepared = HashMap<&'static str, Statement>;

    const IS_EXCLUSIVE: bool = false;
    /// The outer `revision` is found only if the table has no such column.
    const READ_REVISION: &'static str = "SELECT (SELECT revision FROM oncewire_schema) FROM (SELECT 1::bigint AS revision) AS first";
    const NEXT_ROWS: &'static str = "SELECT id, key, payload FROM (SELECT id, key, payload, \
        sum(length(payload) + coalesce(length(key), 0)) \
        OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before \
        FROM oncewire_outbox WHERE producer = $1 AND id > $2 AND id <= $3 ORDER BY id LIMIT $4) AS next \
        WHERE coalesce(before, 0) < 4194304 ORDER BY id";
    const NEXT_ROWS_WITH_HEADERS: &'static str = "SELECT id, key, payload, headers, priority, delay_ms FROM (\
        SELECT id, key, payload, convert_to(headers::text, 'UTF8') AS headers, \
        coalesce(priority, 0)::bigint AS priority, coalesce(delay_ms, 0) AS delay_ms, \
        sum(length(payload) + coalesce(length(key), 0) + coalesce(length(headers::text), 0)) \
        OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before \
        FROM oncewire_outbox WHERE producer = $1 AND id > $2 AND id <= $3 ORDER BY id LIMIT $4) AS next \
        WHERE coalesce(before, 0) < 4194304 ORDER BY id";

    const LOCK_POSITIONS: Option<&'static str> =
        Some("LOCK TABLE oncewire_clock, oncewire_checkpoints IN EXCLUSIVE MODE");

    /// A transaction that has only just begun may be that of a member which has only just joined.
    const FENCE: Option<&'static str> = Some(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
        WHERE datname = current_database() AND starts_with(application_name, $1::text) \
        AND strpos($2::text, substr(application_name, length($1::text) + 1)) = 0 \
        AND xact_start < now() - interval '200 ms'",
    );

    fn connect(&self, role: Role) -> Result<Connection, Fault> {
        Connection::open(self, role)
    }

    fn set_owner(connection: &mut Connection, owner: &Owner) {
        connection.set_owner(owner);
    }

    /// The lock is the session's, so nothing can be numbered once it is lost. A holder that is alive
    /// sends a query every second.
    fn lock(
        &self,
        connection: &mut Connection,
        producer: &str,
        waker: Waker,
    ) -> Result<Option<Box<dyn Lock>>, Fault> {
        let sql = concatcp!("SELECT pg_try_advisory_lock(", keys::PRODUCER, ")");
        let row = connection.client.query_typed_one(sql, &[(&producer, Type::TEXT)]);
        if !row.and_then(|row| row.try_get(0)).map_err(explain)? {
            let condition = concatcp!("key = ", keys::PRODUCER);
            keys::evict(&mut connection.client, condition, producer, MAX_SILENCE)?;
            return Ok(None);
        }
        connection.keep_alive()?;
        Ok(Some(Box::new(Listener::spawn(self.clone(), producer, connection.pid, waker)?)))
    }

    fn evict(tx: &mut Transaction<'_>, consumer: &str, silence: Duration) -> Result<bool, Fault> {
        let condition = format!("key IN ({}, {})", keys::consumer(consumer), keys::INBOX);
        keys::evict(tx, &condition, consumer, silence)
    }

    fn transact<T>(
        connection: &mut Connection,
        mode: Mode,
        work: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        connection.transact(mode, work).map(Some)
    }

    fn execute(
        tx: &mut Transaction<'_>,
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault> {
        tx.execute_typed(sql, &bind(values)).map_err(explain)
    }

    fn query(
        tx: &mut Transaction<'_>,
        sql: &'static str,
        values: &[Value<'_>],
        visit: Visit<'_>,
    ) -> Result<(), Fault> {
        show(tx.query_typed(sql, &bind(values)).map_err(explain)?, visit)
    }

    fn execute_prepared(
        tx: &mut Transaction<'_>,
        prepared: &mut Self::Prepared,
        sql: &'static str,
        values: &[Value<'_>],
    ) -> Result<u64, Fault> {
        let (values, types): (Vec<_>, Vec<_>) = bind(values).into_iter().unzip();
        let statement = prepare(tx, prepared, sql, &types)?;
        tx.execute(statement, &values).map_err(explain)
    }

    fn query_prepared(
        tx: &mut Transaction<'_>,
        prepared: &mut Self::Prepared,
        sql: &'static str,
        values: &[Value<'_>],
        visit: Visit<'_>,
    ) -> Result<(), Fault> {
        let (values, types): (Vec<_>, Vec<_>) = bind(values).into_iter().unzip();
        let statement = prepare(tx, prepared, sql, &types)?;
        show(tx.query(statement, &values).map_err(explain)?, visit)
    }

    fn fill_inbox(tx: &mut Transaction<'_>, group: &Group<'_>) -> Result<(), Fault> {
        // Writers take turns, so that a reader who has seen an id never meets a lower one later.
        const TAKE_TURN: &str =
            concatcp!("SELECT pg_advisory_xact_lock(", keys::INBOX, "); NOTIFY oncewire_inbox");
        let has_headers = stores_headers::<Self>(tx, group)?;
        tx.batch_execute(TAKE_TURN).map_err(explain)?;
        // `COPY` takes three round trips, which a lone op would spend most of its time on.
        let mut ops = group.ops();
        match (ops.next(), ops.next()) {
            (Some(op), None) if !has_headers => insert_in_inbox(tx, op),
            _ => copy_to_inbox(tx, group, has_headers),
        }
        .map(drop)
        .map_err(explain)
    }
}

fn insert_in_inbox(tx: &mut Transaction<'_>, op: Op<'_>) -> Result<u64, postgres::Error> {
    let sql = "INSERT INTO oncewire_inbox (producer, seq, key, payload) VALUES ($1, $2, $3, $4)";
    let values = [
        Value::Text(op.producer()),
        Value::Int(op.seq().0 as i64),
        Value::Bytes(op.key()),
        Value::Bytes(Some(op.payload())),
    ];
    tx.execute_typed(sql, &bind(&values))
}

fn copy_to_inbox(
    tx: &mut Transaction<'_>,
    group: &Group<'_>,
    has_headers: bool,
) -> Result<u64, postgres::Error> {
    const TYPES: [Type; 5] = [Type::TEXT, Type::INT8, Type::BYTEA, Type::BYTEA, Type::BYTEA];
    let (sql, columns) = if has_headers {
        ("COPY oncewire_inbox (producer, seq, key, payload, headers) FROM STDIN (FORMAT binary)", 5)
    } else {
        ("COPY oncewire_inbox (producer, seq, key, payload) FROM STDIN (FORMAT binary)", 4)
    };
    let mut rows = BinaryCopyInWriter::new(tx.copy_in(sql)?, &TYPES[..columns]);
    for op in group.ops() {
        // In binary form, `jsonb` is a version byte and then the text.
        let headers = headers::to_json(&op).map(|json| [&[1], json.as_bytes()].concat());
        let row: [&(dyn ToSql + Sync); 5] =
            [&op.producer(), &(op.seq().0 as i64), &op.key(), &op.payload(), &headers];
        rows.write(&row[..columns])?;
    }
    rows.finish()
}
