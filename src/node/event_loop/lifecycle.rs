//! How links begin, are kept alive, and end.

use std::io;
use std::time::Duration;

use super::links::{Origin, Phase};
use super::{LINGER, Life, Loop};
use crate::base::time::Now;
use crate::event::Event;
use crate::home::Home;
use crate::node::Peer;
use crate::node::network::{LinkKey, Socket, turn_away};
use crate::protocol::{LinkError, Session};
use crate::wire::{Hello, Message};

/// The least time between two looks at every link's timers.
const SWEEP_GAP: Duration = Duration::from_millis(4);
/// The pause after an accept has failed, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The most callers whose handshakes are unfinished.
const MAX_HANDSHAKES: usize = 512;

impl Loop {
    pub(super) fn accept(&mut self, now: Now) {
        const PER_TURN: usize = 64;
        for _ in 0..PER_TURN {
            let accepted = self.network.accept();
            self.membership.events().health().accept_error =
                accepted.as_ref().err().map(ToString::to_string);
            match accepted {
                Ok(None) => return,
                Ok(Some((socket, from))) => {
                    self.open(Ok(socket), Origin::Accepted, from.to_string(), now)
                }
                Err(error) => {
                    self.failed(Origin::Accepted, "a caller".into(), error.into(), now);
                    return self.sweep_by(now.instant + ACCEPT_PAUSE);
                }
            }
        }
        self.may_accept = true;
    }

    pub(super) fn open(
        &mut self,
        socket: io::Result<Box<dyn Socket>>,
        origin: Origin,
        address: String,
        now: Now,
    ) {
        if origin == Origin::Accepted {
            self.limit_handshakes(now);
        }
        let (identity, max_links) = (&self.settings.identity, self.settings.max_links);
        if origin == Origin::Accepted && self.links.len() >= max_links {
            let reason = format!(
                "node {:?} has its limit of {max_links} links: raise that, or dial another",
                identity.node
            );
            socket.into_iter().for_each(|mut socket| turn_away(&mut *socket, &reason));
            return self.failed(origin, address, LinkError::ByUs(reason), now);
        }
        let socket = match self.membership.tls().as_ref().zip(origin.side()) {
            Some((tls, side)) => socket.and_then(|socket| tls.secure(socket, side)),
            None => socket,
        };
        let session = Session::new(identity.timeout, now.instant);
        let deadline = session.deadline();
        match socket.and_then(|socket| self.links.open(socket, origin, address.clone(), session)) {
            Ok(key) => match origin {
                Origin::Accepted => {}
                Origin::Dialled(dial) => self.links.send(key, &identity.hello(dial)),
                _ => self.links.send(key, &identity.hello(0)),
            },
            Err(error) => self.failed(origin, address, error.into(), now),
        }
        self.sweep_by(deadline);
    }

    /// The oldest makes way, so that callers who never finish cannot keep out one who would.
    fn limit_handshakes(&mut self, now: Now) {
        if self.links.len() < MAX_HANDSHAKES.min(self.settings.max_links) {
            return;
        }
        let greeting =
            self.links.select(|link| link.phase != Phase::Up && link.origin == Origin::Accepted);
        let is_full =
            greeting.len() >= MAX_HANDSHAKES || self.links.len() >= self.settings.max_links;
        if let Some(oldest) = greeting
            .into_iter()
            .min_by_key(|&key| self.links[key].session.deadline())
            .filter(|_| is_full)
        {
            self.end(
                oldest,
                LinkError::ByUs("its handshake was unfinished, and others were waiting".into()),
                now,
            );
        }
    }

    /// Links the node with itself, if a consumer follows one of its producers, or a channel has its partner here.
    pub(super) fn link_locally(&mut self, now: Now) {
        if self.life != Life::Running
            || !self.links.select(|link| link.origin.is_local()).is_empty()
            || !self.serving.names().any(|producer| self.taking.follows(producer))
                && !self.channels.has_both_roles()
        {
            return;
        }
        match self.network.pair() {
            Ok([holder, consumer]) => {
                self.open(Ok(holder), Origin::LocalHolder, "itself".into(), now);
                self.open(Ok(consumer), Origin::LocalConsumer, "itself".into(), now);
            }
            Err(error) => self.failed(Origin::LocalHolder, "itself".into(), error.into(), now),
        }
    }

    pub(super) fn handle_hello(&mut self, key: LinkKey, hello: Hello, now: Now) {
        let origin = self.links[key].origin;
        if !origin.is_local()
            && let Err(reason) = self
                .check_peer(key, &hello.node)
                .and_then(|()| self.settings.identity.vet(&hello))
                .and_then(|()| self.make_way(&hello, now))
        {
            return self.leave(key, reason, now);
        }
        if origin == Origin::Accepted {
            self.links.send(key, &self.settings.identity.hello(0));
        }
        let link = &mut self.links[key];
        let (peer, address) = (hello.node.to_string(), link.address.clone());
        let heartbeat = link.session.establish(hello, now);
        let deadline = link.session.deadline();
        link.phase = Phase::Up;
        if let Origin::Dialled(dial) = origin {
            self.dialers.forgive(dial);
        }
        self.links.send(key, &heartbeat);
        self.sweep_by(deadline);
        self.serving.link_up(key, &mut self.links);
        self.channels.link_up(key, &mut self.links);
        if !origin.is_local() {
            self.recalls.link_up(key, &mut self.links);
            let described = Peer {
                name: peer.clone(),
                address: address.clone(),
                round_trip: None,
                clock_offset_us: None,
                unpaired_channels: Vec::new(),
            };
            self.membership.peers().insert(key, described);
            self.membership.events().emit(Event::LinkUp { peer, address });
        }
    }

    /// Deals with older links under a new peer's name.
    ///
    /// A node that redials knows that its old link is dead. Another node with that name may be a
    /// restart or an impostor, so the old link keeps its place for as long as it answers.
    fn make_way(&mut self, hello: &Hello, now: Now) -> Result<(), String> {
        let mut verdict = Ok(());
        let is_namesake = |old: &Hello| old.node == hello.node;
        for key in self.links.select(|link| {
            link.phase == Phase::Up && link.session.peer.as_ref().is_some_and(is_namesake)
        }) {
            let Some(old) = &self.links[key].session.peer else { continue };
            if old.instance != hello.instance {
                self.probe(key, now);
                verdict = Err(format!(
                    "node {:?} is already linked with a node called {:?}: give each node its own name, \
                     or wait for the old link to be found dead",
                    self.settings.identity.node, hello.node
                ));
            } else if old.dial == hello.dial && hello.dial != 0 {
                self.end(
                    key,
                    LinkError::ByUs("a new link from the same peer replaces it".into()),
                    now,
                );
            }
        }
        verdict
    }

    /// Finds out soon whether a link is alive.
    pub(super) fn probe(&mut self, key: LinkKey, now: Now) {
        if let Some(probe) = self.links[key].session.probe(now) {
            self.links.send(key, &probe);
            self.sweep_by(self.links[key].session.deadline());
        }
    }

    pub(super) fn sweep(&mut self, now: Now) {
        // In case an accept has failed, or the link with itself has.
        self.may_accept = true;
        self.link_locally(now);
        self.serving.tell_spares(&mut self.links, now.instant);
        while let Some((dial, address, target)) = self.dialers.poll(&mut *self.network, now.instant)
        {
            let socket = self.network.connect(target);
            self.open(socket, Origin::Dialled(dial), address, now);
        }
        for key in self.links.select(|_| true) {
            self.mind(key, now);
        }
        let links = self.links.iter_mut().map(|(_, link)| match link.phase {
            Phase::Leaving(until) => until,
            Phase::Greeting | Phase::Up => link.session.deadline(),
        });
        if let Some(next) = links.chain(self.dialers.deadline()).min() {
            self.sweep_by(next);
        }
        self.sweep_at = self.sweep_at.map(|at| at.max(now.instant + SWEEP_GAP));
    }

    fn mind(&mut self, key: LinkKey, now: Now) {
        // If it was this loop that stood still, signs of life are waiting in the socket.
        if self
            .links
            .get_mut(key)
            .is_some_and(|link| link.session.check_alive(now.instant).is_err())
        {
            self.read(key, now);
        }
        let Some(link) = self.links.get_mut(key) else { return };
        link.socket.rest();
        match (link.phase, link.session.check_alive(now.instant)) {
            (Phase::Leaving(until), _) if now.instant >= until => self.links.remove(key),
            (Phase::Leaving(_), _) => {}
            (_, Err(silent)) if !link.origin.is_local() => self.end(key, silent, now),
            _ => match link.check_backlog().map(|()| link.session.poll_heartbeat(now)) {
                Ok(Some(heartbeat)) => self.links.send(key, &heartbeat),
                Ok(None) => {}
                Err(error) => self.end(key, error, now),
            },
        }
    }

    /// Ends a link in good order, telling the peer why.
    pub(super) fn leave(&mut self, key: LinkKey, reason: String, now: Now) {
        if !matches!(self.links[key].phase, Phase::Leaving(_)) {
            self.links.send(key, &Message::Goodbye { reason: reason.clone() });
            self.take_down(key, LinkError::ByUs(reason), now);
            self.links[key].phase = Phase::Leaving(now.instant + LINGER);
            self.sweep_by(now.instant + LINGER);
        }
    }

    pub(super) fn farewell(&self) -> String {
        format!("node {:?} {}", self.settings.identity.node, LinkError::FAREWELL)
    }

    pub(super) fn leave_now(&mut self, key: LinkKey, now: Now) {
        self.end(key, LinkError::ByUs(self.farewell()), now);
    }

    /// Ends a link at once.
    pub(super) fn end(&mut self, key: LinkKey, error: LinkError, now: Now) {
        self.take_down(key, error, now);
        self.links.remove(key);
    }

    fn take_down(&mut self, key: LinkKey, error: LinkError, now: Now) {
        let link = &mut self.links[key];
        let origin = link.origin;
        match (link.phase, &link.session.peer) {
            (Phase::Up, Some(hello)) => {
                let peer = hello.node.to_string();
                link.phase = Phase::Leaving(now.instant);
                self.serving.link_down(key, &error);
                self.channels.link_down(key);
                self.taking.link_down(key, error.is_farewell(), &mut self.links);
                if let Origin::Dialled(dial) = origin {
                    self.dialers.link_down(dial, &error, now.instant);
                }
                if self.membership.peers().remove(&key).is_some() {
                    self.membership.events().emit(Event::LinkDown { peer, error });
                }
                self.sweep_by(now.instant + SWEEP_GAP);
            }
            (Phase::Greeting, _) => {
                let address = link.address.clone();
                self.failed(origin, address, error, now);
            }
            _ => {}
        }
    }

    /// A caller that keeps redialling comes from a new port each time. Each failure of each host is told
    /// of once a minute, and so are at most 256 in all.
    fn is_news(&mut self, address: &str, error: &LinkError, now: Now) -> bool {
        self.told.retain(|_, &mut at| now.instant < at + Duration::from_secs(60));
        let gist =
            (address.rsplit_once(':').map_or(address, |(host, _)| host).to_owned(), error.gist());
        self.told.len() < 256
            && !self.told.contains_key(&gist)
            && self.told.insert(gist, now.instant).is_none()
    }

    fn failed(&mut self, origin: Origin, address: String, error: LinkError, now: Now) {
        match origin {
            Origin::Dialled(dial) => {
                self.dialers.failed(dial, error, now.instant);
                self.sweep_by(now.instant + SWEEP_GAP);
            }
            _ => {
                if self.is_news(&address, &error, now) {
                    self.membership.events().emit(Event::LinkFailed { address, error });
                }
                self.sweep_by(now.instant + ACCEPT_PAUSE);
            }
        }
    }
}
