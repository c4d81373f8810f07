//! An application's own connection, to either kind of database.

use oncewire::Fault;
use oncewire_sql::database::{Database, Mode, Role, Value};

pub struct App<D: Database> {
    connection: D::Connection,
}

/// Runs a statement, and returns the first column of each row as text.
pub type Run<'a> = &'a mut dyn FnMut(&'static str, &[Value<'_>]) -> Result<Vec<String>, Fault>;

impl<D: Database> App<D> {
    pub const PUBLISH: &'static str =
        "INSERT INTO oncewire_outbox (producer, key, payload) VALUES ($1, $2, $2)";

    /// Its commits wait for no sync.
    pub fn connect(database: &D) -> Result<Self, Fault> {
        Ok(Self { connection: database.connect(Role::Sink)? })
    }

    /// It is rolled back if `work` fails.
    pub fn transact<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(Run<'_>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut work = Some(work);
        loop {
            let outcome = D::transact(&mut self.connection, mode, |tx| {
                work.take().unwrap()(&mut |sql, values| first_column::<D>(tx, sql, values))
            });
            if let Some(result) = outcome? {
                return Ok(result);
            }
        }
    }

    pub fn execute(&mut self, sql: &'static str) {
        self.transact(Mode::Write, |run| run(sql, &[])).unwrap();
    }

    pub fn column(&mut self, sql: &'static str) -> Vec<String> {
        self.transact(Mode::Read, |run| run(sql, &[])).unwrap()
    }

    /// Inserts each word as an op, with itself as its key, in one transaction.
    pub fn publish(&mut self, producer: &str, words: &str) {
        let insert = |run: Run<'_>| {
            words.split(' ').try_for_each(|word| {
                run(Self::PUBLISH, &[Value::Text(producer), Value::Bytes(Some(word.as_bytes()))])
                    .map(drop)
            })
        };
        self.transact(Mode::Write, insert).unwrap();
    }

    /// The payloads in the inbox, by id.
    pub fn inbox(&mut self) -> String {
        self.column("SELECT payload FROM oncewire_inbox ORDER BY id").join(" ")
    }
}

fn first_column<D: Database>(
    tx: &mut D::Transaction<'_>,
    sql: &'static str,
    values: &[Value<'_>],
) -> Result<Vec<String>, Fault> {
    let mut found = Vec::new();
    D::query(tx, sql, values, &mut |row| {
        let number = row.int(0).map(|number| number.to_string());
        let text = number.or_else(|_| row.text(0).map(String::from));
        found.push(text.or_else(|_| {
            Ok::<_, Fault>(str::from_utf8(row.bytes(0)?.unwrap_or_default())?.into())
        })?);
        Ok(true)
    })?;
    Ok(found)
}
