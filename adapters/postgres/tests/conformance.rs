//! The suite that every adapter passes, and what is peculiar to PostgreSQL. Each test starts a server.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use oncewire::{Event, MIB, Node, Ring, Seq};
use oncewire_postgres::{Postgres, PostgresOutbox, PostgresSink, init};
use oncewire_sql::database::{Mode, Value};
use oncewire_testkit::conformance::{Fixture, Site};
use oncewire_testkit::{App, Cluster, LONG, eventually, run};

struct Server(Cluster, Mutex<BTreeMap<String, String>>);

impl Default for Server {
    fn default() -> Self {
        Self(Cluster::start(), Mutex::default())
    }
}

impl Fixture for Server {
    type Database = Postgres;

    fn make(&self, name: &str, backup_of: Option<&str>) -> Postgres {
        let (url, mut urls) = (self.0.database(name), self.1.lock().unwrap());
        if let Some(original) = backup_of {
            let dump = self.0.dir.path().join("dump");
            run(Command::new("pg_dump").arg("--file").arg(&dump).arg(&urls[original]));
            restore(&dump, &url);
        }
        urls.insert(name.into(), url.clone());
        init(&url).map(|()| url.into()).unwrap()
    }

    fn golden(&self) -> Postgres {
        let url = self.0.database("golden");
        restore(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/v1/shop.sql").as_ref(), &url);
        url.into()
    }

    fn upgrade(database: Postgres) {
        init(database).unwrap();
    }
}

fn restore(dump: &Path, url: &str) {
    run(Command::new("psql").args(["--set=ON_ERROR_STOP=1", "--file"]).arg(dump).arg(url));
}

oncewire_testkit::conformance!(Server, ignore = "needs PostgreSQL: run .ci/postgres install");

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn servers_that_are_stopped_in_immediate_mode_under_load_lose_and_repeat_nothing() {
    let servers = [(); 2].map(|()| Server::default());
    let mut near = Site::new(&servers[0], "near");
    let far = Site::new(&servers[1], "far").linked_with(&near);
    near.app.transact(Mode::Durable, |run| run("CREATE TABLE facts (fact BYTEA)", &[])).unwrap();
    let outbox = PostgresOutbox::open(near.database.clone()).unwrap().retain_for(Duration::ZERO);
    let (_source, consumer) = (
        near.node.source("p").run(outbox).unwrap(),
        far.node.consumer("c").run(far.inbox()).unwrap(),
    );

    let is_over = AtomicBool::new(false);
    let write = |writer| {
        let mut app = None;
        for fact in (0..)
            .map(|number| format!("{writer}:{number}"))
            .take_while(|_| !is_over.load(Ordering::Relaxed))
        {
            let fact = Value::Bytes(Some(fact.as_bytes()));
            app = app.or_else(|| App::connect(&near.database).ok()).and_then(|mut app| {
                let done = app.transact(Mode::Write, |run| {
                    run("INSERT INTO facts VALUES ($1)", &[fact])?;
                    run(App::<Postgres>::PUBLISH, &[Value::Text("p"), fact])
                });
                done.ok().map(|_| app)
            });
            thread::sleep(Duration::from_millis(if app.is_some() { 1 } else { 100 }));
        }
    };
    let committed = || consumer.producers().pop().map_or(0, |known| known.progress.committed.seq.0);
    thread::scope(|scope| {
        (0..16).for_each(|writer| drop(scope.spawn(move || write(writer))));
        let crashes = scope.spawn(|| {
            for round in 0..10 {
                let goal = committed() + 1000;
                eventually(|| committed() >= goal);
                servers[round % 2].0.crash();
                servers[round % 2].0.restart();
            }
        });
        let outcome = crashes.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });

    // Commits that waited for no sync may be gone, but then so are their ops.
    let facts =
        App::connect(&near.database).unwrap().column("SELECT fact FROM facts ORDER BY fact");
    let mut far_app = App::connect(&far.database).unwrap();
    eventually(|| far_app.column("SELECT payload FROM oncewire_inbox ORDER BY payload") == facts);
    let mut events = std::iter::from_fn(|| far.node.next_event(Duration::ZERO));
    assert!(facts.len() >= 5000 && !events.any(|event| matches!(event, Event::Halted { .. })));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
async fn it_can_be_set_up_from_async_code_and_a_swallowed_error_is_no_commit() {
    let (cluster, node) = (Cluster::start(), Node::builder("n").spawn().unwrap());
    let url = cluster.database("db");
    init(&url).unwrap();
    drop(PostgresOutbox::open(&url).unwrap());
    let (call, calls) = std::sync::mpsc::channel();
    let mut has_erred = false;
    let sink = PostgresSink::open(&url, move |tx, _| {
        if !std::mem::replace(&mut has_erred, true) {
            assert!(tx.batch_execute("SELECT 1 / 0").is_err());
        }
        Ok(call.send(())?)
    });
    let consumer = node.consumer("c").run(sink.unwrap()).unwrap();
    node.producer("p", Ring::memory(MIB).unwrap()).unwrap().append("op").unwrap();
    consumer.wait("p", Seq(1), LONG).unwrap();
    assert_eq!(calls.try_iter().count(), 2, "the op must come again");
}
