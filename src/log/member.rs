//! The writing end of a member's log, which the node's loop and the leading application share.
//!
//! The writer's lock is taken before the log's, and neither is held across a wait.

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::copier::Copier;
use super::cursor::Cursor;
use super::cut::{Cut, CutKind};
use super::member_state::MemberLogState;
use super::membership::Standing;
use super::shared::Log;
use super::state::LogState;
use super::writer::LogWriter;
use super::{AppendError, Stopped};
use crate::wire::record::Records;
use crate::wire::{Clock, Epoch, Name, Opening, Position, Progress, SetRecord};

pub(crate) struct MemberLog {
    log: Arc<Log>,
    writing: Mutex<Writing>,
}

struct Writing {
    copier: Copier,
    /// The term whose leader may append.
    open_term: Option<u32>,
}

impl MemberLog {
    pub fn new(writer: LogWriter) -> Arc<Self> {
        let log = writer.log().clone();
        let writing = Writing { copier: Copier::new(writer), open_term: None };
        Arc::new(Self { log, writing: Mutex::new(writing) })
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.log
    }

    /// The room that is kept for takeovers, which can free none. A candidate may have to fetch another
    /// member's history, and that can need a record's length more here, as laps end at different records.
    fn reserve(&self) -> usize {
        (self.log.capacity() / 8) as usize
    }

    pub fn head(&self) -> Position {
        self.writing.lock().copier.head()
    }

    pub fn released(&self) -> Position {
        self.log.lock().replicated.position
    }

    pub fn stopped(&self) -> Option<Stopped> {
        self.log.parts().gate.is_stopped().then(|| self.log.stopped()).flatten()
    }

    fn read<T>(&self, read: impl FnOnce(&MemberLogState) -> T) -> T {
        read(self.log.lock().member())
    }

    pub fn stored_record(&self) -> SetRecord {
        self.read(|member| member.stored.record.clone())
    }

    pub fn opening(&self) -> Epoch {
        self.read(|member| member.stored.opening)
    }

    pub fn standing(&self) -> Standing {
        self.read(|member| member.stored.standing)
    }

    pub fn counts_synced(&self) -> bool {
        self.log.parts().gate.counts_synced()
    }

    /// Has the header stored. A new term is a promise, for which [`Self::vouch`] waits.
    pub fn store_record(&self, record: &SetRecord) {
        self.log.change(|state| {
            state.registry.revision += 1;
            let (revision, member) = (state.registry.revision, state.member_mut());
            if member.stored.record.term != record.term || member.stored.record.version == 0 {
                member.awaited_revision = revision;
            }
            member.stored.record.clone_from(record);
        });
        self.log.parts().syncer.notify();
    }

    pub fn store_standing(&self, standing: Standing) {
        self.log.change(|state| Self::set_standing(state, standing));
        self.log.parts().syncer.notify();
    }

    fn set_standing(state: &mut LogState, standing: Standing) {
        state.registry.revision += 1;
        let (revision, member) = (state.registry.revision, state.member_mut());
        member.stored.standing = standing;
        member.awaited_revision = revision;
    }

    /// Returns the position that may be acknowledged, after noting it in the sent mark so that a loss would
    /// be found. It is `None` until the promise is stored, during a cut, and once the ring has stopped.
    pub fn vouch(&self) -> Option<Position> {
        let head = self.writing.lock().copier.writer().cursor();
        let mut state = self.log.lock();
        let awaited = state.member_mut().awaited_revision;
        let is_stored = !self.log.is_durable() || state.has_stored(awaited);
        if !is_stored || state.cut.is_some() || state.stopped.is_some() {
            return None;
        }
        let held = if self.counts_synced() { state.synced } else { head };
        let member = state.member_mut();
        member.mark(held.offset, member.stored.record.term);
        Some(held.position)
    }

    /// Releases the records up to `mark`, as far as the ring has them. A leader's own copy has to count
    /// as well. Returns the released position.
    pub fn release(&self, mark: Position, is_leader: bool) -> Position {
        let (log, mut state) = (&self.log, self.log.lock());
        let old = state.replicated;
        if state.stopped.is_some() || state.cut.is_some() {
            return old.position;
        }
        let limit = if is_leader && self.counts_synced() { state.synced.offset } else { u64::MAX };
        let index = &log.parts().index;
        let new = index.walk(old, |step| step.to.position <= mark && step.to.offset <= limit);
        if new != old {
            if is_leader {
                let member = state.member_mut();
                member.mark(new.offset, member.stored.record.term);
            }
            state.replicated = new;
            log.parts().gate.set_replicated(new.offset);
            if state.wanted_tail > state.tail.offset {
                log.notify_syncer();
            }
            drop(state);
            log.changed().notify_all();
            if new.position.epoch == old.position.epoch {
                log.notifier().notify();
            } else {
                log.notify_loop();
            }
        }
        new.position
    }

    /// Has the loop notified of the next append.
    pub fn watch_appends(&self) {
        self.log.arm_append_bell();
    }

    /// Copies another member's records for as long as there is room. Returns the new head.
    pub fn copy(&self, records: Records<'_>, is_takeover: bool) -> (Position, Option<AppendError>) {
        let copier = &mut self.writing.lock().copier;
        let reserve = if is_takeover { 0 } else { self.reserve() };
        copier.writer_mut().set_limits(reserve, usize::MAX);
        let error = copier.copy(records).err();
        (copier.head(), error)
    }

    /// Writes the epoch record of a new leader, unless the ring is full.
    pub fn open_epoch(&self, term: u32, now_us: u64) -> Option<Opening> {
        let copier = &mut self.writing.lock().copier;
        let parent = copier.head();
        let opening = Opening { epoch: Epoch { term, ..parent.epoch.next(now_us) }, parent };
        copier.writer_mut().set_limits(0, usize::MAX);
        copier.enter(opening);
        (copier.head() != parent).then_some(opening)
    }

    /// Lets the application append in the term that `opening` began, or with `None` ends that.
    pub fn set_leadership(&self, opening: Option<Opening>) {
        let mut writing = self.writing.lock();
        writing.open_term = opening.map(|opening| opening.epoch.term);
        // What a record leaves of the reserve is for the epoch records of takeovers.
        let max_len = self.reserve() - (self.reserve() / 2).min(16 << 10);
        writing.copier.writer_mut().set_limits(self.reserve(), max_len);
        let leadership = opening.map(|opening| (opening.epoch.term, opening.parent.seq));
        self.log.change(|state| state.member_mut().leadership = leadership);
        self.log.leadership_changed().notify_all();
        self.log.notify_loop();
    }

    /// Notes whether it keeps up with the leader of `term`, or is that.
    pub fn set_current(&self, keeps_up: bool, term: u32) {
        let mut state = self.log.lock();
        let is_current = keeps_up && state.replicated.position.epoch.term == term;
        if std::mem::replace(&mut state.member_mut().is_current, is_current) != is_current {
            drop(state);
            self.log.notify_loop();
        }
    }

    pub fn confirm_round(&self, round: u64) {
        self.log.lock().member_mut().confirmed_round = round;
        self.log.changed().notify_all();
    }

    /// The writer, if the leader of `term` may append now. No append through it may wait.
    #[inline]
    pub fn writer(&self, term: u32) -> Option<MappedMutexGuard<'_, LogWriter>> {
        let writing = self.writing.lock();
        let is_open = writing.open_term == Some(term);
        is_open.then(|| MutexGuard::map(writing, |writing| writing.copier.writer_mut()))
    }

    /// Begins to drop the records beyond `last`. Returns `false` if any of them is released, which only
    /// a history that an operator has forced can ask for.
    pub fn begin_rewind(&self, last: Position) -> bool {
        self.log.change(|state| {
            let index = &self.log.parts().index;
            let head = index.walk(state.replicated, |step| step.to.position <= last);
            let is_possible = state.replicated.position <= last;
            if is_possible {
                self.begin_cut(state, head, CutKind::Rewind(index.head() - head.offset));
            }
            is_possible
        })
    }

    /// Begins to drop every record, and to go on from `position`, before which the ops depend on `clock`.
    pub fn begin_restart(&self, position: Position, clock: Clock) {
        let old = self.writing.lock().copier.writer().cursor();
        let offset = (old.offset + 1).next_multiple_of(self.log.capacity());
        self.log.change(|state| {
            if position < old.position {
                Self::set_standing(state, Standing::InDoubt);
            }
            self.begin_cut(state, Cursor { offset, position }, CutKind::Restart(clock));
        });
    }

    fn begin_cut(&self, state: &mut LogState, head: Cursor, kind: CutKind) {
        state.cut = Some(Cut { head, kind, is_stored: !self.log.is_durable() });
        self.log.parts().syncer.notify();
    }

    /// Finishes a cut if the syncer has done its part, and nobody holds a lease on the ring.
    pub fn poll_cut(&self) -> CutProgress {
        let copier = &mut self.writing.lock().copier;
        let mut state = self.log.lock();
        let Some(Cut { head, kind, is_stored }) = state.cut.clone() else {
            return CutProgress::None;
        };
        if !is_stored {
            return CutProgress::Storing;
        }
        let has_moved = match &kind {
            CutKind::Rewind(_) => copier.rewind(head),
            CutKind::Restart(clock) => copier.restart(head, clock.clone()),
        };
        if !has_moved {
            return CutProgress::Leased;
        }
        match kind {
            CutKind::Rewind(len) => {
                state.synced = std::cmp::min_by_key(state.synced, head, |it| it.offset);
                state.openings.retain(|opening| opening.start() <= head.position);
                state.member_mut().stored.cut_len += len;
            }
            CutKind::Restart(_) => {
                state.tail = head;
                state.synced = head;
                state.replicated = head;
                state.reusable = head.offset;
                state.birth = Epoch::default();
                state.openings.clear();
            }
        }
        let gate = &self.log.parts().gate;
        gate.set_synced(state.synced.offset, state.synced.position);
        gate.set_replicated(state.replicated.offset);
        state.wanted_tail = 0;
        state.cut = None;
        drop(state);
        self.log.notify_loop();
        self.log.notify_syncer();
        CutProgress::None
    }

    /// Notes how far consumers have got at another member, if they do not report here themselves.
    pub fn note_served_elsewhere(&self, consumers: &[(Name, Position)]) {
        self.log.change(|state| {
            for (name, durable) in consumers {
                let known = state.registry.consumers.get(name);
                if known.is_some_and(|known| !known.is_linked && known.progress.durable < *durable)
                {
                    state.registry.report(name, Progress::at(*durable), None);
                }
            }
        });
    }

    /// Stops keeping ops for the consumers that ran on a member which has been removed.
    pub fn forget_consumers_on(&self, member: &Name) {
        let consumers = self.log.read_registry(|it| Vec::from_iter(it.consumers.keys().cloned()));
        let suffix = format!("@{member}");
        for consumer in consumers.iter().filter(|consumer| consumer.ends_with(&suffix)) {
            self.log.forget(consumer);
        }
    }
}

/// The name under which a set registers a consumer that runs on one of its members.
pub(crate) fn name_on_member(consumer: &Name, member: &Name) -> Name {
    Name::new(&format!("{consumer}@{member}")).unwrap_or_else(|_| consumer.clone())
}

/// What a cut waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CutProgress {
    /// No cut is under way.
    None,
    /// The syncer, which notifies the loop.
    Storing,
    /// The end of a lease, which notifies nobody.
    Leased,
}
