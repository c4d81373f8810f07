//! The arguments of the commands that set up, watch and steer a long-running node.

use std::path::PathBuf;

use clap::Args;

use super::Target;

#[derive(Args)]
pub struct Run {
    /// A TOML file with the node's links, producers, consumers, relays, replicas, queues, workers and rules
    #[arg(value_name = "CONFIG.toml")]
    pub config: PathBuf,
    /// Only check the file and all that it names, and say what would run
    #[arg(long)]
    pub check: bool,
}

#[derive(Args)]
pub struct Status {
    /// Print a JSON object for each node, one to a line
    #[arg(long)]
    pub json: bool,
    /// Print Prometheus metrics
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    pub prometheus: bool,
    /// Show it anew every second, until stopped
    #[arg(long)]
    pub watch: bool,
    /// Exit with status 1 if anything is wrong
    #[arg(long, conflicts_with = "watch")]
    pub check: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Forget {
    /// The consumer for which no more ops are to be kept
    #[arg(long, value_name = "NAME")]
    pub consumer: String,
    /// The producer that keeps them
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Retire {
    /// The producer that has gone for good
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    /// Take a retirement back, so that new ops wait for the producer again
    #[arg(long)]
    pub undo: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Args)]
pub struct Cert {
    /// The nodes' names, each as letters, digits, hyphens and dots
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
    /// Where NAME.pem and NAME.key go, and where ca.pem and ca.key are, or are made
    #[arg(long, value_name = "DIR", default_value = "certs")]
    pub dir: PathBuf,
    /// How long they are valid; the authority is for 20 years
    #[arg(long, value_name = "N", default_value = "825", value_parser = clap::value_parser!(u16).range(1..=7300))]
    pub days: u16,
    /// Use no authority, for peers that --pin them
    #[arg(long)]
    pub self_signed: bool,
    /// Replace certificates that exist, keeping their keys
    #[arg(long)]
    pub renew: bool,
}

#[derive(Args)]
pub struct Completions {
    /// The shell to write them for
    pub shell: clap_complete::Shell,
}
