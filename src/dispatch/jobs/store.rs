//! A queue's store: opening it, and its transactions.
//!
//! After any failure it is closed, and everything is read again from what the disk holds.

use std::path::Path;
use std::time::{Duration, Instant};

use redb::{
    Database, Durability, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition,
};

use super::JobId;
use super::books::{Books, LEASED, WAITING};
use super::file::StoreFile;
use super::leases::Leases;
use super::message::Span;
use crate::base::fault::guarded;
use crate::base::time::Now;
use crate::dispatch::{decode, duration, encode};
use crate::wire::{fields, micros};
use crate::{Checkpoint, Fault};

pub(super) const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const STATE: &str = "state";
pub(super) const CHECKPOINT: &str = "checkpoint";

pub(super) const DAMAGED: &str = "a row is damaged";

/// Where a store's database lies: a file, or a simulated disk.
pub(crate) trait Storage: Send {
    fn open(&mut self) -> Result<Database, Fault>;

    /// Is called after each synced commit, before anybody hears of it.
    fn note_commit(&mut self, _store: u64, _clock_us: u64) -> Result<(), Fault> {
        Ok(())
    }
}

impl<F: Fn() -> Result<Database, Fault> + Send> Storage for F {
    fn open(&mut self) -> Result<Database, Fault> {
        self()
    }
}

/// How many of a queue's jobs are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Due, delayed, or pausing before another attempt.
    pub waiting: u64,
    /// With a worker.
    pub leased: u64,
    /// Ever.
    pub completed: u64,
    /// Dead letters that have been neither replayed nor discarded.
    pub dead: u64,
    /// What all but the completed take, against the queue's capacity.
    pub bytes: u64,
}

fields!(Tally { waiting, leased, completed, dead, bytes });

/// What each transaction stores anew.
#[derive(Clone, Debug, Default)]
pub(super) struct State {
    pub id: u64,
    pub last_chunk: u64,
    /// The queue's own clock, which no step of the wall clock moves while it runs; and the wall clock then.
    pub clock_us: u64,
    pub wall_us: u64,
    /// No lease that is out was given or renewed for longer.
    pub lease_us: u64,
    pub results_len: u64,
    pub tally: Tally,
}

fields!(State { id, last_chunk, clock_us, wall_us, lease_us, results_len, tally });

impl State {
    /// That of the last commit, unless there has been none.
    pub fn read(database: &Database) -> Result<Option<Self>, Fault> {
        let tx = database.begin_write()?;
        let table = tx.open_table(META)?;
        let row = table.get(STATE)?;
        row.map(|row| Ok(decode(row.value()).ok_or(DAMAGED)?.0)).transpose()
    }
}

pub(super) struct Store {
    /// Absent once it has been closed for good.
    storage: Option<Box<dyn Storage>>,
    place: String,
    open: Option<Open>,
    /// Commits that were not durable may not have outlasted the opening that they were made in.
    pub openings: u64,
    /// As of the last commit.
    pub tally: Tally,
}

pub(super) struct Open {
    database: Database,
    pub state: State,
    pub leases: Leases,
    /// No waiting job is due before this.
    pub first_due_us: Option<u64>,
    /// The jobs that have died and have not been reported yet, each with the reason.
    pub deaths: Vec<(JobId, String)>,
    /// A reading of the queue's clock.
    clock: (Instant, u64),
    is_synced: bool,
}

impl Store {
    pub fn in_dir(dir: &Path) -> Result<Self, String> {
        let place = format!("the queue in {dir:?}");
        let file =
            StoreFile::claim(dir).map_err(|fault| format!("cannot open {place}: {fault}"))?;
        Self::new(Box::new(file), place)
    }

    pub fn new(storage: Box<dyn Storage>, place: String) -> Result<Self, String> {
        let mut store = Self {
            storage: Some(storage),
            place,
            open: None,
            openings: 0,
            tally: Tally::default(),
        };
        store.open()?;
        Ok(store)
    }

    pub fn open(&mut self) -> Result<&mut Open, String> {
        if self.open.is_none() {
            let storage =
                self.storage.as_mut().ok_or_else(|| format!("{} has been closed", self.place))?;
            let open = guarded(|| Open::new(storage.open()?, Now::read()));
            self.open = Some(open.map_err(|fault| format!("cannot open {}: {fault}", self.place))?);
            self.openings += 1;
            self.write(Durability::Immediate, |books| books.insist())?;
        }
        Ok(self.open.as_mut().expect("it has just been opened"))
    }

    pub fn read<T>(
        &mut self,
        read: impl FnOnce(&ReadTransaction) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.with(|open, _| read(&open.database.begin_read()?))
    }

    /// Commits what `change` does, unless it has changed nothing.
    pub fn write<T>(
        &mut self,
        durability: Durability,
        change: impl FnOnce(&mut Books<'_>) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.with(|open, storage| {
            let (mut tx, now) = (open.database.begin_write()?, Now::read());
            tx.set_durability(durability)?;
            (open.state.clock_us, open.state.wall_us) = (open.clock_us(now.instant), now.wall_us);
            let mut books = Books::new(&tx, open, now.instant)?;
            let result = change(&mut books)?;
            if books.close()? {
                tx.open_table(META)?.insert(STATE, &*encode(&open.state, &[]))?;
                tx.commit()?;
                open.is_synced = matches!(durability, Durability::Immediate);
                if open.is_synced {
                    storage.note_commit(open.state.id, open.state.clock_us)?;
                }
            }
            Ok(result)
        })
    }

    fn with<T>(
        &mut self,
        work: impl FnOnce(&mut Open, &mut dyn Storage) -> Result<T, Fault>,
    ) -> Result<T, String> {
        self.open()?;
        let mut open = self.open.take().expect("it has just been opened");
        let storage = self.storage.as_deref_mut().expect("it has just been opened");
        let done = guarded(move || work(&mut open, storage).map(|result| (result, open)));
        let (result, open) = done.map_err(|fault| {
            format!(
                "{} has failed: {fault}. It is tried again, and takes no more jobs meanwhile",
                self.place
            )
        })?;
        (self.tally, self.open) = (open.state.tally, Some(open));
        Ok(result)
    }

    pub fn sync(&mut self) -> Result<(), String> {
        if self.open()?.is_synced {
            Ok(())
        } else {
            self.write(Durability::Immediate, |books| books.insist())
        }
    }

    pub fn checkpoint(&mut self) -> Result<Checkpoint, String> {
        self.read(|tx| {
            let stored = tx
                .open_table(META)?
                .get(CHECKPOINT)?
                .map(|row| Checkpoint::from_bytes(row.value()));
            Ok(stored.transpose()?.unwrap_or_default())
        })
    }

    /// A transaction that failed has taken its deaths with it.
    pub fn take_deaths(&mut self) -> Vec<(JobId, String)> {
        self.open.as_mut().map_or_else(Vec::new, |open| std::mem::take(&mut open.deaths))
    }

    /// How long the job that fell due first has been due, if any is.
    pub fn longest_wait(&mut self) -> Result<Option<Duration>, String> {
        self.with(|open, _| {
            let waiting = open.database.begin_read()?.open_table(WAITING)?;
            let (mut rank, mut first_due_us) = (Some(0), u64::MAX);
            while let Some(from) = rank
                && let Some(row) = waiting.range((from, 0, 0)..)?.next()
            {
                let (found, due_us, _) = row?.0.value();
                (rank, first_due_us) = (found.checked_add(1), first_due_us.min(due_us));
            }
            Ok(open.clock_us(Now::read().instant).checked_sub(first_due_us).map(duration))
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

impl Open {
    /// Workers may still hold the leases that were out, so each of those runs its full length again.
    fn new(database: Database, now: Now) -> Result<Self, Fault> {
        let new = || State { id: fastrand::u64(..), wall_us: now.wall_us, ..State::default() };
        let mut state = State::read(&database)?.unwrap_or_else(new);
        let (tx, mut leases) = (database.begin_write()?, Leases::default());
        for row in tx.open_table(LEASED)?.iter()? {
            let (spans, _) = decode::<Vec<Span>>(row?.1.value()).ok_or(DAMAGED)?;
            spans
                .into_iter()
                .for_each(|span| leases.add(span, now.instant + duration(state.lease_us)));
        }
        drop(tx);
        leases.inherited_end = leases.first_end;
        if leases.first_end.is_none() {
            state.lease_us = 0;
        }
        // A restored backup must not give out the numbers that its original has.
        state.last_chunk = state.last_chunk.max(now.wall_us.saturating_mul(1000));
        let clock = (
            now.instant,
            state.clock_us + micros(duration(now.wall_us.saturating_sub(state.wall_us))),
        );
        let deaths = Vec::new();
        Ok(Self { database, state, leases, first_due_us: Some(0), deaths, clock, is_synced: false })
    }

    pub fn clock_us(&self, now: Instant) -> u64 {
        self.clock.1 + micros(now.saturating_duration_since(self.clock.0))
    }

    /// When a waiting job may next be due.
    pub fn first_due(&self) -> Option<Instant> {
        self.first_due_us
            .map(|us| self.clock.0 + Duration::from_micros(us.saturating_sub(self.clock.1)))
    }
}
