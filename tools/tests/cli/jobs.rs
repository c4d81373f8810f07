//! `queue`, `work`, `dead` and `send --queue`.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

fn script(site: &Site, text: &str) {
    fs::write(site.path("job.sh"), text).unwrap();
}

#[test]
fn a_commands_status_decides_its_jobs_end_and_dead_letters_can_be_replayed() {
    let site = Site::new();
    fs::write(site.path("in"), "ok\nflaky\nbad \x1b\nslow\n").unwrap();
    script(
        &site,
        r#"job=$(cat); echo "$ONCEWIRE_JOB $ONCEWIRE_ATTEMPT" >> log; [ -e mended ] && exit
        case $job in flaky) [ "$ONCEWIRE_ATTEMPT" = 2 ];; bad*) exit 65;; slow) sleep 600;; esac"#,
    );
    let send = "send --producer p --ring r --ring-size 1MiB --queue q --attempts 2 --backoff 0 --resume --listen @ in";
    let mut sending = site.start(send);
    site.start("work --queue q --connect @ -- ./missing").ends(1, "cannot run");
    let mut work = site.start("work --queue q --time-limit 1.5 --connect @ -- sh job.sh");
    sending.ends(0, "2 completed, 2 dead");
    let mut log = site.lines("log");
    let epoch = log[0][3..log[0].len() - 2].to_owned();
    log.iter_mut().for_each(|line| *line = line.replace(&epoch, ""));
    log.sort();
    assert_eq!(log, ["p:1 1", "p:2 1", "p:2 2", "p:3 1", "p:4 1", "p:4 2"]);

    site.start("dead r").ends(2, "--queue");
    assert_eq!(
        site.start("dead r --queue q").ends(0, "").stdout(),
        format!(
            "p:3{epoch}\t1\tits command ended with exit status: 65\tbad \\u{{1b}}\n\
             p:4{epoch}\t2\tits command was killed at the time limit\tslow\n"
        )
    );
    site.start("dead r --queue q --job p:3 --replay").ends(2, "in full");
    site.start(&format!("dead r --queue q --job p:1{epoch} --replay")).ends(1, "not every job");
    site.start(&format!("dead r --queue q --job p:3{epoch} --discard"))
        .ends(0, "discarded: 1 of 1");
    site.start("dead r --queue q --replay").ends(0, "replayed: 1 of 1");
    fs::write(site.path("mended"), "").unwrap();
    site.start(send).ends(0, "");
    assert_eq!(site.lines("log")[6..], [format!("p:4{epoch} 1")]);
    work.signal(Signal::TERM).ends(0, "");
}

#[test]
fn a_long_command_keeps_its_lease_and_a_stopped_worker_gives_its_job_back() {
    let site = Site::new();
    script(&site, r#"echo "$(cat) $ONCEWIRE_ATTEMPT" >> log; sleep "$1""#);
    for (line, flags) in
        [("plain", "--delay 0"), ("urgent", "--priority 9"), ("idle", "--priority -9")]
    {
        fs::write(site.path("in"), line).unwrap();
        site.start(&format!("send --producer p --ring r --ring-size 1MiB --no-wait {flags} in"))
            .ends(0, "");
    }
    let mut queue = site.start("queue --queue q --dir q --lease 2 --listen @");
    site.start("send --producer p --ring r --expect q --connect @ /dev/null").ends(0, "");
    let mut first = site.start("work --queue q --grace 3 --connect @ -- sh job.sh 600");
    eventually(|| site.lines("log") == ["urgent 1"]);
    first.signal(Signal::TERM).ends(0, "");
    let _second = site.start("work --queue q --connect @ -- sh job.sh 0");
    eventually(|| site.lines("log").len() == 4);
    assert_eq!(site.lines("log"), ["urgent 1", "urgent 1", "plain 1", "idle 1"]);
    queue.signal(Signal::TERM).ends(0, "");
}

/// That no two leases overlap is checked by the example `mailroom`, whose workers can see them.
#[test]
fn every_job_is_run_and_ends_once_while_the_producer_and_its_workers_are_killed_and_frozen() {
    const COUNT: u64 = 600;
    let site = Site::new();
    fs::write(site.path("in"), String::from_iter((1..=COUNT).map(|number| format!("{number}\n"))))
        .unwrap();
    script(&site, r#"read -r job; echo "$job" >> log; [ $((job % 100)) != 0 ] || exit 65"#);
    let send = "send --producer p --ring r --ring-size 8KiB --queue q --lease 0.5 --attempts 99 --resume --listen @ in";
    let work = "work --queue q --prefetch 2 --connect @ -- sh job.sh";
    let (commands, mut rng) = ([send, work, work], fastrand::Rng::with_seed(1));
    let mut running = commands.map(|args| site.start(args));
    for goal in (0..COUNT as usize * 3 / 4).step_by(30) {
        eventually(|| site.lines("log").len() >= goal);
        let victim = rng.usize(..3);
        if rng.u8(..3) == 0 && !running[victim].has_ended() {
            running[victim].signal(Signal::STOP);
            std::thread::sleep(Duration::from_millis(rng.u64(..800)));
            running[victim].signal(Signal::CONT);
        } else {
            let _ = running[victim].child.kill().and_then(|()| running[victim].child.wait());
            running[victim] = site.start(commands[victim]);
        }
    }
    running[0].ends(0, "0 waiting, 0 leased, 594 completed, 6 dead");
    assert!(
        BTreeSet::from_iter(site.lines("log").iter().map(|line| line.parse::<u64>().unwrap()))
            .into_iter()
            .eq(1..=COUNT)
    );
}
