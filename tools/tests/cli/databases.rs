//! `init`, and `send` and `recv` on databases.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use oncewire_postgres::Postgres;
use oncewire_sql::database::{Database, Mode};
use oncewire_sqlite::Sqlite;
use oncewire_testkit::{App, Cluster, Namespace, psql};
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

/// The holder is frozen while it is idle, as SQLite can do nothing about a frozen writer.
fn take_over_from_a_frozen_holder<D: Database>(site: &Site, flag: &str, database: D) {
    site.start(&format!("init {flag}")).ends(0, "");
    let mut app = App::connect(&database).unwrap();
    let send = format!("send --producer p --expect c --timeout 1 --verbose --connect @ {flag}");
    let _recv = site.start("recv --consumer c --out out --listen @");
    let mut holder = site.start(&send);
    app.publish("p", "a");
    eventually(|| site.lines("out") == ["a"]);
    let mut spare = site.start(&send);
    spare.says("another node holds its lock");
    app.transact(Mode::Write, |run| {
        run("DELETE FROM oncewire_groups", &[])?;
        holder.signal(Signal::STOP);
        eventually(|| is_frozen(&holder));
        Ok(())
    })
    .unwrap();
    app.publish("p", "b");
    eventually(|| site.lines("out") == ["a", "b"]);

    app.publish("p", "c");
    holder.signal(Signal::CONT).says("another node holds its lock");
    app.publish("p", "d");
    eventually(|| site.lines("out") == ["a", "b", "c", "d"]);
    spare.kill();
    app.publish("p", "e");
    eventually(|| site.lines("out") == ["a", "b", "c", "d", "e"]);
}

fn is_frozen(process: &Running) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
    let mut states =
        threads.flat_map(|thread| std::fs::read_to_string(thread?.path().join("status")));
    states.all(|state| state.contains("(stopped)"))
}

#[test]
fn a_frozen_holder_of_an_sqlite_outbox_is_taken_over_and_fenced() {
    let site = Site::new();
    take_over_from_a_frozen_holder(&site, "--sqlite db", Sqlite::from(site.path("db")));
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_frozen_holder_of_a_postgres_outbox_is_taken_over_and_fenced() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let url = cluster.database("db");
    take_over_from_a_frozen_holder(&site, &format!("--postgres {url}"), Postgres::from(&url));
}

#[test]
#[ignore = "needs root and PostgreSQL: run .ci/postgres install"]
fn a_sink_whose_host_vanishes_in_a_transaction_holds_up_the_inbox_only_for_a_while() {
    let (site, hosts) = (Site::new(), Namespace::pair());
    let cluster = Cluster::start_in(&hosts[0], "10.0.0.1:5432");
    let on = |host: usize, args: &str| {
        site.spawn(hosts[host].command(ONCEWIRE), args, |command| command)
    };
    let sql = |sql: &str| {
        let mut psql = hosts[0].command("psql");
        let output = psql.args(["-XAtq", &cluster.url("postgres"), "--command", sql]).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let flag = format!("--postgres {}", cluster.url("postgres"));
    on(0, &format!("init {flag}")).ends(0, "");
    // The sink's transaction stays in this trigger until the gate has a row.
    sql("CREATE TABLE gate (); CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS \
        'BEGIN WHILE NOT EXISTS (TABLE gate) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END'; \
        CREATE TRIGGER wait AFTER INSERT ON oncewire_inbox EXECUTE FUNCTION wait()");
    site.write("in", "tea\n");
    let _send = on(
        0,
        "send --producer p --ring r --ring-size 1MiB --stay --plaintext --listen 10.0.0.1:7400 in",
    );
    let _lost = on(1, &format!("recv --consumer c --plaintext --connect 10.0.0.1:7400 {flag}"));
    eventually(|| {
        sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1\n"
    });
    hosts[1].ip("address flush dev wire");
    sql("INSERT INTO gate DEFAULT VALUES");

    // No replacement evicts it: the server itself gives it up.
    eventually(|| {
        sql("SELECT count(*) FROM pg_stat_activity WHERE client_addr = '10.0.0.2'") == "0\n"
    });
    let _new = on(0, &format!("recv --consumer c --plaintext --connect 10.0.0.1:7400 {flag}"));
    eventually(|| sql("SELECT seq FROM oncewire_inbox") == "1\n");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn the_variables_and_the_service_file_of_libpq_fill_in_the_url_and_never_weaken_it() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let (url, (host, port)) = (cluster.database("db"), cluster.address.split_once(':').unwrap());
    let init = |url: &str, variables: &[(&str, &str)]| {
        site.start_with(&format!("init --postgres={url}"), |command| {
            command.env("HOME", site.path("")).envs(variables.iter().copied())
        })
    };
    let authority = cluster.path("ca.crt").display().to_string();
    init(&url, &[("PGSSLMODE", "verify-full")]).ends(1, "UnknownIssuer");
    init(&url, &[("PGSSLROOTCERT", "system")]).ends(1, "UnknownIssuer");
    init(&format!("{url}?sslmode=verify-full"), &[("PGSSLMODE", "disable")])
        .ends(1, "UnknownIssuer");
    let all = [("PGHOST", host), ("PGPORT", port), ("PGUSER", "postgres"), ("PGDATABASE", "db")];
    init("", &[&all[..], &[("PGSSLMODE", "verify-full"), ("PGSSLROOTCERT", &authority)]].concat())
        .ends(0, "");
    assert_eq!(psql(&url, "SELECT version FROM oncewire_schema"), "1");

    site.write(".pg_service.conf", format!("\u{feff}[shop]\r\nhost={host}\r\nport={port}\r\nuser=postgres\r\nsslmode=verify-full\r\n"));
    init("service=shop", &[("PGSSLMODE", "disable")]).ends(1, "UnknownIssuer");
    std::fs::create_dir(site.path(".postgresql")).unwrap();
    std::fs::copy(&authority, site.path(".postgresql/root.crt")).unwrap();
    init("dbname=db", &[("PGSERVICE", "shop")]).ends(0, "");
    init("service=shpo", &[]).ends(1, "check its name");
}

#[test]
#[ignore = "needs root, to run as another user"]
fn files_that_root_has_made_do_not_shut_out_the_owner_of_the_database() {
    const NOBODY: u32 = 65_534;
    let site = Site::new();
    site.start("init --sqlite db").ends(0, "");
    std::fs::copy(ONCEWIRE, site.path("oncewire")).unwrap();
    ["", "db"].iter().for_each(|name| chown(site.path(name), Some(NOBODY), Some(NOBODY)).unwrap());
    let send = "send --producer p --sqlite db --verbose --listen @";
    let serve_as_owner = || {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec ./oncewire "$@""#, "sh"]).uid(NOBODY).gid(NOBODY);
        site.spawn(command, send, |command| command)
            .says("is served")
            .signal(Signal::TERM)
            .ends(0, "");
    };
    site.start(send).says("is served").signal(Signal::TERM).ends(0, "");
    serve_as_owner();
    // As the first release left them.
    for entry in site.path("").read_dir().unwrap().flatten() {
        if entry.file_name().to_string_lossy().contains("-oncewire-") {
            chown(entry.path(), Some(0), Some(0)).unwrap();
            std::fs::set_permissions(entry.path(), PermissionsExt::from_mode(0o644)).unwrap();
        }
    }
    serve_as_owner();
}
