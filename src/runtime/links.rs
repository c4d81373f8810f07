//! The sockets of a node's links: making them, and moving bytes between them and the protocol.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SecondaryMap;

use super::dialers::Dialers;
use super::polled::PolledLinks;
use super::state::NodeState;
use crate::base::time::{Now, earlier};
use crate::error::LinkError;
use crate::event::Event;
use crate::proto::{ConnectionId, Endpoint, Origin, Output, Side};
use crate::transport::{Network, Readiness, Socket, check_name_of_user, turn_away};
use crate::wire::{MAX_BATCH, Name};

/// The most that one link reads in a step, and the most callers that are accepted in one.
const READ_BUDGET: usize = MAX_BATCH / 2;
const ACCEPT_BUDGET: usize = 64;
/// After so many reads in a row from one link, the next input is expected there too.
const HOT_STREAK: u8 = 4;
/// The pause after an accept has failed, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A caller that keeps failing is logged once in this time, and so are at most so many in all.
const LOG_GAP: Duration = Duration::from_secs(60);
const MAX_LOGGED: usize = 256;

pub(super) struct Links {
    network: Box<dyn Network>,
    sockets: SecondaryMap<ConnectionId, OpenSocket>,
    /// Those that wait for a turn at reading.
    read_queue: VecDeque<ConnectionId>,
    /// The link that last had input, and how many reads in a row have found input there.
    streak: Option<(ConnectionId, u8)>,
    polled: PolledLinks,
    dialers: Dialers,
    max_links: usize,
    may_accept: bool,
    accept_again_at: Option<Instant>,
    /// When each (host, error) was last logged, to rate-limit the log. A caller's port changes with each try.
    logged_at: BTreeMap<(String, String), Instant>,
    state: Arc<NodeState>,
}

struct OpenSocket {
    socket: Box<dyn Socket>,
    is_queued: bool,
    is_writable: bool,
    has_hung_up: bool,
    /// Why a write failed. The link ends once what the peer had sent has been read.
    write_error: Option<LinkError>,
}

impl Links {
    pub fn new(
        network: Box<dyn Network>,
        dialers: Dialers,
        max_links: usize,
        state: Arc<NodeState>,
    ) -> Self {
        Self {
            network,
            sockets: SecondaryMap::new(),
            read_queue: VecDeque::new(),
            streak: None,
            polled: PolledLinks::default(),
            dialers,
            max_links,
            may_accept: false,
            accept_again_at: None,
            logged_at: BTreeMap::new(),
            state,
        }
    }

    pub fn dialers(&mut self) -> &mut Dialers {
        &mut self.dialers
    }

    pub fn stop_connecting(&mut self) {
        self.network.stop_listening();
        self.dialers.clear();
    }

    pub fn has_input(&self) -> bool {
        self.may_accept || !self.read_queue.is_empty() || self.polled.any(|id| self.is_ready(id))
    }

    fn is_ready(&self, id: ConnectionId) -> bool {
        self.sockets.get(id).is_some_and(|open| open.socket.has_input())
    }

    /// Whether [`Self::has_input`] finds all that the links wait for, with no help from the poller.
    pub fn are_all_polled(&self) -> bool {
        let awaits_room = |id| self.sockets.get(id).is_some_and(|open| !open.is_writable);
        !self.sockets.is_empty()
            && self.polled.len() == self.sockets.len()
            && !self.polled.any(awaits_room)
    }

    /// Has every link's input end a sleep.
    pub fn end_polling(&mut self) {
        for id in mem::take(&mut self.polled).to_list() {
            self.sockets.get_mut(id).into_iter().for_each(|open| open.socket.end_polling());
            self.queue_read_if_ready(id);
        }
    }

    fn queue_read_if_ready(&mut self, id: ConnectionId) {
        if self.is_ready(id) {
            self.queue_read(id);
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        earlier(self.dialers.poll_timeout(), self.accept_again_at)
    }

    pub fn handle_timeout(&mut self, endpoint: &mut Endpoint, now: Now) {
        self.may_accept |= self.accept_again_at.take_if(|&mut at| now.instant >= at).is_some();
        while let Some(dial) = self.dialers.poll_dial(now.instant) {
            let socket = self.network.connect(&dial.target);
            self.open(socket, Origin::Dialled(dial.number), dial.address, endpoint, now);
        }
    }

    /// Notes that a listener is ready.
    pub fn handle_caller(&mut self) {
        self.may_accept = true;
    }

    pub fn handle_readiness(
        &mut self,
        id: ConnectionId,
        readiness: Readiness,
        endpoint: &mut Endpoint,
    ) {
        let Some(open) = self.sockets.get_mut(id) else { return };
        open.has_hung_up |= readiness.hung_up;
        if readiness.writable && !open.is_writable && open.write_error.is_none() {
            open.is_writable = true;
            endpoint.request_turn(id);
        }
        if readiness.readable || readiness.hung_up {
            open.socket.note_readable();
            self.queue_read(id);
        }
    }

    fn queue_read(&mut self, id: ConnectionId) {
        if self.sockets.get_mut(id).is_some_and(|open| !mem::replace(&mut open.is_queued, true)) {
            self.read_queue.push_back(id);
        }
    }

    pub fn attach(&mut self, stream: TcpStream, side: Side, endpoint: &mut Endpoint, now: Now) {
        let address = stream
            .peer_addr()
            .map_or_else(|_| "an attached stream".into(), |from| from.to_string());
        let socket = self.network.adopt(stream);
        self.open(socket, Origin::Attached(side), address, endpoint, now);
    }

    fn accept(&mut self, endpoint: &mut Endpoint, now: Now) {
        for _ in 0..ACCEPT_BUDGET {
            match self.network.accept() {
                // Only an empty backlog shows that the trouble is over.
                Ok(None) => {
                    self.state.context.events().health().accept_error = None;
                    return;
                }
                Ok(Some((socket, from))) => self.admit(socket, from, endpoint, now),
                Err(error) => {
                    self.state.context.events().health().accept_error = Some(error.to_string());
                    self.accept_again_at = Some(now.instant + ACCEPT_PAUSE);
                    return self.handle_failure(
                        Origin::Accepted,
                        "a caller".into(),
                        error.into(),
                        now,
                    );
                }
            }
        }
        self.may_accept = true;
    }

    fn admit(
        &mut self,
        mut socket: Box<dyn Socket>,
        address: String,
        endpoint: &mut Endpoint,
        now: Now,
    ) {
        if endpoint
            .change_connections(now.instant, |connections| connections.make_room(self.max_links))
        {
            return self.open(Ok(socket), Origin::Accepted, address, endpoint, now);
        }
        let reason = format!(
            "node {:?} has its limit of {} links: raise that, or dial another",
            endpoint.connections().identity().node,
            self.max_links
        );
        turn_away(&mut *socket, &reason);
        self.handle_failure(Origin::Accepted, address, LinkError::ByUs(reason), now);
    }

    fn open(
        &mut self,
        socket: io::Result<Box<dyn Socket>>,
        origin: Origin,
        address: String,
        endpoint: &mut Endpoint,
        now: Now,
    ) {
        // The new connection may take the slot of one that has ended, whose socket must go first.
        self.handle_outputs(endpoint, now);
        let secured =
            socket.and_then(|socket| match self.state.tls.lock().as_ref().zip(origin.side()) {
                Some((tls, side)) if socket.user().is_none() => tls.secure(socket, side),
                _ => Ok(socket),
            });
        let mut socket = match secured {
            Ok(socket) => socket,
            Err(error) => return self.handle_failure(origin, address, error.into(), now),
        };
        endpoint.change_connections(now.instant, |connections| {
            let id = connections.open(origin, address, now.instant);
            socket.watch(id).unwrap_or_else(|error| connections.close(id, error.into()));
            let open = OpenSocket {
                socket,
                is_queued: false,
                is_writable: false,
                has_hung_up: false,
                write_error: None,
            };
            self.sockets.insert(id, open);
        });
    }

    fn handle_failure(&mut self, origin: Origin, address: String, error: LinkError, now: Now) {
        if let Origin::Dialled(dial) = origin {
            return self.dialers.handle_failure(dial, error, now.instant);
        }
        self.logged_at.retain(|_, &mut at| now.instant < at + LOG_GAP);
        let host = address.rsplit_once(':').map_or(&*address, |(host, _)| host);
        let key = (host.to_owned(), error.dedup_key());
        if self.logged_at.len() < MAX_LOGGED && !self.logged_at.contains_key(&key) {
            self.logged_at.insert(key, now.instant);
            self.state.context.events().emit(Event::LinkFailed { address, error });
        }
    }

    /// Ends the links of peers whose certificates are trusted no longer.
    pub fn recheck_peers(&mut self, endpoint: &mut Endpoint, now: Instant) {
        for (id, open) in &self.sockets {
            endpoint.recheck_peer(id, &|name| verify_name(&self.state, &*open.socket, name), now);
        }
    }

    /// Accepts callers, and gives each link that has input one turn. Returns whether any had.
    pub fn read_all(&mut self, endpoint: &mut Endpoint, now: Now) -> bool {
        if mem::take(&mut self.may_accept) {
            self.accept(endpoint, now);
        }
        self.polled.to_list().into_iter().for_each(|id| self.queue_read_if_ready(id));
        let queued = self.read_queue.len();
        for _ in 0..queued {
            let Some(id) = self.read_queue.pop_front() else { break };
            self.sockets.get_mut(id).into_iter().for_each(|open| open.is_queued = false);
            self.read(id, endpoint, now);
            self.handle_outputs(endpoint, now);
        }
        queued > 0
    }

    /// Reads the link that all recent input has come from, if there is one, without waiting to hear that
    /// it is ready. That saves a spinning loop a system call. Returns whether anything happened.
    pub fn read_hot_link(&mut self, endpoint: &mut Endpoint, now: Now) -> bool {
        let Some((id, HOT_STREAK..)) = self.streak else { return false };
        !self.polled.contains(id) && self.read(id, endpoint, now)
    }

    /// Returns whether there were bytes, or the link has ended.
    fn read(&mut self, id: ConnectionId, endpoint: &mut Endpoint, now: Now) -> bool {
        match self.try_read(id, endpoint, now) {
            Ok(0) => return endpoint.connections().get(id).is_none(),
            Ok(_) => {
                let before = self.streak.filter(|&(last, _)| last == id).map_or(0, |(_, len)| len);
                self.streak = Some((id, before.saturating_add(1)));
                self.polled.add_if(id, || {
                    self.sockets.get_mut(id).is_some_and(|open| open.socket.begin_polling())
                });
            }
            Err(error) => {
                self.streak = None;
                endpoint.change_connections(now.instant, |connections| connections.close(id, error))
            }
        }
        true
    }

    /// Returns the number of bytes.
    fn try_read(
        &mut self,
        id: ConnectionId,
        endpoint: &mut Endpoint,
        now: Now,
    ) -> Result<usize, LinkError> {
        let mut total = 0;
        while total < READ_BUDGET {
            let (Some(open), Some(buffer)) =
                (self.sockets.get_mut(id), endpoint.receive_buffer(id))
            else {
                return Ok(total);
            };
            let room = buffer.len();
            let len = match open.socket.read(buffer) {
                Ok(0) => return Err(open.write_error.take().unwrap_or(LinkError::Closed)),
                Ok(len) => len,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                Err(error) => return Err(error.into()),
            };
            self.state.context.events().traffic().received.add(len);
            endpoint.handle_received(
                id,
                len,
                &|name| verify_name(&self.state, &*open.socket, name),
                now,
            );
            if len == 0 {
                return open.write_error.take().map_or(Ok(total), Err);
            }
            total += len;
            // A short read has taken all there is, except perhaps the end of the stream.
            if len < room && !open.has_hung_up {
                return Ok(total);
            }
        }
        self.queue_read(id);
        Ok(total)
    }

    /// Gives each link that has something to send one turn.
    pub fn write_all(&mut self, endpoint: &mut Endpoint, now: Now) {
        for _ in 0..endpoint.connections().queued() {
            let Some(id) = endpoint.poll_transmit() else { break };
            let Some(open) = self.sockets.get_mut(id).filter(|open| open.is_writable) else {
                continue;
            };
            let (turn, mut sent) = (endpoint.begin_turn(id), 0);
            let outcome = write(&mut *open.socket, id, endpoint, &mut sent);
            self.state.context.events().traffic().sent.add(sent);
            open.is_writable = outcome.is_ok();
            match outcome {
                Ok(()) => endpoint.end_turn(id, turn, now.instant),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    open.write_error = Some(error.into());
                    open.has_hung_up = true;
                    self.queue_read(id);
                }
            }
        }
    }

    /// Acts on all that the protocol has to say.
    pub fn handle_outputs(&mut self, endpoint: &mut Endpoint, now: Now) {
        while let Some(output) = endpoint.poll_output() {
            self.handle_output(output, endpoint, now);
        }
    }

    fn handle_output(&mut self, output: Output, endpoint: &mut Endpoint, now: Now) {
        let events = self.state.context.events();
        match output {
            Output::Event(event) => events.emit(event),
            Output::LinkUp { id, origin, peer } => {
                if let Origin::Dialled(dial) = origin {
                    self.dialers.note_reached(dial);
                }
                let event =
                    Event::LinkUp { peer: peer.name.clone(), address: peer.address.clone() };
                events.health().peers.insert(id, peer);
                events.emit(event);
            }
            Output::PeerUpdated { id, peer } => {
                events.health().peers.insert(id, peer);
                self.sockets.get_mut(id).into_iter().for_each(|open| open.socket.release_buffers());
            }
            Output::LinkDown { id, origin, peer, error } => {
                if let Origin::Dialled(dial) = origin {
                    self.dialers.handle_link_down(dial, &error, now.instant);
                }
                events.health().peers.remove(&id);
                events.emit(Event::LinkDown { peer: peer.to_string(), error });
            }
            Output::LinkFailed { id, origin, address, error } => {
                if let (LinkError::Tls(_), None, Some(open)) =
                    (&error, &*self.state.tls.lock(), self.sockets.get_mut(id))
                {
                    turn_away(
                        &mut *open.socket,
                        "this port speaks plaintext: give both nodes certificates",
                    );
                }
                self.handle_failure(origin, address, error, now);
            }
            Output::LinkDenied => events.health().counters.denials += 1,
            Output::Silent(id) => {
                self.read(id, endpoint, now);
                endpoint
                    .change_connections(now.instant, |connections| connections.keep_alive(id, now));
            }
            Output::Finish(id) => {
                self.sockets.get_mut(id).into_iter().for_each(|open| open.socket.finish())
            }
            Output::Close(id) => {
                self.sockets.remove(id);
                self.polled.remove(id);
            }
        }
    }
}

/// A peer's name is its own word, unless the node has TLS, or has rules and knows the peer's user.
fn verify_name(state: &NodeState, socket: &dyn Socket, name: &Name) -> Result<(), String> {
    let tls = state.tls.lock().clone();
    match (socket.user(), tls) {
        (Some(user), tls) if tls.is_some() || state.has_rules => check_name_of_user(user, name),
        (_, Some(tls)) => tls.check_peer(socket.certificates(), name),
        (_, None) => Ok(()),
    }
}

/// Writes until nothing is unsent, and counts the bytes in `sent`.
fn write(
    socket: &mut dyn Socket,
    id: ConnectionId,
    endpoint: &mut Endpoint,
    sent: &mut usize,
) -> io::Result<()> {
    loop {
        let outcome = match endpoint.unsent(id, &mut [IoSlice::new(&[]); 32]) {
            [] => socket.flush().map(|()| None),
            slices => socket.write(slices).map(Some),
        };
        match outcome {
            Ok(None) => return Ok(()),
            Ok(Some(len)) => {
                *sent += len;
                endpoint.handle_sent(id, len);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
