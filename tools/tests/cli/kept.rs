//! `work --keep`.

use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

const SEND: &str =
    "send --producer p --ring r --ring-size 4MiB --queue q --attempts 2 --backoff 0 --listen @ in";
const WORK: &str = "work --queue q --keep --time-limit 2 --connect @ -- sh job.sh";

#[test]
fn one_process_takes_job_after_job_and_its_answers_decide_their_ends() {
    let site = Site::new();
    site.write("in", format!("{}flaky\nbad\n{}\n", numbered(200), "x".repeat(200_000)));
    site.write(
        "job.sh",
        r#"echo started >> starts
        while read -r job; do
            echo "$job" >> jobs
            case $job in
                *'"attempt":1'*flaky*) echo thinking; echo '{"outcome":"retry","reason":"not now"}';;
                *'"payload":"bad"'*) echo '{"outcome":"reject","reason":"no good"}';;
                *) echo '{"outcome":"complete"}';;
            esac
        done
        echo ended >> starts"#,
    );
    let mut work = site.start(WORK);
    site.start(SEND).ends(0, "202 completed, 1 dead");
    work.signal(Signal::TERM).ends(0, "attempt 1: not now").ends(0, "the command wrote: thinking");
    assert_eq!(site.lines("starts"), ["started", "ended"]);
    assert!(
        site.lines("jobs")[0].ends_with(r#""attempt":1,"producer":"p","seq":1,"payload":"1"}"#)
    );
    assert!(site.start("dead r --queue q").ends(0, "").stdout().ends_with("\t1\tno good\tbad\n"));
}

#[test]
fn a_command_that_dies_or_hangs_costs_only_its_own_job_an_attempt() {
    let site = Site::new();
    site.write("in", "a\ncrash\nb\nhang\nlast of this process\nc\n");
    site.write(
        "job.sh",
        r#"while read -r job; do
            case $job in *'"attempt":1'*crash*) exit 1;; *'"attempt":1'*hang*) sleep 600;; esac
            echo "$job" >> jobs; echo '{"outcome":"complete"}'
            case $job in *process*) exit;; esac
        done"#,
    );
    let _work = site.start(WORK);
    assert_eq!(site.start(SEND).ends(0, "").stderr(), "");
    let jobs = site.lines("jobs");
    let second_attempts = jobs.iter().filter(|job| job.contains(r#""attempt":2"#));
    assert!(jobs.len() == 6 && second_attempts.count() == 2, "{jobs:?}");
}

#[test]
fn a_command_that_reads_no_job_ends_the_worker_and_costs_no_attempt() {
    let site = Site::new();
    site.write("in", "a\n");
    site.write("job.sh", "exit 2");
    let mut send = site.start(SEND);
    site.start(WORK).ends(1, "without reading a job");
    site.write("job.sh", r#"echo "$ONCEWIRE_ATTEMPT" > attempt"#);
    let _work = site.start("work --queue q --connect @ -- sh job.sh");
    send.ends(0, "");
    assert_eq!(site.read("attempt"), b"1\n");
}

#[test]
fn a_node_runs_a_worker_from_its_config() {
    let site = Site::new();
    site.write("in", numbered(20));
    site.write(
        "job.sh",
        r#"while read -r job; do echo "$job" >> jobs; echo '{"outcome":"complete"}'; done"#,
    );
    site.configure(
        "[[producer]]\nname = 'p'\nring = 'r'\nring_size = '64KiB'\ninput = 'in'\nqueue = 'q'\n\
         [[worker]]\nqueue = 'q'\nkeep = true\njobs = 2\ncommand = ['sh', 'job.sh']",
    );
    let mut run = site.start("run node.toml");
    eventually(|| site.lines("jobs").len() == 20);
    run.signal(Signal::TERM).ends(0, "");
}

#[test]
#[ignore = "needs Python"]
fn the_manuals_python_worker_completes_and_rejects() {
    let site = Site::new();
    site.write("in", "2\nthree\n4\n");
    let mut command = Command::new(ONCEWIRE);
    command.args(["work", "--queue", "q", "--keep", "--connect", &site.address, "--", "python3"]);
    let mut work = site.spawn(
        command,
        concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/python/worker.py"),
        |command| command,
    );
    site.start(SEND).ends(0, "2 completed, 1 dead");
    work.signal(Signal::TERM).ends(0, "4 squared is 16");
}

#[test]
fn slow_jobs_are_not_taken_ahead_so_a_kill_costs_only_one_an_attempt() {
    let site = Site::new();
    site.write("in", numbered(100));
    site.write(
        "job.sh",
        r#"while read -r job; do
            echo "$job" >> jobs; [ -e fast ] || case $job in *'"seq":3,'*) sleep 600;; *) sleep 0.1;; esac
            echo '{"outcome":"complete"}'
        done"#,
    );
    let mut send = site.start(&SEND.replace("--attempts 2", "--attempts 1 --lease 2"));
    let mut work = site.start(WORK);
    eventually(|| site.lines("jobs").len() == 3);
    work.kill();
    site.write("fast", "");
    let _work = site.start(WORK);
    send.ends(0, "99 completed, 1 dead");
}
