//! `run`, `status`, metrics, and mending a node that runs.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

#[test]
fn a_mistake_in_a_config_is_named_with_its_line() {
    let site = Site::new();
    for (text, reason) in [
        ("listen = 127.0.0.1:1", ":2: "),
        (
            "listen\u{a0}= 'x'",
            ":2: invalid unquoted key, expected letters, numbers, `-`, `_`. The line has \\u{a0}",
        ),
        ("lisen = \"127.0.0.1:1\"", ":2: there is no key `lisen` here"),
        ("\nlisten = \"nowhere\"", ":3: `listen`: write HOST:PORT"),
        (
            "[[producer]]\nname = \"p\"\nring = \"r\"\nring_size = \"big\"",
            ":5: `ring_size`: write a size",
        ),
        (
            "[[producer]]\nname = \"p\"\nring = \"r\"\nrelease = \"soon\"",
            ":5: `release` is one of synced, eager, replicated",
        ),
        ("[[relay]]\nname = \"r\"\ndir = \"d\"\n[[relay]]\ndir = \"d\"", ":5: `name` is missing"),
        ("[[consumer]]\nname = \"c\"\nlabel = \"yes\"", ":4: `label` is true or false"),
        (
            "[[consumer]]\nname = \"c\"\ncluster = \"x\"",
            ":4: `cluster` is a setting of the whole node",
        ),
        ("[[consumer]]\nname = \"c\"", ":2: a consumer needs `out`"),
        ("[[rule]]\npeer = \"a\"\nreed = \"*\"", ":4: unknown field `reed`"),
        ("# caf\u{0}", ":2: this is not text in UTF-8"),
    ] {
        site.write("node.toml", format!("connect = \"127.0.0.1:1\"\n{text}\n"));
        site.start("run --check node.toml").ends(2, &format!("node.toml{reason}"));
    }
    site.write("node.toml", "\u{feff}connect = '127.0.0.1:1'\r\n[consumer]\r\nname = 'c'\r\nout = 'o'\r\non-fork = 'halt'");
    site.start("run --check node.toml").ends(0, r#"consumer "c" appends to "o""#);
    let manual = include_str!("../../../docs/operating.md");
    let sample = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    site.write("node.toml", sample.replace("0.0.0.0:7400", &site.address).replace(":9400", ":0"));
    site.start("cert office").ends(0, "");
    site.start("init --sqlite office.db").ends(0, "");
    site.start("run --check node.toml").ends(0, r#"producer "invoices""#);
    assert!(site.start("completions bash").ends(0, "").stdout().contains("--expect-group"));
}

#[test]
fn a_running_node_shows_its_status_and_metrics_and_takes_forget_skip_and_resolve() {
    let site = Site::new();
    let (node, name) = (format!("at-{}", site.address), "c\"\\");
    site.write("node.toml", format!("node = '{node}'\nlisten = '{}'\nmetrics = '127.0.0.1:0'\n[[consumer]]\nname = '{name}'\nfrom = 'p'\nout = 'out'\n\
        [[producer]]\nname = 'own'\nring = 'own'\nring_size = '1MiB'\ninput = 'in'\nexpect = 'ghost'", site.address));
    site.write("in", "one\ntwo\n");
    let send = |more: &str| {
        site.start(&format!(
            "send --producer p --ring r --ring-size 4KiB --listen 127.0.0.1:0 {more}"
        ))
    };
    let status = || {
        serde_json::from_str::<Value>(
            &site.start(&format!("status --json --node {node}")).ends(0, "").stdout(),
        )
        .unwrap()
    };

    // Another consumer frees most of the ops first.
    site.write("many", "tea\n".repeat(1000));
    let other = site.start("recv --consumer other --listen @");
    send("--connect @ many").ends(0, "");
    drop(other);
    let mut run = site.start("run node.toml");
    let sending = send("--connect @ --forget other /dev/null");
    eventually(|| run.stderr().contains("--through"));
    let halt = status()["consumers"][0]["stall"]["detail"].as_str().unwrap().to_owned();
    let skip = halt.split('`').nth(1).unwrap().strip_prefix("oncewire ").unwrap();
    site.start(&format!("skip --producer p --through 1 --node {node}")).ends(1, "name that");
    site.start(&format!("{skip} --node {node}")).ends(0, "moved on");
    eventually(|| status()["consumers"][0]["durable"] == 1000);
    assert_eq!(
        site.read("out").len(),
        4 * (1000 - skip.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
    );

    drop(sending);
    std::fs::remove_dir_all(site.path("r")).unwrap();
    let _recreated = send("--connect @ in");
    eventually(|| run.stderr().contains("recreated"));
    site.start(&format!("resolve --producer p --continue --at 0 --node {node}"))
        .ends(0, "moved on");
    eventually(|| site.read("out").ends_with(b"tea\none\ntwo\n"));

    let view = site.start(&format!("status --node {node}")).ends(0, "").stdout();
    assert!(
        view.contains("! dead consumer: consumer \"ghost\" of \"own\"")
            && view.contains("pins the ring"),
        "{view}"
    );
    let metrics = run.get("/metrics");
    assert!(
        metrics.contains(r#"producer="own",consumer="ghost"} 2"#)
            && metrics.contains(r#"consumer="c\"\\",stage="committed"}"#),
        "{metrics}"
    );

    let mut watch = site.start(&format!("status --watch --node {node}"));
    eventually(|| watch.stdout().contains("ghost"));
    site.start(&format!("forget --producer own --consumer ghost --node {node}"))
        .ends(0, "no more ops");
    eventually(|| watch.stdout().contains("has no consumer yet"));
    watch.signal(Signal::INT).ends(0, "");
    run.signal(Signal::TERM).ends(0, "an operator has asked");
    site.start(&format!("status --node {node}")).ends(1, "no node called");
}

#[test]
fn a_consumer_that_has_stopped_at_a_gap_can_skip_it() {
    let site = Site::new();
    site.write("in", "tea\n".repeat(1000));
    let mut send = site.start("send --producer p --ring r --ring-size 4KiB --listen @ in");
    let other = site.start("recv --consumer other --connect @");
    send.ends(0, "");
    drop(other);
    let _send = site.start("send --producer p --ring r --listen @");
    let halt = site.start("recv --consumer c --out out --connect @").ends(3, "gap").stderr();
    let skip = halt.split('`').nth(1).unwrap().strip_prefix("oncewire ").unwrap();
    site.start(&format!("{skip} --consumer c --out out --connect @"))
        .ends(0, "has skipped ops 1 to");
    let _recv = site.start("recv --consumer c --out out --connect @");
    eventually(|| site.read("out").starts_with(b"tea\n"));
}
