//! Both ends killed with SIGKILL, again and again.

use std::fs;
use std::time::Duration;

use crate::support::*;

#[test]
fn a_million_lines_arrive_byte_for_byte_while_both_ends_are_killed_repeatedly() {
    kill_both_ends("@");
}

#[test]
fn they_do_over_a_unix_socket_too() {
    kill_both_ends("unix:link");
}

#[test]
fn they_do_through_shared_memory_too() {
    kill_both_ends("shm:link");
}

fn kill_both_ends(address: &str) {
    let (site, mut rng, mut input) = (Site::new(), fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..1_000_000 {
        input.extend((0..rng.usize(..100)).map(|_| rng.u8(..)).filter(|&byte| byte != b'\n'));
        input.push(b'\n');
    }
    fs::write(site.path("in"), &input).unwrap();
    let commands = [
        &*format!(
            "send --producer p --ring ring --ring-size 256KiB --resume --listen {address} in"
        ),
        &*format!("recv --consumer c --out out --connect {address}"),
    ];
    let written = || fs::metadata(site.path("out")).map_or(0, |metadata| metadata.len() as usize);

    let (mut running, mut kills) = (commands.map(|args| site.start(args)), [0, 0]);
    while written() < input.len() / 10 * 9 {
        // A kill follows some progress or, half the time, comes while the last victim recovers.
        let goal = written() + if rng.bool() { rng.usize(..input.len() / 100) } else { 0 };
        eventually(|| written() >= goal || running.iter_mut().any(Running::has_ended));
        std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        let victim = rng.usize(..2);
        assert!(
            !running[victim].has_ended() || written() == input.len(),
            "{}",
            running[victim].stderr()
        );
        running[victim].child.kill().and_then(|()| running[victim].child.wait()).unwrap();
        running[victim] = site.start(commands[victim]);
        kills[victim] += 1;
    }
    running[0].ends(0, "");
    assert!(site.read("out") == input, "the output differs from the input");
    assert!(kills.iter().all(|&kills| kills >= 5), "{kills:?}");
    println!("send was killed {} times, and recv {} times", kills[0], kills[1]);
}
