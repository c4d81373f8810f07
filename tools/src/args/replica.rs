//! The arguments of the commands for replica sets.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{Expected, Linking};
use crate::hints::one_name;
use crate::units;

/// Which set is meant.
#[derive(Args, Clone)]
pub struct SetName {
    /// The producer that the set holds
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    /// What decides who leads: sqlite:FILE, etcd://HOST:PORT[,HOST:PORT]… or postgres://…; etcd's TLS and user come from the ETCDCTL_* variables
    #[arg(long, value_name = "URL")]
    pub arbiter: String,
}

#[derive(Args, Clone)]
pub struct Replica {
    #[command(flatten)]
    pub set: SetName,
    /// This member's ring, a directory which is made if it is missing
    #[arg(long, value_name = "DIR")]
    pub ring: PathBuf,
    /// The size of a new ring, which takes twice that on disk [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub ring_size: Option<u64>,
    /// One of the first members, this one included; afterwards the arbiter's record counts (repeatable)
    #[arg(long, value_name = "NAME=ADDR", value_parser = member)]
    pub member: Vec<(String, String)>,
    /// How many standbys must have an op [default: a majority with the leader]
    #[arg(long, value_name = "K")]
    pub acks: Option<u8>,
    /// Count only synced copies, so that released ops survive a loss of power everywhere
    #[arg(long)]
    pub synced: bool,
    /// Take in the ops of the writers that match, where * is any text (repeatable)
    #[arg(long, value_name = "PATTERN", value_parser = one_name("from"))]
    pub from: Vec<String>,
    /// Give the arbiter this member's record of the set, after the arbiter has been restored or replaced
    #[arg(long)]
    pub restore_record: bool,
    #[command(flatten)]
    pub consumers: Expected,
    #[command(flatten)]
    pub linking: Linking,
}

#[derive(Args)]
pub struct Members {
    #[command(flatten)]
    pub set: SetName,
    /// Add a member, or give one a new address (repeatable)
    #[arg(long, value_name = "NAME=ADDR", value_parser = member)]
    pub add: Vec<(String, String)>,
    /// Remove a member, once the set no longer relies on it (repeatable)
    #[arg(long, value_name = "NAME")]
    pub remove: Vec<String>,
    /// Let a set with too few intact members go on with the best history that is left, which may lose released ops
    #[arg(long)]
    pub accept_loss: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Handover {
    #[command(flatten)]
    pub set: SetName,
    /// The member that is to lead
    #[arg(long, value_name = "MEMBER")]
    pub to: String,
    /// Give up after this long
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = units::seconds)]
    pub wait: Duration,
}

fn member(text: &str) -> Result<(String, String), String> {
    let (name, address) =
        text.rsplit_once('=').ok_or("write NAME=HOST:PORT, such as a=127.0.0.1:7401")?;
    oncewire::check_name(name).map_err(|error| error.to_string())?;
    Ok((name.into(), units::address(address)?))
}
