//! Interleaves the trials, so that drift in the machine's speed falls on all contenders alike.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::case::{Case, SIZES};
use crate::contender::{Contender, Peer};
use crate::hosts::Veth;
use crate::process::{IS_INTERRUPTED, free_ports};
use crate::results::{Outcome, Results, Run};
use crate::server::{self, Server};
use crate::trial::{Figures, Trial};
use crate::{Args, clients, disk};

/// An open loop runs for long enough to have a p99.99, within this limit.
const MAX_PACED: Duration = Duration::from_secs(10);
const MIN_SAMPLES: f64 = 10_100.0;

struct Rounds<'a> {
    args: &'a Args,
    scratch: &'a Path,
    /// It is too slow to start for each trial, so it is frozen while the others run.
    rabbitmq: Option<Server>,
    veth: Option<Veth>,
}

/// Adds to `results` as it goes, so that an interruption loses nothing.
pub fn run(args: &Args, scratch: &Path, results: &mut Results) -> Result<()> {
    let veth = args.veth.then(Veth::create).transpose().context("--veth needs root")?;
    let mut rounds = Rounds { args, scratch, rabbitmq: None, veth };
    let chosen = Contender::all().filter(|&contender| args.chooses(contender));
    for peer in chosen.clone().map(Contender::peer) {
        results.peers.entry(peer).or_insert_with(|| rounds.find(peer).into());
    }
    for round in 0..args.rounds {
        for case in args.cases().filter(|case| case.is_main() || round % 2 == 0) {
            let mut order = Vec::from_iter(chosen.clone().filter(|contender| {
                contender.takes(case)
                    && matches!(results.peers[&contender.peer()], Outcome::Done(_))
            }));
            fastrand::Rng::with_seed(round.into()).shuffle(&mut order);
            for contender in order {
                let outcome = rate(results, contender, case)
                    .and_then(|rate| rounds.trial(contender, case, rate));
                ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
                let run = Run { round, contender, case, outcome: outcome.into() };
                eprintln!("{run}");
                results.runs.push(run);
            }
        }
    }
    Ok(())
}

fn rate(results: &Results, contender: Contender, case: Case) -> Result<Option<f64>> {
    let Case::Paced { percent } = case else { return Ok(None) };
    let most =
        results.median(contender, Case::one_to_one(SIZES[0]), |figures| Some(figures.per_second));
    Ok(Some(most.context("its rate flat out is not known")? * f64::from(percent) / 100.0))
}

impl Rounds<'_> {
    /// Gives the versions of a peer that can be run.
    fn find(&mut self, peer: Peer) -> Result<String> {
        clients::check_built(peer)?;
        let server = server::version(peer)?;
        if peer == Peer::Rabbitmq {
            self.rabbitmq = Server::start(Contender::RabbitmqTransient, self.scratch)?;
        }
        let port = self.rabbitmq.as_ref().map_or(0, |it| it.port(Contender::RabbitmqTransient));
        let told = clients::server_version(peer, port);
        self.signal_rabbitmq(Signal::STOP);
        let client =
            if self.args.python { clients::python::version(peer) } else { clients::version(peer) };
        Ok(Vec::from_iter(server.into_iter().chain(told?).chain([client?])).join(", "))
    }

    fn signal_rabbitmq(&self, signal: Signal) {
        self.rabbitmq.iter().for_each(|server| server.processes[0].signal(signal));
    }

    fn trial(&self, contender: Contender, case: Case, rate: Option<f64>) -> Result<Figures> {
        // What the last contender has left unsynced must not be written in this one's time.
        rustix::fs::syncfs(std::fs::File::open(self.scratch)?)?;
        let dirs = [tempfile::tempdir_in(self.scratch)?, tempfile::tempdir_in("/dev/shm")?];
        if contender == Contender::Disk {
            return disk::measure(dirs[0].path(), case.size(), self.args.seconds);
        }
        let is_rabbitmq = contender.peer() == Peer::Rabbitmq;
        let own = if is_rabbitmq { None } else { Server::start(contender, self.scratch)? };
        let server = if is_rabbitmq { self.rabbitmq.as_ref() } else { own.as_ref() };
        let needed = rate.map_or(0.0, |rate| (MIN_SAMPLES / rate).min(MAX_PACED.as_secs_f64()));
        let trial = Trial {
            contender,
            case,
            rate,
            duration: self.args.seconds.max(Duration::from_secs_f64(needed)),
            ring_size: self.args.ring_mib.map(|mib| mib << 20),
            server_port: server.map_or(0, |server| server.port(contender)),
            hosts: self.veth.as_ref().map(|veth| veth.0),
            ports: free_ports()?,
            disk_dir: dirs[0].path().into(),
            memory_dir: dirs[1].path().into(),
        };
        if is_rabbitmq {
            self.signal_rabbitmq(Signal::CONT);
        }
        let (figures, cleared) = (trial.run(server), clients::clear(&trial));
        self.signal_rabbitmq(Signal::STOP);
        figures.and_then(|figures| cleared.map(|()| figures))
    }
}
