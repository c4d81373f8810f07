//! A relay's sink: a ring for each producer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};

use super::checkpoint::Checkpoint;
use super::group::{Advance, Changes};
use super::queue::{QueuedBatch, Stage};
use super::work::{AnySink, Reply, SinkCall};
use crate::base::fault::{Failure, Fault};
use crate::base::time::Now;
use crate::context::Context;
use crate::error::Error;
use crate::event::Event;
use crate::log::{AppendError, Copier, Ring, Role, Stopped};
use crate::wire::{Cause, Name, Opening, Position};

/// How long a copy stays full before the application is told who pins it.
const LONG_FULL: Duration = Duration::from_secs(1);

pub(super) type Setup = Box<dyn Fn(&str, &mut Ring) + Send>;

/// Dropping it closes the copies.
pub(super) struct Copies {
    context: Arc<Context>,
    dir: PathBuf,
    _locked: Option<File>,
    capacity: u64,
    expected: Vec<String>,
    setup: Setup,
    copiers: BTreeMap<Name, Copier>,
    /// The copies that are full, each with when to report that, unless it has been reported.
    full: BTreeMap<Name, Option<Instant>>,
    closing: BTreeMap<Name, Closing>,
}

/// A copy that is to be truncated. It has been closed, and waits for the loop to let go of its files.
struct Closing {
    head: Position,
    common: Position,
    barrier: Receiver<()>,
}

impl Copies {
    pub fn open(
        context: Arc<Context>,
        relay: &str,
        dir: &Path,
        capacity: u64,
        expected: Vec<String>,
        setup: Setup,
    ) -> Result<Self, Error> {
        let (_locked, dirs) = context.storage().claim(dir).map_err(|error| {
            Error::Sink(format!("cannot keep copies in {dir:?}: {error}").into())
        })?;
        let mut copies = Self {
            context: context.clone(),
            dir: dir.into(),
            _locked,
            capacity,
            expected,
            setup,
            copiers: BTreeMap::new(),
            full: BTreeMap::new(),
            closing: BTreeMap::new(),
        };
        for dir in dirs.iter().filter(|dir| Ring::is_copy_dir(dir)) {
            let ring = match context.storage().open_ring(dir, capacity) {
                Err(error) if context.report_damage(&error) => {
                    let (reason, failure) = (error.to_string(), Failure::new(error));
                    context.events().emit(Event::Failing {
                        consumer: relay.into(),
                        reason,
                        failure,
                    });
                    continue;
                }
                ring => ring?,
            };
            // One with no producer was made just before a crash, and is opened again when it is needed.
            // One that has been promoted is no longer the relay's.
            let is_wanted = |name: &&Name| {
                ring.store().check_role(name, Role::Copy).is_ok() && !context.logs().contains(name)
            };
            if let Some(producer) = ring.store().producer().filter(is_wanted) {
                copies.serve(producer.clone(), ring)?;
            }
        }
        Ok(copies)
    }

    /// A copy that has been set aside is brought back, as it knows whom to keep ops for.
    fn open_ring(&self, producer: &Name) -> Result<Ring, Error> {
        let (storage, dir) = (self.context.storage(), Ring::copy_dir(&self.dir, producer));
        storage.rename(&retired_dir(&dir), &dir)?;
        Ok(storage.open_ring(&dir, self.capacity)?)
    }

    fn serve(&mut self, producer: Name, mut ring: Ring) -> Result<(), Error> {
        self.expected.iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
        (self.setup)(&producer, &mut ring);
        let writer = self.context.logs().start(producer.clone(), ring, Role::Copy)?;
        self.copiers.insert(producer, Copier::new(writer));
        Ok(())
    }

    fn copier(&mut self, producer: &Name) -> Result<&mut Copier, Error> {
        if !self.copiers.contains_key(producer) {
            self.serve(producer.clone(), self.open_ring(producer)?)?;
        }
        Ok(self.copiers.get_mut(producer).expect("it has just been opened"))
    }

    pub fn heads(&self) -> Checkpoint {
        let mut heads = Checkpoint::default();
        self.copiers
            .iter()
            .for_each(|(producer, copier)| heads.positions.set(producer, copier.head()));
        self.closing
            .iter()
            .for_each(|(producer, closing)| heads.positions.set(producer, closing.head));
        heads
    }

    /// Truncates a copy to what it shares with the history that `onward` belongs to. The first call only
    /// closes it, and the schedule calls again for as long as the head has not moved.
    fn roll_back(&mut self, producer: &Name, onward: Opening) -> Result<(), Fault> {
        if let Some(copier) = self.copiers.remove(producer) {
            let common = match copier.log().history().check(onward.parent) {
                Ok(()) => onward.parent,
                Err(Cause::Fork { common, .. }) => Position { seq: common, ..onward.parent },
                Err(_) => Position::START,
            };
            self.context.logs().remove(copier.log());
            let closing = Closing { head: copier.head(), common, barrier: self.context.barrier() };
            self.closing.insert(producer.clone(), closing);
        }
        let is_free =
            |closing: &&Closing| closing.barrier.try_recv() == Err(TryRecvError::Disconnected);
        let Some(&Closing { common, .. }) = self.closing.get(producer).filter(is_free) else {
            return Ok(());
        };
        let mut ring = self.open_ring(producer)?;
        ring.store_mut().truncate(common)?;
        self.serve(producer.clone(), ring)?;
        self.closing.remove(producer);
        self.copier(producer)?.enter(onward);
        Ok(())
    }

    /// A batch for which a ring has no room is deferred, so that other producers go on.
    fn copy(&mut self, batches: &mut [QueuedBatch]) -> Result<(), Fault> {
        let mut full = Vec::new();
        for QueuedBatch { batch, track, stage, .. } in batches {
            if !full.contains(track) {
                let copier = self.copier(batch.name())?;
                let before = copier.head();
                let outcome = copier.copy(batch.records());
                let head = copier.head();
                if head != before {
                    self.full.remove(batch.name());
                }
                match outcome {
                    Err(AppendError::Full) => {
                        // What did fit must be reported, or relays in a cycle would wait for each other.
                        batch.drop_through(head);
                        full.push(*track);
                        self.note_full(batch.name());
                    }
                    Err(error @ AppendError::TooLarge { .. }) => {
                        let dir = Ring::copy_dir(&self.dir, batch.producer());
                        return Err(format!(
                            "{error}. A copy keeps its size, so move {dir:?} away once its consumers have caught up"
                        )
                        .into());
                    }
                    outcome => outcome?,
                }
            }
            if full.contains(track) {
                *stage = Stage::Deferred;
            }
        }
        Ok(())
    }

    fn note_full(&mut self, producer: &Name) {
        let now = Now::read().instant;
        let report_at = self.full.entry(producer.clone()).or_insert(Some(now + LONG_FULL));
        if report_at.take_if(|&mut at| now >= at).is_some() {
            let consumers =
                self.copiers[producer].log().read_registry(|registry| registry.laggards());
            self.context
                .events()
                .emit(Event::CopyFull { producer: producer.to_string(), consumers });
        }
    }

    /// How far the copies of these producers are synced.
    fn synced(&self, unsynced: &[Advance]) -> Result<Checkpoint, Stopped> {
        let mut synced = Checkpoint::default();
        for Advance { producer, .. } in unsynced {
            if let Some(copier) = self.copiers.get(producer) {
                let state = copier.log().lock();
                state
                    .stopped
                    .clone()
                    .filter(|reason| !matches!(reason, Stopped::Closed))
                    .map_or(Ok(()), Err)?;
                synced.positions.set(producer, state.synced.position);
            } else if let Some(closing) = self.closing.get(producer) {
                synced.positions.set(producer, closing.head);
            }
        }
        Ok(synced)
    }

    /// Sets aside the copies of these producers. Those that a consumer still needs stay open, and are
    /// removed from the set.
    fn close_drained(&mut self, retired: &mut BTreeSet<Name>) -> Result<(), Fault> {
        let is_drained =
            |copier: &Copier| copier.log().read_registry(|it| it.freed()) >= copier.head();
        retired.retain(|producer| self.copiers.get(producer).is_none_or(is_drained));
        for producer in &*retired {
            self.context.logs().remove_roster(producer);
            if let Some(copier) = self.copiers.get(producer) {
                self.context.logs().remove(copier.log());
                let dir = Ring::copy_dir(&self.dir, producer);
                self.context.storage().rename(&dir, &retired_dir(&dir))?;
            }
            self.copiers.remove(producer);
            self.full.remove(producer);
        }
        Ok(())
    }
}

/// Where the copy in `dir` lies while it is set aside.
fn retired_dir(dir: &Path) -> PathBuf {
    dir.with_file_name(format!("retired-{}", dir.file_name().unwrap_or_default().display()))
}

impl AnySink for Copies {
    fn call(
        &mut self,
        call: &SinkCall,
        batches: &mut [QueuedBatch],
        changes: &mut Changes,
    ) -> Result<Reply, Fault> {
        match call {
            SinkCall::Load => {
                // The node has closed a copy if it has opened that producer itself.
                self.copiers
                    .retain(|_, copier| !matches!(copier.log().stopped(), Some(Stopped::Closed)));
                return Ok(Reply::Loaded(self.heads().into()));
            }
            SinkCall::Sync => {
                return Ok(Reply::Synced(Some(self.synced(&changes.advances)?.into())));
            }
            SinkCall::CountParked => return Ok(Reply::Counted(None)),
            &SinkCall::Jump(_, onward) => self.roll_back(&changes.advances[0].producer, onward)?,
            SinkCall::Commit | SinkCall::Park(_) | SinkCall::Restore => {
                self.copy(batches)?;
                self.close_drained(&mut changes.forgotten)?;
            }
        }
        Ok(Reply::Stored)
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.copiers.values().for_each(|copier| self.context.logs().remove(copier.log()));
    }
}
