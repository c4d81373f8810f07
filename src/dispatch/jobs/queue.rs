//! The public API of a queue: its builder, and the handle to one that is running.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use redb::ReadableTable;

use super::dead_letters::{DeadLetters, find_dead_letter};
use super::dispatcher::Dispatcher;
use super::error::JobError;
use super::file::StoreFile;
use super::id::JobId;
use super::message::{QUEUE, WORKER};
use super::probe::Probe;
use super::queue_shared::{OnDeath, QueueShared};
use super::settings::QueueSettings;
use super::sink::QueueSink;
use super::store::Store;
use super::store_state::Tally;
use super::tables::RESULTS;
use crate::base::deadline::{Deadline, unless_timed_out};
use crate::channel::Channel;
use crate::dispatch::consumer_setup::ConsumerSetup;
use crate::dispatch::limits::MAX_DURATION;
use crate::dispatch::sessions::open_channel;
use crate::error::in_range;
use crate::status::queue::{QueueProbe, store_id};
use crate::task::Place;
use crate::{Consumer, ConsumerBuilder, Error, Followed, Node};

/// Configures a queue. Get one from [`Queue::builder`].
#[must_use = "a queue does nothing until it is run"]
pub struct QueueBuilder {
    name: String,
    consumer_setup: ConsumerSetup,
    settings: QueueSettings,
    on_death: Option<OnDeath>,
}

impl QueueBuilder {
    /// Takes the ops of the producers that match, as [`ConsumerBuilder::from`] does.
    pub fn from(self, pattern: &str) -> Self {
        let pattern = pattern.to_owned();
        self.consumer(move |consumer| consumer.from(&pattern))
    }

    /// Sets further options on the queue's consumer, such as a filter or where to start.
    pub fn consumer(
        mut self,
        setup: impl Fn(ConsumerBuilder) -> ConsumerBuilder + Send + 'static,
    ) -> Self {
        self.consumer_setup.push(setup);
        self
    }

    /// Sets the lease (the visibility timeout): how long a worker may hold a job without renewing it.
    /// It is 30 s by default, and from 50 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Sets how many attempts a job gets before it becomes a dead letter: 5 by default. An attempt
    /// fails when the job is abandoned or its lease expires.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = attempts;
        self
    }

    /// Sets the delay before an abandoned job is retried. It starts at `first`, and doubles with each
    /// failure up to `longest`: 1 s and 5 min by default.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        self.settings.initial_backoff = first;
        self.settings.max_backoff = longest.min(MAX_DURATION);
        self
    }

    /// Sets how many bytes of jobs and dead letters make the queue full: 1 GiB by default.
    ///
    /// A full queue stops consuming. New ops then wait in their producer's ring, in order, whatever
    /// their priority.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.settings.capacity_bytes = bytes;
        self
    }

    /// Sets a callback for each job that becomes a dead letter, with the job's id and the reason. It
    /// runs on the queue's own threads, so it must be quick. Dead letters are also logged to `tracing`.
    pub fn on_death(mut self, report: impl Fn(&JobId, &str) + Send + Sync + 'static) -> Self {
        self.on_death = Some(Box::new(report));
        self
    }

    /// Opens or creates the queue's store in `dir`, and serves every worker that is connected to `node`.
    ///
    /// # Errors
    /// If the store cannot be opened, a name or a setting is not valid, or the node has a queue or a
    /// consumer of this name.
    pub fn run(self, node: &Node, dir: impl AsRef<Path>) -> Result<Queue, Error> {
        self.run_with(node, Some(dir.as_ref()), || Store::in_dir(dir.as_ref()))
    }

    /// Runs the queue on a simulated disk.
    #[cfg(test)]
    pub(crate) fn run_on(
        self,
        node: &Node,
        storage: impl super::storage::Storage + 'static,
    ) -> Result<Queue, Error> {
        self.run_with(node, None, || Store::new(Box::new(storage), "the queue".into()))
    }

    fn run_with(
        self,
        node: &Node,
        dir: Option<&Path>,
        open_store: impl FnOnce() -> Result<Store, String>,
    ) -> Result<Queue, Error> {
        let Self { name, consumer_setup, settings, on_death } = self;
        in_range(
            "a lease",
            settings.lease,
            Duration::from_millis(50)..=Duration::from_secs(86_400),
        )?;
        in_range("the number of attempts", settings.max_attempts, 1..=u32::MAX)?;
        in_range("a queue's capacity", settings.capacity_bytes, 1..=u64::MAX)?;
        let channel = open_channel(node, &name, QUEUE, WORKER)?;
        let store = open_store()
            .map_err(|fault| Error::Sink(fault.into()))
            .inspect_err(|_| channel.close())?;
        let task = node.task(&format!("queue {name:?}"), Place::Thread);
        channel.set_waker(task.waker());
        let shared = Arc::new(QueueShared::new(store, settings, task.waker(), on_death));
        let probe: Arc<dyn QueueProbe> = Arc::new(Probe {
            name: name.clone(),
            shared: shared.clone(),
            channel: channel.clone(),
            store: dir.and_then(store_id),
        });
        node.state().queues.add(&probe);
        let dispatcher = Dispatcher::new(shared.clone(), channel.clone(), probe);
        let sink = QueueSink::new(shared.clone());
        {
            // Locked before the consumer starts, so that even its first commit finds the handle here
            // and can pause it.
            let mut consumer = shared.consumer.lock();
            *consumer =
                Some(consumer_setup.apply(node.consumer(&name).pooled_by_default()).run(sink)?);
        }
        task.run(dispatcher)?;
        // The store may already be full, in which case the consumer must be paused now.
        shared.after_commit(shared.store.lock());
        Ok(Queue { name, shared, channel })
    }
}

/// One subscription to some producers, whose workers compete for its jobs.
///
/// Several queues on one producer each get every job. Dropping the handle leaves it running until
/// its node shuts down. To resolve a halt, get the queue's consumer by passing the queue's name to
/// [`Node::find_consumer`].
#[derive(Clone)]
pub struct Queue {
    name: String,
    shared: Arc<QueueShared>,
    channel: Channel,
}

impl Queue {
    /// Starts building a queue. Workers find it by this name, and producers see it as a consumer with
    /// this name.
    pub fn builder(name: &str) -> QueueBuilder {
        QueueBuilder {
            name: name.into(),
            consumer_setup: ConsumerSetup::default(),
            settings: QueueSettings::default(),
            on_death: None,
        }
    }

    /// Checks every page of the store in `dir`, and changes nothing. Returns whether there is a store.
    ///
    /// # Errors
    /// If the store is in use or damaged, or has lost a commit that was synced.
    pub fn verify(dir: impl AsRef<Path>) -> Result<bool, JobError> {
        let dir = dir.as_ref();
        let failed = |fault| JobError::Store(format!("cannot open the queue in {dir:?}: {fault}"));
        StoreFile::verify(dir).map_err(failed)?;
        Ok(StoreFile::exists(dir))
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many of the queue's jobs are in each state.
    pub fn tally(&self) -> Tally {
        self.shared.store.lock().tally()
    }

    /// The queue's progress in each producer, as from [`Consumer::producers`].
    pub fn producers(&self) -> Vec<Followed> {
        self.shared.consumer.lock().as_ref().map_or_else(Vec::new, Consumer::producers)
    }

    /// The names of the nodes whose workers are connected to this queue now.
    pub fn workers(&self) -> Vec<String> {
        self.channel.senders().iter().map(|worker| worker.peer().into()).collect()
    }

    /// The queue's dead letters.
    pub fn dead_letters(&self) -> DeadLetters {
        DeadLetters::new(self.shared.clone())
    }

    /// Waits for a job to be [completed with a result](super::Job::complete_with). The latest 64 MiB
    /// of results are kept, even across a restart.
    ///
    /// # Errors
    /// If the job is a dead letter, or `timeout` passes. Waiting for a job that was completed without
    /// a result always times out.
    pub fn result(&self, id: &JobId, timeout: Duration) -> Result<Vec<u8>, JobError> {
        let deadline = Deadline::after(timeout);
        let mut store = self.shared.store.lock();
        while !store.is_closed() {
            let found = store.read(|tx| {
                let completed =
                    tx.open_table(RESULTS)?.get(id.key())?.map(|row| Ok(row.value().to_vec()));
                let dead =
                    find_dead_letter(tx, id)?.map(|letter| Err(JobError::Dead(letter.reason)));
                Ok(completed.or(dead))
            });
            match found.map_err(JobError::Store)? {
                Some(result) => return result,
                None => deadline.wait(&self.shared.store_changed.threads, &mut store)?,
            }
        }
        Err(JobError::Closed)
    }

    /// A job's result, if it has one yet. It reads the store, and so may wait for one of its syncs.
    ///
    /// # Errors
    /// As for `result`.
    pub fn try_result(&self, id: &JobId) -> Result<Option<Vec<u8>>, JobError> {
        unless_timed_out(self.result(id, Duration::ZERO))
    }

    /// As [`result`](Self::result), as a future. Each of its polls reads the store, as `try_result` does.
    ///
    /// # Errors
    /// As for `result`.
    pub async fn result_async(&self, id: &JobId) -> Result<Vec<u8>, JobError> {
        self.shared.store_changed.retry(|| self.result(id, Duration::ZERO)).await
    }

    /// Stops the queue, and unlocks its directory. Active leases are still valid when it is next run.
    ///
    /// # Errors
    /// If the store had failed. The producers then still hold the ops that it could not store.
    pub fn close(self) -> Result<(), Error> {
        let consumer = self.shared.consumer.lock().take();
        let stopped = consumer.map_or(Ok(()), Consumer::close);
        self.channel.close();
        stopped
    }
}

impl fmt::Debug for QueueBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueBuilder").field(&self.name).field(&self.settings).finish()
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.name).finish()
    }
}
