//! What a store's database is kept on, as a trait so that the simulator can replace the disk.

use redb::Database;

use crate::Fault;

/// Opens a store's database: in a file, or on a simulated disk.
pub(crate) trait Storage: Send {
    fn open(&mut self) -> Result<Database, Fault>;

    /// Called after each synced commit, before any producer or worker is told about it.
    fn record_commit(&mut self, _store_id: u64, _clock_us: u64) -> Result<(), Fault> {
        Ok(())
    }
}

impl<F: Fn() -> Result<Database, Fault> + Send> Storage for F {
    fn open(&mut self) -> Result<Database, Fault> {
        self()
    }
}
