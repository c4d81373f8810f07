//! The application's view of a log that is not running: opening it, setting it up, changing its role.

use std::fmt;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_128;

use super::dir::{self, MAPPED, SYNCED};
use super::header::{MAX_CAPACITY, MIN_CAPACITY};
use super::registry::RegistryFull;
use super::settings::{Role, Settings, boxed_snapshots};
use super::start::{self, Environment};
use super::store::Store;
use super::{Inspection, LogWriter, Release, RingError, Syncer, inspect, mend, resize};
use crate::base::fault::Fault;
use crate::wire::{Name, Op, Retention, Seq};

const COPY_PREFIX: &str = "copy-";

/// Where a producer's ops stay until every consumer has them durably.
///
/// Hand it to [`Node::producer`](crate::Node::producer). A record takes 16 bytes more than its
/// payload, and when the ring is full, appends wait.
///
/// A ring on disk remembers its consumers and how each is retained. Its other settings, the
/// [release mode](Self::set_release) among them, last for one opening.
pub struct Ring {
    store: Store,
    settings: Settings,
}

impl Ring {
    pub(super) fn new(store: Store) -> Self {
        Self { store, settings: Settings::default() }
    }

    /// A ring of `capacity` bytes that ends with the process.
    ///
    /// Each one is a new history, so a consumer that followed an earlier one halts, unless it
    /// [follows new histories](crate::ConsumerBuilder::follow_new_histories).
    ///
    /// # Errors
    /// If `capacity` is not from 4 KiB to 1 TiB, or the memory cannot be had.
    pub fn memory(capacity: u64) -> Result<Self, RingError> {
        Store::in_memory(check_capacity(capacity)?).map(Self::new)
    }

    /// Opens and recovers the ring in `dir`, or makes one of `capacity` bytes there.
    ///
    /// A ring keeps its capacity until it is [resized](Self::resize), and takes twice that on disk. Records that are
    /// damaged in one of its two files are mended from the other: see [`repairs`](Self::repairs).
    ///
    /// # Errors
    /// If the ring is open elsewhere, the disk lacks space, what was synced is damaged, or it is
    /// of a later version.
    pub fn open(dir: impl AsRef<Path>, capacity: u64) -> Result<Self, RingError> {
        Store::open(dir.as_ref(), check_capacity(capacity)?).map(Self::new)
    }

    /// As [`open`](Self::open), but fails with [`RingError::Missing`] instead of making a ring.
    ///
    /// # Errors
    /// As for `open`, and if there is no ring.
    pub fn open_existing(dir: impl AsRef<Path>) -> Result<Self, RingError> {
        dir::require(dir.as_ref())?;
        Self::open(dir, MIN_CAPACITY)
    }

    /// As [`open_existing`](Self::open_existing), but first rebuilds `ring.synced` from `ring.mapped` if it
    /// is [unreadable](RingError::Unreadable). What was left of it is kept, as `ring.damaged-` and a number.
    ///
    /// Opening does not do this by itself, because `ring.mapped` is never synced: if the machine has
    /// lost power since the last append, the rebuilt ring may lack ops, which its consumers then see as a fork.
    ///
    /// # Errors
    /// As for `open_existing`, and if `ring.mapped` is unusable too.
    pub fn mend(dir: impl AsRef<Path>) -> Result<Self, RingError> {
        let dir = dir.as_ref();
        match Self::open_existing(dir) {
            Err(RingError::Unreadable { path, .. }) => mend::rebuild_synced_file(dir, path)?,
            opened => return opened,
        }
        let mut ring = Self::open_existing(dir)?;
        ring.store.repairs_mut().insert(0, format!("{SYNCED} has been rebuilt from {MAPPED}"));
        Ok(ring)
    }

    /// Gives the ring in `dir` another capacity, and opens it. It keeps its history and its consumers.
    ///
    /// A smaller ring drops the oldest ops that every consumer has, as far as it must. The disk needs room
    /// for the new synced file beside the old one. A crash meanwhile leaves one ring or the other.
    ///
    /// # Errors
    /// As for [`open_existing`](Self::open_existing), and if the ops that consumers lack do not fit.
    pub fn resize(dir: impl AsRef<Path>, capacity: u64) -> Result<Self, RingError> {
        let (capacity, ring) = (check_capacity(capacity)?, Self::open_existing(&dir)?);
        if ring.capacity() == capacity {
            return Ok(ring);
        }
        let repairs = ring.repairs().to_vec();
        resize::resize(ring.store, capacity)?;
        let mut ring = Self::open_existing(dir)?;
        *ring.store.repairs_mut() = repairs;
        Ok(ring)
    }

    /// Checks every retained record of the ring in `dir`, and changes nothing. The ring may be in use.
    ///
    /// # Errors
    /// If there is no ring, or its files cannot be read. Damaged records are part of the result.
    pub fn inspect(dir: impl AsRef<Path>) -> Result<Inspection, RingError> {
        inspect::inspect(dir.as_ref())
    }

    /// As [`inspect`](Self::inspect), and shows `visit` each retained op after `seq`, up to any
    /// that is damaged in both files. This is how the ops of a branch that has lost a fork are got out.
    ///
    /// # Errors
    /// As for `inspect`, and with [`RingError::Io`] if `visit` fails.
    pub fn export(
        dir: impl AsRef<Path>,
        seq: Seq,
        visit: impl FnMut(Op<'_>) -> io::Result<()>,
    ) -> Result<Inspection, RingError> {
        inspect::export(dir.as_ref(), seq, visit)
    }

    /// Makes a relay's copy the producer's own ring, durably, under a higher term.
    ///
    /// Its consumers stay registered, and move to it by themselves once it is opened with
    /// [`Node::producer`](crate::Node::producer). The old origin is superseded whenever it returns.
    /// A superseded origin that is to win after all is promoted too. Of several standbys,
    /// promote the one that has the most. Never give one term out twice.
    ///
    /// # Errors
    /// If it holds nothing, is a member's of a replica set, has seen a term as high, or cannot be synced.
    pub fn promote(&mut self, term: u32) -> Result<(), RingError> {
        self.store.promote(term)
    }

    /// Makes a producer's own ring a relay's copy, durably, and forgets its consumers.
    ///
    /// A relay finds it at [`copy_dir`](Self::copy_dir). What the new origin lacks is a fork there,
    /// so [`export`](Self::export) those ops before they are rolled back. The relay serves the copy
    /// only once it has followed the new origin.
    ///
    /// # Errors
    /// If it has never held a producer, is a member's of a replica set, or cannot be synced.
    pub fn demote(&mut self) -> Result<(), RingError> {
        self.store.demote()
    }

    /// Sets when ops leave the ring: by default once they are synced. A relay's copy ignores it.
    ///
    /// A standby is expected as a required consumer. While one is away nothing is released to the
    /// rest, unless it is [forgotten](crate::Producer::forget), or has been
    /// [given](Self::expect_consumer_with) a retention under which a full ring evicts it. Set the mode at every opening, and
    /// after a promotion; [`last_standbys`](Self::last_standbys) has the names that were last given.
    /// A standby that is no longer named stays required until it is forgotten.
    ///
    /// # Errors
    /// If a standby's name is not valid, or 2,048 consumers are registered.
    pub fn set_release(&mut self, release: Release<'_>) -> Result<(), RingError> {
        let names = if let Release::Replicated(names) = release { names } else { &[] };
        let standbys = names.iter().map(|name| Name::new(name)).collect::<Result<_, _>>()?;
        for &name in names {
            let known = self.store.registry_mut().consumers.get(name);
            let declared = known.filter(|it| it.is_declared && it.retention != Retention::Observer);
            let retention = declared.map_or(Retention::Required, |known| known.retention);
            self.expect_consumer_with(name, retention)?;
        }
        self.settings.is_eager = release != Release::Synced;
        self.settings.standbys = standbys;
        Ok(())
    }

    /// The standbys that it last ran with, unless they have been forgotten since. Give them to
    /// [`set_release`](Self::set_release) to keep that protection.
    pub fn last_standbys(&self) -> Vec<String> {
        self.store.last_standbys().map(Name::to_string).collect()
    }

    /// Registers a consumer in advance, so that ops are kept for it even if others come first.
    ///
    /// # Errors
    /// If the name is not valid, or 2,048 consumers are registered.
    pub fn expect_consumer(&mut self, consumer: &str) -> Result<(), RingError> {
        let entered = self.store.registry_mut().enter(&Name::new(consumer)?);
        entered.map(drop).map_err(|RegistryFull| RingError::TooManyConsumers)
    }

    /// As [`expect_consumer`](Self::expect_consumer), on terms that override the consumer's own.
    ///
    /// # Errors
    /// As for `expect_consumer`.
    pub fn expect_consumer_with(
        &mut self,
        consumer: &str,
        retention: Retention,
    ) -> Result<(), RingError> {
        let registry = self.store.registry_mut();
        let known = registry
            .enter(&Name::new(consumer)?)
            .map_err(|RegistryFull| RingError::TooManyConsumers)?;
        known.retention = retention;
        known.is_declared = true;
        registry.revision += 1;
        Ok(())
    }

    /// Stops keeping ops for a consumer, as [`Producer::forget`](crate::Producer::forget) does later on.
    /// Returns whether it was registered.
    pub fn forget_consumer(&mut self, consumer: &str) -> bool {
        self.store.registry_mut().remove(consumer)
    }

    /// Makes a full ring drop its oldest ops instead of blocking appends.
    ///
    /// A consumer that is lapped halts at a gap, or takes a snapshot. A ring on disk drops ops
    /// ahead of need, and keeps at least its newer half.
    pub fn overwrite_when_full(&mut self) {
        self.settings.retention.overwrites = true;
    }

    /// Keeps every op for at least this long, whoever has it. Appends wait if that fills the ring.
    pub fn retain_for(&mut self, minimum: Duration) {
        self.settings.retention.minimum = minimum;
    }

    /// Offers the application's state to consumers whose ops are gone, if they accept snapshots.
    ///
    /// `snapshot` returns the seq of an append, and a reader of the state as it was just after
    /// that append. Both are run on other threads, and the bytes are read as they can be sent.
    pub fn offer_snapshots<R: Read + Send + 'static>(
        &mut self,
        snapshot: impl Fn() -> Result<(Seq, R), Fault> + Send + Sync + 'static,
    ) {
        self.settings.snapshots = Some(boxed_snapshots(snapshot));
    }

    /// The directory in which a relay that runs in `dir` keeps its copy of `producer`.
    pub fn copy_dir(dir: impl AsRef<Path>, producer: &str) -> PathBuf {
        // A peer chose the name, so it never becomes a path.
        dir.as_ref().join(format!("{COPY_PREFIX}{:032x}", xxh3_128(producer.as_bytes())))
    }

    /// Whether `dir` is named as [`copy_dir`](Self::copy_dir) names one.
    #[doc(hidden)]
    pub fn is_copy_dir(dir: impl AsRef<Path>) -> bool {
        dir.as_ref()
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(COPY_PREFIX.as_bytes()))
    }

    /// The damage that was found as it was opened, and what was done about it, as lines for a log.
    pub fn repairs(&self) -> &[String] {
        self.store.repairs()
    }

    /// Its size in bytes.
    pub fn capacity(&self) -> u64 {
        self.store.capacity()
    }

    /// The last op ever appended, which is also how many there have been.
    pub fn appended(&self) -> Seq {
        self.store.head().seq
    }

    pub(crate) fn set_counts_synced(&mut self, counts_synced: bool) {
        self.settings.counts_synced = counts_synced;
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    /// Makes it a running log. A ring on disk releases nothing until its syncer has been flushed.
    pub(crate) fn start(
        self,
        producer: Name,
        role: Role,
        environment: &Environment,
    ) -> Result<(LogWriter, Option<Syncer>), RingError> {
        self.store.check_role(&producer, role)?;
        Ok(start::start(self.store, self.settings, producer, role, environment))
    }
}

pub(crate) fn check_capacity(capacity: u64) -> Result<u64, RingError> {
    let valid =
        (MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity) && usize::try_from(capacity).is_ok();
    if valid { Ok(capacity) } else { Err(RingError::Capacity(capacity)) }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring")
            .field("capacity", &self.capacity())
            .field("appended", &self.appended())
            .finish_non_exhaustive()
    }
}
