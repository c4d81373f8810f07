//! Every decision on whether a peer is who it says, and may do what it asks.

use xxhash_rust::xxh3::xxh3_64;

use super::Loop;
use super::links::Phase;
use crate::event::Event;
use crate::home::Home;
use crate::node::access::{Action, permits, principal};
use crate::node::network::LinkKey;

use crate::base::time::Now;
use crate::protocol::LinkError;
use crate::wire::{Ending, FrameHeader, Message, Name, Subscribe};

/// The most denials that are told of on one link.
const MAX_TOLD: usize = 256;

impl Loop {
    /// Whether a peer may be linked with under this name.
    pub(super) fn check_peer(&self, key: LinkKey, peer: &Name) -> Result<(), String> {
        let tls = self.membership.tls().clone();
        tls.map_or(Ok(()), |tls| tls.check_peer(self.links[key].socket.certificates(), peer))?;
        let allowed = self.check(peer, Action::Link);
        allowed.inspect_err(|_| self.membership.events().health().counters.denials += 1)
    }

    /// Ends the links of peers whose certificates are trusted no longer.
    pub(super) fn recheck_peers(&mut self, now: Now) {
        for key in self.links.select(|link| link.phase == Phase::Up && !link.origin.is_local()) {
            if let Some(Err(reason)) =
                self.links[key].session.peer.as_ref().map(|peer| self.check_peer(key, &peer.node))
            {
                self.leave(key, reason, now);
            }
        }
    }

    /// Ends a peer's links. All that it wants is asked for, and checked, again on the next.
    pub(super) fn reauthorise(&mut self, name: &str, now: Now) {
        let keys = self.links.select(|link| {
            let is_named = link.session.peer.as_ref().is_some_and(|peer| &*peer.node == name);
            is_named && link.phase == Phase::Up && !link.origin.is_local()
        });
        for key in keys {
            self.leave(key, "the rules for this link have changed".into(), now);
        }
    }

    fn check(&self, peer: &Name, action: Action<'_>) -> Result<(), String> {
        if permits(self.settings.authorise.as_ref(), peer, action) {
            return Ok(());
        }
        Err(format!(
            "{:?} may not {action}: allow it in the rules of node {:?}",
            principal(peer),
            self.settings.identity.node
        ))
    }

    fn check_on(&self, key: LinkKey, action: Action<'_>) -> Result<(), String> {
        let link = &self.links[key];
        link.session
            .peer
            .as_ref()
            .filter(|_| !link.origin.is_local())
            .map_or(Ok(()), |peer| self.check(&peer.node, action))
    }

    pub(super) fn may_hand_back(&self, key: LinkKey, producer: &Name) -> Result<(), String> {
        self.check_on(key, Action::HandBack { producer })
    }

    /// Whether a tail's frame is wanted from this peer.
    pub(super) fn wants_tail(
        &mut self,
        key: LinkKey,
        header: &FrameHeader,
    ) -> Result<bool, LinkError> {
        let Some(producer) = self.recalls.wanted(header)? else { return Ok(false) };
        Ok(self.may_hand_back(key, producer).map_err(|reason| self.deny(key, reason, true)).is_ok())
    }

    /// Returns whether a message is to be acted on. If not, both ends are told why.
    pub(super) fn screen(&mut self, key: LinkKey, message: &mut Message) -> bool {
        if self.settings.authorise.is_none() {
            return true;
        }
        let check = |action: Action<'_>| self.check_on(key, action);
        let verdict = match message {
            Message::Offer { producer, .. } | Message::Recall { producer, .. } => {
                check(Action::Supply { producer })
            }
            Message::Subscribe {
                subscribe: Subscribe { producer, consumer, terms, .. }, ..
            } => {
                terms.takes_snapshots = terms.takes_snapshots
                    && check(Action::Read { producer, key_prefix: &[] }).is_ok();
                check(Action::Read { producer, key_prefix: terms.filter.prefix() }).and_then(|()| {
                    let mut all =
                        std::iter::once(consumer.clone()).chain(terms.siblings_of(consumer));
                    all.try_for_each(|consumer| {
                        check(Action::Register { producer, consumer: &consumer })
                    })
                })
            }
            Message::Halted { consumer, halt } => {
                check(Action::Register { producer: halt.producer(), consumer })
            }
            Message::Returned { stream, consumer, .. } => match self.recalls.producer(*stream) {
                Some(producer) => check(Action::HandBack { producer })
                    .and_then(|()| check(Action::Register { producer, consumer })),
                None => Ok(()),
            },
            Message::Open { channel, .. } => check(Action::Open { channel }),
            _ => Ok(()),
        };
        let Err(reason) = verdict else { return true };
        if let &mut Message::Subscribe { stream, ref subscribe } = message {
            self.serving.note_refusal(subscribe, &reason);
            self.links.send(
                key,
                &Message::End { stream, ending: Ending::Refused { reason: reason.clone() } },
            );
        }
        self.deny(key, reason, !matches!(message, Message::Subscribe { .. }));
        false
    }

    fn deny(&mut self, key: LinkKey, reason: String, tells_peer: bool) {
        if self.note_denial(key, reason.clone()) && tells_peer {
            self.links.send(key, &Message::Denied { reason });
        }
    }

    /// Tells the application, unless that has been done on this link. Returns whether it has now.
    pub(super) fn note_denial(&mut self, key: LinkKey, reason: String) -> bool {
        let link = &mut self.links[key];
        let is_new =
            link.denials.len() < MAX_TOLD && link.denials.insert(xxh3_64(reason.as_bytes()));
        if let Some(peer) = link.session.peer.as_ref().filter(|_| is_new) {
            self.membership.events().emit(Event::Denied { peer: peer.node.to_string(), reason });
        }
        is_new
    }
}
