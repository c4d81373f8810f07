//! The arguments of job queues and consumer groups.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use oncewire::Start;
use oncewire::groups::{MAX_PARTITIONS, consumer_name};
use oncewire::jobs::JobId;

use super::{Database, Format, Linking};
use crate::hints::one_name;
use crate::units;

#[derive(Args, Clone)]
#[command(next_help_heading = "Consumers")]
pub struct Expected {
    /// Keep ops for this consumer or queue, even before it has come (repeatable)
    #[arg(long, value_name = "CONSUMER", value_parser = one_name("expect"))]
    expect: Vec<String>,
    /// Keep ops for every partition of this group, even before it has come (repeatable)
    #[arg(long, value_name = "GROUP", value_parser = one_name("expect-group"))]
    expect_group: Vec<String>,
    /// Stop keeping ops for this consumer (repeatable)
    #[arg(long, value_name = "CONSUMER")]
    forget: Vec<String>,
    /// Stop keeping ops for this group (repeatable)
    #[arg(long, value_name = "GROUP")]
    forget_group: Vec<String>,
    /// How many partitions those groups have
    #[arg(long, value_name = "N", default_value = "16", value_parser = partitions())]
    partitions: u16,
}

pub fn partitions() -> impl clap::builder::TypedValueParser<Value = u16> {
    clap::value_parser!(u16).range(1..=MAX_PARTITIONS.into())
}

impl Expected {
    /// Those that are named one by one, and not as a group.
    pub fn named(&self) -> &[String] {
        &self.expect
    }

    pub fn expected(&self) -> Vec<String> {
        self.with_groups(&self.expect, &self.expect_group)
    }

    pub fn forgotten(&self) -> Vec<String> {
        self.with_groups(&self.forget, &self.forget_group)
    }

    /// The same, but forgetting nobody. It fails if one of those names is not valid.
    pub fn without_forgotten(&self) -> Result<Self, oncewire::InvalidName> {
        self.forgotten().iter().try_for_each(|name| oncewire::check_name(name))?;
        Ok(Self { forget: Vec::new(), forget_group: Vec::new(), ..self.clone() })
    }

    fn with_groups(&self, consumers: &[String], groups: &[String]) -> Vec<String> {
        let partitions = groups.iter().flat_map(|group| {
            (0..self.partitions).map(|partition| consumer_name(group, partition))
        });
        consumers.iter().cloned().chain(partitions).collect()
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Queues")]
pub struct QueueRules {
    /// How long a job stays with a worker that does not renew it [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = units::timeout, requires = "queue")]
    pub lease: Option<Duration>,
    /// How often a job fails before it is a dead letter [default: 5]
    #[arg(long, value_name = "N", requires = "queue")]
    pub attempts: Option<u32>,
    /// The pause after a job's first failure; it doubles, up to 5 minutes [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = units::retention, requires = "queue")]
    pub backoff: Option<Duration>,
    /// The bytes of jobs beyond which a queue takes in no more [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size, requires = "queue")]
    pub capacity: Option<u64>,
}

#[derive(Args, Clone)]
pub struct Queue {
    /// The queue's name, by which workers ask for it and producers know it as a consumer
    #[arg(long, alias = "name", value_name = "NAME")]
    pub queue: String,
    /// The directory of its store, which is made if it is missing
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,
    /// Take the ops of the producers that match, where * is any text (repeatable) [default: all]
    #[arg(long, value_name = "PATTERN", value_parser = one_name("from"))]
    pub from: Vec<String>,
    /// Where to begin in a producer that is new: first, earliest, latest, a seq, or @ and a Unix time
    #[arg(long, value_name = "WHERE", default_value = "first", value_parser = units::start)]
    pub start: Start,
    #[command(flatten)]
    pub queue_rules: QueueRules,
    #[command(flatten)]
    pub linking: Linking,
}

#[derive(Args, Clone)]
#[command(
    after_help = "The command gets the payload on stdin, and ONCEWIRE_JOB and ONCEWIRE_ATTEMPT in its environment. \
Its status 0 completes the job, 65 makes it a dead letter at once, and any other has it tried again.\n\n\
With --keep it reads a JSON line for each job, and answers each with a line on stdout: \
{\"outcome\":\"complete\"}, or \"retry\" or \"reject\" with a \"reason\"."
)]
pub struct Work {
    /// The name of the queue, or of the queues, to take jobs from
    #[arg(long, value_name = "NAME")]
    pub queue: String,
    /// How many jobs to run at once
    #[arg(long, short, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub jobs: u16,
    /// Start the command once for each of --jobs, and give it job after job as JSON lines
    #[arg(long)]
    pub keep: bool,
    /// How many more jobs to keep at hand [default: 0; with --keep, 20 ms of work]
    #[arg(long, value_name = "N")]
    pub prefetch: Option<u32>,
    /// Kill a command that runs for longer, and count that as a failure [default: no limit]
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds)]
    pub time_limit: Option<Duration>,
    /// After SIGINT or SIGTERM, let commands run for this long before their jobs are given back
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = units::retention)]
    pub grace: Duration,
    /// Have each job count as completed once it is sent here, so that it runs at most once
    #[arg(long)]
    pub delete: bool,
    /// The program to run for each job, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub linking: Linking,
}

#[derive(Args)]
pub struct Dead {
    /// The directory of a queue, running or not; or with --queue, the ring of a `send`
    pub dir: PathBuf,
    /// The name that was given to `send --queue`
    #[arg(long, value_name = "NAME")]
    pub queue: Option<String>,
    /// Only this job, by its id in the list (repeatable) [default: all]
    #[arg(long, value_name = "ID")]
    pub job: Vec<JobId>,
    /// Have them run again, instead of listing them
    #[arg(long)]
    pub replay: bool,
    /// Drop them for good, instead of listing them
    #[arg(long, conflicts_with = "replay")]
    pub discard: bool,
    /// How to list them; `send --format json` takes what json gives
    #[arg(long, value_name = "FORMAT", default_value = "plain")]
    pub format: Format,
}

#[derive(Args)]
#[command(group(ArgGroup::new("either").required(true).args(["sqlite", "postgres"])))]
pub struct Replay {
    /// The group's name
    #[arg(long, value_name = "NAME")]
    pub group: String,
    /// Where to begin again: first, earliest, latest, a seq, or @ and a Unix time
    #[arg(long, value_name = "WHERE", value_parser = units::start)]
    pub start: Start,
    #[command(flatten)]
    pub database: Database,
}
