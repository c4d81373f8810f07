//! A log that holds no records, because they are fetched from a source when they are wanted.
//!
//! It keeps what a ring does besides its records, so the loop serves the two alike. The source's
//! job takes the syncer's place: it moves the synced mark and stores the registrations.

use std::mem;
use std::sync::{Arc, Weak};

use super::RingError;
use super::cursor::Cursor;
use super::header::Header;
use super::registry::{MAX_CONSUMERS, RegistryFull, StoredRegistration};
use super::settings::{Role, Settings, Snapshots};
use super::shared::Log;
use super::start::{self, Environment};
use super::state::{Fetch, Fetched};
use super::store::Store;
use crate::base::fault::Fault;
use crate::wire::{Epoch, Name, Opening, Position, Seq, fields, seal, unknown_version, unseal};

/// Beyond so many openings, those that every consumer has passed are dropped even if no op is.
const MAX_IDLE_OPENINGS: usize = 1024;

/// What a source stores for the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct SavedState {
    birth: Epoch,
    base: Position,
    openings: Vec<Opening>,
    consumers: Vec<StoredRegistration>,
}

fields!(SavedState { birth, base, openings, consumers });

impl SavedState {
    const VERSION: u8 = 1;

    fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![Self::VERSION];
        seal(self, &mut bytes);
        bytes
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        match bytes {
            [] => Ok(Self::default()),
            [Self::VERSION, sealed @ ..] => unseal(&mut { sealed })
                .ok()
                .filter(|saved: &Self| saved.consumers.len() <= MAX_CONSUMERS)
                .ok_or_else(|| "its saved state is damaged: restore its store".into()),
            &[version, ..] => {
                Err(format!("its saved state {}", unknown_version(version, Self::VERSION)))
            }
        }
    }

    /// The store of a source that ends at op `head`.
    fn into_store(self, head: Seq) -> Result<Store, Fault> {
        let Self { birth, base, openings, consumers } = self;
        if openings.last().map_or(base, |last| last.parent).seq > head {
            return Err(format!(
                "it ends at op {head}, but its saved state has later ones: restore the two together"
            )
            .into());
        }
        let epoch = openings.last().map_or(base.epoch, |last| last.epoch);
        let header = Header {
            birth,
            tail: Cursor { offset: 0, position: base },
            synced: Cursor { offset: 0, position: Position { epoch, seq: head } },
            consumers,
            ..Header::default()
        };
        Ok(Store::without_records(header, openings)?)
    }
}

/// The source's end of such a log.
pub(crate) struct SourcedLog {
    log: Arc<Log>,
    /// What was last saved, and the revision of the registry in it.
    saved: SavedState,
    saved_revision: u64,
}

impl SourcedLog {
    /// Opens an epoch after op `head`. It must be [saved](Self::save) before the log is served.
    pub fn open(
        producer: Name,
        saved_state: &[u8],
        head: Seq,
        snapshots: Option<Snapshots>,
        environment: &Environment,
    ) -> Result<Self, Fault> {
        let store = SavedState::decode(saved_state)?.into_store(head)?;
        let settings = Settings { snapshots, ..Settings::default() };
        let (writer, _) = start::start(store, settings, producer, Role::Source, environment);
        let sourced =
            Self { log: writer.log().clone(), saved: SavedState::default(), saved_revision: 0 };
        sourced.extend(head);
        Ok(sourced)
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    pub fn expect_consumer(&self, consumer: &Name) -> Result<(), RingError> {
        let entered = self.log.change(|state| state.registry.enter(consumer).map(drop));
        entered.map_err(|RegistryFull| RingError::TooManyConsumers)
    }

    /// Has anything new wake the source's job, which must look for work after this.
    pub fn arm(&self) {
        self.log.arm_syncer();
    }

    /// Whether a subscription is waiting for its registration to be saved.
    pub fn has_unsaved_registrations(&self) -> bool {
        self.log.read_registry(|registry| registry.revision != self.saved_revision)
    }

    /// Calls `save` with the epochs and the registrations, if they have changed. That returns whether
    /// the store could take them, and so does this.
    pub fn save(&mut self, save: impl FnOnce(&[u8]) -> Result<bool, Fault>) -> Result<bool, Fault> {
        let state = self.log.lock();
        let revision = state.registry.revision;
        let current = SavedState {
            birth: state.birth,
            base: state.base(),
            openings: state.openings.clone(),
            consumers: state.registry.to_stored().collect(),
        };
        drop(state);
        let is_saved = current == self.saved || save(&current.encode())?;
        if is_saved {
            self.saved = current;
            self.saved_revision = revision;
            self.log.lock().stored_revision = revision;
            self.log.notify_loop();
        }
        Ok(is_saved)
    }

    pub fn head(&self) -> Seq {
        self.log.lock().synced.position.seq
    }

    /// Releases the ops up to `head`.
    pub fn extend(&self, head: Seq) {
        let mut state = self.log.lock();
        let position = Position { seq: head, ..state.latest() };
        if mem::replace(&mut state.synced.position, position) != position {
            self.log.notify_loop();
        }
    }

    /// The last op that every consumer has durably, of those that are on the history.
    pub fn freed(&self) -> Seq {
        let state = self.log.lock();
        state.registry.freed().min(state.synced.position).seq.min(state.synced.position.seq)
    }

    /// Notes that the source no longer has the ops up to `seq`.
    pub fn note_trimmed(&self, seq: Seq) {
        let mut state = self.log.lock();
        let (old, freed) = (state.base(), state.registry.freed());
        let seq = seq.min(state.synced.position.seq);
        let opening = state.openings.iter().rfind(|opening| opening.parent.seq < seq);
        let mut base =
            Position { epoch: opening.map_or(old.epoch, |opening| opening.epoch), seq }.max(old);
        if state.openings.len() > MAX_IDLE_OPENINGS && freed.seq == base.seq {
            base = base.max(freed);
        }
        self.log.move_tail(&mut state, Cursor { offset: 0, position: base });
    }

    /// The requests that are waiting, if their subscriptions are still there.
    pub fn take_fetches(&self) -> Vec<Weak<Fetch>> {
        mem::take(&mut self.log.lock().fetches)
    }

    pub fn answer(&self, fetch: &Fetch, answer: Fetched) {
        *fetch.answer.lock() = Some(answer);
        self.log.notifier().notify();
    }
}
