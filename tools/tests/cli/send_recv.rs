//! `send` and `recv`, as a script would use them.

use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

const SEND: &str = "send --producer p --ring ring --ring-size 64KiB";

#[test]
fn lines_are_sent_unchanged_whichever_end_dials() {
    for (sender, receiver) in [("--listen", "--connect"), ("--connect", "--listen")] {
        let site = Site::new();
        fs::write(site.path("in"), b"\xef\xbb\xbfcrlf\r\n\n\n\0\xff\tlast").unwrap();
        let mut recv = site.start(&format!("recv --consumer c --out out {receiver} @"));
        assert_eq!(site.start(&format!("{SEND} {sender} @ in")).ends(0, "").stderr(), "");
        assert_eq!(site.read("out"), b"\xef\xbb\xbfcrlf\r\n\n\n\0\xff\tlast\n");
        assert_eq!(recv.signal(Signal::TERM).ends(0, "").stderr(), "");
    }
}

#[test]
fn lines_on_a_pipe_go_as_they_come_with_labels_and_a_signal_ends_both_cleanly() {
    let site = Site::new();
    let mut recv = site.start("recv --consumer c --label --from p --listen @");
    let mut other = site.start("send --producer q --ring other --ring-size 64KiB --connect @");
    let mut send = site.start(&format!("{SEND} --connect @"));
    writeln!(other.child.stdin.as_ref().unwrap(), "unwanted").unwrap();
    for (line, seen) in [("one", "p\t1\tone\n"), ("two", "p\t1\tone\np\t2\ttwo\n")] {
        writeln!(send.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        eventually(|| recv.stdout() == seen);
    }
    site.start(&format!("{SEND} --no-wait")).ends(1, "is in use");
    send.signal(Signal::INT).ends(0, "");
    recv.signal(Signal::INT).ends(0, "");
    assert!(!other.has_ended());
}

#[test]
fn a_ring_that_was_filled_with_no_link_is_served_later_to_every_expected_consumer() {
    let site = Site::new();
    fs::write(site.path("in"), numbered(1000)).unwrap();
    site.start(&format!("{SEND} --no-wait --expect a --expect b --expect gone in")).ends(0, "");
    fs::write(site.path("in"), numbered(2000)).unwrap();
    let mut send = site.start(&format!("{SEND} --resume --forget gone --listen @ in"));
    for name in ["a", "b"] {
        assert!(!send.has_ended());
        let mut recv = site.start(&format!("recv --consumer {name} --out {name} --connect @"));
        eventually(|| site.read(name) == numbered(2000).as_bytes());
        recv.signal(Signal::TERM).ends(0, "");
    }
    send.ends(0, "");
}

#[test]
fn input_that_cannot_fit_is_refused_with_its_line_and_what_came_before_is_kept() {
    let site = Site::new();
    fs::write(site.path("in"), format!("1\n2\n{}\n", "x".repeat(70_000))).unwrap();
    site.start(&format!("{SEND} --no-wait in")).ends(1, "line 3 is over the limit");
    fs::write(site.path("in"), numbered(50_000)).unwrap();
    site.start(&format!("{SEND} --no-wait --resume in")).ends(1, "the ring is full");
    let _recv = site.start("recv --consumer c --out out --connect @");
    site.start(&format!("{SEND} --resume --listen @ in")).ends(0, "");
    assert_eq!(site.read("out"), numbered(50_000).as_bytes());
}

#[test]
fn a_halt_is_explained_and_exits_3() {
    let site = Site::new();
    fs::write(site.path("in"), numbered(50_000)).unwrap();
    let mut recv = site.start("recv --consumer c --out out --connect @");
    site.start(&format!("{SEND} --listen @ in")).ends(0, "");
    {
        let _send = site.start(&format!("{SEND} --listen @"));
        site.start("recv --consumer late --connect @").ends(3, "gap");
    }
    fs::remove_dir_all(site.path("ring")).unwrap();
    let mut send = site.start(&format!("{SEND} --expect c --listen @ in"));
    recv.ends(3, "recreated");
    send.ends(3, r#"consumer "c" cannot be served"#);
    assert_eq!(site.read("out"), numbered(50_000).as_bytes());
}

#[test]
fn a_closed_or_unread_stdout_neither_panics_nor_hangs() {
    for is_closed in [true, false] {
        let site = Site::new();
        fs::write(site.path("in"), numbered(500_000)).unwrap();
        let mut send = site.start(&format!("{SEND} --listen @ in"));
        let mut recv = site
            .start_with("recv --consumer c --connect @", |command| command.stdout(Stdio::piped()));
        recv.child.stdout.as_mut().unwrap().read_exact(&mut [0; 10]).unwrap();
        if is_closed {
            drop(recv.child.stdout.take());
        } else {
            recv.signal(Signal::TERM);
        }
        assert_eq!(recv.ends(0, "").stderr(), "");
        send.signal(Signal::TERM).ends(1, "--resume");
    }
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    let site = Site::new();
    fs::write(site.path("notes"), "mine").unwrap();
    for (args, status, message) in [
        ("send --producer p --ring ring", 2, "--listen"),
        ("send --producer p* --ring ring --no-wait", 2, "cannot be a name"),
        ("send --producer p --ring ring --no-wait --ring-size lots", 2, "64MiB"),
        ("send --producer p --ring ring --no-wait --ring-size 10", 2, "4 KiB"),
        ("send --producer p --ring ring --no-wait missing", 1, "missing"),
        ("send --producer p --ring notes --no-wait", 1, "notes"),
        ("recv --consumer c --connect 7400", 2, "HOST:PORT"),
        ("recv --consumer c --connect @ --out notes", 1, "not empty"),
        ("load --size 1GiB", 2, "limit"),
        ("load --ping --rate 5", 2, "--rate"),
        ("serve", 2, "--listen"),
    ] {
        site.start(args).ends(status, message);
    }
    assert!(site.read("notes") == b"mine" && !site.path("ring").exists());
}

#[test]
fn resume_is_not_advised_for_a_ring_that_holds_other_input() {
    let site = Site::new();
    fs::write(site.path("in"), numbered(10)).unwrap();
    site.start(&format!("{SEND} --no-wait in")).ends(0, "");
    fs::write(site.path("in"), format!("1\n2\n{}\n", "x".repeat(70_000))).unwrap();
    site.start(&format!("{SEND} --no-wait in")).ends(1, "from line 3 on, without --resume");
}

#[test]
fn a_superseded_send_exits_3_even_while_its_input_is_idle() {
    let site = Site::new();
    fs::write(site.path("in"), numbered(10)).unwrap();
    let mut old =
        site.start("send --producer p --ring old --ring-size 64KiB --node old --listen @");
    writeln!(old.child.stdin.as_ref().unwrap(), "hello").unwrap();
    let witness = site.start("recv --consumer witness --connect @");
    eventually(|| witness.stdout() == "hello\n");
    let other = Site::new().address;
    let recv = site.start(&format!("recv --consumer c --out out --listen {other}"));
    site.start(&format!("{SEND} --connect {other} in")).ends(0, "");
    drop(recv);
    let recv = site.start("recv --consumer c --out out --connect @");
    eventually(|| recv.stderr().contains("superseded"));
    old.ends(3, "superseded");
}
