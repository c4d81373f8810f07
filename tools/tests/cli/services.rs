//! What service managers and container runtimes do to a process, and ask of one.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use oncewire_testkit::{App, Cluster, LONG};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// Each can run with no peer.
const LONG_RUNNING: [&str; 9] = [
    "send --producer p --ring ring --ring-size 64KiB --listen @",
    "send --producer p --ring ring --listen @ --follow app.log",
    "send --producer p --sqlite a.db --listen @",
    "recv --consumer c --out out --listen @",
    "recv --group g --sqlite a.db --listen @",
    "relay --name r --dir copies --listen @",
    "queue --queue q --dir q --listen @",
    "work --queue q --listen @ -- true",
    "run node.toml",
];

/// The manager's end of `NOTIFY_SOCKET`.
struct Manager(UnixDatagram);

impl Manager {
    fn start(
        site: &Site,
        args: &str,
        adjust: impl FnOnce(&mut Command) -> &mut Command,
    ) -> (Self, Running) {
        let _ = fs::remove_file(site.path("notify"));
        let socket = UnixDatagram::bind(site.path("notify")).unwrap();
        socket.set_read_timeout(Some(LONG)).unwrap();
        (
            Self(socket),
            site.start_with(args, |command| {
                adjust(command.env("NOTIFY_SOCKET", site.path("notify")))
            }),
        )
    }

    #[track_caller]
    fn hears(&self, state: &str) {
        let mut message = [0; 1024];
        loop {
            let len = self.0.recv(&mut message).unwrap();
            if String::from_utf8_lossy(&message[..len]).contains(state) {
                return;
            }
        }
    }
}

fn site_for_all() -> Site {
    let site = Site::new();
    site.start("init --sqlite a.db").ends(0, "");
    site.configure("[[consumer]]\nname = 'c'\nout = 'out'");
    site
}

fn pids(site: &Site) -> Vec<Pid> {
    site.lines("pids").iter().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
}

fn is_alive(pid: &Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn every_long_running_command_reports_its_state_survives_sighup_and_stops_with_0() {
    let site = site_for_all();
    for args in LONG_RUNNING.into_iter().chain(["serve --listen @"]) {
        let (manager, mut running) = Manager::start(&site, args, |command| command);
        manager.hears("READY=1");
        running.signal(Signal::HUP).signal(Signal::TERM).ends(0, "");
        manager.hears("STOPPING=1");
    }
}

#[test]
fn the_watchdog_is_fed() {
    let site = site_for_all();
    let mut shell = Command::new("sh");
    let manager = Manager(UnixDatagram::bind(site.path("notify")).unwrap());
    manager.0.set_read_timeout(Some(LONG)).unwrap();
    shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#, ONCEWIRE]);
    let _run = site.spawn(shell, "run node.toml", |command| {
        command.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", "100000")
    });
    (0..3).for_each(|_| manager.hears("WATCHDOG=1"));
}

#[test]
fn a_stop_works_while_stderr_is_a_full_pipe() {
    let site = site_for_all();
    for args in LONG_RUNNING {
        let (_reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&vec![b'x'; rustix::pipe::fcntl_getpipe_size(&writer).unwrap()]).unwrap();
        let args = args.replace("--listen", "--verbose --listen");
        let (manager, mut running) = Manager::start(&site, &args, |command| command.stderr(writer));
        manager.hears("READY=1");
        running.signal(Signal::TERM).ends(0, "");
    }
}

#[test]
fn a_waiting_send_with_a_queue_always_stops_with_0() {
    let site = Site::new();
    site.write("in", numbered(10));
    for round in 0..30 {
        let args =
            "send --producer p --ring ring --ring-size 64KiB --queue q --resume --listen @ in";
        let mut send = site.start(&format!("{args} --node {}", site.node()));
        eventually(|| site.status().contains("appended 10, synced 10"));
        std::thread::sleep(std::time::Duration::from_millis(round * 2));
        send.signal(Signal::TERM).ends(0, "");
    }
}

#[test]
fn a_stop_that_reaches_the_command_too_costs_no_attempt() {
    let site = Site::new();
    site.write("in", "only\n");
    site.write("job.sh", "read -r job; echo $$ >> pids; exec sleep 600");
    let mut send = site
        .start("send --producer p --ring r --ring-size 64KiB --queue q --attempts 1 --listen @ in");
    for (round, (flags, is_command_first)) in
        [("", true), ("", false), ("--keep ", true), ("--keep ", false)].into_iter().enumerate()
    {
        let mut work =
            site.start(&format!("work --queue q --grace 60 {flags}--connect @ -- sh job.sh"));
        eventually(|| pids(&site).len() > round);
        let mut victims = [Pid::from_child(&work.child), pids(&site)[round]];
        victims.rotate_left(is_command_first.into());
        victims.into_iter().for_each(|pid| kill_process(pid, Signal::TERM).unwrap());
        work.ends(0, "");
    }
    let _work = site.start("work --queue q --connect @ -- true");
    assert_eq!(send.ends(0, "").stderr(), "");
}

#[test]
fn commands_and_their_children_do_not_outlive_a_killed_work() {
    for flags in ["", "--keep "] {
        let site = Site::new();
        site.write("in", "a\nb\n");
        site.write("job.sh", "sleep 600 & echo $! >> pids; echo $$ >> pids; wait");
        let _send =
            site.start("send --producer p --ring r --ring-size 64KiB --queue q --listen @ in");
        let mut work =
            site.start(&format!("work --queue q --jobs 2 {flags}--connect @ -- sh job.sh"));
        eventually(|| pids(&site).len() == 4);
        assert!(pids(&site).iter().all(is_alive));
        work.kill();
        eventually(|| !pids(&site).iter().any(is_alive));
    }
}

#[test]
fn what_a_kept_command_has_started_ends_with_it() {
    let site = Site::new();
    site.write("in", "a\n");
    site.write("job.sh", "sleep 600 & echo $! >> pids; read -r job; exit 1");
    let _work = site.start("work --queue q --keep --connect @ -- sh job.sh");
    let send = "send --producer p --ring r --ring-size 64KiB --queue q --attempts 2 --backoff 0 --listen @ in";
    site.start(send).ends(0, "1 dead");
    eventually(|| pids(&site).len() == 2 && !pids(&site).iter().any(is_alive));
}

#[test]
#[ignore = "needs root, to make a PID namespace"]
fn as_a_containers_first_process_it_reaps_orphans_and_keeps_its_commands_statuses() {
    let site = Site::new();
    site.write("in", numbered(50));
    site.write("job.sh", "true & exit 0");
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--kill-child", ONCEWIRE]);
    let work = site.spawn(unshare, "work --queue q --connect @ -- sh job.sh", |command| command);
    let send = "send --producer p --ring r --ring-size 64KiB --queue q --attempts 1 --listen @ in";
    assert_eq!(site.start(send).ends(0, "").stderr(), "");
    let children =
        |pid: &str| fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    let first = children(&work.child.id().to_string());
    // Only the guard is left.
    eventually(|| children(first.trim()).split_whitespace().count() == 1);
}

#[test]
fn kills_leave_nothing_in_shared_memory() {
    let site = Site::new();
    let producer = site.node();
    let prefix = format!("oncewire-{:032x}", xxhash_rust::xxh3::xxh3_128(producer.as_bytes()));
    let recv = site.start("recv --consumer c --listen @");
    for round in 1..=3 {
        let mut send = site.start(&format!("send --producer {producer} --ring ring{round} --ring-size 64KiB --release eager --connect @"));
        writeln!(send.child.stdin.as_ref().unwrap(), "tea").unwrap();
        eventually(|| {
            site.path(&format!("ring{round}/ring.synced")).exists()
                && site.export(&format!("ring{round}")) == "tea\n"
                && recv.stdout() == "tea\n"
        });
        send.kill();
        fs::remove_dir_all(site.path(&format!("ring{round}"))).unwrap();
    }
    let left = fs::read_dir("/dev/shm").unwrap().flatten();
    let left =
        Vec::from_iter(left.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)));
    left.iter().for_each(|file| fs::remove_file(file.path()).unwrap());
    assert!(left.len() <= 1, "{left:?}");
}

#[test]
fn sighup_reloads_the_rules_and_keeps_the_old_ones_if_the_new_are_wrong() {
    let site = Site::new();
    let rule = |peer: &str, read: &str| {
        format!("[[rule]]\npeer = '{peer}'\nread = '{read}'\nregister = '*'\n")
    };
    let configure = |rules: &str| {
        site.configure(&format!(
            "[[producer]]\nname = 'p'\nring = 'r'\nring_size = '64KiB'\nfollow = 'in'\n{rules}"
        ))
    };
    configure(&(rule("ann", "p") + &rule("bob", "other")));
    site.write("in", "one\n");
    let mut run = site.start("run node.toml");
    let [mut ann, mut bob] = ["ann", "bob"]
        .map(|name| site.start(&format!("recv --consumer {name} --node {name} --connect @")));
    eventually(|| ann.stdout() == "one\n");

    configure("[[rule]]\npeer = 1");
    run.signal(Signal::HUP).says("the old rules stay in force");
    configure("");
    run.signal(Signal::HUP).says("every peer may do anything");
    assert_eq!(bob.stdout(), "");
    configure(&(rule("ann", "other") + &rule("bob", "p")));
    run.signal(Signal::HUP).says("the rules have been reloaded");
    eventually(|| bob.stdout() == "one\n");
    site.append("in", "two\n");
    eventually(|| bob.stdout() == "one\ntwo\n");
    assert_eq!(ann.signal(Signal::TERM).ends(0, "").stdout(), "one\n");
    bob.signal(Signal::TERM).ends(0, "");
}

#[test]
fn a_stop_while_the_database_is_awaited_exits_0() {
    let (site, nobody) = (Site::new(), Site::new().address);
    site.configure(&format!("[[consumer]]\nname = 'c'\npostgres = 'postgres://app@{nobody}/app'"));
    let (manager, mut run) = Manager::start(&site, "run node.toml", |command| command);
    manager.hears("EXTEND_TIMEOUT_USEC");
    run.says("waiting for the database").signal(Signal::TERM).ends(0, "");
    site.start("run --check node.toml").ends(0, "out of reach now");
}

#[test]
#[ignore = "needs PostgreSQL: run .ci/postgres install"]
fn a_node_outwaits_a_database_that_is_still_starting_but_not_one_that_refuses() {
    let (site, cluster) = (Site::new(), Cluster::start());
    let url = cluster.database("app");
    site.start(&format!("init --postgres {url}")).ends(0, "");
    site.configure("[[consumer]]\nname = 'c'\npostgres = { env = 'DATABASE_URL' }");
    site.start_with("run node.toml", |command| command.env("DATABASE_URL", format!("{url}-typo")))
        .ends(1, "does not exist");
    cluster.crash();
    let (manager, mut run) =
        Manager::start(&site, "run node.toml", |command| command.env("DATABASE_URL", &url));
    run.says("waiting for the database");
    cluster.restart();
    manager.hears("READY=1");
    site.write("in", "tea\n");
    site.start("send --producer p --ring r --ring-size 64KiB --connect @ in").ends(0, "");
    assert_eq!(App::connect(&oncewire_postgres::Postgres::from(url)).unwrap().inbox(), "tea");
}

#[test]
#[ignore = "needs systemd-analyze"]
fn the_unit_passes_systemds_own_check() {
    let site = Site::new();
    let unit = include_str!("../../../docs/oncewire.service");
    assert!(unit.contains("\nType=notify\n"));
    site.write("oncewire.service", unit.replace("/usr/local/bin/oncewire", ONCEWIRE));
    let mut verify =
        site.spawn(Command::new("systemd-analyze"), "verify ./oncewire.service", |command| {
            command.stdin(Stdio::null())
        });
    assert!(!verify.ends(0, "").stderr().contains("oncewire.service"), "{}", verify.stderr());
}
