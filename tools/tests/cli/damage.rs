//! Damage to each of our files, after a clean stop and after a kill. Either everything is
//! recovered, or the damage is named and nothing that is left is destroyed.

use std::collections::BTreeSet;
use std::fs;

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::*;

/// Runs `trial` for each of `DAMAGE_SEEDS` seeds, or of `default`.
fn for_each_seed(default: u64, trial: impl Fn(&Site, &mut Rng)) {
    let seeds = std::env::var("DAMAGE_SEEDS").map_or(default, |text| text.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        trial(&Site::new(), &mut Rng::with_seed(seed));
    }
}

fn stop_or_kill(running: &mut Running, rng: &mut Rng) {
    running.signal(if rng.bool() { Signal::TERM } else { Signal::KILL });
    eventually(|| running.has_ended());
}

/// Harms one of the files, at a byte that is in use, and returns which file.
fn damage<'a>(site: &Site, names: &[&'a str], rng: &mut Rng) -> &'a str {
    let name = *rng.choice(names).unwrap();
    let mut bytes = site.read(name);
    // Stretches of data are equally likely, or a header would hardly ever be hit.
    let used = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at] != 0));
    let stretches = Vec::from_iter(used.chunk_by(|a, b| b - a < 1024));
    let Some(&at) = rng.choice(stretches).and_then(|stretch| rng.choice(stretch)) else {
        return name;
    };
    let (end, kind) = (bytes.len().min(at + rng.usize(1..4096)), rng.u8(..8));
    println!("{name}: harm {kind} at {at}");
    match kind {
        0 => return fs::remove_file(site.path(name)).map(|()| name).unwrap(),
        1 => bytes.truncate(at),
        2 => bytes[at..end].fill(0),
        3 => rng.fill(&mut bytes[at..end]),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
    site.write(name, bytes);
    name
}

fn head(site: &Site) -> u64 {
    seq_of(site, "head")
}

fn seq_of(site: &Site, mark: &str) -> u64 {
    let ring = site.start("inspect ring --json").ends(0, "").stdout();
    serde_json::from_str::<serde_json::Value>(&ring).unwrap()[mark]["seq"].as_u64().unwrap()
}

/// Leaves a ring that was in mid-flow, and returns its last op.
fn fill_ring(site: &Site, rng: &mut Rng, stop: impl FnOnce(&mut Running, &mut Rng)) -> u64 {
    site.write("in", numbered(200_000));
    let _recv = site.start("recv --consumer c --out out --listen @");
    let mut send = site.start("send --producer p --ring ring --ring-size 64KiB --connect @ in");
    let goal = rng.usize(1..50_000);
    eventually(|| site.read("out").len() > goal);
    stop(&mut send, rng);
    head(site)
}

#[test]
fn a_ring_with_one_damaged_file_keeps_its_ops_or_says_which_are_gone() {
    for_each_seed(40, |site, rng| {
        let last = fill_ring(site, rng, stop_or_kill);
        let (before, synced) = (site.export("ring"), seq_of(site, "synced"));
        let name = damage(site, &["ring/ring.synced", "ring/ring.synced", "ring/ring.mapped"], rng);
        let len_left = site.read(name).len() as u64;
        let open = "send --producer p --ring ring --no-wait /dev/null";
        let mut send = site.start(open);
        eventually(|| send.has_ended());
        if !send.child.wait().unwrap().success() {
            send.ends(3, "oncewire mend");
            site.start("mend ring").ends(0, &format!("ends with op {last}"));
            site.start(open).ends(0, "");
        }
        let after = site.export("ring");
        // Ops that were never synced have no second copy, and the last of them looks torn.
        if name == "ring/ring.mapped" && head(site) < last {
            assert!(head(site) >= synced && before.starts_with(&after));
            assert!(
                site.path(name).metadata().unwrap().len() == len_left || !send.stderr().is_empty()
            );
        } else {
            assert!(
                head(site) == last && after.ends_with(&before[before.len() / 2..]),
                "{}",
                send.stderr()
            );
        }
        site.start("verify ring").ends(0, "");
    });
}

#[test]
fn a_flipped_bit_in_either_header_loses_no_op_after_a_kill() {
    for_each_seed(10, |site, rng| {
        let last = fill_ring(site, rng, |send, _| send.kill());
        let mut synced = site.read("ring/ring.synced");
        synced[[4096, 1_183_744][rng.usize(..2)] + rng.usize(..64)] ^= 1 << rng.u8(..8);
        site.write("ring/ring.synced", synced);
        site.start("send --producer p --ring ring --no-wait /dev/null").ends(0, "");
        assert_eq!(head(site), last);
    });
}

#[test]
fn a_file_sink_with_damaged_positions_ends_up_exact() {
    for_each_seed(24, |site, rng| {
        site.write("in", numbered(60_000));
        let mut send = site.start("send --producer p --ring ring --ring-size 64KiB --listen @ in");
        let (recv, goal) = ("recv --consumer c --out out --connect @", rng.usize(1..200_000));
        let mut running = site.start(recv);
        eventually(|| site.read("out").len() > goal);
        stop_or_kill(&mut running, rng);
        damage(
            site,
            &["out.position", "out.position", "out.position-copy", "out.position-index"],
            rng,
        );
        let mut running = site.start(recv);
        eventually(|| send.has_ended() || running.has_ended());
        if running.has_ended() {
            running.ends(1, "Copy the intact `.position-copy` file");
            fs::copy(site.path("out.position-copy"), site.path("out.position")).unwrap();
            running = site.start(recv);
            eventually(|| send.has_ended() || running.has_ended());
        }
        assert!(!running.has_ended(), "{}", running.stderr());
        send.ends(0, "");
        assert!(site.read("out") == site.read("in"));
    });
}

#[test]
fn positions_that_are_cut_in_half_cost_no_byte_of_the_output() {
    let site = Site::new();
    site.write("in", numbered(30_000));
    let recv = "recv --consumer c --out out --connect @";
    let mut running = site.start(recv);
    site.start("send --producer p --ring ring --ring-size 64KiB --listen @ in").ends(0, "");
    running.signal(Signal::TERM).ends(0, "");
    let positions = site.read("out.position");
    site.write("out.position", &positions[..positions.len() / 2]);
    site.start(recv).says("has been mended").signal(Signal::TERM).ends(0, "");
    assert!(site.read("out") == site.read("in"));

    site.write("out.position", "");
    fs::remove_file(site.path("out.position-copy")).unwrap();
    site.start(recv).ends(1, "does not match its positions");
    assert!(site.read("out") == site.read("in"));
}

/// Has 40 jobs reach a queue, which is then ended and harmed. Returns whether they were all run.
fn run_harmed_queue(site: &Site, end: impl FnOnce(&mut Running), harm: impl FnOnce()) -> bool {
    let (queue, jobs) = ("queue --queue q --dir q --listen @", tagged("job number ", 1..=40));
    site.write("in", &jobs);
    site.write("job.sh", r#"echo "$(cat)" >> log"#);
    let mut running = site.start(queue);
    site.start("send --producer p --ring ring --ring-size 64KiB --connect @ in").ends(0, "");
    end(&mut running);
    harm();
    let store = site.read("q/queue.1.redb");
    let (mut running, _work) =
        (site.start(queue), site.start("work --queue q --connect @ -- sh job.sh"));
    eventually(|| running.has_ended() || site.lines("log").len() >= 40);
    if running.has_ended() {
        running.ends(1, "cannot open the queue in \"q\"");
        assert!(site.read("q/queue.1.redb") == store && site.lines("log").is_empty());
        return false;
    }
    assert_eq!(BTreeSet::from_iter(site.lines("log")), jobs.lines().map(String::from).collect());
    true
}

#[test]
fn a_damaged_queue_runs_every_job_or_refuses_and_is_left_as_it_was() {
    for_each_seed(24, |site, rng| {
        let mut other = rng.fork();
        let files = ["q/queue.1.redb", "q/queue.1.redb", "q/queue.1.redb", "q/queue.last-commit"];
        run_harmed_queue(
            site,
            |queue| stop_or_kill(queue, &mut other),
            || _ = damage(site, &files, rng),
        );
    });
}

#[test]
fn a_changed_payload_in_a_killed_queue_is_named() {
    let site = Site::new();
    let harm = || {
        let mut store = site.read("q/queue.1.redb");
        Vec::from_iter(memchr::memmem::find_iter(&store, b"job number 17"))
            .into_iter()
            .for_each(|at| store[at] = b'J');
        site.write("q/queue.1.redb", store);
    };
    assert!(!run_harmed_queue(&site, Running::kill, harm));
}
