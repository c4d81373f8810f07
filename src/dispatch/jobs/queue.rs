//! Setting up a queue, and the application's view of one that runs.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use redb::ReadableTable;

use super::books::{RESULTS, Rules};
use super::dispatcher::Dispatcher;
use super::file::StoreFile;
use super::message::{QUEUE, WORKER};
use super::sink::QueueSink;
use super::store::Store;
use super::{DeadLetters, JobError, JobId, Tally, dead};
use crate::base::patience::Patience;
use crate::channel::Channel;
use crate::dispatch::{LONGEST, Setup, channel, in_range};
use crate::task::Place;
use crate::{Consumer, ConsumerBuilder, Error, Followed, MIB, Node};

/// A queue that is being set up, from [`Queue::builder`].
#[must_use = "a queue does nothing until it is run"]
pub struct QueueBuilder {
    name: String,
    setup: Setup,
    rules: Rules,
    on_death: Option<OnDeath>,
}

type OnDeath = Box<dyn Fn(&JobId, &str) + Send + Sync>;

impl QueueBuilder {
    /// Takes the ops of the producers that match, as [`ConsumerBuilder::from`] does.
    pub fn from(self, pattern: &str) -> Self {
        let pattern = pattern.to_owned();
        self.consumer(move |consumer| consumer.from(&pattern))
    }

    /// Sets up the queue's consumer further, such as with a filter or a place to start.
    pub fn consumer(
        mut self,
        setup: impl Fn(ConsumerBuilder) -> ConsumerBuilder + Send + 'static,
    ) -> Self {
        self.setup.push(setup);
        self
    }

    /// Sets how long a worker has for a job, unless it renews that: 30 s by default, from 50 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.rules.lease = lease;
        self
    }

    /// Sets how often a job is abandoned or runs out of time before it is dead: 5 by default.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.rules.attempts = attempts;
        self
    }

    /// Sets the pause after a job is first abandoned, and the most that it doubles to: 1 s and 5 min by default.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.rules.first_pause, self.rules.longest_pause) = (first, longest.min(LONGEST));
        self
    }

    /// Sets the bytes of jobs and dead letters beyond which no more are taken in: 1 GiB by default.
    ///
    /// Ops then wait in their producer's ring, in order, whatever their priority.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.rules.capacity = bytes;
        self
    }

    /// Has `report` called with the id and the reason of each job that becomes a dead letter. It
    /// runs on the queue's own threads, so it must be brief. Each death is also sent to `tracing`.
    pub fn on_death(mut self, report: impl Fn(&JobId, &str) + Send + Sync + 'static) -> Self {
        self.on_death = Some(Box::new(report));
        self
    }

    /// Opens the queue's store in `dir`, or makes one there, and serves every worker that links with `node`.
    ///
    /// # Errors
    /// If the store cannot be opened, a name or a setting is not valid, or the node has a queue or a
    /// consumer of this name.
    pub fn run(self, node: &Node, dir: impl AsRef<Path>) -> Result<Queue, Error> {
        self.run_with(node, || Store::in_dir(dir.as_ref()))
    }

    #[cfg(test)]
    pub(crate) fn run_on(
        self,
        node: &Node,
        storage: impl super::store::Storage + 'static,
    ) -> Result<Queue, Error> {
        self.run_with(node, || Store::new(Box::new(storage), "the queue".into()))
    }

    fn run_with(
        self,
        node: &Node,
        open: impl FnOnce() -> Result<Store, String>,
    ) -> Result<Queue, Error> {
        let Self { name, setup, rules, on_death } = self;
        in_range("a lease", rules.lease, Duration::from_millis(50)..=Duration::from_secs(86_400))?;
        in_range("the number of attempts", rules.attempts, 1..=u32::MAX)?;
        in_range("a queue's capacity", rules.capacity, 1..=u64::MAX)?;
        let channel = channel(node, &name, [QUEUE, WORKER])?;
        let store =
            open().map_err(|fault| Error::Sink(fault.into())).inspect_err(|_| channel.close())?;
        let task = node.task(&format!("queue {name:?}"), Place::Thread);
        channel.set_waker(task.waker());
        let shared = Arc::new(Shared { on_death, ..Shared::new(store, rules, task.waker()) });
        let dispatcher = Dispatcher::new(shared.clone(), channel.clone());
        let intake =
            QueueSink { shared: shared.clone(), checkpoint: Default::default(), opening: 0 };
        // Held meanwhile, so that the first commit can pause the consumer.
        let mut consumer = shared.consumer.lock();
        let running =
            setup.apply(node.consumer(&name)).run(intake).map(|running| *consumer = Some(running));
        drop(consumer);
        running.and_then(|()| task.run(dispatcher))?;
        shared.has_changed(shared.store.lock());
        Ok(Queue { name, shared, channel })
    }
}

/// One subscription to some producers, whose workers compete for its jobs.
///
/// Several queues on one producer each get every job. Dropping the handle leaves it running until
/// its node shuts down. [`Node::find_consumer`] has its consumer, under its name, to resolve a halt.
#[derive(Clone)]
pub struct Queue {
    name: String,
    shared: Arc<Shared>,
    channel: Channel,
}

pub(super) struct Shared {
    pub store: Mutex<Store>,
    changed: Condvar,
    pub rules: Rules,
    pub waker: Waker,
    consumer: Mutex<Option<Consumer>>,
    on_death: Option<OnDeath>,
}

impl Shared {
    pub fn new(store: Store, rules: Rules, waker: Waker) -> Self {
        Self {
            store: Mutex::new(store),
            changed: Condvar::new(),
            rules,
            waker,
            consumer: Mutex::default(),
            on_death: None,
        }
    }

    /// Call after each commit. The lock goes to whoever has waited for it longest.
    pub fn has_changed(&self, mut store: MutexGuard<'_, Store>) {
        match &*self.consumer.lock() {
            Some(consumer) if store.tally.bytes >= self.rules.capacity => consumer.pause(
                "its queue is full: add workers, discard dead letters, or raise its capacity",
            ),
            consumer => consumer.iter().for_each(Consumer::resume),
        }
        let deaths = store.take_deaths();
        MutexGuard::unlock_fair(store);
        self.changed.notify_all();
        self.waker.wake_by_ref();
        for (id, reason) in deaths {
            tracing::warn!("job {id} is dead: {reason}");
            self.on_death.iter().for_each(|report| report(&id, &reason));
        }
    }

    /// Has the consumer sync and stop, after which the store is closed.
    pub fn stop(&self) {
        let consumer = self.consumer.lock().take();
        consumer.iter().for_each(Consumer::ask_to_close);
    }

    pub fn close(&self) {
        self.store.lock().close();
        self.changed.notify_all();
        self.waker.wake_by_ref();
    }
}

impl Rules {
    pub const DEFAULT: Self = Self {
        lease: Duration::from_secs(30),
        attempts: 5,
        first_pause: Duration::from_secs(1),
        longest_pause: Duration::from_secs(300),
        capacity: 1024 * MIB,
    };
}

impl Queue {
    /// Begins a queue. Workers ask for it by this name, and to producers it is a consumer of this name.
    pub fn builder(name: &str) -> QueueBuilder {
        QueueBuilder {
            name: name.into(),
            setup: Setup::default(),
            rules: Rules::DEFAULT,
            on_death: None,
        }
    }

    /// Checks every page of the store in `dir`, and changes nothing. Returns whether there is a store.
    ///
    /// # Errors
    /// If it is in use or damaged, or lacks something that was synced.
    pub fn verify(dir: impl AsRef<Path>) -> Result<bool, JobError> {
        let dir = dir.as_ref();
        let failed = |fault| JobError::Store(format!("cannot open the queue in {dir:?}: {fault}"));
        StoreFile::verify(dir).map_err(failed).map(|()| StoreFile::exists(dir))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Counts the jobs that it has taken in.
    pub fn tally(&self) -> Tally {
        self.shared.store.lock().tally
    }

    /// How long the oldest job that is due has waited for a worker, or `None` if no job is due.
    ///
    /// # Errors
    /// If the store fails.
    pub fn longest_wait(&self) -> Result<Option<Duration>, JobError> {
        self.shared.store.lock().longest_wait().map_err(JobError::Store)
    }

    /// How far it has taken in each producer, as [`Consumer::producers`] says.
    pub fn producers(&self) -> Vec<Followed> {
        self.shared.consumer.lock().as_ref().map_or_else(Vec::new, Consumer::producers)
    }

    /// The nodes that have a worker for it now, by name.
    pub fn workers(&self) -> Vec<String> {
        self.channel.senders().iter().map(|worker| worker.peer().into()).collect()
    }

    /// Its dead letters.
    pub fn dead_letters(&self) -> DeadLetters {
        DeadLetters(self.shared.clone())
    }

    /// Waits for a job to be [completed with a result](super::Job::complete_with). The latest 64 MiB
    /// of results are kept, also over a restart.
    ///
    /// # Errors
    /// If the job is dead, or the time runs out, as it does for one that was completed without a result.
    pub fn result(&self, id: &JobId, timeout: Duration) -> Result<Vec<u8>, JobError> {
        let (patience, mut store) = (Patience::new(Some(timeout)), self.shared.store.lock());
        while !store.is_closed() {
            let found = store.read(|tx| {
                let result =
                    tx.open_table(RESULTS)?.get(id.key())?.map(|row| Ok(row.value().to_vec()));
                Ok(result.or(dead::find(tx, id)?.map(|letter| Err(JobError::Dead(letter.reason)))))
            });
            match found.map_err(JobError::Store)? {
                Some(outcome) => return outcome,
                None => patience.wait(&self.shared.changed, &mut store)?,
            }
        }
        Err(JobError::Closed)
    }

    /// Stops it, and lets go of its directory. Leases that are out still hold when it is next run.
    ///
    /// # Errors
    /// If its store had failed. The producers then still have what it lacks.
    pub fn close(self) -> Result<(), Error> {
        let consumer = self.shared.consumer.lock().take();
        let stopped = consumer.map_or(Ok(()), Consumer::close);
        self.channel.close();
        stopped
    }
}

impl fmt::Debug for QueueBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueBuilder").field(&self.name).field(&self.rules).finish()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name).finish()
    }
}
