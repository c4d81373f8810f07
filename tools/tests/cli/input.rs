//! Files that are resumed, and pipes that are being written.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;
use std::thread;

use rustix::process::Signal;

use crate::support::*;

const RESUME: &str = "send --producer p --ring ring --ring-size 64KiB --no-wait --resume app.log";
const PRODUCER: &str = "[[producer]]\nname = 'p'\nring = 'ring'\ninput = 'in'";

#[test]
fn resume_refuses_a_file_that_has_been_replaced() {
    for new_lines in [150, 100, 20] {
        let site = Site::new();
        site.write("app.log", tagged("old ", 1..=100));
        site.start(RESUME).ends(0, "");
        site.rename("app.log", "app.log.1");
        site.write("app.log", tagged("new ", 1..=new_lines));
        site.start(RESUME).ends(1, "has been replaced").ends(1, "--follow");
        assert_eq!(site.export("ring"), tagged("old ", 1..=100));
    }
}

#[test]
fn resume_refuses_a_short_file_even_if_the_ring_has_none_of_its_ops_left() {
    let site = Site::new();
    site.write("app.log", numbered(20_000));
    let _recv = site.start("recv --consumer c --out out --listen @");
    site.start("send --producer p --ring ring --ring-size 4KiB --connect @ app.log").ends(0, "");
    site.write("app.log", numbered(10));
    site.start(RESUME).ends(1, "has been replaced or cut");
}

#[test]
fn resume_refuses_a_last_line_that_was_completed_after_it_was_sent() {
    let site = Site::new();
    site.write("app.log", "pay ann 10\npay bob 25");
    site.start(RESUME).ends(0, "");
    site.append("app.log", "00\npay cy 5\n");
    site.start(RESUME).ends(1, "line 2 is not what was sent as op 2");
    site.write("app.log", "pay ann 10\npay bob 25\npay cy 5\n");
    site.start(RESUME).ends(0, "");
    assert_eq!(site.export("ring"), "pay ann 10\npay bob 25\npay cy 5\n");
}

#[test]
fn a_node_waits_for_a_late_consumer_and_shows_that_it_does() {
    let site = Site::new();
    site.write("in", numbered(5000));
    site.configure(&format!("{PRODUCER}\nring_size = '64KiB'"));
    let _run = site.start("run node.toml");
    eventually(|| site.status().contains("! producer \"p\": its ring is full"));
    let _recv = site.start("recv --consumer c --out out --connect @");
    eventually(|| site.read("out") == numbered(5000).as_bytes());
    eventually(|| site.status().contains("nothing is stalled"));
}

#[test]
fn a_reader_that_has_stopped_shows_in_status_and_metrics() {
    let site = Site::new();
    site.write("in", format!("one\n{}\n", "x".repeat(70_000)));
    site.configure(&format!("{PRODUCER}\nring_size = '64KiB'"));
    let mut run = site.start("run node.toml");
    run.says("line 2 is over the limit");
    eventually(|| site.status().contains("its input is read no more"));
    let metrics =
        site.start(&format!("status --prometheus --node {}", site.node())).ends(0, "").stdout();
    assert!(metrics.lines().any(|line| line.contains("input_stalled{") && line.ends_with(" 1")));
    run.signal(Signal::TERM).ends(0, "");

    site.write("in", "other\n");
    let _run = site.start("run node.toml");
    eventually(|| site.status().contains("cannot resume: line 1"));
}

#[test]
fn stops_lose_and_cut_no_line_of_a_fifo_that_is_being_written() {
    let (site, mut rng) = (Site::new(), fastrand::Rng::with_seed(1));
    let input = String::from_iter(
        (0..60_000).map(|line| format!("{line:0width$}\n", width = rng.usize(..200))),
    );
    site.make_fifo("in");
    site.configure(&format!("{PRODUCER}\nring_size = '64KiB'\nexpect = 'c'"));
    // Being open for reading too, it keeps the pipe between two nodes.
    let mut fifo = File::options().read(true).write(true).open(site.path("in")).unwrap();
    let writer = thread::spawn({
        let input = input.clone();
        move || {
            input.as_bytes().chunks(1000).try_for_each(|piece| fifo.write_all(piece)).map(|()| fifo)
        }
    });

    // At first the ring is full, as there is no consumer.
    let mut run = site.start("run node.toml");
    eventually(|| site.status().contains("its ring is full"));
    run.signal(Signal::TERM).ends(0, "leaves lines in its pipe");
    let _recv = site.start("recv --consumer c --out out --connect @");
    while site.read("out").len() < input.len() {
        let (mut run, before) = (site.start("run node.toml"), site.read("out").len());
        run.says("is running");
        eventually(|| site.read("out").len() > before.min(input.len() - 1));
        run.signal(Signal::TERM).ends(0, "");
    }
    assert!(site.read("out") == input.as_bytes());
    writer.join().unwrap().unwrap();
}

#[test]
fn a_stop_leaves_half_a_line_in_the_pipe() {
    let site = Site::new();
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let stdin = reader.try_clone().unwrap();
    let recv = site.start("recv --consumer c --listen @");
    let mut send = site
        .start_with("send --producer p --ring ring --ring-size 64KiB --connect @", |command| {
            command.stdin(stdin)
        });
    writer.write_all(b"whole\npay bob 25").unwrap();
    eventually(|| recv.stdout() == "whole\n");
    send.signal(Signal::TERM).ends(0, "line 2 is not sent");
    drop(writer);
    let mut rest = String::new();
    reader.read_to_string(&mut rest).unwrap();
    assert_eq!((&*site.export("ring"), &*rest), ("whole\n", "pay bob 25"));
}

#[test]
fn a_line_that_is_longer_than_its_pipe_goes_whole() {
    let (site, input) = (Site::new(), format!("a\n{}\nlast", "x".repeat(1 << 20)));
    let mut send = site
        .start_with("send --producer p --ring ring --ring-size 8MiB --no-wait", |command| {
            command.stdin(Stdio::piped())
        });
    send.child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    send.ends(0, "");
    assert!(site.export("ring") == input + "\n");
}

#[test]
fn send_waits_for_the_writer_of_a_fifo_and_ends_with_it() {
    let site = Site::new();
    site.make_fifo("in");
    let mut send = site.start("send --producer p --ring ring --ring-size 64KiB --no-wait in");
    eventually(|| site.path("ring/ring.synced").exists());
    site.write("in", "one\ntwo\n");
    send.ends(0, "");
    assert_eq!(site.export("ring"), "one\ntwo\n");
}

#[test]
fn a_key_is_what_a_spreadsheets_user_sees_and_the_payload_stays_as_it_was() {
    let site = Site::new();
    let input = "\u{feff}eu,1\r\nus,2\r\n\"eu\",3\r\neu\r\n";
    site.write("in", input);
    let _recv = site.start("recv --consumer c --key-prefix eu --out out --listen @");
    site.start("send --producer p --ring ring --ring-size 64KiB --key-before , --connect @ in")
        .ends(0, "all of it is its key");
    assert_eq!(site.read("out"), input.replace("us,2\r\n", "").as_bytes());
    assert_eq!(site.export("ring --format json").matches(r#""key":"eu""#).count(), 3);

    site.write("in", b"\xff\xfee\0u\0,\0\n\0");
    site.start("send --producer p --ring ring --key-before , --no-wait in").ends(1, "UTF-16");
}

#[test]
fn a_stop_with_the_ring_full_cuts_no_line_that_is_longer_than_the_pipe() {
    for (line_len, status) in [(100_000, 0), (1_500_000, 1)] {
        let (site, input) =
            (Site::new(), tagged(&"x".repeat(line_len), 1..=5_000_000 / line_len as u32));
        site.make_fifo("in");
        site.configure(&format!("{PRODUCER}\nring_size = '2MiB'\nexpect = 'c'"));
        let mut fifo = File::options().read(true).write(true).open(site.path("in")).unwrap();
        let lines = input.clone() + "end\n";
        let writer = thread::spawn(move || fifo.write_all(lines.as_bytes()).map(|()| fifo));
        let mut run = site.start("run node.toml");
        eventually(|| site.status().contains("its ring is full"));
        run.signal(Signal::TERM).ends(status, if status == 0 { "" } else { "from line 2 on" });
        let _running = ["run node.toml", "recv --consumer c --out out --connect @"]
            .map(|args| site.start(args));
        eventually(|| site.read("out").ends_with(b"end\n"));
        let mut expected = Vec::from_iter(input.lines().chain(["end"]));
        if status == 1 {
            expected.remove(1);
        }
        assert!(site.lines("out") == expected);
        writer.join().unwrap().unwrap();
    }
}

#[test]
fn a_fifo_that_is_removed_shows_in_status_and_its_successor_is_read() {
    let site = Site::new();
    site.make_fifo("in");
    site.configure(&format!("{PRODUCER}\nring_size = '64KiB'"));
    let mut run = site.start("run node.toml");
    run.says("is running");
    std::fs::remove_file(site.path("in")).unwrap();
    eventually(|| site.status().contains("has gone: make it again"));
    site.make_fifo("in");
    site.write("in", "tea\n");
    eventually(|| site.export("ring") == "tea\n" && !site.status().contains("make it again"));
}
