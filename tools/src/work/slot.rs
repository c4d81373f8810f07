//! One of a worker's threads: it takes a job, keeps the lease while the command runs, and tells the
//! queue what came of it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Context;
use oncewire::jobs::Job;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Shared;
use super::each::CommandPerJob;
use super::kept::KeptCommand;
use super::process::Launcher;
use super::stderr_tail::StderrTail;
use crate::console::say;
use crate::signals::{self, TICK};

/// What came of a job.
pub enum Outcome {
    Complete,
    /// The attempt has failed, for this reason.
    Retry(String),
    /// No attempt can succeed, for this reason.
    Reject(String),
    /// The command has ended without doing it.
    Ended(ExitStatus),
    /// It was cut short by a stop, which counts as no attempt.
    Stopped,
}

/// A way of having a command do jobs, one at a time.
pub trait Runner {
    fn begin(&mut self, job: &Job) -> io::Result<()>;

    /// Waits up to `time` for the job that has begun.
    fn wait(&mut self, time: Duration) -> io::Result<Option<Outcome>>;

    /// Kills the command, and all that it has started.
    fn kill(&mut self);

    /// Lets a command that has no job end by itself, for as long as `may_wait` says so.
    fn close(&mut self, _may_wait: &dyn Fn() -> bool) {}
}

pub(super) fn work(shared: &Shared, number: u16) -> anyhow::Result<()> {
    let cannot_run = || format!("cannot run {:?}", shared.args.command[0]);
    let stderr = &StderrTail::default();
    let launcher =
        Launcher { command: &shared.args.command, guard: &shared.guard, slot: number, stderr };
    let mut runner: Box<dyn Runner> = if shared.args.keep {
        Box::new(KeptCommand::start(launcher).with_context(cannot_run)?)
    } else {
        Box::new(CommandPerJob::new(launcher))
    };
    // Jobs that were deleted as they were sent cannot be given back, so those at hand are still run.
    while !signals::should_stop() || shared.args.delete {
        let Ok(mut job) = shared.worker.next(Duration::MAX) else { break };
        let began = Instant::now();
        let outcome = if shared.is_grace_over() {
            Ok(Outcome::Stopped)
        } else {
            runner.begin(&job).and_then(|()| watch(shared, &mut *runner, &mut job))
        };
        if let Some(pace) = &shared.pace {
            shared.worker.set_prefetch(pace.note(began.elapsed()));
        }
        match outcome {
            Ok(outcome) => settle(shared, job, outcome, &stderr.take()),
            Err(error) => {
                runner.kill();
                settle(shared, job, Outcome::Stopped, "");
                return Err(error).with_context(cannot_run);
            }
        }
    }
    runner.close(&|| signals::should_stop() && !shared.is_grace_over());
    // Its last words are passed on before the worker ends.
    stderr.take();
    Ok(())
}

/// Waits for the outcome, and renews the lease whenever a third of it has gone.
fn watch(shared: &Shared, runner: &mut dyn Runner, job: &mut Job) -> io::Result<Outcome> {
    let start = Instant::now();
    let slack = job.expires().map_or(TICK, |end| end.saturating_duration_since(start) * 2 / 3);
    loop {
        let now = Instant::now();
        let left = job.expires().map_or(Duration::MAX, |end| end.saturating_duration_since(now));
        if left < slack {
            job.renew();
        }
        if let Some(outcome) = runner.wait(TICK.min(left).min(slack / 4))? {
            return Ok(outcome);
        }
        let outcome = if left.is_zero() {
            Outcome::Retry("its command was killed, as its lease could not be renewed".into())
        } else if shared.args.time_limit.is_some_and(|limit| now >= start + limit) {
            Outcome::Retry("its command was killed at the time limit".into())
        } else if shared.is_grace_over() {
            Outcome::Stopped
        } else {
            continue;
        };
        runner.kill();
        return Ok(outcome);
    }
}

/// `stderr` is the end of what the command wrote there for this job.
fn settle(shared: &Shared, job: Job, outcome: Outcome, stderr: &str) {
    let with_stderr = |reason: String| match stderr {
        "" => reason,
        _ => format!("{reason}; stderr: {stderr}"),
    };
    let fail = |job: Job, reason: String| {
        say(format_args!("job {}, attempt {}: {reason}", job.id(), job.attempt()));
        job.abandon(with_stderr(reason));
    };
    match outcome {
        Outcome::Complete => {
            job.complete();
            shared.completed.fetch_add(1, Ordering::Relaxed);
        }
        Outcome::Reject(reason) => {
            say(format_args!("job {} is rejected by its command: {reason}", job.id()));
            job.reject(with_stderr(reason));
        }
        Outcome::Retry(reason) if !signals::should_stop() => fail(job, reason),
        Outcome::Ended(status) if !is_part_of_a_stop(status) => {
            fail(job, format!("its command ended with {status}"));
        }
        Outcome::Stopped | Outcome::Retry(_) | Outcome::Ended(_) => {
            if shared.args.delete {
                say(format_args!("job {} is lost, as it was deleted before it was done", job.id()));
            }
            job.release();
        }
    }
}

/// A service manager signals every process, in no set order, so a command may die of a stop that
/// has yet to reach us. One that looks as if it had been signalled is given longer.
pub fn is_part_of_a_stop(status: ExitStatus) -> bool {
    // A shell reports a signal as 128 and its number.
    let signal = status.signal().or(status.code().map(|code| code - 128));
    let looks_signalled = matches!(signal, Some(SIGHUP | SIGINT | SIGTERM));
    signals::stops_within(if looks_signalled { Duration::from_secs(1) } else { TICK })
}
