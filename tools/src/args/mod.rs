//! The command line.

mod dispatch;
mod links;
mod load;
mod operate;
mod repair;
mod replica;
mod transfer;

use std::fmt;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

pub use self::dispatch::{Dead, Expected, Queue, QueueRules, Replay, Work};
pub use self::links::{Addresses, Linking, Target};
pub use self::load::{Idle, Load, Serve, SetLoad, Transport};
pub use self::operate::{Cert, Completions, Forget, Retire, Run, Status};
pub use self::repair::{
    Demote, Export, Inspect, Mend, Promote, Resize, Resolve, Skip, Stuck, Verify,
};
pub use self::replica::{Handover, Members, Replica, SetName};
pub use self::transfer::{Recv, Relay, Send};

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
    /// Be a member of a replica set, which outlives the loss of any one machine
    Replica(Box<Replica>),
    /// Show or change the members of a replica set
    Members(Members),
    /// Have another member lead a replica set
    Handover(Handover),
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
    /// Make a ring that is not in use larger or smaller
    Resize(Resize),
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
    /// Be one member of the set that `load --replicas` tests
    #[command(hide = true)]
    LoadMember { setup: String },
}

impl Command {
    /// Whether it may run for as long as a service does.
    pub fn is_long_running(&self) -> bool {
        use Command::{Guard, Queue, Recv, Relay, Replica, Run, Send, Serve, Work};
        matches!(
            self,
            Serve(_)
                | Send(_)
                | Recv(_)
                | Relay(_)
                | Replica(_)
                | Queue(_)
                | Work(_)
                | Run(_)
                | Guard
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
