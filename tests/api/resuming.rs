//! Going on after a restart without a sink's positions: from a producer's bookmark, or from what a holder knows.

use std::sync::{Arc, Mutex};

use oncewire::*;

use crate::support::*;

#[test]
fn a_bookmark_comes_back_with_the_ops_that_its_own_opening_appended_after_it() {
    let (node, dir) = (listener("n"), tempfile::tempdir().unwrap());
    let open = || node.producer("p", Ring::open(dir.path(), MIB).unwrap()).unwrap();
    let mut producer = open();
    assert_eq!(producer.bookmark(), None);
    append(&mut producer, 3);
    producer.store_bookmark(b"line 3").unwrap();
    append(&mut producer, 2);
    let too_large = producer.store_bookmark(&[0; Bookmark::MAX_LEN + 1]);
    assert!(matches!(too_large, Err(AppendError::TooLarge { part: "bookmark", .. })));
    for _ in 0..2 {
        producer.close().unwrap();
        producer = open();
        let Bookmark { bytes, seq, last, .. } = producer.bookmark().unwrap();
        assert_eq!((&*bytes, seq, last), (&b"line 3"[..], Seq(3), Seq(5)));
        append(&mut producer, 10);
    }
}

#[test]
fn a_bookmark_keeps_its_ops_through_an_opening_that_was_killed_before_it_stored_a_header() {
    let (node, dir) = (listener("n"), tempfile::tempdir().unwrap());
    let open = || node.producer("p", Ring::open(dir.path(), MIB).unwrap()).unwrap();
    let mut producer = open();
    producer.store_bookmark(b"line 0").unwrap();
    append(&mut producer, 5);
    producer.close().unwrap();
    let before = copy(dir.path());
    open().close().unwrap();
    std::fs::copy(before.path().join("ring.synced"), dir.path().join("ring.synced")).unwrap();
    assert_eq!(open().bookmark().unwrap().last, Seq(5));
}

/// Stores nothing, and has dealt with the ops up to `limit` only.
struct Forgetful {
    limit: Seq,
    dealt_with: Vec<(&'static str, Position)>,
    seen: Arc<Mutex<Vec<u64>>>,
}

impl Sink for Forgetful {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(Checkpoint::default())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.seen.lock().unwrap().extend(group.ops().map(|op| op.seq().0));
        let within_limit = group.ops().filter(|op| op.seq() <= self.limit);
        self.dealt_with.extend(within_limit.map(|op| ("p", op.position())));
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn synced(&self) -> Option<Checkpoint> {
        Checkpoint::from_parts(self.dealt_with.clone(), [], [], &Filter::new()).ok()
    }
}

/// Runs a consumer until it has op `last`, closes it, and returns the seqs that it was given.
fn consume(node: &Node, last: u64, limit: u64) -> Vec<u64> {
    let seen = Arc::<Mutex<Vec<u64>>>::default();
    let sink = Forgetful { limit: Seq(limit), dealt_with: Vec::new(), seen: seen.clone() };
    let consumer = node.consumer("c").resume_from_holder().run(sink).unwrap();
    consumer.wait("p", Seq(last), LONG).unwrap();
    consumer.close().unwrap();
    seen.lock().unwrap().clone()
}

#[test]
fn a_consumer_without_positions_goes_on_after_what_its_holder_knows_to_be_durable() {
    let (near, far) = linked();
    let mut producer = producer(&near, "p");
    append(&mut producer, 10);
    assert_eq!(consume(&far, 10, 4), Vec::from_iter(1..=10));
    producer.wait(Seq(4), Until::Durable, LONG).unwrap();
    assert_eq!(consume(&far, 10, 10), Vec::from_iter(5..=10));
    producer.wait(Seq(10), Until::Durable, LONG).unwrap();
}

#[test]
fn a_group_that_was_dealt_with_in_part_is_given_again_whole() {
    let (near, far) = linked();
    let mut producer = producer(&near, "p");
    append(&mut producer, 2);
    producer.append_group(&["a", "b", "c"]).unwrap();
    consume(&far, 5, 4);
    producer.wait(Seq(4), Until::Durable, LONG).unwrap();
    assert_eq!(consume(&far, 5, 5), [3, 4, 5]);
}
