//! A relay: a consumer whose sink is a ring for each producer, which its node serves onward.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::builder::ConsumerBuilder;
use super::copies::{Copies, Setup};
use super::handle::Consumer;
use super::policy::OnFork;
use super::table::ConsumerTable;
use crate::context::Context;
use crate::error::Error;
use crate::log::{Ring, check_capacity};
use crate::proto::ConsumerKind;
use crate::wire::{Retention, Start, check_name};

/// A relay that is being set up, from [`Node::relay`](crate::Node::relay).
#[must_use = "a relay does nothing until it is run"]
pub struct RelayBuilder {
    context: Arc<Context>,
    name: String,
    consumer: ConsumerBuilder,
    expected: Vec<String>,
    setup: Setup,
}

impl RelayBuilder {
    pub(crate) fn new(table: Arc<ConsumerTable>, name: &str) -> Self {
        let context = table.context().clone();
        let consumer = ConsumerBuilder::new(table, name).start(Start::Earliest);
        Self {
            context,
            name: name.into(),
            consumer,
            expected: Vec::new(),
            setup: Box::new(|_, _| ()),
        }
    }

    /// Copies only the producers that match, as [`ConsumerBuilder::from`] does.
    pub fn from(self, pattern: &str) -> Self {
        Self { consumer: self.consumer.from(pattern), ..self }
    }

    /// Sets where a new copy begins: by default at the oldest op that its holder has.
    pub fn start(self, start: Start) -> Self {
        Self { consumer: self.consumer.start(start), ..self }
    }

    /// Sets how long holders keep ops for this relay.
    pub fn retention(self, retention: Retention) -> Self {
        Self { consumer: self.consumer.retention(retention), ..self }
    }

    /// Sets the bytes of each producer that may be on their way, as [`ConsumerBuilder::window`] does.
    pub fn window(self, bytes: usize) -> Self {
        Self { consumer: self.consumer.window(bytes), ..self }
    }

    /// Cuts a copy back when it has ops that the producer's history lacks, instead of halting.
    ///
    /// Those ops are then gone from here. Consumers that have them find the fork in their turn.
    pub fn roll_back_forks(self) -> Self {
        Self { consumer: self.consumer.on_fork(OnFork::RollBack), ..self }
    }

    /// Empties a copy when its producer has been recreated, instead of halting.
    pub fn follow_new_histories(self) -> Self {
        Self { consumer: self.consumer.follow_new_histories(), ..self }
    }

    /// Keeps every copy for this consumer, even before it has come. It may be repeated.
    pub fn expect_consumer(mut self, consumer: &str) -> Self {
        self.expected.push(consumer.into());
        self
    }

    /// Is given each copy's ring, with its producer's name, whenever that is opened.
    pub fn setup(self, setup: impl Fn(&str, &mut Ring) + Send + 'static) -> Self {
        Self { setup: Box::new(setup), ..self }
    }

    /// Serves the copies in `dir`, and makes one of `capacity` bytes there for each new producer.
    ///
    /// The copies are served until the relay is closed, or the node shuts down.
    ///
    /// # Errors
    /// If a copy cannot be opened, or a name or a setting is not valid.
    pub fn run(self, dir: impl AsRef<Path>, capacity: u64) -> Result<Consumer, Error> {
        let Self { context, name, consumer, expected, setup } = self;
        expected.iter().try_for_each(|name| check_name(name))?;
        if expected.contains(&name) {
            return Err(Error::Setting(format!(
                "relay {name:?} cannot expect itself: name the consumers behind it"
            )));
        }
        check_capacity(capacity)?;
        consumer.start_with(ConsumerKind::Relay, || {
            let copies = Copies::open(context, &name, dir.as_ref(), capacity, expected, setup)?;
            Ok((copies.heads(), vec![Box::new(copies)]))
        })
    }
}

impl fmt::Debug for RelayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RelayBuilder").field(&self.consumer).finish()
    }
}
