//! A relay's sink: a ring for each producer.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};

use super::group::Changes;
use super::track::{Entry, State};
use super::work::{AnySink, Duty};
use super::{Checkpoint, ConsumerHome, Fault};
use crate::base::time::Now;
use crate::error::Error;
use crate::event::Event;
use crate::protocol::resume;
use crate::ring::{AppendError, Copier, Ring, Stopped};
use crate::wire::{Cause, Name, Opening, Position};

/// How long a copy stays full before the application is told who pins it.
const LONG_FULL: Duration = Duration::from_secs(1);

pub(super) type Setup = Box<dyn Fn(&str, &mut Ring) + Send>;

pub(super) struct Copies {
    home: Arc<dyn ConsumerHome>,
    dir: PathBuf,
    _locked: Option<File>,
    capacity: u64,
    expected: Vec<String>,
    setup: Setup,
    copiers: BTreeMap<Name, Copier>,
    /// The copies that are full, each with when to tell of that, unless it has been told.
    full: BTreeMap<Name, Option<Instant>>,
    closing: BTreeMap<Name, Closing>,
}

/// A copy that has been closed to be cut back, which it can be once the loop has let go of it.
struct Closing {
    head: Position,
    common: Position,
    barrier: Receiver<()>,
}

impl Copies {
    pub fn open(
        home: Arc<dyn ConsumerHome>,
        relay: &str,
        dir: &Path,
        capacity: u64,
        expected: Vec<String>,
        setup: Setup,
    ) -> Result<Self, Error> {
        let (_locked, dirs) = home.claim(dir).map_err(|error| {
            Error::Sink(format!("cannot keep copies in {dir:?}: {error}").into())
        })?;
        let (copiers, full, closing) = Default::default();
        let mut copies = Self {
            home,
            dir: dir.into(),
            _locked,
            capacity,
            expected,
            setup,
            copiers,
            full,
            closing,
        };
        for dir in dirs.iter().filter(|dir| Ring::is_copy_dir(dir)) {
            let ring = match copies.home.open_ring(dir, capacity) {
                Err(error) if copies.home.report_damage(&error) => {
                    copies
                        .home
                        .events()
                        .emit(Event::Failing { consumer: relay.into(), reason: error.to_string() });
                    continue;
                }
                ring => ring?,
            };
            // One with no producer was made just before a crash, and is opened again when needed. One
            // that has been promoted is no longer the relay's.
            let is_wanted =
                |name: &&Name| ring.check(name, true).is_ok() && !copies.home.has_producer(name);
            if let Some(producer) = ring.producer().filter(is_wanted) {
                copies.serve(producer.clone(), ring)?;
            }
        }
        Ok(copies)
    }

    fn serve(&mut self, producer: Name, mut ring: Ring) -> Result<(), Error> {
        self.expected.iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
        (self.setup)(&producer, &mut ring);
        let writer = self.home.add_producer(producer.clone(), ring, true)?;
        self.copiers.insert(producer, Copier::new(writer));
        Ok(())
    }

    fn copier(&mut self, producer: &Name) -> Result<&mut Copier, Error> {
        if !self.copiers.contains_key(producer) {
            let dir = Ring::copy_dir(&self.dir, producer);
            self.serve(producer.clone(), self.home.open_ring(&dir, self.capacity)?)?;
        }
        Ok(self.copiers.get_mut(producer).expect("it has just been opened"))
    }

    fn closed_heads(&self) -> Checkpoint {
        let mut heads = Checkpoint::default();
        self.closing
            .iter()
            .for_each(|(producer, closing)| heads.positions.set(producer, closing.head));
        heads
    }

    /// Cuts a copy back to what it shares with the history that `onward` belongs to. The first call
    /// only closes it, and the schedule calls again for as long as the head has not moved.
    fn roll_back(&mut self, producer: &Name, onward: Opening) -> Result<(), Fault> {
        if let Some(copier) = self.copiers.remove(producer) {
            let common = match resume::judge(&copier.log().history(), onward.parent) {
                Ok(()) => onward.parent,
                Err(Cause::Fork { common, .. }) => Position { seq: common, ..onward.parent },
                Err(_) => Position::START,
            };
            self.home.remove_producer(copier.log());
            self.closing.insert(
                producer.clone(),
                Closing { head: copier.head(), common, barrier: self.home.barrier() },
            );
        }
        let is_free =
            |closing: &&Closing| closing.barrier.try_recv() == Err(TryRecvError::Disconnected);
        let Some(&Closing { common, .. }) = self.closing.get(producer).filter(is_free) else {
            return Ok(());
        };
        let mut ring = self.home.open_ring(&Ring::copy_dir(&self.dir, producer), self.capacity)?;
        ring.cut(common)?;
        self.serve(producer.clone(), ring)?;
        self.closing.remove(producer);
        self.copier(producer)?.enter(onward);
        Ok(())
    }

    pub fn heads(&self) -> Checkpoint {
        let mut heads = self.closed_heads();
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
            self.home.events().emit(Event::CopyFull { producer: producer.to_string(), consumers });
        }
    }

    fn synced(&self) -> Result<Checkpoint, Stopped> {
        let mut synced = self.closed_heads();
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
        duty: &Duty,
        entries: &mut [Entry],
        changes: &Changes,
    ) -> Result<Option<Checkpoint>, Fault> {
        for producer in &changes.retired {
            self.copiers.values_mut().for_each(|copier| copier.retire(producer));
        }
        match duty {
            Duty::Load => {
                // The node has closed a copy if it has opened that producer itself.
                self.copiers.retain(|_, copier| {
                    !matches!(copier.log().lock().stopped, Some(Stopped::Closed))
                });
                Ok(Some(self.heads()))
            }
            Duty::Sync => Ok(Some(self.synced()?)),
            Duty::CountParked => Ok(None),
            &Duty::Resolve(_, onward) => {
                self.roll_back(&changes.advances[0].producer, onward).map(|()| None)
            }
            Duty::Close => {
                self.copiers.values().for_each(|copier| self.home.remove_producer(copier.log()));
                Ok(None)
            }
            Duty::Commit | Duty::Park(_) | Duty::Restore => self.copy(entries).map(|()| None),
        }
    }
}
