//! The task behind each member: it sends heartbeats, evicts dead members, and runs this member's
//! share of the partitions.
//!
//! There is no coordinator. At each step a member reads the membership record, edits it, and writes
//! it back by compare-and-set.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::member_state::MemberState;
use super::membership::{GroupMembers, MemberEntry, MemberId};
use super::partition::{MAX_PARTITIONS, consumer_name};
use super::settings::MemberSettings;
use super::store::GroupStore;
use crate::base::time::Now;
use crate::dispatch::limits::capped_duration;
use crate::task::{Next, Task};
use crate::wire::micros;
use crate::{Consumer, Fault, Node};

/// How often to check whether stopping consumers have stopped. Also the longest backoff after
/// losing a compare-and-set.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The longest interval between two reads of the membership record.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEATS_PER_LEASE: u32 = 5;
/// How often a member that is shutting down tries to remove itself, if it loses the compare-and-set.
const LEAVE_ATTEMPTS: usize = 8;

pub(super) struct Rebalancer {
    settings: MemberSettings,
    store: Box<dyn GroupStore>,
    state: Arc<MemberState>,
    id: MemberId,
    /// The latest heartbeat of each other member.
    last_heartbeats: BTreeMap<MemberId, SeenHeartbeat>,
    /// Consumers that have been asked to stop. Their partitions are released only once they have
    /// stopped, so that the next owner seldom overlaps with them.
    stopping: BTreeMap<u16, Consumer>,
    /// The store's reset counter at the last read.
    resets: u64,
    /// `None` until the first heartbeat, which is due at once.
    next_heartbeat_at: Option<Instant>,
    /// The partition that this member last tried to start.
    last_started: Option<u16>,
}

struct SeenHeartbeat {
    count: u64,
    /// When this count was first read, on this member's clock.
    first_seen_at: Instant,
}

impl Rebalancer {
    pub fn new(
        settings: MemberSettings,
        store: Box<dyn GroupStore>,
        state: Arc<MemberState>,
    ) -> Self {
        Self {
            settings,
            store,
            state,
            id: fastrand::u64(..),
            last_heartbeats: BTreeMap::new(),
            stopping: BTreeMap::new(),
            resets: 0,
            next_heartbeat_at: None,
            last_started: None,
        }
    }

    fn rebalance(&mut self, node: &Node, now: Instant) -> Result<Next, Fault> {
        self.stopping.retain(|_, consumer| !consumer.is_closed());
        let is_leaving = self.state.is_leaving();
        let (old_record, resets) = self.store.read(&self.settings.group)?;
        let was_reset = std::mem::replace(&mut self.resets, resets) != resets;
        if was_reset || is_leaving {
            self.stop_all_except(&[]);
        }

        let mut group = GroupMembers::parse(&old_record, self.settings.partitions)?;
        self.evict_expired(&mut group, now, Now::read().instant);
        self.join_or_heartbeat(&mut group, is_leaving, now)?;
        let assigned = self.assign_partitions(&mut group, is_leaving);
        self.stop_all_except(&assigned);
        let new_record = group.to_bytes();
        if new_record != old_record
            && !self.store.swap(&self.settings.group, &old_record, &new_record)?
        {
            // Another member wrote first. A random delay keeps the two from colliding again.
            return Ok(Next::At(now + SHORT_POLL_INTERVAL.mul_f64(fastrand::f64())));
        }

        let members = Vec::from_iter(group.members.iter().map(|member| member.id));
        if !members.contains(&self.id) && self.stopping.is_empty() {
            return Ok(Next::Over);
        }
        let heartbeat_interval = self.settings.lease / HEARTBEATS_PER_LEASE;
        if self.is_heartbeat_due(now) {
            self.next_heartbeat_at = Some(now + heartbeat_interval);
            self.store.fence(&self.settings.group, &members)?;
        }
        let delay = if self.start_next_partition(&assigned, node)? {
            Duration::ZERO
        } else if self.stopping.is_empty() {
            MAX_POLL_INTERVAL.min(heartbeat_interval)
        } else {
            SHORT_POLL_INTERVAL
        };
        Ok(Next::At(now + delay))
    }

    /// Removes each member whose heartbeat counter has not changed for the length of its lease.
    ///
    /// The record was read at some moment between `read_start` and `read_end`. Silence is measured
    /// from the end of one read to the start of a later one, so a slow read evicts nobody early.
    fn evict_expired(&mut self, group: &mut GroupMembers, read_start: Instant, read_end: Instant) {
        self.last_heartbeats.retain(|&id, _| group.members.iter().any(|member| member.id == id));
        for member in group.members.clone().into_iter().filter(|member| member.id != self.id) {
            let current = || SeenHeartbeat { count: member.heartbeats, first_seen_at: read_end };
            let seen = self.last_heartbeats.entry(member.id).or_insert_with(current);
            if seen.count != member.heartbeats {
                *seen = current();
            } else if read_start >= seen.first_seen_at + capped_duration(member.lease_us) {
                group.remove(member.id);
            }
        }
    }

    fn is_heartbeat_due(&self, now: Instant) -> bool {
        self.next_heartbeat_at.is_none_or(|at| now >= at)
    }

    /// Counts a heartbeat if one is due, or adds this member if it is new or has been evicted.
    fn join_or_heartbeat(
        &self,
        group: &mut GroupMembers,
        is_leaving: bool,
        now: Instant,
    ) -> Result<(), Fault> {
        let is_full = group.members.len() >= MAX_PARTITIONS.into();
        match group.members.iter_mut().find(|member| member.id == self.id) {
            Some(member) => member.heartbeats += u64::from(self.is_heartbeat_due(now)),
            None if is_leaving => {}
            None if is_full => {
                return Err(format!("it has {MAX_PARTITIONS} members already: stop one").into());
            }
            None => group.members.push(MemberEntry {
                id: self.id,
                heartbeats: 0,
                lease_us: micros(self.settings.lease),
            }),
        }
        Ok(())
    }

    /// Moves this member towards its fair share, and returns the partitions that it should run.
    ///
    /// It releases its surplus and claims unowned partitions, but never takes one from another member.
    fn assign_partitions(&self, group: &mut GroupMembers, is_leaving: bool) -> Vec<u16> {
        let share = if is_leaving { 0 } else { group.fair_share(self.id) };
        let mut assigned = group.owned_by(Some(self.id));
        let surplus = assigned.split_off(share.min(assigned.len()));
        for partition in surplus {
            if !self.has_consumer(partition) {
                group.owners[usize::from(partition)] = None;
            }
        }
        assigned.extend(group.owned_by(None).into_iter().take(share - assigned.len()));
        for &partition in &assigned {
            group.owners[usize::from(partition)] = Some(self.id);
        }
        if is_leaving && group.owned_by(Some(self.id)).is_empty() {
            group.remove(self.id);
        }
        assigned
    }

    /// Whether this member has a consumer for the partition, running or still stopping.
    fn has_consumer(&self, partition: u16) -> bool {
        self.stopping.contains_key(&partition) || self.state.is_running_partition(partition)
    }

    fn stop_all_except(&mut self, keep: &[u16]) {
        let mut running = self.state.running.lock();
        for (partition, consumer) in
            running.extract_if(.., |partition, _| !keep.contains(partition))
        {
            consumer.ask_to_close();
            self.stopping.insert(partition, consumer);
        }
    }

    /// Starts one assigned partition that has no consumer, and returns whether there was one.
    ///
    /// Starting can be slow, so each step starts only one, and heartbeats continue in between.
    fn start_next_partition(&mut self, assigned: &[u16], node: &Node) -> Result<bool, Fault> {
        // Round-robin, so that a partition which keeps failing to start does not block the others.
        let next = assigned
            .iter()
            .copied()
            .filter(|&partition| !self.has_consumer(partition))
            .min_by_key(|&partition| (Some(partition) <= self.last_started, partition));
        let Some(partition) = next else { return Ok(false) };
        self.last_started = Some(partition);
        let MemberSettings { group, partitions, filter, consumer_setup, .. } = &self.settings;
        let consumer = consumer_setup
            .apply(node.consumer(&consumer_name(group, partition)))
            .filter(filter.clone().partition(partition, *partitions))
            .one_of(*partitions)
            .pooled_by_default();
        let consumer = self.store.run(group, self.id, partition, consumer)?;
        self.state.running.lock().insert(partition, consumer);
        Ok(true)
    }

    /// Removes this member from the stored record. Returns `false` if it lost the compare-and-set.
    fn try_remove_self(&mut self) -> Result<bool, Fault> {
        let (old_record, _) = self.store.read(&self.settings.group)?;
        let mut group = GroupMembers::parse(&old_record, self.settings.partitions)?;
        group.remove(self.id);
        let new_record = group.to_bytes();
        if old_record.is_empty() || new_record == old_record {
            return Ok(true);
        }
        self.store.swap(&self.settings.group, &old_record, &new_record)
    }
}

impl Task for Rebalancer {
    fn step(&mut self, node: &Node, now: Instant) -> Result<Next, Fault> {
        self.rebalance(node, now).inspect_err(|_| {
            // A member that cannot reach the store for a whole lease stops its consumers. A holder
            // serves only one consumer of each name, so they would lock out the new owners.
            let lease_end = self.next_heartbeat_at.map(|at| at + self.settings.lease);
            if lease_end.is_some_and(|end| Now::read().instant > end) {
                self.stop_all_except(&[]);
            }
        })
    }
}

/// When its node shuts down, the member removes itself from the group, so that the others need not
/// wait for its lease to expire. This is best effort: if it fails, they evict the member later.
impl Drop for Rebalancer {
    fn drop(&mut self) {
        self.stop_all_except(&[]);
        for _ in 0..LEAVE_ATTEMPTS {
            match self.try_remove_self() {
                Ok(false) => continue,
                Ok(true) | Err(_) => break,
            }
        }
        self.state.mark_left();
    }
}
