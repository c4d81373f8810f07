//! The work that runs outside the schedule's lock: the application's code.

use std::any::Any;
use std::marker::PhantomData;

use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::group::{Changes, Group};
use super::policy::OnFork;
use super::queue::{QueuedBatch, TrackId};
use super::sink::{Piece, Sink};
use crate::base::fault::{Failure, Fault, guarded};
use crate::base::time::Now;
use crate::wire::{Filter, Opening};

/// An application's `prepare`, with the type of its values erased.
pub(super) type Prepare = Box<dyn Fn(&Batch) -> Result<Box<dyn Any + Send>, Fault> + Send + Sync>;

pub(super) enum Work {
    Prepare {
        track: TrackId,
        batch: Batch,
    },
    Call {
        lane: usize,
        sink: Box<LaneSink>,
        call: SinkCall,
    },
    /// Drops the sink.
    Close {
        lane: usize,
        sink: Box<LaneSink>,
    },
}

pub(super) enum Outcome {
    Prepared {
        track: TrackId,
        batch: Batch,
        result: Result<Box<dyn Any + Send>, Failure>,
    },
    Called {
        lane: usize,
        sink: Box<LaneSink>,
        call: SinkCall,
        result: Result<Reply, Failure>,
        ended: Now,
    },
    Closed {
        lane: usize,
    },
}

pub(super) enum SinkCall {
    Load,
    Commit,
    /// With the failure for which the record is parked.
    Park(Failure),
    Restore,
    /// Moves one position to where the opening starts.
    Jump(OnFork, Opening),
    /// The group's advances name the producers that have unsynced commits.
    Sync,
    CountParked,
}

pub(super) enum Reply {
    Stored,
    Loaded(Box<Checkpoint>),
    /// With how far the sync went, if that may be short of the commits.
    Synced(Option<Box<Checkpoint>>),
    Counted(Option<u64>),
}

/// A sink, with room for the group that it is given. It moves to the worker for each call.
pub(super) struct LaneSink {
    sink: Box<dyn AnySink>,
    pub batches: Vec<QueuedBatch>,
    pub changes: Changes,
}

/// An application's sink with its type erased, or a relay's copies.
pub(super) trait AnySink: Send {
    /// A relay takes the producers whose copies stay open out of `changes.forgotten`.
    fn call(
        &mut self,
        call: &SinkCall,
        batches: &mut [QueuedBatch],
        changes: &mut Changes,
    ) -> Result<Reply, Fault>;
}

impl Work {
    /// The lane whose sink it holds.
    pub fn lane(&self) -> Option<usize> {
        match *self {
            Self::Prepare { .. } => None,
            Self::Call { lane, .. } | Self::Close { lane, .. } => Some(lane),
        }
    }

    pub fn run(self, prepare: Option<&Prepare>) -> Outcome {
        match self {
            Self::Prepare { track, batch } => {
                let prepare =
                    prepare.expect("only a consumer that prepares has unprepared batches");
                Outcome::Prepared { track, result: guarded(|| prepare(&batch)), batch }
            }
            Self::Call { lane, mut sink, call } => {
                let result = sink.call(&call);
                Outcome::Called { lane, sink, call, result, ended: Now::read() }
            }
            Self::Close { lane, sink } => {
                let _ = guarded(move || {
                    drop(sink);
                    Ok(())
                });
                Outcome::Closed { lane }
            }
        }
    }
}

impl LaneSink {
    pub fn new(sink: Box<dyn AnySink>, filter: &Filter) -> Self {
        Self {
            sink,
            batches: Vec::new(),
            changes: Changes { filter: filter.clone(), ..Changes::default() },
        }
    }

    pub fn call(&mut self, call: &SinkCall) -> Result<Reply, Failure> {
        guarded(|| self.sink.call(call, &mut self.batches, &mut self.changes))
    }
}

pub(super) fn erase<T: 'static>(sink: impl Sink<T>) -> Box<dyn AnySink> {
    Box::new(Typed(sink, PhantomData))
}

struct Typed<S, T>(S, PhantomData<fn(T)>);

impl<S: Sink<T>, T> AnySink for Typed<S, T> {
    fn call(
        &mut self,
        call: &SinkCall,
        batches: &mut [QueuedBatch],
        changes: &mut Changes,
    ) -> Result<Reply, Fault> {
        let sink = &mut self.0;
        match call {
            SinkCall::Load => return sink.load().map(|stored| Reply::Loaded(stored.into())),
            SinkCall::Sync => {
                return sink.sync().map(|()| Reply::Synced(sink.synced().map(Box::new)));
            }
            SinkCall::CountParked => return sink.count_parked().map(Reply::Counted),
            SinkCall::Jump(OnFork::RollBack, _) => sink.rollback(Group::new(batches, changes))?,
            SinkCall::Commit | SinkCall::Jump(..) => sink.commit(Group::new(batches, changes))?,
            SinkCall::Park(failure) => {
                sink.park(Group::new(batches, changes), &failure.to_string())?
            }
            SinkCall::Restore => sink.restore(piece_of(&batches[0].batch, changes))?,
        }
        Ok(Reply::Stored)
    }
}

fn piece_of<'a>(batch: &'a Batch, changes: &'a Changes) -> Piece<'a> {
    let body = batch.records().next().and_then(|piece| piece.body.split_first_chunk());
    let (offset, bytes) = body.expect("a piece has been checked to begin with its offset");
    let end = (batch.to() > batch.from()).then(|| Group::new(&mut [], changes));
    Piece { producer: batch.producer(), offset: u64::from_le_bytes(*offset), bytes, end }
}
