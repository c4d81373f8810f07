//! Failovers, poolers, locks and tenants, as a platform team has them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use oncewire::groups::{GroupStore, Member};
use oncewire::status::StallCause;
use oncewire::{Consumer, MIB, Node, OnFailure, Producer, Ring, Seq, Until};
use oncewire_postgres::postgres::fallible_iterator::FallibleIterator;
use oncewire_postgres::postgres::{Client, NoTls};
use oncewire_postgres::{Postgres, PostgresGroup, PostgresOutbox, PostgresSink, init, upgrade};
use oncewire_testkit::conformance::Site;
use oncewire_testkit::{Cluster, LONG, eventually, psql};

const INBOX: &str =
    "SELECT string_agg(convert_from(payload, 'UTF8'), ' ' ORDER BY id) FROM oncewire_inbox";

fn server() -> (Cluster, String) {
    let cluster = Cluster::start();
    let url = cluster.database("db");
    init(&url).unwrap();
    (cluster, url)
}

fn connect(url: &str) -> Client {
    Client::connect(url, NoTls).unwrap()
}

fn producing() -> (Node, Producer) {
    let node = Node::builder("producer").listen("127.0.0.1:0").spawn().unwrap();
    let producer = node.producer("p", Ring::memory(MIB).unwrap()).unwrap();
    (node, producer)
}

/// It parks an op at the first failure that is counted against that.
fn strict(node: &Node, sink: PostgresSink) -> Consumer {
    node.consumer("c").attempts(1).on_failure(OnFailure::Park).run(sink).unwrap()
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_sink_whose_name_leads_to_a_standby_for_a_while_finds_the_primary_and_blames_no_op() {
    let ((primary, url), (node, mut producer)) = (server(), producing());
    let standby = primary.standby();
    let name = Arc::new(Mutex::new(url.clone()));
    let looked_up = name.clone();
    let database = Postgres::with(move || Ok(Client::connect(&looked_up.lock().unwrap(), NoTls)?));
    let consumer = strict(&node, PostgresSink::inbox(database).unwrap());
    consumer.wait("p", producer.append("a").unwrap(), LONG).unwrap();

    *name.lock().unwrap() = standby.url("db");
    psql(
        &url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'db' AND pid <> pg_backend_pid()",
    );
    let last = producer.append("b").unwrap();
    eventually(|| {
        let stall = node.status().consumers.remove(0).stall;
        stall.is_some_and(|stall| {
            stall.cause == StallCause::FailingSink && stall.detail.contains("standby")
        })
    });
    *name.lock().unwrap() = url.clone();
    consumer.wait("p", last, LONG).unwrap();
    assert_eq!(psql(&url, INBOX), "a b");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_outbox_and_a_sink_follow_a_failover_to_a_synchronous_standby() {
    let (primary, _) = server();
    let standby = primary.standby();
    primary.set("synchronous_standby_names", "*");
    let url = format!("postgres://postgres@{},{}/db", standby.address, primary.address);
    let mut site = Site::<Postgres>::on(url.into(), "site");
    let (source, consumer) = (site.serve("p"), strict(&site.node, site.inbox()));
    site.app.publish("p", "a b");
    eventually(|| source.consumers().iter().any(|known| known.progress.durable.seq == Seq(2)));

    primary.crash();
    eventually(|| site.node.status().sources[0].fault.is_some());
    psql(&standby.url("db"), "SELECT pg_promote()");
    psql(&standby.url("db"), "INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'c')");
    consumer.wait("p", Seq(3), LONG).unwrap();
    assert_eq!(psql(&standby.url("db"), INBOX), "a b c");
    eventually(|| site.node.status().problems().is_empty());
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_wait_for_a_synchronous_standby_shows_at_the_outbox_and_at_the_sink() {
    let (cluster, url) = server();
    let (mut site, (node, mut producer)) = (Site::<Postgres>::on(url.into(), "site"), producing());
    let (source, _consumer) = (site.serve("p"), strict(&node, site.inbox()));
    eventually(|| source.appended().is_some());
    cluster.set("synchronous_standby_names", "absent");
    let says = |node: &Node, text| node.status().problems().iter().any(|line| line.contains(text));
    // Commits begin to wait a moment after the setting shows.
    eventually(|| {
        site.app.publish("p", "a");
        producer.append("a").unwrap();
        std::thread::sleep(Duration::from_millis(100));
        says(&site.node, "waits for a synchronous standby")
            && says(&node, "its sink has not answered")
    });
    cluster.set("synchronous_standby_names", "");
    eventually(|| {
        site.node.status().sources[0].fault.is_none() && node.status().problems().is_empty()
    });
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_lost_connection_a_lock_timeout_and_a_deadlock_are_no_attempts_of_an_op() {
    let ((_cluster, url), (node, mut producer)) = (server(), producing());
    let mut rival = connect(&url);
    rival.batch_execute("SET deadlock_timeout = '1h'; SELECT pg_advisory_lock(1)").unwrap();
    let (mut tries, (locked, is_locked)) = (0, mpsc::channel());
    let sink = PostgresSink::open(&url, move |tx, op| {
        tries += 1;
        match (tries, op.payload()) {
            (_, b"poison") => tx.batch_execute("SELECT 1 / 0")?,
            (1, _) => tx
                .batch_execute("SELECT pg_terminate_backend(pg_backend_pid()); SELECT pg_sleep(60)")
                .map_err(|error| error.to_string())?,
            (2, _) => {
                tx.batch_execute("SET LOCAL lock_timeout = 1; SELECT pg_advisory_xact_lock(1)")?
            }
            (3, _) => {
                tx.batch_execute("SELECT pg_advisory_xact_lock(2)")?;
                locked.send(())?;
                eventually(|| {
                    !tx.query("SELECT FROM pg_locks WHERE NOT granted", &[]).unwrap().is_empty()
                });
                tx.batch_execute("SELECT pg_advisory_xact_lock(1)")?;
            }
            _ => tx.batch_execute("CREATE TABLE done ()")?,
        }
        Ok(())
    });
    let consumer = strict(&node, sink.unwrap());
    let first = producer.append("healthy").unwrap();
    is_locked.recv_timeout(LONG).unwrap();
    rival.batch_execute("SELECT pg_advisory_xact_lock(2)").unwrap();
    consumer.wait("p", first, LONG).unwrap();
    consumer.wait("p", producer.append("poison").unwrap(), LONG).unwrap();
    assert_eq!(psql(&url, "TABLE done; SELECT seq FROM oncewire_parked"), "2");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_sink_that_is_stuck_in_its_transaction_is_evicted_by_its_replacement_and_commits_nothing() {
    let ((_cluster, url), (origin, mut producer)) = (server(), producing());
    psql(&url, "CREATE TABLE effects (by TEXT)");
    let ((entered, has_entered), (thaw, thawed)) = (mpsc::channel(), mpsc::channel::<()>());
    let frozen = PostgresSink::open(&url, move |tx, _| {
        tx.batch_execute("INSERT INTO effects VALUES ('frozen')")?;
        let _ = (entered.send(()), thawed.recv());
        Ok(())
    });
    // A holder serves one subscription to a name, so the replacement comes by a relay.
    let linked = |name, to: &Node| {
        Node::builder(name).listen("127.0.0.1:0").connect(to.local_addrs()[0]).spawn().unwrap()
    };
    let (hub, stuck) = (linked("hub", &origin), linked("stuck", &origin));
    let dir = tempfile::tempdir().unwrap();
    hub.relay("relay").run(&dir, MIB).unwrap();
    let old = strict(&stuck, frozen.unwrap());
    eventually(|| producer.consumers().len() == 2);
    let last = producer.append("op").unwrap();
    has_entered.recv_timeout(LONG).unwrap();

    let node = linked("new", &hub);
    let sink = PostgresSink::open(&url, |tx, _| {
        Ok(tx.batch_execute("INSERT INTO effects VALUES ('new')")?)
    });
    strict(&node, sink.unwrap()).wait("p", last, LONG).unwrap();
    drop(thaw);
    old.wait("p", last, LONG).unwrap();
    assert_eq!(psql(&url, "TABLE effects; TABLE oncewire_parked"), "new");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn writers_notify_only_an_outbox_that_sleeps_and_a_commit_wakes_the_readers_of_the_inbox() {
    let (_cluster, url) = server();
    let (mut site, mut reader) = (Site::<Postgres>::on(url.as_str().into(), "site"), connect(&url));
    reader.batch_execute("LISTEN oncewire; LISTEN oncewire_inbox").unwrap();
    let mut next =
        || reader.notifications().timeout_iter(LONG).next().unwrap().unwrap().channel().to_owned();
    site.app.publish("p", "unheard");
    let (_source, consumer) = (site.serve("p"), strict(&site.node, site.inbox()));
    assert_eq!(next(), "oncewire_inbox");

    let is_asleep = "SELECT NOT pg_try_advisory_xact_lock_shared(\
        hashtextextended('p', -1 - 'oncewire_outbox'::regclass::oid::bigint))";
    eventually(|| psql(&url, is_asleep) == "t");
    let mut slow = connect(&url);
    slow.batch_execute(
        "BEGIN; INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'slow')",
    )
    .unwrap();
    site.app.publish("p", "overlapping");
    assert_eq!([next(), next()], ["oncewire", "oncewire_inbox"]);
    slow.batch_execute("COMMIT").unwrap();
    consumer.wait("p", Seq(3), LONG).unwrap();
    eventually(|| psql(&url, is_asleep) == "t");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_outbox_whose_writer_did_not_notify_is_woken_all_the_same() {
    let (_cluster, url) = server();
    let (mut site, mut slow) = (Site::<Postgres>::on(url.as_str().into(), "site"), connect(&url));
    slow.batch_execute(
        "BEGIN; INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'slow')",
    )
    .unwrap();
    let source = site
        .node
        .source("p")
        .poll_every(10 * LONG)
        .run(PostgresOutbox::open(&url).unwrap())
        .unwrap();
    site.app.publish("p", "quick");
    eventually(|| source.appended() == Some(Seq(1)));
    slow.batch_execute("COMMIT").unwrap();
    eventually(|| source.appended() == Some(Seq(2)));
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer: run .ci/postgres install"]
fn through_a_pooler_sinks_work_and_leak_no_setting_and_an_outbox_is_refused_by_name() {
    let (cluster, (node, mut producer)) = (Cluster::start(), producing());
    let (direct, pooler) = (cluster.database("db"), cluster.pooler());
    let url = pooler.url("db");
    init(&url).unwrap();
    let refusal = || PostgresOutbox::open(&url).unwrap_err().to_string();
    assert!(refusal().contains("PgBouncer"), "{}", refusal());
    // Each of the pool's connections, all at once.
    let settings = || {
        let mut clients = [(); 3].map(|()| connect(&url));
        let mut transactions = clients.each_mut().map(|client| client.transaction().unwrap());
        let sql = "SELECT name || '=' || setting FROM pg_settings \
            UNION SELECT statement FROM pg_prepared_statements";
        let rows = transactions.iter_mut().flat_map(|tx| tx.query_typed(sql, &[]).unwrap());
        BTreeSet::<String>::from_iter(rows.map(|row| row.get(0)))
    };
    let before = settings();
    assert!(refusal().contains("PgBouncer"), "{}", refusal());

    let _consumer = strict(&node, PostgresSink::inbox(&url).unwrap());
    let _member =
        Member::builder("g").partitions(2).run(&node, PostgresGroup::inbox(&url).unwrap()).unwrap();
    eventually(|| producer.consumers().len() == 3);
    for round in 0..40 {
        let last = producer.append("op").unwrap();
        // The pooler's clients see nothing of a crash that comes between their transactions.
        if round == 20 {
            cluster.crash();
            cluster.restart();
        }
        producer.wait(last, Until::Durable, LONG).unwrap();
    }
    let twice =
        "SELECT count(*) FROM (SELECT FROM oncewire_inbox GROUP BY seq HAVING count(*) = 2) AS ops";
    assert_eq!(psql(&direct, twice), "40");
    assert_eq!(&settings() - &before, BTreeSet::new());
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn each_tenant_gets_tables_in_the_first_schema_of_its_search_path() {
    let (_cluster, url) = server();
    psql(&url, r#"CREATE SCHEMA "South""#);
    let tenant = |path: &str| format!("{url}?options=-c%20search_path%3D{path}");
    let refusal = init(tenant("South,public")).unwrap_err().to_string();
    assert!(refusal.contains(r#""south", does not exist"#), "{refusal}");
    let south = tenant("%22South%22,public");
    init(&south).and_then(|()| init(&south)).unwrap();

    let mut sites = [&url, &south].map(|url| Site::<Postgres>::on(url.into(), "site"));
    for (site, word) in sites.iter_mut().zip(["public", "south"]) {
        site.app.publish("p", word);
    }
    for (site, word) in sites.iter_mut().zip(["public", "south"]) {
        let _source = site.serve("p");
        strict(&site.node, site.inbox()).wait("p", Seq(1), LONG).unwrap();
        assert_eq!(site.app.inbox(), word);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_outbox_that_runs_while_its_tenant_gets_tables_never_mixes_the_two_sets() {
    let (_cluster, url) = server();
    psql(&url, "CREATE SCHEMA south");
    let (south, node) = (
        format!("{url}?options=-c%20search_path%3Dsouth,public"),
        Node::builder("n").spawn().unwrap(),
    );
    let _source = node.source("p").run(PostgresOutbox::open(&south).unwrap()).unwrap();
    let head = |schema| psql(&url, &format!("SELECT head FROM {schema}.oncewire_producers"));
    let insert = "INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'op')";
    psql(&url, insert);
    eventually(|| head("public") == "1");

    init(&south).unwrap();
    psql(&south, &format!("ANALYZE public.oncewire_outbox; {insert}"));
    eventually(|| psql(&url, "SELECT count(*) FROM south.oncewire_outbox") == "0");
    assert_eq!([head("public"), head("south")], ["1", "1"]);
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_replica_that_waits_for_the_lock_keeps_its_connection() {
    let (_cluster, url) = server();
    let site = Site::<Postgres>::on(url.as_str().into(), "site");
    let holder = site.serve("p");
    eventually(|| holder.appended().is_some());
    let connections = Arc::new(AtomicU32::new(0));
    let (counted, spare_url) = (connections.clone(), format!("{url}?application_name=spare"));
    let outbox = PostgresOutbox::open(Postgres::with(move || {
        counted.fetch_add(1, Ordering::Relaxed);
        Ok(Client::connect(&spare_url, NoTls)?)
    }));
    let (at_first, node) =
        (connections.load(Ordering::Relaxed), Node::builder("spare").spawn().unwrap());
    let _spare = node.source("p").run(outbox.unwrap()).unwrap();
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'spare' \
        AND query_start > backend_start + interval '2 s'";
    eventually(|| psql(&url, sql) == "1");
    assert_eq!(connections.load(Ordering::Relaxed), at_first);
    assert!(node.status().problems().is_empty());
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_upgrade_that_cannot_be_made_leaves_old_tables_working_and_says_why() {
    let cluster = Cluster::start();
    let url = cluster.database("db");
    psql(&url, include_str!("../src/schema.sql"));
    psql(
        &url,
        "DROP TRIGGER oncewire_hint ON oncewire_outbox; CREATE USER app IN ROLE pg_read_all_data",
    );
    let as_app = url.replace("postgres@", "app@");
    init(&as_app).unwrap();
    assert!(upgrade(&as_app).unwrap_err().to_string().contains("as their owner"));

    let mut backup = connect(&url);
    backup.batch_execute("BEGIN; TABLE oncewire_inbox").unwrap();
    assert!(upgrade(&url).unwrap_err().to_string().contains("long transaction"));
    assert!(PostgresOutbox::open(&url).unwrap().is_outdated().unwrap());
    drop(backup);
    upgrade(&url).unwrap();
    assert_eq!(
        psql(&url, "TABLE oncewire_schema; SELECT FROM pg_trigger WHERE tgname = 'oncewire_hint'"),
        "1|2"
    );
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_outbox_and_a_sink_that_connect_well_but_never_commit_are_failing_without_a_break() {
    let (_cluster, url) = server();
    let (mut site, (node, mut producer)) =
        (Site::<Postgres>::on(url.as_str().into(), "site"), producing());
    psql(&url, "ALTER TABLE oncewire_log ADD CONSTRAINT broken CHECK (false)");
    let sink =
        PostgresSink::open(&url, |tx, _| Ok(tx.batch_execute("DO 'BEGIN RAISE disk_full; END'")?));
    let (_source, _consumer) = (site.serve("p"), strict(&node, sink.unwrap()));
    site.app.publish("p", "a");
    producer.append("a").unwrap();
    let outbox = || site.node.status().sources.remove(0);
    let is_failing = || outbox().fault.is_some() && node.status().sinks[0].stall.is_some();
    eventually(is_failing);
    eventually(|| {
        assert!(is_failing());
        outbox().lag_s > 4.0
    });
    assert_eq!(outbox().backlog.rows, 1);
    psql(&url, "ALTER TABLE oncewire_log DROP CONSTRAINT broken");
    eventually(|| outbox().fault.is_none());
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_member_may_pause_while_it_only_reads_its_group() {
    let (_cluster, url) = server();
    let mut store = PostgresGroup::inbox(url.as_str()).unwrap();
    assert!(store.swap("g", b"", b"members").unwrap());
    // The record now reads as the reader's own limit on pauses.
    psql(
        &url,
        "ALTER TABLE oncewire_groups RENAME TO stored; \
         CREATE VIEW oncewire_groups AS SELECT name, resets, start_seq, start_us, producers, \
         convert_to(current_setting('idle_in_transaction_session_timeout'), 'UTF8') AS roll FROM stored",
    );
    assert_eq!(store.read("g").unwrap().0, b"0");
}
