//! A connection that can be given up and made again, and its transactions.

use std::task::Waker;

use oncewire::Fault;

use crate::database::{Database, Lock, Mode, Owner, Role, Row, Value, apart, is_current};
use crate::error::transient;

const NOT_CONNECTED: &str = "the connection to the database has been lost";
const LOCKED: &str = "the database is locked by another writer's long transaction";

/// A database, and a connection to it unless that has been given up.
pub(crate) struct Session<D: Database> {
    pub database: D,
    role: Role,
    owner: Owner,
    connection: Option<D::Connection>,
    /// The prepared statements, while the connection holds a producer's lock. Any other connection may
    /// go through a pooler, and prepares none.
    prepared: Option<D::Prepared>,
}

pub(crate) struct Tx<'a, 't, D: Database> {
    pub native: &'a mut D::Transaction<'t>,
    prepared: Option<&'a mut D::Prepared>,
}

impl<D: Database> Session<D> {
    pub fn open(database: D, role: Role) -> Result<Self, Fault> {
        let mut session =
            Self { database, role, owner: Owner::default(), connection: None, prepared: None };
        apart(|| session.connect())?;
        Ok(session)
    }

    /// Nothing else reconnects, so no sync can vouch for commits that a restart of the server has lost.
    pub fn connect(&mut self) -> Result<(), Fault> {
        if self.connection.is_none() {
            let connection = self.connection.insert(self.database.connect(self.role)?);
            D::set_owner(connection, &self.owner);
        }
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.connection = None;
        self.prepared = None;
    }

    pub fn change_owner(&mut self, change: impl FnOnce(&mut Owner)) {
        change(&mut self.owner);
        if let Some(connection) = &mut self.connection {
            D::set_owner(connection, &self.owner);
        }
    }

    /// Connects if need be, and gives up the connection at a failure.
    pub fn lock(&mut self, producer: &str, waker: Waker) -> Result<Option<Box<dyn Lock>>, Fault> {
        self.connect()?;
        let connection = self.connection.as_mut().ok_or(NOT_CONNECTED)?;
        let lock =
            self.database.lock(connection, producer, waker).inspect_err(|_| self.disconnect())?;
        self.prepared = lock.as_ref().map(|_| D::Prepared::default());
        Ok(lock)
    }

    /// Returns `None`, with nothing done, if another writer keeps it waiting.
    pub fn try_transact<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Tx<'_, '_, D>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        let connection = self.connection.as_mut().ok_or_else(|| transient(NOT_CONNECTED))?;
        // A prepared statement keeps its plan. That suits numbering, but a gauge that was planned on an
        // empty table would go on to scan a whole backlog.
        let prepared = self.prepared.as_mut().filter(|_| mode == Mode::Durable);
        D::transact(connection, mode, |native| work(&mut Tx { native, prepared }))
    }

    pub fn transact<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Tx<'_, '_, D>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.try_transact(mode, work)?.ok_or_else(|| transient(LOCKED))
    }

    /// As `transact`, but connects if need be, and gives up the connection at a failure.
    pub fn transact_afresh<T>(
        &mut self,
        mode: Mode,
        work: impl FnOnce(&mut Tx<'_, '_, D>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.connect()?;
        self.transact(mode, work).inspect_err(|_| self.disconnect())
    }
}

impl<D: Database> Drop for Session<D> {
    fn drop(&mut self) {
        let connection = self.connection.take();
        let _ = apart(move || {
            drop(connection);
            Ok(())
        });
    }
}

impl<D: Database> Tx<'_, '_, D> {
    pub fn execute(&mut self, sql: &'static str, values: &[Value<'_>]) -> Result<u64, Fault> {
        match &mut self.prepared {
            Some(prepared) => D::execute_prepared(self.native, prepared, sql, values),
            None => D::execute(self.native, sql, values),
        }
    }

    pub fn query(
        &mut self,
        sql: &'static str,
        values: &[Value<'_>],
        mut visit: impl FnMut(&dyn Row) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        match &mut self.prepared {
            Some(prepared) => D::query_prepared(self.native, prepared, sql, values, &mut visit),
            None => D::query(self.native, sql, values, &mut visit),
        }
    }

    /// The first column of the first row, if there is one.
    pub fn int(&mut self, sql: &'static str, values: &[Value<'_>]) -> Result<Option<i64>, Fault> {
        let mut found = None;
        self.query(sql, values, |row| {
            found = Some(row.int(0)?);
            Ok(false)
        })?;
        Ok(found)
    }

    /// Whether the tables have the latest revision.
    pub fn is_current(&mut self) -> Result<bool, Fault> {
        is_current::<D>(self.native)
    }
}
