//! No op commits before its causes.

use std::sync::mpsc;

use oncewire::*;

use crate::support::*;

/// A question on one node, and a second node whose consumer has committed it.
struct Asked {
    asker: Node,
    middle: Node,
    heard: Store,
    questions: Producer,
}

impl Asked {
    fn new() -> Self {
        let (asker, middle, heard) = (listener("asker"), listener("middle"), Store::default());
        middle.connect(address(&asker)).unwrap();
        let mut questions = producer(&asker, "q");
        middle
            .consumer("hears")
            .from("q")
            .run(heard.clone())
            .unwrap()
            .wait("q", append(&mut questions, 1), LONG)
            .unwrap();
        Self { asker, middle, heard, questions }
    }
}

fn order(store: &Store) -> Vec<String> {
    store.0.lock().unwrap().ops.iter().map(|op| op.0.clone()).collect()
}

/// Shows that `reader` holds back `effects` for "q", which it has never heard of, until it is linked.
#[track_caller]
fn assert_waits_for_the_question(
    reader: &Node,
    consumer: ConsumerBuilder,
    asker: &Node,
    effects: &Producer,
) {
    let store = Store::default();
    let consumer = consumer.from("q").from(effects.name()).run(store.clone()).unwrap();
    let outcome =
        std::iter::repeat_with(|| reader.next_event(LONG / 600)).take(600).find_map(|event| {
            match event {
                Some(Event::Waiting { on_producer, .. }) => Some(on_producer),
                _ => order(&store).pop(),
            }
        });
    assert_eq!(outcome.as_deref(), Some("q"), "the effect did not wait");
    reader.connect(address(asker)).unwrap();
    consumer.wait(effects.name(), effects.appended(), LONG).unwrap();
    assert_eq!(order(&store).last().unwrap(), effects.name());
}

#[test]
fn an_op_waits_for_a_producer_that_was_never_heard_of_and_says_so() {
    let asked = Asked::new();
    let (mut answers, reader) = (producer(&asked.middle, "a"), dialler("reader", &asked.middle));
    append(&mut answers, 1);
    assert_waits_for_the_question(&reader, reader.consumer("c"), &asked.asker, &answers);
}

#[test]
fn a_record_holds_only_changed_entries_and_never_its_own() {
    let (mut asked, (seen, dependencies)) = (Asked::new(), mpsc::channel());
    let own = MemorySink::new(move |op| {
        Ok(seen.send(Vec::from_iter(
            op.dependencies().map(|(name, at)| (name.to_owned(), at.seq.0)),
        ))?)
    });
    asked.middle.consumer("own").from("a").run(own).unwrap();
    let mut answers = producer(&asked.middle, "a");
    let mut next = || {
        append(&mut answers, 1);
        dependencies.recv_timeout(LONG).unwrap()
    };
    assert_eq!([next(), next()], [vec![("q".into(), 1)], vec![]]);
    append(&mut asked.questions, 1);
    eventually(|| asked.heard.of("q").len() == 2);
    assert_eq!(next(), [("q".into(), 2)]);
}

#[test]
fn a_producer_depends_on_named_consumers_or_on_none() {
    let (asked, store) = (Asked::new(), Store::default());
    let (reader, mut answers) = (dialler("reader", &asked.middle), producer(&asked.middle, "a"));
    let consumer = reader.consumer("c").run(store.clone()).unwrap();
    answers.depend_on(DependsOn::Nothing).unwrap();
    consumer.wait("a", append(&mut answers, 1), LONG).unwrap();

    answers.depend_on(DependsOn::Consumers(&["other"])).unwrap();
    assert!(
        matches!(answers.append("early"), Err(AppendError::NotLoaded(name)) if name == "other")
    );
    asked.middle.consumer("other").from("nothing").run(Store::default()).unwrap();
    consumer.wait("a", append(&mut answers, 1), LONG).unwrap();

    answers.depend_on(DependsOn::Consumers(&["hears"])).unwrap();
    append(&mut answers, 1);
    told(&reader, r#"holds op 3 of "a" until it has op 1 of "q""#);
    eventually(|| answers.consumers()[0].stall.is_some());
    store.assert_holds("a", 2);
}

#[test]
fn dependencies_that_are_not_followed_are_passed_on_even_across_a_restart() {
    let (asked, store) = (Asked::new(), Store::default());
    let mut answers = producer(&asked.middle, "a");
    {
        let third = dialler("third", &asked.middle);
        third
            .consumer("c")
            .from("a")
            .run(store.clone())
            .unwrap()
            .wait("a", append(&mut answers, 1), LONG)
            .unwrap();
    }
    // It has no link now, so all that it knows of "q" is in its sink.
    let third = listener("third");
    third.consumer("c").from("a").run(store).unwrap();
    let (mut remarks, reader) = (producer(&third, "r"), dialler("reader", &third));
    append(&mut remarks, 1);
    assert_waits_for_the_question(&reader, reader.consumer("d"), &asked.asker, &remarks);
}

#[test]
fn what_a_filter_leaves_out_moves_on_without_waiting_and_its_causes_fall_to_the_next_op() {
    let asked = Asked::new();
    let (mut answers, reader) = (producer(&asked.middle, "a"), dialler("reader", &asked.middle));
    answers.append(Draft::new("carries the clock").key("unwanted")).unwrap();
    let wanted = || Filter::new().key_prefix("wanted");
    reader
        .consumer("early")
        .filter(wanted())
        .run(Store::default())
        .unwrap()
        .wait("a", Seq(1), LONG)
        .unwrap();

    let other = dialler("other", &asked.middle);
    answers.append(Draft::new("says nothing new").key("wanted")).unwrap();
    assert_waits_for_the_question(
        &other,
        other.consumer("c").filter(wanted()),
        &asked.asker,
        &answers,
    );
}

#[test]
fn a_late_start_is_given_the_full_clock_even_when_the_record_that_held_it_is_gone() {
    let asked = Asked::new();
    let mut ring = Ring::memory(4 * KIB).unwrap();
    ring.overwrite_when_full();
    let (mut answers, reader) =
        (asked.middle.producer("a", ring).unwrap(), dialler("reader", &asked.middle));
    append(&mut answers, 1000);
    assert_waits_for_the_question(
        &reader,
        reader.consumer("c").start(Start::Earliest),
        &asked.asker,
        &answers,
    );
}

#[test]
fn retiring_a_producer_clears_the_wait_and_the_entry_for_good() {
    let (asked, store) = (Asked::new(), Store::default());
    let mut answers = producer(&asked.middle, "a");
    for is_first in [true, false] {
        let reader = dialler("reader", &asked.middle);
        let (consumer, last) =
            (reader.consumer("c").run(store.clone()).unwrap(), append(&mut answers, 1));
        if is_first {
            told(&reader, "of \"q\": give it a path");
            reader.retire("q").unwrap();
        }
        consumer.wait("a", last, LONG).unwrap();
    }

    // At the holder, it leaves the clock with which a new subscription begins.
    asked.middle.retire("q").unwrap();
    let newcomer = dialler("newcomer", &asked.middle);
    let consumer =
        newcomer.consumer("new").start(Start::Seq(Seq(3))).run(Store::default()).unwrap();
    consumer.wait("a", append(&mut answers, 1), LONG).unwrap();
}

#[test]
fn new_ops_do_not_depend_on_a_retired_producer_even_if_more_of_it_is_committed() {
    let mut asked = Asked::new();
    let mut answers = producer(&asked.middle, "a");
    asked.middle.retire("q").unwrap();
    let last = append(&mut asked.questions, 1);
    asked.questions.wait(last, Until::Committed, LONG).unwrap();

    let (counts, count) = mpsc::channel();
    let sink = MemorySink::new(move |op| Ok(counts.send(op.dependencies().count())?));
    append(&mut answers, 1);
    asked.middle.consumer("reader").from("a").run(sink).unwrap();
    assert_eq!(count.recv_timeout(LONG), Ok(0));
}

#[test]
fn a_dependency_is_met_by_a_later_epoch_at_the_same_seq() {
    let (asker, middle, dir) =
        (listener("asker"), listener("middle"), tempfile::tempdir().unwrap());
    middle.connect(address(&asker)).unwrap();
    let mut questions = asker.producer("q", Ring::open(&dir, MIB).unwrap()).unwrap();
    middle
        .consumer("hears")
        .from("q")
        .run(Store::default())
        .unwrap()
        .wait("q", append(&mut questions, 1), LONG)
        .unwrap();
    let mut answers = producer(&middle, "a");
    append(&mut answers, 1);
    questions.close().unwrap();
    let _reopened = asker.producer("q", Ring::open(&dir, MIB).unwrap()).unwrap();

    let reader = dialler("reader", &asker);
    let consumer = reader.consumer("c").run(Store::default()).unwrap();
    consumer.wait("q", Seq(1), LONG).unwrap();
    reader.connect(address(&middle)).unwrap();
    consumer.wait("a", Seq(1), LONG).unwrap();
}
