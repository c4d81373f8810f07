//! Setting up a consumer.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use crossbeam_utils::sync::Parker;
use parking_lot::{Condvar, Mutex};

use super::job::{Kit, Prepare};
use super::schedule::{Rules, Schedule};
use super::{Batch, Checkpoint, Consumer, Fault, Scheduler, Sink, pool};
use crate::error::Error;
use crate::node::Membership;
use crate::protocol::Patterns;
use crate::wire::Name;

const MAX_WINDOW: usize = 1 << 30;
const MAX_WORKERS: usize = 1024;

/// What becomes of a record that keeps failing in `prepare` or in a commit.
///
/// Under every policy the ops before it are committed, and other producers go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Try it for ever, with pauses that grow to a second. The ops after it wait.
    #[default]
    Retry,
    /// Stop following its producer, with [`Cause::Failed`](crate::Cause::Failed).
    Halt,
    /// Hand it to [`Sink::park`], and go on after it.
    Park,
}

/// A consumer that is being set up, from [`Node::consumer`](crate::Node::consumer).
#[must_use = "a consumer does nothing until it is run"]
pub struct ConsumerBuilder<T = ()> {
    membership: Membership,
    settings: Settings,
    prepare: Option<Prepare>,
    prepared: PhantomData<fn() -> T>,
}

#[derive(Debug)]
struct Settings {
    name: String,
    patterns: Vec<String>,
    is_inline: bool,
    workers: Option<usize>,
    window: usize,
    on_failure: OnFailure,
    attempts: u32,
}

impl ConsumerBuilder {
    pub(crate) fn new(membership: Membership, name: &str) -> Self {
        let settings = Settings {
            name: name.into(),
            patterns: Vec::new(),
            is_inline: false,
            workers: None,
            window: 4 << 20,
            on_failure: OnFailure::Retry,
            attempts: 3,
        };
        Self { membership, settings, prepare: None, prepared: PhantomData }
    }

    /// Does the work that needs no order, such as decoding, on many batches at once.
    ///
    /// The sink gets the values from [`Group::prepared`](super::Group::prepared). After a failure
    /// ops are prepared again, so `prepare` should have no effects.
    pub fn prepare<T: Send + 'static>(
        self,
        prepare: impl Fn(&Batch) -> Result<T, Fault> + Send + Sync + 'static,
    ) -> ConsumerBuilder<T> {
        let Self { membership, settings, .. } = self;
        let prepare: Prepare = Box::new(move |batch| Ok(Box::new(prepare(batch)?)));
        ConsumerBuilder { membership, settings, prepare: Some(prepare), prepared: PhantomData }
    }
}

impl<T: 'static> ConsumerBuilder<T> {
    /// Follows the producers whose names match, where `*` stands for any text.
    ///
    /// It may be repeated. Without it, the consumer follows every producer that the node can reach.
    pub fn from(mut self, pattern: &str) -> Self {
        self.settings.patterns.push(pattern.into());
        self
    }

    /// Prepares and commits on the node's loop, which saves two wake-ups for each batch.
    ///
    /// While the handler or the sink runs, every link of the node waits.
    pub fn inline(mut self) -> Self {
        self.settings.is_inline = true;
        self
    }

    /// Sets the size of the pool: by default a thread for each sink, and with
    /// [`prepare`](ConsumerBuilder::prepare) one more for each core.
    pub fn workers(mut self, workers: usize) -> Self {
        self.settings.workers = Some(workers);
        self
    }

    /// Sets the bytes of each producer that may be on their way or uncommitted: 4 MiB by default.
    ///
    /// One batch more is always let through. A long link needs its rate times its round trip.
    pub fn window(mut self, bytes: usize) -> Self {
        self.settings.window = bytes;
        self
    }

    /// Sets the policy for a record that keeps failing.
    pub fn on_failure(mut self, policy: OnFailure) -> Self {
        self.settings.on_failure = policy;
        self
    }

    /// Sets how often a record must fail on its own to be halted at or parked: 3 by default.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.settings.attempts = attempts;
        self
    }

    /// Loads and syncs the sink, and starts to consume from its positions.
    ///
    /// # Errors
    /// If the sink fails, a name or a setting is not valid, or the node has such a consumer.
    pub fn run(self, sink: impl Sink<T>) -> Result<Consumer, Error> {
        self.run_lanes([sink])
    }

    /// As [`run`](Self::run), with several sinks on one store, such as connections to a database.
    ///
    /// Each producer is given to one of them, so different producers commit at the same time.
    pub fn run_lanes<S: Sink<T>>(
        self,
        sinks: impl IntoIterator<Item = S>,
    ) -> Result<Consumer, Error> {
        let Self { membership, settings, prepare, .. } = self;
        let name = Name::new(&settings.name)?;
        let patterns: Result<Vec<_>, _> =
            settings.patterns.iter().map(|text| Name::pattern(text)).collect();
        let patterns = Patterns::new(&patterns?);
        let mut sinks = Vec::from_iter(sinks);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let by_default =
            || (sinks.len() + prepare.as_ref().map_or(0, |_| cores())).clamp(1, MAX_WORKERS);
        let workers = settings.workers.unwrap_or_else(by_default);
        in_range("a consumer's window", settings.window, MAX_WINDOW)?;
        in_range("the number of workers", workers, MAX_WORKERS)?;
        in_range("the number of attempts", settings.attempts as usize, u32::MAX as usize)?;
        // Before the load, which must not see the sink while an earlier holder of the name commits.
        membership.check_consumer(&name)?;
        let checkpoint = load_durably(&mut sinks)?;

        let rules = Rules {
            consumer: name.clone(),
            window: settings.window,
            prepares: prepare.is_some(),
            on_failure: settings.on_failure,
            attempts: settings.attempts,
        };
        let kits = sinks.into_iter().map(Kit::new);
        let schedule =
            Schedule::new(rules, kits, checkpoint, membership.rng(), membership.events().clone());
        let parkers = Vec::from_iter(
            (0..if settings.is_inline { 0 } else { workers }).map(|_| Parker::new()),
        );
        let scheduler = Arc::new(Scheduler {
            name,
            patterns,
            prepare,
            schedule: Mutex::new(schedule),
            changed: Condvar::new(),
            urgency: AtomicU8::new(0),
            loop_bell: membership.bell().clone(),
            workers: parkers.iter().map(|parker| parker.unparker().clone()).collect(),
        });
        let started = pool::spawn(&scheduler, parkers).map_err(Error::Io);
        started
            .and_then(|()| membership.add_consumer(&scheduler))
            .inspect_err(|_| scheduler.stop())?;
        Ok(Consumer::new(scheduler))
    }
}

fn in_range(what: &str, value: usize, max: usize) -> Result<(), Error> {
    if (1..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::Setting(format!("{what} cannot be {value}: choose from 1 to {max}")))
}

/// What a killed process committed may not be on disk yet, and is about to be reported as durable.
fn load_durably<T>(sinks: &mut [impl Sink<T>]) -> Result<Checkpoint, Error> {
    let mut agreed = None;
    for sink in sinks {
        let checkpoint = sink.load().map_err(Error::Sink)?;
        sink.sync().map_err(Error::Sink)?;
        if *agreed.get_or_insert_with(|| checkpoint.clone()) != checkpoint {
            return Err(Error::Setting(
                "the lanes load different positions: give them all one store".into(),
            ));
        }
    }
    agreed.ok_or_else(|| Error::Setting("a consumer needs at least one sink".into()))
}

impl<T> fmt::Debug for ConsumerBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConsumerBuilder").field(&self.settings).finish()
    }
}
