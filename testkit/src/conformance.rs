//! What an adapter must do, as tests that [`conformance!`](crate::conformance!) makes for each database.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use oncewire::source::Sourced;
use oncewire::*;
use oncewire_sql::database::{Database, Mode, Value};
use oncewire_sql::{Outbox, TableSink};

pub use crate::golden::*;
pub use crate::groups::*;
pub use crate::production::*;
use crate::{App, LONG, eventually};

/// Makes databases, which last as long as it does.
pub trait Fixture: Default {
    type Database: Database;

    /// A new database with oncewire's tables: empty, or a backup of another.
    fn make(&self, name: &str, backup_of: Option<&str>) -> Self::Database;

    /// A copy of the database that version 1 wrote.
    fn golden(&self) -> Self::Database;

    fn upgrade(database: Self::Database);
}

#[macro_export]
macro_rules! conformance {
    ($fixture:ty $(, $attribute:meta)?) => {
        $crate::conformance!(@each $fixture, [$($attribute)?],
            sixteen_writers_that_commit_out_of_order_and_roll_back_skip_no_row_and_reorder_no_write
            a_transaction_that_stays_open_holds_up_nothing_that_was_numbered
            two_copies_of_a_consumer_and_lost_replies_still_give_each_effect_once
            an_op_that_always_fails_is_named_while_other_producers_go_on_and_can_be_parked
            another_replica_takes_over_when_the_holder_of_the_lock_has_gone
            a_restored_database_is_a_fork_that_an_inbox_can_roll_back
            tables_that_are_restored_under_a_running_outbox_are_a_fork_too
            ops_are_trimmed_once_they_are_durable_everywhere_and_old_enough
            a_reply_never_commits_before_its_question_though_send_and_recv_share_only_a_database
            a_late_comer_can_start_anywhere_with_a_filter_that_is_then_stored
            tables_of_version_1_go_on_from_where_they_stood
            tables_of_version_1_are_upgraded_under_a_running_outbox_and_inbox
            a_row_carries_headers_a_priority_and_a_delay_and_bad_ones_are_refused
            the_status_has_the_backlog_the_log_parked_ops_and_rows_that_nobody_serves
            a_retirement_that_is_undone_stays_undone_in_the_database
            tables_of_a_later_version_and_ops_over_the_limit_are_refused
            members_share_the_partitions_as_they_join_and_leave_and_each_group_gets_every_op
            outside_effects_come_again_from_the_last_checkpoint_that_the_client_chose
        );
    };
    (@each $fixture:ty, $attributes:tt, $($name:ident)*) => {
        $($crate::conformance!(@one $fixture, $attributes, $name);)*
    };
    (@one $fixture:ty, [$($attribute:meta)?], $name:ident) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            $crate::conformance::$name(&<$fixture>::default());
        }
    };
}

/// A database with a node of its own, and an application's connection to it.
pub struct Site<D: Database> {
    pub database: D,
    pub node: Node,
    pub app: App<D>,
}

impl<D: Database> Site<D> {
    pub fn new(fixture: &impl Fixture<Database = D>, name: &str) -> Self {
        Self::on(fixture.make(name, None), name)
    }

    pub fn on(database: D, name: &str) -> Self {
        let node = Node::builder(name).listen("127.0.0.1:0").spawn().unwrap();
        Self { app: App::connect(&database).unwrap(), database, node }
    }

    pub fn linked_with(self, other: &Self) -> Self {
        self.node.connect(other.node.local_addrs()[0]).map(|()| self).unwrap()
    }

    /// It polls so rarely that a test which relied on that would time out.
    pub fn serve(&self, producer: &str) -> Sourced {
        let source = self.node.source(producer).poll_every(Duration::from_secs(60));
        source.run(Outbox::<D>::open(self.database.clone()).unwrap()).unwrap()
    }

    pub fn inbox(&self) -> TableSink<D> {
        TableSink::inbox(self.database.clone()).unwrap()
    }

    #[track_caller]
    pub fn told(&self, text: &str) {
        assert!(
            std::iter::from_fn(|| self.node.next_event(LONG))
                .any(|event| event.to_string().contains(text))
        );
    }
}

fn pair<F: Fixture>(fixture: &F) -> (Site<F::Database>, Site<F::Database>) {
    let near = Site::new(fixture, "near");
    let far = Site::new(fixture, "far").linked_with(&near);
    (near, far)
}

fn numbers(range: std::ops::RangeInclusive<u64>) -> String {
    Vec::from_iter(range.map(|number| number.to_string())).join(" ")
}

pub fn sixteen_writers_that_commit_out_of_order_and_roll_back_skip_no_row_and_reorder_no_write<
    F: Fixture,
>(
    fixture: &F,
) {
    let (mut near, mut far) = pair(fixture);
    near.app.execute("CREATE TABLE counters (id BIGINT PRIMARY KEY, n BIGINT)");
    near.app.execute("INSERT INTO counters VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0), (5, 0)");
    let (_source, consumer) = (near.serve("p"), far.node.consumer("c").run(far.inbox()).unwrap());
    let write = |seed| {
        let (mut app, mut rng) =
            (App::connect(&near.database).unwrap(), fastrand::Rng::with_seed(seed));
        let transact = |_: &u32| {
            let outcome = app.transact(Mode::Write, |run| {
                let counter = rng.i64(0..6);
                let n = run(
                    "UPDATE counters SET n = n + 1 WHERE id = $1 RETURNING n",
                    &[Value::Int(counter)],
                )?;
                let payload = format!("{counter}:{}", n[0]);
                run(
                    App::<F::Database>::PUBLISH,
                    &[Value::Text("p"), Value::Bytes(Some(payload.as_bytes()))],
                )?;
                thread::sleep(Duration::from_micros(rng.u64(..1000)));
                if rng.u8(..5) == 0 { Err("second thoughts".into()) } else { Ok(()) }
            });
            outcome.inspect_err(|fault| assert_eq!(fault.to_string(), "second thoughts")).is_ok()
        };
        (0..150).filter(transact).count() as u64
    };
    let total = thread::scope(|scope| {
        let writers = Vec::from_iter((0..16).map(|seed| scope.spawn(move || write(seed))));
        writers.into_iter().map(|writer| writer.join().unwrap()).sum()
    });

    consumer.wait("p", Seq(total), LONG).unwrap();
    assert_eq!(
        far.app.column("SELECT seq FROM oncewire_inbox ORDER BY id").join(" "),
        numbers(1..=total)
    );
    let inbox = far.app.inbox();
    for (counter, last) in near.app.column("SELECT n FROM counters ORDER BY id").iter().enumerate()
    {
        let writes = Vec::from_iter(
            inbox.split(' ').filter_map(|op| op.strip_prefix(&format!("{counter}:"))),
        );
        assert_eq!(writes.join(" "), numbers(1..=last.parse().unwrap()));
    }
}

pub fn a_transaction_that_stays_open_holds_up_nothing_that_was_numbered<F: Fixture>(fixture: &F) {
    let (mut near, mut far) = pair(fixture);
    let (source, consumer) = (near.serve("p"), far.node.consumer("c").run(far.inbox()).unwrap());
    near.app.publish("p", "first");
    consumer.wait("p", Seq(1), LONG).unwrap();
    consumer.close().unwrap();
    near.app.publish("p", "second");
    eventually(|| source.appended() == Some(Seq(2)));

    let slow = App::connect(&near.database).unwrap().transact(Mode::Write, |run| {
        run(App::<F::Database>::PUBLISH, &[Value::Text("p"), Value::Bytes(Some(b"slow"))])?;
        let consumer = far.node.consumer("c").run(far.inbox())?;
        consumer.wait("p", Seq(2), LONG)?;
        // Where writers do not take turns, a row with a higher id is committed and sent first.
        if !F::Database::IS_EXCLUSIVE {
            near.app.publish("p", "quick");
            consumer.wait("p", Seq(3), LONG)?;
        }
        Ok(())
    });
    slow.unwrap();
    let expected =
        if F::Database::IS_EXCLUSIVE { "first second slow" } else { "first second quick slow" };
    eventually(|| far.app.inbox() == expected);
}

/// Loses the reply to every third commit.
struct Forgetful<S>(S, u32);

impl<S: Sink> Sink for Forgetful<S> {
    fn attach(&mut self, consumer: &str) {
        self.0.attach(consumer);
    }

    fn load(&mut self) -> Result<Checkpoint, Fault> {
        self.0.load()
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.0.commit(group)?;
        self.1 += 1;
        if self.1.is_multiple_of(3) { Err("the reply was lost".into()) } else { Ok(()) }
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.0.sync()
    }
}

pub fn two_copies_of_a_consumer_and_lost_replies_still_give_each_effect_once<F: Fixture>(
    fixture: &F,
) {
    let ((mut near, mut far), dir) = (pair(fixture), tempfile::tempdir().unwrap());
    // A holder serves one subscription to a name, so the second copy comes by a relay.
    let twin = Site::on(far.database.clone(), "twin").linked_with(&near);
    twin.node.relay("relay").run(&dir, MIB).unwrap();
    let second = Site::on(far.database.clone(), "second").linked_with(&twin);
    let copies = [&far, &second]
        .map(|site| site.node.consumer("c").run(Forgetful(site.inbox(), 0)).unwrap());
    let _source = near.serve("p");
    for round in 0..100 {
        near.app.publish("p", &numbers(10 * round + 1..=10 * round + 10));
        copies[round as usize % 2].wait("p", Seq(10 * round + 1), LONG).unwrap();
    }
    copies.iter().for_each(|copy| copy.wait("p", Seq(1000), LONG).unwrap());
    assert_eq!(far.app.inbox(), numbers(1..=1000));
}

pub fn an_op_that_always_fails_is_named_while_other_producers_go_on_and_can_be_parked<
    F: Fixture,
>(
    fixture: &F,
) {
    let (mut near, mut far) = pair(fixture);
    let _sources = [near.serve("bad"), near.serve("good")];
    let picky = || {
        let sink = TableSink::<F::Database>::open_bulk(far.database.clone(), |tx, group| {
            F::Database::fill_inbox(tx, group)?;
            if group.ops().any(|op| op.payload() == b"poison") {
                Err("it is poison".into())
            } else {
                Ok(())
            }
        });
        sink.unwrap()
    };
    let consumer = far.node.consumer("c").run(picky()).unwrap();
    near.app.publish("bad", "a poison b");
    far.told(r#"op 2 of "bad" failed: it is poison"#);
    near.app.publish("good", "c");
    consumer.wait("good", Seq(1), LONG).unwrap();
    // The sink may be stopped just after one of the failures.
    let _ = consumer.close();

    far.node
        .consumer("c")
        .on_failure(OnFailure::Park)
        .run(picky())
        .unwrap()
        .wait("bad", Seq(3), LONG)
        .unwrap();
    assert_eq!(far.app.inbox(), "a c b");
    assert_eq!(
        far.app
            .column("SELECT payload FROM oncewire_parked WHERE seq = 2 AND fault = 'it is poison'"),
        ["poison"]
    );
}

pub fn another_replica_takes_over_when_the_holder_of_the_lock_has_gone<F: Fixture>(fixture: &F) {
    let (mut near, mut far) = pair(fixture);
    let replica = Site::on(near.database.clone(), "replica").linked_with(&far);
    let (holder, consumer) = (near.serve("p"), far.node.consumer("c").run(far.inbox()).unwrap());
    near.app.publish("p", "a b");
    consumer.wait("p", Seq(2), LONG).unwrap();
    let spare = replica
        .node
        .source("p")
        .run(Outbox::<F::Database>::open(replica.database.clone()).unwrap())
        .unwrap();
    replica.told("another node holds its lock");
    assert_eq!(spare.appended(), None);

    holder.close();
    near.app.publish("p", "c");
    consumer.wait("p", Seq(3), LONG).unwrap();
    assert_eq!((far.app.inbox(), spare.appended()), ("a b c".into(), Some(Seq(3))));
}

pub fn a_restored_database_is_a_fork_that_an_inbox_can_roll_back<F: Fixture>(fixture: &F) {
    let (mut near, mut far) = pair(fixture);
    let (source, consumer) = (near.serve("p"), far.node.consumer("c").run(far.inbox()).unwrap());
    near.app.publish("p", "a");
    consumer.wait("p", Seq(1), LONG).unwrap();
    let backup = fixture.make("backup", Some("near"));
    near.app.publish("p", "b c");
    consumer.wait("p", Seq(3), LONG).unwrap();
    source.close();

    let mut restored = Site::on(backup, "restored").linked_with(&far);
    restored.app.publish("p", "X Y Z");
    let _source = restored.serve("p");
    let Err(WaitError::Halted(halt)) = consumer.wait("p", Seq(4), LONG) else { panic!("no halt") };
    assert!(matches!(halt.cause(), Cause::Fork { common: Seq(1), .. }), "{halt}");
    consumer.resolve("p", OnFork::RollBack, None).unwrap();
    consumer.wait("p", Seq(4), LONG).unwrap();
    assert_eq!(far.app.inbox(), "a X Y Z");
    assert_eq!(far.app.column("SELECT payload FROM oncewire_parked ORDER BY id"), ["b", "c"]);
}

pub fn tables_that_are_restored_under_a_running_outbox_are_a_fork_too<F: Fixture>(fixture: &F) {
    let (mut near, mut far) = pair(fixture);
    let builder = far.node.consumer("c").on_fork(OnFork::RollBack);
    let (_source, consumer) = (
        near.node.source("p").run(Outbox::<F::Database>::open(near.database.clone()).unwrap()),
        builder.run(far.inbox()).unwrap(),
    );
    near.app.publish("p", "a");
    consumer.wait("p", Seq(1), LONG).unwrap();
    near.app.execute("CREATE TABLE backup AS SELECT * FROM oncewire_producers");
    near.app.publish("p", "b");
    consumer.wait("p", Seq(2), LONG).unwrap();

    let restore = [
        "DELETE FROM oncewire_log WHERE last_seq > 1",
        "UPDATE oncewire_producers SET (head, state) = (SELECT head, state FROM backup)",
    ];
    // In PostgreSQL this may collide with the outbox's own upkeep, which then fails and opens again.
    near.app
        .transact(Mode::Write, |run| restore.iter().try_for_each(|sql| run(sql, &[]).map(drop)))
        .unwrap();
    far.told("rolling back");
    near.app.publish("p", "X");
    eventually(|| far.app.inbox() == "a X");
}

pub fn ops_are_trimmed_once_they_are_durable_everywhere_and_old_enough<F: Fixture>(fixture: &F) {
    let (mut near, far) = pair(fixture);
    let outbox =
        |minimum| Outbox::<F::Database>::open(near.database.clone()).unwrap().retain_for(minimum);
    let sources = [("prompt", Duration::ZERO), ("pinned", Duration::ZERO), ("retained", LONG)].map(
        |(name, minimum)| {
            let builder = near.node.source(name);
            if name == "pinned" { builder.expect_consumer("absent") } else { builder }
                .run(outbox(minimum))
                .unwrap()
        },
    );
    let consumer = far.node.consumer("c").run(far.inbox()).unwrap();
    let kept = |near: &mut Site<F::Database>| {
        near.app.column("SELECT DISTINCT producer FROM oncewire_log ORDER BY producer")
    };
    // By the second trimming, the others have had their turn too.
    for round in 1..=2 {
        for source in sources.iter().rev() {
            near.app.publish(source.name(), "op");
            consumer.wait(source.name(), Seq(round), LONG).unwrap();
        }
        eventually(|| kept(&mut near) == ["pinned", "retained"]);
    }
    assert!(
        sources[1].consumers().iter().any(|known| known.name == "absent" && known.pins_ring)
            && sources[1].forget("absent")
    );
    eventually(|| kept(&mut near) == ["retained"]);
    let late = far.node.consumer("late").from("prompt").run(far.inbox()).unwrap();
    assert!(
        matches!(late.wait("prompt", Seq(1), LONG), Err(WaitError::Halted(halt)) if matches!(halt.cause(), Cause::Gap { .. }))
    );
}

pub fn a_reply_never_commits_before_its_question_though_send_and_recv_share_only_a_database<
    F: Fixture,
>(
    fixture: &F,
) {
    let (mut asker, hearer) = pair(fixture);
    let answerer = Site::on(hearer.database.clone(), "answerer");
    let mut reader = Site::new(fixture, "reader").linked_with(&answerer);
    let reply = TableSink::<F::Database>::open(hearer.database.clone(), move |tx, _| {
        let values = [Value::Text("replies"), Value::Bytes(Some(b"reply"))];
        F::Database::execute(tx, App::<F::Database>::PUBLISH, &values).map(drop)
    });
    hearer.node.consumer("hearer").from("questions").run(reply.unwrap()).unwrap();
    let _sources = [asker.serve("questions"), answerer.serve("replies")];
    let consumer = reader.node.consumer("reader").run(reader.inbox()).unwrap();
    asker.app.publish("questions", "question");

    reader.told(r#"holds op 1 of "replies" until it has op 1 of "questions""#);
    reader = reader.linked_with(&asker);
    consumer.wait("replies", Seq(1), LONG).unwrap();
    assert_eq!(reader.app.inbox(), "question reply");
}

pub fn a_late_comer_can_start_anywhere_with_a_filter_that_is_then_stored<F: Fixture>(fixture: &F) {
    let (mut near, mut far) = pair(fixture);
    let source = near.serve("p");
    near.app.publish("p", &numbers(1..=20_000));
    eventually(|| source.appended() == Some(Seq(20_000)));
    source.close();
    let (time, source) = (SystemTime::now(), near.serve("p"));
    near.app.publish("p", "20001 20002");
    eventually(|| source.appended() == Some(Seq(20_002)));
    for (start, first) in
        [(Start::Earliest, 1), (Start::Seq(Seq(12_345)), 12_345), (Start::Time(time), 20_001)]
    {
        let (seen, seqs) = mpsc::channel();
        let sink = MemorySink::new(move |op| {
            Ok(seen.send((op.seq().0, str::from_utf8(op.payload())?.parse()?))?)
        });
        far.node
            .consumer(&format!("from {first}"))
            .start(start)
            .run(sink)
            .unwrap()
            .wait("p", Seq(20_002), LONG)
            .unwrap();
        assert!(seqs.try_iter().eq((first..=20_002).map(|seq| (seq, seq))));
    }

    let filtered =
        far.node.consumer("c").filter(Filter::new().key_prefix("2000")).run(far.inbox()).unwrap();
    filtered.wait("p", Seq(20_002), LONG).unwrap();
    filtered.close().unwrap();
    assert_eq!(far.app.inbox(), "2000 20000 20001 20002");
    assert!(matches!(far.node.consumer("c").run(far.inbox()), Err(Error::FilterChanged)));
}

pub fn tables_of_a_later_version_and_ops_over_the_limit_are_refused<F: Fixture>(fixture: &F) {
    let (mut near, far) = pair(fixture);
    let mut insert = |len| {
        let payload = vec![b'x'; len];
        let values = [Value::Text("p"), Value::Bytes(Some(&payload))];
        near.app.transact(Mode::Write, |run| {
            run("INSERT INTO oncewire_outbox (producer, payload) VALUES ($1, $2)", &values)
        })
    };
    assert!(insert((31 << 20) + 1).unwrap_err().to_string().contains("at most 31 MiB"));
    let lengths = [31 << 20, 0, 300 << 10];
    lengths.iter().for_each(|&len| drop(insert(len).unwrap()));
    let (_source, (seen, ops)) = (near.serve("p"), mpsc::channel());
    far.node
        .consumer("c")
        .run(MemorySink::new(move |op| Ok(seen.send((op.key().is_some(), op.payload().len()))?)))
        .unwrap();
    lengths.iter().for_each(|&len| assert_eq!(ops.recv_timeout(LONG), Ok((false, len))));

    near.app.execute("UPDATE oncewire_schema SET version = 2");
    assert!(
        Outbox::<F::Database>::open(near.database).unwrap_err().to_string().contains("version 2")
    );
}
