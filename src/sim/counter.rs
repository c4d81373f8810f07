//! A sink for schedules in which an op's payload follows from its seq, so that no ledger is needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Checkpoint, Fault, Group, Op, Piece, Position, Seq, Sink};

/// Payloads differ in length, so that records end at many places in a ring.
pub fn payload(seq: u64) -> Vec<u8> {
    seq.to_le_bytes().repeat(1 + seq as usize % 9)
}

/// The state after op `seq`. Some snapshots take more than one piece.
pub fn snapshot(seq: u64) -> Vec<u8> {
    seq.to_le_bytes().repeat(if seq.is_multiple_of(8) { 40_000 } else { 3 })
}

/// What a consumer has stored. Every commit is durable at once.
#[derive(Default)]
pub struct Store {
    checkpoint: Checkpoint,
    pub restores: u64,
    /// Whether it began after op 1 of some producer.
    pub has_started_late: bool,
    pub retired: Vec<String>,
}

impl Store {
    pub fn seq(&self, producer: &str) -> u64 {
        self.checkpoint.position(producer).seq.0
    }
}

/// Is shown each op, with the last seq that has been applied of each producer.
pub type Check = Box<dyn Fn(&Op<'_>, &BTreeMap<String, u64>) + Send>;

/// Asserts that each op is unchanged, and is the one after the last.
pub struct CounterSink {
    store: Arc<Mutex<Store>>,
    may_start_late: bool,
    check: Check,
    pieces: Vec<u8>,
}

impl CounterSink {
    pub fn new(store: &Arc<Mutex<Store>>, may_start_late: bool) -> Self {
        Self {
            store: store.clone(),
            may_start_late,
            check: Box::new(|_, _| ()),
            pieces: Vec::new(),
        }
    }

    pub fn checking(self, check: Check) -> Self {
        Self { check, ..self }
    }
}

impl Sink for CounterSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.store.lock().checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let mut store = self.store.lock();
        let stored = store.checkpoint.positions();
        let mut applied = BTreeMap::from_iter(stored.map(|(name, at)| (name.to_owned(), at.seq.0)));
        for batch in group.batches() {
            if self.may_start_late && batch.from() == Position::START {
                let passed = batch.ops().next().map_or(batch.to().seq.0, |op| op.seq().0 - 1);
                store.has_started_late |= passed > 0;
                applied.insert(batch.producer().into(), passed);
            }
            for op in batch.ops() {
                (self.check)(&op, &applied);
                let last = applied.entry(op.producer().into()).or_default();
                *last += 1;
                assert_eq!((op.seq(), op.payload()), (Seq(*last), &*payload(*last)));
            }
            let last = applied.get(batch.producer()).copied().unwrap_or(0);
            assert_eq!(batch.to().seq, Seq(last), "ops were passed over");
        }
        store.retired.extend(group.retired().map(String::from));
        store.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        if piece.offset == 0 {
            self.pieces.clear();
        }
        self.pieces.extend_from_slice(piece.bytes);
        if let Some(end) = piece.end {
            let (mut store, seq) = (self.store.lock(), end.advances()[0].to().seq.0);
            assert!(self.pieces == snapshot(seq), "a snapshot was changed on the way");
            assert!(seq >= store.seq(piece.producer), "a snapshot has turned the consumer back");
            store.checkpoint.apply(&end);
            store.restores += 1;
        }
        Ok(())
    }
}
