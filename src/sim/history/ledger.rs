//! Knows which op each position names, from nothing but what the application did; and a store that
//! is checked against that.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Checkpoint, Epoch, Fault, Group, Position, Seq, Sink};

#[derive(Default)]
pub struct Ledger {
    /// The epoch that each one followed.
    parents: BTreeMap<Epoch, Epoch>,
    /// Every op ever appended has a number of its own, which is in its payload.
    ids: BTreeMap<Position, u64>,
    pub stores: Vec<Store>,
    pub rng: fastrand::Rng,
    /// In a hundred calls of a sink, how many fail.
    pub failure_rate: u32,
}

/// What a consumer has committed, and what of that is synced.
#[derive(Default)]
pub struct Store {
    pub committed: Contents,
    pub synced: Contents,
}

#[derive(Clone, Default)]
pub struct Contents {
    /// The ops of the branch that it is on.
    pub path: Vec<u64>,
    checkpoint: Checkpoint,
}

impl Ledger {
    pub fn opened(&mut self, epoch: Epoch, parent: Epoch) {
        assert!(self.parents.insert(epoch, parent).is_none(), "epoch {epoch} is opened twice");
    }

    pub fn next_id(&self) -> u64 {
        self.ids.len() as u64
    }

    pub fn appended(&mut self, position: Position) {
        assert!(self.ids.insert(position, self.next_id()).is_none(), "{position} names two ops");
    }

    /// The op with that seq, in that epoch or in one that it descends from.
    fn id(&self, position: Position) -> u64 {
        let parent = || Position { epoch: self.parents[&position.epoch], ..position };
        self.ids.get(&position).copied().unwrap_or_else(|| self.id(parent()))
    }

    pub fn descends(&self, epoch: Epoch, ancestor: Epoch) -> bool {
        epoch == ancestor
            || self.parents.get(&epoch).is_some_and(|&parent| self.descends(parent, ancestor))
    }

    /// The ops that lead to a position.
    pub fn path(&self, end: Position) -> Vec<u64> {
        (1..=end.seq.0).map(|seq| self.id(Position { seq: Seq(seq), ..end })).collect()
    }

    fn fails(&mut self) -> Result<(), Fault> {
        if self.rng.u32(..100) < self.failure_rate {
            Err("the store is unwell".into())
        } else {
            Ok(())
        }
    }
}

pub struct PathSink {
    pub consumer: usize,
    pub ledger: Arc<Mutex<Ledger>>,
}

impl Sink for PathSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        let ledger = &mut *self.ledger.lock();
        ledger.fails().map(|()| ledger.stores[self.consumer].committed.checkpoint.clone())
    }

    /// Whatever a commit does, the store must end up with just the ops that lead to its position.
    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let ledger = &mut *self.ledger.lock();
        let (mut contents, advance) =
            (ledger.stores[self.consumer].committed.clone(), &group.advances()[0]);
        assert_eq!(
            advance.from(),
            contents.checkpoint.position("p"),
            "a commit begins where the store is not"
        );
        if group.batches().next().is_none() {
            contents.path.truncate(advance.to().seq.0 as usize);
        }
        for batch in group.batches() {
            // A store that was emptied begins at the earliest op there is.
            if batch.from() == Position::START {
                let before_first = batch
                    .ops()
                    .next()
                    .map(|op| Position { seq: Seq(op.seq().0 - 1), ..op.position() });
                contents.path = ledger.path(before_first.unwrap_or(batch.to()));
            }
            contents.path.extend(
                batch.ops().map(|op| u64::from_le_bytes(*op.payload().first_chunk().unwrap())),
            );
        }
        assert!(
            contents.path == ledger.path(advance.to()),
            "c{} has mixed two histories at {}",
            self.consumer,
            advance.to()
        );
        ledger.fails()?;
        contents.checkpoint.apply(&group);
        ledger.stores[self.consumer].committed = contents;
        ledger.fails()
    }

    fn sync(&mut self) -> Result<(), Fault> {
        let ledger = &mut *self.ledger.lock();
        let (outcome, store) = (ledger.fails(), &mut ledger.stores[self.consumer]);
        match outcome {
            Ok(()) => store.synced = store.committed.clone(),
            Err(_) => store.committed = store.synced.clone(),
        }
        outcome
    }

    fn rollback(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.commit(group)
    }
}
