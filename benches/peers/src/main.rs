//! Compares oncewire with brokers and messaging libraries. `docs/peers.md` has the method.

// What only some peers' clients need is unused in a build that leaves those out.
#![cfg_attr(not(feature = "nats"), allow(dead_code))]

mod case;
mod checker;
mod clients;
mod contender;
mod disk;
mod hosts;
mod process;
mod report;
mod results;
mod rounds;
mod script;
mod seat;
mod server;
#[cfg(feature = "sets")]
mod sets;
mod trial;
mod window;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use self::case::{Case, SIZES};
use self::contender::{Contender, Peer};
use self::results::{Outcome, Results};

/// Compares oncewire with its peers on loopback, and writes JSON, tables and plots.
#[derive(Parser)]
#[command(name = "benches/peers/run", bin_name = "benches/peers/run")]
struct Args {
    /// The peers to run beside oncewire and the controls [default: all]
    peers: Vec<Peer>,
    /// Run just these contenders
    #[arg(long, value_name = "CONTENDER", value_delimiter = ',', conflicts_with = "peers")]
    only: Vec<Contender>,
    /// Run just the cases whose names contain one of these, such as 1to1, 64B, round-trip, paced or jobs
    #[arg(long = "case", value_name = "TEXT", value_delimiter = ',', value_parser = part_of_a_case)]
    filters: Vec<String>,
    /// Fans and open loops run in every other round
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// How long each trial is measured
    #[arg(long, default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// The size of oncewire's rings
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(1..=4096))]
    ring_mib: Option<u64>,
    /// Link the processes by veth with an MTU of 1,500, as root. It leaves out brokers, disks and shared memory
    #[arg(long)]
    veth: bool,
    /// Compare oncewire's Python package instead, with pyzmq and pika
    #[arg(long, conflicts_with_all = ["veth", "sets", "ring_mib"])]
    python: bool,
    /// Where the results go. Queues and rings are kept below it, so it should be on the disk to be measured
    #[arg(long, value_name = "DIR", default_value = "peers-results")]
    out: PathBuf,
    /// Run nothing, and make the tables and plots from earlier results
    #[arg(long, value_name = "JSON")]
    from: Option<PathBuf>,
    /// Compare replica sets of three instead, with NATS JetStream, RabbitMQ and etcd
    #[arg(long, conflicts_with_all = ["peers", "only", "filters", "ring_mib", "veth", "from"])]
    sets: bool,
    /// Only names the peers that the other arguments need, for the script that fetches them
    #[arg(long, hide = true)]
    list_peers: bool,
    #[arg(long, hide = true)]
    seat: Option<String>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.05..=600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number from 0.05 to 600")
}

fn part_of_a_case(text: &str) -> Result<String, String> {
    let names = Vec::from_iter(Case::all().map(|case| case.to_string()));
    let is_known = names.iter().any(|name| name.contains(text));
    if is_known { Ok(text.into()) } else { Err(format!("the cases are {}", names.join(", "))) }
}

impl Args {
    fn chooses(&self, contender: Contender) -> bool {
        let peer = contender.peer();
        match &self.only[..] {
            _ if self.python != contender.is_python() => false,
            _ if self.veth && !contender.is_direct() => false,
            [] => self.peers.is_empty() || self.peers.contains(&peer) || peer <= Peer::Oncewire,
            only => only.contains(&contender),
        }
    }

    fn overrides(&self) -> Vec<String> {
        let variables = std::env::vars_os()
            .map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let ring = self.ring_mib.map(|mib| format!("--ring-mib {mib}"));
        let switches = [self.veth.then(|| "--veth".into()), self.python.then(|| "--python".into())];
        let flags = ring.into_iter().chain(switches.into_iter().flatten());
        variables.filter(|variable| variable.starts_with("AERON_")).chain(flags).collect()
    }

    fn cases(&self) -> impl Iterator<Item = Case> {
        let is_named = |case: &Case| {
            self.filters.is_empty()
                || self.filters.iter().any(|text| case.to_string().contains(text))
        };
        let is_paced = Case::all().filter(is_named).any(|case| matches!(case, Case::Paced { .. }));
        Case::all()
            .filter(move |case| is_named(case) || is_paced && *case == Case::one_to_one(SIZES[0]))
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(seat) = &args.seat {
        match clients::play(&serde_json::from_str(seat)?)? {}
    }
    if args.list_peers {
        let chosen = Contender::all().filter(|&one| args.chooses(one) && args.from.is_none());
        let peers = BTreeSet::from_iter(chosen.map(Contender::peer));
        println!("peers:{}", String::from_iter(peers.iter().map(|peer| format!(" {peer}"))));
        return Ok(());
    }
    fs::create_dir_all(&args.out).with_context(|| format!("cannot make {}", args.out.display()))?;
    if let Some(path) = &args.from {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        let results =
            read().with_context(|| format!("cannot read results from {}", path.display()))?;
        return report::write(&results, &args.out);
    }
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register(signal, process::IS_INTERRUPTED.clone())?;
    }
    let scratch = tempfile::tempdir_in(args.out.canonicalize()?)?;
    if args.sets {
        #[cfg(feature = "sets")]
        return sets::run(&args, scratch.path());
        #[cfg(not(feature = "sets"))]
        bail!("those clients were not built: the cargo feature sets is off");
    }
    let mut results = Results {
        machine: results::machine(scratch.path()),
        seconds: args.seconds.as_secs_f64(),
        overrides: args.overrides(),
        peers: Default::default(),
        runs: Vec::new(),
    };
    let ended = rounds::run(&args, scratch.path(), &mut results);
    if results.runs.is_empty() {
        ended?;
        let missing = Vec::from_iter(results.peers.values().filter_map(Outcome::failure));
        ensure!(missing.is_empty(), "nothing was run: {}", missing.join("; "));
        bail!("nothing was run: none of these contenders takes these cases");
    }
    fs::write(args.out.join("results.json"), serde_json::to_vec_pretty(&results)?)?;
    report::write(&results, &args.out)?;
    ended?;
    let failures = results.failures().count();
    ensure!(failures == 0, "{failures} trials failed, as the end of the tables says");
    Ok(())
}
