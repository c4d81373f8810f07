//! Nothing broken looks healthy, and nothing healthy looks broken: `status --check`, `/healthz` and metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::TcpStream;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::Command;

use oncewire_testkit::{Cluster, psql, run};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::Value;

use crate::support::*;

const WATCHED: &str = "--metrics 127.0.0.1:0 --node";

/// Waits until both verdicts are that something is wrong, and both name it.
#[track_caller]
fn is_sick(site: &Site, node: &mut Running, problem: &str) {
    eventually(|| node.get("/healthz").contains(problem));
    assert!(node.get("/healthz").starts_with("HTTP/1.1 503"));
    let view = site
        .start(&format!("status --check --node {}", site.node()))
        .ends(1, "not healthy")
        .stdout();
    assert!(view.contains(problem) && !view.contains("nothing is stalled"), "{view}");
}

#[track_caller]
fn is_healthy(site: &Site, node: &mut Running) {
    eventually(|| node.get("/healthz").starts_with("HTTP/1.1 200"));
    site.start(&format!("status --check --node {}", site.node())).ends(0, "");
}

/// The value of each series.
fn scrape(node: &mut Running) -> BTreeMap<String, f64> {
    let answer = node.get("/metrics");
    let lines = answer.lines().filter(|line| line.starts_with("oncewire_"));
    let samples = lines.map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

/// The sum of the series whose names begin with `name`, and whose labels have `label`.
#[track_caller]
fn metric(node: &mut Running, name: &str, label: &str) -> f64 {
    let mut all = scrape(node);
    all.retain(|series, _| {
        series.starts_with(&format!("oncewire_{name}{{")) && series.contains(label)
    });
    all.into_values().reduce(|sum, value| sum + value).unwrap_or(f64::NAN)
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn an_outbox_that_has_lost_its_database_says_so_and_keeps_every_series() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let url = cluster.database("db");
    site.start(&format!("init --postgres {url}")).ends(0, "");
    let mut send = site
        .start(&format!("send --producer p --postgres {url} --listen @ {WATCHED} {}", site.node()));
    let _recv = site.start("recv --consumer c --out out --connect @");
    psql(&url, "INSERT INTO oncewire_outbox (producer, payload) VALUES ('p', 'tea')");
    eventually(|| {
        metric(&mut send, "consumer_seq", "durable") == 1.0
            && metric(&mut send, "outbox_log_bytes", "") > 0.0
    });
    is_healthy(&site, &mut send);
    let before = scrape(&mut send);

    cluster.crash();
    is_sick(&site, &mut send, "sends nothing new");
    let after = scrape(&mut send);
    assert!(before.keys().all(|series| after.contains_key(series)));
    assert_eq!(metric(&mut send, "outbox_failing", ""), 1.0);
    eventually(|| metric(&mut send, "outbox_lag_seconds", "") > 1.0);
    cluster.restart();
    is_healthy(&site, &mut send);
}

#[test]
fn jobs_with_no_worker_are_a_problem_and_dead_works_on_the_running_queue() {
    let site = Site::new();
    let mut queue = site.start(&format!(
        "queue --queue q --dir q --attempts 1 --listen @ {WATCHED} {}",
        site.node()
    ));
    site.write("in", format!("good\nbad\n{}\n", "x".repeat(1 << 20)));
    site.start("send --producer p --ring r --ring-size 4MiB --connect @ in").ends(0, "");
    queue.says("is dead: its 1048576 bytes are over the limit");
    is_sick(&site, &mut queue, r#"queue "q" has no worker, and jobs wait (2)"#);
    assert!(
        metric(&mut queue, "queue_jobs", "waiting") == 2.0
            && metric(&mut queue, "queue_oldest_job_seconds", "") >= 1.0
    );

    site.write("job.sh", r#"[ "$(cat)" = good ] || [ -e mended ] || { seq 5000; printf 'no \033ink\n'; exit 3; } >&2"#);
    let mut work = site.start("work --queue q --connect @ -- sh job.sh");
    queue.says("exit status: 3; stderr: ").says("4999 5000 no  ink");
    assert!(work.says("exit status: 3").stderr().starts_with(&numbered(5000)));
    is_healthy(&site, &mut queue);
    let counts =
        [("queue_jobs", "dead"), ("queue_workers", ""), ("queue_completed_jobs_total", "")];
    assert_eq!(counts.map(|(name, label)| metric(&mut queue, name, label)), [2.0, 1.0, 1.0]);

    let listed = site.start("dead q --format json").ends(0, "").stdout();
    let letter: Value = serde_json::from_str(listed.lines().next().unwrap()).unwrap();
    let died_at = humantime::parse_rfc3339(letter["died_at"].as_str().unwrap()).unwrap();
    assert!(died_at.elapsed().unwrap().as_secs() < 600 && letter["payload"] == "bad", "{letter}");
    assert!(site.start("dead q").ends(0, "the latest died at").stdout().contains("no  ink\tbad\n"));
    site.write("mended", "");
    site.start(&format!("dead q --replay --job {}", letter["id"].as_str().unwrap()))
        .ends(0, "replayed: 1 of 1");
    eventually(|| metric(&mut queue, "queue_completed_jobs_total", "") == 2.0);
    site.start("dead q --discard").ends(0, "discarded: 1 of 1");
}

#[test]
fn a_send_that_has_finished_leaves_no_dead_link_but_one_that_is_killed_does() {
    for (own, other) in [("--connect", "--listen"), ("--listen", "--connect")] {
        let site = Site::new();
        let mut recv =
            site.start(&format!("recv --consumer c --out out {own} @ {WATCHED} {}", site.node()));
        let send = format!("send --producer p --ring r --ring-size 1MiB {other} @");
        site.write("in", "tea\n");
        site.start(&format!("{send} in")).ends(0, "");
        eventually(|| metric(&mut recv, "links", "up") == 0.0);
        is_healthy(&site, &mut recv);

        let mut staying = site.start(&format!("{send} --stay in"));
        eventually(|| site.lines("out").len() == 2);
        staying.kill();
        is_sick(&site, &mut recv, "dead link");
        assert_eq!(
            [
                ("reconnects_total", ""),
                ("committed_ops_total", ""),
                ("delivery_seconds_bucket", "+Inf")
            ]
            .map(|(name, label)| metric(&mut recv, name, label)),
            [1.0, 2.0, 2.0]
        );
    }
}

#[test]
fn a_node_that_has_run_out_of_descriptors_is_not_healthy() {
    let site = Site::new();
    let mut recv = site
        .start(&format!("recv --consumer c --timeout 600 --listen @ {WATCHED} {}", site.node()));
    is_healthy(&site, &mut recv);
    let pid = Pid::from_child(&recv.child);
    let count_open = || std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
    let limit = count_open() + 16;
    prlimit(Some(pid), Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })
        .unwrap();
    let callers = Vec::from_iter((0..32).map(|_| TcpStream::connect(&site.address).unwrap()));
    recv.says("Too many open files");
    assert!(count_open() <= limit - 4, "the callers have left none for files");
    // Each answer must leave the node able to give the next.
    for _ in 0..3 {
        is_sick(&site, &mut recv, "descriptors have run out");
    }
    drop(callers);
    is_healthy(&site, &mut recv);
}

#[test]
fn a_request_that_never_ends_does_not_hold_up_an_exit() {
    let site = Site::new();
    let mut recv = site.start(&format!("recv --consumer c --listen @ {WATCHED} {}", site.node()));
    is_healthy(&site, &mut recv);
    // The list can miss a socket while others come and go.
    let (ending, mut name) = (format!("/{}", site.node()), None);
    eventually(|| {
        let list = std::fs::read("/proc/net/unix").unwrap();
        let mut names = list.split(|byte| b"@\n".contains(byte));
        name = names.find(|name| name.ends_with(ending.as_bytes())).map(<[u8]>::to_vec);
        name.is_some()
    });
    let mut caller =
        UnixStream::connect_addr(&SocketAddr::from_abstract_name(name.unwrap()).unwrap()).unwrap();
    // This is more than the socket holds, so the node has begun to read.
    caller.write_all(&[b' '; 1 << 20]).unwrap();
    recv.signal(Signal::TERM);
    eventually(|| {
        let _ = caller.write(b" ");
        recv.has_ended()
    });
    recv.ends(0, "");
}

#[test]
fn labels_outlast_a_restart_and_a_consumer_that_is_forgotten_keeps_its_series() {
    let site = Site::new();
    site.start("init --sqlite db").ends(0, "");
    let series = |flags: &str| {
        let mut send = site.start(&format!(
            "send --producer p --sqlite db --listen @ --metrics 127.0.0.1:0 {flags}"
        ));
        let _recv = site.start("recv --consumer c --sqlite db --connect @");
        eventually(|| {
            metric(&mut send, "link_round_trip_seconds", "") > 0.0
                && metric(&mut send, "consumer_seq", "sent") == 0.0
        });
        let series = BTreeSet::from_iter(scrape(&mut send).into_keys());
        send.signal(Signal::TERM).ends(0, "");
        series
    };
    assert_eq!(series("--expect c"), series("--expect c"));

    site.write("in", "tea\n");
    let mut send = site.start(&format!("send --producer p --ring r --ring-size 1MiB --stay --expect ghost --listen @ in {WATCHED} {}", site.node()));
    eventually(|| metric(&mut send, "consumer_stalled", "dead consumer") == 1.0);
    site.start(&format!("forget --producer p --consumer ghost --node {}", site.node())).ends(0, "");
    assert_eq!(metric(&mut send, "consumer_stalled", "dead consumer"), 0.0);
}

#[test]
#[ignore = "needs promtool, of Debian's package prometheus"]
fn promtool_accepts_the_metrics_and_each_that_the_alerts_use_is_among_them() {
    let site = Site::new();
    site.start("cert hub").ends(0, "");
    site.start("init --sqlite db").ends(0, "");
    site.write("in", "tea\n");
    site.write(
        "node.toml",
        format!(
            "listen = '{}'\ncert = 'certs/hub.pem'\nmetrics = '127.0.0.1:0'\n\
         [[producer]]\nname = 'a \"ring\\'\nring = 'r'\nring_size = '1MiB'\ninput = 'in'\n\
         [[producer]]\nname = 'outbox'\nsqlite = 'db'\n[[consumer]]\nname = 'c'\nsqlite = 'db'\n\
         [[queue]]\nname = 'q'\ndir = 'q'",
            site.address
        ),
    );
    let mut node = site.start("run node.toml");
    eventually(|| {
        metric(&mut node, "committed_ops_total", "") == 2.0
            && metric(&mut node, "outbox_served", "") == 1.0
    });
    let remaining_s = metric(&mut node, "certificate_remaining_seconds", r#"of="node""#);
    assert_eq!((remaining_s / 86_400.0).round(), 825.0);
    let answer = node.get("/metrics");
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(answer.split_once("\r\n\r\n").unwrap().1.as_bytes()).unwrap();
    run(Command::new("promtool").args(["check", "metrics"]).stdin(file.reopen().unwrap()));

    let rules = include_str!("../../../docs/prometheus/alerts.yml");
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("oncewire_")) {
        assert!(answer.contains(&format!("\n{name}{{")), "{name}");
    }
}
