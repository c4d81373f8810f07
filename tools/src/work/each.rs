//! A process for each job, whose exit status is the outcome.

use std::io::{self, Seek, Write};
use std::time::Duration;

use oncewire::jobs::Job;

use super::process::{Launcher, Process};
use super::slot::{Outcome, Runner};

/// `EX_DATAERR` of `sysexits.h`.
const BAD_INPUT: i32 = 65;

pub struct CommandPerJob<'a> {
    launcher: Launcher<'a>,
    process: Option<Process<'a>>,
}

impl<'a> CommandPerJob<'a> {
    pub fn new(launcher: Launcher<'a>) -> Self {
        Self { launcher, process: None }
    }
}

impl Runner for CommandPerJob<'_> {
    fn begin(&mut self, job: &Job) -> io::Result<()> {
        // A file and not a pipe, so that nothing waits for a command that does not read.
        let mut input = crate::sys::nameless_file()?;
        input.write_all(job.payload()).and_then(|()| input.rewind())?;
        self.process = Some(self.launcher.spawn(|command| {
            command
                .stdin(input)
                .env("ONCEWIRE_JOB", job.id().to_string())
                .env("ONCEWIRE_ATTEMPT", job.attempt().to_string())
        })?);
        Ok(())
    }

    fn wait(&mut self, time: Duration) -> io::Result<Option<Outcome>> {
        let process = self.process.as_mut().expect("a job has begun");
        let Some(status) = process.wait(Vec::new(), time)? else { return Ok(None) };
        self.process = None;
        Ok(Some(match status.code() {
            Some(0) => Outcome::Complete,
            Some(BAD_INPUT) => Outcome::Reject(format!("its command ended with {status}")),
            _ => Outcome::Ended(status),
        }))
    }

    fn kill(&mut self) {
        self.process = None;
    }
}
