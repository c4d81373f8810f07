//! A relay: a consumer whose sink is a ring for each producer, which its node serves onward.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::builder::ConsumerBuilder;
use super::group::Changes;
use super::job::{AnySink, Kit, Task};
use super::track::{Entry, State};
use super::{Checkpoint, Consumer, Fault};
use crate::error::Error;
use crate::node::Membership;
use crate::ring::{AppendError, Copier, Ring, Stopped};
use crate::wire::{Name, Retention, Start, check_name};

type Setup = Box<dyn Fn(&str, &mut Ring) + Send>;

/// A relay that is being set up, from [`Node::relay`](crate::Node::relay).
#[must_use = "a relay does nothing until it is run"]
pub struct RelayBuilder {
    membership: Membership,
    consumer: ConsumerBuilder,
    expected: Vec<String>,
    setup: Setup,
}

impl RelayBuilder {
    pub(crate) fn new(membership: Membership, name: &str) -> Self {
        let consumer = ConsumerBuilder::new(membership.clone(), name).start(Start::Earliest);
        Self { membership, consumer, expected: Vec::new(), setup: Box::new(|_, _| ()) }
    }

    /// Copies only the producers that match, as [`ConsumerBuilder::from`] does.
    pub fn from(self, pattern: &str) -> Self {
        Self { consumer: self.consumer.from(pattern), ..self }
    }

    /// Sets where a new copy begins: by default at the oldest op that its holder has.
    pub fn start(self, start: Start) -> Self {
        Self { consumer: self.consumer.start(start), ..self }
    }

    /// Sets how long holders keep ops for this relay.
    pub fn retention(self, retention: Retention) -> Self {
        Self { consumer: self.consumer.retention(retention), ..self }
    }

    /// Sets the bytes of each producer that may be on their way, as [`ConsumerBuilder::window`] does.
    pub fn window(self, bytes: usize) -> Self {
        Self { consumer: self.consumer.window(bytes), ..self }
    }

    /// Keeps every copy for this consumer, even before it has come. It may be repeated.
    pub fn expect_consumer(mut self, consumer: &str) -> Self {
        self.expected.push(consumer.into());
        self
    }

    /// Is given each copy's ring, with its producer's name, whenever that is opened.
    pub fn setup(self, setup: impl Fn(&str, &mut Ring) + Send + 'static) -> Self {
        Self { setup: Box::new(setup), ..self }
    }

    /// Serves the copies in `dir`, and makes one of `capacity` bytes there for each new producer.
    ///
    /// The copies are served until the node shuts down, even if the relay is stopped.
    ///
    /// # Errors
    /// If a copy cannot be opened, or a name or a setting is not valid.
    pub fn run(self, dir: impl AsRef<Path>, capacity: u64) -> Result<Consumer, Error> {
        let Self { membership, consumer, expected, setup } = self;
        expected.iter().try_for_each(|name| check_name(name))?;
        crate::ring::checked(capacity)?;
        let mut copies = Copies {
            membership,
            dir: dir.as_ref().into(),
            capacity,
            expected,
            setup,
            copiers: BTreeMap::new(),
        };
        consumer.start_with(true, move |filter| {
            let dirs = copies.membership.host().list(&copies.dir);
            let dirs = dirs.map_err(|error| {
                Error::Sink(format!("cannot keep copies in {:?}: {error}", copies.dir).into())
            })?;
            for dir in dirs.iter().filter(|dir| {
                dir.file_name()
                    .is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
            }) {
                let ring = copies.membership.host().open_ring(dir, capacity)?;
                // One with no producer was made just before a crash, and is opened again when needed.
                if let Some(producer) = ring.producer().cloned() {
                    copies.serve(producer, ring)?;
                }
            }
            Ok((copies.heads(), vec![Kit::with(Box::new(copies), filter)]))
        })
    }
}

const PREFIX: &str = "copy-";

struct Copies {
    membership: Membership,
    dir: PathBuf,
    capacity: u64,
    expected: Vec<String>,
    setup: Setup,
    copiers: BTreeMap<Name, Copier>,
}

impl Copies {
    fn serve(&mut self, producer: Name, mut ring: Ring) -> Result<(), Error> {
        self.expected.iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
        (self.setup)(&producer, &mut ring);
        let writer = self.membership.add_producer(producer.clone(), ring, true)?;
        self.copiers.insert(producer, Copier::new(writer));
        Ok(())
    }

    fn copier(&mut self, producer: &Name) -> Result<&mut Copier, Error> {
        if !self.copiers.contains_key(producer) {
            // A peer chose the name, so it never becomes a path.
            let dir = self
                .dir
                .join(format!("{PREFIX}{:032x}", xxhash_rust::xxh3::xxh3_128(producer.as_bytes())));
            self.serve(producer.clone(), self.membership.host().open_ring(&dir, self.capacity)?)?;
        }
        Ok(self.copiers.get_mut(producer).expect("it has just been opened"))
    }

    fn heads(&self) -> Checkpoint {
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
                match copier.copy(entry.batch.records()) {
                    Err(AppendError::Full) => {
                        // What did fit must be reported, or relays in a cycle would wait for each other.
                        entry.batch.drop_through(copier.head());
                        full.push(entry.track);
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

    fn synced(&self) -> Result<Checkpoint, Stopped> {
        let mut synced = Checkpoint::default();
        for (producer, copier) in &self.copiers {
            let state = copier.log().lock();
            state
                .stopped
                .clone()
                .filter(|reason| matches!(reason, Stopped::SyncFailed(_)))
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
            Task::Load => Ok(Some(self.heads())),
            Task::Sync => Ok(Some(self.synced()?)),
            _ => self.copy(entries).map(|()| None),
        }
    }
}

impl fmt::Debug for RelayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RelayBuilder").field(&self.consumer).finish()
    }
}
