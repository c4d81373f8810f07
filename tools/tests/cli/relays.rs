//! `relay`, with `recv`'s filters and starting points.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

const LINES: usize = 100_000;

#[test]
fn three_producers_two_relays_and_three_consumers_all_killed_at_random_deliver_each_op_once() {
    let (site, second, mut rng) = (Site::new(), Site::new().address, fastrand::Rng::with_seed(1));
    let (both, mut commands) = (format!("--connect @ --connect {second}"), Vec::new());
    for n in 0..3 {
        fs::write(
            site.path(&format!("in{n}")),
            String::from_iter((1..=LINES).map(|line| format!("line {line} of {n}\n"))),
        )
        .unwrap();
        commands.push(format!("send --producer p{n} --ring ring{n} --ring-size 64KiB --resume --expect r0 --expect r1 {both} in{n}"));
    }
    let relay = "--ring-size 64KiB --expect c0 --expect c1 --expect c2";
    commands.push(format!("relay --name r0 --dir r0 {relay} --expect r1 --listen @"));
    commands.push(format!(
        "relay --name r1 --dir r1 {relay} --expect r0 --listen {second} --connect @"
    ));
    commands.extend((0..3).map(|n| format!("recv --consumer c{n} --out out{n} --label {both}")));
    let expected = |n| {
        Vec::from_iter((1..=LINES).map(move |line| format!("p{n}\t{line}\tline {line} of {n}")))
    };
    let total: usize = (0..3).flat_map(expected).map(|line| line.len() + 1).sum();
    let written = || {
        (0..3)
            .map(|n| {
                fs::metadata(site.path(&format!("out{n}"))).map_or(0, |file| file.len() as usize)
            })
            .min()
            .unwrap()
    };

    let mut running = Vec::from_iter(commands.iter().map(|args| site.start(args)));
    let (mut victims, mut kills) = (Vec::from_iter(0..8), 0);
    while written() < total / 10 * 9 {
        rng.shuffle(&mut victims);
        for &victim in &victims {
            let goal = total.min(written() + rng.usize(..total / 60));
            eventually(|| written() >= goal);
            std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
            assert!(
                running[victim].child.try_wait().unwrap().is_none_or(|status| status.success()),
                "{}",
                running[victim].stderr()
            );
            running[victim].child.kill().and_then(|()| running[victim].child.wait()).unwrap();
            running[victim] = site.start(&commands[victim]);
            kills += 1;
        }
    }
    running[..3].iter_mut().for_each(|send| drop(send.ends(0, "").stdout()));
    eventually(|| written() >= total);
    for (consumer, producer) in
        (0..3).flat_map(|consumer| (0..3).map(move |producer| (consumer, producer)))
    {
        let out = String::from_utf8(site.read(&format!("out{consumer}"))).unwrap();
        assert!(
            out.len() == total
                && out
                    .lines()
                    .filter(|line| line.starts_with(&format!("p{producer}")))
                    .eq(expected(producer))
        );
    }
    running[3].signal(Signal::TERM).ends(0, "");
    println!("{kills} kills");
}

#[test]
fn a_late_recv_starts_where_it_is_told_to() {
    let site = Site::new();
    fs::write(site.path("in"), "a\nb\nc\n").unwrap();
    let _relay = site.start("relay --name r --dir r --ring-size 64KiB --listen @");
    site.start("send --producer p --ring ring --ring-size 64KiB --connect @ in").ends(0, "");
    let recv = site.start("recv --consumer c --start 2 --observe --connect @");
    eventually(|| recv.stdout() == "b\nc\n");
    site.start("recv --consumer c --start soon --connect @").ends(2, "latest");
    site.start("relay --name r --dir r --listen 127.0.0.1:0").ends(1, "is in use");
}

#[test]
fn a_relay_goes_on_with_its_other_producers_when_one_halts() {
    let site = Site::new();
    fs::write(site.path("in"), "a\n").unwrap();
    let relay = site.start("relay --name r --dir r --ring-size 64KiB --listen @");
    site.start("send --producer p --ring old --ring-size 64KiB --connect @ in").ends(0, "");
    site.start("send --producer p --ring new --ring-size 64KiB --expect r --connect @ in")
        .ends(3, "halted");
    eventually(|| relay.stderr().contains("r/copy-"));
    site.start("send --producer q --ring q --ring-size 64KiB --connect @ in").ends(0, "");
}
