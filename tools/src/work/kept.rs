//! `work --keep`: one process takes job after job as JSON lines, and answers each with a line.

use std::io::{self, Read, Write};
use std::process::{ChildStdin, ChildStdout, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use oncewire::jobs::Job;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{ioctl_fionbio, ioctl_fionread};
use serde::Deserialize;

use super::process::{Launcher, Process};
use super::slot::{Outcome, Runner, is_part_of_a_stop};
use crate::console::say;
use crate::format::json::{self, Contents, Output};
use crate::lines::{Line, LineBuffer};
use crate::signals::TICK;

/// An answer may repeat its job's line.
const MAX_ANSWER: usize = 8 << 20;
/// A command that has never answered is suspected of buffering its output after so long.
const HINT_AFTER: Duration = Duration::from_secs(10);
const EXAMPLE: &str = r#"{"outcome":"complete"}"#;

#[derive(Deserialize)]
struct Answer {
    id: Option<String>,
    outcome: Verdict,
    reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Complete,
    Retry,
    Reject,
}

/// A running command, and our ends of its pipes. Neither blocks, and each is dropped once it is closed.
struct Conversation<'a> {
    process: Process<'a>,
    stdin: Option<ChildStdin>,
    stdout: Option<ChildStdout>,
    answers: LineBuffer,
    /// How much of the current job's line is in the pipe, or beyond.
    written: usize,
    has_answered: bool,
}

impl<'a> Conversation<'a> {
    fn start(launcher: Launcher<'a>) -> io::Result<Self> {
        let mut process =
            launcher.spawn(|command| command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (stdin, stdout) = process.take_pipes();
        ioctl_fionbio(&stdin, true)?;
        ioctl_fionbio(&stdout, true)?;
        let answers = LineBuffer::new(MAX_ANSWER);
        Ok(Self {
            process,
            stdin: Some(stdin),
            stdout: Some(stdout),
            answers,
            written: 0,
            has_answered: false,
        })
    }

    /// Writes what the pipe takes of `line`, and waits up to `time` for the command to do something.
    fn exchange(&mut self, line: &[u8], time: Duration) -> io::Result<Option<ExitStatus>> {
        let mut watched = Vec::with_capacity(3);
        if let Some(stdin) = self.stdin.as_mut().filter(|_| self.written < line.len()) {
            // If it has closed its end, its exit or the time limit settles the job.
            let outcome = stdin.write(&line[self.written..]);
            let is_open =
                !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
            self.written += outcome.unwrap_or(0);
            if is_open && self.written < line.len() {
                watched.push(PollFd::new(stdin, PollFlags::OUT));
            }
        }
        watched.extend(self.stdout.iter().map(|stdout| PollFd::new(stdout, PollFlags::IN)));
        self.process.wait(watched, time)
    }

    /// Reads once, and returns whether anything came.
    fn read(&mut self) -> bool {
        let Some(stdout) = &mut self.stdout else { return false };
        let len = self.answers.fill(|room| stdout.read(room));
        if matches!(len, Ok(0)) {
            self.stdout = None;
            self.answers.finish();
        }
        len.is_ok()
    }

    /// The outcome of job `id`, if that has been read. Other lines are passed on to stderr.
    fn outcome(&mut self, id: Option<&str>) -> Option<Outcome> {
        loop {
            let outcome = match self.answers.peek()? {
                Line::Whole(line) => interpret(line, id),
                Line::TooLong => Err("a line of more than 8 MiB".into()),
            };
            self.answers.advance();
            match outcome {
                Ok(outcome) => return Some(outcome),
                Err(text) => say(format_args!("the command wrote: {text}")),
            }
        }
    }

    fn has_read_nothing_of_its_job(&self) -> bool {
        let unread = self.stdin.as_ref().and_then(|stdin| ioctl_fionread(stdin).ok());
        unread.is_some_and(|unread| unread >= self.written as u64)
    }
}

impl Drop for Conversation<'_> {
    /// Otherwise each restart of the command could leave processes behind.
    fn drop(&mut self) {
        self.process.kill_group();
    }
}

/// Fails with the text to show for a line that is not the answer to job `id`.
fn interpret(line: &[u8], id: Option<&str>) -> Result<Outcome, String> {
    let Some(id) = id else { return Err(json::excerpt(line)) };
    match json::parse::<Answer>(line) {
        Ok(answer) if answer.id.as_ref().is_none_or(|named| named == id) => {
            let reason = json::excerpt(
                answer.reason.as_deref().unwrap_or("its command gave no reason").as_bytes(),
            );
            Ok(match answer.outcome {
                Verdict::Complete => Outcome::Complete,
                Verdict::Retry => Outcome::Retry(reason),
                Verdict::Reject => Outcome::Reject(reason),
            })
        }
        Ok(_) => Err(format!("{} (but its job is {id})", json::excerpt(line))),
        Err(reason) if line.starts_with(b"{") => {
            Err(format!("{} (which is no answer such as {EXAMPLE}: {reason})", json::excerpt(line)))
        }
        Err(_) => Err(json::excerpt(line)),
    }
}

pub struct KeptCommand<'a> {
    launcher: Launcher<'a>,
    /// Absent from a command's end until the next job.
    conversation: Option<Conversation<'a>>,
    /// The current job's id, and its line.
    id: String,
    line: Vec<u8>,
    /// Whether the command was started for this job, and so has no excuse for not reading it.
    is_fresh: bool,
    hint_at: Option<Instant>,
}

impl<'a> KeptCommand<'a> {
    /// The command starts at once, so that it is ready when the first job comes.
    pub fn start(launcher: Launcher<'a>) -> io::Result<Self> {
        let conversation = Some(Conversation::start(launcher)?);
        Ok(Self {
            launcher,
            conversation,
            id: String::new(),
            line: Vec::new(),
            is_fresh: false,
            hint_at: None,
        })
    }

    /// Gives the job to a new command if the last ended before reading it, as that was no attempt.
    fn after_exit(&mut self, status: ExitStatus) -> io::Result<Option<Outcome>> {
        let ended = self.conversation.take().expect("a command has been running");
        if !ended.has_read_nothing_of_its_job() {
            return Ok(Some(Outcome::Ended(status)));
        }
        if is_part_of_a_stop(status) {
            return Ok(Some(Outcome::Stopped));
        }
        if self.is_fresh {
            return Err(io::Error::other(format!(
                "it ended with {status} without reading a job. With --keep, it must read JSON lines on stdin, and answer each with a line such as {EXAMPLE}"
            )));
        }
        Ok(None)
    }
}

impl Runner for KeptCommand<'_> {
    fn begin(&mut self, job: &Job) -> io::Result<()> {
        let id = job.id();
        let mut output =
            Output::of_job(&id, Contents::new(job.key(), job.headers(), job.payload()));
        output.attempt = Some(job.attempt());
        self.line.clear();
        output.write(&mut self.line);
        (self.id, self.is_fresh) = (id.to_string(), false);
        if let Some(conversation) = &mut self.conversation {
            // What it wrote between two jobs is the answer to neither.
            conversation.read();
            conversation.outcome(None);
            conversation.written = 0;
            self.hint_at = (!conversation.has_answered).then(|| Instant::now() + HINT_AFTER);
        }
        Ok(())
    }

    fn wait(&mut self, time: Duration) -> io::Result<Option<Outcome>> {
        let conversation = match &mut self.conversation {
            Some(conversation) => conversation,
            absent => {
                self.is_fresh = true;
                absent.insert(Conversation::start(self.launcher)?)
            }
        };
        let status = conversation.exchange(&self.line, time)?;
        // A command that has ended may have left its answer behind other output, but not without limit.
        let reads = if status.is_some() { 32 } else { 1 };
        for _ in 0..reads {
            let has_read = conversation.read();
            if let Some(outcome) = conversation.outcome(Some(&self.id)) {
                conversation.has_answered = true;
                // The rest of a line that it has answered unread would be taken for the next.
                if status.is_some() || conversation.written < self.line.len() {
                    self.conversation = None;
                }
                return Ok(Some(outcome));
            }
            if !has_read {
                break;
            }
        }
        if self.hint_at.take_if(|at| *at < Instant::now()).is_some() {
            say(format_args!(
                "the command has not answered its first job yet: it must write a line such as {EXAMPLE}, and flush stdout"
            ));
        }
        status.map_or(Ok(None), |status| self.after_exit(status))
    }

    fn kill(&mut self) {
        self.conversation = None;
    }

    fn close(&mut self, may_wait: &dyn Fn() -> bool) {
        let Some(mut conversation) = self.conversation.take() else { return };
        conversation.stdin = None;
        while may_wait() && matches!(conversation.exchange(&[], TICK), Ok(None)) {
            conversation.read();
            conversation.outcome(None);
        }
    }
}
