//! A Unix socket as a producer's input.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const SEND: &str = "send --producer p --ring ring --ring-size 64KiB --listen @";

fn connect(site: &Site) -> UnixStream {
    let mut stream = None;
    eventually(|| {
        stream = UnixStream::connect(site.path("in.sock")).ok();
        stream.is_some()
    });
    stream.unwrap()
}

/// Writes everything, and then reads the answers.
fn publish(site: &Site, lines: &str) -> Vec<Value> {
    let mut stream = connect(site);
    stream.write_all(lines.as_bytes()).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    BufReader::new(stream)
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
        .collect()
}

#[test]
fn long_lines_from_many_programs_stay_whole_and_each_is_answered_with_its_seq() {
    let site = Site::new();
    site.configure(
        "[[producer]]\nname = 'p'\nring = 'ring'\nring_size = '256KiB'\ninput = 'unix:in.sock'",
    );
    let (mut run, _recv) =
        (site.start("run node.toml"), site.start("recv --consumer c --out out --connect @"));
    let by_seq: BTreeMap<u64, String> = thread::scope(|scope| {
        let publishers = ["a", "b", "c", "d"].map(|tag| {
            let (site, lines) = (&site, tagged(&tag.repeat(6000), 1..=500));
            scope.spawn(move || {
                let seqs =
                    publish(site, &lines).into_iter().map(|answer| answer["seq"].as_u64().unwrap());
                Vec::from_iter(seqs.zip(lines.lines().map(String::from)))
            })
        });
        publishers.into_iter().flat_map(|publisher| publisher.join().unwrap()).collect()
    });
    assert!(by_seq.keys().copied().eq(1..=2000));
    eventually(|| {
        site.read("out").len() == by_seq.values().map(|line| line.len() + 1).sum::<usize>()
    });
    assert!(site.lines("out").iter().eq(by_seq.values()));
    run.signal(Signal::TERM).ends(0, "");
    assert!(!site.path("in.sock").exists());
}

#[test]
fn an_op_that_is_answered_is_synced_and_a_killed_sends_socket_is_taken_over() {
    let site = Site::new();
    for seq in 1..=3 {
        let mut send = site.start(&format!("{SEND} --release eager unix:in.sock"));
        assert_eq!(publish(&site, "tea\n"), [serde_json::json!({ "producer": "p", "seq": seq })]);
        site.start("send --producer q --ring other --listen 127.0.0.1:0 unix:in.sock")
            .ends(1, "is in use");
        send.kill();
        // All that a power loss is sure to leave is the other file.
        std::fs::remove_file(site.path("ring/ring.mapped")).unwrap();
        assert_eq!(site.export("ring"), "tea\n".repeat(seq));
    }
}

#[test]
fn bad_lines_are_answered_in_their_turn_and_harm_nobody_else() {
    let site = Site::new();
    let _send = site.start(&format!("{SEND} --format json unix:in.sock"));
    let mut silent = connect(&site);
    silent.write_all(br#"{"payload":"#).unwrap();
    let long = "x".repeat(1 << 20);
    let answers = publish(
        &site,
        &format!(
            "{{\"payload\":\"a\"}}\nnonsense\n{long}\n{{\"payload\":\"b\"}}\n{{\"payload\":\"c\"}}"
        ),
    );
    let shown = Vec::from_iter(answers.iter().map(Value::to_string));
    let expected =
        ["\"seq\":1", "line 2 is not valid", "line 3 is over the limit", "\"seq\":2", "no newline"];
    assert!(
        shown.len() == 5 && shown.iter().zip(expected).all(|(answer, part)| answer.contains(part)),
        "{shown:?}"
    );
    assert_eq!(site.export("ring"), "a\nb\n");
}

#[test]
fn with_a_standby_an_op_is_answered_only_once_that_has_it() {
    let site = Site::new();
    let _send = site.start(&format!("{SEND} --standby spare unix:in.sock"));
    let mut stream = connect(&site);
    stream.write_all(b"tea\n").unwrap();
    eventually(|| site.path("ring/ring.synced").exists() && site.export("ring") == "tea\n");
    assert_eq!(rustix::io::ioctl_fionread(&stream).unwrap(), 0);
    let _relay = site.start("relay --name spare --dir copies --ring-size 64KiB --connect @");
    assert!(BufReader::new(stream).lines().next().unwrap().unwrap().contains("\"seq\":1"));
    assert_eq!(site.export("copies"), "tea\n");
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let site = Site::new();
    site.write("notes", "mine");
    site.start(&format!("{SEND} unix:notes")).ends(1, "is not a socket");
    site.start(&format!("{SEND} unix:missing/in.sock")).ends(1, "cannot make the socket");
    assert_eq!(site.read("notes"), b"mine");
}

#[test]
fn a_socket_that_is_removed_is_made_again_and_a_file_in_its_place_shows_in_status() {
    let site = Site::new();
    let mut send = site.start(&format!("{SEND} --format json --node {} unix:in.sock", site.node()));
    connect(&site);
    std::fs::remove_file(site.path("in.sock")).unwrap();
    let answers = publish(&site, "\n{\"payload\":\"tea\"}\n");
    assert!(answers[0]["error"] == "the line is blank" && answers[1]["seq"] == 1);
    site.write("notes", "mine");
    site.rename("notes", "in.sock");
    eventually(|| site.status().contains("its socket has gone"));
    send.signal(Signal::TERM).ends(0, "");
    assert_eq!(site.read("in.sock"), b"mine");
}
