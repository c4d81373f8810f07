//! Knows nothing of terms or quorums: only what applications have been told, which must all fit one history.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Checkpoint, Fault, Group, Piece, Seq, Sink};

#[derive(Default)]
pub struct Checker {
    /// The id of each op that anybody has been told is in the set, by its seq.
    history: BTreeMap<u64, u64>,
    dropped: BTreeSet<u64>,
    last_id: u64,
    /// Each consumer's checkpoint. Every commit is durable at once.
    pub stores: BTreeMap<usize, Checkpoint>,
    pub restores: u64,
}

/// The writer's op `n` has this plus `n` for its id.
pub const WRITER_IDS: u64 = 1 << 32;

/// Payloads differ in length, so that records end at many places in a ring.
pub fn payload(id: u64) -> Vec<u8> {
    id.to_le_bytes().repeat(1 + id as usize * 7 % 11)
}

impl Checker {
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The last op that anybody has been told of.
    pub fn last_told(&self) -> u64 {
        self.history.last_key_value().map_or(0, |(&seq, _)| seq)
    }

    pub fn note_kept(&mut self, seq: u64, id: u64) {
        let first = *self.history.entry(seq).or_insert(id);
        assert_eq!(first, id, "op {seq} has been two different ops");
        assert!(!self.dropped.contains(&id), "op {seq} is kept, though it was said to be dropped");
    }

    /// Checks that the writer's ops are each in the history once, and in order. Returns how many are.
    pub fn count_writes(&self) -> u64 {
        let writes =
            Vec::from_iter(self.history.values().filter_map(|id| id.checked_sub(WRITER_IDS)));
        assert!(
            writes.iter().copied().eq(1..=writes.len() as u64),
            "the writer's ops are {writes:?}"
        );
        writes.len() as u64
    }

    pub fn note_dropped(&mut self, seq: u64, id: u64) {
        assert_ne!(self.history.get(&seq), Some(&id), "op {seq} was released, and is lost");
        self.dropped.insert(id);
    }

    /// The state after op `seq`, which is that op's id.
    fn state_at(&self, seq: Seq) -> Option<[u8; 8]> {
        self.history.get(&seq.0).map(|id| id.to_le_bytes())
    }

    /// A snapshot of the state of the consumer on `node`.
    pub fn snapshot(&self, node: usize) -> Result<(Seq, Cursor<[u8; 8]>), Fault> {
        let seq = self.stores.get(&node).map_or(Seq(0), |store| store.position("p").seq);
        Ok((seq, Cursor::new(self.state_at(seq).ok_or("there is no state yet")?)))
    }

    /// An operator has accepted a loss, so nothing that was said before holds any more.
    pub fn forget_everything(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::default() };
    }
}

pub struct CheckedSink {
    pub checker: Arc<Mutex<Checker>>,
    pub node: usize,
    pub may_start_late: bool,
}

impl Sink for CheckedSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checker.lock().stores.entry(self.node).or_default().clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let mut checker = self.checker.lock();
        let mut last = checker.stores[&self.node].position("p").seq.0;
        for op in group.ops() {
            let (seq, id) = (op.seq().0, u64::from_le_bytes(*op.payload().first_chunk().unwrap()));
            assert!(
                seq == last + 1 || last == 0 && self.may_start_late,
                "op {seq} follows op {last}"
            );
            assert_eq!(op.payload(), payload(id));
            checker.note_kept(seq, id);
            last = seq;
        }
        let store = checker.stores.entry(self.node).or_default();
        store.apply(&group);
        assert!(store.position("p").seq.0 == last || self.may_start_late, "ops were passed over");
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        let (mut checker, end) = (self.checker.lock(), piece.end.expect("a snapshot is one piece"));
        let seq = end.advances()[0].to().seq;
        assert_eq!(checker.state_at(seq).unwrap(), piece.bytes, "it is not the state at op {seq}");
        let store = checker.stores.entry(self.node).or_default();
        assert!(seq >= store.position("p").seq, "a snapshot has turned the consumer back");
        store.apply(&end);
        checker.restores += 1;
        Ok(())
    }
}
