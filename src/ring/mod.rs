//! The mapped log that holds a producer's ops, with its syncer and its recovery.
//!
//! Records lie in wire form between a tail and a head. Offsets only rise, records never wrap, and
//! the head is never stored: `docs/architecture.md` has the argument for surviving a crash.

mod bookmark;
mod copier;
mod dir;
mod disk;
mod error;
mod handback;
mod header;
mod index;
mod inspect;
mod log;
mod map;
mod mend;
mod recovery;
mod registered;
mod registry;
mod release;
mod retention;
mod role;
mod seek;
mod sourced;
mod start;
mod syncer;
#[cfg(test)]
pub(crate) mod tests;
mod witness;
mod writer;

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

pub use self::bookmark::Bookmark;
pub(crate) use self::copier::Copier;
use self::disk::Disk;
pub use self::error::{AppendError, RingError, Stopped};
use self::header::Header;
pub(crate) use self::index::Cursor;
pub use self::inspect::Inspection;
pub(crate) use self::log::Log;
pub use self::registered::Registered;

pub(crate) use self::map::Lease;
use self::map::Mapping;
use self::recovery::{Contents, Failure};
pub(crate) use self::registry::{LagSample, MAX_CONSUMERS, Registration};
use self::registry::{Registry, RegistryFull};
use self::release::Mode;
pub(crate) use self::release::Reach;
pub use self::release::Release;
use self::retention::Policy;
pub(crate) use self::seek::Refusal;
pub(crate) use self::sourced::{Fetch, Fetched, Ledger};
pub(crate) use self::syncer::Syncer;
pub(crate) use self::writer::Writer;
use crate::base::fault::Fault;
use crate::wire::{Name, Position, Retention, Seq};

/// Makes a snapshot: the last op that it covers, and its bytes.
pub(crate) type Snapshots =
    Arc<dyn Fn() -> Result<(Seq, Box<dyn Read + Send>), Fault> + Send + Sync>;

const COPY_PREFIX: &str = "copy-";
const MIN_CAPACITY: u64 = 4 << 10;
const MAX_CAPACITY: u64 = 1 << 40;

/// Where a producer's ops stay until every consumer has them durably.
///
/// Hand it to [`Node::producer`](crate::Node::producer). A record takes 16 bytes more than its
/// payload, and when the ring is full, appends wait.
///
/// A ring on disk remembers its consumers and how each is retained. Its other settings, the
/// [release mode](Self::set_release) among them, last for one opening.
pub struct Ring {
    dir: PathBuf,
    mapping: Mapping,
    disk: Option<Box<dyn Disk>>,
    header: Header,
    contents: Contents,
    registry: Registry,
    capacity: u64,
    policy: Policy,
    snapshots: Option<Snapshots>,
    mode: Mode,
    is_sourced: bool,
    /// Where witnesses are kept, and how far the last opening's says that unsynced ops went.
    witnesses: Option<PathBuf>,
    witnessed: Option<Position>,
}

impl Ring {
    /// A ring of `capacity` bytes that ends with the process.
    ///
    /// Each one is a new history, so a consumer that followed an earlier one halts, unless it
    /// [follows new histories](crate::ConsumerBuilder::follow_new_histories).
    ///
    /// # Errors
    /// If `capacity` is not from 4 KiB to 1 TiB, or the memory cannot be had.
    pub fn memory(capacity: u64) -> Result<Self, RingError> {
        let mapping = Mapping::anonymous(checked(capacity)? as usize).map_err(|error| {
            RingError::Io { action: format!("map a ring of {capacity} bytes"), error }
        })?;
        let header = Header::default();
        Ok(Self::new(mapping, Contents::empty(&header, capacity), header))
    }

    fn new(mut mapping: Mapping, contents: Contents, header: Header) -> Self {
        Self {
            dir: PathBuf::new(),
            capacity: mapping.bytes_mut().len() as u64,
            mapping,
            disk: None,
            registry: Registry::from_stored(&header.consumers),
            header,
            contents,
            policy: Policy::default(),
            snapshots: None,
            mode: Mode::default(),
            is_sourced: false,
            witnesses: None,
            witnessed: None,
        }
    }

    /// Opens and recovers the ring in `dir`, or makes one of `capacity` bytes there.
    ///
    /// A ring keeps the capacity that it was made with, and takes twice that on disk. Records that are
    /// damaged in one of its two files are mended from the other: see [`repairs`](Self::repairs).
    ///
    /// # Errors
    /// If the ring is open elsewhere, the disk lacks space, what was synced is damaged, or it is
    /// of a later version.
    pub fn open(dir: impl AsRef<Path>, capacity: u64) -> Result<Self, RingError> {
        let dir = dir.as_ref();
        let (mapping, files) = dir::open(dir, checked(capacity)?)?;
        let ring = Self::recover(dir, mapping, Box::new(files), witness::system_dir())?;
        if let Some(witnesses) = &ring.witnesses {
            let producer = ring.producer().map_or("", |name| name);
            witness::remove_stale(witnesses, dir, producer, ring.contents.head.position.epoch);
        }
        Ok(ring)
    }

    /// As [`open`](Self::open), but fails with [`RingError::Missing`] instead of making a ring.
    ///
    /// # Errors
    /// As for `open`, and if there is no ring.
    pub fn open_existing(dir: impl AsRef<Path>) -> Result<Self, RingError> {
        dir::require(dir.as_ref())?;
        Self::open(dir, MIN_CAPACITY)
    }

    fn recover(
        dir: &Path,
        mut mapping: Mapping,
        disk: Box<dyn Disk>,
        witnesses: Option<PathBuf>,
    ) -> Result<Self, RingError> {
        let capacity = mapping.bytes_mut().len() as u64;
        let failed = |error| dir::explain(dir, capacity, error);
        let header = dir::read_header(dir, &*disk)?;
        // It may have come from the cache, and everything from here on relies on its being durable.
        header.write(&*disk).and_then(|()| disk.sync()).map_err(failed)?;
        let contents = match Contents::recover(&header, &*disk, mapping.bytes_mut(), Position::END)
        {
            Ok(contents) => contents,
            Err(Failure::Io(error)) => return Err(failed(error)),
            Err(Failure::Damaged { first, last }) => {
                let producer = header.producer.as_deref().unwrap_or_default().into();
                return Err(RingError::Damaged { dir: dir.into(), producer, first, last });
            }
        };
        header.mirror(&*disk).map_err(failed)?;
        contents.repairs.iter().for_each(|repair| tracing::warn!("the ring in {dir:?}: {repair}"));
        let witnessed = witnesses
            .as_ref()
            .zip(header.producer.as_ref())
            .and_then(|(dir, producer)| witness::read(dir, producer, contents.head.position.epoch));
        Ok(Self {
            dir: dir.into(),
            disk: Some(disk),
            witnesses,
            witnessed,
            ..Self::new(mapping, contents, header)
        })
    }

    /// Sets when ops leave the ring: by default once they are synced. A relay's copy ignores it.
    ///
    /// A standby is expected as a required consumer. While one is away nothing is released to the
    /// rest, unless it is [forgotten](crate::Producer::forget). Set the mode at every opening, and
    /// after a promotion; [`last_standbys`](Self::last_standbys) has the names that were last given.
    /// A standby that is no longer named stays required until it is forgotten.
    ///
    /// # Errors
    /// If a standby's name is not valid, or 2,048 consumers are registered.
    pub fn set_release(&mut self, release: Release<'_>) -> Result<(), RingError> {
        let names = if let Release::Replicated(names) = release { names } else { &[] };
        let standbys = names.iter().map(|name| Name::new(name)).collect::<Result<_, _>>()?;
        names.iter().try_for_each(|name| self.expect_consumer_with(name, Retention::Required))?;
        self.mode = Mode { is_early: release != Release::Synced && self.disk.is_some(), standbys };
        Ok(())
    }

    /// The standbys that it last ran with, unless they have been forgotten since. Give them to
    /// [`set_release`](Self::set_release) to keep that protection.
    pub fn last_standbys(&self) -> Vec<String> {
        let was_standby = |name: &&Name| self.header.standbys.contains(&xxh3_64(name.as_bytes()));
        self.registry.consumers.keys().filter(was_standby).map(Name::to_string).collect()
    }

    /// Registers a consumer in advance, so that ops are kept for it even if others come first.
    ///
    /// # Errors
    /// If the name is not valid, or 2,048 consumers are registered.
    pub fn expect_consumer(&mut self, consumer: &str) -> Result<(), RingError> {
        let entered = self.registry.enter(&Name::new(consumer)?);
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
        let known = self
            .registry
            .enter(&Name::new(consumer)?)
            .map_err(|RegistryFull| RingError::TooManyConsumers)?;
        (known.retention, known.is_declared) = (retention, true);
        self.registry.revision += 1;
        Ok(())
    }

    /// Stops keeping ops for a consumer, as [`Producer::forget`](crate::Producer::forget) does later on.
    /// Returns whether it was registered.
    pub fn forget_consumer(&mut self, consumer: &str) -> bool {
        self.registry.remove(consumer)
    }

    /// Makes a full ring drop its oldest ops instead of blocking appends.
    ///
    /// A consumer that is lapped halts at a gap, or takes a snapshot. A ring on disk drops ops
    /// ahead of need, and keeps at least its newer half.
    pub fn overwrite_when_full(&mut self) {
        self.policy.overwrites = true;
    }

    /// Keeps every op for at least this long, whoever has it. Appends wait if that fills the ring.
    pub fn retain_for(&mut self, minimum: Duration) {
        self.policy.minimum = minimum;
    }

    /// Offers the application's state to consumers whose ops are gone, if they accept snapshots.
    ///
    /// `snapshot` returns the seq of an append, and a reader of the state as it was just after
    /// that append. Both are run on other threads, and the bytes are read as they can be sent.
    pub fn offer_snapshots<R: Read + Send + 'static>(
        &mut self,
        snapshot: impl Fn() -> Result<(Seq, R), Fault> + Send + Sync + 'static,
    ) {
        self.snapshots = Some(boxed_snapshots(snapshot));
    }

    pub(crate) fn set_snapshots(&mut self, snapshots: Option<Snapshots>) {
        self.snapshots = snapshots;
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

    /// The producer that it holds, unless it has never been used.
    pub(crate) fn producer(&self) -> Option<&Name> {
        self.header.producer.as_ref()
    }

    /// The damage that was found as it was opened, and what was done about it, as lines for a log.
    pub fn repairs(&self) -> &[String] {
        &self.contents.repairs
    }

    /// Its size in bytes.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The last op ever appended, which is also how many there have been.
    pub fn appended(&self) -> Seq {
        self.contents.head.position.seq
    }
}

pub(crate) fn boxed_snapshots<R: Read + Send + 'static>(
    snapshot: impl Fn() -> Result<(Seq, R), Fault> + Send + Sync + 'static,
) -> Snapshots {
    Arc::new(move || snapshot().map(|(seq, state)| (seq, Box::new(state) as _)))
}

pub(crate) fn checked(capacity: u64) -> Result<u64, RingError> {
    let valid =
        (MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity) && usize::try_from(capacity).is_ok();
    if valid { Ok(capacity) } else { Err(RingError::Capacity(capacity)) }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring")
            .field("capacity", &self.capacity)
            .field("appended", &self.appended())
            .finish_non_exhaustive()
    }
}
