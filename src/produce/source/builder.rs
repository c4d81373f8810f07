//! Setting up a source, and the application's view of one that runs.

use std::fmt;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::interface::Source;
use super::server::{Control, Server, Settings};
use super::table::SourceTable;
use crate::base::fault::Fault;
use crate::context::Context;
use crate::error::Error;
use crate::log::{Registered, Role, boxed_snapshots};
use crate::wire::{Name, Seq, check_name};

/// A source that is being set up, from [`Node::source`](crate::Node::source).
#[must_use = "a source does nothing until it is run"]
pub struct SourceBuilder {
    context: Arc<Context>,
    table: Arc<SourceTable>,
    name: String,
    settings: Settings,
}

impl SourceBuilder {
    pub(crate) fn new(context: Arc<Context>, table: Arc<SourceTable>, name: &str) -> Self {
        let settings = Settings {
            expected: Vec::new(),
            forgotten: Vec::new(),
            snapshots: None,
            poll: Duration::from_millis(250),
        };
        Self { context, table, name: name.into(), settings }
    }

    /// Keeps ops for this consumer, even before it has come. It may be repeated.
    pub fn expect_consumer(mut self, consumer: &str) -> Self {
        self.settings.expected.push(consumer.into());
        self
    }

    /// Stops keeping ops for this consumer, once the source is open. It may be repeated.
    pub fn forget_consumer(mut self, consumer: &str) -> Self {
        self.settings.forgotten.push(consumer.into());
        self
    }

    /// As [`Ring::offer_snapshots`](crate::Ring::offer_snapshots). What such a snapshot depends on
    /// reaches the consumer only with the op after it.
    pub fn offer_snapshots<R: Read + Send + 'static>(
        mut self,
        snapshot: impl Fn() -> Result<(Seq, R), Fault> + Send + Sync + 'static,
    ) -> Self {
        self.settings.snapshots = Some(boxed_snapshots(snapshot));
        self
    }

    /// Sets how often the source is asked for ops, or for its lock, if it wakes nobody: every 250 ms
    /// by default, and from every 1 ms to every minute.
    pub fn poll_every(mut self, interval: Duration) -> Self {
        self.settings.poll = interval.clamp(Duration::from_millis(1), Duration::from_secs(60));
        self
    }

    /// Serves the source whenever it can be opened. Events tell of when it is and is not.
    ///
    /// # Errors
    /// If a name is not valid or is taken, or no thread can be had.
    pub fn run(self, source: impl Source) -> Result<Sourced, Error> {
        let Self { context, table, name, settings } = self;
        let name = Name::new(&name)?;
        settings
            .expected
            .iter()
            .chain(&settings.forgotten)
            .try_for_each(|name| check_name(name))?;
        context.logs().check_room(&name, Role::Source)?;
        let (control, has_ended) =
            Server::spawn(name, Box::new(source), settings, context, &table)?;
        Ok(Sourced { control, has_ended })
    }
}

/// A producer that is served from a [`Source`]. Dropping the handle leaves it running until its node shuts down.
pub struct Sourced {
    control: Arc<Control>,
    has_ended: Receiver<()>,
}

impl Sourced {
    /// Its name.
    pub fn name(&self) -> &str {
        self.control.name()
    }

    /// Its last op, if it is served from here now.
    pub fn appended(&self) -> Option<Seq> {
        self.control.log().map(|log| log.lock().synced.position.seq)
    }

    /// The consumers for which ops are kept, by name, if it is served from here now.
    pub fn consumers(&self) -> Vec<Registered> {
        let log = self.control.log();
        log.zip(self.appended())
            .map_or_else(Vec::new, |(log, last)| log.lock().registry.describe(last))
    }

    /// As [`Producer::forget`](crate::Producer::forget). It returns `false` unless the source is served from here now.
    pub fn forget(&self, consumer: &str) -> bool {
        self.control.log().is_some_and(|log| log.forget(consumer))
    }

    /// Saves what consumers have reported, and waits until the source has been closed and dropped.
    pub fn close(self) {
        self.control.ask_to_close();
        let _ = self.has_ended.recv();
    }
}

impl fmt::Debug for SourceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SourceBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Sourced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sourced")
            .field("name", &self.name())
            .field("appended", &self.appended())
            .finish()
    }
}
