//! The loop's side of channels: pairing them with a peer's, and their credit.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::links::{Link, Links, Origin, Phase};
use crate::node::access::{Action, Authorise, permits};
use crate::node::channel::{Endpoint, MAX_CHANNELS, MAX_FRAME, PipeId, WINDOW};
use crate::node::network::LinkKey;
use crate::protocol::LinkError;
use crate::wire::{FrameHeader, Hello, Message, Name};

#[derive(Default)]
pub(super) struct Channels {
    /// By their stream numbers, which are the same on every link.
    endpoints: BTreeMap<u32, Arc<Endpoint>>,
    last_stream: u32,
    authorise: Option<Authorise>,
    links: BTreeMap<LinkKey, Pairings>,
}

/// The channels that one peer has opened.
#[derive(Default)]
struct Pairings {
    /// Those that this node has too, the highest priority first.
    pipes: Vec<Pipe>,
    /// The others, each with the peer's stream number and the credit that it gave.
    unpaired: BTreeMap<Name, (u32, u32)>,
    /// Whether the last fill ran out of room before every pipe had its turn.
    is_held_back: bool,
}

/// Any positive credit admits one frame, in either direction.
struct Pipe {
    endpoint: Arc<Endpoint>,
    id: PipeId,
    our_stream: u32,
    their_stream: u32,
    may_send: i64,
    may_receive: i64,
}

impl Channels {
    pub fn new(authorise: Option<Authorise>) -> Self {
        Self { authorise, ..Self::default() }
    }

    pub fn add(&mut self, endpoint: Arc<Endpoint>, links: &mut Links) {
        self.last_stream = self.last_stream.wrapping_add(1);
        self.endpoints.insert(self.last_stream, endpoint);
        for key in links.select(|link| link.phase == Phase::Up) {
            self.announce(key, self.last_stream, links);
            self.pair(key, self.last_stream, &links[key]);
        }
    }

    pub fn has_both_roles(&self) -> bool {
        let ours = || self.endpoints.values();
        ours().any(|one| one.name < one.partner && ours().any(|other| other.name == one.partner))
    }

    pub fn link_up(&mut self, key: LinkKey, links: &mut Links) {
        self.endpoints.keys().for_each(|&stream| self.announce(key, stream, links));
    }

    fn announce(&self, key: LinkKey, stream: u32, links: &mut Links) {
        let endpoint = &self.endpoints[&stream];
        // A peer whose own end will be denied must not take the channel for open.
        let (link, action) = (&links[key], Action::Open { channel: &endpoint.partner });
        let is_allowed = |peer: &Hello| {
            link.origin.is_local() || permits(self.authorise.as_ref(), &peer.node, action)
        };
        if is_open_on(endpoint, link) && link.session.peer.as_ref().is_some_and(is_allowed) {
            links.send(
                key,
                &Message::Open { stream, channel: endpoint.name.clone(), credit: WINDOW as u32 },
            );
        }
    }

    /// Sends what there is credit for, and then tells every peer.
    pub fn close(&mut self, endpoint: &Arc<Endpoint>, links: &mut Links) {
        let closed = self.endpoints.extract_if(.., |_, open| Arc::ptr_eq(open, endpoint)).next();
        let Some((stream, _)) = closed else { return endpoint.close() };
        for key in links.select(|link| link.phase == Phase::Up && is_open_on(endpoint, link)) {
            let pipes = &mut self.links.entry(key).or_default().pipes;
            for pipe in pipes
                .extract_if(.., |pipe| pipe.our_stream == stream)
                .filter(|pipe| pipe.may_send > 0)
            {
                endpoint.drain(pipe.id, |body| links[key].encoder.channel(pipe.their_stream, body));
            }
            links.send(key, &Message::Close { stream });
        }
        endpoint.close();
    }

    pub fn handle_close(&mut self, key: LinkKey, stream: u32, links: &mut Links) {
        let pairings = self.links.entry(key).or_default();
        pairings.unpaired.retain(|_, &mut (theirs, _)| theirs != stream);
        if let Some(index) = pairings.pipes.iter().position(|pipe| pipe.their_stream == stream) {
            let pipe = pairings.pipes.remove(index);
            pipe.endpoint.close_pipe(pipe.id);
            self.announce(key, pipe.our_stream, links);
        }
    }

    pub fn unpaired(&self, key: LinkKey) -> Vec<String> {
        let names = self.links.get(&key).into_iter().flat_map(|pairings| pairings.unpaired.keys());
        names.map(ToString::to_string).collect()
    }

    pub fn link_down(&mut self, key: LinkKey) {
        for pipe in self.links.remove(&key).unwrap_or_default().pipes {
            pipe.endpoint.close_pipe(pipe.id);
        }
    }

    pub fn handle_open(
        &mut self,
        key: LinkKey,
        stream: u32,
        channel: Name,
        credit: u32,
        links: &Links,
    ) -> Result<(), LinkError> {
        let pairings = self.links.entry(key).or_default();
        // It is said twice if a close of ours has crossed the first.
        if pairings.pipes.iter().any(|pipe| pipe.their_stream == stream) {
            return Ok(());
        }
        if pairings.pipes.len() + pairings.unpaired.len() >= MAX_CHANNELS
            && !pairings.unpaired.contains_key(&channel)
        {
            return Err(LinkError::Violation("it opened too many channels"));
        }
        let ours = self
            .endpoints
            .iter()
            .find(|(_, endpoint)| endpoint.partner == channel)
            .map(|(&ours, _)| ours);
        pairings.unpaired.insert(channel, (stream, credit));
        ours.into_iter().for_each(|ours| self.pair(key, ours, &links[key]));
        Ok(())
    }

    fn pair(&mut self, key: LinkKey, our_stream: u32, link: &Link) {
        let endpoint = self.endpoints[&our_stream].clone();
        if let (Some(pairings), Some(peer)) = (self.links.get_mut(&key), &link.session.peer)
            && let Some((their_stream, credit)) = pairings.unpaired.remove(&endpoint.partner)
        {
            let id = endpoint.open_pipe(key, peer.node.clone());
            let (may_send, may_receive) = (credit.into(), WINDOW as i64);
            pairings.pipes.push(Pipe {
                endpoint,
                id,
                our_stream,
                their_stream,
                may_send,
                may_receive,
            });
            pairings.pipes.sort_by_key(|pipe| Reverse(pipe.endpoint.priority));
        }
    }

    fn pipes_mut(&mut self, key: LinkKey) -> impl Iterator<Item = &mut Pipe> {
        self.links.get_mut(&key).into_iter().flat_map(|pairings| &mut pairings.pipes)
    }

    pub fn handle_grant(&mut self, key: LinkKey, stream: u32, credit: u32, links: &mut Links) {
        if let Some(pipe) = self.pipes_mut(key).find(|pipe| pipe.their_stream == stream) {
            pipe.may_send = pipe.may_send.saturating_add(credit.into());
            links.want_write(key);
        }
    }

    /// Decides on a frame by its header, before any memory is reserved for it. One that crossed the
    /// close of its channel is not wanted.
    pub fn wants(&self, key: LinkKey, header: &FrameHeader) -> Result<bool, LinkError> {
        let mut pipes = self.links.get(&key).into_iter().flat_map(|pairings| &pairings.pipes);
        match pipes.find(|pipe| pipe.our_stream == header.stream()) {
            Some(pipe) if header.body_len() > MAX_FRAME || pipe.may_receive <= 0 => {
                Err(LinkError::Violation("it sent more on a channel than it had credit for"))
            }
            pipe => Ok(pipe.is_some()),
        }
    }

    pub fn handle_frame(
        &mut self,
        key: LinkKey,
        header: &FrameHeader,
        body: &[u8],
    ) -> Result<(), LinkError> {
        if let Some(pipe) = self.pipes_mut(key).find(|pipe| pipe.our_stream == header.stream()) {
            pipe.may_receive -= pipe.endpoint.deliver(pipe.id, body)? as i64;
        }
        Ok(())
    }

    /// Sends the grants of the channels with these priorities, and their messages while there is room.
    pub fn fill(
        &mut self,
        key: LinkKey,
        link: &mut Link,
        priorities: RangeInclusive<i8>,
        room: &mut isize,
    ) {
        let Some(pairings) = self.links.get_mut(&key) else { return };
        for pipe in
            pairings.pipes.iter_mut().filter(|pipe| priorities.contains(&pipe.endpoint.priority))
        {
            if let Some(credit) = pipe.endpoint.take_credit(pipe.id) {
                pipe.may_receive += credit as i64;
                link.encoder
                    .control(&Message::Grant { stream: pipe.our_stream, credit: credit as u32 });
            }
            if pipe.may_send > 0 && *room > 0 {
                let cost = pipe
                    .endpoint
                    .drain(pipe.id, |body| link.encoder.channel(pipe.their_stream, body));
                pipe.may_send -= cost as i64;
                *room -= cost as isize;
            }
        }
        pairings.is_held_back = *room <= 0;
    }

    pub fn is_held_back(&self, key: LinkKey) -> bool {
        self.links.get(&key).is_some_and(|pairings| pairings.is_held_back)
    }
}

/// On a node's link with itself, each of two roles has one end.
fn is_open_on(endpoint: &Endpoint, link: &Link) -> bool {
    match link.origin {
        Origin::LocalHolder => endpoint.name < endpoint.partner,
        Origin::LocalConsumer => endpoint.name > endpoint.partner,
        _ => true,
    }
}
