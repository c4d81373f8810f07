//! The receiving end of a stream of records between two members.

use std::collections::VecDeque;

use super::feed::WINDOW;
use crate::base::buffer::Chunk;
use crate::error::{LinkError, SetProblem};
use crate::log::{AppendError, CutProgress, MemberLog, Standing};
use crate::proto::batch::CheckedBatch;
use crate::proto::peer::StreamId;
use crate::proto::roster;
use crate::wire::record::{Kind, Records};
use crate::wire::{Ack, Clock, FrameHeader, MAX_CLOCK, Mark, Name, Position, Roster, RosterEntry};

pub(super) struct Fetch {
    pub id: StreamId,
    /// Whether the records come from the term's leader, or to a candidate from a member that has more.
    is_from_leader: bool,
    /// Where the next batch begins.
    expected: Position,
    /// The batches for which the ring has had no room yet, and the sum of their charges.
    backlog: VecDeque<CheckedBatch>,
    charged: usize,
    /// It comes once the other member has found this one's head on its history.
    mark: Option<Mark>,
    released: Position,
    is_cutting: bool,
    is_intact: bool,
    told: Option<Ack>,
    copied: Position,
    roster: Roster,
    /// Why the first batch of the backlog could not be copied.
    obstacle: Option<AppendError>,
}

impl Fetch {
    pub fn new(id: StreamId, is_from_leader: bool, log: &MemberLog) -> Self {
        let head = log.head();
        Self {
            id,
            is_from_leader,
            expected: head,
            backlog: VecDeque::new(),
            charged: 0,
            mark: None,
            released: Position::START,
            is_cutting: false,
            is_intact: log.standing() == Standing::Intact,
            told: None,
            copied: head,
            roster: Roster::new(),
            obstacle: None,
        }
    }

    /// Whether it only copies and acknowledges, and so needs no more than [`Self::poll`].
    pub fn is_steady(&self) -> bool {
        self.obstacle.is_none() && self.told.is_some_and(|ack| ack.held.is_some())
    }

    /// Whether it has released all that the other member had when this fetch began.
    pub fn has_caught_up(&self) -> bool {
        self.mark.is_some_and(|mark| self.released >= mark.released.min(mark.goal))
    }

    pub fn is_blocked(&self) -> bool {
        self.obstacle.is_some()
    }

    /// Why it is blocked. A full ring is worth telling only once that `has_lasted`.
    pub fn problem(&self, has_lasted: bool) -> Option<SetProblem> {
        let reason = match self.obstacle.as_ref()? {
            AppendError::Full if !has_lasted => return None,
            AppendError::Full => "its ring is full. Run or forget the consumers that pin it, or make it as large as the leader's".into(),
            error => error.to_string(),
        };
        Some(SetProblem::new(format!("this member cannot copy the leader's ops: {reason}")))
    }

    /// The consumers that have got further here than the leader knows, as they may have no link with it.
    pub fn take_served(&mut self, log: &MemberLog) -> Vec<(Name, Position)> {
        /// So many of the longest entries fit a control message.
        const MAX_SERVED: usize = 128;
        log.log().read_registry(|registry| {
            let ahead = self.roster.iter_mut().filter_map(|(name, entry)| {
                let known = registry.consumers.get(name).filter(|known| known.is_linked)?;
                (known.progress.durable > entry.durable).then(|| {
                    entry.durable = known.progress.durable;
                    (name.clone(), entry.durable)
                })
            });
            ahead.take(MAX_SERVED).collect()
        })
    }

    /// Refuses a batch by its header, before any memory is reserved for it.
    pub fn check_room(&self, header: &FrameHeader) -> Result<(), LinkError> {
        if self.charged >= WINDOW {
            return Err(LinkError::Violation("it sent more than its window"));
        }
        CheckedBatch::check_len(header)
    }

    /// A batch that comes before the first mark is a skip mark, from which the ring is to begin anew.
    pub fn handle_batch(
        &mut self,
        header: &FrameHeader,
        body: Chunk,
        log: &MemberLog,
    ) -> Result<(), LinkError> {
        let batch = CheckedBatch::new(header, body, self.mark.map(|_| self.expected))?;
        self.expected = batch.to;
        if self.mark.is_some() {
            self.charged += batch.charge;
            self.backlog.push_back(batch);
            return Ok(());
        }
        let skip = Records::new(&batch.records, batch.from).next().filter(|first| {
            first.kind == Kind::Skip && first.clock.len() < MAX_CLOCK && !self.is_cutting
        });
        let mut clock = Clock::default();
        clock.fold(skip.ok_or(LinkError::Violation("it sent a batch out of order"))?.clock);
        log.begin_restart(batch.to, clock);
        self.copied = batch.to;
        self.is_cutting = true;
        self.is_intact = log.standing() == Standing::Intact;
        Ok(())
    }

    pub fn handle_mark(&mut self, mark: Mark) {
        self.mark = Some(mark);
    }

    pub fn handle_roster(
        &mut self,
        changes: Vec<(Name, Option<RosterEntry>)>,
        is_last: bool,
        log: &MemberLog,
    ) -> Result<(), LinkError> {
        roster::apply_changes(&mut self.roster, changes)?;
        if is_last {
            log.log().inherit(&self.roster);
        }
        Ok(())
    }

    /// Copies what there is room for, and releases what may be. Returns an acknowledgement, if it would
    /// say anything new.
    pub fn poll(&mut self, log: &MemberLog, is_takeover: bool) -> Option<Ack> {
        let mark = self.mark?;
        self.is_cutting = self.is_cutting && log.poll_cut() != CutProgress::None;
        if self.is_cutting {
            return None;
        }
        self.copy(log, is_takeover);
        if self.released < mark.released.min(self.copied) {
            self.released = log.release(mark.released, false);
        }
        let mut held = log.vouch();
        if !self.is_intact && self.is_from_leader && held >= Some(mark.goal) {
            log.store_standing(Standing::Intact);
            self.is_intact = true;
            held = log.vouch();
        }
        let held = held.filter(|_| self.is_intact);
        let ack = Ack { copied: self.copied, held, round: mark.round };
        (self.told.replace(ack) != Some(ack)).then_some(ack)
    }

    fn copy(&mut self, log: &MemberLog, is_takeover: bool) {
        while let Some(batch) = self.backlog.front() {
            (self.copied, self.obstacle) =
                log.copy(Records::new(&batch.records, batch.from), is_takeover);
            if self.obstacle.is_some() {
                return;
            }
            self.charged -= batch.charge;
            self.backlog.pop_front();
        }
    }
}
