//! Turns a recovered ring into one that is shared by a writer, a syncer and the loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::log::{Log, State};
use super::release::Mode;
use super::witness::{self, Witness};
use super::{Ring, RingError, Syncer, Writer};
use crate::base::doorbell::Doorbell;
use crate::base::patience::Changed;
use crate::base::time::Now;
use crate::wire::{Asked, Epoch, Name, Opening, Position};

impl Ring {
    /// Whether it can serve as this producer's own ring, or as a copy of it.
    pub(crate) fn check(&self, producer: &Name, is_copy: bool) -> Result<(), RingError> {
        match &self.header.producer {
            Some(owner) if owner != producer => Err(RingError::OtherProducer {
                owner: owner.to_string(),
                wanted: producer.to_string(),
            }),
            Some(_) if self.header.is_copy != is_copy => {
                Err(RingError::OtherRole(producer.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// Opens a new epoch, unless it is a copy. Nothing is released until a ring on disk has been
    /// flushed by its syncer, which sleeps on `syncer_bell`.
    pub(crate) fn start(
        self,
        producer: Name,
        is_copy: bool,
        loop_bell: Arc<Doorbell>,
        syncer_bell: Doorbell,
        now: Now,
    ) -> Result<(Writer, Option<Syncer>), RingError> {
        self.check(&producer, is_copy)?;
        let Self {
            dir: ring_dir,
            mapping,
            disk,
            header,
            contents,
            mut registry,
            policy,
            snapshots,
            mode,
            is_sourced,
            witnesses,
            ..
        } = self;
        let (index, mut openings, head) = (contents.index, contents.openings, contents.head);
        let (last, mode) = (head.position.epoch, if is_copy { Mode::default() } else { mode });
        let opening = (!is_copy).then(|| Opening {
            epoch: Epoch { term: last.term.max(header.term), ..last.next(now.wall_us) },
            parent: head.position,
        });
        let mut witness = None;
        if let Some(opening) = opening {
            openings.push(opening);
            registry.turn_back(head.position);
            if let Some(dir) = &witnesses {
                witness::remove(dir, &producer, last);
                witness = mode
                    .is_early
                    .then(|| Witness::create(dir, &producer, opening.epoch, &ring_dir))
                    .flatten();
            }
        }

        let (pen, map) = mapping.share(index.tail.offset..head.offset);
        let first = openings.first().filter(|first| first.parent == Position::START);
        let state = State {
            birth: first.map_or(header.birth, |first| first.epoch),
            policy,
            evicted: Vec::new(),
            wants_leases_back: false,
            reusable: index.tail.offset,
            replicated: index.tail,
            index,
            openings,
            registry,
            stored_revision: 0,
            wanted: 0,
            // What the header does not vouch for is written again: it may have been read from a
            // cache that a failed sync left marked as clean.
            synced: header.synced,
            sent: head.position,
            witness,
            fetches: Vec::new(),
            asked: Asked::default(),
            stopped: None,
            bookmark: header.bookmark.clone().map(|bookmark| bookmark.reopened(head.position)),
            input_stall: None,
        };
        let syncer_bell = (disk.is_some() || is_sourced).then(|| Arc::new(syncer_bell));
        let answers = Arc::new(AtomicU64::new(0));
        let (count, bells) = (answers.clone(), [Some(loop_bell.clone()), syncer_bell.clone()]);
        let append_bell = Doorbell::new(move || {
            count.fetch_add(1, Ordering::Release);
            bells.iter().flatten().for_each(|bell| bell.ring());
        });
        let log = Arc::new(Log {
            producer,
            is_copy,
            is_sourced,
            demoted: header.demoted.filter(|&epoch| last <= epoch),
            snapshots,
            mode,
            map,
            state: Mutex::new(state),
            changed: Changed::default(),
            synced: AtomicU64::new(header.synced.offset),
            has_opened: AtomicBool::new(false),
            replicated: AtomicU64::new(u64::MAX),
            stopped: AtomicBool::new(false),
            news: AtomicU64::new(0),
            loop_bell,
            append_bell: Arc::new(append_bell),
            answers,
            syncer_bell,
        });
        let writer = Writer::open(log.clone(), pen, head.position, opening.filter(|_| !is_sourced));
        // So recovery stays owed until the epoch record is synced, with all that was taken back.
        log.change_registry(|state| state.registry.cap_holds(writer.position()));
        Ok((writer, disk.map(|disk| Syncer::new(log, disk, header))))
    }
}
