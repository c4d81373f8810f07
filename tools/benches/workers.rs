//! A Python worker under `oncewire work`, with and without `--keep`: `cargo bench --bench workers`.
//!
//! Each round runs every case in turn. A case is timed from its first append until the last outcome
//! is on the queue's disk.

use std::process::Command;
use std::time::Instant;

use oncewire::jobs::Queue;
use oncewire::{MIB, Node, Ring};
use oncewire_testkit::eventually;

const ROUNDS: usize = 7;
const PER_JOB: &str = "import sys; sys.stdin.read()";
const KEPT: &str = r#"
import json, sys
for line in sys.stdin:
    print(json.dumps({"id": json.loads(line)["id"], "outcome": "complete"}), flush=True)
"#;

/// The flags of `work`, the Python program, and how many jobs it gets.
const CASES: [(&[&str], &str, u64); 4] = [
    (&[], PER_JOB, 100),
    (&["--keep"], KEPT, 30_000),
    (&["--keep", "--prefetch", "0"], KEPT, 2000),
    (&["--keep", "--prefetch", "1024"], KEPT, 30_000),
];

/// What is on the path may be a script that takes longer to start than Python does.
fn interpreter() -> String {
    let output = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim().into()
}

fn jobs_per_s((flags, program, count): (&[&str], &str, u64)) -> f64 {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let node = Node::builder("shop").listen("127.0.0.1:0").spawn().unwrap();
    let mut producer =
        node.producer("p", Ring::open(dir.path().join("ring"), 16 * MIB).unwrap()).unwrap();
    let queue = Queue::builder("q").run(&node, dir.path().join("queue")).unwrap();
    let mut work = Command::new(env!("CARGO_BIN_EXE_oncewire"));
    work.args(["work", "--queue", "q", "--connect", &node.local_addrs()[0].to_string()]);
    let mut work = work.args(flags).args(["--", &interpreter(), "-c", program]).spawn().unwrap();
    eventually(|| queue.workers().len() == 1);

    let start = Instant::now();
    (0..count).for_each(|_| _ = producer.append(&[b'x'; 64]).unwrap());
    eventually(|| queue.tally().completed == count);
    let rate = count as f64 / start.elapsed().as_secs_f64();
    work.kill().and_then(|()| work.wait()).unwrap();
    rate
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let rounds = [(); ROUNDS].map(|()| CASES.map(jobs_per_s));
    for (case, (flags, ..)) in CASES.iter().enumerate() {
        println!(
            "work {:<24} {:>8.0} jobs/s, {:>5.0} times a process for each",
            flags.join(" "),
            median(rounds.iter().map(|round| round[case])),
            median(rounds.iter().map(|round| round[case] / round[0]))
        );
    }
}
