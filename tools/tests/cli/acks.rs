//! `recv --ack`.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

/// The program at the other end of the two pipes.
struct App {
    recv: Running,
    ops: BufReader<ChildStdout>,
}

impl App {
    fn start(site: &Site, flags: &str) -> Self {
        let args = format!("recv --consumer c --ack {flags}--connect @");
        let mut recv = site.start_with(&args, |command| command.stdout(Stdio::piped()));
        Self { ops: BufReader::new(recv.child.stdout.take().unwrap()), recv }
    }

    fn next_seq(&mut self) -> u64 {
        let mut line = String::new();
        self.ops.read_line(&mut line).unwrap();
        serde_json::from_str::<Value>(&line).unwrap()["seq"].as_u64().unwrap()
    }

    fn acknowledge(&self, seq: u64) {
        writeln!(self.recv.child.stdin.as_ref().unwrap(), r#"{{"producer":"p","seq":{seq}}}"#)
            .unwrap();
    }
}

fn serve(site: &Site, lines: String, flags: &str) -> Running {
    site.write("in", lines);
    let node = site.node();
    site.start(&format!("send --producer p --ring ring --ring-size 16MiB --resume --node {node} {flags}--listen @ in"))
}

fn durable(site: &Site) -> u64 {
    let status = site.start(&format!("status --json --node {}", site.node())).ends(0, "").stdout();
    serde_json::from_str::<Value>(&status).unwrap()["producers"][0]["consumers"][0]["durable"]
        .as_u64()
        .unwrap()
}

#[test]
fn only_what_is_acknowledged_counts_and_a_restart_goes_on_from_there() {
    let site = Site::new();
    // There is more than the pipe and the consumer's own backlog hold.
    let mut send = serve(&site, numbered(100_000), "");
    let mut app = App::start(&site, "");
    (1..=20).for_each(|seq| assert_eq!(app.next_seq(), seq));
    app.acknowledge(10);
    eventually(|| durable(&site) == 10);
    app.recv.kill();

    let mut app = App::start(&site, "");
    assert_eq!([app.next_seq(), app.next_seq()], [11, 12]);
    app.acknowledge(12);
    let App { mut recv, ops } = app;
    drop((recv.child.stdin.take(), ops));
    recv.ends(0, "");
    eventually(|| durable(&site) == 12);
    send.signal(Signal::TERM);
    eventually(|| send.has_ended());

    let mut send = serve(&site, numbered(100_001), "");
    let mut app = App::start(&site, "");
    (13..=100_001).for_each(|seq| assert_eq!(app.next_seq(), seq));
    assert!(durable(&site) == 12 && !send.has_ended());
    app.acknowledge(100_001);
    send.ends(0, "");
    app.recv.signal(Signal::TERM).ends(0, "");
}

#[test]
fn ops_that_a_filter_leaves_out_need_no_acknowledgement() {
    let site = Site::new();
    let mut send = serve(&site, "us,1\neu,2\nus,3\n".into(), "--key-before , ");
    let mut app = App::start(&site, "--key-prefix eu ");
    assert_eq!(app.next_seq(), 2);
    app.acknowledge(2);
    send.ends(0, "");
}

#[test]
fn a_line_that_is_no_acknowledgement_ends_it_and_counts_for_nothing() {
    let site = Site::new();
    let _send = serve(&site, numbered(3), "");
    for (line, cause) in
        [("done", "not a JSON object"), (r#"{"seq":1}"#, "missing field `producer`")]
    {
        let mut app = App::start(&site, "");
        assert_eq!(app.next_seq(), 1);
        writeln!(app.recv.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        app.recv.ends(1, cause);
    }
    site.start("recv --consumer c --ack --out out --connect @").ends(2, "cannot be used with");
}

#[test]
#[ignore = "needs Node.js"]
fn the_manuals_node_programs_publish_and_consume() {
    let site = Site::new();
    let example = |name: &str| {
        let mut node = Command::new("node");
        node.arg(format!("{}/../examples/node/{name}", env!("CARGO_MANIFEST_DIR")));
        let dir = std::path::Path::new(ONCEWIRE).parent().unwrap().display();
        node.env("PATH", format!("{dir}:{}", std::env::var("PATH").unwrap()));
        node
    };
    let node = site.node();
    let _send = site.start(&format!("send --producer p --ring ring --ring-size 64KiB --format json --node {node} --listen @ unix:in.sock"));
    eventually(|| site.path("in.sock").exists());
    let published = site
        .spawn(example("publish.mjs"), "in.sock tea cake", |command| command)
        .ends(0, "")
        .stdout();
    assert_eq!(published, "op 1 is safe\nop 2 is safe\n");
    let mut consumer = site.spawn(example("consume.mjs"), "@", |command| command);
    eventually(|| consumer.stdout() == "p 1: tea\np 2: cake\n" && durable(&site) == 2);
    consumer.kill();
}

#[test]
fn the_manual_shows_the_programs_that_are_tested() {
    let manual = include_str!("../../../docs/pipes.md");
    assert!(manual.contains(include_str!("../../../examples/node/consume.mjs")));
    assert!(manual.contains(include_str!("../../../examples/node/publish.mjs")));
    assert!(manual.contains(include_str!("../../../examples/python/worker.py")));
}

#[test]
fn an_acknowledgement_of_an_op_that_has_not_come_is_ignored() {
    let site = Site::new();
    let mut app = App::start(&site, "");
    app.acknowledge(3);
    app.recv.says("its acknowledgement is ignored");
    let mut send = serve(&site, numbered(3), "");
    assert_eq!(app.next_seq(), 1);
    app.acknowledge(1);
    eventually(|| durable(&site) == 1);
    assert!(!send.has_ended());
}

#[test]
fn a_node_whose_acknowledging_program_has_gone_fails() {
    let site = Site::new();
    site.configure("[[consumer]]\nname = 'c'\nack = true");
    site.start_with("run node.toml", |command| command.stdin(Stdio::null())).ends(1, "has gone");
}
