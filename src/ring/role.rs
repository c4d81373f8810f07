//! Changes to a ring that is not running: promotion, demotion, and cutting a copy back.

use std::io;

use super::header::RECORDS_AT;
use super::recovery::{Contents, Failure};
use super::registry::Registry;
use super::{Cursor, Ring, RingError, Stopped};
use crate::wire::record::HEADER_LEN;
use crate::wire::{Cause, Halt, Position};

impl Ring {
    /// Makes a relay's copy the producer's own ring, durably, under a higher term.
    ///
    /// Its consumers stay registered, and move to it by themselves once it is opened with
    /// [`Node::producer`](crate::Node::producer). The old origin is superseded whenever it returns.
    /// A superseded origin that is to win after all is promoted too. Of several standbys,
    /// promote the one that has the most. Never give one term out twice.
    ///
    /// # Errors
    /// If it holds nothing, has seen a term as high, or cannot be synced.
    pub fn promote(&mut self, term: u32) -> Result<(), RingError> {
        let met = self.header.superseded.unwrap_or_default().max(self.head());
        let highest = met.epoch.term.max(self.header.term.saturating_sub(1));
        if self.head() == Position::START {
            return Err(RingError::Missing(self.dir.clone()));
        }
        if term <= highest {
            return Err(RingError::Term { given: term, highest });
        }
        (self.header.is_copy, self.header.term, self.header.superseded) = (false, term, None);
        self.header.demoted = None;
        self.sync_records().and_then(|()| self.store()).map_err(|error| self.explain(error))
    }

    /// Makes a producer's own ring a relay's copy, durably, and forgets its consumers.
    ///
    /// A relay finds it at [`copy_dir`](Self::copy_dir). What the new origin lacks is a fork there,
    /// so [`export`](Self::export) those ops before they are rolled back. The relay serves the copy
    /// only once it has followed the new origin.
    ///
    /// # Errors
    /// If it has never held a producer, or cannot be synced.
    pub fn demote(&mut self) -> Result<(), RingError> {
        self.producer().ok_or_else(|| RingError::Missing(self.dir.clone()))?;
        (self.header.is_copy, self.header.term, self.header.superseded) = (true, 0, None);
        self.header.demoted = Some(self.head().epoch);
        (self.registry, self.header.bookmark) = (Registry::default(), None);
        self.store().map_err(|error| self.explain(error))
    }

    /// Notes that the producer has reached `position` elsewhere. Returns whether that is under a higher term.
    pub(crate) fn meet(&mut self, position: Position) -> bool {
        let is_higher = position.epoch.term > self.head().epoch.term.max(self.header.term);
        self.header.superseded = self.header.superseded.max(is_higher.then_some(position));
        is_higher
    }

    /// Fails, and makes sure that it will again, if a later origin has been met.
    pub(crate) fn check_term(&mut self) -> Result<(), Stopped> {
        let (Some(producer), Some(position)) = (self.producer().cloned(), self.header.superseded)
        else {
            return Ok(());
        };
        self.store().map_err(|error| Stopped::SyncFailed(error.into()))?;
        Err(Stopped::Superseded(Halt::new(
            producer,
            Cause::Superseded { position, head: self.head() },
        )))
    }

    /// Drops the records of a copy that lie beyond `position`, or all of them if that is not in it.
    pub(crate) fn cut(&mut self, position: Position) -> Result<(), RingError> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let end = self.contents.head.offset;
        self.contents =
            match Contents::recover(&self.header, &**disk, self.mapping.bytes_mut(), position) {
                Ok(contents) => contents,
                Err(Failure::Io(error)) => return Err(self.explain(error)),
                Err(Failure::Damaged { .. }) => {
                    unreachable!("a scan with a limit may end anywhere")
                }
            };
        if self.head() != position {
            let empty = Cursor { offset: end, position: Position::START };
            (self.header.tail, self.header.synced) = (empty, empty);
            (self.header.tail_clock, self.header.birth) = Default::default();
            self.contents = Contents::empty(&self.header, self.capacity);
        }
        let head = self.contents.head;
        if head.offset < self.header.synced.offset {
            self.header.synced = head;
        }
        self.registry.turn_back(head.position);
        // The lower synced mark goes first, or a crash would leave what looks like damage.
        let cut = self.store().and_then(|()| self.blank_head());
        cut.and_then(|()| self.header.demoted.take().map_or(Ok(()), |_| self.store()))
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

    fn store(&mut self) -> io::Result<()> {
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
