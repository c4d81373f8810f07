//! The arguments of `load` and `serve`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{Addresses, Release};
use crate::units;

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
    /// Let the ops of a --group be records of their own, which are not atomic
    #[arg(long, requires = "group", conflicts_with_all = ["ping", "replicas"])]
    pub each: bool,
    /// Append N ops/s in all, and time latency from when each was due; repeat it for a test of each [default: flat out]
    #[arg(long, value_name = "N", value_parser = units::rate)]
    pub rate: Vec<u64>,
    /// Keep one op in flight, echoed by a second producer, and time the round trip
    #[arg(long, conflicts_with = "rate")]
    pub ping: bool,
    /// Drive the nodes from the calling threads, and commit inline
    #[arg(long)]
    pub inline: bool,
    /// Use the library's preset of that name: as --inline --idle spin, and the loops sync their own rings
    #[arg(long)]
    pub low_latency: bool,
    /// How the nodes wait for work, and so does the control [default: they spin briefly, and then sleep]
    #[arg(long, value_name = "HOW")]
    pub idle: Option<Idle>,
    /// How the processes on this host are linked; the control is always TCP
    #[arg(long, value_name = "KIND", default_value = "tcp", conflicts_with_all = ["listen", "connect", "tls", "cert"])]
    pub transport: Transport,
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
    pub set: SetLoad,
    #[command(flatten)]
    pub addresses: Addresses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Idle {
    /// Sleep at once
    Block,
    /// Never sleep, which takes a core for each node
    Spin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// TCP on loopback
    #[default]
    Tcp,
    /// A Unix socket
    Unix,
    /// Shared memory
    Shm,
}

impl Transport {
    /// Where the node of this name listens, unless that is on a port.
    pub fn address_beside(self, path: &Path, node: &str) -> Option<String> {
        let scheme = match self {
            Self::Tcp => return None,
            Self::Unix => "unix",
            Self::Shm => "shm",
        };
        Some(format!("{scheme}:{}.{node}", path.display()))
    }
}

impl Addresses {
    pub fn transport(&self) -> Transport {
        self.local().map_or(Transport::Tcp, |(transport, _)| transport)
    }

    /// The first that is within this host.
    pub fn local(&self) -> Option<(Transport, &Path)> {
        self.listen.iter().chain(&self.connect).find_map(|address| {
            let kind = if address.starts_with("shm:") { Transport::Shm } else { Transport::Unix };
            Some((kind, units::socket_path(address)?))
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Replica sets", group(ArgGroup::new("disruption").requires("replicas")))]
pub struct SetLoad {
    /// Test a set of N members, a process each, and time each op from its append to its release
    #[arg(
        long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=9),
        conflicts_with_all = ["producers", "consumers", "release", "window", "tls", "listen", "connect", "cert"]
    )]
    pub replicas: Option<u8>,
    /// Count only synced copies
    #[arg(long, requires_all = ["replicas", "ring"])]
    pub synced: bool,
    /// Kill the leader halfway through, and give the longest pause in releases
    #[arg(long, group = "disruption")]
    pub kill_leader: bool,
    /// The same, but stop its process and leave its links open
    #[arg(long, group = "disruption")]
    pub freeze_leader: bool,
    /// The same, but have it hand over
    #[arg(long, group = "disruption")]
    pub hand_over: bool,
    /// The silence after which the members give up on a leader [default: 5]
    #[arg(long, value_name = "SECONDS", requires = "replicas", value_parser = units::timeout)]
    pub timeout: Option<Duration>,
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
    /// Its nodes listen beside this path, if that `load` links them without TCP
    #[arg(long, hide = true, requires = "child")]
    sockets: Option<PathBuf>,
    #[command(flatten)]
    pub addresses: Addresses,
}

impl Serve {
    /// The path beside which its nodes can listen.
    pub fn sockets(&self) -> Option<&Path> {
        self.sockets.as_deref().or(self.addresses.local().map(|(_, path)| path))
    }
}
