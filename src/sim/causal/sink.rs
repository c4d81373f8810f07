//! A transactional store that fails now and then, and shows everything to the checker.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::checker::{Checker, Effects};
use super::plan::{ConsumerPlan, number};
use crate::{Checkpoint, Fault, Group, Piece, Position, Sink};

/// What sinks share with the rest of the world.
pub struct Model {
    pub checker: Checker,
    pub stores: Vec<Store>,
    /// For each producer whose power has failed since it was last opened, the ops known to be synced.
    pub floors: BTreeMap<usize, u64>,
    pub rng: fastrand::Rng,
    /// In a hundred calls of a sink, how many fail.
    pub failure_rate: u32,
}

/// The effects, and the checkpoint as bytes: as committed, and as of the last sync.
#[derive(Default)]
pub struct Store {
    pub committed: (Effects, Option<Vec<u8>>),
    synced: (Effects, Option<Vec<u8>>),
}

impl Store {
    pub fn lose_unsynced(&mut self) {
        self.committed = self.synced.clone();
    }

    fn checkpoint(&self) -> Checkpoint {
        self.committed
            .1
            .as_ref()
            .map_or_else(Checkpoint::default, |bytes| Checkpoint::from_bytes(bytes).unwrap())
    }
}

/// The bytes of a snapshot that stands at `seq`. Some take more than one piece.
pub fn snapshot_at(seq: u64) -> Vec<u8> {
    seq.to_le_bytes().repeat(if seq.is_multiple_of(8) { 40_000 } else { 3 })
}

pub struct SimSink {
    pub consumer: usize,
    pub plan: ConsumerPlan,
    pub model: Arc<Mutex<Model>>,
    pub staged: BTreeMap<String, Vec<u8>>,
}

impl Model {
    fn fails(&mut self, what: &'static str) -> Result<(), Fault> {
        if self.rng.u32(..100) >= self.failure_rate {
            return Ok(());
        }
        self.checker.coverage.count(what);
        Err(what.into())
    }

    fn store(&mut self, consumer: usize, effects: Effects, group: &Group<'_>) -> Result<(), Fault> {
        let mut checkpoint = self.stores[consumer].checkpoint();
        for advance in group.advances() {
            assert_eq!(
                advance.from(),
                checkpoint.position(advance.producer()),
                "a commit begins where the store is not"
            );
            self.checker.reached(
                consumer,
                &effects,
                number(advance.producer()),
                advance.to().seq.0,
            );
        }
        self.fails("failed commit")?;
        checkpoint.apply(group);
        self.stores[consumer].committed = (effects, Some(checkpoint.to_bytes()));
        self.fails("lost reply")
    }
}

impl Sink for SimSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        let model = &mut *self.model.lock();
        model.fails("failed load").map(|()| model.stores[self.consumer].checkpoint())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let model = &mut *self.model.lock();
        let mut effects = model.stores[self.consumer].committed.0;
        for batch in group.batches() {
            let producer = number(batch.producer());
            // A late start may pass anything before its first op.
            if self.plan.is_late && batch.from() == Position::START {
                effects.passed[producer] =
                    batch.ops().next().map_or(batch.to().seq.0, |first| first.seq().0 - 1);
                model.checker.coverage.count("late start");
            }
            batch.ops().for_each(|op| {
                model.checker.apply(self.consumer, &mut effects, producer, op.seq().0, op.payload())
            });
        }
        model.store(self.consumer, effects, &group)
    }

    /// A failure takes back the commits since the last sync. Only one sink would know of that.
    fn sync(&mut self) -> Result<(), Fault> {
        let model = &mut *self.model.lock();
        let (outcome, store) = (model.fails("failed sync"), &mut model.stores[self.consumer]);
        match outcome {
            Ok(()) => store.synced = store.committed.clone(),
            Err(_) if self.plan.lanes == 1 => store.lose_unsynced(),
            Err(_) => {}
        }
        outcome
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        let (model, staged) =
            (&mut *self.model.lock(), self.staged.entry(piece.producer.into()).or_default());
        staged.truncate(if piece.offset == 0 { 0 } else { usize::MAX });
        assert_eq!(piece.offset, staged.len() as u64);
        staged.extend_from_slice(piece.bytes);
        let Some(end) = piece.end else { return model.fails("failed piece") };
        let (mut effects, seq) =
            (model.stores[self.consumer].committed.0, end.advances()[0].to().seq.0);
        assert!(*staged == snapshot_at(seq), "a snapshot was changed on the way");
        model.checker.restored(self.consumer, &mut effects, number(piece.producer), seq);
        model.store(self.consumer, effects, &end)
    }
}
