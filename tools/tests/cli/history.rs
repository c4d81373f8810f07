//! Release modes, failover, forks and damage, as an operator meets them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::support::*;

const SEND: &str = "send --producer p --ring-size 64KiB";

fn feed(send: &Running, text: &str) {
    send.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
}

fn back_up(site: &Site, from: &str, to: &str) {
    fs::create_dir(site.path(to)).unwrap();
    for name in ["ring.mapped", "ring.synced"] {
        fs::copy(site.path(from).join(name), site.path(to).join(name)).unwrap();
    }
}

#[test]
fn a_killed_eager_send_waits_for_nobody_but_one_that_has_lost_ops_names_the_silent() {
    let site = Site::new();
    let recv = site.start("recv --consumer c --out out --listen @");
    let send = site.start(&format!("{SEND} --ring ring --release eager --connect @"));
    feed(&send, "a\n");
    eventually(|| site.read("out") == b"a\n");
    back_up(&site, "ring", "short");
    feed(&send, "b\n");
    eventually(|| site.read("out") == b"a\nb\n");
    drop((send, recv));

    let reopen = |args| site.start(&format!("{SEND} --no-wait {args} /dev/null"));
    reopen("--ring short --hand-back-timeout 100ms --connect @").ends(1, r#"consumers ["c"]"#);
    reopen("--ring ring").ends(0, "");
    reopen("--ring short --abandon").ends(0, "abandoning");
    reopen("--ring short").ends(0, "");
}

#[test]
fn a_restored_backup_halts_recv_until_the_fork_is_resolved_and_the_lost_ops_can_be_sent_again() {
    let site = Site::new();
    let send = |ring: &str, text: &str| {
        fs::write(site.path("in"), text).unwrap();
        site.start(&format!("{SEND} --ring {ring} --listen @ in"))
    };
    let recv = || site.start("recv --consumer c --out out --connect @");
    let resolve = |how: &str| {
        site.start(&format!("resolve --consumer c --producer p --out out --connect @ {how}"))
    };
    let running = recv();
    send("ring", "a\n").ends(0, "");
    back_up(&site, "ring", "backup");
    send("ring", "b\nc\n").ends(0, "");
    drop(running);

    let mut restored = send("backup", "X\nY\nZ\n");
    recv().ends(3, "oncewire resolve --producer p --roll-back --at");
    restored.ends(3, "fork");
    let mut restored = site.start(&format!("{SEND} --ring backup --listen @"));
    resolve("--roll-back").ends(2, "--at");
    resolve("--roll-back --at 4").ends(2, "only the ops up to 3");
    resolve("--roll-back --at 1").ends(0, "rolling back");
    resolve("--roll-back --at 1").ends(1, "no fork");
    assert_eq!(site.read("out"), b"a\n");

    let _recv = recv();
    feed(&restored, &site.start("export ring --after 1").ends(0, "").stdout());
    drop(restored.child.stdin.take());
    restored.ends(0, "");
    assert_eq!(site.read("out"), b"a\nX\nY\nZ\nb\nc\n");
}

#[test]
fn a_recreated_store_is_named_with_a_command_that_resets_the_consumer() {
    let site = Site::new();
    fs::write(site.path("in"), "a\n").unwrap();
    let mut recv = site.start("recv --consumer c --out out --connect @");
    site.start(&format!("{SEND} --ring old --listen @ in")).ends(0, "");
    let mut send = site.start(&format!("{SEND} --ring new --listen @ in"));
    recv.ends(3, "recreated").ends(3, "oncewire resolve --producer p --continue --at 0");
    site.start("resolve --consumer c --producer p --out out --continue --at 0 --connect @")
        .ends(0, "keeping");
    let _recv = site.start("recv --consumer c --out out --connect @");
    send.ends(0, "");
    assert_eq!(site.read("out"), b"a\na\n");
}

#[test]
fn a_standby_is_promoted_and_the_old_origin_is_superseded_and_rejoins() {
    let (site, second) = (Site::new(), Site::new().address);
    let _recv = site.start(&format!("recv --consumer c --out out --connect @ --connect {second}"));
    let mut standby =
        site.start(&format!("relay --name s --dir s --ring-size 64KiB --listen {second}"));
    let primary = site
        .start(&format!("{SEND} --ring ring --standby s --expect c --listen @ --connect {second}"));
    feed(&primary, "a\nb\n");
    eventually(|| site.read("out") == b"a\nb\n");
    drop(primary);
    site.start(&format!("{SEND} --ring ring --no-wait /dev/null")).ends(0, "");

    let promote = "promote --producer p --dir s --ring promoted --term";
    site.start(&format!("{promote} 1")).ends(1, "is in use");
    standby.signal(Signal::TERM).ends(0, "");
    site.start(&format!("{promote} 0")).ends(2, "not above");
    site.start(&format!("{promote} 1")).ends(0, "after op 2");
    site.start(&format!("{promote} 2")).ends(1, "no copy");
    let successor = site.start(&format!("{SEND} --ring promoted --listen {second}"));
    feed(&successor, "c\n");
    eventually(|| site.read("out") == b"a\nb\nc\n");

    site.start(&format!("{SEND} --ring ring --listen @")).ends(3, "superseded");
    site.start(&format!("{SEND} --ring ring --no-wait /dev/null")).ends(3, "superseded");
    site.start("demote --ring ring --dir rejoined").ends(0, "");
    let _relay = site
        .start(&format!("relay --name old --dir rejoined --on-fork roll-back --connect {second}"));
    eventually(|| {
        site.start("inspect --json rejoined").ends(0, "").stdout().contains(r#""seq":3,"term":1"#)
    });
    assert_eq!(site.start("export rejoined --producer p").ends(0, "").stdout(), "a\nb\nc\n");
}

#[test]
fn verify_gives_the_range_of_damage_and_both_ends_halt_with_it() {
    let site = Site::new();
    fs::write(site.path("in"), "a\nb\nc\n").unwrap();
    site.start(&format!("{SEND} --ring ring --expect c --no-wait in")).ends(0, "");
    assert!(site.start("verify ring").ends(0, "").stdout().contains("intact; ops 1 to 3"));
    assert!(site.start("inspect ring").ends(0, "").stdout().contains(r#""c" has op 0"#));
    site.start("verify nowhere").ends(1, "no ring");

    let open = |name| fs::File::options().write(true).open(site.path(name)).unwrap();
    let (synced, op_2) = (open("ring/ring.synced"), 48 + 17 + 16);
    synced.write_all_at(b"!", synced.metadata().unwrap().len() - (64 << 10) + op_2).unwrap();
    assert!(site.start("verify ring").ends(0, "").stdout().contains("damaged at op 2"));
    assert_eq!(site.start("export ring").ends(0, "").stdout(), "a\nb\nc\n");

    open("ring/ring.mapped").write_all_at(b"!", op_2).unwrap();
    site.start("verify ring").ends(3, "ops 2 to 3");
    assert_eq!(site.start("export ring").ends(3, "ops 2 to 3").stdout(), "a\n");
    let mut recv = site.start("recv --consumer c --listen @");
    site.start(&format!("{SEND} --ring ring --connect @ in")).ends(3, "ops 2 to 3");
    recv.ends(3, "ops 2 to 3");
}

#[test]
fn flags_that_contradict_each_other_are_wrong_usage() {
    let site = Site::new();
    site.start(&format!("{SEND} --ring r --no-wait --release replicated")).ends(2, "--standby");
    site.start(&format!("{SEND} --ring r --no-wait --release eager --standby s"))
        .ends(2, "--standby");
    site.start("recv --consumer c --on-fork roll-back --connect @").ends(2, "--out");
    site.start("relay --name r --dir r --on-fork continue --connect @").ends(2, "one history");
    assert!(!site.path("r").exists());
}
