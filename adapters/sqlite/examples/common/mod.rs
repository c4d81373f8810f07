//! What the examples' processes do alike.

use std::path::Path;
use std::time::Duration;

use oncewire::{Event, Fault, Node};
use oncewire_sqlite::rusqlite::{Connection, Params, Transaction, TransactionBehavior};

/// An application's connection. Its commits wait for no sync: the outbox syncs them before it sends.
pub fn connect(path: &Path) -> Result<Connection, Fault> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(60))?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    connection.set_transaction_behavior(TransactionBehavior::Immediate);
    Ok(connection)
}

/// Makes a database with oncewire's tables and the application's own, and a flag to stop new business.
pub fn create(path: &Path, schema: &str) -> Result<(), Fault> {
    oncewire_sqlite::init(path)?;
    Ok(Connection::open(path)?.execute_batch(&format!("CREATE TABLE closed (since); {schema}"))?)
}

pub fn close(path: &Path) -> Result<(), Fault> {
    Ok(connect(path)?.execute_batch("INSERT INTO closed VALUES (unixepoch())")?)
}

pub fn number(connection: &Connection, sql: &str, params: impl Params) -> Result<i64, Fault> {
    Ok(connection.query_row(sql, params, |row| row.get::<_, Option<i64>>(0))?.unwrap_or(0))
}

/// Sends a message with the transaction, or not at all. Its key names its recipient.
pub fn send(tx: &Transaction<'_>, from: &str, to: &str, message: &str) -> Result<(), Fault> {
    tx.execute(
        "INSERT INTO oncewire_outbox (producer, key, payload) VALUES (?, ?, ?)",
        (from, to, message),
    )?;
    Ok(())
}

/// Does a piece of business in a transaction of its own, again and again, until the database is closed.
pub fn do_business(
    path: &Path,
    mut work: impl FnMut(&Transaction<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut connection = connect(path)?;
    loop {
        let tx = connection.transaction()?;
        if number(&tx, "SELECT count(*) FROM closed", ())? > 0 {
            return Ok(());
        }
        work(&tx)?;
        tx.commit()?;
        std::thread::sleep(Duration::from_millis(3));
    }
}

/// Keeps the node running. Only a halt is beyond it.
pub fn stay(node: &Node) -> Result<(), Fault> {
    loop {
        if let Some(event @ (Event::Halted { .. } | Event::ProducerStopped { .. })) =
            node.next_event(Duration::from_secs(60))
        {
            return Err(event.to_string().into());
        }
    }
}
