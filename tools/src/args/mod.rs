//! The command line.

mod dispatch;
mod links;
mod operate;
mod repair;
mod transfer;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

pub use self::dispatch::{Dead, Expected, Queue, QueueRules, Replay, Work};
pub use self::links::{Addresses, Linking, Target};
pub use self::operate::{Cert, Completions, Forget, Retire, Run, Status};
pub use self::repair::{Demote, Export, Inspect, Mend, Promote, Resolve, Skip, Stuck, Verify};
pub use self::transfer::{Recv, Relay, Send};
use crate::units;

/// Brokerless replication: every op reaches every consumer exactly once, in order.
#[derive(Parser)]
#[command(
    name = "oncewire",
    version,
    after_help = "Exit status: 0 done, 1 failure, 2 wrong usage, 3 delivery halted."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Load-test a link beside a raw TCP control, verifying every op
    Load(Load),
    /// Be the other end for `oncewire load`
    Serve(Serve),
    /// Make the outbox, the inbox and the other tables in a database
    Init(Init),
    /// Send each line of a file, of stdin or of a socket as an op, or serve a database's outbox
    Send(Box<Send>),
    /// Write each op as a line, to stdout or exactly once to a file; or to a database's inbox
    Recv(Recv),
    /// Keep a copy of the producers in reach, and serve them onward
    Relay(Relay),
    /// Keep the ops of the producers in reach as jobs, and lease each to one worker
    Queue(Queue),
    /// Run a command for each job of a queue
    Work(Work),
    /// List, replay or discard the jobs that a queue has given up on
    Dead(Dead),
    /// Have a consumer group begin again at a seq or a time
    Replay(Replay),
    /// Run a node with the producers, consumers, relays, queues, workers and rules of a TOML file
    Run(Run),
    /// Make an authority, and certificates for nodes
    Cert(Cert),
    /// Show how far running nodes have got, and what holds them up
    Status(Status),
    /// Have a running node keep no more ops for a consumer
    Forget(Forget),
    /// Have no op at a running node wait for a producer that has gone for good
    Retire(Retire),
    /// Have a consumer pass over an op that keeps failing, or a gap
    Skip(Skip),
    /// Show what a ring, or each of a relay's copies, holds
    Inspect(Inspect),
    /// Check every record of a ring, or of a relay's copies
    Verify(Verify),
    /// Rebuild a ring's unreadable ring.synced from its ring.mapped
    Mend(Mend),
    /// Write a ring's ops as lines, to save a branch that has lost a fork
    Export(Export),
    /// Get a consumer or a relay that has halted at a fork going again
    Resolve(Resolve),
    /// Make a relay's copy the producer's own ring, under a higher term
    Promote(Promote),
    /// Make a superseded producer's ring a relay's copy
    Demote(Demote),
    /// Write the completions for a shell
    Completions(Completions),
    /// Kill the commands of the `work` that started this, if that is killed
    #[command(hide = true)]
    Guard,
}

impl Command {
    /// Whether it may run for as long as a service does.
    pub fn is_long_running(&self) -> bool {
        use Command::{Guard, Queue, Recv, Relay, Run, Send, Serve, Work};
        matches!(
            self,
            Serve(_) | Send(_) | Recv(_) | Relay(_) | Queue(_) | Work(_) | Run(_) | Guard
        )
    }
}

/// Arguments that make no sense together.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

#[derive(Args, Clone)]
#[group(id = "database", multiple = false)]
#[command(next_help_heading = "Databases")]
pub struct Database {
    /// An SQLite database
    #[arg(long, value_name = "FILE")]
    pub sqlite: Option<PathBuf>,
    /// A PostgreSQL database, such as postgres://USER@HOST/NAME; the PG* variables and ~/.pgpass fill in the rest
    #[arg(long, value_name = "URL")]
    pub postgres: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("either").required(true).args(["sqlite", "postgres"])))]
pub struct Init {
    #[command(flatten)]
    pub database: Database,
}

/// How an op is written as a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum Format {
    /// The payload, as it is
    Plain,
    /// An object with the payload, the key and the headers, which carries any bytes
    Json,
}

/// When ops leave a ring on disk.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Release {
    /// Once a sync covers them
    Synced,
    /// At once; consumers hand back what a power loss takes
    Eager,
    /// At once to each --standby, and to the rest when those have them (`send` only)
    Replicated,
}

/// What to do with ops that the producer's history turns out to lack.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnFork {
    /// Stop, until `oncewire resolve` is run
    Halt,
    /// Take them out
    RollBack,
    /// Keep them, and go on with the producer's ops of the same seqs (`recv` only)
    Continue,
}

#[derive(Args)]
pub struct Load {
    /// Bytes in each op; repeat it for a test of each
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = units::size)]
    pub size: Vec<u64>,
    /// How long to append
    #[arg(long, value_name = "S", default_value = "3", value_parser = units::seconds)]
    pub seconds: Duration,
    /// Ops in each append call
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::count)]
    pub group: u64,
    /// Append N ops/s in all, and time latency from when each was due; repeat it for a test of each [default: flat out]
    #[arg(long, value_name = "N", value_parser = units::rate)]
    pub rate: Vec<u64>,
    /// Keep one op in flight, echoed by a second producer, and time the round trip
    #[arg(long, conflicts_with = "rate")]
    pub ping: bool,
    /// Drive the nodes from the calling threads, and commit inline
    #[arg(long)]
    pub inline: bool,
    /// Keep the rings on disk, in a directory below DIR that is removed afterwards
    #[arg(long, value_name = "DIR")]
    pub ring: Option<PathBuf>,
    /// The size of each ring [default: 8MiB in memory or 64MiB on disk, shared among the producers; more on a long link]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub ring_size: Option<u64>,
    /// When ops leave a ring on disk
    #[arg(long, value_name = "MODE", default_value = "synced")]
    pub release: Release,
    /// Producers, each on a node of its own
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::count)]
    pub producers: u64,
    /// Consumers, each on a node of its own and linked with every producer
    #[arg(long, value_name = "N", default_value = "1", value_parser = units::count)]
    pub consumers: u64,
    /// What each consumer lets be on its way; a long link needs its rate times its round trip [default: by the round trip]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub window: Option<u64>,
    /// Use TLS on loopback, with a throwaway certificate; to another host, use --cert
    #[arg(long, conflicts_with_all = ["listen", "connect", "cert"])]
    pub tls: bool,
    /// Search for the highest rate that is carried within --max-p99 and its kin
    #[arg(long, conflicts_with_all = ["rate", "ping"])]
    pub find_rate: bool,
    /// Give up if no `serve` has come after this long [default: 30 with a threshold or --find-rate, or else never]
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds)]
    pub wait: Option<Duration>,
    /// Fail if fewer ops/s are committed; a --rate that is kept up counts in full
    #[arg(long, value_name = "N", value_parser = units::rate)]
    pub min_rate: Option<u64>,
    /// Fail if the median latency is higher, such as 200us or 5ms
    #[arg(long, value_name = "TIME", value_parser = units::latency)]
    pub max_p50: Option<Duration>,
    /// Fail if the 99th percentile is higher
    #[arg(long, value_name = "TIME", value_parser = units::latency)]
    pub max_p99: Option<Duration>,
    /// Fail if the 99.9th percentile is higher
    #[arg(long, value_name = "TIME", value_parser = units::latency)]
    pub max_p999: Option<Duration>,
    /// Write a self-contained page with plots
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Write the latencies as an HdrHistogram log, in nanoseconds
    #[arg(long, value_name = "FILE")]
    pub hdr_log: Option<PathBuf>,
    /// Leave out the controls
    #[arg(long)]
    pub no_control: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub addresses: Addresses,
}

impl Load {
    /// Whether it is asked for a verdict, and not only for figures.
    pub fn is_gate(&self) -> bool {
        let bounds = [self.max_p50, self.max_p99, self.max_p999];
        self.find_rate || self.min_rate.is_some() || bounds.iter().any(Option::is_some)
    }
}

#[derive(Args)]
pub struct Serve {
    /// Keep the rings that echo a --ping below DIR, when the load's rings are on disk
    #[arg(long, value_name = "DIR")]
    pub ring: Option<PathBuf>,
    /// End when stdin does, so as not to outlive the `load` that started this
    #[arg(long, hide = true)]
    pub child: bool,
    #[command(flatten)]
    pub addresses: Addresses,
}
