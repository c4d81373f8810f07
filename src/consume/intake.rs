//! The sink by which the leader of a replica set takes in its writers' ops, exactly once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::group::{Advance, Changes};
use super::input_positions::InputPositions;
use super::policy::OnFork;
use super::queue::{QueuedBatch, Stage};
use super::work::{AnySink, Reply, SinkCall};
use crate::base::fault::Fault;
use crate::log::{AppendError, LogWriter, MemberLog};
use crate::wire::record::Record;
use crate::wire::{Clock, Fate, Field, MAX_CLOCK, Name, Oversize, Patterns, Position, Seq};

pub(super) struct Intake {
    log: Arc<MemberLog>,
    term: u32,
    writers: Patterns,
    inputs: InputPositions,
    /// The set's clock, as of the last record that this sink appended.
    clock: Clock,
    /// The dependencies that the next record has to add to that.
    owed: Clock,
    taken: Checkpoint,
    /// The writers' positions as of the released ops.
    released: Checkpoint,
    /// Once this op of the set is released, this writer has reached this position.
    unreleased: VecDeque<(Seq, Name, Position)>,
}

impl Intake {
    /// All the ops of earlier terms are released by now, and no other op of this term is a writer's.
    pub fn open(log: Arc<MemberLog>, term: u32, writers: Patterns) -> Result<Self, Fault> {
        let inputs = InputPositions::new(log.stored_record().id);
        let clock = log.writer(term).ok_or("the member no longer leads")?.clock();
        let taken = Checkpoint { positions: inputs.read(&clock)?, ..Checkpoint::default() };
        Ok(Self {
            log,
            term,
            writers,
            inputs,
            clock,
            owed: Clock::default(),
            released: taken.clone(),
            taken,
            unreleased: VecDeque::new(),
        })
    }

    pub fn taken(&self) -> Checkpoint {
        self.taken.clone()
    }

    /// A batch that finds the ring full, or the term over, is deferred with all that may depend on it.
    fn commit(&mut self, batches: &mut [QueuedBatch], changes: &Changes) -> Result<(), Fault> {
        let mut is_blocked = false;
        for QueuedBatch { batch, stage, needs, .. } in &mut *batches {
            self.owe(&needs.clock);
            is_blocked = is_blocked || !self.take(batch)?;
            if is_blocked {
                batch.drop_through(self.taken.position(batch.producer()));
                *stage = Stage::Deferred;
            }
        }
        if batches.is_empty() {
            self.jump(changes);
        }
        changes
            .forgotten
            .iter()
            .for_each(|writer| self.taken.positions.retain(|name, _| name != writer));
        Ok(())
    }

    /// Moves past ops that an operator has skipped. Only the writer's next op stores that, so after a
    /// takeover before then the operator is asked again.
    fn jump(&mut self, changes: &Changes) {
        for Advance { producer, to, .. } in &changes.advances {
            if to.seq != self.taken.position(producer).seq {
                self.unreleased.push_back((self.log.head().seq, producer.clone(), *to));
            }
            self.taken.positions.set(producer, *to);
        }
    }

    /// Passes on the dependencies of a writer's op. Those on other writers are met by the set's own order.
    fn owe(&mut self, causes: &Clock) {
        for (producer, position) in causes.iter() {
            let is_inside = self.writers.matches(producer) || producer == self.log.log().producer();
            if !is_inside && position.seq > Seq(0) && position > self.clock.get(producer) {
                self.owed.raise(producer, position);
            }
        }
    }

    /// Returns whether all of the batch is in the ring.
    fn take(&mut self, batch: &Batch) -> Result<bool, Fault> {
        let (log, names) = (self.log.clone(), self.inputs.names(batch.producer())?);
        let Some(mut writer) = log.writer(self.term) else { return Ok(false) };
        let (mut outcome, mut encoded, mut stored) = (Ok(()), Vec::new(), None);
        for record in batch.records() {
            if record.has_ops() {
                outcome = self.append(&record, &names, &mut writer, &mut encoded);
                if outcome.is_err() {
                    break;
                }
                stored = Some(record.after);
            }
            self.taken.positions.set(batch.name(), record.after);
        }
        self.unreleased.extend(stored.map(|stored| (writer.seq(), batch.name().clone(), stored)));
        match outcome {
            Err(AppendError::Full) => Ok(false),
            outcome => outcome.map(|()| true).map_err(Into::into),
        }
    }

    fn append(
        &mut self,
        record: &Record<'_>,
        names: &[Name; 2],
        writer: &mut LogWriter,
        encoded: &mut Vec<u8>,
    ) -> Result<(), AppendError> {
        let mut changed = self.owed.clone();
        InputPositions::raise(names, record.after, &self.clock, &mut changed);
        Oversize::check("clock", self.clock.encoded_len() + changed.encoded_len(), MAX_CLOCK)?;
        encoded.clear();
        changed.put(encoded);
        let ops = (record.after.seq.0 - record.before.seq.0) as u32;
        writer.append(record.kind, encoded, record.body.len(), Some(Duration::ZERO), |body| {
            body.copy_from_slice(record.body);
            Ok((body.len(), ops))
        })?;
        self.clock.merge(&changed);
        self.owed.clear();
        Ok(())
    }

    /// A writer's new epoch is not durable until an op has stored it. Otherwise the writer could free its
    /// epoch record, while the next leader still asks for what follows the old position.
    fn released(&mut self) -> Checkpoint {
        let state = self.log.log().lock();
        let is_kept =
            |(seq, ..): &mut (Seq, Name, Position)| state.fate(self.term, *seq) == Fate::Kept;
        while let Some((_, writer, position)) = self.unreleased.pop_front_if(is_kept) {
            self.released.positions.set(&writer, position);
        }
        self.released.clone()
    }
}

impl AnySink for Intake {
    fn call(
        &mut self,
        call: &SinkCall,
        batches: &mut [QueuedBatch],
        changes: &mut Changes,
    ) -> Result<Reply, Fault> {
        match call {
            SinkCall::Load => return Ok(Reply::Loaded(self.taken().into())),
            SinkCall::Sync => return Ok(Reply::Synced(Some(self.released().into()))),
            SinkCall::CountParked => return Ok(Reply::Counted(None)),
            SinkCall::Commit => self.commit(batches, changes)?,
            SinkCall::Jump(OnFork::RollBack, _) | SinkCall::Park(_) | SinkCall::Restore => {
                return Err(
                    "a replica set cannot take back a writer's ops: keep them, and continue".into(),
                );
            }
            SinkCall::Jump(..) => self.jump(changes),
        }
        Ok(Reply::Stored)
    }
}
