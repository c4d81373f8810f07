//! A node's logs and the subscriptions that it serves from them, which take turns on each link.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::{SecondaryMap, SlotMap};

use super::admission::PeerTrust;
use super::publication::{Publication, Shared};
use crate::base::timers::Timers;
use crate::error::LinkError;
use crate::event::Event;
use crate::log::{Log, LogChanges, Role, Stopped};
use crate::proto::connection::{Connection, Connections};
use crate::proto::peer::{ConnectionId, Origin, StreamId};
use crate::wire::{
    Cause, Ending, Halt, Message, Name, Offer, Position, RefusalKind, Report, Stall, StallCause,
    Subscribe,
};

/// The least time between two notices to a spare subscription that there is more here.
const AHEAD_NOTICE_GAP: Duration = Duration::from_millis(200);
/// The most that are served over one link.
const MAX_SUBSCRIPTIONS: usize = 16_384;

slotmap::new_key_type! {
    pub(crate) struct LogId;
}

#[derive(Default)]
pub(crate) struct Publisher {
    logs: SlotMap<LogId, ServedLog>,
    by_name: BTreeMap<Name, LogId>,
    /// Producers whose rings cannot be opened. They are offered only to say so.
    damaged: BTreeMap<Name, Halt>,
    publications: BTreeMap<StreamId, Box<Entry>>,
    links: SecondaryMap<ConnectionId, LinkState>,
    /// When to tell the spare subscriptions of a link that there is more here.
    notice_timers: Timers<ConnectionId>,
    events: VecDeque<Event>,
}

struct ServedLog {
    log: Arc<Log>,
    offer: Offer,
    shared: Shared,
    has_failed: bool,
    /// The one subscription of each consumer.
    consumers: BTreeMap<Name, StreamId>,
}

struct Entry {
    publication: Publication,
    log: LogId,
    /// Whether it is among its link's turns.
    has_turn: bool,
}

#[derive(Default)]
struct LinkState {
    subscriptions: usize,
    /// The streams that may have something to send, in the order of their turns.
    turns: VecDeque<u32>,
    spares: BTreeSet<u32>,
}

impl Entry {
    fn give_turn(
        &mut self,
        id: StreamId,
        links: &mut SecondaryMap<ConnectionId, LinkState>,
        connections: &mut Connections,
    ) {
        if !mem::replace(&mut self.has_turn, true) {
            links[id.connection].turns.push_back(id.number);
            connections.request_turn(id.connection);
        }
    }
}

fn gets_offers(origin: Origin) -> bool {
    origin != Origin::LocalConsumer
}

impl Publisher {
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn copy_of(&self, producer: &str) -> Option<&Log> {
        self.served(producer).map(|served| &*served.log).filter(|log| log.role() == Role::Copy)
    }

    fn served(&self, producer: &str) -> Option<&ServedLog> {
        self.by_name.get(producer).map(|&id| &self.logs[id])
    }

    /// Offers a log, in place of any other of its producer.
    pub fn add(&mut self, log: Arc<Log>, connections: &mut Connections) -> LogId {
        let (producer, offer) = (log.producer().clone(), log.offer());
        self.remove(&producer, connections);
        self.damaged.remove(&producer);
        let id = self.logs.insert(ServedLog {
            log,
            offer,
            shared: Shared::default(),
            has_failed: false,
            consumers: BTreeMap::new(),
        });
        self.by_name.insert(producer.clone(), id);
        connections.broadcast(&Message::Offer { producer, offer }, gets_offers);
        id
    }

    pub fn add_damaged(&mut self, producer: Name, halt: Halt, connections: &mut Connections) {
        if !self.by_name.contains_key(&producer) {
            self.damaged.insert(producer.clone(), halt);
            connections
                .broadcast(&Message::Offer { producer, offer: Offer::default() }, gets_offers);
        }
    }

    pub fn remove(&mut self, producer: &Name, connections: &mut Connections) {
        let Some(id) = self.by_name.remove(producer) else { return };
        for stream in Vec::from_iter(self.logs[id].consumers.values().copied()) {
            self.release(stream, None);
            connections.request_turn(stream.connection);
        }
        self.logs.remove(id);
        connections.return_leases();
        connections.broadcast(&Message::Withdraw { producer: producer.clone() }, gets_offers);
    }

    /// Stops this node's own producer if `position`, which a peer has of it, is of a higher term.
    pub fn observe(&self, producer: &Name, position: Position) {
        if let Some(ServedLog { log, offer, .. }) = self.served(producer)
            && matches!(log.role(), Role::Origin | Role::Source)
            && position.epoch.term > offer.latest.epoch.term
        {
            let cause = Cause::Superseded { position, head: log.history().head };
            log.stop(Stopped::Superseded(Halt::new(producer.clone(), cause)));
        }
    }

    pub fn handle_link_up(&mut self, id: ConnectionId, connections: &mut Connections) {
        self.links.insert(id, LinkState::default());
        if connections.get(id).is_some_and(|connection| gets_offers(connection.origin)) {
            let served =
                self.by_name.iter().map(|(producer, &log)| (producer, self.logs[log].offer));
            let damaged = self.damaged.keys().map(|producer| (producer, Offer::default()));
            for (producer, offer) in served.chain(damaged) {
                connections.send(id, &Message::Offer { producer: producer.clone(), offer });
            }
        }
    }

    pub fn handle_link_down(&mut self, id: ConnectionId, error: &LinkError) {
        let cause =
            if error.is_silence() { StallCause::DeadLink } else { StallCause::DeadConsumer };
        let parting = Stall::new(cause, format!("its link ended: {error}"));
        while let Some((&stream, entry)) = self.publications.range(StreamId::all_on(id)).next() {
            let log = &self.logs[entry.log].log;
            log.update(entry.publication.consumer(), |known| known.parting = Some(parting.clone()));
            self.release(stream, None);
        }
        self.links.remove(id);
        self.notice_timers.cancel(id);
    }

    /// If the consumer is refused because another link serves it already, that link is returned.
    pub fn handle_subscribe(
        &mut self,
        id: StreamId,
        subscribe: Subscribe,
        peer: PeerTrust,
        connections: &mut Connections,
        now: Instant,
    ) -> Result<Option<ConnectionId>, LinkError> {
        if self.publications.contains_key(&id) {
            return Err(LinkError::Violation("it gave two subscriptions one number"));
        }
        let served = self.served(&subscribe.producer);
        let rival = served.and_then(|served| served.consumers.get(&subscribe.consumer)).copied();
        let log = match self.find_log(id, &subscribe, rival.is_some()) {
            Ok(log) => log,
            Err(ending) => {
                connections.send(id.connection, &Message::End { stream: id.number, ending });
                return Ok(rival.map(|rival| rival.connection));
            }
        };
        let (served, link) = (&mut self.logs[log], &mut self.links[id.connection]);
        let publication = Publication::new(served.log.clone(), subscribe, peer)?;
        served.consumers.insert(publication.consumer().clone(), id);
        link.subscriptions += 1;
        if publication.reads_slots() {
            served.shared.slots.add_reader();
        }
        if publication.is_spare() {
            link.spares.insert(id.number);
            self.notice_timers
                .expire_by(id.connection, now + notice_gap(id.connection, connections));
        }
        let entry = Box::new(Entry { publication, log, has_turn: false });
        let entry = self.publications.entry(id).or_insert(entry);
        match entry.publication.admit() {
            Ok(()) => {
                if entry.publication.is_ahead() {
                    connections.send(id.connection, &Message::Ahead { stream: id.number });
                }
                entry.give_turn(id, &mut self.links, connections);
            }
            Err(ending) => connections.send(id.connection, &self.end(id, ending)),
        }
        Ok(None)
    }

    fn find_log(
        &mut self,
        id: StreamId,
        subscribe: &Subscribe,
        has_rival: bool,
    ) -> Result<LogId, Ending> {
        let Subscribe { producer, consumer, .. } = subscribe;
        if let Some(halt) = self.damaged.get(producer).cloned() {
            let consumer = consumer.to_string();
            self.events.push_back(Event::Halted { consumer, halt: halt.clone() });
            return Err(Ending::Halted { halt });
        }
        let (kind, reason) = match self.by_name.get(producer) {
            None => (RefusalKind::Closed, "the producer has been closed".into()),
            Some(_) if has_rival => (
                RefusalKind::NameTaken,
                format!(
                    "another consumer called {consumer:?} is subscribed: stop it, or use another name"
                ),
            ),
            Some(_) if self.links[id.connection].subscriptions >= MAX_SUBSCRIPTIONS => (
                RefusalKind::Limit,
                format!(
                    "its link has {MAX_SUBSCRIPTIONS} subscriptions: share them among several nodes"
                ),
            ),
            Some(&log) => return Ok(log),
        };
        Err(Ending::refused(kind, reason))
    }

    /// Notes that access rules have turned a consumer away, so that the status does not take it for dead.
    pub fn note_denied(&self, Subscribe { producer, consumer, .. }: &Subscribe, reason: &str) {
        if let Some(served) = self.served(producer)
            && !served.consumers.contains_key(consumer)
        {
            let refusal = Stall::new(StallCause::Refused, reason);
            served.log.update(consumer, |known| known.parting = Some(refusal));
        }
    }

    pub fn handle_unsubscribe(&mut self, id: StreamId, halt: Option<Halt>) {
        self.release(id, halt);
    }

    pub fn handle_report(
        &mut self,
        id: StreamId,
        report: Report,
        connections: &mut Connections,
    ) -> Result<(), LinkError> {
        let Some(entry) = self.publications.get_mut(&id) else { return Ok(()) };
        match entry.publication.handle_report(report)? {
            Some(ending) => connections.send(id.connection, &self.end(id, ending)),
            None if entry.publication.can_proceed() => {
                entry.give_turn(id, &mut self.links, connections)
            }
            None => {}
        }
        Ok(())
    }

    pub fn handle_halted(&mut self, consumer: &Name, halt: Halt) {
        if let Some(served) = self.served(halt.producer()) {
            served.log.update(consumer, |known| known.halt = Some(halt.clone()));
            self.events.push_back(Event::Halted { consumer: consumer.to_string(), halt });
        }
    }

    /// Ends a subscription, and returns the message that says so.
    fn end(&mut self, id: StreamId, ending: Ending) -> Message {
        let halt = if let Ending::Halted { halt } = &ending { Some(halt.clone()) } else { None };
        self.release(id, halt);
        Message::End { stream: id.number, ending }
    }

    fn release(&mut self, id: StreamId, halt: Option<Halt>) {
        let Some(entry) = self.publications.remove(&id) else { return };
        let (served, link) = (&mut self.logs[entry.log], &mut self.links[id.connection]);
        let consumer = entry.publication.consumer().clone();
        served.consumers.remove(&consumer);
        link.subscriptions -= 1;
        link.spares.remove(&id.number);
        if entry.publication.reads_slots() {
            served.shared.slots.remove_reader();
        }
        drop(entry);
        halt.into_iter().for_each(|halt| self.handle_halted(&consumer, halt));
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.notice_timers.next()
    }

    /// Lets consumers whose path has gone quiet find out that this one has more.
    pub fn handle_timeout(&mut self, connections: &mut Connections, now: Instant) {
        while let Some(connection) = self.notice_timers.pop_expired(now) {
            let spares = &self.links[connection].spares;
            for &number in spares {
                if self.publications[&StreamId { connection, number }].publication.is_ahead() {
                    connections.send(connection, &Message::Ahead { stream: number });
                }
            }
            if !spares.is_empty() {
                self.notice_timers.expire_by(connection, now + notice_gap(connection, connections));
            }
        }
    }

    /// Gives turns to the subscriptions of a log that has notified the loop. Returns whether more than
    /// its head has changed.
    pub fn handle_log_ready(&mut self, id: LogId, connections: &mut Connections) -> bool {
        let Some(served) = self.logs.get_mut(id) else { return false };
        let (old_epoch, old_asked) = (served.offer.latest.epoch, served.shared.asked);
        let changes = served.log.take_changes();
        let has_changed = changes.is_some();
        let failure =
            changes.and_then(|changes| served.apply(changes, &mut self.events, connections));
        let mut ended = Vec::new();
        for &stream in served.consumers.values() {
            let Some(entry) = self.publications.get_mut(&stream) else { continue };
            let publication = &mut entry.publication;
            if let Some(Stopped::Superseded(halt)) = &failure {
                ended.push((stream, Ending::refused(RefusalKind::Superseded, halt.to_string())));
                continue;
            }
            // The epoch that a copy has entered may leave a spare's consumer on another branch.
            if served.offer.latest.epoch != old_epoch && publication.is_spare() {
                ended.extend(publication.admit().err().map(|ending| (stream, ending)));
            }
            if has_changed && publication.handle_log_change()
                || served.shared.asked != old_asked
                || !entry.has_turn && publication.can_proceed()
            {
                entry.give_turn(stream, &mut self.links, connections);
            }
        }
        for (stream, ending) in ended {
            connections.send(stream.connection, &self.end(stream, ending));
        }
        has_changed
    }

    pub fn has_turns(&self, id: ConnectionId) -> bool {
        self.links.get(id).is_some_and(|link| !link.turns.is_empty())
    }

    /// Gives the link's subscriptions a turn each, until they have used up `budget` bytes.
    pub fn fill(&mut self, id: ConnectionId, connection: &mut Connection, budget: &mut isize) {
        for _ in 0..self.links[id].turns.len() {
            let Some(number) = self.links[id].turns.pop_front_if(|_| *budget > 0) else { break };
            let stream = StreamId { connection: id, number };
            let Some(entry) = self.publications.get_mut(&stream) else { continue };
            match entry.publication.take_turn(number, &mut self.logs[entry.log].shared, connection)
            {
                Ok(cost) => {
                    *budget -= cost as isize;
                    entry.has_turn = entry.publication.can_proceed();
                    self.links[id].turns.extend(entry.has_turn.then_some(number));
                }
                Err(ending) => connection.encoder.control(&self.end(stream, ending)),
            }
        }
    }
}

/// Notices go as often as heartbeats.
fn notice_gap(id: ConnectionId, connections: &Connections) -> Duration {
    let heartbeats = connections.get(id).map(|connection| connection.liveness.interval());
    heartbeats.unwrap_or_default().max(AHEAD_NOTICE_GAP)
}

impl ServedLog {
    /// Returns why the log has failed, the first time that this is seen.
    fn apply(
        &mut self,
        changes: LogChanges,
        events: &mut VecDeque<Event>,
        connections: &mut Connections,
    ) -> Option<Stopped> {
        let LogChanges {
            offer,
            asked,
            synced,
            stopped,
            evicted,
            forgotten_standbys,
            wants_leases_back,
        } = changes;
        let producer = self.log.producer();
        self.shared.asked = asked;
        self.shared.synced = synced;
        let old = mem::replace(&mut self.offer, offer);
        if (old.latest.epoch, old.is_copy) != (offer.latest.epoch, offer.is_copy) {
            connections
                .broadcast(&Message::Offer { producer: producer.clone(), offer }, gets_offers);
        }
        if wants_leases_back {
            connections.return_leases();
            self.log.changed().notify_all();
        }
        events.extend(evicted.iter().map(|consumer| Event::Evicted {
            consumer: consumer.to_string(),
            producer: producer.to_string(),
        }));
        events.extend(forgotten_standbys.into_iter().map(|(standby, left)| {
            Event::StandbyForgotten {
                producer: producer.to_string(),
                standby: standby.to_string(),
                left,
            }
        }));
        let reason =
            stopped.filter(|reason| !matches!(reason, Stopped::Closed) && !self.has_failed)?;
        self.has_failed = true;
        // A source that has merely lost its lock takes that again, so its own job tells of a stop.
        if self.log.role() != Role::Source {
            let producer = producer.to_string();
            events.push_back(Event::ProducerStopped { producer, reason: reason.clone() });
        }
        Some(reason)
    }
}
