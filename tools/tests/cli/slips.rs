//! Slips of the hand: what is valid, but is hardly meant.

use rustix::process::Signal;

use crate::support::*;

const SEND: &str = "send --producer orders --ring r --ring-size 1MiB";

#[test]
fn a_mistyped_name_in_retire_or_resolve_gets_the_likely_one_and_a_retirement_can_be_undone() {
    let site = Site::new();
    site.start("init --sqlite db").ends(0, "");
    site.write("in", "tea\n");
    let mut recv = site
        .start(&format!("recv --consumer billing --sqlite db --listen @ --node {}", site.node()));
    site.start(&format!("{SEND} --connect @ in")).ends(0, "");
    let ask = |command: &str| site.start(&format!("{command} --node {}", site.node()));

    ask("retire --producer ordres").ends(0, r#"--undo` takes this back. Did you mean "orders"?"#);
    assert!(site.status().contains(r#"retired producers: ["ordres"]"#));
    ask("retire --undo --producer ordres").ends(0, "wait for \"ordres\" again");
    ask("retire --undo --producer ordres").ends(1, "no running node has retired");
    assert!(!site.status().contains("retired producers"));
    ask("resolve --continue --producer Orders").ends(1, r#"Did you mean "orders"?"#);
    ask("skip --through 1 --producer orders --consumer biling")
        .ends(1, r#"Did you mean "billing"?"#);

    recv.signal(Signal::TERM).ends(0, "");
    for (names, meant) in
        [("biling --producer orders", "billing"), ("billing --producer order", "orders")]
    {
        site.start(&format!("resolve --continue --sqlite db --connect @ --consumer {names}"))
            .ends(1, &format!("Did you mean {meant:?}?"));
    }
}

#[test]
fn a_mistyped_standby_consumer_or_queue_is_told_of_with_the_likely_one() {
    let site = Site::new();
    site.write("in", "tea\n");
    let mut send =
        site.start(&format!("{SEND} --standby hbu --expect archiv --queue mails --listen @ in"));
    let _others = [
        "relay --name hub --dir copies --ring-size 1MiB --connect @",
        "recv --consumer archive --connect @",
    ]
    .map(|args| site.start(args));
    send.says(r#"nothing is released without it. Did you mean "hub"?"#);
    send.says(r#"kept for "archiv", which has never come. Did you mean "archive"?"#);
    let mut work = site.start(&format!(
        "work --queue mail --timeout 1h --connect @ --node {} -- true",
        site.node()
    ));
    work.says(r#"no linked node has a queue called "mail": check the name. Did you mean "mails"?"#);
    site.start(&format!("status --check --node {}", site.node())).ends(1, "not healthy");
}

#[test]
fn a_list_with_commas_is_one_name_and_is_said_to_be() {
    let site = Site::new();
    site.start(&format!("{SEND} --no-wait --expect a,b /dev/null"))
        .ends(0, r#"write --expect a --expect b, and --forget "a,b""#);
    site.configure("[[consumer]]\nname = 'c'\nout = 'out'\nfrom = 'x, y'");
    site.start("run --check node.toml").ends(0, "--from x --from y");
}

#[test]
fn a_rule_whose_peer_differs_by_case_is_doubted_at_the_start_and_at_the_denial() {
    let site = Site::new();
    site.start("cert hub office").ends(0, "");
    site.write("rules.toml", "[[rule]]\npeer = 'OFFICE'\nsupply = '*'");
    let mut hub =
        site.start("recv --consumer c --cert certs/hub.pem --rules rules.toml --listen @");
    hub.says(r#"Did you mean "office"?"#);
    let _office = site.start(&format!("{SEND} --cert certs/office.pem --connect @"));
    hub.says(
        r#"no rule is for the peer "office". Did you mean that name where a rule has "OFFICE"?"#,
    );
}

#[test]
fn a_restart_without_standby_keeps_the_protection_until_it_is_given_up_by_name() {
    let site = Site::new();
    site.write("in", "first\n");
    let relay = "relay --name hub --dir copies --ring-size 1MiB --connect @";
    let (hub, _recv) =
        (site.start(relay), site.start("recv --consumer c --from orders --out out --connect @"));
    site.start(&format!("{SEND} --standby hub --expect c --listen @ in")).ends(0, "");
    drop(hub);

    site.write("in", "second\n");
    let mut send = site.start(&format!("{SEND} --listen @ in --node {}", site.node()));
    send.says(r#"last ran with --standby for "hub", and goes on so"#);
    eventually(|| site.status().contains("! unreleased"));
    assert_eq!(site.lines("out"), ["first"]);
    send.signal(Signal::TERM).ends(0, "");

    let mut send = site.start(&format!("{SEND} --release synced --listen @ /dev/null"));
    eventually(|| site.lines("out") == ["first", "second"]);
    send.says("will not stand by any more").signal(Signal::TERM).ends(0, "");
    assert!(
        !site
            .start(&format!("{SEND} --no-wait /dev/null"))
            .ends(0, "")
            .stderr()
            .contains("standby")
    );
}

#[test]
fn the_bounds_of_times_are_those_that_the_manual_states() {
    let (site, limits) = (Site::new(), include_str!("../../../docs/limits.md"));
    for (flag, within, beyond, bounds) in [
        ("--timeout", ["50ms", "24h"], ["49ms", "25h"], "50ms to 24h"),
        ("--delay", ["0", "3660d"], ["-1", "3661d"], "0 to ten years"),
    ] {
        let send = |time: &str| site.start(&format!("{SEND} --no-wait {flag}={time} /dev/null"));
        within.iter().for_each(|time| _ = send(time).ends(0, ""));
        beyond.iter().for_each(|time| _ = send(time).ends(2, bounds));
        assert!(limits.lines().any(|line| line.contains(flag) && line.contains(bounds)), "{flag}");
    }
}
