//! An open database with the in-memory state that belongs to it, and how that state is recovered.

use std::time::{Duration, Instant};

use redb::{Database, ReadableTable};

use super::id::JobId;
use super::leases::Leases;
use super::message::Span;
use super::store_state::StoreState;
use super::tables::{DAMAGED, LEASED};
use crate::Fault;
use crate::base::time::Now;
use crate::dispatch::codec::decode;
use crate::dispatch::limits::capped_duration;
use crate::wire::micros;

/// Transactions change this in place, so it is discarded as a whole when one of them fails.
pub(super) struct OpenStore {
    pub database: Database,
    pub state: StoreState,
    pub leases: Leases,
    /// A lower bound: no waiting job is due before this. `None` if no job is waiting.
    pub earliest_due_us: Option<u64>,
    /// New dead letters, with their reasons, that the application has not been told about yet.
    pub unreported_deaths: Vec<(JobId, String)>,
    /// Whether the last commit was synced.
    pub is_synced: bool,
    /// The queue's clock read `opened_clock_us` at `opened_at`, and runs on from there.
    opened_at: Instant,
    opened_clock_us: u64,
}

impl OpenStore {
    /// Rebuilds the in-memory state from the last commit.
    pub fn recover(database: Database, now: Now) -> Result<Self, Fault> {
        let mut state = StoreState::read(&database)?.unwrap_or_else(|| StoreState {
            id: fastrand::u64(..),
            wall_us: now.wall_us,
            ..StoreState::default()
        });

        // Expiry times are not stored, and workers may still be running the leased jobs. So every
        // lease starts again, with its full length.
        let expires_at = now.instant + capped_duration(state.longest_lease_us);
        let mut leases = Leases::default();
        let tx = database.begin_write()?;
        for row in tx.open_table(LEASED)?.iter()? {
            let (spans, _) = decode::<Vec<Span>>(row?.1.value()).ok_or(DAMAGED)?;
            for span in spans {
                leases.add(span, expires_at);
            }
        }
        drop(tx);
        leases.recovered_expiry = leases.earliest_expiry;
        if leases.earliest_expiry.is_none() {
            state.longest_lease_us = 0;
        }

        // Chunk numbers identify leases. Skipping ahead to the wall clock, in nanoseconds, keeps a
        // restored backup from reusing numbers that the original store has given out since.
        state.last_number = state.last_number.max(now.wall_us.saturating_mul(1000));

        let downtime = capped_duration(now.wall_us.saturating_sub(state.wall_us));
        Ok(Self {
            database,
            leases,
            earliest_due_us: Some(0),
            unreported_deaths: Vec::new(),
            is_synced: false,
            opened_at: now.instant,
            opened_clock_us: state.clock_us + micros(downtime),
            state,
        })
    }

    /// What the queue's clock reads at `now`.
    pub fn clock_us(&self, now: Instant) -> u64 {
        self.opened_clock_us + micros(now.saturating_duration_since(self.opened_at))
    }

    /// The earliest time at which a waiting job may be due.
    pub fn earliest_due(&self) -> Option<Instant> {
        let since_opening_us = self.earliest_due_us?.saturating_sub(self.opened_clock_us);
        Some(self.opened_at + Duration::from_micros(since_opening_us))
    }
}
