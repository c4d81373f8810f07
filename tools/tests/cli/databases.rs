//! `init`, and `send` and `recv` on databases.

use std::time::Duration;

use oncewire_postgres::Postgres;
use oncewire_sql::database::Database;
use oncewire_sqlite::Sqlite;
use oncewire_testkit::{App, Cluster};
use rustix::process::Signal;

use crate::support::*;

const ROWS: u64 = 300_000;

/// `fill` inserts all the rows in one transaction. Each flag names the database that goes with it.
fn survive_kills<D: Database>(site: &Site, [near, far]: [(String, D); 2], fill: &'static str) {
    [&near, &far, &far]
        .iter()
        .for_each(|(flag, _)| _ = site.start(&format!("init {flag}")).ends(0, ""));
    let [mut outbox, mut inbox] =
        [&near, &far].map(|(_, database)| App::connect(database).unwrap());
    let commands = [
        format!("send --producer p --expect c --retain 0 --listen @ {}", near.0),
        format!("recv --consumer c --connect @ {}", far.0),
    ];
    let (mut running, mut rng) =
        (commands.each_ref().map(|args| site.start(args)), fastrand::Rng::with_seed(1));
    outbox.execute(fill);

    let mut last = || {
        inbox
            .column("SELECT seq FROM oncewire_inbox ORDER BY id DESC LIMIT 1")
            .pop()
            .map_or(0, |seq| seq.parse().unwrap())
    };
    for goal in (0..ROWS).step_by(ROWS as usize / 20) {
        eventually(|| last() >= goal);
        std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        let victim = rng.usize(..2);
        assert!(!running[victim].has_ended(), "{}", running[victim].stderr());
        running[victim].child.kill().and_then(|()| running[victim].child.wait()).unwrap();
        running[victim] = site.start(&commands[victim]);
    }
    eventually(|| last() == ROWS);
    assert!(inbox.inbox().split(' ').eq((1..=ROWS).map(|row| row.to_string())));
    eventually(|| outbox.column("SELECT last_seq FROM oncewire_log").is_empty());
    outbox.publish("p", "last");
    eventually(|| inbox.column("SELECT key FROM oncewire_inbox WHERE seq = 300001") == ["last"]);
    running.iter_mut().for_each(|command| _ = command.signal(Signal::TERM).ends(0, ""));
}

#[test]
fn each_op_of_a_large_sqlite_transaction_arrives_once_while_both_ends_are_killed() {
    let site = Site::new();
    let databases = ["near.db", "far.db"]
        .map(|name| (format!("--sqlite {name}"), Sqlite::from(site.path(name))));
    survive_kills(
        &site,
        databases,
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300000) \
        INSERT INTO oncewire_outbox (producer, payload) SELECT 'p', i FROM n",
    );
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn each_op_of_a_large_postgres_transaction_arrives_once_while_both_ends_are_killed() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let databases = ["near", "far"]
        .map(|name| cluster.database(name))
        .map(|url| (format!("--postgres {url}"), Postgres::from(url)));
    survive_kills(
        &site,
        databases,
        "INSERT INTO oncewire_outbox (producer, payload) \
        SELECT 'p', i::text::bytea FROM generate_series(1, 300000) AS i",
    );
}

#[test]
fn a_database_that_is_missing_or_mixed_with_a_ring_is_refused_with_the_way_out() {
    let site = Site::new();
    site.start("recv --consumer c --sqlite typo.db --connect @").ends(1, "oncewire init");
    site.start("send --producer p --sqlite a.db --ring r --connect @")
        .ends(2, "cannot be used with");
    site.start("recv --consumer c --sqlite a.db --out f --connect @")
        .ends(2, "cannot be used with");
    site.start("send --producer p --connect @").ends(2, "--ring");
    site.start("init").ends(2, "--sqlite");
    assert!(!site.path("typo.db").exists());
}
