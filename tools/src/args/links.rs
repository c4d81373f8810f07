//! The arguments that say how a node is reached, and by whom.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::Usage;
use crate::hints::one_name;
use crate::units;

#[derive(Args, Clone)]
#[command(next_help_heading = "Links")]
pub struct Addresses {
    /// Accept links on HOST:PORT, or within this host on unix:PATH or shm:PATH (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = units::address)]
    pub listen: Vec<String>,
    /// Dial such an address, and keep trying until it answers (repeatable)
    #[arg(long, value_name = "ADDR", value_parser = units::address)]
    pub connect: Vec<String>,
    /// Use TLS, with this certificate in PEM; `oncewire cert` makes one
    #[arg(long, value_name = "FILE")]
    pub cert: Option<PathBuf>,
    /// The certificate's key [default: its path, with .key]
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// Trust the peers that this authority vouches for (repeatable) [default: ca.pem beside --cert, unless --pin is given]
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub ca: Vec<PathBuf>,
    /// Trust the peers that have just these certificates (repeatable)
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub pin: Vec<PathBuf>,
    /// Allow addresses beyond this host without TLS
    #[arg(long)]
    pub plaintext: bool,
}

impl Addresses {
    pub fn is_empty(&self) -> bool {
        self.listen.is_empty() && self.connect.is_empty()
    }

    pub fn require(&self, or: &str) -> Result<(), Usage> {
        if self.is_empty() {
            Err(Usage(format!("there is no link: give --listen ADDR or --connect ADDR{or}")))
        } else {
            Ok(())
        }
    }
}

#[derive(Args, Clone)]
pub struct Linking {
    #[command(flatten)]
    pub addresses: Addresses,
    /// This node's name [default: that in its certificate, the command, and its producer or consumer]
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Link only with nodes of this cluster
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub cluster: String,
    /// Drop a link that has been silent for this long: from 50ms to 24h
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = units::timeout)]
    pub timeout: Duration,
    /// Let no op wait for this producer, which has gone for good (repeatable)
    #[arg(long, value_name = "PRODUCER", value_parser = one_name("retire"))]
    pub retire: Vec<String>,
    /// Deny peers all that the [[rule]] tables of this TOML file do not allow
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,
    /// Serve /metrics for Prometheus, and /healthz, over plain HTTP on HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = units::host_and_port)]
    pub metrics: Option<String>,
    /// Let the peers whose rules say so administer this node over their links
    #[arg(long, requires = "cert")]
    pub remote_admin: bool,
    /// Tell of every link that comes and goes, even when stderr is not a terminal
    #[arg(long, short)]
    pub verbose: bool,
}

/// The running node that a command is for.
#[derive(Args)]
pub struct Target {
    /// The node on this host, by its name or that up to a # [default: each of this user's that fits]
    #[arg(long, value_name = "NAME", conflicts_with = "connect")]
    pub node: Option<String>,
    /// The cluster of a node that is reached with --connect
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub cluster: String,
    #[command(flatten)]
    pub addresses: Addresses,
}

impl Linking {
    pub fn target(&self) -> Target {
        Target {
            node: self.node.clone(),
            cluster: self.cluster.clone(),
            addresses: self.addresses.clone(),
        }
    }
}
