//! Setting up a consumer.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::agenda::Rules;
use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::handle::Consumer;
use super::intake::Intake;
use super::policy::{OnFailure, OnFork};
use super::pull::Deliveries;
use super::schedule::Schedule;
use super::scheduler::{Scheduler, Threading};
use super::sink::Sink;
use super::table::ConsumerTable;
use super::work::{self, AnySink, LaneSink, Prepare, Reply, SinkCall};
use crate::base::fault::Fault;
use crate::base::time::Now;
use crate::context::Preset;
use crate::error::{Error, in_range};
use crate::log::MemberLog;
use crate::proto::{ConsumerKind, ConsumerPort, ConsumerProfile};
use crate::wire::{Filter, Name, Patterns, Retention, Start, Terms, wall_us};

const DEFAULT_WINDOW: usize = 4 << 20;
const MAX_WINDOW: usize = 1 << 30;
const MAX_WORKERS: usize = 1024;

/// A consumer that is being set up, from [`Node::consumer`](crate::Node::consumer).
#[must_use = "a consumer does nothing until it is run"]
pub struct ConsumerBuilder<T = ()> {
    table: Arc<ConsumerTable>,
    settings: Settings,
    prepare: Option<Prepare>,
    prepared: PhantomData<fn() -> T>,
}

#[derive(Debug)]
struct Settings {
    name: String,
    patterns: Vec<String>,
    terms: Terms,
    starts: BTreeMap<String, Start>,
    resumes_from_holder: bool,
    /// `None` leaves it to the node's preset.
    is_inline: Option<bool>,
    workers: Option<usize>,
    window: Option<usize>,
    on_failure: OnFailure,
    attempts: u32,
    on_fork: OnFork,
    follows_new_histories: bool,
}

impl ConsumerBuilder {
    pub(crate) fn new(table: Arc<ConsumerTable>, name: &str) -> Self {
        let settings = Settings {
            name: name.into(),
            patterns: Vec::new(),
            terms: Terms::default(),
            starts: BTreeMap::new(),
            resumes_from_holder: false,
            is_inline: None,
            workers: None,
            window: None,
            on_failure: OnFailure::Retry,
            attempts: 3,
            on_fork: OnFork::Halt,
            follows_new_histories: false,
        };
        Self { table, settings, prepare: None, prepared: PhantomData }
    }

    /// Starts to consume from the checkpoint that the application has stored, or from the default one.
    ///
    /// Halts come as events of the node. Such a consumer cannot park, take a snapshot or roll back.
    ///
    /// # Errors
    /// As for [`run`](Self::run), and if it is set to be inline.
    pub fn pull(self, checkpoint: Checkpoint) -> Result<Deliveries, Error> {
        if self.settings.is_inline == Some(true) {
            return Err(Error::Setting(
                "a consumer that is pulled from would hold up the loop: do not make it inline"
                    .into(),
            ));
        }
        Deliveries::start(checkpoint, |sink| self.pooled_by_default().run(sink))
    }

    /// Starts to append the ops that it follows to a replica set, which this node leads in `term`.
    pub(crate) fn run_intake(self, log: Arc<MemberLog>, term: u32) -> Result<Consumer, Error> {
        let writers = self.settings.profile(ConsumerKind::Intake)?.patterns;
        self.inline().start_with(ConsumerKind::Intake, || {
            let intake = Intake::open(log, term, writers).map_err(Error::Sink)?;
            Ok((intake.taken(), vec![Box::new(intake)]))
        })
    }

    /// Does the work that needs no order, such as decoding, on many batches at once.
    ///
    /// The sink gets the values from [`Group::prepared`](super::Group::prepared). After a failure
    /// ops are prepared again, so `prepare` should have no effects.
    pub fn prepare<T: Send + 'static>(
        self,
        prepare: impl Fn(&Batch) -> Result<T, Fault> + Send + Sync + 'static,
    ) -> ConsumerBuilder<T> {
        let Self { table, settings, .. } = self;
        let prepare: Prepare = Box::new(move |batch| Ok(Box::new(prepare(batch)?)));
        ConsumerBuilder { table, settings, prepare: Some(prepare), prepared: PhantomData }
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

    /// Takes only the ops that pass. The others are left out by their sender.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.settings.terms.filter = filter;
        self
    }

    /// Sets where to begin in a producer for which the sink has no position: by default at op 1.
    pub fn start(mut self, start: Start) -> Self {
        self.settings.terms.start = start;
        self
    }

    /// Where the sink has no position, goes on after the last op that the holder knows this consumer to
    /// have durably. [`start`](Self::start) applies only if the holder knows of none.
    ///
    /// It is for a sink that can store nothing, and says through [`Sink::synced`] what has been dealt with.
    /// Delivery is then at least once, as the holder may not have heard the last report.
    pub fn resume_from_holder(mut self) -> Self {
        self.settings.resumes_from_holder = true;
        self
    }

    /// As [`start`](Self::start), for one producer only. It may be repeated.
    #[doc(hidden)]
    pub fn start_in(mut self, producer: &str, start: Start) -> Self {
        self.settings.starts.insert(producer.into(), start);
        self
    }

    /// Says that its name ends in `/` and a number below `count`, and that it has such a sibling for
    /// each other number. A holder that first meets one of them then keeps ops for all.
    #[doc(hidden)]
    pub fn one_of(mut self, count: u16) -> Self {
        self.settings.terms.siblings = count;
        self
    }

    /// Sets how long holders keep ops for this consumer, unless they have declared that themselves.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.settings.terms.retention = retention;
        self
    }

    /// Takes a snapshot through [`Sink::restore`] instead of halting at a gap, if one is offered.
    ///
    /// A snapshot is not filtered.
    pub fn accept_snapshots(mut self) -> Self {
        self.settings.terms.takes_snapshots = true;
        self
    }

    /// Prepares and commits on the node's loop, which saves two wake-ups for each batch.
    ///
    /// While the handler or the sink runs, every link of the node waits.
    pub fn inline(mut self) -> Self {
        self.settings.is_inline = Some(true);
        self
    }

    /// Overrides the node's preset, but not a call of [`inline`](Self::inline).
    pub(crate) fn pooled_by_default(mut self) -> Self {
        self.settings.is_inline.get_or_insert(false);
        self
    }

    /// Sets the size of the pool: by default a thread for each sink, and with
    /// [`prepare`](ConsumerBuilder::prepare) one more for each core.
    pub fn workers(mut self, workers: usize) -> Self {
        self.settings.workers = Some(workers);
        self
    }

    /// Sets the bytes of each producer that may be on their way or uncommitted.
    ///
    /// By default it is 512 KiB for each millisecond of the round trip, from 4 MiB to 16 MiB. One batch
    /// more is always let through. A link needs its rate times its round trip.
    pub fn window(mut self, bytes: usize) -> Self {
        self.settings.window = Some(bytes);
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

    /// Sets the policy for a fork.
    pub fn on_fork(mut self, policy: OnFork) -> Self {
        self.settings.on_fork = policy;
        self
    }

    /// Follows a recreated producer from its op 1 instead of halting, as suits a ring in memory.
    ///
    /// The effects of the old history are kept, unless the policy for a fork is to roll back.
    pub fn follow_new_histories(mut self) -> Self {
        self.settings.follows_new_histories = true;
        self
    }

    /// Loads and syncs the sink, and starts to consume from its positions.
    ///
    /// # Errors
    /// If the sink fails or has another filter, a name or a setting is not valid, or the node has
    /// such a consumer.
    pub fn run(self, sink: impl Sink<T>) -> Result<Consumer, Error> {
        self.run_lanes([sink])
    }

    /// As [`run`](Self::run), with several sinks on one store, such as connections to a database.
    ///
    /// Each producer is given to one of them, so different producers commit at the same time.
    ///
    /// # Errors
    /// As for `run`, and if there is no sink or they load different positions.
    pub fn run_lanes<S: Sink<T>>(
        self,
        sinks: impl IntoIterator<Item = S>,
    ) -> Result<Consumer, Error> {
        let (name, mut sinks) = (self.settings.name.clone(), Vec::from_iter(sinks));
        let builder =
            if sinks.iter().any(S::waits_for_loop) { self.pooled_by_default() } else { self };
        builder.start_with(ConsumerKind::Sink, || {
            sinks.iter_mut().for_each(|sink| sink.attach(&name));
            Ok((load_durably(&mut sinks)?, sinks.into_iter().map(work::erase).collect()))
        })
    }

    /// `open` gives the durable checkpoint, and a sink for each lane.
    pub(super) fn start_with(
        self,
        kind: ConsumerKind,
        open: impl FnOnce() -> Result<(Checkpoint, Vec<Box<dyn AnySink>>), Error>,
    ) -> Result<Consumer, Error> {
        let Self { table, settings, prepare, .. } = self;
        let profile = Arc::new(settings.profile(kind)?);
        // Before the load, which must not see the sink while an earlier consumer of that name commits.
        table.check_name(&profile.name)?;
        let (checkpoint, sinks) = open()?;
        let filter = &profile.terms.filter;
        if checkpoint != Checkpoint::default() && checkpoint.filter != *filter {
            return Err(Error::FilterChanged);
        }
        let prefers_inline =
            kind == ConsumerKind::Sink && table.context().preset() == Preset::LowLatency;
        let threading = settings.threading(sinks.len(), prepare.is_some(), prefers_inline);
        let rules = Rules {
            profile: profile.clone(),
            prepares: prepare.is_some(),
            on_failure: settings.on_failure,
            attempts: settings.attempts,
            on_fork: settings.on_fork,
            follows_new_histories: settings.follows_new_histories,
        };
        let mut sinks = Vec::from_iter(sinks.into_iter().map(|sink| LaneSink::new(sink, filter)));
        // A failure here is left for the sink's next call to find.
        let parked = match sinks[0].call(&SinkCall::CountParked) {
            Ok(Reply::Counted(parked)) => parked,
            _ => Some(0),
        };
        let mut schedule = Schedule::new(rules, sinks, &checkpoint, table.context().clone());
        schedule.handle_counted(parked, Now::read().instant);
        let scheduler =
            Scheduler::new(profile, schedule, prepare, threading, table.context().clone());
        if let Err(error) = table.add(&scheduler, &checkpoint) {
            scheduler.stop();
            scheduler.run_pending();
            return Err(error);
        }
        Ok(Consumer::new(scheduler))
    }
}

impl Settings {
    fn threading(&self, lanes: usize, prepares: bool, prefers_inline: bool) -> Threading {
        if self.is_inline.unwrap_or(prefers_inline && self.workers.is_none()) {
            return Threading::Inline;
        }
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let by_default = || (lanes + if prepares { cores() } else { 0 }).min(MAX_WORKERS);
        Threading::Pool { workers: self.workers.unwrap_or_else(by_default) }
    }

    /// Checks them too.
    fn profile(&self, kind: ConsumerKind) -> Result<ConsumerProfile, Error> {
        let patterns: Result<Vec<_>, _> =
            self.patterns.iter().map(|text| Name::pattern(text)).collect();
        in_range("a consumer's window", self.window.unwrap_or(1), 1..=MAX_WINDOW)?;
        in_range("the number of workers", self.workers.unwrap_or(1), 1..=MAX_WORKERS)?;
        in_range("the number of attempts", self.attempts, 1..=u32::MAX)?;
        let is_to_come = |start: &Start| matches!(*start, Start::Time(time) if wall_us(time) > Now::read().wall_us);
        if self.starts.values().chain([&self.terms.start]).any(is_to_come) {
            return Err(Error::Setting(
                "the time to start at has not come yet: choose a past one, or the latest op".into(),
            ));
        }
        if !self.terms.filter.is_usable() {
            return Err(Error::Setting(
                "a filter must leave at least one slot, and take at most 16 KiB".into(),
            ));
        }
        Ok(ConsumerProfile {
            name: Name::new(&self.name)?,
            kind,
            patterns: Patterns::new(&patterns?),
            terms: self.terms.clone(),
            starts: self.starts.clone(),
            resumes_from_holder: self.resumes_from_holder,
            min_window: self.window.unwrap_or(DEFAULT_WINDOW),
            max_window: self.window.unwrap_or(4 * DEFAULT_WINDOW),
        })
    }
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
