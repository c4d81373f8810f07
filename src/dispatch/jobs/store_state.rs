//! The counters and clocks that a queue's store writes with every commit.

use redb::{Database, ReadableTable};

use super::tables::{DAMAGED, META, STATE_KEY};
use crate::Fault;
use crate::dispatch::codec::decode;
use crate::wire::fields;

/// How many of a queue's jobs are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Jobs that are due, delayed, or backing off before another attempt.
    pub waiting: u64,
    /// Jobs that are leased to a worker.
    pub leased: u64,
    /// All jobs that were completed since the queue was created.
    pub completed: u64,
    /// Dead letters that have been neither replayed nor discarded.
    pub dead: u64,
    /// The space that waiting, leased and dead jobs take. This counts against the queue's capacity.
    pub bytes: u64,
}

fields!(Tally { waiting, leased, completed, dead, bytes });

#[derive(Clone, Debug, Default)]
pub(super) struct StoreState {
    /// Chosen at random when the store is created.
    pub id: u64,
    /// The last number given to a chunk or to a result. Numbers are never reused.
    pub last_number: u64,
    /// The queue's clock at this commit. Due times are on this clock. It is monotonic while the
    /// queue runs, so setting the system clock does not move them.
    pub clock_us: u64,
    /// The wall clock at this commit, to measure the downtime when the store is next opened.
    pub wall_us: u64,
    /// No active lease was granted or renewed for longer than this.
    pub longest_lease_us: u64,
    /// The space that stored results take.
    pub results_bytes: u64,
    pub tally: Tally,
}

fields!(StoreState { id, last_number, clock_us, wall_us, longest_lease_us, results_bytes, tally });

impl StoreState {
    /// Reads the state as of the last commit, or `None` if the store is new.
    pub fn read(database: &Database) -> Result<Option<Self>, Fault> {
        // Only a write transaction can open a table that does not exist yet. It is not committed.
        let tx = database.begin_write()?;
        let table = tx.open_table(META)?;
        let Some(row) = table.get(STATE_KEY)? else { return Ok(None) };
        let (state, _) = decode(row.value()).ok_or(DAMAGED)?;
        Ok(Some(state))
    }
}
