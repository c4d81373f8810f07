//! The tables of a queue's store. `docs/formats.md` has the layout of their rows.

use redb::TableDefinition;

use super::id::JobKey;

/// Two rows, under the keys below: the store's state, and the checkpoint of the queue's consumer.
pub(super) const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
pub(super) const STATE_KEY: &str = "state";
pub(super) const CHECKPOINT_KEY: &str = "checkpoint";

/// The jobs, by chunk number. A row is a chunk header followed by entries.
pub(super) const CHUNKS: TableDefinition<u64, &[u8]> = TableDefinition::new("chunks");

/// A chunk's rank, due time and number, so that the table is sorted in the order of delivery.
pub(super) type WaitingKey = (u8, u64, u64);
/// For each chunk that has waiting jobs, the index of the first one.
pub(super) const WAITING: TableDefinition<WaitingKey, u32> = TableDefinition::new("waiting");

/// For each chunk that has leased jobs, their spans.
pub(super) const LEASED: TableDefinition<u64, &[u8]> = TableDefinition::new("leased");

/// The dead letters. A row is a chunk header, the reason, the entry and the time of death. Rows
/// that the first release wrote have no time.
pub(super) const DEAD: TableDefinition<JobKey<'_>, &[u8]> = TableDefinition::new("dead");

/// The results of completed jobs.
pub(super) const RESULTS: TableDefinition<JobKey<'_>, &[u8]> = TableDefinition::new("results");
/// The keys of [`RESULTS`] in the order of insertion, to evict the oldest first.
pub(super) const RESULT_ORDER: TableDefinition<u64, JobKey<'_>> =
    TableDefinition::new("result_order");

/// The error for a row that is missing or cannot be decoded.
pub(super) const DAMAGED: &str = "a row is damaged";
