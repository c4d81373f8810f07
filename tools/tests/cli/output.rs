//! What is done to the files that a command keeps open.

use std::fs;
use std::io::Write;

use rustix::process::Signal;

use crate::support::*;

const SEND: &str = "send --producer p --ring ring --ring-size 64KiB --listen @";
const RECV: &str = "recv --consumer c --out out --connect @";

fn publish(send: &Running, lines: &str) {
    send.child.stdin.as_ref().unwrap().write_all(lines.as_bytes()).unwrap();
}

#[test]
fn sighup_begins_a_new_file_only_after_a_rename() {
    let site = Site::new();
    let (send, mut recv) = (site.start(SEND), site.start(RECV));
    publish(&send, "a\n");
    eventually(|| site.read("out") == b"a\n");
    recv.signal(Signal::HUP);
    publish(&send, "b\n");
    eventually(|| site.read("out") == b"a\nb\n");
    site.rename("out", "out.1");
    recv.signal(Signal::HUP);
    eventually(|| site.path("out").exists());
    publish(&send, "c\n");
    eventually(|| site.read("out") == b"c\n");
    assert_eq!(site.read("out.1"), b"a\nb\n");
    assert_eq!(recv.signal(Signal::TERM).ends(0, "").stderr(), "");
}

#[test]
fn each_op_is_in_one_file_through_rotations_and_kills() {
    let (site, mut rng, input) = (Site::new(), fastrand::Rng::with_seed(1), numbered(400_000));
    site.write("in", &input);
    let (mut send, mut recv, mut rotated) =
        (site.start(&format!("{SEND} in")), site.start(RECV), Vec::new());
    while !send.has_ended() {
        eventually(|| !site.read("out").is_empty() || send.has_ended());
        rotated.push(format!("out.{}", rotated.len()));
        site.rename("out", rotated.last().unwrap());
        if rng.bool() {
            site.write("out", "");
        }
        if rng.u8(..4) > 0 {
            recv.signal(Signal::HUP);
            if rng.bool() {
                eventually(|| site.path("out").exists());
                continue;
            }
        }
        recv.kill();
        recv = site.start(RECV);
        eventually(|| site.path("out").exists());
    }
    send.ends(0, "");
    rotated.push("out".into());
    assert!(rotated.len() > 3);
    assert!(Vec::from_iter(rotated.iter().flat_map(|name| site.read(name))) == input.as_bytes());
}

#[test]
fn a_file_that_is_emptied_or_deleted_goes_on_without_a_hole() {
    let site = Site::new();
    let (send, mut recv) =
        (site.start(&format!("{SEND} --node {}", site.node())), site.start(RECV));
    let harms: [fn(&Site); 2] =
        [|site| site.write("out", ""), |site| fs::remove_file(site.path("out")).unwrap()];
    publish(&send, "0\n");
    eventually(|| site.read("out") == b"0\n");
    for (seq, harm) in (1..).zip(harms) {
        eventually(|| {
            site.start("inspect ring")
                .ends(0, "")
                .stdout()
                .contains(&format!("has op {seq} durably"))
        });
        harm(&site);
        publish(&send, &format!("{seq}\n"));
        eventually(|| site.read("out") == format!("{seq}\n").as_bytes());
    }
    recv.says("has been emptied, or its file has gone");
}

#[test]
fn positions_that_are_deleted_are_stored_again_before_anything_is_reported() {
    let site = Site::new();
    let (mut send, mut recv) = (site.start(SEND), site.start(RECV));
    publish(&send, "a\n");
    eventually(|| site.read("out") == b"a\n");
    for name in ["out.position", "out.position-copy", "out.position-index"] {
        let _ = fs::remove_file(site.path(name));
    }
    publish(&send, "b\n");
    drop(send.child.stdin.take());
    send.ends(0, "");
    recv.kill();
    let (send, _recv) = (site.start(SEND), site.start(RECV));
    publish(&send, "c\n");
    eventually(|| site.read("out") == b"a\nb\nc\n");
}

#[test]
fn a_ring_that_is_deleted_reports_nothing_more_as_synced() {
    let site = Site::new();
    let (mut send, recv) = (site.start(SEND), site.start("recv --consumer c --connect @"));
    publish(&send, "a\n");
    eventually(|| recv.stdout() == "a\n");
    fs::remove_dir_all(site.path("ring")).unwrap();
    publish(&send, "b\n");
    send.ends(1, "ring.");
    assert_eq!(recv.stdout(), "a\n");
}

#[test]
fn a_store_that_is_deleted_takes_nothing_more() {
    let stores = [
        ("queue --queue c --dir q --connect @", "q/queue.1.redb"),
        ("recv --consumer c --sqlite c.db --connect @", "c.db"),
        ("recv --consumer c --sqlite c.db --connect @", "c.db-wal"),
        ("relay --name c --dir copies --ring-size 64KiB --connect @", "copies"),
    ];
    for (command, file) in stores {
        let site = Site::new();
        site.start("init --sqlite c.db").ends(0, "");
        let (send, mut consumer) = (site.start(SEND), site.start(command));
        let is_durable = |seq| {
            site.start("inspect ring")
                .ends(0, "")
                .stdout()
                .contains(&format!("has op {seq} durably"))
        };
        publish(&send, "a\n");
        eventually(|| site.path("ring/ring.synced").exists() && is_durable(1));
        fs::remove_file(site.path(file)).or_else(|_| fs::remove_dir_all(site.path(file))).unwrap();
        publish(&send, "b\n");
        consumer.says(file);
        // SQLite may begin a new log, in which case the op must be where a restart finds it.
        if is_durable(2) {
            consumer.kill();
            let mut app =
                oncewire_testkit::App::connect(&oncewire_sqlite::Sqlite::from(site.path("c.db")))
                    .unwrap();
            assert_eq!(app.inbox(), "a b", "{file}");
        }
    }
}
