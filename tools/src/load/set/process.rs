//! A member's process, as `load` sees it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Pid, Signal, kill_process};

use super::orders::{Answer, Order, Setup};

/// Far more than making a large ring takes.
const ANSWER_WAIT: Duration = Duration::from_secs(120);
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub struct Process {
    pub name: String,
    child: Child,
    lines: Receiver<String>,
    /// Its latest.
    pub answer: Answer,
    pub is_running: bool,
}

impl Process {
    pub fn start(setup: &Setup) -> anyhow::Result<Self> {
        let mut command = crate::own::command()?;
        command.args([
            "load-member",
            &serde_json::to_string(setup).context("--ring must be a path in UTF-8")?,
        ]);
        // In a group of its own, so that a Ctrl-C leaves it to give its results.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().context("cannot start a member")?;
        let (stdout, (sender, lines)) =
            (child.stdout.take().expect("it is piped"), mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(stdout)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self {
            name: setup.name.clone(),
            child,
            lines,
            answer: Answer::default(),
            is_running: true,
        })
    }

    /// A member that has failed is found by [`Self::receive`].
    pub fn send(&mut self, order: &Order) {
        let line = serde_json::to_string(order).expect("an order is plain data");
        self.child.stdin.iter_mut().for_each(|stdin| _ = writeln!(stdin, "{line}"));
    }

    pub fn receive(&mut self) -> anyhow::Result<()> {
        self.answer = match self.lines.recv_timeout(ANSWER_WAIT) {
            Ok(line) => serde_json::from_str(&line)?,
            Err(RecvTimeoutError::Timeout) => bail!("member {:?} does not answer", self.name),
            Err(RecvTimeoutError::Disconnected) => {
                bail!("member {:?} has ended with {}", self.name, self.child.wait()?)
            }
        };
        Ok(())
    }

    /// Kills it, or freezes it.
    pub fn halt(&mut self, signal: Signal) -> anyhow::Result<()> {
        self.is_running = false;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        // After a clean end nothing of its ring is left outside the test's directory.
        while self.is_running && self.lines.recv_timeout(EXIT_WAIT).is_ok() {}
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
