//! One contender in one case: starts the processes, and judges what they tell.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::checker::{Tally, digest, now_ns};
use crate::clients;
use crate::contender::Contender;
use crate::hosts::Hosts;
use crate::process::{self, Process, wait_for};
use crate::seat::{Role, Seat};
use crate::server::Server;

const WARM_UP_NS: u64 = 300_000_000;
/// How long the processes have to link up, and the consumers to take what is on its way at the end.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub contender: Contender,
    pub case: Case,
    /// Messages a second, in an open loop.
    pub rate: Option<f64>,
    pub duration: Duration,
    /// The size of oncewire's rings, if not the usual one.
    pub ring_size: Option<u64>,
    pub server_port: u16,
    /// `None` on loopback.
    pub hosts: Option<Hosts>,
    /// One for each consumer, or for each end of a round trip.
    pub ports: [u16; 4],
    pub disk_dir: PathBuf,
    pub memory_dir: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    /// Messages that were sent and then verified at every consumer, warm-up included.
    pub verified: u64,
    /// Deliveries in the measured span, so a message for four consumers counts four times.
    pub per_second: f64,
    /// The rate of an open loop.
    pub offered: Option<f64>,
    /// Of all producers, consumers and servers together.
    pub cpu_ns_each: Option<f64>,
    pub peak_mib: Option<f64>,
    /// At p50, p90, p99, p99.9 and p99.99, as far as the samples allow.
    pub latency_us: Vec<f64>,
}

struct Player {
    process: Process,
    answers: BufReader<ChildStdout>,
}

impl Player {
    fn ask(&mut self, line: &str) -> Result<Tally> {
        let mut answer = String::new();
        let asked =
            writeln!(self.process.child.stdin.as_mut().context("it has an input")?, "{line}");
        if asked.and_then(|()| self.answers.read_line(&mut answer)).unwrap_or(0) == 0 {
            self.process.child.wait()?;
            self.process.check()?;
        }
        Ok(serde_json::from_str(&answer)?)
    }
}

impl Trial {
    pub fn span_ns(&self, start_ns: u64) -> Range<u64> {
        start_ns + WARM_UP_NS..start_ns + WARM_UP_NS + self.duration.as_nanos() as u64
    }

    /// How many messages may be on their way, if the harness has to limit that.
    pub fn window(&self) -> Option<u64> {
        const MAX_BYTES: u64 = 8 << 20;
        self.contender.window().map(|most| most.min(MAX_BYTES / self.case.size() as u64))
    }

    /// The topics that its seats use, each with the numbers of its queues.
    pub fn topics(&self) -> impl Iterator<Item = (&'static str, Range<usize>)> {
        let count = if self.case == Case::RoundTrip { 2 } else { 1 };
        ["out", "back"].into_iter().take(count).map(|topic| (topic, 0..self.case.copies()))
    }

    fn start(&self, role: Role, number: usize) -> Result<Player> {
        let (seat, program) =
            (Seat { trial: self.clone(), role, number }, std::env::current_exe()?);
        let mut command = match self.hosts {
            Some(hosts) => hosts.command(seat.host(seat.is_listener()), &program),
            None if self.contender.is_python() => clients::python::command(&seat),
            None => Command::new(program),
        };
        command.args(["--seat", &serde_json::to_string(&seat)?]).envs(clients::environment(self));
        let log = self.memory_dir.join(format!("{role:?}-{number}.log"));
        let mut process =
            Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()), &log)?;
        let answers = BufReader::new(process.child.stdout.take().context("it has an output")?);
        Ok(Player { process, answers })
    }

    pub fn run(&self, server: Option<&Server>) -> Result<Figures> {
        let roles = match self.case {
            Case::RoundTrip => [(Role::Echoer, 1), (Role::Pinger, 1)],
            case => [(Role::Consumer, case.consumers()), (Role::Producer, case.producers())],
        };
        clients::prepare(self)?;
        let seats = roles
            .into_iter()
            .flat_map(|(role, count)| (0..count).map(move |number| (role, number)));
        let mut players =
            seats.map(|(role, number)| self.start(role, number)).collect::<Result<Vec<_>>>()?;
        let processes = players.iter().map(|player| &player.process);
        let members = Vec::from_iter(
            processes
                .chain(server.iter().flat_map(|server| &server.processes))
                .flat_map(Process::members),
        );
        let mut ask_all = |line: &str| {
            players.iter_mut().map(|player| player.ask(line)).collect::<Result<Vec<_>>>()
        };
        wait_for("the links", PATIENCE, || {
            Ok(ask_all("")?.iter().all(|tally| tally.is_ready).then_some(()))
        })?;

        members.iter().for_each(|member| process::reset_peak(member));
        let start_ns = now_ns() + 5_000_000;
        ask_all(&start_ns.to_string())?;
        let cpu_at = |time_ns: u64| {
            while let left @ 1.. = time_ns.saturating_sub(now_ns()) {
                ensure!(
                    !process::IS_INTERRUPTED.load(std::sync::atomic::Ordering::Relaxed),
                    "interrupted"
                );
                std::thread::sleep(Duration::from_nanos(left.min(500_000_000)));
            }
            Ok(members.iter().map(|member| process::cpu_seconds(member)).sum::<f64>())
        };
        let span_ns = self.span_ns(start_ns);
        let cpu_seconds = -cpu_at(span_ns.start)? + cpu_at(span_ns.end)?;

        let (copies, mut tallies) = (self.case.copies() as u64, Vec::new());
        let drained = wait_for("the last messages", PATIENCE, || {
            tallies = ask_all("")?;
            let (sent, seen) = totals(&tallies);
            let senders = tallies.iter().filter(|tally| tally.sent.is_some()).count();
            Ok((senders == self.case.producers() && seen >= sent * copies).then_some(sent))
        });
        let verified =
            drained.with_context(|| format!("only {} were delivered", totals(&tallies).1))?;
        // A repeat of the last messages would come after them.
        std::thread::sleep(Duration::from_millis(20));
        let tallies = ask_all("")?;
        verify(self.case, &tallies)?;
        let measured: u64 = tallies.iter().map(|tally| tally.counts.measured).sum();
        ensure!(measured > 0, "nothing was delivered in the measured span");
        Ok(Figures {
            verified,
            per_second: measured as f64 / self.duration.as_secs_f64(),
            offered: self.rate,
            cpu_ns_each: Some(cpu_seconds * 1e9 / measured as f64),
            peak_mib: Some(members.iter().map(|member| process::peak_mib(member)).sum()),
            latency_us: tallies.into_iter().flat_map(|tally| tally.latency_us).collect(),
        })
    }
}

/// How many were sent, and how many deliveries there were.
fn totals(tallies: &[Tally]) -> (u64, u64) {
    let sent = tallies.iter().filter_map(|tally| tally.sent).sum();
    (sent, tallies.iter().map(|tally| tally.counts.seen).sum())
}

fn verify(case: Case, tallies: &[Tally]) -> Result<()> {
    let ((sent, seen), counts) = (totals(tallies), tallies.iter().map(|tally| tally.counts));
    ensure!(seen == sent * case.copies() as u64, "{sent} were sent, and {seen} delivered");
    for counts in counts.clone() {
        ensure!(counts.corrupt == 0, "{} arrived changed", counts.corrupt);
        ensure!(counts.misplaced == 0, "{} arrived out of order", counts.misplaced);
    }
    let found = counts.map(|counts| counts.digest).fold(0, u64::wrapping_add);
    ensure!(
        case != Case::Jobs || found == (0..sent).map(digest).fold(0, u64::wrapping_add),
        "some jobs were delivered twice, and others never"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checker::Counts;

    #[test]
    fn a_trial_with_any_fault_gives_no_figures() {
        let verdict = |case, counts| {
            let tally = Tally { sent: Some(2), counts, ..Tally::default() };
            verify(case, &[tally]).is_ok()
        };
        let sound =
            Counts { seen: 2, digest: digest(0).wrapping_add(digest(1)), ..Counts::default() };
        assert!(verdict(Case::RoundTrip, sound) && verdict(Case::Jobs, sound));
        assert!(!verdict(Case::RoundTrip, Counts { seen: 3, ..sound }));
        assert!(!verdict(Case::RoundTrip, Counts { misplaced: 1, ..sound }));
        assert!(!verdict(Case::RoundTrip, Counts { corrupt: 1, ..sound }));
        assert!(!verdict(Case::Jobs, Counts { digest: digest(1).wrapping_mul(2), ..sound }));
    }
}
