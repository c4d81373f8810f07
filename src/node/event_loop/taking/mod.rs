//! The consumer's side: a node's consumers and relays, and their subscriptions.

mod handback;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::routes::Route;
use super::links::{Links, streams_of};
use super::serving::Serving;
use crate::base::time::earlier;
use crate::consume::{LastHolder, MAX_PRODUCERS, Schedule, Scheduler, Urgency};
use crate::event::Events;
use crate::node::network::LinkKey;
use crate::protocol::{Chunk, Intake, LinkError};
use crate::ring::MAX_CONSUMERS;
use crate::wire::{Asked, FrameHeader, Heir, Heirs, Message, Name, Offer, Position, Report, Seq};

/// How long progress that nobody waits for may go unreported.
const REPORT_LAG: Duration = Duration::from_millis(20);

pub(super) struct Taking {
    takers: Slab<Taker>,
    subscriptions: BTreeMap<(LinkKey, u32), Subscription>,
    /// The links that offer each producer, and the producers that each link offers.
    holders: BTreeMap<Name, BTreeMap<LinkKey, Offer>>,
    offers: BTreeMap<LinkKey, BTreeSet<Name>>,
    /// This node's own producers, which its relays leave alone.
    pub origins: BTreeSet<Name>,
    /// The producers that want their tails back, each with where it ends.
    recalls: BTreeMap<(LinkKey, u32), (Name, Position)>,
    /// Kept for its memory.
    news: Vec<usize>,
    events: Events,
}

/// A consumer, as the loop knows it.
struct Taker {
    scheduler: Arc<Scheduler>,
    /// By track.
    routes: BTreeMap<usize, Route>,
    /// Whether it has been said that the consumer follows as many producers as it can.
    is_full: bool,
    /// When to try again the holders that have declined.
    retry_at: Option<Instant>,
    report_at: Option<Instant>,
    /// For an inline consumer: whether it has been given something, and when else it has work.
    has_input: bool,
    work_at: Option<Instant>,
}

struct Subscription {
    taker: usize,
    track: usize,
    intake: Intake,
    is_spare: bool,
    /// The header of a batch has arrived, and its body has not.
    is_receiving: bool,
    /// The holder's synced mark, if it sends what lies beyond that.
    mark: Option<Position>,
    roster: Heirs,
    /// Shows its track that it is there, unless it is a spare.
    presence: Arc<()>,
    /// The shortest of its link so far.
    round_trip: Duration,
}

impl Subscription {
    /// What is uncommitted and what is unsynced both end with the latest batch, so the longer counts.
    fn room(&self, schedule: &Schedule, route: &Route) -> i64 {
        let unsynced = self.mark.map_or(0, |_| route.tail.charge);
        schedule.window(self.round_trip) as i64
            - schedule.tracks[self.track].held.max(unsynced) as i64
    }

    fn poll_report(&mut self, schedule: &Schedule, route: &Route) -> Option<Report> {
        let (track, room) =
            (self.track, if self.is_spare { 0 } else { self.room(schedule, route) });
        self.intake.poll_report(schedule.tracks[track].progress, room, schedule.stall(track))
    }
}

impl Taking {
    pub fn new(events: Events) -> Self {
        let (takers, subscriptions, holders, offers, origins, recalls, news) = Default::default();
        Self { takers, subscriptions, holders, offers, origins, recalls, news, events }
    }

    pub fn is_empty(&self) -> bool {
        self.takers.is_empty()
    }

    /// Whether a consumer would read this producer from the node's own rings.
    pub fn follows(&self, producer: &str) -> bool {
        self.takers.iter().any(|(_, taker)| {
            !taker.scheduler.is_relay && taker.scheduler.patterns.matches(producer)
        })
    }

    pub fn add(
        &mut self,
        scheduler: Arc<Scheduler>,
        serving: &Serving,
        links: &mut Links,
        now: Instant,
    ) {
        // One that had its name, and has stopped, must unsubscribe first.
        self.poll(links, now);
        let (routes, retry_at, report_at, work_at) = Default::default();
        let taker = self.takers.insert(Taker {
            scheduler,
            routes,
            is_full: false,
            retry_at,
            report_at,
            has_input: false,
            work_at,
        });
        for producer in Vec::from_iter(self.holders.keys().cloned()) {
            self.route(taker, &producer, links);
        }
        for id in Vec::from_iter(self.recalls.keys().copied()) {
            self.hand_back(taker, id, serving, links);
        }
    }

    /// The furthest that any peer has offered of a producer.
    pub fn latest(&self, producer: &str) -> Position {
        self.holders
            .get(producer)
            .into_iter()
            .flat_map(BTreeMap::values)
            .map(|offer| offer.latest)
            .max()
            .unwrap_or_default()
    }

    /// Has the relays let go of a producer that this node has opened itself.
    pub fn add_origin(&mut self, producer: &Name, now: Instant) {
        self.origins.insert(producer.clone());
        for (_, taker) in self.takers.iter().filter(|(_, taker)| taker.scheduler.is_relay) {
            taker.scheduler.lock().let_go(producer, now);
        }
    }

    pub fn stop_all(&self) {
        self.takers.iter().for_each(|(_, taker)| taker.scheduler.stop());
    }

    pub fn handle_offer(
        &mut self,
        key: LinkKey,
        producer: Name,
        offer: Offer,
        links: &mut Links,
    ) -> Result<(), LinkError> {
        let offers = self.offers.entry(key).or_default();
        if offers.len() >= MAX_PRODUCERS && !offers.contains(&producer) {
            return Err(LinkError::Violation("it offered too many producers"));
        }
        offers.insert(producer.clone());
        self.holders.entry(producer.clone()).or_default().insert(key, offer);
        for taker in Vec::from_iter(self.takers.iter().map(|(taker, _)| taker)) {
            self.reconsider(taker, &producer, key, links);
        }
        Ok(())
    }

    pub fn handle_withdraw(&mut self, key: LinkKey, producer: &Name, links: &mut Links) {
        let of_producer =
            |open: &Subscription| self.takers[open.taker].routes[&open.track].producer == *producer;
        for id in Vec::from_iter(
            self.subscriptions
                .range(streams_of(key))
                .filter(|(_, open)| of_producer(open))
                .map(|(&id, _)| id),
        ) {
            // It may have crossed the withdrawal, and reached a producer that was opened since.
            self.unsubscribe(id, None, links);
        }
        self.offers.entry(key).or_default().remove(producer);
        self.lose_holder(key, producer, links);
    }

    /// `is_farewell` says that the peer has shut down in good order.
    pub fn link_down(&mut self, key: LinkKey, is_farewell: bool, links: &mut Links) {
        for (_, taker) in &mut self.takers {
            for (&track, route) in &mut taker.routes {
                if route.last_active.take_if(|&mut last| last == key).is_some() {
                    taker.scheduler.lock().tracks[track].last_holder =
                        if is_farewell { LastHolder::Left } else { LastHolder::Lost };
                }
            }
        }
        self.recalls.extract_if(streams_of(key), |_, _| true).for_each(drop);
        while let Some((&id, _)) = self.subscriptions.range(streams_of(key)).next() {
            self.forget(id);
        }
        for producer in self.offers.remove(&key).unwrap_or_default() {
            self.lose_holder(key, &producer, links);
        }
    }

    fn lose_holder(&mut self, key: LinkKey, producer: &Name, links: &mut Links) {
        self.holders.get_mut(producer).map(|holders| holders.remove(&key));
        self.route_all(producer, links);
        if self.holders.get(producer).is_some_and(BTreeMap::is_empty) {
            self.holders.remove(producer);
        }
    }

    fn route_all(&mut self, producer: &Name, links: &mut Links) {
        for taker in Vec::from_iter(self.takers.iter().map(|(taker, _)| taker)) {
            self.route(taker, producer, links);
        }
    }

    pub fn handle_ask(&mut self, key: LinkKey, stream: u32, asked: Asked) {
        if let Some(subscription) = self.subscriptions.get(&(key, stream)) {
            self.takers[subscription.taker].scheduler.lock().ask(subscription.track, asked);
        }
    }

    /// A batch that crossed the end of its subscription is not wanted.
    pub fn wants(&mut self, key: LinkKey, header: &FrameHeader) -> Result<bool, LinkError> {
        let Some(subscription) = self.subscriptions.get_mut(&(key, header.stream())) else {
            return Ok(false);
        };
        subscription.is_receiving = true;
        subscription.intake.admit(header).map(|()| true)
    }

    pub fn handle_batch(
        &mut self,
        key: LinkKey,
        header: &FrameHeader,
        body: Chunk,
    ) -> Result<(), LinkError> {
        if let Some(subscription) = self.subscriptions.get_mut(&(key, header.stream())) {
            let checked = subscription.intake.check(header, body)?;
            subscription.is_receiving = false;
            let taker = &mut self.takers[subscription.taker];
            if let Some(route) = taker.routes.get_mut(&subscription.track) {
                route.note_batch();
                route.tail.release(Position { seq: Seq(0), ..checked.from });
                if subscription.mark.is_some_and(|mark| checked.to > mark) {
                    route.tail.hold(&checked);
                }
            }
            taker.scheduler.lock().receive(subscription.track, checked);
            taker.has_input = taker.scheduler.is_inline();
        }
        Ok(())
    }

    /// Returns a relay's roster and its producer, once that is complete.
    pub fn handle_roster(
        &mut self,
        id: (LinkKey, u32),
        changes: Vec<(Name, Option<Heir>)>,
        is_last: bool,
    ) -> Result<Option<(Name, Heirs)>, LinkError> {
        let Some(Subscription { taker, track, roster, .. }) = self.subscriptions.get_mut(&id)
        else {
            return Ok(None);
        };
        for (consumer, heir) in changes {
            match heir {
                Some(heir) => roster.insert(consumer, heir),
                None => roster.remove(&consumer),
            };
        }
        if roster.len() > MAX_CONSUMERS {
            return Err(LinkError::Violation("its roster has too many consumers"));
        }
        let taker = &self.takers[*taker];
        let producer = &taker.routes[track].producer;
        // An origin that has been succeeded no longer says who the consumers are.
        let offers = self.holders.get(producer).into_iter().flatten();
        let latest = offers.max_by_key(|&(&key, offer)| (offer.latest.epoch.term, key == id.0));
        let is_wanted =
            is_last && taker.scheduler.is_relay && latest.is_some_and(|(&key, _)| key == id.0);
        Ok(is_wanted.then(|| (producer.clone(), roster.clone())))
    }

    pub fn is_due(&self) -> bool {
        self.takers.iter().any(|(_, taker)| match taker.scheduler.urgency() {
            Urgency::None => false,
            Urgency::Soon => taker.report_at.is_none(),
            Urgency::Now => true,
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.takers
            .iter()
            .filter_map(|(_, taker)| {
                earlier(taker.report_at, earlier(taker.retry_at, taker.work_at))
            })
            .min()
    }

    /// Runs inline consumers, and passes on what is due of every consumer's news. Returns whether
    /// there was any of either.
    pub fn poll(&mut self, links: &mut Links, now: Instant) -> bool {
        let is_due = |at: &mut Option<Instant>| at.take_if(|&mut at| now >= at).is_some();
        let mut is_eventful = false;
        for index in 0..self.takers.capacity() {
            let Some(taker) = self.takers.get_mut(index) else { continue };
            let scheduler = &taker.scheduler;
            if scheduler.is_inline()
                && (mem::take(&mut taker.has_input)
                    || scheduler.urgency() == Urgency::Now
                    || is_due(&mut taker.work_at))
            {
                taker.work_at = scheduler.work(now);
                is_eventful = true;
            }
            let urgency = scheduler.urgency();
            if urgency == Urgency::Soon {
                taker.report_at.get_or_insert(now + REPORT_LAG);
            }
            let has_news = urgency == Urgency::Now || is_due(&mut taker.report_at);
            if is_due(&mut taker.retry_at) {
                self.retry(index, links);
            }
            if has_news {
                self.pass_on_news(index, links);
                is_eventful = true;
            }
        }
        is_eventful
    }

    fn pass_on_news(&mut self, index: usize, links: &mut Links) {
        let (scheduler, mut news) =
            (self.takers[index].scheduler.clone(), mem::take(&mut self.news));
        let schedule = scheduler.take_news(&mut news);
        let is_over = schedule.is_over();
        if is_over {
            news.extend(self.takers[index].routes.keys());
        }
        let mut rewound = Vec::new();
        for track in news.drain(..) {
            let (state, Some(route)) =
                (&schedule.tracks[track], self.takers[index].routes.get(&track))
            else {
                continue;
            };
            // A sink that has jumped may be past what these subscriptions have sent.
            for (key, stream) in route.paths().filter(|_| !state.rewound) {
                if let Some(report) = self.subscriptions.get_mut(&(key, stream)).and_then(|open| {
                    open.round_trip = links[key].session.shortest.unwrap_or_default();
                    open.poll_report(&schedule, route)
                }) {
                    links.send(key, &Message::Report { stream, report });
                }
            }
            if is_over || state.rewound || state.halt.is_some() {
                self.end_route(index, track, state.halt.as_ref(), links);
                rewound.extend((!is_over).then(|| state.producer.clone()));
            }
        }
        drop(schedule);
        (self.news, self.takers[index].report_at) = (news, None);
        rewound.iter().for_each(|producer| self.route(index, producer, links));
        if is_over {
            self.takers.remove(index);
        }
    }
}
