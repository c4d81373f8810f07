use std::fs;
use std::time::Duration;

use super::*;
use crate::consume::with_advance;
use crate::wire::{Name, Position, Seq};
use crate::{MIB, Node, Ring};

#[test]
fn a_roll_back_that_is_cut_short_is_completed_by_the_next_opening() {
    for is_half_copied in [false, true] {
        let (dir, node) = (tempfile::tempdir().unwrap(), Node::builder("n").spawn().unwrap());
        let path = dir.path().join("out");
        let consumer = node.consumer("c").run(FileSink::open(&path).unwrap()).unwrap();
        let mut producers =
            ["p", "q"].map(|name| node.producer(name, Ring::memory(MIB).unwrap()).unwrap());
        for op in ["a", "b", "c"] {
            for producer in &mut producers {
                let seq = producer.append(&format!("{}{op}", producer.name())).unwrap();
                consumer.wait(producer.name(), seq, Duration::from_secs(60)).unwrap();
            }
        }
        consumer.close().unwrap();

        let mut sink = FileSink::open(&path).unwrap();
        let from = sink.state.checkpoint.position("p");
        let to = Position { epoch: from.epoch.next(0), seq: Seq(1) };
        with_advance(&Name::new("p").unwrap(), from, to, |group| sink.begin_rollback(&group))
            .unwrap();
        if is_half_copied {
            sink.output.file.set_len(6).unwrap();
            sink.output.file.write_all(b"qb\nq").unwrap();
        }
        drop(sink);

        for _ in 0..2 {
            assert_eq!(FileSink::open(&path).unwrap().load().unwrap().position("p"), to);
            assert_eq!(fs::read_to_string(&path).unwrap(), "pa\nqa\nqb\nqc\n");
        }
    }
}

/// Believing it would make the index a sparse file that takes hours to check.
#[test]
fn a_commit_that_claims_more_of_the_index_than_there_is_counts_as_torn() {
    let dir = tempfile::tempdir().unwrap();
    let (path, from) = (dir.path().join("out"), Lengths::default());
    let mut journal = Journal::beside(&path);
    fs::write(&path, "").unwrap();
    journal
        .append(&Entry::Synced {
            end: from,
            tail_check: 0,
            is_closed: false,
            checkpoint: Checkpoint::default(),
            lineage: Default::default(),
        })
        .unwrap();
    journal
        .append(&Entry::Written {
            from,
            end: Lengths { output: 0, index: 1 << 40 },
            checks: (0, 0),
            changes: Checkpoint::default(),
        })
        .unwrap();
    assert_eq!(FileSink::open(&path).unwrap().state.end, from);
}
