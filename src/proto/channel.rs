//! Channels on links: pairing each with a peer's, and their credit.
//!
//! A channel that is paired on one link makes a *pipe*. The queues themselves are behind [`ChannelPort`].

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use slotmap::SecondaryMap;

use super::access::{AccessRules, Action};
use super::connection::{Connection, Connections};
use super::peer::{ConnectionId, Origin};
use crate::error::LinkError;
use crate::wire::{FrameHeader, Message, Name};

/// The most channels that a node opens, and that it lets a peer open.
pub(crate) const MAX_CHANNELS: usize = 256;
pub(crate) const MAX_MESSAGE: usize = 1 << 20;
/// The credit that each peer gets, and the most that waits to be sent to one, in [`message_cost`].
pub(crate) const CHANNEL_WINDOW: usize = 256 << 10;
/// The highest cost of one frame: a queue that was not quite full, and the largest message.
pub(crate) const MAX_CHANNEL_FRAME: usize = CHANNEL_WINDOW + message_cost(MAX_MESSAGE);

/// The memory that a message takes where it is received.
pub(crate) const fn message_cost(len: usize) -> usize {
    len + 64
}

/// A channel's stream number, which is the same on every link.
pub(crate) type ChannelId = u32;
/// Names a pipe of one channel. It is never reused.
pub(crate) type PipeId = u64;

pub(crate) struct ChannelProfile {
    pub name: Name,
    /// The name of the channels that it is paired with.
    pub partner: Name,
    pub priority: i8,
}

/// A channel's queues, as the protocol sees them.
pub(crate) trait ChannelPort: Send + Sync {
    fn profile(&self) -> &ChannelProfile;

    fn open_pipe(&self, link: ConnectionId, peer: Name) -> PipeId;

    fn close_pipe(&self, pipe: PipeId);

    /// Queues the messages in a frame's body, and returns their cost.
    fn deliver(&self, pipe: PipeId, body: &[u8]) -> Result<usize, LinkError>;

    /// The credit to grant the peer, if enough has come free.
    fn take_credit(&self, pipe: PipeId) -> Option<usize>;

    /// Hands the messages that wait to be sent to `send`, as one body, and returns their cost.
    fn drain(&self, pipe: PipeId, send: &mut dyn FnMut(&[u8])) -> usize;

    /// Shows `visit` the links that have come to have a message or credit to send.
    fn take_ready(&self, visit: &mut dyn FnMut(ConnectionId));

    fn close(&self);
}

pub(super) struct Channels {
    ports: BTreeMap<ChannelId, Arc<dyn ChannelPort>>,
    last_id: ChannelId,
    access: AccessRules,
    links: SecondaryMap<ConnectionId, PeerChannels>,
}

/// The channels that one peer has opened.
#[derive(Default)]
struct PeerChannels {
    /// Those that this node has too, the highest priority first.
    pipes: Vec<Pipe>,
    /// The others, each with the peer's stream number and the credit that it gave.
    unpaired: BTreeMap<Name, (u32, u32)>,
    /// Whether the last fill ran out of budget before every pipe had its turn.
    is_held_back: bool,
}

/// Any positive credit admits one frame, in either direction.
struct Pipe {
    port: Arc<dyn ChannelPort>,
    id: PipeId,
    our_stream: ChannelId,
    their_stream: u32,
    send_credit: i64,
    receive_credit: i64,
}

impl Channels {
    pub fn new(access: AccessRules) -> Self {
        Self { ports: BTreeMap::new(), last_id: 0, access, links: SecondaryMap::new() }
    }

    pub fn add(&mut self, port: Arc<dyn ChannelPort>, connections: &mut Connections) -> ChannelId {
        self.last_id = self.last_id.wrapping_add(1);
        self.ports.insert(self.last_id, port);
        for link in connections.select(|connection| connection.peer().is_some()) {
            self.announce(link, self.last_id, connections);
            self.pair(link, self.last_id, connections);
        }
        self.last_id
    }

    /// Sends what there is credit for, and then tells every peer.
    pub fn remove(&mut self, port: &Arc<dyn ChannelPort>, connections: &mut Connections) {
        let removed = self.ports.extract_if(.., |_, open| Arc::ptr_eq(open, port)).next();
        if let Some((stream, _)) = removed {
            for link in connections.select(|connection| is_open_on(port.profile(), connection)) {
                let pipes = self.links.get_mut(link).map(|peer| &mut peer.pipes);
                let pipe = pipes
                    .and_then(|pipes| pipes.extract_if(.., |it| it.our_stream == stream).next());
                if let Some((pipe, connection)) = pipe.zip(connections.get_mut(link))
                    && pipe.send_credit > 0
                {
                    port.drain(pipe.id, &mut |body| {
                        connection.encoder.channel(pipe.their_stream, body)
                    });
                }
                connections.send(link, &Message::Close { stream });
            }
        }
        port.close();
    }

    pub fn handle_link_up(&mut self, link: ConnectionId, connections: &mut Connections) {
        self.ports.keys().for_each(|&stream| self.announce(link, stream, connections));
    }

    pub fn handle_link_down(&mut self, link: ConnectionId) {
        for pipe in self.links.remove(link).unwrap_or_default().pipes {
            pipe.port.close_pipe(pipe.id);
        }
    }

    pub fn handle_channel_ready(&self, id: ChannelId, connections: &mut Connections) {
        if let Some(port) = self.ports.get(&id) {
            port.take_ready(&mut |link| connections.request_turn(link));
        }
    }

    fn announce(&self, link: ConnectionId, stream: ChannelId, connections: &mut Connections) {
        let (profile, Some(connection)) = (self.ports[&stream].profile(), connections.get(link))
        else {
            return;
        };
        // A peer whose own end will be denied must not take the channel for open.
        let their_end = Action::Open { channel: &profile.partner };
        if is_open_on(profile, connection)
            && self.access.check(connection.remote_peer(), their_end).is_ok()
        {
            let channel = profile.name.clone();
            connections
                .send(link, &Message::Open { stream, channel, credit: CHANNEL_WINDOW as u32 });
        }
    }

    fn pair(&mut self, link: ConnectionId, our_stream: ChannelId, connections: &Connections) {
        let port = self.ports[&our_stream].clone();
        if let Some(peer) = self.links.get_mut(link)
            && let Some(hello) = connections.get(link).and_then(Connection::peer)
            && let Some((their_stream, credit)) = peer.unpaired.remove(&port.profile().partner)
        {
            peer.pipes.push(Pipe {
                id: port.open_pipe(link, hello.node.clone()),
                port,
                our_stream,
                their_stream,
                send_credit: credit.into(),
                receive_credit: CHANNEL_WINDOW as i64,
            });
            peer.pipes.sort_by_key(|pipe| Reverse(pipe.port.profile().priority));
        }
    }

    pub fn unpaired(&self, link: ConnectionId) -> Vec<String> {
        let names = self.links.get(link).into_iter().flat_map(|peer| peer.unpaired.keys());
        names.map(Name::to_string).collect()
    }

    pub fn handle_open(
        &mut self,
        link: ConnectionId,
        stream: u32,
        channel: Name,
        credit: u32,
        connections: &Connections,
    ) -> Result<(), LinkError> {
        let Some(peer) = self.links.entry(link).map(|entry| entry.or_default()) else {
            return Ok(());
        };
        // It is said twice if a close of ours has crossed the first.
        if peer.pipes.iter().any(|pipe| pipe.their_stream == stream) {
            return Ok(());
        }
        if peer.pipes.len() + peer.unpaired.len() >= MAX_CHANNELS
            && !peer.unpaired.contains_key(&channel)
        {
            return Err(LinkError::Violation("it opened too many channels"));
        }
        let ours = self.ports.iter().find(|(_, port)| port.profile().partner == channel);
        peer.unpaired.insert(channel, (stream, credit));
        if let Some((&ours, _)) = ours {
            self.pair(link, ours, connections);
        }
        Ok(())
    }

    pub fn handle_close(&mut self, link: ConnectionId, stream: u32, connections: &mut Connections) {
        let Some(peer) = self.links.get_mut(link) else { return };
        peer.unpaired.retain(|_, &mut (theirs, _)| theirs != stream);
        if let Some(index) = peer.pipes.iter().position(|pipe| pipe.their_stream == stream) {
            let pipe = peer.pipes.remove(index);
            pipe.port.close_pipe(pipe.id);
            // The peer has forgotten our end with its own, and would need it if it opened that again.
            self.announce(link, pipe.our_stream, connections);
        }
    }

    fn find_pipe(&mut self, link: ConnectionId, test: impl Fn(&Pipe) -> bool) -> Option<&mut Pipe> {
        self.links.get_mut(link)?.pipes.iter_mut().find(|pipe| test(pipe))
    }

    pub fn handle_grant(
        &mut self,
        link: ConnectionId,
        stream: u32,
        credit: u32,
        connections: &mut Connections,
    ) {
        if let Some(pipe) = self.find_pipe(link, |pipe| pipe.their_stream == stream) {
            pipe.send_credit = pipe.send_credit.saturating_add(credit.into());
            connections.request_turn(link);
        }
    }

    /// Decides on a frame by its header, before any memory is reserved for it. One that crossed the
    /// close of its channel is not wanted.
    pub fn wants_frame(
        &mut self,
        link: ConnectionId,
        header: &FrameHeader,
    ) -> Result<bool, LinkError> {
        match self.find_pipe(link, |pipe| pipe.our_stream == header.stream()) {
            Some(pipe) if header.body_len() > MAX_CHANNEL_FRAME || pipe.receive_credit <= 0 => {
                Err(LinkError::Violation("it sent more on a channel than it had credit for"))
            }
            pipe => Ok(pipe.is_some()),
        }
    }

    pub fn handle_frame(
        &mut self,
        link: ConnectionId,
        header: &FrameHeader,
        body: &[u8],
    ) -> Result<(), LinkError> {
        if let Some(pipe) = self.find_pipe(link, |pipe| pipe.our_stream == header.stream()) {
            pipe.receive_credit -= pipe.port.deliver(pipe.id, body)? as i64;
        }
        Ok(())
    }

    /// Sends the grants of the channels with these priorities, and their messages while there is budget.
    pub fn fill(
        &mut self,
        link: ConnectionId,
        connection: &mut Connection,
        priorities: RangeInclusive<i8>,
        budget: &mut isize,
    ) {
        let (Some(peer), encoder) = (self.links.get_mut(link), &mut connection.encoder) else {
            return;
        };
        for pipe in
            peer.pipes.iter_mut().filter(|pipe| priorities.contains(&pipe.port.profile().priority))
        {
            if let Some(credit) = pipe.port.take_credit(pipe.id) {
                pipe.receive_credit += credit as i64;
                encoder.control(&Message::Grant { stream: pipe.our_stream, credit: credit as u32 });
            }
            if pipe.send_credit > 0 && *budget > 0 {
                let cost =
                    pipe.port.drain(pipe.id, &mut |body| encoder.channel(pipe.their_stream, body));
                pipe.send_credit -= cost as i64;
                *budget -= cost as isize;
            }
        }
        peer.is_held_back = *budget <= 0;
    }

    pub fn is_held_back(&self, link: ConnectionId) -> bool {
        self.links.get(link).is_some_and(|peer| peer.is_held_back)
    }
}

/// On a node's link with itself, each of two roles has one end, and a channel with one role has none.
fn is_open_on(channel: &ChannelProfile, connection: &Connection) -> bool {
    connection.peer().is_some()
        && match connection.origin {
            Origin::LocalHolder => channel.name < channel.partner,
            Origin::LocalConsumer => channel.name > channel.partner,
            Origin::Dialled(_) | Origin::Accepted | Origin::Attached(_) => true,
        }
}
