//! `load` and `serve`. Their speed is for the benchmarks; these check what they count.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

#[track_caller]
fn results(load: &mut Running) -> Value {
    let json: Value = serde_json::from_str(&load.ends(0, "").stdout()).unwrap();
    assert!(
        ["lost", "duplicated", "reordered", "corrupt"].iter().all(|fault| json[fault] == 0),
        "{json}"
    );
    assert!(json["ops"].as_u64() > Some(0) && json["ops_per_s"].as_f64() > Some(0.0), "{json}");
    assert!(
        ["p50", "p99", "p999", "max"]
            .map(|at| json["latency_us"][at].as_f64().unwrap())
            .is_sorted(),
        "{json}"
    );
    json
}

#[test]
fn every_mode_verifies_its_ops_beside_a_control() {
    let site = Site::new();
    for mode in [
        "--size 0",
        "--size 5 --group 10 --inline",
        "--group 100 --each --inline --ring-size 64KiB",
        "--size 1MiB",
        "--ping",
        "--ping --inline --producers 2 --consumers 2",
        "--ping --ring rings",
        "--ping --idle block",
        "--ping --inline --idle spin",
        "--inline --idle spin",
        "--low-latency --ping --ring rings",
        "--tls --inline --idle spin",
        "--transport unix --producers 2 --consumers 2",
        "--transport shm --size 1MiB",
        "--transport shm --ping --inline --idle spin",
        "--transport shm --ping --replicas 3",
        "--ring rings --release synced --size 1k",
        "--producers 3 --consumers 2 --rate 10k",
    ] {
        let json = results(&mut site.start(&format!("load --json --seconds 0.3 {mode}")));
        assert!(json["control"]["ops"].as_u64() > Some(0), "{mode}: {json}");
    }
    assert_eq!(site.path("rings").read_dir().unwrap().count(), 0);
    let text = site.start("load --seconds 0.1").ends(0, "").stdout();
    assert!(text.contains("raw TCP") && text.contains("0 lost"), "{text}");
}

#[test]
fn a_ping_has_a_spinning_control_and_then_a_sleeping_one_unless_it_is_told_how_to_wait() {
    let site = Site::new();
    for (idle, wanted) in [
        ("", &["spinning", "sleeping"][..]),
        (" --idle block", &["sleeping"]),
        (" --idle spin --inline", &["spinning"]),
    ] {
        let text = site.start(&format!("load --ping --seconds 0.1{idle}")).ends(0, "").stdout();
        let controls = text.split("raw TCP, ").skip(1).map(|rest| &rest[..8]);
        assert_eq!(Vec::from_iter(controls), wanted, "{text}");
    }
}

#[test]
fn a_test_that_spins_on_too_few_cores_says_so() {
    let mut one_core = std::process::Command::new("taskset");
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap();
    one_core.args(["--cpu-list", &core.to_string(), ONCEWIRE]);
    let (site, args) = (Site::new(), "load --no-control --seconds 0.1 --inline --idle spin");
    let text = site.spawn(one_core, args, |command| command).ends(0, "").stdout();
    assert!(text.contains("Spinning takes 2 cores for this test, and it has 1"), "{text}");
}

#[test]
fn ops_are_counted_at_each_consumer_and_a_rate_is_not_exceeded() {
    let json = results(
        &mut Site::new()
            .start("load --json --no-control --seconds 0.5 --rate 1000 --group 5 --consumers 3"),
    );
    let ops = json["ops"].as_u64().unwrap();
    assert!(ops.is_multiple_of(15) && ops <= 3 * 505, "{json}");
}

#[test]
fn one_serve_takes_test_after_test_whichever_end_dials() {
    for (far, near) in [("--listen", "--connect"), ("--connect", "--listen")] {
        let site = Site::new();
        let mut first = site.start(&format!("load --json --seconds 0.2 {near} @"));
        let mut serve = site.start(&format!("serve {far} @"));
        results(&mut first);
        results(&mut site.start(&format!("load --json --seconds 0.2 --ping {near} @")));
        serve.signal(Signal::TERM).ends(0, "");
    }
}

#[test]
fn the_two_ends_meet_at_a_path_that_a_killed_serve_has_left() {
    for (scheme, far, near) in [("shm", "--listen", "--connect"), ("unix", "--connect", "--listen")]
    {
        let site = Site::new();
        let mut killed = site.start(&format!("serve --listen {scheme}:link"));
        eventually(|| site.path("link").exists());
        killed.kill();
        let mut serve = site.start(&format!("serve {far} {scheme}:link"));
        for mode in ["--ping", "--consumers 2"] {
            let args = format!("load --json --seconds 0.2 {mode} {near} {scheme}:link");
            let json = results(&mut site.start(&args));
            assert!(
                json["transport"] == scheme && json["control"]["ops"].as_u64() > Some(0),
                "{json}"
            );
        }
        serve.signal(Signal::TERM).ends(0, "");
        assert!(!site.path("link").exists());
    }
}

#[test]
fn a_test_outlives_a_link_that_is_cut() {
    let (site, proxy) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let _serve = site.start("serve --listen @");
    let mut load = site.start(&format!(
        "load --json --no-control --seconds 1 --size 1MiB --connect {}",
        proxy.local_addr().unwrap()
    ));
    let target = site.address.clone();
    std::thread::spawn(move || {
        // The first connection proposes the plan, and the second is the first link.
        let pairs = proxy
            .incoming()
            .flatten()
            .filter_map(|caller| Some([caller, TcpStream::connect(&target).ok()?]));
        for (number, ends) in pairs.enumerate() {
            for [from, mut to] in
                [[0, 1], [1, 0]].map(|way| way.map(|end| ends[end].try_clone().unwrap()))
            {
                std::thread::spawn(move || {
                    let _ = std::io::copy(
                        &mut (&from).take(if number == 1 { 500_000 } else { u64::MAX }),
                        &mut to,
                    )
                    .and_then(|_| to.flush());
                    let _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
    results(&mut load);
    assert!(load.stderr().contains("is down"), "{}", load.stderr());
}

#[test]
fn a_serve_that_gives_up_as_it_is_answered_is_not_taken_for_the_other_end() {
    let site = Site::new();
    let mut load = site.start("load --json --seconds 0.2 --listen @");
    let offer = br#""Offer""#;
    let [len, check] = [offer.len() as u32, crc32fast::hash(offer)].map(u32::to_le_bytes);
    eventually(|| {
        let Ok(mut caller) = TcpStream::connect(&site.address) else { return false };
        caller.write_all(&[&b"onceload"[..], &len, &check, offer].concat()).unwrap();
        caller.read_exact(&mut [0; 8]).is_ok()
    });
    let _serve = site.start("serve --connect @");
    assert!(results(&mut load)["control"]["ops"].as_u64() > Some(0));
}

#[test]
fn a_sweep_under_tls_writes_a_page_and_a_log_and_a_threshold_sets_the_status() {
    use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
    let site = Site::new();
    let sweep = "load --seconds 0.3 --tls --size 64 --size 1KiB --rate 2k --window 1MiB --json --report r.html --hdr-log r.hlog --max-p99 60s";
    let found: serde_json::Value =
        serde_json::from_str(&site.start(sweep).ends(0, "").stdout()).unwrap();
    for (run, size) in found["runs"].as_array().unwrap().iter().zip([64, 1024]) {
        assert!(
            run["size"] == size
                && run["tls"] == true
                && run["ops"].as_u64() > Some(0)
                && run["control"]["ops"].as_u64() > Some(0),
            "{run}"
        );
    }
    let (page, log) = (String::from_utf8(site.read("r.html")).unwrap(), site.read("r.hlog"));
    assert!(
        page.matches("<svg").count() == 3
            && page.contains("1024 B at 2,000/s, bare rustls")
            && !page.contains("src=")
    );
    assert_eq!(
        IntervalLogIterator::new(&log)
            .filter(|entry| matches!(entry, Ok(LogEntry::Interval(_))))
            .count(),
        4
    );

    site.start("load --seconds 0.1 --no-control --rate 1k --min-rate 1M")
        .ends(1, "below the --min-rate");
    site.start("load --seconds 0.1 --no-control --ping --max-p50 0.01us")
        .ends(1, "above the --max-p50");
    site.start("load --report missing/r.html").ends(1, "cannot write");
}

#[test]
fn the_verdict_names_every_miss_and_what_was_tested_on_the_page_and_in_the_json() {
    let site = Site::new();
    let load = "load --seconds 0.3 --no-control --rate 1k --rate 2k --min-rate 1M --max-p50 0.01us --max-p99 0.02us --json --report <b>.html";
    let mut failed = site.start(load);
    let json: Value = serde_json::from_str(&failed.ends(1, "").stdout()).unwrap();
    assert_eq!((failed.stderr().lines().count(), json["misses"].as_array().unwrap().len()), (6, 6));
    assert!(json["verdict"] == "fail" && json["version"] == env!("CARGO_PKG_VERSION"), "{json}");
    assert!(
        json["thresholds"]["min_rate"] == 1_000_000 && json["thresholds"]["max_p99_us"] == 0.02
    );
    assert!(json["command"].as_str().unwrap().ends_with("--json --report '<b>.html'"));
    assert!(json["runs"][0]["latency_over_time"][0]["p99_us"].as_f64() > Some(0.0), "{json}");
    let page = String::from_utf8(site.read("<b>.html")).unwrap();
    let [peer, date] = ["peer", "date"].map(|name| json[name].as_str().unwrap());
    for text in [
        "Verdict: fail",
        "at least 1,000,000 ops/s",
        "&lt;b&gt;.html",
        "Latency over time",
        peer,
        date,
    ] {
        assert!(page.contains(text) && !page.contains("<b>"), "{text}");
    }
}

#[test]
fn a_rate_that_is_kept_up_meets_the_same_minimum_and_one_that_is_not_does_not() {
    let site = Site::new();
    // A busy machine may stall just as a test ends, but not every time.
    eventually(|| {
        let mut load = site.start("load --seconds 0.5 --no-control --rate 2k --min-rate 2k");
        eventually(|| load.has_ended());
        load.child.wait().unwrap().success() && load.stdout().contains("Verdict: pass")
    });
    let beyond = site
        .start("load --seconds 0.2 --no-control --rate 1G --min-rate 1G")
        .ends(1, "below")
        .stdout();
    assert!(beyond.contains("did not keep up"), "{beyond}");
}

#[test]
fn a_missing_server_is_spoken_of_at_once_and_a_gate_that_tested_nothing_fails() {
    let site = Site::new();
    site.start("load --connect @ --wait 0.2").ends(1, "there is no `oncewire serve`");
    for (gate, status) in [(" --max-p99 1s", 1), (" --find-rate", 1), ("", 0)] {
        let mut load = site.start(&format!("load --json --connect @{gate}"));
        load.says("waiting for `oncewire serve`").says("Connection refused");
        let json = load.signal(Signal::TERM).ends(status, "").stdout();
        assert!(json.contains(r#""verdict":"stopped""#), "{json}");
    }
}

#[test]
fn a_search_ends_with_a_rate_that_passed_or_fails_for_want_of_one() {
    let site = Site::new();
    let json =
        site.start("load --find-rate --seconds 0.1 --max-p99 60s --json").ends(0, "").stdout();
    let json: Value = serde_json::from_str(&json).unwrap();
    let carried = json["runs"].as_array().unwrap().iter().filter(|run| run["kept_up"] == true);
    assert_eq!(
        carried.filter_map(|run| run["rate"].as_u64()).max(),
        Some(json["found_rate"].as_u64().unwrap())
    );
    site.start("load --find-rate --seconds 0.05 --max-p50 0.01us").ends(1, "no rate is carried");
}

#[test]
fn a_replica_set_is_tested_in_every_mode_and_counts_each_op_once() {
    let site = Site::new();
    let load = |mode: &str| {
        results(&mut site.start(&format!("load --json --seconds 0.3 --replicas {mode}")))
    };
    for mode in ["1 --size 0", "3 --size 5 --group 10 --inline", "2 --size 1MiB"] {
        assert!(load(mode)["failover_ms"].is_null());
    }
    assert!(load("5 --rate 1000")["ops"].as_u64() <= Some(301));
    for idle in ["block", "spin"] {
        let json = load(&format!("2 --ping --inline --idle {idle}"));
        assert!(json["idle"] == idle && json["control"]["ops"].as_u64() > Some(0), "{json}");
    }
    let json = load("3 --ping --synced --ring rings");
    assert!(
        json["control"]["ops"].as_u64() > Some(0) && json["disk_control_sync_us"].is_f64(),
        "{json}"
    );
    assert_eq!(site.path("rings").read_dir().unwrap().count(), 0);
    site.start("load --kill-leader").ends(2, "--replicas");
    site.start("load --replicas 2 --kill-leader").ends(2, "three or more");
    site.start("load --replicas 3 --size 1k --ring-size 8KiB").ends(2, "at least");
}

#[test]
fn a_replica_set_loses_no_op_when_its_leader_is_taken_away() {
    let pause_ms = |mode: &str| {
        let json = results(
            &mut Site::new().start(&format!("load --json --seconds 2 --replicas 3 {mode}")),
        );
        json["failover_ms"].as_f64().unwrap()
    };
    for mode in ["--kill-leader", "--kill-leader --size 64KiB --inline", "--hand-over --rate 1000"]
    {
        assert!(pause_ms(mode) > 0.0);
    }
    assert!(pause_ms("--freeze-leader --timeout 0.8 --rate 1000") > 400.0);
}
