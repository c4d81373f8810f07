//! The mapped log that holds a producer's ops, with its syncer and its recovery.
//!
//! Records lie in wire form between a tail and a head. Offsets only rise, records never wrap, and
//! the head is never stored: `docs/architecture.md` has the argument for surviving a crash.

mod copier;
mod dir;
mod disk;
mod error;
mod header;
mod index;
mod log;
mod map;
mod recovery;
mod registry;
mod retention;
mod seek;
mod syncer;
#[cfg(test)]
pub(crate) mod tests;
mod writer;

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use xxhash_rust::xxh3::xxh3_128;

pub(crate) use self::copier::Copier;
pub(crate) use self::dir::create_dir;
use self::disk::Disk;
pub use self::error::{AppendError, RingError, Stopped};
use self::header::Header;
pub(crate) use self::index::Cursor;
pub(crate) use self::log::Log;
use self::log::State;
pub(crate) use self::map::Lease;
use self::map::Mapping;
use self::recovery::{Contents, Failure};
pub(crate) use self::registry::{MAX_CONSUMERS, Registration};
use self::registry::{Registry, RegistryFull};
use self::retention::Policy;
pub(crate) use self::seek::Refusal;
pub(crate) use self::syncer::Syncer;
pub(crate) use self::writer::Writer;
use crate::consume::Fault;
use crate::doorbell::Doorbell;
use crate::time::Now;
use crate::wire::{Asked, Name, Opening, Position, Retention, Seq};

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
pub struct Ring {
    mapping: Mapping,
    disk: Option<Box<dyn Disk>>,
    header: Header,
    contents: Contents,
    registry: Registry,
    capacity: u64,
    policy: Policy,
    snapshots: Option<Snapshots>,
}

impl Ring {
    /// A ring of `capacity` bytes that ends with the process.
    ///
    /// Each one is a new history, so a consumer that followed an earlier one halts.
    ///
    /// # Errors
    /// If `capacity` is not from 4 KiB to 1 TiB, or the memory cannot be had.
    pub fn memory(capacity: u64) -> Result<Self, RingError> {
        let mapping = Mapping::anonymous(checked(capacity)? as usize).map_err(|error| {
            RingError::Io { action: format!("map a ring of {capacity} bytes"), error }
        })?;
        let (header, registry, policy) = Default::default();
        let contents = Contents::empty(&header, capacity);
        Ok(Self {
            mapping,
            disk: None,
            header,
            contents,
            registry,
            capacity,
            policy,
            snapshots: None,
        })
    }

    /// Opens and recovers the ring in `dir`, or makes one of `capacity` bytes there.
    ///
    /// A ring keeps the capacity that it was made with, and takes twice that on disk.
    ///
    /// # Errors
    /// If the ring is open elsewhere, the disk lacks space, or what was synced is damaged.
    pub fn open(dir: impl AsRef<Path>, capacity: u64) -> Result<Self, RingError> {
        let (mapping, synced) = dir::open(dir.as_ref(), checked(capacity)?)?;
        Self::recover(dir.as_ref(), mapping, Box::new(synced))
    }

    fn recover(dir: &Path, mut mapping: Mapping, disk: Box<dyn Disk>) -> Result<Self, RingError> {
        let capacity = mapping.bytes_mut().len() as u64;
        let header = Header::read(&*disk).map_err(|error| dir::explain(dir, capacity, error))?;
        let header = header.filter(Header::is_plausible).ok_or_else(|| RingError::Unreadable {
            path: dir.join(dir::SYNCED),
            reason: "both of its headers are damaged",
        })?;
        let contents = match Contents::recover(&header, &*disk, mapping.bytes_mut()) {
            Ok(contents) => contents,
            Err(Failure::Io(error)) => return Err(dir::explain(dir, capacity, error)),
            Err(Failure::Damaged { first, last }) => {
                return Err(RingError::Damaged { dir: dir.into(), first, last });
            }
        };
        let (registry, policy) = (Registry::from_stored(&header.consumers), Policy::default());
        Ok(Self {
            mapping,
            disk: Some(disk),
            header,
            contents,
            registry,
            capacity,
            policy,
            snapshots: None,
        })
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
        self.snapshots =
            Some(Arc::new(move || snapshot().map(|(seq, state)| (seq, Box::new(state) as _))));
    }

    /// The directory in which a relay that runs in `dir` keeps its copy of `producer`.
    pub fn copy_dir(dir: impl AsRef<Path>, producer: &str) -> PathBuf {
        // A peer chose the name, so it never becomes a path.
        dir.as_ref().join(format!("{COPY_PREFIX}{:032x}", xxh3_128(producer.as_bytes())))
    }

    pub(crate) fn is_copy_dir(dir: &Path) -> bool {
        dir.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(COPY_PREFIX.as_bytes()))
    }

    /// The producer that it holds, unless it has never been used.
    pub(crate) fn producer(&self) -> Option<&Name> {
        self.header.producer.as_ref()
    }

    /// Its size in bytes.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The last op ever appended, which is also how many there have been.
    pub fn appended(&self) -> Seq {
        self.contents.head.position.seq
    }

    /// Opens a new epoch, unless it is a copy. Nothing is released until a ring on disk has been flushed by its syncer,
    /// which sleeps on `syncer_bell`.
    pub(crate) fn start(
        self,
        producer: Name,
        is_copy: bool,
        loop_bell: Arc<Doorbell>,
        syncer_bell: Doorbell,
        now: Now,
    ) -> Result<(Writer, Option<Syncer>), RingError> {
        let Self { mapping, disk, header, contents, registry, policy, snapshots, .. } = self;
        if let Some(owner) = header.producer.as_ref().filter(|&owner| *owner != producer) {
            let (owner, wanted) = (owner.to_string(), producer.to_string());
            return Err(RingError::OtherProducer { owner, wanted });
        }
        if header.producer.is_some() && header.is_copy != is_copy {
            return Err(RingError::OtherRole(producer.to_string()));
        }
        let Contents { index, mut openings, head } = contents;
        let opening = (!is_copy).then(|| Opening {
            epoch: head.position.epoch.next(now.wall_us),
            parent: head.position,
        });
        openings.extend(opening);
        let (pen, map) = mapping.share(index.tail.offset..head.offset);
        let first = openings.first().filter(|first| first.parent == Position::START);
        let state = State {
            birth: first.map_or(header.birth, |first| first.epoch),
            policy,
            evicted: Vec::new(),
            wants_leases_back: false,
            reusable: index.tail.offset,
            index,
            openings,
            registry,
            stored_revision: 0,
            wanted: 0,
            // What the header does not vouch for is written again: it may have been read from a
            // cache that a failed sync left marked as clean.
            synced: header.synced,
            asked: Asked::default(),
            stopped: None,
        };
        let answers = Arc::new(AtomicU64::new(0));
        let (count, bell) = (answers.clone(), loop_bell.clone());
        let append_bell = Doorbell::new(move || {
            count.fetch_add(1, Ordering::Release);
            bell.ring();
        });
        let log = Arc::new(Log {
            producer,
            is_copy,
            snapshots,
            map,
            state: Mutex::new(state),
            changed: Condvar::new(),
            synced: AtomicU64::new(header.synced.offset),
            stopped: AtomicBool::new(false),
            news: AtomicU64::new(0),
            loop_bell,
            append_bell: Arc::new(append_bell),
            answers,
            syncer_bell: disk.is_some().then(|| Arc::new(syncer_bell)),
        });
        let syncer = disk.map(|disk| Syncer::new(log.clone(), disk, header));
        Ok((Writer::open(log, pen, head.position, opening), syncer))
    }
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
