//! A link's turn at sending: which channels and subscriptions get to add to it, and how much.

use super::channel::Channels;
use super::connection::Connection;
use super::peer::ConnectionId;
use super::publisher::Publisher;
use super::replica::Replicas;
use crate::wire::MAX_BATCH;

/// What a turn at sending began with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    /// The rest of an earlier batch, so nothing was added.
    Resumed,
    Bulk,
    ControlOnly,
}

impl Turn {
    /// Adds about one batch's worth to what the connection has to send, by priority.
    pub(super) fn begin(
        id: ConnectionId,
        connection: &mut Connection,
        publisher: &mut Publisher,
        channels: &mut Channels,
        replicas: &mut Replicas,
    ) -> Self {
        // Bulk data is added only once the last of it has gone, so that little can be in front of what is urgent.
        if connection.encoder.holds_bulk() {
            return Self::Resumed;
        }
        if connection.peer().is_some() {
            let mut budget = MAX_BATCH as isize;
            channels.fill(id, connection, 0..=i8::MAX, &mut budget);
            replicas.fill(id, connection, &mut budget);
            publisher.fill(id, connection, &mut budget);
            if publisher.has_turns(id) {
                budget = 0;
            }
            channels.fill(id, connection, i8::MIN..=-1, &mut budget);
        }
        if connection.encoder.holds_bulk() { Self::Bulk } else { Self::ControlOnly }
    }
}
