//! Producers that come and go, in numbers past the limit on those that are alive.

use std::fs;

use oncewire::status::Obstacle;
use oncewire::*;

use crate::support::*;

const LIMIT: usize = 4096;

/// Has a new producer's one op committed, and closes the producer.
fn pass_through(node: &Node, consumer: &Consumer, name: &str) {
    let mut producer = node.producer(name, Ring::memory(4 * KIB).unwrap()).unwrap();
    producer.depend_on(DependsOn::Nothing).unwrap();
    consumer.wait(name, append(&mut producer, 1), LONG).unwrap();
    producer.close().unwrap();
}

#[test]
fn only_producers_that_are_not_retired_count_and_the_one_left_out_is_told() {
    let ((near, far), store) = (linked(), Store::default());
    let consumer = far.consumer("c").run(store.clone()).unwrap();
    (0..LIMIT).for_each(|number| pass_through(&near, &consumer, &format!("p{number}")));
    let mut last = producer(&near, "last");
    append(&mut last, 1);
    assert!(matches!(
        told(&far, "4096 producers"),
        Event::Refused { kind: RefusalKind::Limit, .. }
    ));
    told(&near, "4096 producers");
    far.retire("p0").unwrap();
    consumer.wait("last", Seq(1), LONG).unwrap();
}

#[test]
fn a_producer_that_returns_after_it_was_forgotten_is_held_back_and_not_repeated() {
    let (node, store, dir) = (listener("n"), Store::default(), tempfile::tempdir().unwrap());
    let open_old = || node.producer("old", Ring::open(&dir, 4 * KIB).unwrap()).unwrap();
    let consumer = node.consumer("c").run(store.clone()).unwrap();
    let mut old = open_old();
    let last = append(&mut old, 1);
    old.wait(last, Until::Durable, LONG).unwrap();
    old.close().unwrap();
    node.retire("old").unwrap();
    for number in 0..2 * LIMIT {
        pass_through(&node, &consumer, &format!("p{number}"));
        node.retire(&format!("p{number}")).unwrap();
    }
    assert!(consumer.producers().len().max(node.status().retired.len()) < LIMIT + 1024);
    consumer.close().unwrap();
    let checkpoint = store.0.lock().unwrap().checkpoint.clone();
    assert!(checkpoint.positions().count() < LIMIT + 1024);
    assert_eq!(checkpoint.position("old"), Position::START);

    let (_old, consumer) = (open_old(), node.consumer("c").run(store.clone()).unwrap());
    let obstacle = || consumer.producers().into_iter().find(|it| it.name == "old")?.stall?.obstacle;
    eventually(|| obstacle() == Some(Obstacle::MaybeForgotten));
    pass_through(&node, &consumer, "new");
    store.assert_holds("old", 1);
    assert!(node.reinstate("old"));
    consumer.wait("old", Seq(1), LONG).unwrap();
}

#[test]
fn a_relay_closes_the_copy_of_a_retired_producer_once_its_consumers_have_it() {
    let ((origin, hub), dir, store) = (linked(), tempfile::tempdir().unwrap(), Store::default());
    let relay = hub.relay("r").expect_consumer("c").run(&dir, 64 * KIB).unwrap();
    for (name, count) in [("gone", 10), ("other", 1)] {
        let mut producer = producer(&origin, name);
        let last = append(&mut producer, count);
        producer.wait(last, Until::Durable, LONG).unwrap();
        producer.close().unwrap();
        hub.retire("gone").unwrap();
    }
    assert_eq!(hub.status().producers.len(), 2);
    hub.consumer("c").run(store.clone()).unwrap();
    eventually(|| relay.producers().len() == 1);
    store.assert_holds("gone", 10);
    assert!(hub.status().producers.iter().map(|copy| &copy.name).eq(["other"]));
    assert!(!Ring::copy_dir(&dir, "gone").exists());
}

#[test]
fn a_retired_producer_that_returns_to_a_relay_is_kept_for_the_consumers_that_it_had() {
    let ((origin, hub), dir, stores) =
        (linked(), tempfile::tempdir().unwrap(), [(); 2].map(|()| Store::default()));
    let relay = hub.relay("r").run(dir.path().join("copies"), 64 * KIB).unwrap();
    let run =
        |number: usize| hub.consumer(&format!("c{number}")).run(stores[number].clone()).unwrap();
    let open =
        || origin.producer("p", Ring::open(dir.path().join("p"), 64 * KIB).unwrap()).unwrap();
    // The consumers can also read from the origin, so they may have the ops before the relay does.
    let is_kept_for_both = |last| {
        hub.status().producers.iter().any(|copy| copy.synced == last && copy.consumers.len() == 2)
    };
    let (quick, slow, mut producer) = (run(0), run(1), open());
    let last = append(&mut producer, 5);
    [&quick, &slow].into_iter().for_each(|consumer| consumer.wait("p", last, LONG).unwrap());
    eventually(|| is_kept_for_both(5));
    producer.close().unwrap();
    hub.retire("p").unwrap();
    eventually(|| relay.producers().is_empty());
    slow.close().unwrap();

    let mut producer = open();
    quick.wait("p", append(&mut producer, 3), LONG).unwrap();
    eventually(|| is_kept_for_both(8));
    producer.close().unwrap();
    run(1).wait("p", Seq(8), LONG).unwrap();
    stores[1].assert_holds("p", 8);
}

#[test]
fn a_file_sink_syncs_only_what_has_changed_and_recovers_from_that() {
    let (node, dir) = (listener("n"), tempfile::tempdir().unwrap());
    let (out, journal) = (dir.path().join("out"), dir.path().join("out.position"));
    let consumer = node.consumer("c").run(FileSink::open(&out).unwrap()).unwrap();
    let send_durably = |name: &str| {
        let mut producer = node.producer(name, Ring::memory(4 * KIB).unwrap()).unwrap();
        producer.depend_on(DependsOn::Nothing).unwrap();
        let last = append(&mut producer, 1);
        producer.wait(last, Until::Durable, LONG).unwrap();
    };
    (0..300).for_each(|number| send_durably(&format!("p{number}")));
    let before = journal.metadata().unwrap().len();
    ["a", "b"].into_iter().for_each(send_durably);
    assert!(journal.metadata().unwrap().len() - before < 2000);
    let positions = |dir: &tempfile::TempDir| {
        FileSink::verify(dir.path().join("out")).map(|it| it.positions().count())
    };
    assert_eq!(positions(&copy(dir.path())).unwrap(), 302);

    // Without the changes of one sync, those after it are of no use.
    let damaged = copy(dir.path());
    let mut bytes = fs::read(&journal).unwrap();
    bytes[before as usize - 1] ^= 1;
    fs::write(damaged.path().join("out.position"), bytes).unwrap();
    assert_eq!(positions(&damaged).unwrap(), 302, "the copy has them all");
    fs::remove_file(damaged.path().join("out.position-copy")).unwrap();
    assert!(matches!(positions(&damaged), Err(FileSinkError::Mismatch { .. })));
    consumer.close().unwrap();
    assert!(fs::read(&journal).unwrap().starts_with(b"oncepos"), "every release can open it");
}
