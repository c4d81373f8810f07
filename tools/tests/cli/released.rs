//! Today's command beside the one of the last release: they link, and what that one stored opens whole.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use oncewire_postgres::Postgres;
use oncewire_sql::database::Database;
use oncewire_sqlite::Sqlite;
use oncewire_testkit::{App, Cluster, run};
use rustix::process::Signal;

use crate::support::*;

const COMMIT: &str = include_str!("../../../.ci/released");

static RELEASED: LazyLock<PathBuf> = LazyLock::new(|| {
    let commit = COMMIT.trim();
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("released-{commit}"));
    let (archive, repository) =
        (dir.join("source.tar"), concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    fs::create_dir_all(&dir).unwrap();
    run(Command::new("git")
        .current_dir(repository)
        .args(["archive", commit, "--output"])
        .arg(&archive));
    run(Command::new("tar").current_dir(&dir).arg("-xf").arg(&archive));
    run(Command::new(env!("CARGO"))
        .current_dir(&dir)
        .args(["build", "--locked", "--package", "oncewire-tools", "--target-dir", "target"])
        .args(["--config", "profile.dev.opt-level=0"]));
    dir.join("target/debug/oncewire")
});

#[derive(Clone, Copy)]
enum Version {
    Released,
    Current,
}
use Version::{Current, Released};

const BOTH_WAYS: [[Version; 2]; 2] = [[Released, Current], [Current, Released]];

impl Version {
    fn start(self, site: &Site, args: &str) -> Running {
        match self {
            Released => site.spawn(Command::new(&*RELEASED), args, |command| command),
            Current => site.start(args),
        }
    }
}

fn end(mut running: Running, signal: Signal) {
    running.signal(signal);
    eventually(|| running.has_ended());
}

#[test]
#[ignore = "needs git and the project's history, to build the last release"]
fn each_links_with_the_other_as_producer_and_as_consumer() {
    for ([producer, consumer], tls) in
        BOTH_WAYS.into_iter().flat_map(|pair| [(pair, ""), (pair, " --cert certs/any.pem")])
    {
        let site = Site::new();
        site.write("in", tagged("eu,", 1..=20_000) + "us,1\n");
        consumer.start(&site, "cert any").ends(0, "");
        let _recv = consumer
            .start(&site, &format!("recv --consumer c --key-prefix eu --out out --connect @{tls}"));
        let send = format!(
            "send --producer p --ring ring --ring-size 64KiB --key-before , --listen @{tls} in"
        );
        producer.start(&site, &send).ends(0, "");
        assert!(site.read("out") == tagged("eu,", 1..=20_000).as_bytes());
    }
}

#[test]
#[ignore = "needs git and the project's history, to build the last release"]
fn a_relay_and_a_worker_of_either_serve_the_other() {
    for [ends, middle] in BOTH_WAYS {
        let (site, onward) = (Site::new(), Site::new().address);
        site.write("in", numbered(20));
        site.write("job.sh", r#"echo "$(cat)" >> log"#);
        let _relay = middle.start(
            &site,
            &format!(
                "relay --name hub --dir copies --ring-size 64KiB --connect @ --listen {onward}"
            ),
        );
        let _work = middle.start(&site, "work --queue q --connect @ -- sh job.sh");
        let _recv = ends.start(&site, &format!("recv --consumer c --out out --connect {onward}"));
        ends.start(
            &site,
            "send --producer p --ring ring --ring-size 64KiB --standby hub --queue q --listen @ in",
        )
        .ends(0, "");
        eventually(|| site.read("out") == site.read("in"));
        assert_eq!(site.read("log"), site.read("in"));
    }
}

#[test]
#[ignore = "needs git and the project's history, to build the last release"]
fn its_rings_copies_and_file_positions_open_after_a_stop_and_after_a_kill() {
    for signal in [Signal::TERM, Signal::KILL] {
        let (site, onward) = (Site::new(), Site::new().address);
        site.write("in", numbered(100_000));
        let commands = [
            "send --producer p --ring ring --ring-size 64KiB --resume --listen @ in".into(),
            format!(
                "relay --name hub --dir copies --ring-size 64KiB --expect c --connect @ --listen {onward}"
            ),
            format!("recv --consumer c --out out --connect {onward}"),
        ];
        let released = commands.each_ref().map(|args| Released.start(&site, args));
        eventually(|| site.read("out").len() > 50_000);
        released.into_iter().rev().for_each(|running| end(running, signal));
        assert!(site.read("out").len() < site.read("in").len());
        for dir in ["ring", "copies"] {
            site.start(&format!("verify {dir}")).ends(0, "");
            assert!(
                site.export(dir)
                    == Released.start(&site, &format!("export {dir}")).ends(0, "").stdout()
            );
        }
        let mut current = commands.each_ref().map(|args| site.start(args));
        current[0].ends(0, "");
        eventually(|| site.read("out") == site.read("in"));
    }
}

#[test]
#[ignore = "needs git and the project's history, to build the last release"]
fn its_queues_open_with_their_jobs_and_dead_letters() {
    for signal in [Signal::TERM, Signal::KILL] {
        let (site, queue) = (Site::new(), "queue --queue q --dir q --lease 1 --listen @");
        let send = "send --producer p --ring ring --ring-size 64KiB --resume --connect @ in";
        site.write("job.sh", r#"echo "$(cat)" >> log; exit "$1""#);
        let released = Released.start(&site, queue);
        site.write("in", "bad\n");
        Released.start(&site, send).ends(0, "");
        let mut work = Released.start(&site, "work --queue q --connect @ -- sh job.sh 65");
        work.says("rejected").signal(Signal::TERM).ends(0, "");
        site.append("in", numbered(40));
        Released.start(&site, send).ends(0, "");
        end(released, signal);

        assert!(site.start("dead q").ends(0, "").stdout().ends_with("\tbad\n"));
        let _running =
            [queue, "work --queue q --connect @ -- sh job.sh 0"].map(|args| site.start(args));
        site.append("in", "last\n");
        site.start(send).ends(0, "");
        eventually(|| site.read("log") == site.read("in"));
    }
}

/// Each flag names the database that goes with it: an outbox, a consumer's inbox and a group's.
fn tables_open<D: Database>(site: &Site, databases: [(String, D); 3]) {
    let [near, far, shared] = databases.each_ref().map(|(flag, _)| flag);
    [near, far, shared]
        .iter()
        .for_each(|flag| _ = Released.start(site, &format!("init {flag}")).ends(0, ""));
    let [mut outbox, mut inbox, mut group] =
        databases.each_ref().map(|(_, database)| App::connect(database).unwrap());
    let commands = [
        format!("send --producer p --expect c --expect-group g --partitions 1 --listen @ {near}"),
        format!("recv --consumer c --connect @ {far}"),
        format!("recv --group g --partitions 1 --lease 1 --connect @ {shared}"),
    ];
    for (version, op, all) in [(Released, "a", "a"), (Current, "b", "a b"), (Current, "c", "a b c")]
    {
        outbox.publish("p", op);
        let _running = commands.each_ref().map(|args| version.start(site, args));
        eventually(|| inbox.inbox() == all && group.inbox() == all);
    }
    let mut old = commands.each_ref().map(|args| Released.start(site, args));
    let mut arrives = |all: &str| eventually(|| inbox.inbox() == all && group.inbox() == all);
    outbox.publish("p", "d");
    arrives("a b c d");

    // The tables are upgraded under the old nodes, which go on until a row has headers.
    [near, far, shared].iter().for_each(|flag| _ = site.start(&format!("init {flag}")).ends(0, ""));
    outbox.publish("p", "e");
    arrives("a b c d e");
    outbox
        .execute("INSERT INTO oncewire_outbox (producer, payload, priority) VALUES ('p', 'f', 9)");
    old[0].says("cannot send: upgrade it").kill();
    assert_eq!(outbox.column("SELECT payload FROM oncewire_outbox"), ["f"]);
    let mut new = site.start(&commands[0]);
    arrives("a b c d e f");
    new.kill();
    Released.start(site, &commands[0]).says("cannot send: upgrade it");
}

#[test]
#[ignore = "needs git and the project's history, to build the last release"]
fn its_sqlite_tables_open() {
    let site = Site::new();
    tables_open(
        &site,
        ["near", "far", "shared"]
            .map(|name| (format!("--sqlite {name}"), Sqlite::from(site.path(name)))),
    );
}

#[test]
#[ignore = "needs PostgreSQL, and git and the project's history to build the last release"]
fn its_postgres_tables_open() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let urls = ["near", "far", "shared"].map(|name| cluster.database(name));
    tables_open(&site, urls.map(|url| (format!("--postgres {url}"), Postgres::from(url))));
}
