//! Replica sets, with a process for each member.

use std::io::Write;

use oncewire_testkit::{EtcdCluster, eventually, lasting_address};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Running, Site, numbered};

/// Three members, a writer whose input is its stdin, and a reader that writes `out`.
struct Deployment {
    members: Vec<Running>,
    writer: Option<Running>,
    _reader: Option<Running>,
    site: Site,
    addresses: [String; 3],
    /// The flags that name the set, and those that every member is given.
    set: String,
    flags: &'static str,
    written: u32,
}

impl Deployment {
    fn start(arbiter: &str, flags: &'static str) -> Self {
        let mut this = Self {
            members: Vec::new(),
            writer: None,
            _reader: None,
            site: Site::new(),
            addresses: [(); 3].map(|()| lasting_address()),
            set: format!("--producer ledger --arbiter {arbiter}"),
            flags,
            written: 0,
        };
        this.members = Vec::from_iter((0..3).map(|member| this.start_member(member)));
        let links =
            this.addresses.each_ref().map(|address| format!("--connect {address}")).join(" ");
        let (send, recv) = (
            "send --producer till-1 --ring till --ring-size 1MiB",
            "recv --consumer archive --from ledger --out out",
        );
        this.writer = Some(this.site.start(&format!("{send} {links}")));
        this._reader = Some(this.site.start(&format!("{recv} {links}")));
        this.settled_leader();
        this
    }

    /// No other test has a node of this name.
    fn name(&self, member: usize) -> String {
        format!("m{member}-{}", self.site.node())
    }

    fn start_member(&self, member: usize) -> Running {
        let all = [0, 1, 2]
            .map(|it| format!("--member {}={}", self.name(it), self.addresses[it]))
            .join(" ");
        self.site.start(&format!(
            "replica {} --ring ring{member} --ring-size 4MiB --node {} --listen {} {all} --from till-* --expect archive {}",
            self.set,
            self.name(member),
            self.addresses[member],
            self.flags
        ))
    }

    fn record(&self) -> Value {
        let mut members = self.site.start(&format!("members {} --json", self.set));
        eventually(|| members.has_ended());
        serde_json::from_str(&members.stdout()).unwrap_or_default()
    }

    /// Waits for an active leader, with so many standbys.
    fn leader(&self, is_wanted: impl Fn(usize, usize) -> bool) -> usize {
        let mut found = None;
        eventually(|| {
            let record = self.record();
            let standbys = record["standbys"].as_array().map_or(0, Vec::len);
            found = (0..3).find(|&it| record["leader"] == self.name(it) && is_wanted(it, standbys));
            found.is_some()
        });
        found.unwrap()
    }

    fn settled_leader(&self) -> usize {
        self.leader(|_, standbys| standbys == 2)
    }

    fn write(&mut self, count: u32) {
        let lines = String::from_iter((1..=count).map(|line| format!("{}\n", self.written + line)));
        let stdin = self.writer.as_mut().unwrap().child.stdin.as_mut().unwrap();
        stdin.write_all(lines.as_bytes()).unwrap();
        self.written += count;
    }

    fn finish(mut self) {
        let writer = self.writer.as_mut().unwrap();
        drop(writer.child.stdin.take());
        writer.ends(0, "");
        let expected = numbered(self.written);
        eventually(|| self.site.read("out").len() >= expected.len());
        assert!(
            self.site.read("out") == expected.as_bytes(),
            "the reader's lines are not the writer's"
        );
    }

    fn kill_leaders(mut self, kills: u32) {
        for _ in 0..kills {
            let old = self.settled_leader();
            self.write(fastrand::u32(1..3000));
            self.members[old].kill();
            self.write(100);
            self.leader(|leader, _| leader != old);
            self.members[old] = self.start_member(old);
        }
        self.finish();
    }
}

#[test]
fn a_writers_lines_reach_a_reader_once_while_leaders_are_killed() {
    Deployment::start("sqlite:arbiter.db", "--timeout 5").kill_leaders(5);
}

/// `KILLS` sets how many.
#[test]
#[ignore = "needs etcd"]
fn the_same_holds_with_etcd() {
    let (etcd, kills) =
        (EtcdCluster::start(1), std::env::var("KILLS").map_or(20, |it| it.parse().unwrap()));
    Deployment::start(&format!("etcd://{}", etcd.endpoints[0]), "--timeout 5").kill_leaders(kills);
}

#[test]
fn a_frozen_leader_is_replaced_and_rejoins_when_it_wakes() {
    let mut set = Deployment::start("sqlite:arbiter.db", "--timeout 1");
    let old = set.settled_leader();
    set.write(1000);
    set.members[old].signal(Signal::STOP);
    set.write(1000);
    set.leader(|leader, _| leader != old);
    set.members[old].signal(Signal::CONT);
    set.settled_leader();
    set.write(1000);
    set.finish();
}

#[test]
fn a_leader_hands_over_when_it_is_asked_to_and_when_it_is_stopped() {
    let mut set = Deployment::start("sqlite:arbiter.db", "--synced");
    let next = (set.settled_leader() + 1) % 3;
    set.write(1000);
    set.site
        .start(&format!("handover {} --to {}", set.set, set.name(next)))
        .ends(0, "leads in term");
    assert_eq!(set.settled_leader(), next);
    let status =
        || set.site.start(&format!("status --node {}", set.name(next))).ends(0, "").stdout();
    eventually(|| {
        status().contains("it would survive the loss") && status().contains("standby, 0 ops behind")
    });
    set.write(1000);
    set.members[next].signal(Signal::TERM).ends(0, "");
    assert!(set.record()["leader"].as_str().is_some_and(|leader| leader != set.name(next)));
    set.site
        .start(&format!("handover {} --to {} --wait 0.1", set.set, set.name(next)))
        .ends(1, "has not taken over");
    set.site.start(&format!("members {} --remove {}", set.set, set.name(next))).ends(0, "");
    eventually(|| set.record()["members"].as_array().is_some_and(|members| members.len() == 2));
    set.finish();
}

#[test]
fn a_slip_is_refused_with_its_way_out() {
    let site = Site::new();
    let replica = "replica --producer p --ring r --ring-size 1MiB";
    site.start(&format!("{replica} --arbiter sqlite:a.db --listen @")).ends(2, "give --node");
    site.start(&format!("{replica} --arbiter zookeeper:x --listen @ --node a"))
        .ends(2, "sqlite:FILE");
    site.start(&format!(
        "{replica} --arbiter sqlite:a.db --listen @ --node a --member b=127.0.0.1:1"
    ))
    .ends(2, "not among");
    site.start("members --producer p --arbiter sqlite:typo.db").ends(1, "check the path");
    site.start("members --producer p --arbiter sqlite:a.db").ends(1, "no replica set");
    assert!(!site.path("typo.db").exists());
}

#[test]
fn a_config_file_runs_a_member_beside_a_consumer() {
    let (site, address) = (Site::new(), lasting_address());
    let config = format!(
        "node = '{node}'\nlisten = '{address}'\n\
        [[replica]]\nname = 'ledger'\nring = 'ring'\nring_size = '1MiB'\narbiter = 'sqlite:arbiter.db'\n\
        member = ['{node}={address}']\nfrom = 'till-*'\n\
        [[consumer]]\nname = 'archive'\nfrom = 'ledger'\nout = 'out'\n",
        node = site.node()
    );
    std::fs::write(site.path("node.toml"), &config).unwrap();
    site.start("run node.toml --check").ends(0, "a member of replica set \"ledger\"");
    assert!(!site.path("ring").exists() && !site.path("arbiter.db").exists());
    std::fs::write(site.path("acks.toml"), config.replace("from = 'till-*'", "acks = 1")).unwrap();
    site.start("run acks.toml --check").ends(2, "acknowledgements");

    let mut node = site.start("run node.toml");
    std::fs::write(site.path("in"), numbered(100)).unwrap();
    site.start(&format!(
        "send --producer till-1 --ring till --ring-size 1MiB --connect {address} in"
    ))
    .ends(0, "");
    eventually(|| site.read("out") == numbered(100).as_bytes());
    node.signal(Signal::TERM).ends(0, "");
    assert!(site.start("inspect ring").ends(0, "").stdout().contains("a member of a replica set"));
}
