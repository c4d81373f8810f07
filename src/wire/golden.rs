//! Every message has the bytes that it had in version 1.

use std::time::{Duration, UNIX_EPOCH};

use super::*;

/// Each message must encode as its line of the golden file, and decode to what encodes so again.
pub(crate) fn assert_frozen<T: Field>(file: &str, messages: impl IntoIterator<Item = T>) {
    let encode = |message: &T| {
        let mut bytes = Vec::new();
        message.put(&mut bytes);
        bytes
    };
    let line = |message: T| {
        let bytes = encode(&message);
        assert_eq!(encode(&T::take(&mut &bytes[..]).unwrap()), bytes);
        String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))) + "\n"
    };
    let path = format!("{}/tests/golden/v1/messages/{file}.txt", env!("CARGO_MANIFEST_DIR"));
    let lines = String::from_iter(messages.into_iter().map(line));
    assert_eq!(lines, std::fs::read_to_string(path).unwrap());
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

/// No two fields are alike, so that swapping any shows.
fn at(seq: u64) -> Position {
    Position { epoch: Epoch { term: 2, ordinal: 1 << 50 }, seq: Seq(seq) }
}

fn report(stall: Option<Stall>) -> Report {
    let progress = Progress { received: at(30), committed: at(20), durable: at(10) };
    Report { progress, credit: 4096, stall }
}

fn subscriptions() -> impl Iterator<Item = Subscribe> {
    let time = Duration::from_secs(1_800_000_000);
    let filter = Filter::new().key_prefix("eu/").header("class", "urgent").partition(2, 4);
    let choices = [
        (Start::First, Retention::Required, Filter::new()),
        (Start::Earliest, Retention::UntilLag(99), filter),
        (Start::Latest, Retention::UntilAge(time), Filter::new()),
        (Start::Seq(Seq(5)), Retention::Observer, Filter::new()),
        (Start::Time(UNIX_EPOCH + time), Retention::Required, Filter::new()),
    ];
    choices.into_iter().map(|(start, retention, filter)| Subscribe {
        producer: name("orders"),
        consumer: name("billing"),
        report: report(None),
        terms: Terms { start, retention, filter, takes_snapshots: true, siblings: 16 },
        is_spare: false,
        common: Some(Seq(6)),
        resumes_from_holder: false,
    })
}

fn halts() -> [Halt; 8] {
    let (position, first, last) = (at(40), Seq(3), Seq(4));
    let causes = [
        Cause::Gap { position, base: at(50) },
        Cause::Fork { position, common: first },
        Cause::UnknownEpoch { position },
        Cause::Superseded { position, head: at(8) },
        Cause::Damage { first, last },
        Cause::Failed { first, last, fault: "no tea".into() },
        Cause::TooManyDependencies { first },
        Cause::Recreated { position },
    ];
    causes.map(|cause| Halt::new(name("orders"), cause))
}

#[test]
fn the_messages_of_a_link_are_frozen() {
    use Message::*;
    use StallCause::{
        DeadConsumer, DeadLink, FailingOp, FailingSink, MissingDependency, Paused, Refused,
        SlowLink, SlowSink, Unreleased,
    };

    let (stream, [halt, ..]) = (7, halts());
    let hello = super::Hello {
        min_version: 1,
        max_version: 2,
        features: 3,
        cluster: name("production"),
        node: name("café"),
        instance: 4,
        dial: 5,
        timeout_ms: 6,
    };
    let heartbeat = super::Heartbeat { probe: true, sent_us: 2, echo_us: 3, held_us: 4 };
    let entry = RosterEntry { durable: at(10), retention: Retention::UntilLag(99) };
    let onward = Some(Opening { epoch: Epoch { term: 3, ordinal: 1 << 51 }, parent: at(3) });
    let mut messages = vec![
        Hello { hello },
        Goodbye { reason: "closing time".into() },
        Heartbeat { heartbeat },
        Offer {
            producer: name("orders"),
            offer: super::Offer { latest: at(9), is_copy: true, is_member: false },
        },
        Withdraw { producer: name("orders") },
        Unsubscribe { stream, halt: Some(halt.clone()) },
        End { stream, ending: Ending::Halted { halt: halt.clone() } },
        End { stream, ending: Ending::refused(RefusalKind::Other, "not now") },
        End { stream, ending: Ending::Behind },
        End { stream, ending: Ending::Forked { halt, onward } },
        Ask { stream, asked: Asked { received: Seq(3), committed: Seq(2), durable: Seq(1) } },
        Open { stream, channel: name("hello"), credit: 4096 },
        Grant { stream, credit: 4096 },
        Ahead { stream },
        Synced { stream, mark: at(9) },
        Recall { stream, producer: name("orders"), position: at(9) },
        Returned { stream, consumer: name("billing"), position: at(9) },
        Recalled { stream },
        Roster {
            stream,
            changes: vec![(name("a"), Some(entry)), (name("b"), None)],
            is_last: true,
        },
        Close { stream },
        Denied { reason: "no right".into() },
    ];
    messages.extend(subscriptions().map(|subscribe| Subscribe { stream, subscribe }));
    messages.extend(halts().map(|halt| Halted { consumer: name("billing"), halt }));
    let slow = [DeadConsumer, DeadLink, SlowLink, SlowSink, FailingOp, FailingSink];
    let held = [MissingDependency, Paused, Unreleased, StallCause::Halted, Refused];
    let stalls = slow.into_iter().chain(held).map(|cause| Stall::new(cause, "why"));
    messages.extend(stalls.map(|stall| report(Some(stall)).into_message(stream)));
    assert_frozen("link", messages);
}
