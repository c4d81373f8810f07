//! oncewire against its controls: `cargo bench --bench targets [-- FILTER]`.
//!
//! A round runs every case once, each straight after its own control, so drift in the machine's
//! speed falls on both alike. A figure is the median of the rounds' ratios. `ROUNDS` sets how many.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use common::{ONCEWIRE, SCRATCH, load, peak_mib, quartiles};
use serde_json::Value;

/// A name, where the figure and its control's are in the JSON, and the target for their ratio.
/// Several places are added up.
type Figure = (&'static str, &'static str, &'static str, &'static str);

const fn throughput(target: &'static str) -> Figure {
    ("ops/s", "/ops_per_s", "/control/ops_per_s", target)
}

const fn p50(target: &'static str) -> Figure {
    ("p50, µs", "/latency_us/p50", "/control/latency_us/p50", target)
}

const fn p99(target: &'static str) -> Figure {
    ("p99, µs", "/latency_us/p99", "/control/latency_us/p99", target)
}

const TWO_SYNCS: &str = "/control/latency_us/p50 /disk_control_sync_us /disk_control_sync_us";
const BY_DEFAULT: &[Figure] = &[
    ("p50 against spinning, µs", "/latency_us/p50", "/spinning_control/latency_us/p50", ""),
    ("p50 against sleeping, µs", "/latency_us/p50", "/control/latency_us/p50", ""),
];

/// A name, the arguments of `load`, and the figures. `DIR` stands for a directory on the disk.
const CASES: &[(&str, &str, &[Figure])] = &[
    ("64 B", "", &[throughput("≥ 0.7")]),
    ("64 B, append_each of 64", "--group 64 --each", &[throughput("≥ 0.7")]),
    ("64 B in groups of 64", "--group 64", &[throughput("≥ 0.95")]),
    ("1 KiB", "--size 1KiB", &[throughput("≥ 0.95")]),
    ("1 KiB, TLS", "--size 1KiB --tls", &[throughput("≥ 0.85")]),
    (
        "1 KiB, disk ring",
        "--size 1KiB --ring DIR",
        &[("bytes/s", "/bytes_per_s", "/disk_control_bytes_per_s", "≥ 0.6")],
    ),
    ("round trip, low latency", "--ping --low-latency", &[p50("≤ 1.25"), p99("≤ 1.5")]),
    ("round trip, sleeping, inline", "--ping --inline --idle block", &[p50("≤ 1.1")]),
    ("round trip, sleeping, pooled", "--ping --idle block", &[p50("≤ 2")]),
    ("round trip, by default, inline", "--ping --inline", BY_DEFAULT),
    ("round trip, by default, pooled", "--ping", BY_DEFAULT),
    (
        "round trip, sleeping, inline, eager disk rings",
        "--ping --inline --idle block --ring DIR --release eager",
        &[p50("≤ 1.5")],
    ),
    (
        "round trip, sleeping, inline, synced disk rings",
        "--ping --inline --idle block --ring DIR",
        &[("p50, µs", "/latency_us/p50", TWO_SYNCS, "≤ 1.3")],
    ),
    (
        "round trip, low latency but sleeping, synced disk rings",
        "--ping --low-latency --idle block --ring DIR",
        &[("p50, µs", "/latency_us/p50", TWO_SYNCS, "≤ 1.3")],
    ),
    (
        "round trip, low latency, synced disk rings",
        "--ping --low-latency --ring DIR",
        &[("p50, µs", "/latency_us/p50", TWO_SYNCS, "≤ 1.3")],
    ),
    ("one host: round trip, spinning, unix", "--ping --low-latency --transport unix", &[p50("")]),
    (
        "one host: round trip, spinning, shm",
        "--ping --low-latency --transport shm",
        &[p50("≤ 0.25"), p99("")],
    ),
    ("one host: 64 B, shm", "--transport shm", &[throughput("")]),
    ("one host: 1 KiB, shm", "--size 1KiB --transport shm", &[throughput("")]),
];

fn run(args: &str) -> Value {
    load(&Vec::from_iter(
        args.split_whitespace().map(|arg| if arg == "DIR" { SCRATCH } else { arg }),
    ))
}

fn main() {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let cases = Vec::from_iter(CASES.iter().filter(|case| case.0.contains(&filter)));
    let results = Vec::from_iter(
        (0..common::rounds()).map(|_| Vec::from_iter(cases.iter().map(|case| run(case.1)))),
    );
    println!("| case | figure | oncewire | control | ratio | quartiles | target |");
    for (at, (case, _, figures)) in cases.iter().enumerate() {
        for (figure, ours, theirs, target) in *figures {
            let pairs = results.iter().map(|round| {
                let value = |key| number(&round[at], key);
                [ours, theirs].map(|keys| keys.split(' ').map(value).sum::<f64>())
            });
            let [ours, theirs] =
                [0, 1].map(|side| quartiles(pairs.clone().map(|pair| pair[side]))[1]);
            let [low, ratio, high] = quartiles(pairs.map(|[ours, theirs]| ours / theirs));
            println!(
                "| {case} | {figure} | {ours:.1} | {theirs:.1} | {ratio:.2} | {low:.2} to {high:.2} | {target} |"
            );
        }
    }
    if "cycles".contains(&filter) {
        cycles();
    }
    if "tails".contains(&filter) {
        disk_tails();
    }
    if "stalled".contains(&filter) {
        stalled_consumer();
    }
}

fn number(json: &Value, key: &str) -> f64 {
    json.pointer(key).unwrap().as_f64().unwrap()
}

/// The seconds that the children which have ended have spent in user space, and in the kernel.
fn children_cpu_s() -> [f64; 2] {
    const TICKS_PER_S: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let mut fields = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13);
    [(); 2].map(|()| fields.next().unwrap().parse::<f64>().unwrap() / TICKS_PER_S)
}

/// Both ends' CPU time for each op, at the processor's nominal clock. Neither end spins.
fn cycles() {
    let about = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let mhz = about.lines().find_map(|line| line.strip_prefix("cpu MHz")?.split(": ").nth(1));
    let hz = mhz.unwrap().parse::<f64>().unwrap() * 1e6;
    for args in ["", "--group 64 --each", "--group 64", "--size 1KiB", "--ping --inline"] {
        let rounds = Vec::from_iter((0..common::rounds()).map(|_| {
            let before = children_cpu_s();
            let ops = number(&run(&format!("--no-control --idle block {args}")), "/ops");
            let after = children_cpu_s();
            [0, 1].map(|side| (after[side] - before[side]) * hz / ops)
        }));
        let [own, kernel] = [0, 1].map(|side| quartiles(rounds.iter().map(|it| it[side]))[1]);
        println!("load {args}: {own:.0} cycles for each op, and {kernel:.0} in the kernel");
    }
}

/// An open loop at half the rate that the disk has just shown.
fn disk_tails() {
    let setups = ["", "--low-latency --idle block"];
    let rounds = Vec::from_iter((0..common::rounds()).map(|_| {
        let disk = number(&run("--size 1KiB --ring DIR"), "/disk_control_bytes_per_s");
        let args = format!("--no-control --size 1KiB --ring DIR --rate {:.0}", disk / 2048.0);
        setups.map(|setup| {
            let json = run(&format!("{args} {setup}"));
            let steps = json["latency_over_time"].as_array().unwrap().iter();
            let usual_max = quartiles(steps.map(|step| number(step, "/max_us")))[1];
            [number(&json, "/latency_us/p50"), number(&json, "/latency_us/p999"), usual_max]
        })
    }));
    for (at, setup) in setups.iter().enumerate() {
        let [p50, p999, usual_max] =
            [0, 1, 2].map(|figure| quartiles(rounds.iter().map(|it| it[at][figure]))[1] / 1e3);
        println!(
            "half the disk's rate {setup}: p50 {p50:.1} ms, p99.9 {p999:.1} ms, the worst of a usual 100 ms {usual_max:.1} ms"
        );
    }
}

/// `send` with endless input and a 64 MiB ring, to a `recv` whose stdout nobody reads.
fn stalled_consumer() {
    let ring = tempfile::tempdir_in(SCRATCH).unwrap();
    let mut send = Command::new(ONCEWIRE);
    send.args([
        "send",
        "--producer",
        "p",
        "--ring-size",
        "64MiB",
        "--listen",
        "127.0.0.1:0",
        "--ring",
    ])
    .arg(ring.path());
    let mut send = send.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let listening = BufReader::new(send.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let mut recv = Command::new(ONCEWIRE);
    recv.args(["recv", "--consumer", "c", "--connect", listening.rsplit(' ').next().unwrap()]);
    let recv = recv.stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, lines) = (send.stdin.take().unwrap(), format!("{:063}\n", 0).repeat(1000));
    std::thread::spawn(move || while input.write_all(lines.as_bytes()).is_ok() {});

    let mut children = [send, recv];
    for seconds in [5, 10, 15, 20] {
        std::thread::sleep(Duration::from_secs(5));
        let [send, recv] = children.each_ref().map(|child| peak_mib(child.id()));
        println!(
            "stalled for {seconds} s: peak RSS of send {send:.1} MiB (ring 64), of recv {recv:.1} MiB (credit 4)"
        );
    }
    children.iter_mut().for_each(|child| drop(child.kill().and_then(|()| child.wait())));
}
