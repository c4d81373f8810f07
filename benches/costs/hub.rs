//! The CPU that a hub spends as peers join it one after another. The hub is a process of its own.

use std::env;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use oncewire::{FileSink, KIB, Ring, Until};
use rustix::time::{ClockId, clock_gettime};

use crate::support::{LONG, OP, compare, discard, listener, quiet, small_producer};

const ROLE: &str = "COSTS_HUB_ROLE";

/// A hub prints its address, and then its CPU, threads and descriptors for each line that it reads.
pub fn serve_if_asked() -> bool {
    let Ok(role) = env::var(ROLE) else { return false };
    let (dir, node) = (tempfile::tempdir().unwrap(), listener("hub"));
    let mut producer = None;
    match &*role {
        "relay" => _ = node.relay("r").run(&dir, 64 * KIB).unwrap(),
        "file" => {
            _ = node.consumer("c").run(FileSink::open(dir.path().join("out")).unwrap()).unwrap()
        }
        _ => producer = Some(node.producer("p", Ring::open(&dir, 64 * KIB).unwrap()).unwrap()),
    }
    producer.iter_mut().for_each(|producer| _ = producer.append(&OP).unwrap());
    println!("{}", node.local_addrs()[0]);
    for _ in io::stdin().lines() {
        let cpu = clock_gettime(ClockId::ProcessCPUTime);
        let [threads, files] =
            ["task", "fd"].map(|it| fs::read_dir(format!("/proc/self/{it}")).unwrap().count());
        println!("{} {threads} {files}", cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9);
    }
    drop(node);
    true
}

/// Returns the hub's seconds of CPU, its threads and its descriptors.
fn join(role: &str, peers: usize) -> [f64; 3] {
    let mut command = Command::new(env::current_exe().unwrap());
    let mut hub =
        command.env(ROLE, role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(hub.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.next().unwrap();
    let mut measure = || {
        writeln!(hub.stdin.as_ref().unwrap()).unwrap();
        Vec::from_iter(lines.next().unwrap().split(' ').map(|word| word.parse::<f64>().unwrap()))
    };
    let before = measure();
    let nodes = Vec::from_iter((0..peers).map(|number| {
        let node = quiet(&format!("n{number}")).connect(&address).spawn().unwrap();
        if role == "origin" {
            discard(node.consumer(node.name()).inline()).wait("p", oncewire::Seq(1), LONG).unwrap();
            return (None, node);
        }
        let mut producer = small_producer(&node, node.name());
        let seq = producer.append(&OP).unwrap();
        producer.wait(seq, Until::Durable, LONG).unwrap();
        (Some(producer), node)
    }));
    let after = measure();
    hub.wait().unwrap();
    drop(nodes);
    [after[0] - before[0], after[1], after[2]]
}

pub fn run() {
    let roles = [
        ("relay", "producers to join a relay"),
        ("origin", "consumers to register with a ring on disk"),
        ("file", "producers to reach a file sink"),
    ];
    for (role, what) in roles {
        let mut last = [0.0; 3];
        let many = || {
            last = join(role, 1000);
            last[0]
        };
        compare(&format!("seconds of CPU for 1,000 {what}, against 100"), 3, many, || {
            join(role, 100)[0]
        });
        println!("  with 1,000 the hub has {} threads and {} descriptors", last[1], last[2]);
    }
}
