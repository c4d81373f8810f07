//! A queue's store: runs transactions, and reopens the database after a failure.
//!
//! After any failure or panic, the database and all in-memory state are dropped. The next use
//! recovers them from the disk, so memory never disagrees with what was committed.

use std::path::Path;
use std::time::Duration;

use redb::{Durability, ReadTransaction, ReadableDatabase, ReadableTable};

use super::file::StoreFile;
use super::id::JobId;
use super::open_store::OpenStore;
use super::storage::Storage;
use super::store_state::Tally;
use super::tables::{CHECKPOINT_KEY, META, STATE_KEY, WAITING};
use super::transaction::Transaction;
use crate::base::fault::guarded;
use crate::base::time::Now;
use crate::dispatch::codec::encode;
use crate::dispatch::limits::capped_duration;
use crate::{Checkpoint, Fault};

pub(super) struct Store {
    /// `None` once the store has been closed for good.
    storage: Option<Box<dyn Storage>>,
    /// Names the store in error messages.
    description: String,
    /// `None` after a failure, until the store is next used.
    open: Option<OpenStore>,
    generation: u64,
    tally: Tally,
}

impl Store {
    pub fn in_dir(dir: &Path) -> Result<Self, String> {
        let description = format!("the queue in {dir:?}");
        let file =
            StoreFile::claim(dir).map_err(|fault| format!("cannot open {description}: {fault}"))?;
        Self::new(Box::new(file), description)
    }

    pub fn new(storage: Box<dyn Storage>, description: String) -> Result<Self, String> {
        let mut store = Self {
            storage: Some(storage),
            description,
            open: None,
            generation: 0,
            tally: Tally::default(),
        };
        store.ensure_open()?;
        Ok(store)
    }

    /// How many times the database has been opened. When this changes, commits that were not synced
    /// may have been lost.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The counts as of the last commit. They stay available while the store is failing.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn ensure_open(&mut self) -> Result<&mut OpenStore, String> {
        if self.open.is_none() {
            let description = &self.description;
            let storage =
                self.storage.as_mut().ok_or_else(|| format!("{description} has been closed"))?;
            let open = guarded(|| OpenStore::recover(storage.open()?, Now::read()))
                .map_err(|fault| format!("cannot open {description}: {fault}"))?;
            self.open = Some(open);
            self.generation += 1;
            self.write(Durability::Immediate, |tx| tx.force_commit())?;
        }
        Ok(self.open.as_mut().expect("it has just been opened"))
    }

    pub fn read<T>(
        &mut self,
        read: impl FnOnce(&ReadTransaction) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.with_open(|open, _| read(&open.database.begin_read()?))
    }

    /// Runs `change` in a transaction, and commits if it changed anything.
    pub fn write<T>(
        &mut self,
        durability: Durability,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.with_open(|open, storage| {
            let mut redb_tx = open.database.begin_write()?;
            let now = Now::read();
            redb_tx.set_durability(durability)?;
            open.state.clock_us = open.clock_us(now.instant);
            open.state.wall_us = now.wall_us;

            let mut tx = Transaction::new(&redb_tx, open, now.instant)?;
            let result = change(&mut tx)?;
            let needs_commit = tx.finish()?;
            if needs_commit {
                redb_tx.open_table(META)?.insert(STATE_KEY, &*encode(&open.state, &[]))?;
                redb_tx.commit()?;
                open.is_synced = matches!(durability, Durability::Immediate);
                if open.is_synced {
                    storage.record_commit(open.state.id, open.state.clock_us)?;
                }
            }
            Ok(result)
        })
    }

    /// Runs `work` on the open store, which is put back only if `work` succeeds.
    fn with_open<T>(
        &mut self,
        work: impl FnOnce(&mut OpenStore, &mut dyn Storage) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.ensure_open()?;
        let mut open = self.open.take().expect("it has just been opened");
        let storage = self.storage.as_deref_mut().expect("it has just been opened");
        let done = guarded(move || work(&mut open, storage).map(|result| (result, open)));
        let (result, open) = done.map_err(|fault| {
            format!(
                "{} has failed: {fault}. It is tried again, and takes no more jobs meanwhile",
                self.description
            )
        })?;
        self.tally = open.state.tally;
        self.open = Some(open);
        Ok(result)
    }

    /// Makes every commit so far durable.
    pub fn sync(&mut self) -> Result<(), String> {
        if self.ensure_open()?.is_synced {
            Ok(())
        } else {
            self.write(Durability::Immediate, |tx| tx.force_commit())
        }
    }

    pub fn checkpoint(&mut self) -> Result<Checkpoint, String> {
        self.read(|tx| {
            let stored = tx
                .open_table(META)?
                .get(CHECKPOINT_KEY)?
                .map(|row| Checkpoint::from_bytes(row.value()));
            Ok(stored.transpose()?.unwrap_or_default())
        })
    }

    /// Takes the new dead letters, with their reasons. Those of a failed transaction were dropped
    /// along with the open store, so only committed ones are returned.
    pub fn take_unreported_deaths(&mut self) -> Vec<(JobId, String)> {
        self.open.as_mut().map_or_else(Vec::new, |open| std::mem::take(&mut open.unreported_deaths))
    }

    /// How long the oldest due job has been due, or `None` if no job is due.
    pub fn longest_wait(&mut self) -> Result<Option<Duration>, String> {
        self.with_open(|open, _| {
            let waiting = open.database.begin_read()?.open_table(WAITING)?;
            // The first row of each rank has that rank's earliest due time.
            let mut next_rank = Some(0);
            let mut earliest_due_us = u64::MAX;
            while let Some(from_rank) = next_rank
                && let Some(row) = waiting.range((from_rank, 0, 0)..)?.next()
            {
                let (rank, due_us, _) = row?.0.value();
                earliest_due_us = earliest_due_us.min(due_us);
                next_rank = rank.checked_add(1);
            }
            let now_us = open.clock_us(Now::read().instant);
            Ok(now_us.checked_sub(earliest_due_us).map(capped_duration))
        })
    }

    pub fn is_closed(&self) -> bool {
        self.storage.is_none()
    }

    pub fn close(&mut self) {
        self.open = None;
        self.storage = None;
    }
}
