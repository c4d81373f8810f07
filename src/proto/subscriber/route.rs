//! Which holder one consumer takes one producer from.
//!
//! It takes the ops over one *active* subscription. With every other holder it has a
//! *spare*, which carries only reports, so that each keeps what the consumer would need after a
//! failure and frees the rest. A holder tells a spare now and then that it has more. If nothing
//! has come between two such notices the consumer moves there, which is how a cycle of relays that
//! wait for each other finds its way back to the origin.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::offers::OfferTable;
use super::port::{ConsumerKind, ConsumerPort, TrackInput, TrackView};
use super::subscription::Subscription;
use super::unsynced::UnsyncedBatches;
use crate::base::buffer::Chunk;
use crate::error::LinkError;
use crate::event::Event;
use crate::proto::batch::CheckedBatch;
use crate::proto::connection::Connections;
use crate::proto::peer::{ConnectionId, StreamId};
use crate::wire::{
    Cause, Ending, FrameHeader, Halt, Message, Name, Offer, Opening, Position, Refusal,
    RefusalKind, Report, Seq, Subscribe, Terms,
};

slotmap::new_key_type! {
    pub(crate) struct ConsumerId;
    pub(super) struct RouteId;
}

/// What all the routes of a node share.
#[derive(Default)]
pub(super) struct Routing {
    pub offers: OfferTable,
    /// The route of each subscription.
    pub streams: BTreeMap<StreamId, RouteId>,
    /// For each link, the routes to which it was the last to bring ops.
    pub last_served: SecondaryMap<ConnectionId, BTreeSet<RouteId>>,
    pub events: VecDeque<Event>,
}

/// What a route needs in order to act.
pub(super) struct Env<'a> {
    pub routing: &'a mut Routing,
    pub connections: &'a mut Connections,
    pub now: Instant,
}

pub(super) struct Route {
    id: RouteId,
    consumer_id: ConsumerId,
    consumer: Arc<dyn ConsumerPort>,
    producer: Name,
    /// At most one on each link.
    subscriptions: SmallVec<[Subscription; 1]>,
    active: Option<ConnectionId>,
    /// It outlasts the subscription, because a holder withdraws its offer before it says goodbye.
    last_active: Option<ConnectionId>,
    declined: BTreeMap<ConnectionId, Ending>,
    /// The links that have said since the last batch that they have more.
    ahead: Vec<ConnectionId>,
    /// A gap is believed only the second time, as a link to a holder that has the ops may be coming up.
    has_seen_gap: bool,
    /// The reasons of the latest refusals that the application has been told of.
    reported_refusals: VecDeque<String>,
    /// They outlast every subscription, as they are wanted just when the origin has gone.
    unsynced: UnsyncedBatches,
}

fn gap_of(ending: &Ending) -> Option<&Halt> {
    let Ending::Halted { halt } = ending else { return None };
    matches!(halt.cause(), Cause::Gap { .. }).then_some(halt)
}

fn is_gap(ending: &Ending) -> bool {
    gap_of(ending).is_some()
}

/// Such a holder may be able to serve a later position.
fn allows_spare(ending: &Ending) -> bool {
    *ending == Ending::Behind || is_gap(ending)
}

impl Route {
    pub fn new(
        id: RouteId,
        consumer_id: ConsumerId,
        consumer: Arc<dyn ConsumerPort>,
        producer: Name,
    ) -> Self {
        Self {
            id,
            consumer_id,
            consumer,
            producer,
            subscriptions: SmallVec::new(),
            active: None,
            last_active: None,
            declined: BTreeMap::new(),
            ahead: Vec::new(),
            has_seen_gap: false,
            reported_refusals: VecDeque::new(),
            unsynced: UnsyncedBatches::default(),
        }
    }

    pub fn consumer_id(&self) -> ConsumerId {
        self.consumer_id
    }

    pub fn producer(&self) -> &Name {
        &self.producer
    }

    pub fn is_subscribed(&self) -> bool {
        !self.subscriptions.is_empty()
    }

    pub fn subscription(&mut self, link: ConnectionId) -> Option<&mut Subscription> {
        self.subscriptions.iter_mut().find(|open| open.id().connection == link)
    }

    fn index_of(&self, link: ConnectionId) -> Option<usize> {
        self.subscriptions.iter().position(|open| open.id().connection == link)
    }

    pub fn tell_consumer(&self, input: TrackInput, now: Instant) {
        self.consumer.handle(&self.producer, input, now);
    }

    /// The holders that it can use. Two links to one node are one holder, and the link in use stands for it.
    fn holders(&self, env: &Env<'_>) -> Vec<(ConnectionId, Offer)> {
        let is_relay = self.consumer.profile().kind == ConsumerKind::Relay;
        let mut holders = env.routing.offers.holders(&self.producer).to_vec();
        holders.retain(|&(link, _)| !(is_relay && env.connections.is_local(link)));
        let instance = |link| Some(env.connections.get(link)?.peer()?.instance);
        holders.sort_by_key(|&(link, _)| {
            (
                instance(link),
                self.index_of(link).is_none(),
                !self.declined.contains_key(&link),
                link,
            )
        });
        holders.dedup_by_key(|&mut (link, _)| instance(link));
        holders
    }

    /// Makes the subscriptions that it lacks, with `preferred` as the active one if it has none. If no
    /// holder can serve the consumer, that is told instead.
    pub fn subscribe_all(&mut self, preferred: Option<ConnectionId>, env: &mut Env<'_>) {
        let holders = self.holders(env);
        if let Some((halt, onward)) = self.verdict(&holders) {
            self.declined.clear();
            return self.tell_consumer(TrackInput::Verdict { halt, onward }, env.now);
        }
        let willing = holders.iter().filter(|(link, _)| !self.declined.contains_key(link));
        let best = willing.min_by_key(|&&(link, offer)| {
            let is_local = env.connections.is_local(link);
            (
                !(is_local && offer.is_member),
                Reverse(offer.latest.epoch),
                !is_local,
                offer.is_copy,
                link,
            )
        });
        if self.active.is_none()
            && let Some(link) = preferred.or(best.map(|&(link, _)| link))
        {
            self.unsubscribe(link, None, env);
            self.active = Some(link);
            self.ahead.clear();
            self.set_last_active(Some(link), env.routing);
            self.tell_consumer(TrackInput::Subscribed, env.now);
            self.subscribe(link, env);
        }
        for (link, _) in holders {
            if self.index_of(link).is_none() && self.declined.get(&link).is_none_or(allows_spare) {
                self.subscribe(link, env);
            }
        }
    }

    /// Why the producer cannot be followed from here, and where a fork could be resolved to.
    ///
    /// A holder of the latest epoch is believed about a fork, as the others may share the losing
    /// branch. For anything else, every holder must have declined.
    fn verdict(&self, holders: &[(ConnectionId, Offer)]) -> Option<(Halt, Option<Opening>)> {
        let verdict_of = |(link, _): &(ConnectionId, Offer)| match self.declined.get(link)? {
            Ending::Forked { halt, onward } => Some((halt.clone(), *onward)),
            ending @ Ending::Halted { halt } if self.has_seen_gap || !is_gap(ending) => {
                Some((halt.clone(), None))
            }
            _ => None,
        };
        let epoch = holders.iter().map(|(_, offer)| offer.latest.epoch).max()?;
        let mut latest =
            holders.iter().filter(|(_, offer)| offer.latest.epoch == epoch).filter_map(verdict_of);
        let fork = latest.clone().find(|(halt, _)| halt.cause().forked_at().is_some());
        let have_all_declined = holders.iter().all(|holder| verdict_of(holder).is_some());
        fork.or_else(|| latest.next().filter(|_| have_all_declined))
    }

    fn subscribe(&mut self, link: ConnectionId, env: &mut Env<'_>) {
        let (Some(mut track), Some(connection)) =
            (self.consumer.view(&self.producer), env.connections.get_mut(link))
        else {
            return;
        };
        let id = StreamId { connection: link, number: connection.new_stream() };
        self.subscriptions.push(Subscription::new(id, track.progress.received));
        env.routing.streams.insert(id, self.id);
        // A stall goes in a report of its own, which can carry its obstacle.
        let stall = track.stall.take();
        let report =
            self.poll_report(self.subscriptions.len() - 1, &track, env).unwrap_or_default();
        let profile = self.consumer.profile();
        let subscribe = Subscribe {
            producer: self.producer.clone(),
            consumer: profile.name.clone(),
            report,
            terms: Terms { start: profile.start_in(&self.producer), ..profile.terms.clone() },
            is_spare: self.active != Some(link),
            common: track.common,
            resumes_from_holder: profile.resumes_from_holder,
        };
        env.connections.send(link, &Message::Subscribe { stream: id.number, subscribe });
        if stall.is_some() {
            self.report(&TrackView { stall, ..track }, env);
        }
    }

    /// Ends the subscription on a link, if it has one.
    pub fn unsubscribe(&mut self, link: ConnectionId, halt: Option<Halt>, env: &mut Env<'_>) {
        if let Some(stream) = self.remove_subscription(link, env) {
            env.connections.send(link, &Message::Unsubscribe { stream, halt });
        }
    }

    /// Returns its stream's number.
    pub fn remove_subscription(&mut self, link: ConnectionId, env: &mut Env<'_>) -> Option<u32> {
        let id = self.subscriptions.remove(self.index_of(link)?).id();
        env.routing.streams.remove(&id);
        if self.active.take_if(|&mut active| active == link).is_some() {
            self.tell_consumer(TrackInput::Unsubscribed, env.now);
        }
        Some(id.number)
    }

    /// Ends every subscription, and forgets what the holders have said.
    pub fn unsubscribe_all(&mut self, halt: Option<&Halt>, env: &mut Env<'_>) {
        self.declined.clear();
        // A holder that has found a fork does not know yet what the consumer has made of it.
        if let Some(halt) = halt.filter(|halt| halt.cause().forked_at().is_some()) {
            let consumer = self.consumer.profile().name.clone();
            let message = Message::Halted { consumer, halt: halt.clone() };
            for &(link, _) in env.routing.offers.holders(&self.producer) {
                if self.index_of(link).is_none() {
                    env.connections.send(link, &message);
                }
            }
        }
        while let Some(link) = self.subscriptions.first().map(|open| open.id().connection) {
            self.unsubscribe(link, halt.cloned(), env);
        }
    }

    pub fn set_last_active(&mut self, link: Option<ConnectionId>, routing: &mut Routing) {
        if let Some(old) = std::mem::replace(&mut self.last_active, link) {
            routing.last_served.get_mut(old).map(|routes| routes.remove(&self.id));
        }
        if let Some(routes) = link.and_then(|link| routing.last_served.entry(link)) {
            routes.or_default().insert(self.id);
        }
    }

    /// The credit that the subscription at `index` may have outstanding.
    fn room(&self, index: usize, track: &TrackView, env: &Env<'_>) -> i64 {
        let subscription = &self.subscriptions[index];
        let link = subscription.id().connection;
        if self.active != Some(link) {
            return 0;
        }
        let round_trip =
            env.connections.get(link).and_then(|open| open.liveness.shortest_round_trip());
        let window = self.consumer.profile().window(round_trip.unwrap_or(Duration::ZERO));
        // What is uncommitted and what is unsynced both end with the latest batch, so the longer counts.
        let unsynced = subscription.synced().map_or(0, |_| self.unsynced.charge());
        window as i64 - track.held.max(unsynced) as i64
    }

    fn poll_report(&mut self, index: usize, track: &TrackView, env: &Env<'_>) -> Option<Report> {
        let room = self.room(index, track, env);
        self.subscriptions[index].poll_report(track.progress, room, track.stall.as_ref())
    }

    /// Reports to every holder for which there is anything new.
    pub fn report(&mut self, track: &TrackView, env: &mut Env<'_>) {
        // A sink that has jumped may be past what these subscriptions have been sent.
        if track.must_resubscribe {
            return;
        }
        for index in 0..self.subscriptions.len() {
            if let Some(report) = self.poll_report(index, track, env) {
                let StreamId { connection, number } = self.subscriptions[index].id();
                env.connections.send(connection, &report.into_message(number));
            }
        }
    }

    /// A new offer overrides what that holder has said. One of a higher term is moved to at once.
    /// But the node's own member of a replica set gets every op anyway, so that comes first.
    pub fn handle_offer(&mut self, link: ConnectionId, env: &mut Env<'_>) {
        self.declined.remove(&link);
        let offers = &env.routing.offers;
        let rank = |link| {
            let offer = offers.get(&self.producer, link)?;
            Some((offer.is_member && env.connections.is_local(link), offer.latest.epoch.term))
        };
        if let Some(active) = self.active.filter(|&active| rank(active) < rank(link)) {
            self.unsubscribe(active, None, env);
        }
    }

    /// The subscription may have crossed the withdrawal, and reached a producer that was opened since.
    pub fn handle_withdraw(&mut self, link: ConnectionId, env: &mut Env<'_>) {
        self.unsubscribe(link, None, env);
        self.declined.remove(&link);
    }

    pub fn handle_batch(
        &mut self,
        link: ConnectionId,
        header: &FrameHeader,
        body: Chunk,
        now: Instant,
    ) -> Result<(), LinkError> {
        let Some(subscription) = self.subscription(link) else { return Ok(()) };
        let (batch, synced) = (subscription.handle_body(header, body)?, subscription.synced());
        self.ahead.clear();
        self.has_seen_gap = false;
        self.declined.retain(|_, ending| !allows_spare(ending));
        // An epoch is opened only once all before it is synced.
        self.unsynced.release(Position { seq: Seq(0), ..batch.from });
        if synced.is_some_and(|mark| batch.to > mark) {
            self.unsynced.hold(&batch);
        }
        self.tell_consumer(TrackInput::Batch(batch), now);
        Ok(())
    }

    pub fn handle_synced(&mut self, link: ConnectionId, mark: Position, env: &mut Env<'_>) {
        self.subscription(link).into_iter().for_each(|open| open.handle_synced(mark));
        self.unsynced.release(mark);
        if let Some(track) = self.consumer.view(&self.producer) {
            self.report(&track, env);
        }
    }

    /// Returns whether the holder is to be asked again after a pause.
    pub fn handle_end(&mut self, link: ConnectionId, ending: Ending, env: &mut Env<'_>) -> bool {
        self.remove_subscription(link, env);
        let refusal = if let Ending::Refused { refusal } = &ending { Some(refusal) } else { None };
        self.tell_consumer(TrackInput::Declined(refusal.map(|it| it.reason.clone())), env.now);
        refusal.into_iter().for_each(|refusal| self.report_refusal(refusal.clone(), env));
        let is_retried = refusal.is_some() || is_gap(&ending);
        self.declined.insert(link, ending);
        is_retried
    }

    /// Tells the application, unless it has lately been told the same. Several holders may refuse in turn.
    fn report_refusal(&mut self, Refusal { kind, reason }: Refusal, env: &mut Env<'_>) {
        const REMEMBERED: usize = 16;
        if !self.reported_refusals.contains(&reason) {
            self.reported_refusals.truncate(REMEMBERED - 1);
            self.reported_refusals.push_front(reason.clone());
            env.routing.events.push_back(Event::Refused {
                consumer: self.consumer.profile().name.to_string(),
                producer: self.producer.to_string(),
                reason,
                kind,
            });
        }
    }

    /// Forgets refusals, so that those holders are asked again. Returns whether any holder had declined.
    pub fn prepare_retry(&mut self, env: &mut Env<'_>) -> bool {
        let has_declined = !self.declined.is_empty();
        let gap = self.declined.values().find_map(gap_of).map(Halt::to_string);
        let is_second_look = gap.is_some() && self.active.is_none() && !self.has_seen_gap;
        // A holder that is no further on may yet get the ops, so this is no halt. But it may never.
        if let Some(reason) = gap.filter(|_| !is_second_look) {
            self.report_refusal(Refusal { kind: RefusalKind::Gap, reason }, env);
        }
        self.has_seen_gap |= is_second_look;
        self.declined.retain(|_, ending| {
            !(matches!(ending, Ending::Refused { .. }) || is_second_look && is_gap(ending))
        });
        has_declined
    }

    /// Returns whether the consumer should move to this holder, and has left its active one for that.
    pub fn handle_ahead(&mut self, link: ConnectionId, env: &mut Env<'_>) -> bool {
        if self.active == Some(link) || self.declined.get(&link).is_some_and(is_gap) {
            return false;
        }
        if let Some(active) = self.active
            && let Some(index) = self.index_of(active)
        {
            // A path that has no credit, or is in the middle of a long batch, is not to blame.
            let track = self.consumer.view(&self.producer);
            let has_room = track.is_some_and(|track| self.room(index, &track, env) > 0);
            if self.subscriptions[index].is_receiving() || !has_room {
                self.ahead.clear();
                return false;
            }
            if !self.ahead.contains(&link) {
                self.ahead.push(link);
                return false;
            }
            self.unsubscribe(active, None, env);
        }
        self.declined.remove(&link);
        true
    }

    pub fn unsynced_after(&self, position: Position) -> impl Iterator<Item = &CheckedBatch> {
        self.unsynced.after(position)
    }

    /// Ends the subscription that brings unsynced batches, and returns whether there was one. After a
    /// recall has been answered, nothing from the producer's last life may still arrive.
    pub fn end_unsynced_subscription(&mut self, env: &mut Env<'_>) -> bool {
        let eager = self.subscriptions.iter().find(|open| open.synced().is_some());
        let link = eager.map(|open| open.id().connection);
        link.inspect(|&link| self.unsubscribe(link, None, env)).is_some()
    }
}
