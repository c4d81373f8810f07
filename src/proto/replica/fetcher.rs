//! Which other member one member fetches from, and what it does when that refuses or has another history.

use std::time::{Duration, Instant};

use super::fetch::Fetch;
use super::view::View;
use crate::error::LinkError;
use crate::log::CutProgress;
use crate::proto::connection::Connections;
use crate::proto::peer::{ConnectionId, StreamId};
use crate::wire::{Position, ReplicaMessage};

/// How soon a full ring, a leased one or a refused fetch is tried again.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Fetcher {
    pub current: Option<Fetch>,
    /// No fetch begins before this.
    paused_until: Option<Instant>,
}

impl Fetcher {
    pub fn on(&mut self, id: StreamId) -> Option<&mut Fetch> {
        self.current.as_mut().filter(|fetch| fetch.id == id)
    }

    /// Fetches over this link, unless it does already. Returns when to try again, if it is paused.
    pub fn fetch_from(
        &mut self,
        link: ConnectionId,
        view: &View,
        connections: &mut Connections,
        now: Instant,
    ) -> Option<Instant> {
        self.current.take_if(|fetch| fetch.id.connection != link);
        self.paused_until.take_if(|&mut until| now >= until);
        if self.paused_until.is_none() && self.current.is_none() && view.is_ready() {
            self.begin(link, Some(view.log.head()), view, connections);
        }
        self.paused_until
    }

    fn begin(
        &mut self,
        link: ConnectionId,
        after: Option<Position>,
        view: &View,
        connections: &mut Connections,
    ) {
        let Some(stream) = connections.get_mut(link).map(|it| it.new_stream()) else { return };
        let id = StreamId { connection: link, number: stream };
        let is_from_leader = !view.record.is_led_by(&view.name);
        self.current = Some(Fetch::new(id, is_from_leader, &view.log));
        view.send(
            link,
            ReplicaMessage::Fetch { stream, term: view.record.term, after },
            connections,
        );
    }

    pub fn handle_end(&mut self, id: StreamId, now: Instant) {
        if self.current.take_if(|fetch| fetch.id == id).is_some() {
            self.paused_until = Some(now + RETRY_PAUSE);
        }
    }

    /// Cuts the ring back to `last`, or if it cannot, asks for the other member's whole history.
    pub fn handle_diverged(
        &mut self,
        id: StreamId,
        last: Position,
        view: &View,
        connections: &mut Connections,
    ) -> Result<(), LinkError> {
        if self.current.take_if(|fetch| fetch.id == id).is_none() {
            return Ok(());
        }
        if last >= view.log.head() || view.log.poll_cut() != CutProgress::None {
            return Err(LinkError::Violation("it found a divergence where there is none"));
        }
        if !view.log.begin_rewind(last) {
            self.begin(id.connection, None, view, connections);
        }
        Ok(())
    }

    pub fn report_consumers(&mut self, view: &View, connections: &mut Connections) {
        let Some(fetch) = &mut self.current else { return };
        let (StreamId { connection, number: stream }, consumers) =
            (fetch.id, fetch.take_served(&view.log));
        if !consumers.is_empty() {
            view.send(connection, ReplicaMessage::Served { stream, consumers }, connections);
        }
    }

    /// Copies what has come, and acknowledges it.
    pub fn poll(&mut self, view: &View, connections: &mut Connections) {
        if let Some(fetch) = &mut self.current
            && let Some(ack) = fetch.poll(&view.log, !view.record.is_active)
        {
            let StreamId { connection, number: stream } = fetch.id;
            view.send(connection, ReplicaMessage::Ack { stream, ack }, connections);
        }
    }
}
