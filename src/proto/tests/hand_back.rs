use std::sync::Arc;

use super::pair::{Pair, append, name};
use super::ports::FakeConsumer;
use crate::log::tests::Volume;
use crate::log::{Cursor, Recall, Release};
use crate::wire::{Message, Seq};

#[test]
pub fn unsynced_ops_come_back_after_a_power_loss() {
    let (mut pair, mut volume) = (Pair::linked(), Volume::new(8192, Cursor::default()));
    let mut ring = volume.open(None).unwrap();
    ring.set_release(Release::Eager).unwrap();
    let (mut writer, syncer) = pair.holder.serve(ring);
    let (mut syncer, consumer) = (syncer.unwrap(), pair.reader.consume(FakeConsumer::fresh()));
    append(&mut writer, 10);
    pair.settle();
    assert_eq!(consumer.received(), 0, "a restart would not know whom to ask");
    syncer.flush(pair.holder.now().instant).unwrap();
    (0..2).for_each(|_| append(&mut writer, 10));
    pair.settle();
    assert_eq!(consumer.received(), 3);
    assert!(
        pair.holder.has_sent(
            |message| matches!(message, Message::Synced { mark, .. } if mark.seq == Seq(1))
        )
    );

    pair.holder.endpoint.remove_log(&name("p"), pair.holder.now);
    drop((writer, syncer));
    volume.cut_power(|| false);
    let recall = Arc::new(Recall::new(name("p"), volume.open(None).unwrap()));
    assert_eq!((recall.head().seq, recall.silent()), (Seq(1), vec!["c".into()]));
    pair.holder.endpoint.begin_recall(recall.clone());
    pair.settle();
    assert!(recall.silent().is_empty());
    assert_eq!(recall.take_ring().unwrap().appended(), Seq(3));

    pair.holder.endpoint.end_recall(&recall);
    pair.settle();
    pair.reader.sent.clear();
    pair.reader.consume(FakeConsumer::new(
        "late",
        crate::proto::ConsumerKind::Sink,
        Default::default(),
    ));
    pair.settle();
    assert!(!pair.reader.has_sent(|message| matches!(message, Message::Returned { .. })));
}
