//! All of a node's connections: how they begin, are kept alive and end, and their turns at sending.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{IoSlice, Write};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;
use smallvec::SmallVec;

use super::handshake::Identity;
use super::link::{Connection, Phase};
use crate::base::buffer::BufferPool;
use crate::base::time::{Now, earlier};
use crate::base::timers::Timers;
use crate::error::LinkError;
use crate::proto::peer::{ConnectionId, Origin};
use crate::wire::{Heartbeat, Hello, Message, Name};

/// How long a connection that is closing gets for its last bytes.
const LINGER: Duration = Duration::from_millis(250);
/// The most callers whose handshakes are unfinished.
const MAX_HANDSHAKES: usize = 512;
/// With more links than this, broadcasts are gathered and written together, at most once in
/// [`BROADCAST_GAP_PER_LINK`] for each link. Otherwise each producer that joins a relay would cost a
/// system call for every other.
const MAX_PROMPT_BROADCAST: usize = 32;
const BROADCAST_GAP_PER_LINK: Duration = Duration::from_micros(200);

/// What the other parts of the protocol, and the runtime, have to act on.
pub(crate) enum Change {
    Up(ConnectionId),
    /// A link that was up has ended. `peer` is `None` for the node's link with itself.
    Down {
        id: ConnectionId,
        origin: Origin,
        peer: Option<Name>,
        error: LinkError,
    },
    /// A link has ended before it was up.
    Failed {
        id: ConnectionId,
        origin: Origin,
        address: String,
        error: LinkError,
    },
    /// Its time for a sign of life has run out.
    Silent(ConnectionId),
    Removed(ConnectionId),
}

pub(crate) struct Connections {
    identity: Identity,
    all: SlotMap<ConnectionId, Connection>,
    /// The holder's and the consumer's end of the node's link with itself.
    local: [ConnectionId; 2],
    by_peer: BTreeMap<Name, SmallVec<[ConnectionId; 1]>>,
    /// The accepted connections that are not up, oldest first.
    evictable: BTreeSet<(Instant, ConnectionId)>,
    /// Those with a socket that wait for a turn at sending.
    send_queue: VecDeque<ConnectionId>,
    timers: Timers<ConnectionId>,
    started_at: Instant,
    has_gathered_broadcast: bool,
    next_broadcast: Instant,
    changes: VecDeque<Change>,
}

impl Connections {
    pub fn new(identity: Identity, now: Instant) -> Self {
        let mut connections = Self {
            identity,
            all: SlotMap::with_key(),
            local: Default::default(),
            by_peer: BTreeMap::new(),
            evictable: BTreeSet::new(),
            send_queue: VecDeque::new(),
            timers: Timers::default(),
            started_at: now,
            has_gathered_broadcast: false,
            next_broadcast: now,
            changes: VecDeque::new(),
        };
        connections.open_local(now);
        connections
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.all.get_mut(id)
    }

    pub fn local(&self) -> [ConnectionId; 2] {
        self.local
    }

    pub fn is_local(&self, id: ConnectionId) -> bool {
        self.local.contains(&id)
    }

    pub fn remote_peer(&self, id: ConnectionId) -> Option<&Name> {
        self.get(id)?.remote_peer()
    }

    /// How many have a socket.
    pub fn remote_count(&self) -> usize {
        self.all.len() - self.local.len()
    }

    pub fn select(&self, test: impl Fn(&Connection) -> bool) -> Vec<ConnectionId> {
        self.all.iter().filter(|(_, connection)| test(connection)).map(|(id, _)| id).collect()
    }

    pub fn linked_with(&self, peer: &str) -> SmallVec<[ConnectionId; 1]> {
        self.by_peer.get(peer).cloned().unwrap_or_default()
    }

    pub fn poll_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// The link with itself needs neither a handshake nor heartbeats.
    fn open_local(&mut self, now: Instant) {
        self.local = [Origin::LocalHolder, Origin::LocalConsumer].map(|origin| {
            let mut connection =
                Connection::new(origin, "itself".into(), self.identity.timeout, now);
            connection.phase = Phase::Up(self.identity.hello(0));
            self.all.insert(connection)
        });
        self.changes.extend(self.local.map(Change::Up));
    }

    /// Replaces the link with itself, as a dialler would a link that has failed.
    pub fn reset_local(&mut self, error: &LinkError, now: Instant) {
        self.local.into_iter().for_each(|id| self.close(id, error.clone()));
        self.open_local(now);
    }

    pub fn open(&mut self, origin: Origin, address: String, now: Instant) -> ConnectionId {
        let id = self.all.insert(Connection::new(origin, address, self.identity.timeout, now));
        match origin {
            Origin::Accepted => _ = self.evictable.insert((now, id)),
            Origin::Dialled(dial) => self.send_hello(id, dial),
            _ => self.send_hello(id, 0),
        }
        self.arm_timer(id);
        id
    }

    fn send_hello(&mut self, id: ConnectionId, dial: u32) {
        self.send(id, &Message::Hello { hello: self.identity.hello(dial) });
    }

    /// Returns whether a caller can be accepted. The oldest unfinished handshake makes way if need be, so
    /// that callers who never finish cannot keep out one who would.
    pub fn make_room(&mut self, max_links: usize) -> bool {
        if (self.evictable.len() >= MAX_HANDSHAKES || self.remote_count() >= max_links)
            && let Some(&(_, oldest)) = self.evictable.first()
        {
            let reason = "its handshake was unfinished, and others were waiting";
            self.close(oldest, LinkError::ByUs(reason.into()));
        }
        self.remote_count() < max_links
    }

    /// Brings the link up, or refuses it. The peer's right to its name must have been checked.
    pub fn handle_hello(&mut self, id: ConnectionId, hello: Hello, now: Now) {
        let verdict = self.identity.check_peer(&hello).and_then(|()| self.displace(&hello, now));
        if let Err(reason) = verdict {
            return self.say_goodbye(id, reason, now.instant);
        }
        if self.all[id].origin == Origin::Accepted {
            self.send_hello(id, 0);
        }
        self.by_peer.entry(hello.node.clone()).or_default().push(id);
        let connection = &mut self.all[id];
        self.evictable.remove(&(connection.opened_at, id));
        let heartbeat =
            connection.liveness.start(Duration::from_millis(hello.timeout_ms.into()), now);
        connection.phase = Phase::Up(hello);
        self.send(id, &Message::Heartbeat { heartbeat });
        self.arm_timer(id);
        self.changes.push_back(Change::Up(id));
    }

    /// Deals with older links under a new peer's name.
    ///
    /// A node that redials knows that its old link is dead. Another node with that name may be a
    /// restart or an impostor, so the old link keeps its place for as long as it answers.
    fn displace(&mut self, hello: &Hello, now: Now) -> Result<(), String> {
        let mut verdict = Ok(());
        for id in self.linked_with(&hello.node) {
            let Some(old) = self.all[id].peer() else { continue };
            if old.instance != hello.instance {
                self.probe(id, now);
                verdict = Err(format!(
                    "node {:?} is already linked with a node called {:?}: give each node its own name, \
                     or wait for the old link to be found dead",
                    self.identity.node, hello.node
                ));
            } else if old.dial == hello.dial && hello.dial != 0 {
                self.close(id, LinkError::ByUs("a new link from the same peer replaces it".into()));
            }
        }
        verdict
    }

    pub fn handle_heartbeat(&mut self, id: ConnectionId, heartbeat: Heartbeat, now: Now) {
        if let Some(heartbeat) = self.all[id].liveness.handle_heartbeat(heartbeat, now) {
            self.send(id, &Message::Heartbeat { heartbeat });
        }
    }

    /// Finds out soon whether a link is alive, because another claims its place.
    pub fn probe(&mut self, id: ConnectionId, now: Now) {
        let remote = self.all.get_mut(id).filter(|connection| connection.remote_peer().is_some());
        if let Some(heartbeat) = remote.and_then(|connection| connection.liveness.probe(now)) {
            self.send(id, &Message::Heartbeat { heartbeat });
            self.arm_timer(id);
        }
    }

    fn arm_timer(&mut self, id: ConnectionId) {
        let Some(connection) = self.all.get(id) else { return };
        let due = match connection.phase {
            Phase::Handshake | Phase::Up(_) => connection.liveness.poll_timeout(self.started_at),
            Phase::Closing(until) => until,
        };
        self.timers.expire_by(id, due);
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        earlier(self.timers.next(), self.has_gathered_broadcast.then_some(self.next_broadcast))
    }

    pub fn handle_timeout(&mut self, now: Now) {
        while let Some(id) = self.timers.pop_expired(now.instant) {
            let connection = &self.all[id];
            match connection.phase {
                Phase::Closing(until) if now.instant >= until => self.remove(id),
                Phase::Closing(_) => self.arm_timer(id),
                _ if connection.liveness.check_alive(now.instant).is_err() => {
                    self.changes.push_back(Change::Silent(id));
                }
                _ => self.keep_alive(id, now),
            }
        }
        if self.has_gathered_broadcast && now.instant >= self.next_broadcast {
            self.has_gathered_broadcast = false;
            self.next_broadcast = now.instant + BROADCAST_GAP_PER_LINK * self.all.len() as u32;
            let waiting = self.select(|connection| !connection.encoder.is_empty());
            waiting.into_iter().for_each(|id| self.request_turn(id));
        }
    }

    /// Ends a connection that is silent or does not read. Otherwise sends any heartbeat that is due.
    pub fn keep_alive(&mut self, id: ConnectionId, now: Now) {
        let Some(connection) = self.all.get_mut(id) else { return };
        if !matches!(connection.phase, Phase::Closing(_)) {
            let health = connection.liveness.check_alive(now.instant);
            match health.and_then(|()| connection.check_backlog()) {
                Err(error) => return self.close(id, error),
                Ok(()) => {
                    if let Some(heartbeat) = connection.liveness.poll_heartbeat(now) {
                        self.send(id, &Message::Heartbeat { heartbeat });
                    }
                }
            }
        }
        self.arm_timer(id);
    }

    /// Ends a link in good order, telling the peer why.
    pub fn say_goodbye(&mut self, id: ConnectionId, reason: String, now: Instant) {
        if self.get(id).is_some_and(|connection| !matches!(connection.phase, Phase::Closing(_))) {
            self.send(id, &Message::Goodbye { reason: reason.clone() });
            self.take_down(id, LinkError::ByUs(reason), now + LINGER);
            if self.all[id].origin == Origin::Accepted {
                self.evictable.insert((self.all[id].opened_at, id));
            }
            self.arm_timer(id);
        }
    }

    /// Ends a link at once.
    pub fn close(&mut self, id: ConnectionId, error: LinkError) {
        if self.all.contains_key(id) {
            self.take_down(id, error, self.started_at);
            self.remove(id);
        }
    }

    fn take_down(&mut self, id: ConnectionId, error: LinkError, linger_until: Instant) {
        let connection = &mut self.all[id];
        let origin = connection.origin;
        match mem::replace(&mut connection.phase, Phase::Closing(linger_until)) {
            Phase::Up(Hello { node, .. }) => {
                if let Some(links) = self.by_peer.get_mut(&node) {
                    links.retain(|other| *other != id);
                    if links.is_empty() {
                        self.by_peer.remove(&node);
                    }
                }
                let peer = (!origin.is_local()).then_some(node);
                self.changes.push_back(Change::Down { id, origin, peer, error });
            }
            Phase::Handshake => {
                let address = connection.address.clone();
                self.changes.push_back(Change::Failed { id, origin, address, error });
            }
            Phase::Closing(_) => {}
        }
    }

    /// Drops unfinished handshakes, and gives every other link a turn in which it can say goodbye.
    pub fn prepare_to_leave(&mut self) {
        let unfinished = self.select(|connection| matches!(connection.phase, Phase::Handshake));
        unfinished.into_iter().for_each(|id| self.remove(id));
        let others = self.select(|connection| !connection.origin.is_local());
        others.into_iter().for_each(|id| self.request_turn(id));
    }

    /// Ends every link with another node at once, as this one shuts down.
    pub fn close_all(&mut self) {
        let error = LinkError::ByUs(self.identity.farewell());
        let remote = self.select(|connection| !connection.origin.is_local());
        remote.into_iter().for_each(|id| self.close(id, error.clone()));
    }

    /// Drops a connection that is not up, and reports no error.
    pub fn remove(&mut self, id: ConnectionId) {
        if let Some(connection) = self.all.remove(id) {
            self.evictable.remove(&(connection.opened_at, id));
            self.timers.cancel(id);
            self.changes.push_back(Change::Removed(id));
        }
    }

    /// A connection that is closing has said its last word, so the message is dropped.
    pub fn send(&mut self, id: ConnectionId, message: &Message) {
        if let Some(connection) = self.all.get_mut(id)
            && !matches!(connection.phase, Phase::Closing(_))
        {
            connection.encoder.control(message);
            self.request_turn(id);
        }
    }

    /// Sends a message on every link that is up and passes `test`. With many links it may wait a little,
    /// but never falls behind a later message.
    pub fn broadcast(&mut self, message: &Message, test: impl Fn(Origin) -> bool) {
        let is_prompt = self.all.len() <= MAX_PROMPT_BROADCAST;
        for id in self.select(|connection| connection.peer().is_some() && test(connection.origin)) {
            self.all[id].encoder.control(message);
            if is_prompt || self.is_local(id) {
                self.request_turn(id);
            }
        }
        self.has_gathered_broadcast |= !is_prompt;
    }

    pub fn return_leases(&mut self) {
        self.all.values_mut().for_each(Connection::return_leases);
    }

    pub fn request_turn(&mut self, id: ConnectionId) {
        if let Some(connection) = self.all.get_mut(id)
            && !mem::replace(&mut connection.is_queued, true)
            && !connection.origin.is_local()
        {
            self.send_queue.push_back(id);
        }
    }

    pub fn has_local_turn(&self) -> bool {
        self.local.iter().any(|&id| self.all[id].is_queued)
    }

    /// Returns whether this end of the link with itself was waiting for a turn.
    pub fn take_local_turn(&mut self, id: ConnectionId) -> bool {
        self.all.get_mut(id).is_some_and(|connection| mem::take(&mut connection.is_queued))
    }

    /// Moves unsent bytes from one end of the link with itself to the other's receive buffer. Returns how many.
    pub fn copy_locally(
        &mut self,
        from: ConnectionId,
        to: ConnectionId,
        buffers: &Arc<BufferPool>,
    ) -> usize {
        let ends = self.all.get_disjoint_mut([from, to]);
        let Some([from, to]) = ends.filter(|[from, _]| !from.encoder.is_empty()) else { return 0 };
        let mut space = to.decoder.space(buffers);
        let len = space.write_vectored(from.encoder.gather(&mut [IoSlice::new(&[]); 32]));
        len.inspect(|&len| from.encoder.advance(len)).expect("a slice can be written")
    }

    /// How many connections with a socket wait for a turn.
    pub fn queued(&self) -> usize {
        self.send_queue.len()
    }

    /// The next of those. It may have ended since.
    pub fn next_turn(&mut self) -> Option<ConnectionId> {
        let id = self.send_queue.pop_front()?;
        self.all.get_mut(id).into_iter().for_each(|connection| connection.is_queued = false);
        Some(id)
    }
}
