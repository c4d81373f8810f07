//! A ring's files after recovery, and the changes that can be made to them while no log runs on them.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::cursor::Cursor;
use super::disk::Disk;
use super::header::{Header, MIN_CAPACITY, RECORDS_AT, hash_standby};
use super::map::Mapping;
use super::recovery::{Contents, RecoveryError};
use super::registry::Registry;
use super::settings::Role;
use super::{RingError, Stopped, dir, sent_mark};
use crate::wire::record::{self, HEADER_LEN, Kind, Records};
use crate::wire::{Cause, Clock, Epoch, Halt, Name, Opening, Position};

pub(crate) struct Store {
    dir: PathBuf,
    capacity: u64,
    mapping: Mapping,
    /// The synced file. A ring in memory has none.
    disk: Option<Box<dyn Disk>>,
    header: Header,
    contents: Contents,
    registry: Registry,
    /// Where sent marks are kept.
    marks_dir: Option<PathBuf>,
    /// How far the last opening sent unsynced ops, if its sent mark has survived.
    last_sent: Option<Position>,
}

/// A store, taken apart to be shared among a writer, a syncer and readers.
pub(super) struct StoreParts {
    pub dir: PathBuf,
    pub mapping: Mapping,
    pub disk: Option<Box<dyn Disk>>,
    pub header: Header,
    pub contents: Contents,
    pub registry: Registry,
    pub marks_dir: Option<PathBuf>,
    pub last_sent: Option<Position>,
}

impl Store {
    fn new(mut mapping: Mapping, contents: Contents, header: Header) -> Self {
        Self {
            dir: PathBuf::new(),
            capacity: mapping.bytes_mut().len() as u64,
            mapping,
            disk: None,
            registry: Registry::from_stored(&header.consumers),
            header,
            contents,
            marks_dir: None,
            last_sent: None,
        }
    }

    pub(super) fn in_memory(capacity: u64) -> Result<Self, RingError> {
        let header = Header::default();
        Ok(Self::new(map_memory(capacity)?, Contents::empty(&header, capacity), header))
    }

    /// A store with a history and no records. It ends at the header's synced mark.
    pub(super) fn without_records(
        header: Header,
        openings: Vec<Opening>,
    ) -> Result<Self, RingError> {
        let contents =
            Contents { openings, head: header.synced, ..Contents::empty(&header, MIN_CAPACITY) };
        Ok(Self::new(map_memory(MIN_CAPACITY)?, contents, header))
    }

    pub(super) fn open(dir: &Path, capacity: u64) -> Result<Self, RingError> {
        let (mapping, files) = dir::open(dir, capacity)?;
        let store =
            Self::recover(dir, mapping, Box::new(files), crate::sys::memory::volatile_dir())?;
        if let Some(marks_dir) = &store.marks_dir {
            let producer = store.producer().map_or("", |name| name);
            sent_mark::remove_stale(
                marks_dir,
                dir,
                producer,
                marked_epoch(&store.header, store.head()),
            );
        }
        Ok(store)
    }

    pub(super) fn recover(
        dir: &Path,
        mut mapping: Mapping,
        disk: Box<dyn Disk>,
        marks_dir: Option<PathBuf>,
    ) -> Result<Self, RingError> {
        let capacity = mapping.bytes_mut().len() as u64;
        let failed = |error| dir::explain(dir, capacity, error);
        let header = dir::read_header(dir, &*disk)?;
        // It may have come from the cache, and everything from here on relies on its being durable.
        header.write(&*disk).and_then(|()| disk.sync()).map_err(failed)?;
        let contents = match Contents::recover(&header, &*disk, mapping.bytes_mut(), Position::END)
        {
            Ok(contents) => contents,
            Err(RecoveryError::Io(error)) => return Err(failed(error)),
            Err(RecoveryError::Damaged { first, last }) => {
                let producer = header.producer.as_deref().unwrap_or_default().into();
                return Err(RingError::Damaged { dir: dir.into(), producer, first, last });
            }
        };
        header.mirror(&*disk).map_err(failed)?;
        contents.repairs.iter().for_each(|repair| tracing::warn!("the ring in {dir:?}: {repair}"));
        let last_sent =
            marks_dir.as_ref().zip(header.producer.as_ref()).and_then(|(marks_dir, producer)| {
                sent_mark::read(marks_dir, producer, marked_epoch(&header, contents.head.position))
            });
        Ok(Self {
            dir: dir.into(),
            disk: Some(disk),
            marks_dir,
            last_sent,
            ..Self::new(mapping, contents, header)
        })
    }

    pub(super) fn into_parts(self) -> StoreParts {
        let Self { dir, mapping, disk, header, contents, registry, marks_dir, last_sent, .. } =
            self;
        StoreParts { dir, mapping, disk, header, contents, registry, marks_dir, last_sent }
    }

    /// The producer that it holds, unless it has never been used.
    pub fn producer(&self) -> Option<&Name> {
        self.header.producer.as_ref()
    }

    pub fn head(&self) -> Position {
        self.contents.head.position
    }

    pub fn is_on_disk(&self) -> bool {
        self.disk.is_some()
    }

    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(super) fn registry_mut(&mut self) -> &mut Registry {
        &mut self.registry
    }

    pub(super) fn repairs(&self) -> &[String] {
        &self.contents.repairs
    }

    pub(super) fn repairs_mut(&mut self) -> &mut Vec<String> {
        &mut self.contents.repairs
    }

    pub(super) fn last_standbys(&self) -> impl Iterator<Item = &Name> {
        let was_standby = |name: &&Name| self.header.standbys.contains(&hash_standby(name));
        self.registry.consumers.keys().filter(was_standby)
    }

    /// Whether it can serve this producer in this role.
    pub fn check_role(&self, producer: &Name, role: Role) -> Result<(), RingError> {
        match self.producer() {
            Some(owner) if owner != producer => Err(RingError::OtherProducer {
                owner: owner.to_string(),
                wanted: producer.to_string(),
            }),
            Some(_) if self.header.membership.is_none() && role == Role::Member => {
                Err(RingError::NotOfMember(producer.to_string()))
            }
            Some(_) if self.header.membership.is_some() && role != Role::Member => {
                Err(RingError::OfMember(producer.to_string()))
            }
            Some(_) if self.header.is_copy != matches!(role, Role::Copy | Role::Member) => {
                Err(RingError::OtherRole(producer.to_string()))
            }
            _ => Ok(()),
        }
    }

    fn refuse_member(&self) -> Result<(), RingError> {
        let producer = self.producer().filter(|_| self.header.membership.is_some());
        producer.map_or(Ok(()), |producer| Err(RingError::OfMember(producer.to_string())))
    }

    pub(super) fn promote(&mut self, term: u32) -> Result<(), RingError> {
        self.refuse_member()?;
        let seen = self.header.superseded.unwrap_or_default().max(self.head());
        let highest = seen.epoch.term.max(self.header.term.saturating_sub(1));
        if self.head() == Position::START {
            return Err(RingError::Missing(self.dir.clone()));
        }
        if term <= highest {
            return Err(RingError::Term { given: term, highest });
        }
        self.header.is_copy = false;
        self.header.term = term;
        self.header.superseded = None;
        self.header.demoted = None;
        self.sync_records().and_then(|()| self.write_header()).map_err(|error| self.explain(error))
    }

    pub(super) fn demote(&mut self) -> Result<(), RingError> {
        self.producer().ok_or_else(|| RingError::Missing(self.dir.clone()))?;
        self.refuse_member()?;
        self.header.is_copy = true;
        self.header.term = 0;
        self.header.superseded = None;
        self.header.demoted = Some(self.head().epoch);
        self.header.bookmark = None;
        self.registry = Registry::default();
        self.write_header().map_err(|error| self.explain(error))
    }

    /// Notes that the producer has reached `position` elsewhere. Returns whether that is under a higher term.
    pub(super) fn observe(&mut self, position: Position) -> bool {
        let is_higher = position.epoch.term > self.head().epoch.term.max(self.header.term);
        self.header.superseded = self.header.superseded.max(is_higher.then_some(position));
        is_higher
    }

    /// Fails if a later origin has been seen, and stores that, so that the next opening fails too.
    pub fn check_term(&mut self) -> Result<(), Stopped> {
        let (Some(producer), Some(position)) = (self.producer().cloned(), self.header.superseded)
        else {
            return Ok(());
        };
        self.write_header().map_err(|error| Stopped::SyncFailed(error.into()))?;
        let cause = Cause::Superseded { position, head: self.head() };
        Err(Stopped::Superseded(Halt::new(producer, cause)))
    }

    /// The consumers that may hold ops beyond the head.
    pub fn holders_of_lost_ops(&self) -> BTreeSet<Name> {
        if self.last_sent.is_some_and(|sent| sent <= self.head()) {
            return BTreeSet::new();
        }
        let epoch = self.head().epoch;
        let holding = self
            .registry
            .consumers
            .iter()
            .filter(|(_, known)| known.holds.is_some_and(|until| until.epoch == epoch));
        holding.map(|(name, _)| name.clone()).collect()
    }

    /// Stores those of the checked records that follow the head, without a hole and in its epoch.
    pub fn take_back(&mut self, mut records: Records<'_>) {
        loop {
            let bytes = records.rest;
            let Some(record) = records.next() else { return };
            if record.before == self.head() && record.has_ops() {
                self.put_back(&bytes[..record.len()]);
            }
        }
    }

    /// What was appended here once will fit again. Anything else is left out.
    fn put_back(&mut self, record: &[u8]) {
        let (contents, mapped) = (&mut self.contents, self.mapping.bytes_mut());
        let capacity = mapped.len();
        let lap_left = capacity - contents.head_index(capacity);
        let padding = if record.len() > lap_left { lap_left } else { 0 };
        if contents.head.offset + (padding + record.len()) as u64
            > contents.tail.offset + self.capacity
        {
            return;
        }
        if padding > 0 {
            let pad = &mut mapped[capacity - lap_left..][..lap_left.min(HEADER_LEN)];
            if pad.len() == HEADER_LEN {
                record::finish(pad, Kind::Pad, false, contents.head.position, 0);
            }
            contents.scan(pad, lap_left, capacity);
        }
        let index = contents.head_index(capacity);
        mapped[index..][..record.len()].copy_from_slice(record);
        contents.scan(record, capacity - index, capacity);
    }

    /// Drops the records of a copy that lie beyond `position`, or all of them if that is not in it.
    pub fn truncate(&mut self, position: Position) -> Result<(), RingError> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let end = self.contents.head.offset;
        self.contents =
            match Contents::recover(&self.header, &**disk, self.mapping.bytes_mut(), position) {
                Ok(contents) => contents,
                Err(RecoveryError::Io(error)) => return Err(self.explain(error)),
                Err(RecoveryError::Damaged { .. }) => {
                    unreachable!("a scan with a limit may end anywhere")
                }
            };
        if self.head() != position {
            let empty = Cursor { offset: end, position: Position::START };
            self.header.tail = empty;
            self.header.synced = empty;
            self.header.tail_clock = Clock::default();
            self.header.birth = Epoch::default();
            self.contents = Contents::empty(&self.header, self.capacity);
        }
        let head = self.contents.head;
        if head.offset < self.header.synced.offset {
            self.header.synced = head;
        }
        self.registry.truncate(head.position);
        // The lower synced mark goes first, or a crash would leave what looks like damage.
        let cut = self.write_header().and_then(|()| self.blank_head());
        cut.and_then(|()| self.header.demoted.take().map_or(Ok(()), |_| self.write_header()))
            .map_err(|error| self.explain(error))
    }

    /// Spoils the record at the head, in both files, so that the next scan ends there.
    fn blank_head(&mut self) -> io::Result<()> {
        let (index, mapped) =
            (self.contents.head_index(self.capacity as usize), self.mapping.bytes_mut());
        let is_full = self.contents.head.offset == self.header.tail.offset + self.capacity;
        let (Some(disk), Some(place)) =
            (&self.disk, mapped.get_mut(index..index + HEADER_LEN).filter(|_| !is_full))
        else {
            return Ok(());
        };
        place.fill(0);
        disk.write_at(place, RECORDS_AT + index as u64)?;
        disk.sync()
    }

    /// A standby reports what is in its mapping, and consumers have been sent that.
    fn sync_records(&mut self) -> io::Result<()> {
        let (Some(disk), mapped) = (&self.disk, self.mapping.bytes_mut()) else { return Ok(()) };
        let (mut offset, head) = (self.header.synced.offset, self.contents.head.offset);
        while offset < head {
            let index = offset % self.capacity;
            let len = (head - offset).min(self.capacity - index);
            disk.write_at(&mapped[index as usize..][..len as usize], RECORDS_AT + index)?;
            offset += len;
        }
        disk.sync()
    }

    fn write_header(&mut self) -> io::Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        self.header.consumers = self.registry.to_stored().collect();
        self.header.generation += 1;
        // After a failure the same slot is written again, as the other has the last good header.
        self.header
            .write(&**disk)
            .and_then(|()| disk.sync())
            .inspect_err(|_| self.header.generation -= 1)?;
        self.header.mirror(&**disk)
    }

    fn explain(&self, error: io::Error) -> RingError {
        RingError::Io { action: format!("change the ring in {:?}", self.dir), error }
    }
}

/// The epoch by which the sent mark of the last opening is named.
fn marked_epoch(header: &Header, head: Position) -> Epoch {
    header.membership.as_ref().map_or(head.epoch, |membership| membership.opening)
}

fn map_memory(capacity: u64) -> Result<Mapping, RingError> {
    Mapping::anonymous(capacity as usize)
        .map_err(|error| RingError::Io { action: format!("map a ring of {capacity} bytes"), error })
}
