//! A node's consumers and relays, with a route to each producer that they follow.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use super::port::{
    ConsumerKind, ConsumerPort, Follow, MAX_PRODUCERS, TrackInput, Updates, Urgency,
};
use super::route::{ConsumerId, Env, Route, RouteId, Routing};
use crate::base::buffer::Chunk;
use crate::base::timers::Timers;
use crate::error::LinkError;
use crate::event::Event;
use crate::proto::connection::{Connections, Payload};
use crate::proto::peer::{ConnectionId, StreamId};
use crate::proto::publisher::Publisher;
use crate::wire::{
    Asked, Ending, FrameHeader, MAX_BATCH, Message, Name, Offer, Position, RefusalKind, RosterEntry,
};

/// How long progress that nobody waits for may go unreported.
const REPORT_LAG: Duration = Duration::from_millis(20);
/// The pause before a holder that has declined is asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A peer's recall is refused while this many bytes of records still wait to be written to it.
const MAX_HAND_BACK: usize = 256 << 20;

#[derive(Default)]
pub(crate) struct Subscriber {
    consumers: SlotMap<ConsumerId, Consumer>,
    by_name: BTreeMap<Name, ConsumerId>,
    routes: SlotMap<RouteId, Route>,
    routing: Routing,
    /// This node's own producers, which its relays leave alone.
    origins: BTreeSet<Name>,
    /// The producers that want lost ops back, each with where its ring ends.
    recalls: BTreeMap<StreamId, (Name, Position)>,
    timers: Timers<(ConsumerId, Timer)>,
    /// Kept for its memory.
    updates: Updates,
}

struct Consumer {
    port: Arc<dyn ConsumerPort>,
    routes: BTreeMap<Name, RouteId>,
    /// The producers on offer that it has had no room for.
    waiting: BTreeSet<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Report,
    Retry,
}

/// The links, and the time of the input that is being handled.
pub(crate) type Io<'a> = (&'a mut Connections, Instant);

impl Subscriber {
    pub fn poll_event(&mut self) -> Option<Event> {
        self.routing.events.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.consumers.is_empty()
    }

    pub fn stop_all(&self) {
        self.consumers.values().for_each(|consumer| consumer.port.stop());
    }

    fn consumer_ids(&self) -> Vec<ConsumerId> {
        self.consumers.keys().collect()
    }

    fn with_route<T>(
        &mut self,
        id: RouteId,
        (connections, now): &mut Io<'_>,
        act: impl FnOnce(&mut Route, &mut Env<'_>) -> T,
    ) -> T {
        act(&mut self.routes[id], &mut Env { routing: &mut self.routing, connections, now: *now })
    }

    fn route_of(&mut self, stream: StreamId) -> Option<&mut Route> {
        self.routing.streams.get(&stream).map(|&route| &mut self.routes[route])
    }

    pub fn add(
        &mut self,
        port: Arc<dyn ConsumerPort>,
        publisher: &Publisher,
        io: &mut Io<'_>,
    ) -> ConsumerId {
        let name = port.profile().name.clone();
        // An earlier consumer of this name has stopped. Its subscriptions must end before the new ones begin.
        if let Some(&old) = self.by_name.get(&name) {
            self.apply_updates(old, io);
        }
        let offered = self.routing.offers.producers();
        let offered =
            Vec::from_iter(offered.filter(|it| port.profile().patterns.matches(it)).cloned());
        let id = self.consumers.insert(Consumer {
            port,
            routes: BTreeMap::new(),
            waiting: BTreeSet::new(),
        });
        self.by_name.insert(name, id);
        offered.iter().for_each(|producer| self.route(id, producer, None, io));
        for recall in Vec::from_iter(self.recalls.keys().copied()) {
            self.hand_back(id, recall, publisher, io);
        }
        id
    }

    pub fn offer_on(&self, link: ConnectionId, producer: &Name) -> Option<Offer> {
        self.routing.offers.get(producer, link)
    }

    /// The furthest that any other node has offered of a producer.
    pub fn latest_offer(&self, producer: &str, connections: &Connections) -> Position {
        let holders = self.routing.offers.holders(producer).iter();
        let remote = holders.filter(|(link, _)| !connections.is_local(*link));
        remote.map(|(_, offer)| offer.latest).max().unwrap_or_default()
    }

    /// Has the relays let go of a producer that this node has opened itself.
    pub fn add_origin(&mut self, producer: &Name, now: Instant) {
        self.origins.insert(producer.clone());
        for Consumer { port, .. } in self.consumers.values() {
            if port.profile().kind == ConsumerKind::Relay {
                port.handle(producer, TrackInput::Displaced, now);
            }
        }
    }

    pub fn remove_origin(&mut self, producer: &Name) {
        self.origins.remove(producer);
    }

    /// Gives a consumer the subscriptions that it lacks to a producer, if it follows that.
    fn route(
        &mut self,
        id: ConsumerId,
        producer: &Name,
        preferred: Option<ConnectionId>,
        io: &mut Io<'_>,
    ) {
        let consumer = &mut self.consumers[id];
        let profile = consumer.port.profile();
        if !profile.patterns.matches(producer) {
            return;
        }
        let is_usable = |link| match profile.kind {
            ConsumerKind::Sink | ConsumerKind::Intake => true,
            ConsumerKind::Relay => !io.0.is_local(link) && !self.origins.contains(producer),
        };
        if !self.routing.offers.holders(producer).iter().any(|&(link, _)| is_usable(link)) {
            consumer.waiting.remove(producer);
            return consumer.port.handle(producer, TrackInput::Unoffered, io.1);
        }
        let known = consumer.routes.get(producer).copied();
        let is_subscribed = known.is_some_and(|route| self.routes[route].is_subscribed());
        match consumer.port.follow(producer, is_subscribed, io.1) {
            Follow::Yes => {
                let route = known.unwrap_or_else(|| {
                    let new =
                        |route| Route::new(route, id, consumer.port.clone(), producer.clone());
                    let route = self.routes.insert_with_key(new);
                    consumer.routes.insert(producer.clone(), route);
                    route
                });
                consumer.waiting.remove(producer);
                self.with_route(route, io, |route, env| route.subscribe_all(preferred, env));
            }
            Follow::NotNow => _ = consumer.waiting.remove(producer),
            Follow::Full => self.turn_away(id, producer, io.0),
        }
    }

    /// Tells the application and the producer's holders that a consumer has no room for it.
    fn turn_away(&mut self, id: ConsumerId, producer: &Name, connections: &mut Connections) {
        let consumer = &mut self.consumers[id];
        if !consumer.waiting.insert(producer.clone()) {
            return;
        }
        let name = consumer.port.profile().name.to_string();
        let reason = format!(
            "it follows {MAX_PRODUCERS} producers already: retire those that have gone for good, or share them among several consumers"
        );
        let event = Event::Refused {
            consumer: name,
            producer: producer.to_string(),
            reason,
            kind: RefusalKind::Limit,
        };
        for &(link, _) in self.routing.offers.holders(producer) {
            if !connections.is_local(link) {
                connections.send(link, &Message::Denied { reason: event.to_string() });
            }
        }
        self.routing.events.push_back(event);
    }

    /// Acts on each route to a producer, and then routes every consumer of it again.
    fn reroute_all(
        &mut self,
        producer: &Name,
        io: &mut Io<'_>,
        act: impl Fn(&mut Route, &mut Env<'_>),
    ) {
        for id in self.consumer_ids() {
            if let Some(&route) = self.consumers[id].routes.get(producer) {
                self.with_route(route, io, &act);
            }
            self.route(id, producer, None, io);
        }
    }

    fn reroute(&mut self, route: RouteId, preferred: Option<ConnectionId>, io: &mut Io<'_>) {
        let (consumer, producer) =
            (self.routes[route].consumer_id(), self.routes[route].producer().clone());
        self.route(consumer, &producer, preferred, io);
    }

    pub fn handle_offer(
        &mut self,
        link: ConnectionId,
        producer: &Name,
        offer: Offer,
        io: &mut Io<'_>,
    ) -> Result<(), LinkError> {
        if self.routing.offers.insert(link, producer, offer) > MAX_PRODUCERS && !io.0.is_local(link)
        {
            return Err(LinkError::Violation("it offered too many producers"));
        }
        self.reroute_all(producer, io, |route, env| route.handle_offer(link, env));
        Ok(())
    }

    pub fn handle_withdraw(&mut self, link: ConnectionId, producer: &Name, io: &mut Io<'_>) {
        self.routing.offers.remove(link, producer);
        self.reroute_all(producer, io, |route, env| route.handle_withdraw(link, env));
    }

    pub fn handle_link_down(&mut self, link: ConnectionId, error: &LinkError, io: &mut Io<'_>) {
        for route in self.routing.last_served.remove(link).unwrap_or_default() {
            let input =
                if error.is_farewell() { TrackInput::HolderLeft } else { TrackInput::HolderLost };
            self.routes[route].set_last_active(None, &mut self.routing);
            self.routes[route].tell_consumer(input, io.1);
        }
        self.recalls.extract_if(StreamId::all_on(link), |_, _| true).for_each(drop);
        for producer in self.routing.offers.remove_link(link) {
            self.reroute_all(&producer, io, |route, env| route.handle_withdraw(link, env));
        }
    }

    /// A batch that crossed the end of its subscription is not wanted.
    pub fn wants_batch(
        &mut self,
        stream: StreamId,
        header: &FrameHeader,
    ) -> Result<bool, LinkError> {
        let subscription =
            self.route_of(stream).and_then(|route| route.subscription(stream.connection));
        subscription.map_or(Ok(false), |open| open.handle_header(header).map(|()| true))
    }

    pub fn handle_batch(
        &mut self,
        stream: StreamId,
        header: &FrameHeader,
        body: Chunk,
        now: Instant,
    ) -> Result<(), LinkError> {
        self.route_of(stream)
            .map_or(Ok(()), |route| route.handle_batch(stream.connection, header, body, now))
    }

    pub fn handle_ask(&mut self, stream: StreamId, asked: Asked, now: Instant) {
        if let Some(route) = self.route_of(stream) {
            route.tell_consumer(TrackInput::Ask(asked), now);
        }
    }

    pub fn handle_synced(&mut self, stream: StreamId, mark: Position, io: &mut Io<'_>) {
        if let Some(&route) = self.routing.streams.get(&stream) {
            self.with_route(route, io, |route, env| {
                route.handle_synced(stream.connection, mark, env)
            });
        }
    }

    pub fn handle_end(&mut self, stream: StreamId, ending: Ending, io: &mut Io<'_>) {
        let Some(&route) = self.routing.streams.get(&stream) else { return };
        if self.with_route(route, io, |route, env| route.handle_end(stream.connection, ending, env))
        {
            self.timers
                .expire_by((self.routes[route].consumer_id(), Timer::Retry), io.1 + RETRY_PAUSE);
        }
        self.reroute(route, None, io);
    }

    pub fn handle_ahead(&mut self, stream: StreamId, io: &mut Io<'_>) {
        if let Some(&route) = self.routing.streams.get(&stream)
            && self.with_route(route, io, |route, env| route.handle_ahead(stream.connection, env))
        {
            self.reroute(route, Some(stream.connection), io);
        }
    }

    pub fn handle_roster(
        &mut self,
        stream: StreamId,
        changes: Vec<(Name, Option<RosterEntry>)>,
        is_last: bool,
        now: Instant,
    ) -> Result<(), LinkError> {
        let Some(&route) = self.routing.streams.get(&stream) else { return Ok(()) };
        let (route, link) = (&mut self.routes[route], stream.connection);
        // An origin that has been succeeded no longer says who the consumers are.
        let holders = self.routing.offers.holders(route.producer()).iter();
        let latest = holders.max_by_key(|(id, offer)| (offer.latest.epoch.term, *id == link));
        let is_wanted = is_last
            && self.consumers[route.consumer_id()].port.profile().kind == ConsumerKind::Relay
            && latest.is_some_and(|(id, _)| *id == link);
        let Some(subscription) = route.subscription(link) else { return Ok(()) };
        let roster = subscription.handle_roster(changes)?;
        if let Some(roster) = is_wanted.then(|| roster.clone()) {
            route.tell_consumer(TrackInput::Roster(roster), now);
        }
        Ok(())
    }

    /// Every consumer answers, and so does each that is run before the recall ends.
    pub fn handle_recall(
        &mut self,
        stream: StreamId,
        producer: Name,
        head: Position,
        publisher: &Publisher,
        io: &mut Io<'_>,
    ) -> Result<(), LinkError> {
        let unsent = io.0.get(stream.connection).map_or(0, |open| open.encoder.records_len());
        let open_recalls = self.recalls.range(StreamId::all_on(stream.connection)).count();
        if open_recalls >= MAX_PRODUCERS || unsent > MAX_HAND_BACK {
            return Err(LinkError::ByUs("it has asked for too much back at once".into()));
        }
        self.recalls.insert(stream, (producer, head));
        self.consumer_ids().into_iter().for_each(|id| self.hand_back(id, stream, publisher, io));
        Ok(())
    }

    pub fn handle_recalled(&mut self, stream: StreamId) {
        self.recalls.remove(&stream);
    }

    fn hand_back(
        &mut self,
        id: ConsumerId,
        stream: StreamId,
        publisher: &Publisher,
        io: &mut Io<'_>,
    ) {
        let (consumer, (producer, head)) = (&self.consumers[id], self.recalls[&stream].clone());
        let (profile, route) = (consumer.port.profile(), consumer.routes.get(&producer).copied());
        let Some(encoder) = io.0.get_mut(stream.connection).map(|open| &mut open.encoder) else {
            return;
        };
        // A relay has those ops in its copy too, and there they have outlasted any restart.
        if let Some(copy) =
            publisher.copy_of(&producer).filter(|_| profile.kind == ConsumerKind::Relay)
        {
            for span in copy.spans_after(head, profile.max_window + MAX_BATCH, MAX_BATCH) {
                let (from, to) = (span.from.position, span.to.position);
                encoder.returned_batch(stream.number, from, to, Payload::Leased(span.records));
            }
        }
        for batch in route.iter().flat_map(|&route| self.routes[route].unsynced_after(head)) {
            let payload = Payload::Received(batch.records.clone());
            encoder.returned_batch(stream.number, batch.from, batch.to, payload);
        }
        let position =
            consumer.port.view(&producer).map_or(Position::START, |track| track.progress.received);
        let returned =
            Message::Returned { stream: stream.number, consumer: profile.name.clone(), position };
        io.0.send(stream.connection, &returned);
        if let Some(route) = route
            && self.with_route(route, io, Route::end_unsynced_subscription)
        {
            self.reroute(route, None, io);
        }
    }

    /// Acts on a consumer that has notified the loop. Returns whether its updates have been taken.
    pub fn handle_consumer_ready(&mut self, id: ConsumerId, io: &mut Io<'_>) -> bool {
        let urgency = self.consumers.get(id).map_or(Urgency::None, |it| it.port.poll_urgency());
        match urgency {
            Urgency::None => {}
            Urgency::Soon => self.timers.expire_by((id, Timer::Report), io.1 + REPORT_LAG),
            Urgency::Now => self.apply_updates(id, io),
        }
        urgency == Urgency::Now
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn handle_timeout(&mut self, io: &mut Io<'_>) {
        while let Some((id, timer)) = self.timers.pop_expired(io.1) {
            match timer {
                Timer::Report => self.apply_updates(id, io),
                Timer::Retry => {
                    for route in Vec::from_iter(self.consumers[id].routes.values().copied()) {
                        if self.with_route(route, io, Route::prepare_retry) {
                            self.reroute(route, None, io);
                        }
                    }
                }
            }
        }
    }

    fn apply_updates(&mut self, id: ConsumerId, io: &mut Io<'_>) {
        let mut updates = mem::take(&mut self.updates);
        self.consumers[id].port.take_updates(&mut updates);
        let has_stopped = mem::take(&mut updates.has_stopped);
        for producer in updates.dropped.drain(..) {
            self.remove_route(id, &producer, io);
            self.route(id, &producer, None, io);
        }
        for track in updates.tracks.drain(..) {
            let must_end = has_stopped || track.must_resubscribe || track.halt.is_some();
            if let Some(&route) = self.consumers[id].routes.get(&track.producer) {
                self.with_route(route, io, |route, env| {
                    route.report(&track, env);
                    if must_end {
                        route.unsubscribe_all(track.halt.as_ref(), env);
                    }
                });
            }
            if must_end && !has_stopped {
                self.route(id, &track.producer, None, io);
            }
        }
        if mem::take(&mut updates.has_room) && !has_stopped {
            while let Some(producer) = self.consumers[id].waiting.first().cloned() {
                self.route(id, &producer, None, io);
                if self.consumers[id].waiting.contains(&producer) {
                    break;
                }
            }
        }
        self.updates = updates;
        if has_stopped {
            self.remove_consumer(id, io);
        }
    }

    fn remove_route(&mut self, id: ConsumerId, producer: &Name, io: &mut Io<'_>) {
        if let Some(route) = self.consumers[id].routes.remove(producer) {
            self.with_route(route, io, |route, env| {
                route.unsubscribe_all(None, env);
                route.set_last_active(None, env.routing);
            });
            self.routes.remove(route);
        }
    }

    fn remove_consumer(&mut self, id: ConsumerId, io: &mut Io<'_>) {
        while let Some(producer) = self.consumers[id].routes.keys().next().cloned() {
            self.remove_route(id, &producer, io);
        }
        [Timer::Report, Timer::Retry].into_iter().for_each(|timer| self.timers.cancel((id, timer)));
        if let Some(consumer) = self.consumers.remove(id) {
            self.by_name.remove(&consumer.port.profile().name);
        }
    }
}
