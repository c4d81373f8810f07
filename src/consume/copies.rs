//! A relay's sink: a ring for each producer.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::group::Changes;
use super::job::{AnySink, Task};
use super::track::{Entry, State};
use super::{Checkpoint, Fault};
use crate::error::Error;
use crate::event::Event;
use crate::node::Membership;
use crate::ring::{AppendError, Copier, Ring, Stopped};
use crate::time::Now;
use crate::wire::Name;

/// How long a copy stays full before the application is told who pins it.
const LONG_FULL: Duration = Duration::from_secs(1);

pub(super) type Setup = Box<dyn Fn(&str, &mut Ring) + Send>;

pub(super) struct Copies {
    membership: Membership,
    dir: PathBuf,
    _locked: Option<File>,
    capacity: u64,
    expected: Vec<String>,
    setup: Setup,
    copiers: BTreeMap<Name, Copier>,
    /// The copies that are full, each with when to tell of that, unless it has been told.
    full: BTreeMap<Name, Option<Instant>>,
}

impl Copies {
    pub fn open(
        membership: Membership,
        dir: &Path,
        capacity: u64,
        expected: Vec<String>,
        setup: Setup,
    ) -> Result<Self, Error> {
        let (_locked, dirs) = membership.host().claim(dir).map_err(|error| {
            Error::Sink(format!("cannot keep copies in {dir:?}: {error}").into())
        })?;
        let (copiers, full) = Default::default();
        let mut copies =
            Self { membership, dir: dir.into(), _locked, capacity, expected, setup, copiers, full };
        for dir in dirs.iter().filter(|dir| Ring::is_copy_dir(dir)) {
            let ring = copies.membership.host().open_ring(dir, capacity)?;
            // One with no producer was made just before a crash, and is opened again when needed.
            if let Some(producer) =
                ring.producer().filter(|name| !copies.membership.has_producer(name))
            {
                copies.serve(producer.clone(), ring)?;
            }
        }
        Ok(copies)
    }

    fn serve(&mut self, producer: Name, mut ring: Ring) -> Result<(), Error> {
        self.expected.iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
        (self.setup)(&producer, &mut ring);
        let writer = self.membership.add_producer(producer.clone(), ring, true)?;
        self.copiers.insert(producer, Copier::new(writer));
        Ok(())
    }

    fn copier(&mut self, producer: &Name) -> Result<&mut Copier, Error> {
        if !self.copiers.contains_key(producer) {
            let dir = Ring::copy_dir(&self.dir, producer);
            self.serve(producer.clone(), self.membership.host().open_ring(&dir, self.capacity)?)?;
        }
        Ok(self.copiers.get_mut(producer).expect("it has just been opened"))
    }

    pub fn heads(&self) -> Checkpoint {
        let mut heads = Checkpoint::default();
        for (producer, copier) in &self.copiers {
            heads.positions.raise(producer, copier.head());
        }
        heads
    }

    /// An entry for which a ring has no room is deferred, so that other producers go on.
    fn copy(&mut self, entries: &mut [Entry]) -> Result<(), Fault> {
        let mut full = Vec::new();
        for entry in entries {
            if !full.contains(&entry.track) {
                let copier = self.copier(entry.batch.name())?;
                let before = copier.head();
                let (outcome, head) = (copier.copy(entry.batch.records()), copier.head());
                if head != before {
                    self.full.remove(entry.batch.name());
                }
                match outcome {
                    Err(AppendError::Full) => {
                        // What did fit must be reported, or relays in a cycle would wait for each other.
                        entry.batch.drop_through(head);
                        full.push(entry.track);
                        self.note_full(entry.batch.name());
                    }
                    Err(error @ AppendError::TooLarge { .. }) => {
                        let dir = Ring::copy_dir(&self.dir, entry.batch.producer());
                        return Err(format!("{error}. A copy keeps its size, so move {dir:?} away once its consumers have caught up").into());
                    }
                    outcome => outcome?,
                }
            }
            if full.contains(&entry.track) {
                entry.state = State::Deferred;
            }
        }
        Ok(())
    }

    fn note_full(&mut self, producer: &Name) {
        let now = Now::read().instant;
        let tell_at = self.full.entry(producer.clone()).or_insert(Some(now + LONG_FULL));
        if tell_at.take_if(|&mut at| now >= at).is_some() {
            let consumers = self.copiers[producer].log().lock().registry.laggards();
            self.membership
                .events()
                .emit(Event::CopyFull { producer: producer.to_string(), consumers });
        }
    }

    fn synced(&self) -> Result<Checkpoint, Stopped> {
        let mut synced = Checkpoint::default();
        for (producer, copier) in &self.copiers {
            let state = copier.log().lock();
            state
                .stopped
                .clone()
                .filter(|reason| !matches!(reason, Stopped::Closed))
                .map_or(Ok(()), Err)?;
            synced.positions.raise(producer, state.synced.position);
        }
        Ok(synced)
    }
}

impl AnySink for Copies {
    fn perform(
        &mut self,
        task: &Task,
        entries: &mut [Entry],
        changes: &Changes,
    ) -> Result<Option<Checkpoint>, Fault> {
        for producer in &changes.retired {
            self.copiers.values_mut().for_each(|copier| copier.retire(producer));
        }
        match task {
            Task::Load => {
                // The node has closed a copy if it has opened that producer itself.
                self.copiers.retain(|_, copier| {
                    !matches!(copier.log().lock().stopped, Some(Stopped::Closed))
                });
                Ok(Some(self.heads()))
            }
            Task::Sync => Ok(Some(self.synced()?)),
            _ => self.copy(entries).map(|()| None),
        }
    }
}
