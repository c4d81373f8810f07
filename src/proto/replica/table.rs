//! The replica sets of which a node is a member.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::member::{Env, Member};
use super::port::ReplicaPort;
use crate::base::buffer::Chunk;
use crate::base::time::Now;
use crate::base::timers::Timers;
use crate::error::LinkError;
use crate::event::Event;
use crate::log::{MemberLog, name_on_member};
use crate::proto::connection::{Connection, Connections};
use crate::proto::peer::{ConnectionId, StreamId};
use crate::proto::publisher::LogId;
use crate::wire::{FrameHeader, Name, ReplicaMessage, RosterEntry, SetRecord, Subscribe};

type Io<'a> = (&'a mut Connections, Now);

#[derive(Default)]
pub(crate) struct Replicas {
    members: SecondaryMap<LogId, Member>,
    by_name: BTreeMap<Name, LogId>,
    /// The sets of which each link's peer has spoken.
    by_link: SecondaryMap<ConnectionId, SmallVec<[LogId; 2]>>,
    timers: Timers<LogId>,
    events: VecDeque<Event>,
}

impl Replicas {
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    fn with<T>(
        &mut self,
        id: LogId,
        (connections, now): Io<'_>,
        act: impl FnOnce(&mut Member, &mut Env<'_>) -> T,
    ) -> Option<T> {
        let member = self.members.get_mut(id)?;
        let result = act(member, &mut Env { connections, events: &mut self.events, now });
        self.timers.expire_by(id, member.poll_timeout());
        Some(result)
    }

    pub fn add(
        &mut self,
        id: LogId,
        log: Arc<MemberLog>,
        port: Arc<dyn ReplicaPort>,
        first: SetRecord,
        (connections, now): Io<'_>,
    ) {
        let member =
            Member::new(log, port, first, &Env { connections, events: &mut self.events, now });
        self.by_name.insert(member.producer().clone(), id);
        self.members.insert(id, member);
        self.with(id, (connections, now), Member::advance);
    }

    pub fn remove(&mut self, producer: &Name, io: Io<'_>) {
        let Some(id) = self.by_name.remove(producer) else { return };
        self.with(id, io, Member::leave);
        self.members.remove(id);
        self.timers.cancel(id);
        self.by_link.values_mut().for_each(|sets| sets.retain(|set| *set != id));
    }

    pub fn handle_timeout(&mut self, (connections, now): Io<'_>) {
        while let Some(id) = self.timers.pop_expired(now.instant) {
            self.with(id, (connections, now), Member::handle_timeout);
        }
    }

    /// Has the sets that the peer is a member of greet it at the next step.
    pub fn handle_link_up(&mut self, link: ConnectionId, connections: &Connections, now: Instant) {
        let Some(peer) = connections.remote_peer(link) else { return };
        for (id, member) in self.members.iter_mut().filter(|(_, member)| member.has_member(peer)) {
            member.wake_by(now);
            self.timers.expire_by(id, now);
        }
    }

    pub fn handle_link_down(&mut self, link: ConnectionId, now: Instant) {
        for id in self.by_link.remove(link).unwrap_or_default() {
            self.members[id].forget_link(link);
            self.members[id].wake_by(now);
            self.timers.expire_by(id, now);
        }
    }

    pub fn handle_log_ready(&mut self, id: LogId, has_changed: bool, io: Io<'_>) {
        self.with(id, io, |member, env| member.handle_log_ready(has_changed, env));
    }

    /// A message for a set that this node has not joined is ignored.
    pub fn handle_message(
        &mut self,
        link: ConnectionId,
        producer: &Name,
        message: ReplicaMessage,
        io: Io<'_>,
    ) -> Result<(), LinkError> {
        let (Some(&id), Some(sets)) = (self.by_name.get(producer), self.by_link.entry(link)) else {
            return Ok(());
        };
        let sets = sets.or_default();
        if !sets.contains(&id) {
            sets.push(id);
        }
        self.with(id, io, |member, env| member.handle_message(link, message, env)).unwrap_or(Ok(()))
    }

    /// The set that fetches on a stream.
    fn fetcher(&self, stream: StreamId) -> Option<LogId> {
        let mut sets = self.by_link.get(stream.connection)?.iter().copied();
        sets.find(|&id| self.members[id].fetch(stream).is_some())
    }

    pub fn is_fetching(&self, stream: StreamId) -> bool {
        self.fetcher(stream).is_some()
    }

    /// A batch that crossed the end of its fetch is not wanted.
    pub fn wants_batch(&self, stream: StreamId, header: &FrameHeader) -> Result<bool, LinkError> {
        let fetch = self.fetcher(stream).and_then(|id| self.members[id].fetch(stream));
        fetch.map_or(Ok(false), |fetch| fetch.check_room(header).map(|()| true))
    }

    pub fn handle_batch(
        &mut self,
        stream: StreamId,
        header: &FrameHeader,
        body: Chunk,
        io: Io<'_>,
    ) -> Result<(), LinkError> {
        let Some(id) = self.fetcher(stream) else { return Ok(()) };
        self.with(id, io, |member, env| member.handle_batch(header, body, env)).unwrap_or(Ok(()))
    }

    pub fn handle_roster(
        &mut self,
        stream: StreamId,
        changes: Vec<(Name, Option<RosterEntry>)>,
        is_last: bool,
    ) -> Result<(), LinkError> {
        self.fetcher(stream).map_or(Ok(()), |id| self.members[id].handle_roster(changes, is_last))
    }

    /// Every member may run a consumer of the same name, so a set knows those by their nodes too. The
    /// partitions of a group move between nodes, and keep their names.
    ///
    /// `offers_as_member` counts as well as the record does, which may not have that node yet.
    pub fn qualify(
        &self,
        link: ConnectionId,
        subscribe: &mut Subscribe,
        offers_as_member: bool,
        connections: &Connections,
    ) {
        let Some(&id) = self.by_name.get(&subscribe.producer) else { return };
        let node = connections.remote_peer(link).unwrap_or(&connections.identity().node);
        if subscribe.terms.siblings == 0 && (offers_as_member || self.members[id].has_member(node))
        {
            subscribe.consumer = name_on_member(&subscribe.consumer, node);
        }
    }

    pub fn has_turns(&mut self, link: ConnectionId) -> bool {
        let mut sets = self.by_link.get(link).into_iter().flatten();
        sets.any(|&id| self.members[id].feeds().has_turn(link))
    }

    /// Gives each set's feed on the link a turn.
    pub fn fill(&mut self, link: ConnectionId, connection: &mut Connection, budget: &mut isize) {
        for &id in self.by_link.get(link).into_iter().flatten() {
            // Some of the budget is always left, so that a busy set does not starve the link's consumers.
            let sent = self.members[id].feeds().take_turn(link, connection);
            *budget = (*budget - sent as isize).max(1);
        }
    }
}
