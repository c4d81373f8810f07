//! Setting a member up.

use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::arbiter::Arbiter;
use super::arbiter_job::ArbiterJob;
use super::handle::Replica;
use super::set::check_member;
use super::shared::{Shared, SharedRef};
use super::table::ReplicaTable;
use super::writers::WritersJob;
use crate::base::job::{BoxedJob, Placement};
use crate::consume::ConsumerTable;
use crate::context::{Context, Joining};
use crate::error::{Error, in_range};
use crate::log::{MemberLog, Ring};
use crate::transport::Scope;
use crate::wire::{MAX_MEMBERS, Name, Patterns, Quorum, SetRecord};

/// A member of a replica set that is being set up, from [`Node::replica`](crate::Node::replica).
///
/// The members, the acknowledgements and the mode make the set's first record. Once the arbiter has a
/// record, that counts, and it is changed through a [`Set`](super::Set).
#[must_use = "a member does nothing until it joins"]
pub struct ReplicaBuilder {
    node: JoiningNode,
    producer: String,
    ring: Ring,
    members: Vec<(String, String)>,
    writers: Vec<String>,
    acks: Option<u8>,
    counts_synced: bool,
    arbiter: Option<Box<dyn Arbiter>>,
}

/// The parts of a node that a member needs.
pub(crate) struct JoiningNode {
    pub name: Name,
    pub scope: Scope,
    pub context: Arc<Context>,
    pub consumers: Arc<ConsumerTable>,
    pub replicas: Arc<ReplicaTable>,
}

impl ReplicaBuilder {
    pub(crate) fn new(node: JoiningNode, producer: &str, ring: Ring) -> Self {
        Self {
            node,
            producer: producer.into(),
            ring,
            members: Vec::new(),
            writers: Vec::new(),
            acks: None,
            counts_synced: false,
            arbiter: None,
        }
    }

    /// Names the first members, this one included: each node's name, and the address that it listens on.
    ///
    /// A node that has been [added](super::Set::add_member) to a running set needs none.
    pub fn members(
        mut self,
        members: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Self {
        let members = members.into_iter();
        self.members.extend(members.map(|(name, address)| (name.to_string(), address.to_string())));
        self
    }

    /// Sets how many standbys must have an op. By default, those that make a majority with the leader.
    pub fn acks(mut self, standbys: u8) -> Self {
        self.acks = Some(standbys);
        self
    }

    /// Counts only synced copies, so that released ops survive a loss of power everywhere at once. Each
    /// release then waits for a sync. Every member must say the same.
    pub fn synced(mut self) -> Self {
        self.counts_synced = true;
        self
    }

    /// Has the leader take in the ops of the producers that match, where `*` stands for any text. It may
    /// be repeated, and every member should say the same.
    ///
    /// Each op enters the set exactly once through any number of takeovers, with its key and its headers.
    /// Link each writer with every member. It knows the set as a consumer of the set's name, and an op is
    /// [durable](crate::Until::Durable) there once it is released. No earlier stage survives a takeover.
    pub fn writers(mut self, pattern: &str) -> Self {
        self.writers.push(pattern.into());
        self
    }

    /// Sets the store that decides who leads. Every member must use the same one.
    pub fn arbiter(mut self, arbiter: impl Arbiter) -> Self {
        self.arbiter = Some(Box::new(arbiter));
        self
    }

    /// Serves the ring, and from now on follows, leads or takes over as the set needs.
    ///
    /// It waits for neither the arbiter nor any other member. If they do not let it in, the node's
    /// status says why.
    ///
    /// # Errors
    /// If a name, an address or a setting is not valid, there is no arbiter, or the ring is in use as
    /// something else or cannot be synced.
    pub fn join(mut self) -> Result<Replica, Error> {
        let producer = Name::new(&self.producer)?;
        let first = self.first_record()?;
        check_writers(&self.writers, &producer)?;
        let arbiter = self.arbiter.ok_or_else(|| {
            Error::Setting(
                "a replica set needs an arbiter: give it one (ReplicaBuilder::arbiter)".into(),
            )
        })?;
        if self.counts_synced && !self.ring.store().is_on_disk() {
            return Err(Error::Setting(
                "a ring in memory has no synced copies: open one on disk".into(),
            ));
        }
        self.ring.set_counts_synced(self.counts_synced);
        let JoiningNode { name, context, consumers, replicas, .. } = self.node;
        context.wait_for_room()?;
        self.writers.sort();
        self.writers.dedup();
        let digest = xxh3_64(self.writers.join("\n").as_bytes());
        let shared = context.logs().start_member(producer.clone(), self.ring, |writer| {
            let log = MemberLog::new(writer);
            let shared = Arc::new(Shared::new(name, log.clone(), context.clone(), digest));
            (Joining { log, port: shared.clone(), first }, shared)
        })?;
        let (executor, shared_ref) = (context.executor(), SharedRef::new(&shared));
        let job = ArbiterJob { arbiter, producer, shared: shared_ref.clone() };
        let job = BoxedJob::new(job, shared.arbiter_job.clone());
        let mut spawned = executor.spawn(Placement::Thread("oncewire-arbiter"), job);
        if spawned.is_ok() && !self.writers.is_empty() {
            let job = WritersJob {
                patterns: self.writers,
                shared: shared_ref.clone(),
                consumers: consumers.clone(),
                attempts: 0,
            };
            let job = BoxedJob::new(job, shared.writers_job.clone());
            spawned = executor.spawn(Placement::Thread("oncewire-writers"), job);
        }
        spawned.inspect_err(|_| context.logs().remove(shared.log.log()))?;
        replicas.add(shared_ref.clone());
        Ok(Replica::new(shared, shared_ref, consumers))
    }

    fn first_record(&self) -> Result<SetRecord, Error> {
        let id = self.node.context.rng().u64(..);
        let mut record =
            SetRecord { id, counts_synced: self.counts_synced, ..SetRecord::default() };
        if self.members.is_empty() {
            return Ok(record);
        }
        in_range("the number of members", self.members.len(), 1..=MAX_MEMBERS)?;
        for (name, address) in &self.members {
            self.node.scope.parse(address)?;
            let member = check_member(&record, name, address)?;
            record.members.push(member);
        }
        if record.member(&self.node.name).is_none() {
            return Err(Error::Setting(format!(
                "node {:?} is not among the members that it was given: name it there too, or give none if the set exists",
                self.node.name
            )));
        }
        record.fixed_acks = self.acks;
        let acks = record.wanted_acks();
        in_range("the number of acknowledgements", acks.into(), 0..=record.members.len() - 1)?;
        let standbys = record.members.iter().map(|member| member.name.clone()).collect();
        Ok(SetRecord { quorum: Quorum { standbys, acks }, ..record })
    }
}

fn check_writers(patterns: &[String], producer: &Name) -> Result<(), Error> {
    for pattern in patterns {
        if Patterns::new(&[Name::pattern(pattern)?]).matches(producer) {
            return Err(Error::Setting(format!(
                "{pattern:?} matches the set {producer:?} itself, which cannot be its own writer: narrow the pattern"
            )));
        }
    }
    Ok(())
}

impl fmt::Debug for ReplicaBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReplicaBuilder").field(&self.producer).finish()
    }
}
