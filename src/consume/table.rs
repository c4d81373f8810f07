//! The consumers and relays that run in a node.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::handle::Consumer;
use super::scheduler::{Scheduler, Threading};
use super::worker::Worker;
use crate::base::job::{BoxedJob, Placement};
use crate::base::time::Now;
use crate::context::{Command, Context};
use crate::error::{Error, check_vacancy};
use crate::proto::{ConsumerKind, ConsumerPort};
use crate::wire::Name;

type Consumers = BTreeMap<Name, Arc<Scheduler>>;

pub(crate) struct ConsumerTable {
    /// `None` once the node has shut down.
    consumers: Mutex<Option<Consumers>>,
    context: Arc<Context>,
}

impl ConsumerTable {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { consumers: Mutex::new(Some(Consumers::new())), context })
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// A name is free only once its last commit has ended, or an op could be applied twice.
    pub(super) fn check_name(&self, name: &Name) -> Result<(), Error> {
        let mut guard = self.consumers.lock();
        let consumers = guard.as_mut().ok_or(Error::Closed)?;
        // Looking at all of them each time would make starting many take quadratic time.
        if consumers.contains_key(name) || consumers.len().is_power_of_two() {
            consumers.retain(|_, old| !old.is_over());
        }
        check_vacancy(consumers, "consumer", name, usize::MAX)
    }

    /// Starts a consumer's workers, and has the loop subscribe. Its sink and the node tell each other
    /// which producers are retired.
    pub(super) fn add(&self, scheduler: &Arc<Scheduler>, stored: &Checkpoint) -> Result<(), Error> {
        self.context.wait_for_room()?;
        stored.retired_oldest_first().into_iter().for_each(|producer| self.retire(producer));
        let mut guard = self.consumers.lock();
        let (consumers, name) = (guard.as_mut().ok_or(Error::Closed)?, &scheduler.profile().name);
        check_vacancy(consumers, "consumer", name, usize::MAX)?;
        let retired = Vec::from_iter(self.context.clock().retired().read().oldest_first().cloned());
        let now = Now::read();
        scheduler
            .change(|schedule| retired.iter().for_each(|producer| schedule.retire(producer, now)));
        consumers.insert(name.clone(), scheduler.clone());
        for (number, notifier) in scheduler.workers().iter().enumerate() {
            let job = BoxedJob::new(Worker::new(scheduler.clone(), number), notifier.clone());
            match scheduler.threading() {
                Threading::Inline => self.context.post(Command::AddJob(job))?,
                Threading::Pool { .. } => {
                    self.context.executor().spawn(Placement::Thread("oncewire-work"), job)?
                }
            }
        }
        self.context
            .post(Command::AddConsumer(scheduler.clone(), scheduler.loop_notifier().clone()))
    }

    pub fn find(&self, name: &str) -> Option<Arc<Scheduler>> {
        self.consumers.lock().as_ref()?.get(name).filter(|found| !found.is_over()).cloned()
    }

    pub fn running(&self) -> Vec<Arc<Scheduler>> {
        let consumers = self.consumers.lock();
        consumers.iter().flat_map(Consumers::values).filter(|it| !it.is_over()).cloned().collect()
    }

    /// The running consumers that follow a producer, leaving aside relays.
    pub fn followers_of(&self, producer: &str) -> Vec<Consumer> {
        let follows = |scheduler: &Arc<Scheduler>| {
            let profile = scheduler.profile();
            profile.kind == ConsumerKind::Sink && profile.patterns.matches(producer)
        };
        self.running().into_iter().filter(follows).map(Consumer::new).collect()
    }

    pub fn retire(&self, producer: &Name) {
        let (consumers, now) = (self.consumers.lock(), Now::read());
        let forgotten = self.context.clock().retire(producer).unwrap_or_default();
        if !forgotten.is_empty() {
            self.context.logs().all().iter().for_each(|log| log.forget_producers(&forgotten));
        }
        for scheduler in consumers.iter().flat_map(Consumers::values) {
            scheduler.change(|schedule| schedule.retire(producer, now));
        }
    }

    /// Returns whether the producer was retired, or held back.
    pub fn reinstate(&self, producer: &Name) -> bool {
        let (consumers, now) = (self.consumers.lock(), Now::read().instant);
        let mut has_changed = self.context.clock().reinstate(producer);
        for scheduler in consumers.iter().flat_map(Consumers::values) {
            has_changed |= scheduler.change(|schedule| schedule.reinstate(producer, now));
        }
        has_changed
    }

    /// Drops the consumers with no last call to their sinks, as a crash does.
    #[cfg(test)]
    pub fn abandon(&self) {
        let consumers = self.consumers.lock().take();
        drop(consumers);
    }

    /// Stops them all. It must be called on the loop's thread, as it finishes the inline ones.
    pub fn close_all(&self) {
        let consumers = self.consumers.lock().take();
        for scheduler in consumers.iter().flat_map(Consumers::values) {
            scheduler.stop();
            if scheduler.threading() == Threading::Inline {
                scheduler.run_pending();
            }
        }
    }
}
