//! The arguments of the commands that look into a ring, or that mend a history.

use std::path::PathBuf;

use clap::{ArgGroup, Args};

use super::{Database, Format, Linking};
use crate::units;

#[derive(Args)]
pub struct Inspect {
    /// A ring's directory, or a relay's
    pub dir: PathBuf,
    /// Print a JSON object for each ring, one to a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Verify {
    /// A ring's directory, or a relay's
    pub dir: PathBuf,
}

#[derive(Args)]
pub struct Export {
    /// A ring's directory, or with --producer a relay's
    pub dir: PathBuf,
    /// The producer whose copy to read
    #[arg(long, value_name = "NAME")]
    pub producer: Option<String>,
    /// Begin after this op, the last that both histories have [default: at the oldest there is]
    #[arg(long, value_name = "SEQ", value_parser = units::seq)]
    pub after: Option<u64>,
    /// Put the producer and the seq before each op, with a tab after each
    #[arg(long)]
    pub label: bool,
    /// How to write each op
    #[arg(long, value_name = "FORMAT", default_value = "plain")]
    pub format: Format,
}

#[derive(Args)]
pub struct Mend {
    /// The directory of a ring that is not in use, or of one of a stopped relay's copies
    pub dir: PathBuf,
}

/// A consumer that is held up. Without a sink it is one that runs, and --node or --connect says where.
#[derive(Args)]
#[command(group(ArgGroup::new("sink").args(["sqlite", "postgres"])))]
pub struct Stuck {
    /// The consumer's name, or the relay's; it may be left out if it is running, and is the only one held up
    #[arg(long, alias = "name", value_name = "NAME")]
    pub consumer: Option<String>,
    /// The producer in which it is held up
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    /// The file of a consumer that is stopped; this then needs a link to a holder
    #[arg(long, value_name = "FILE", group = "sink")]
    pub out: Option<PathBuf>,
    /// The directory of a relay that is stopped
    #[arg(long, value_name = "DIR", group = "sink")]
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub database: Database,
    #[command(flatten)]
    pub linking: Linking,
}

#[derive(Args)]
#[command(group(ArgGroup::new("how").required(true)))]
pub struct Resolve {
    /// Take out the ops that the producer lacks; those of a FILE are saved in FILE.lost-EPOCH
    #[arg(long, group = "how")]
    pub roll_back: bool,
    /// Keep them, and go on with the producer's ops of the same seqs
    #[arg(long = "continue", group = "how", conflicts_with = "dir")]
    pub keep: bool,
    /// The last op that both have, or 0 for none [default: as the producer says, if it can]
    #[arg(long, value_name = "SEQ", value_parser = units::seq)]
    pub at: Option<u64>,
    #[command(flatten)]
    pub stuck: Stuck,
}

#[derive(Args)]
pub struct Skip {
    /// The last op to pass over, as the halt or `oncewire status` gives it
    #[arg(long, value_name = "SEQ", value_parser = units::seq, conflicts_with = "dir")]
    pub through: u64,
    #[command(flatten)]
    pub stuck: Stuck,
}

#[derive(Args)]
pub struct Promote {
    /// The producer's name
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    /// The directory of the relay, which must be stopped; without it, RING itself is promoted
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// Where the copy is moved to, for `send --ring`; on the same file system
    #[arg(long, value_name = "RING")]
    pub ring: PathBuf,
    /// A number above every term that the producer has had; its first is 0
    #[arg(long, value_name = "N")]
    pub term: u32,
}

#[derive(Args)]
pub struct Demote {
    /// The ring of the old origin
    #[arg(long, value_name = "RING")]
    pub ring: PathBuf,
    /// The relay's directory to move it into; on the same file system
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,
}

#[derive(Args)]
pub struct Resize {
    /// The ring's directory
    #[arg(value_name = "DIR")]
    pub ring: PathBuf,
    /// Its new size, which takes twice that on disk
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub ring_size: u64,
}
