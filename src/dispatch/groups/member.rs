//! The public API of a group member: its builder, and the handle to one that is running.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::member_state::MemberState;
use super::membership::GroupMembers;
use super::partition::MAX_PARTITIONS;
use super::rebalancer::Rebalancer;
use super::settings::MemberSettings;
use super::store::GroupStore;
use crate::dispatch::consumer_setup::ConsumerSetup;
use crate::dispatch::limits::check_short_name;
use crate::error::in_range;
use crate::task::Place;
use crate::{ConsumerBuilder, Error, Filter, Followed, Node, WaitError};

/// Configures a member. Get one from [`Member::builder`].
#[must_use = "a member does nothing until it is run"]
pub struct MemberBuilder {
    settings: MemberSettings,
    /// Kept so that `run` can reject a bad pattern at once, before any consumer is started.
    patterns: Vec<String>,
}

impl MemberBuilder {
    /// Follows the producers that match, as [`ConsumerBuilder::from`] does.
    pub fn from(mut self, pattern: &str) -> Self {
        self.patterns.push(pattern.into());
        let pattern = pattern.to_owned();
        self.consumer(move |consumer| consumer.from(&pattern))
    }

    /// Sets the number of partitions: 16 by default, and at most 256. It cannot be changed once the
    /// group exists.
    pub fn partitions(mut self, partitions: u16) -> Self {
        self.settings.partitions = partitions;
        self
    }

    /// Sets how long this member may go without a heartbeat before the others take its partitions:
    /// 10 s by default, from 100 ms to an hour.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// Takes only the ops that pass the filter, as [`ConsumerBuilder::filter`] does. All members of
    /// a group must use the same filter.
    pub fn filter(mut self, filter: Filter) -> Self {
        self.settings.filter = filter;
        self
    }

    /// Sets further options on each partition's consumer, such as where to start or how to handle
    /// failures.
    pub fn consumer(
        mut self,
        setup: impl Fn(ConsumerBuilder) -> ConsumerBuilder + Send + 'static,
    ) -> Self {
        self.settings.consumer_setup.push(setup);
        self
    }

    /// Joins the group, and creates it if it is new. A node can run at most one member of a group.
    ///
    /// # Errors
    /// If the store cannot be read, a name or a setting is not valid, or the group has a different
    /// number of partitions. Later failures come as [`Event::TaskFailing`](crate::Event::TaskFailing).
    pub fn run(self, node: &Node, mut store: impl GroupStore) -> Result<Member, Error> {
        let Self { settings, patterns } = self;
        let group = settings.group.clone();
        check_short_name(&group)?;
        for pattern in &patterns {
            crate::wire::Name::pattern(pattern)?;
        }
        in_range("the number of partitions", settings.partitions, 1..=MAX_PARTITIONS)?;
        in_range(
            "a lease",
            settings.lease,
            Duration::from_millis(100)..=Duration::from_secs(3600),
        )?;
        let (record, _) = store.read(&group).map_err(Error::Sink)?;
        GroupMembers::parse(&record, settings.partitions)
            .map_err(|fault| Error::Setting(format!("cannot join group {group:?}: {fault}")))?;

        let task = node.task(&format!("group {group:?}"), Place::Thread);
        let waker = task.waker();
        let state = Arc::new(MemberState::default());
        task.run(Rebalancer::new(settings, Box::new(store), state.clone()))?;
        Ok(Member { group, state, waker })
    }
}

/// One of a group's members. Dropping the handle leaves it running until its node shuts down.
pub struct Member {
    group: String,
    state: Arc<MemberState>,
    /// Wakes the [`Rebalancer`].
    waker: Waker,
}

impl Member {
    /// Starts building a member of the named group. Groups with different names each get every op.
    pub fn builder(group: &str) -> MemberBuilder {
        let settings = MemberSettings {
            group: group.into(),
            partitions: 16,
            lease: Duration::from_secs(10),
            filter: Filter::default(),
            consumer_setup: ConsumerSetup::default(),
        };
        MemberBuilder { settings, patterns: Vec::new() }
    }

    /// The partitions that this member is running now, each with its progress in every producer.
    pub fn partitions(&self) -> BTreeMap<u16, Vec<Followed>> {
        let running = self.state.running.lock();
        running.iter().map(|(&partition, consumer)| (partition, consumer.producers())).collect()
    }

    /// Whether this member has left the group, or its node has shut down.
    pub fn has_left(&self) -> bool {
        self.state.has_left()
    }

    /// Stops this member's partitions, and hands them over to the other members.
    ///
    /// # Errors
    /// If that takes longer than `timeout`. The member then continues to leave in the background.
    pub fn leave(&self, timeout: Duration) -> Result<(), WaitError> {
        self.state.leave(&self.waker, timeout)
    }

    /// Begins to [leave](Self::leave), and returns whether it has left.
    pub fn try_leave(&self) -> bool {
        self.leave(Duration::ZERO).is_ok()
    }
}

impl fmt::Debug for MemberBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemberBuilder").field(&self.settings.group).finish()
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Member").field(&self.group).finish()
    }
}
