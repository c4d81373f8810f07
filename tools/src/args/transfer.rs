//! The arguments of the commands that move ops: `send`, `recv` and `relay`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgGroup, Args};
use oncewire::{Filter, Retention, Start};

use super::{Database, Expected, Format, Linking, OnFork, QueueRules, Release, dispatch};
use crate::hints::one_name;
use crate::units;

#[derive(Args, Clone)]
#[command(group(ArgGroup::new("for_a_ring").multiple(true).conflicts_with("database").args(["ring", "ring_size", "release", "standby", "hand_back_timeout", "abandon", "resume", "no_wait", "file", "queue", "priority", "delay", "key_before", "follow", "format", "skip_bad_lines"])))]
pub struct Send {
    /// The producer's name
    #[arg(long, value_name = "NAME")]
    pub producer: String,
    /// The ring's directory, which is made if it is missing
    #[arg(long, value_name = "DIR", required_unless_present = "database")]
    pub ring: Option<PathBuf>,
    /// The size of a new ring, which takes twice that on disk [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub ring_size: Option<u64>,
    /// When ops leave the ring [default: synced; replicated with --standby, or if the ring last ran with one]
    #[arg(long, value_name = "MODE")]
    pub release: Option<Release>,
    /// A relay that must have each op before any other consumer is sent it (repeatable)
    #[arg(long, value_name = "RELAY", value_parser = one_name("standby"))]
    pub standby: Vec<String>,
    /// After a power loss, wait this long for consumers to hand back unsynced ops
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = units::seconds)]
    pub hand_back_timeout: Duration,
    /// Then go on without those that are silent, instead of failing
    #[arg(long)]
    pub abandon: bool,
    /// Give each op the start of its line, up to this text, as its key
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub key_before: Option<String>,
    /// What each line holds
    #[arg(long, value_name = "FORMAT", default_value = "plain")]
    pub format: Format,
    /// Report a line that is too long or is not valid, and go on instead of stopping
    #[arg(long, conflicts_with = "resume")]
    pub skip_bad_lines: bool,
    /// First pass over the lines that an earlier run has appended, and check that they are the same
    #[arg(long)]
    pub resume: bool,
    /// Go on as FILE grows and is rotated, until stopped; it resumes by itself
    #[arg(long, value_name = "FILE", conflicts_with = "no_wait")]
    pub follow: Option<Option<PathBuf>>,
    /// Exit once the ring is synced, without waiting for any consumer
    #[arg(long)]
    pub no_wait: bool,
    /// Go on serving after the end of the input, until stopped
    #[arg(long, conflicts_with = "no_wait")]
    pub stay: bool,
    /// The lines to send: a file, a FIFO, or unix:PATH to make a socket that programs publish on [default: stdin]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub database: Database,
    /// Keep an outbox's ops for at least this long, whoever has them: from 0 to 24h [default: 60]
    #[arg(long, value_name = "SECONDS", conflicts_with = "ring", value_parser = units::retention)]
    pub retain: Option<Duration>,
    #[command(flatten)]
    pub consumers: Expected,
    /// Serve the lines as jobs to `oncewire work --queue NAME`, and exit when all have ended (repeatable)
    #[arg(long, value_name = "NAME", help_heading = "Queues", value_parser = one_name("queue"))]
    pub queue: Vec<String>,
    /// The priority of these lines as jobs, from -128 to 127; higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Queues")]
    pub priority: Option<i8>,
    /// Keep these lines from workers for this long: up to ten years, such as 90, 2h or 30d
    #[arg(long, value_name = "SECONDS", value_parser = units::delay, help_heading = "Queues")]
    pub delay: Option<Duration>,
    #[command(flatten)]
    pub queue_rules: QueueRules,
    #[command(flatten)]
    pub linking: Linking,
}

impl Send {
    pub fn ring(&self) -> &Path {
        self.ring.as_deref().expect("a ring is required, unless a database is given")
    }
}

#[derive(Args, Clone)]
pub struct Recv {
    /// The consumer's name
    #[arg(long, value_name = "NAME", required_unless_present = "group")]
    consumer: Option<String>,
    /// Be one of this group's members, which share the database and the work, instead of a consumer
    #[arg(long, value_name = "NAME", conflicts_with = "consumer", requires = "database")]
    pub group: Option<String>,
    /// How many partitions the group has, for life [default: 16]
    #[arg(long, value_name = "N", conflicts_with = "consumer", value_parser = dispatch::partitions())]
    pub partitions: Option<u16>,
    /// How long this member may be silent before the others take its partitions [default: 10]
    #[arg(long, value_name = "SECONDS", conflicts_with = "consumer", value_parser = units::member_lease)]
    pub lease: Option<Duration>,
    /// Follow the producers that match, where * is any text (repeatable) [default: all]
    #[arg(long, value_name = "PATTERN", value_parser = one_name("from"))]
    pub from: Vec<String>,
    /// Append each op to FILE exactly once, keeping the position in FILE.position
    #[arg(long, value_name = "FILE", conflicts_with = "database")]
    pub out: Option<PathBuf>,
    /// Put the producer and the seq before each op, with a tab after each
    #[arg(long, conflicts_with = "database")]
    pub label: bool,
    /// How to write each op [default: plain, or json with --ack]
    #[arg(long, value_name = "FORMAT", conflicts_with = "database")]
    pub format: Option<Format>,
    /// Count an op only once stdin has a line such as {"producer":"orders","seq":12} for it or a later one
    #[arg(long, conflicts_with_all = ["out", "database", "observe"])]
    pub ack: bool,
    /// Where to begin in a producer that is new: first, earliest, latest, a seq, or @ and a Unix time
    #[arg(long, value_name = "WHERE", default_value = "first", value_parser = units::start)]
    pub start: Start,
    /// Take only the ops whose keys begin so; it is kept with the position, and cannot be changed
    #[arg(long, value_name = "TEXT")]
    key_prefix: Option<String>,
    /// The bytes of each producer that may be on their way [default: 4MiB, and more on a long link]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub window: Option<u64>,
    /// Have no ops kept for this consumer, and do not count as one for `send`
    #[arg(long)]
    observe: bool,
    /// What to do with ops that the producer's history turns out to lack
    #[arg(long, value_name = "POLICY", default_value = "halt")]
    pub on_fork: OnFork,
    #[command(flatten)]
    pub database: Database,
    #[command(flatten)]
    pub linking: Linking,
}

impl Recv {
    pub fn consumer(&self) -> &str {
        self.consumer.as_deref().expect("a consumer is required, unless a group is given")
    }

    pub fn filter(&self) -> Filter {
        self.key_prefix.iter().fold(Filter::new(), Filter::key_prefix)
    }

    pub fn retention(&self) -> Retention {
        if self.observe { Retention::Observer } else { Retention::Required }
    }
}

#[derive(Args, Clone)]
pub struct Relay {
    /// The relay's name, by which holders know it as a consumer
    #[arg(long, value_name = "NAME")]
    pub name: String,
    /// The directory of the copies, which is made if it is missing
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,
    /// Copy the producers that match, where * is any text (repeatable) [default: all]
    #[arg(long, value_name = "PATTERN", value_parser = one_name("from"))]
    pub from: Vec<String>,
    /// The size of each new copy, which takes twice that on disk [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub ring_size: Option<u64>,
    /// Where a new copy begins: first, earliest, latest, a seq, or @ and a Unix time
    #[arg(long, value_name = "WHERE", default_value = "earliest", value_parser = units::start)]
    pub start: Start,
    /// What to do with ops that the producer's history turns out to lack
    #[arg(long, value_name = "POLICY", default_value = "halt")]
    pub on_fork: OnFork,
    #[command(flatten)]
    pub consumers: Expected,
    #[command(flatten)]
    pub linking: Linking,
}
