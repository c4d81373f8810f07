//! One node's end of all its links: hands each frame to the part that it is for, and collects what to send.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Instant;

use super::access::{AccessRules, Action, Authorise};
use super::channel::{ChannelId, ChannelPort};
use super::connection::{Arrival, Change, Connections, Identity, Phase};
use super::output::{Output, Outputs};
use super::peer::{ConnectionId, Origin, Peer, StreamId};
use super::publisher::LogId;
use super::replica::ReplicaPort;
use super::router::Router;
use super::subscriber::{ConsumerId, ConsumerPort};
use super::turn::Turn;
use crate::base::buffer::{BufferPool, Chunk};
use crate::base::time::{Now, earlier};
use crate::error::LinkError;
use crate::log::{Log, MemberLog, Recall, Role};
use crate::wire::{Field, FrameHeader, FrameKind, Halt, Message, Name, SetRecord};

/// Says whether the transport vouches for a peer's name, as a certificate does, or why not.
pub(crate) type VerifyName<'a> = &'a dyn Fn(&Name) -> Result<(), String>;

pub(crate) struct Endpoint {
    connections: Connections,
    router: Router,
    buffers: Arc<BufferPool>,
    /// Each link says goodbye once it has sent what it can.
    is_leaving: bool,
    outputs: Outputs,
}

impl Endpoint {
    pub fn new(identity: Identity, authorise: Option<Authorise>, now: Instant) -> Self {
        let access = AccessRules::new(identity.node.clone(), authorise);
        let mut endpoint = Self {
            connections: Connections::new(identity, now),
            router: Router::new(access),
            buffers: Arc::default(),
            is_leaving: false,
            outputs: Outputs::default(),
        };
        endpoint.apply_changes(now);
        endpoint
    }

    pub fn connections(&self) -> &Connections {
        &self.connections
    }

    /// Opens, ends or probes connections, and lets the rest of the protocol act on that.
    pub fn change_connections<T>(
        &mut self,
        now: Instant,
        change: impl FnOnce(&mut Connections) -> T,
    ) -> T {
        let result = change(&mut self.connections);
        self.apply_changes(now);
        result
    }

    fn apply_changes(&mut self, now: Instant) {
        while let Some(change) = self.connections.poll_change() {
            let output = match change {
                Change::Up(id) => {
                    self.router.publisher.handle_link_up(id, &mut self.connections);
                    self.router.channels.handle_link_up(id, &mut self.connections);
                    self.router.replicas.handle_link_up(id, &self.connections, now);
                    let Some((origin, peer)) = self.describe(id) else { continue };
                    self.router.recalls.handle_link_up(id, &mut self.connections);
                    Output::LinkUp { id, origin, peer }
                }
                Change::Down { id, origin, peer, error } => {
                    self.router.publisher.handle_link_down(id, &error);
                    self.router.channels.handle_link_down(id);
                    self.router.replicas.handle_link_down(id, now);
                    self.router.subscriber.handle_link_down(
                        id,
                        &error,
                        &mut (&mut self.connections, now),
                    );
                    let Some(peer) = peer else { continue };
                    Output::LinkDown { id, origin, peer, error }
                }
                Change::Failed { id, origin, address, error } => {
                    Output::LinkFailed { id, origin, address, error }
                }
                Change::Silent(id) => Output::Silent(id),
                Change::Removed(id) => Output::Close(id),
            };
            self.outputs.push(output);
        }
    }

    /// `None` unless it is a link with another node, and is up.
    fn describe(&self, id: ConnectionId) -> Option<(Origin, Peer)> {
        let connection = self.connections.get(id)?;
        let peer = Peer {
            name: connection.remote_peer()?.to_string(),
            address: connection.address.clone(),
            round_trip: connection.liveness.round_trip(),
            clock_offset_us: connection.liveness.clock_offset_us(),
            unpaired_channels: self.router.channels.unpaired(id),
        };
        Some((connection.origin, peer))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop().or_else(|| {
            let event =
                self.router.publisher.poll_event().or_else(|| self.router.subscriber.poll_event());
            event.or_else(|| self.router.replicas.poll_event()).map(Output::Event)
        })
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let subscriptions =
            earlier(self.router.publisher.poll_timeout(), self.router.subscriber.poll_timeout());
        earlier(
            earlier(self.connections.poll_timeout(), self.router.replicas.poll_timeout()),
            subscriptions,
        )
    }

    pub fn handle_timeout(&mut self, now: Now) {
        self.change_connections(now.instant, |connections| connections.handle_timeout(now));
        self.router.publisher.handle_timeout(&mut self.connections, now.instant);
        self.router.subscriber.handle_timeout(&mut (&mut self.connections, now.instant));
        self.router.replicas.handle_timeout((&mut self.connections, now));
    }

    /// Call [`Self::handle_log_ready`] once at first, and whenever the log notifies the loop.
    pub fn add_log(&mut self, log: Arc<Log>, now: Instant) -> LogId {
        let producer = log.producer().clone();
        if log.role() != Role::Copy {
            self.router.subscriber.add_origin(&producer, now);
        }
        let id = self.router.publisher.add(log, &mut self.connections);
        self.router
            .publisher
            .observe(&producer, self.router.subscriber.latest_offer(&producer, &self.connections));
        id
    }

    /// Makes this node a member of a replica set, with a log that has just been added.
    pub fn add_replica(
        &mut self,
        id: LogId,
        log: Arc<MemberLog>,
        port: Arc<dyn ReplicaPort>,
        first: SetRecord,
        now: Now,
    ) {
        self.router.replicas.add(id, log, port, first, (&mut self.connections, now));
    }

    pub fn remove_log(&mut self, producer: &Name, now: Now) {
        self.router.replicas.remove(producer, (&mut self.connections, now));
        self.router.subscriber.remove_origin(producer);
        self.router.publisher.remove(producer, &mut self.connections);
    }

    pub fn add_damaged_log(&mut self, producer: Name, halt: Halt) {
        self.router.publisher.add_damaged(producer, halt, &mut self.connections);
    }

    /// Returns whether more than the log's head has changed.
    pub fn handle_log_ready(&mut self, id: LogId, now: Now) -> bool {
        let has_changed = self.router.publisher.handle_log_ready(id, &mut self.connections);
        self.router.replicas.handle_log_ready(id, has_changed, (&mut self.connections, now));
        has_changed
    }

    pub fn begin_recall(&mut self, recall: Arc<Recall>) {
        recall.observe(self.router.subscriber.latest_offer(recall.producer(), &self.connections));
        self.router.recalls.add(recall, &mut self.connections);
    }

    pub fn end_recall(&mut self, recall: &Arc<Recall>) {
        self.router.recalls.remove(recall, &mut self.connections);
    }

    /// Call [`Self::handle_consumer_ready`] once at first, and whenever the consumer notifies the loop.
    pub fn add_consumer(&mut self, port: Arc<dyn ConsumerPort>, now: Instant) -> ConsumerId {
        self.router.subscriber.add(port, &self.router.publisher, &mut (&mut self.connections, now))
    }

    /// Returns whether the consumer had anything urgent to say.
    pub fn handle_consumer_ready(&mut self, id: ConsumerId, now: Instant) -> bool {
        self.router.subscriber.handle_consumer_ready(id, &mut (&mut self.connections, now))
    }

    pub fn stop_consumers(&self) {
        self.router.subscriber.stop_all();
    }

    pub fn has_consumers(&self) -> bool {
        !self.router.subscriber.is_empty()
    }

    pub fn add_channel(&mut self, port: Arc<dyn ChannelPort>) -> ChannelId {
        self.router.channels.add(port, &mut self.connections)
    }

    pub fn remove_channel(&mut self, port: &Arc<dyn ChannelPort>) {
        self.router.channels.remove(port, &mut self.connections);
    }

    pub fn handle_channel_ready(&mut self, id: ChannelId) {
        self.router.channels.handle_channel_ready(id, &mut self.connections);
    }

    /// Ends a link unless its peer may still be linked with.
    pub fn recheck_peer(&mut self, id: ConnectionId, verify: VerifyName<'_>, now: Instant) {
        if let Some(peer) = self.connections.remote_peer(id).cloned()
            && let Err(reason) = self.check_link(&peer, verify)
        {
            self.change_connections(now, |connections| connections.say_goodbye(id, reason, now));
        }
    }

    fn check_link(&mut self, peer: &Name, verify: VerifyName<'_>) -> Result<(), String> {
        verify(peer)?;
        let verdict = self.router.access.check(Some(peer), Action::Link);
        verdict.inspect_err(|_| self.outputs.push(Output::LinkDenied))
    }

    /// Drops unfinished handshakes, and has every other link say goodbye once it has sent what it can.
    pub fn leave(&mut self, now: Instant) {
        self.is_leaving = true;
        self.change_connections(now, Connections::prepare_to_leave);
    }

    /// Where the next bytes of a connection go, unless it has ended.
    pub fn receive_buffer(&mut self, id: ConnectionId) -> Option<&mut [u8]> {
        Some(self.connections.get_mut(id)?.decoder.space(&self.buffers))
    }

    /// Handles `len` bytes that have been put in the receive buffer. Bad bytes end the link.
    pub fn handle_received(
        &mut self,
        id: ConnectionId,
        len: usize,
        verify: VerifyName<'_>,
        now: Now,
    ) {
        if let Err(error) = self.decode(id, len, verify, now) {
            self.change_connections(now.instant, |connections| connections.close(id, error));
        }
    }

    fn decode(
        &mut self,
        id: ConnectionId,
        len: usize,
        verify: VerifyName<'_>,
        now: Now,
    ) -> Result<(), LinkError> {
        let Some(connection) = self.connections.get_mut(id) else { return Ok(()) };
        if len > 0 {
            connection.liveness.handle_bytes(now.instant);
            connection.decoder.advance(len);
        }
        while let Some(connection) = self.connections.get_mut(id) {
            match connection.decoder.next()? {
                None => {
                    connection.decoder.release_buffer();
                    return connection.check_backlog();
                }
                Some(Arrival::Header(header)) => {
                    let kind = connection.check_header(&header)?;
                    if !self.router.wants_body(
                        id,
                        kind,
                        &header,
                        &mut self.connections,
                        &mut self.outputs,
                    )? {
                        self.connections
                            .get_mut(id)
                            .into_iter()
                            .for_each(|it| it.decoder.skip_body());
                    }
                }
                Some(Arrival::Body(..)) if matches!(connection.phase, Phase::Closing(_)) => {}
                Some(Arrival::Body(header, body)) => {
                    self.handle_frame(id, &header, body, verify, now)?
                }
            }
        }
        Ok(())
    }

    fn handle_frame(
        &mut self,
        id: ConnectionId,
        header: &FrameHeader,
        body: Chunk,
        verify: VerifyName<'_>,
        now: Now,
    ) -> Result<(), LinkError> {
        let stream = StreamId { connection: id, number: header.stream() };
        match header.kind() {
            Some(FrameKind::Batch) => {
                self.router.subscriber.handle_batch(stream, header, body, now.instant)
            }
            Some(FrameKind::Returned) => self.router.recalls.handle_batch(header, body),
            Some(FrameKind::Replicated) => self.router.replicas.handle_batch(
                stream,
                header,
                body,
                (&mut self.connections, now),
            ),
            _ if !header.covers(&body) => Err(LinkError::Corrupt("a message")),
            Some(FrameKind::Channel) => self.router.channels.handle_frame(id, header, &body),
            Some(FrameKind::Control) | None => {
                let malformed = |_| LinkError::Violation("it sent a malformed message");
                let message = Message::take(&mut &*body).map_err(malformed)?;
                match self.connections.get(id).and_then(|connection| connection.peer()) {
                    Some(_) => self.handle_message(id, message, now),
                    None => self.handle_first_message(id, message, verify, now),
                }
            }
        }
    }

    fn handle_message(
        &mut self,
        id: ConnectionId,
        message: Message,
        now: Now,
    ) -> Result<(), LinkError> {
        let is_heartbeat = matches!(message, Message::Heartbeat { .. });
        self.router.handle_message(id, message, &mut self.connections, &mut self.outputs, now)?;
        if is_heartbeat && let Some((_, peer)) = self.describe(id) {
            self.outputs.push(Output::PeerUpdated { id, peer });
        }
        Ok(())
    }

    fn handle_first_message(
        &mut self,
        id: ConnectionId,
        message: Message,
        verify: VerifyName<'_>,
        now: Now,
    ) -> Result<(), LinkError> {
        let hello = match message {
            Message::Hello { hello } => hello,
            Message::Goodbye { reason } => return Err(LinkError::ByPeer(reason)),
            _ => return Err(LinkError::Violation("it did not begin with a hello")),
        };
        let verdict = self.check_link(&hello.node, verify);
        self.change_connections(now.instant, |connections| match verdict {
            Ok(()) => connections.handle_hello(id, hello, now),
            Err(reason) => connections.say_goodbye(id, reason, now.instant),
        });
        Ok(())
    }

    /// The next connection that has something to send. Call [`Self::begin_turn`] if its socket is
    /// writable. If not, request another turn once it is.
    pub fn poll_transmit(&mut self) -> Option<ConnectionId> {
        self.connections.next_turn()
    }

    pub fn request_turn(&mut self, id: ConnectionId) {
        self.connections.request_turn(id);
    }

    pub fn begin_turn(&mut self, id: ConnectionId) -> Turn {
        let Some(connection) = self.connections.get_mut(id) else { return Turn::ControlOnly };
        Turn::begin(
            id,
            connection,
            &mut self.router.publisher,
            &mut self.router.channels,
            &mut self.router.replicas,
        )
    }

    /// Points `slices` at what is to be written next. Records are not copied: they lie in the log.
    pub fn unsent<'a, 's>(
        &'a self,
        id: ConnectionId,
        slices: &'s mut [IoSlice<'a>],
    ) -> &'s [IoSlice<'a>] {
        self.connections.get(id).map_or(&[], |connection| connection.encoder.gather(slices))
    }

    pub fn handle_sent(&mut self, id: ConnectionId, len: usize) {
        self.connections
            .get_mut(id)
            .into_iter()
            .for_each(|connection| connection.encoder.advance(len));
    }

    /// Call once nothing is unsent.
    pub fn end_turn(&mut self, id: ConnectionId, turn: Turn, now: Instant) {
        let Some(connection) = self.connections.get(id) else { return };
        let is_leaving = self.is_leaving && !connection.origin.is_local();
        let has_more = turn == Turn::Resumed
            || self.router.publisher.has_turns(id)
            || self.router.channels.is_held_back(id)
            || self.router.replicas.has_turns(id);
        match connection.phase {
            Phase::Closing(_) => self.outputs.push(Output::Finish(id)),
            Phase::Up(_) if is_leaving && !has_more && turn == Turn::ControlOnly => {
                let farewell = self.connections.identity().farewell();
                self.change_connections(now, |connections| {
                    connections.say_goodbye(id, farewell, now)
                });
            }
            Phase::Up(_) if is_leaving || has_more => self.connections.request_turn(id),
            Phase::Handshake | Phase::Up(_) => {}
        }
    }

    /// Gives each end of the node's link with itself a turn, if it wants one. Returns whether either did.
    pub fn run_local_link(&mut self, now: Now) -> bool {
        let ([holder, consumer], mut has_run) = (self.connections.local(), false);
        for (from, to) in [(consumer, holder), (holder, consumer)] {
            if self.connections.take_local_turn(from) {
                has_run = true;
                let turn = self.begin_turn(from);
                while let len @ 1.. = self.connections.copy_locally(from, to, &self.buffers) {
                    if let Err(error) = self.decode(to, len, &|_| Ok(()), now) {
                        self.change_connections(now.instant, |it| {
                            it.reset_local(&error, now.instant)
                        });
                    }
                }
                self.end_turn(from, turn, now.instant);
            }
        }
        has_run
    }
}
