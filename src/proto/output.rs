//! What the protocol has to say to its runtime, besides bytes.

use std::collections::VecDeque;

use super::connection::Connections;
use super::peer::{ConnectionId, Origin, Peer};
use crate::error::LinkError;
use crate::event::Event;
use crate::wire::{Message, Name};

/// What the runtime has to act on.
pub(crate) enum Output {
    Event(Event),
    LinkUp {
        id: ConnectionId,
        origin: Origin,
        peer: Peer,
    },
    /// A heartbeat has come, so these figures are fresh.
    PeerUpdated {
        id: ConnectionId,
        peer: Peer,
    },
    LinkDown {
        id: ConnectionId,
        origin: Origin,
        peer: Name,
        error: LinkError,
    },
    LinkFailed {
        id: ConnectionId,
        origin: Origin,
        address: String,
        error: LinkError,
    },
    /// The access rules have refused a link.
    LinkDenied,
    /// Read the socket, in case it was this node that stood still, and then call `keep_alive`.
    Silent(ConnectionId),
    /// All has been written, and the outgoing stream can be ended.
    Finish(ConnectionId),
    Close(ConnectionId),
}

#[derive(Default)]
pub(super) struct Outputs(VecDeque<Output>);

impl Outputs {
    pub fn push(&mut self, output: Output) {
        self.0.push_back(output);
    }

    pub fn pop(&mut self) -> Option<Output> {
        self.0.pop_front()
    }

    /// Tells the application and the peer of a denial, once on each link.
    pub fn deny(&mut self, id: ConnectionId, reason: String, connections: &mut Connections) {
        if self.report_denial(id, reason.clone(), connections) {
            connections.send(id, &Message::Denied { reason });
        }
    }

    /// Tells the application, unless that has been done on this link. Returns whether it has now.
    pub fn report_denial(
        &mut self,
        id: ConnectionId,
        reason: String,
        connections: &mut Connections,
    ) -> bool {
        let Some(connection) = connections.get_mut(id) else { return false };
        let is_new = connection.note_denial(&reason);
        if let Some(peer) = connection.remote_peer().filter(|_| is_new) {
            self.push(Output::Event(Event::Denied { peer: peer.to_string(), reason }));
        }
        is_new
    }
}
