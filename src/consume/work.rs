//! The work that runs outside the schedule's lock: the application's code.

use std::any::Any;
use std::marker::PhantomData;

use super::group::Changes;
use super::track::Entry;
use super::{Batch, Checkpoint, Fault, Group, OnFork, Piece, Sink};
use crate::base::fault::{Transient, guarded};
use crate::base::time::Now;
use crate::wire::{Filter, Opening};

/// An application's `prepare`, with the type of its values erased.
pub(super) type Prepare = Box<dyn Fn(&Batch) -> Result<Box<dyn Any + Send>, Fault> + Send + Sync>;

/// A sink, with room for the group that it is given. It travels with its lane's work.
pub(crate) struct Kit {
    sink: Box<dyn AnySink>,
    pub(super) entries: Vec<Entry>,
    pub(super) changes: Changes,
}

/// What a lane's sink is to do.
pub(crate) enum Duty {
    Load,
    Commit,
    /// With the fault for which the record is parked.
    Park(String),
    Restore,
    /// Moves one position off a branch that has lost, to where the opening starts.
    Resolve(OnFork, Opening),
    Sync,
    CountParked,
    Close,
}

/// What a sink's method has failed with.
pub(crate) struct Failure {
    pub text: String,
    pub is_transient: bool,
}

pub(crate) enum Work {
    Prepare { track: usize, batch: Batch },
    Lane { lane: usize, kit: Box<Kit>, duty: Duty },
}

pub(crate) enum Outcome {
    Prepared {
        track: usize,
        batch: Batch,
        result: Result<Box<dyn Any + Send>, String>,
    },
    /// A load gives a checkpoint, and so does a sync that may have fallen short.
    Done {
        lane: usize,
        kit: Box<Kit>,
        duty: Duty,
        result: Result<Option<Checkpoint>, Failure>,
        ended: Now,
    },
    Counted {
        lane: usize,
        kit: Box<Kit>,
        parked: Result<Option<u64>, String>,
    },
    Closed {
        lane: usize,
    },
}

impl Work {
    pub(super) fn run(self, prepare: Option<&Prepare>) -> Outcome {
        match self {
            Self::Prepare { track, batch } => {
                let prepare = prepare.expect("only a consumer that prepares has raw batches");
                Outcome::Prepared { track, result: guarded(|| prepare(&batch)), batch }
            }
            Self::Lane { lane, mut kit, duty: Duty::Close } => {
                let _ = guarded(move || kit.sink.perform(&Duty::Close, &mut [], &kit.changes));
                Outcome::Closed { lane }
            }
            Self::Lane { lane, mut kit, duty: Duty::CountParked } => {
                let parked = guarded(|| kit.sink.count_parked());
                Outcome::Counted { lane, kit, parked }
            }
            Self::Lane { lane, mut kit, duty } => {
                let mut is_transient = false;
                let result = guarded(|| {
                    let result = kit.sink.perform(&duty, &mut kit.entries, &kit.changes);
                    result.inspect_err(|fault| is_transient = fault.is::<Transient>())
                });
                let result = result.map_err(|text| Failure { text, is_transient });
                Outcome::Done { lane, kit, duty, result, ended: Now::read() }
            }
        }
    }
}

impl Kit {
    pub(super) fn new<T: 'static>(sink: impl Sink<T>, filter: &Filter) -> Self {
        Self::with(Box::new(Typed(sink, PhantomData)), filter)
    }

    /// A failure here is left for the sink's next duty to find.
    pub(super) fn count_parked(&mut self) -> Option<u64> {
        guarded(|| self.sink.count_parked()).unwrap_or(Some(0))
    }

    pub(super) fn with(sink: Box<dyn AnySink>, filter: &Filter) -> Self {
        Self {
            sink,
            entries: Vec::new(),
            changes: Changes { filter: filter.clone(), ..Changes::default() },
        }
    }
}

pub(super) trait AnySink: Send {
    fn perform(
        &mut self,
        duty: &Duty,
        entries: &mut [Entry],
        changes: &Changes,
    ) -> Result<Option<Checkpoint>, Fault>;

    fn count_parked(&mut self) -> Result<Option<u64>, Fault> {
        Ok(None)
    }
}

struct Typed<S, T>(S, PhantomData<fn(T)>);

impl<S: Sink<T>, T> AnySink for Typed<S, T> {
    fn perform(
        &mut self,
        duty: &Duty,
        entries: &mut [Entry],
        changes: &Changes,
    ) -> Result<Option<Checkpoint>, Fault> {
        match duty {
            Duty::Load => return self.0.load().map(Some),
            Duty::Resolve(OnFork::RollBack, _) => self.0.rollback(Group::new(entries, changes))?,
            Duty::Commit | Duty::Resolve(..) => self.0.commit(Group::new(entries, changes))?,
            Duty::Park(fault) => self.0.park(Group::new(entries, changes), fault)?,
            Duty::Restore => {
                let batch = &entries[0].batch;
                let body = batch.records().next().and_then(|piece| piece.body.split_first_chunk());
                let (offset, bytes) =
                    body.expect("a piece has been checked to begin with its offset");
                let end = (batch.to() > batch.from()).then(|| Group::new(&mut [], changes));
                self.0.restore(Piece {
                    producer: batch.producer(),
                    offset: u64::from_le_bytes(*offset),
                    bytes,
                    end,
                })?;
            }
            Duty::Sync => return self.0.sync().map(|()| self.0.synced()),
            Duty::CountParked | Duty::Close => {}
        }
        Ok(None)
    }

    fn count_parked(&mut self) -> Result<Option<u64>, Fault> {
        self.0.count_parked()
    }
}
