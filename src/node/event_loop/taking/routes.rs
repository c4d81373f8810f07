//! Which holder a consumer takes each producer from.
//!
//! It takes the ops over one *active* subscription. With every other holder it has a
//! *spare*, which carries only reports, so that each keeps what the consumer would need after a
//! failure and frees the rest. A holder tells a spare now and then that it has more. If nothing
//! has come between two such notices the consumer moves there, which is how a cycle of relays that
//! wait for each other finds its way back to the origin.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Subscription, Taking};
use crate::base::time::Now;
use crate::consume::{LastHolder, MAX_PRODUCERS};
use crate::event::Event;
use crate::node::event_loop::links::Links;
use crate::node::network::LinkKey;
use crate::protocol::{Intake, Tail};
use crate::wire::{Cause, Ending, Halt, Message, Name, Offer, Opening, Subscribe, Terms};

/// The pause before a holder that has declined is asked again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Route {
    pub producer: Name,
    /// The stream of the subscription on each link.
    paths: BTreeMap<LinkKey, u32>,
    active: Option<LinkKey>,
    /// The link that was active last, for as long as it is up. A holder withdraws its offer before it leaves.
    pub last_active: Option<LinkKey>,
    declined: BTreeMap<LinkKey, Ending>,
    /// The links that have said since the last batch that they have more.
    ahead: Vec<LinkKey>,
    /// A gap is believed only the second time, as a link to a holder that has the ops may be coming up.
    has_met_gap: bool,
    /// The last reason for a refusal that the application was told of.
    told: Option<String>,
    /// It outlasts every path, as it is wanted just when the origin has gone.
    pub tail: Tail,
}

impl Route {
    fn new(producer: Name) -> Self {
        Self {
            producer,
            paths: BTreeMap::new(),
            active: None,
            last_active: None,
            declined: BTreeMap::new(),
            ahead: Vec::new(),
            has_met_gap: false,
            told: None,
            tail: Tail::default(),
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = (LinkKey, u32)> {
        self.paths.iter().map(|(&key, &stream)| (key, stream))
    }

    /// Why the producer cannot be followed from here, and where a fork could be resolved to.
    ///
    /// A holder of the latest epoch is believed about a fork, as the others may share the losing
    /// branch. For anything else, every holder must have declined.
    fn verdict(
        &self,
        holders: &[LinkKey],
        offers: &BTreeMap<LinkKey, Offer>,
    ) -> Option<(Halt, Option<Opening>)> {
        let verdict = |key| match self.declined.get(key)? {
            Ending::Forked { halt, onward } => Some((halt.clone(), *onward)),
            ending @ Ending::Halted { halt } if self.has_met_gap || !is_gap(ending) => {
                Some((halt.clone(), None))
            }
            _ => None,
        };
        let epoch = holders.iter().map(|key| offers[key].latest.epoch).max()?;
        let mut latest =
            holders.iter().filter(|key| offers[key].latest.epoch == epoch).filter_map(verdict);
        let fork = latest.clone().find(|(halt, _)| halt.cause().forked_at().is_some());
        fork.or_else(|| latest.next().filter(|_| holders.iter().all(|key| verdict(key).is_some())))
    }

    /// Holders that could not serve the old position may be able to serve the new one.
    pub fn note_batch(&mut self) {
        self.ahead.clear();
        self.has_met_gap = false;
        self.declined.retain(|_, ending| !allows_spare(ending));
    }
}

fn is_gap(ending: &Ending) -> bool {
    matches!(ending, Ending::Halted { halt } if matches!(halt.cause(), Cause::Gap { .. }))
}

fn allows_spare(ending: &Ending) -> bool {
    *ending == Ending::Behind || is_gap(ending)
}

impl Taking {
    /// Gives a consumer the subscriptions that it lacks to a producer, if it follows that.
    pub(super) fn route(&mut self, index: usize, producer: &Name, links: &mut Links) {
        self.route_via(None, index, producer, links);
    }

    /// As `route`, after an offer on `key`. A holder of a higher term is moved to at once.
    pub(super) fn reconsider(
        &mut self,
        index: usize,
        producer: &Name,
        key: LinkKey,
        links: &mut Links,
    ) {
        let taker = &mut self.takers[index];
        let track = taker.scheduler.lock().find(producer);
        if let Some(route) = track.and_then(|track| taker.routes.get_mut(&track)) {
            route.declined.remove(&key);
            let term = |key| self.holders[producer].get(&key).map(|offer| offer.latest.epoch.term);
            if let Some(active) = route.active.filter(|&active| term(active) < term(key)) {
                let id = (active, route.paths[&active]);
                self.unsubscribe(id, None, links);
            }
        }
        self.route(index, producer, links);
    }

    /// Ends every subscription of a track, and forgets what its holders have said.
    pub(super) fn end_route(
        &mut self,
        index: usize,
        track: usize,
        halt: Option<&Halt>,
        links: &mut Links,
    ) {
        let taker = &mut self.takers[index];
        let Some(route) = taker.routes.get_mut(&track) else { return };
        route.declined.clear();
        // A holder that has found a fork does not know yet what the consumer has made of it.
        if let Some(halt) = halt.filter(|halt| halt.cause().forked_at().is_some()) {
            let message =
                Message::Halted { consumer: taker.scheduler.name.clone(), halt: halt.clone() };
            let holders = self.holders.get(&route.producer).into_iter().flat_map(BTreeMap::keys);
            holders
                .filter(|key| !route.paths.contains_key(key))
                .for_each(|&key| links.send(key, &message));
        }
        Vec::from_iter(route.paths())
            .into_iter()
            .for_each(|id| self.unsubscribe(id, halt.cloned(), links));
    }

    fn route_via(
        &mut self,
        preferred: Option<LinkKey>,
        index: usize,
        producer: &Name,
        links: &mut Links,
    ) {
        let Some(track) = self.track_to_route(index, producer) else { return };
        let taker = &mut self.takers[index];
        let route = taker.routes.entry(track).or_insert_with(|| Route::new(producer.clone()));
        let none = BTreeMap::new();
        let offers = self.holders.get(producer).unwrap_or(&none);
        let mut holders = Vec::from_iter(offers.keys().copied());
        holders.retain(|&key| !(taker.scheduler.is_relay && links[key].origin.is_local()));
        route.declined.retain(|key, _| holders.contains(key));
        // Two links to one node are one holder, and the link in use stands for it.
        let instance = |key: LinkKey| links[key].session.peer.as_ref().map(|peer| peer.instance);
        holders.sort_by_key(|&key| {
            (instance(key), !route.paths.contains_key(&key), !route.declined.contains_key(&key))
        });
        holders.dedup_by_key(|&mut key| instance(key));

        let open = || {
            holders.iter().copied().filter(|key| !route.declined.contains_key(key)).min_by_key(
                |&key| {
                    (
                        Reverse(offers[&key].latest.epoch),
                        !links[key].origin.is_local(),
                        offers[&key].is_copy,
                        key,
                    )
                },
            )
        };
        let chosen = route.active.is_none().then(|| preferred.or_else(open)).flatten();
        if let Some((halt, onward)) = route.verdict(&holders, offers) {
            route.declined.clear();
            let mut schedule = taker.scheduler.lock();
            if let Cause::Gap { .. } = halt.cause() {
                schedule.doubt(track, Now::read().instant);
            }
            return schedule.doom(track, halt, onward);
        }
        holders.retain(|key| {
            Some(*key) != chosen
                && !route.paths.contains_key(key)
                && route.declined.get(key).is_none_or(allows_spare)
        });
        if let Some(key) = chosen {
            if let Some(&stream) = route.paths.get(&key) {
                self.unsubscribe((key, stream), None, links);
            }
            self.subscribe(index, track, key, false, links);
        }
        holders.into_iter().for_each(|key| self.subscribe(index, track, key, true, links));
    }

    /// The consumer's track for a producer, if it is to take any more of that.
    fn track_to_route(&mut self, index: usize, producer: &Name) -> Option<usize> {
        let taker = &mut self.takers[index];
        if !taker.scheduler.patterns.matches(producer)
            || taker.scheduler.is_relay && self.origins.contains(producer)
        {
            return None;
        }
        let mut schedule = taker.scheduler.lock();
        let track = schedule.track_of(producer);
        if track.is_none() && !mem::replace(&mut taker.is_full, true) {
            let (consumer, producer) = (taker.scheduler.name.to_string(), producer.to_string());
            let reason = format!(
                "it follows {MAX_PRODUCERS} producers already: share them among several consumers"
            );
            self.events.emit(Event::Refused { consumer, producer, reason });
        }
        let (track, state) = (track?, &mut schedule.tracks[track?]);
        // Subscriptions from before a rewind end first, when the news of it is passed on.
        state.rewound &= taker.routes.get(&track).is_some_and(|route| !route.paths.is_empty());
        (!state.rewound && !state.is_ending()).then_some(track)
    }

    fn subscribe(
        &mut self,
        index: usize,
        track: usize,
        key: LinkKey,
        is_spare: bool,
        links: &mut Links,
    ) {
        let taker = &mut self.takers[index];
        let (mut schedule, Some(route)) = (taker.scheduler.lock(), taker.routes.get_mut(&track))
        else {
            return;
        };
        let intake = Intake::new(schedule.tracks[track].progress.received);
        let mut subscription = Subscription {
            taker: index,
            track,
            intake,
            is_spare,
            is_receiving: false,
            mark: None,
            roster: BTreeMap::new(),
            presence: Arc::default(),
            round_trip: Duration::ZERO,
        };
        let subscribe = Subscribe {
            producer: route.producer.clone(),
            consumer: taker.scheduler.name.clone(),
            report: subscription.poll_report(&schedule, route).unwrap_or_default(),
            terms: Terms {
                start: schedule.start_in(&route.producer),
                ..taker.scheduler.terms.clone()
            },
            is_spare,
            common: schedule.tracks[track].ruling().and_then(|ruling| ruling.common),
            resumes_from_holder: taker.scheduler.resumes_from_holder,
        };
        let stream = links[key].new_stream();
        links.send(key, &Message::Subscribe { stream, subscribe });
        route.paths.insert(key, stream);
        if !is_spare {
            (route.active, route.ahead) = (Some(key), Vec::new());
            route.last_active = Some(key);
            schedule.tracks[track].path = Arc::downgrade(&subscription.presence);
            schedule.tracks[track].last_holder = LastHolder::Lost;
        }
        self.subscriptions.insert((key, stream), subscription);
    }

    pub(super) fn unsubscribe(
        &mut self,
        id: (LinkKey, u32),
        halt: Option<Halt>,
        links: &mut Links,
    ) {
        links.send(id.0, &Message::Unsubscribe { stream: id.1, halt });
        self.forget(id);
    }

    /// Returns the consumer's index and the route that the subscription was a path of.
    pub(super) fn forget(&mut self, id: (LinkKey, u32)) -> Option<(usize, &mut Route)> {
        let Subscription { taker, track, .. } = self.subscriptions.remove(&id)?;
        let route = self.takers[taker].routes.get_mut(&track)?;
        route.paths.remove(&id.0);
        route.active.take_if(|&mut active| active == id.0);
        Some((taker, route))
    }

    pub fn handle_end(
        &mut self,
        key: LinkKey,
        stream: u32,
        ending: Ending,
        links: &mut Links,
        now: Instant,
    ) {
        let Some((index, route)) = self.forget((key, stream)) else { return };
        let (producer, is_retried) =
            (route.producer.clone(), is_gap(&ending) || matches!(ending, Ending::Refused { .. }));
        let news = match &ending {
            Ending::Refused { reason } => (route.told.replace(reason.clone()).as_ref()
                != Some(reason))
            .then(|| reason.clone()),
            _ => None,
        };
        let refusal = if let Ending::Refused { reason } = &ending {
            Some((reason.clone(), now))
        } else {
            None
        };
        route.declined.insert(key, ending);
        let taker = &mut self.takers[index];
        let mut schedule = taker.scheduler.lock();
        schedule
            .find(&producer)
            .into_iter()
            .for_each(|track| schedule.tracks[track].refusal.clone_from(&refusal));
        drop(schedule);
        if is_retried {
            taker.retry_at.get_or_insert(now + RETRY_PAUSE);
        }
        if let Some(reason) = news {
            self.events.emit(Event::Refused {
                consumer: taker.scheduler.name.to_string(),
                producer: producer.to_string(),
                reason,
            });
        }
        self.route(index, &producer, links);
    }

    pub(super) fn retry(&mut self, index: usize, links: &mut Links) {
        let (mut due, taker) = (Vec::new(), &mut self.takers[index]);
        for route in taker.routes.values_mut().filter(|route| !route.declined.is_empty()) {
            // A holder that is no further on may yet get the ops, so this is no halt. But it may never.
            if let Some(Ending::Halted { halt }) = route
                .declined
                .values()
                .find(|ending| (route.active.is_some() || route.has_met_gap) && is_gap(ending))
            {
                let (consumer, producer, reason) = (
                    taker.scheduler.name.to_string(),
                    route.producer.to_string(),
                    halt.to_string(),
                );
                if route.told.replace(reason.clone()).as_ref() != Some(&reason) {
                    self.events.emit(Event::Refused { consumer, producer, reason });
                }
            }
            let is_second_look =
                route.active.is_none() && !route.has_met_gap && route.declined.values().any(is_gap);
            route.has_met_gap |= is_second_look;
            route.declined.retain(|_, ending| {
                !(matches!(ending, Ending::Refused { .. }) || is_second_look && is_gap(ending))
            });
            due.push(route.producer.clone());
        }
        due.iter().for_each(|producer| self.route(index, producer, links));
    }

    pub fn handle_ahead(&mut self, key: LinkKey, stream: u32, links: &mut Links) {
        let Some(&Subscription { taker: index, track, is_spare: true, .. }) =
            self.subscriptions.get(&(key, stream))
        else {
            return;
        };
        let taker = &mut self.takers[index];
        let is_worth_asking = |route: &&mut Route| !route.declined.get(&key).is_some_and(is_gap);
        let Some(route) = taker.routes.get_mut(&track).filter(is_worth_asking) else { return };
        let (producer, active) =
            (route.producer.clone(), route.active.map(|active| (active, route.paths[&active])));
        if let Some(active) = active {
            // A path that has no credit, or is in the middle of a long batch, is not to blame.
            let subscription = &self.subscriptions[&active];
            if subscription.is_receiving || subscription.room(&taker.scheduler.lock(), route) <= 0 {
                return route.ahead.clear();
            }
            if !route.ahead.contains(&key) {
                return route.ahead.push(key);
            }
        }
        route.declined.remove(&key);
        active.into_iter().for_each(|active| self.unsubscribe(active, None, links));
        self.route_via(Some(key), index, &producer, links);
    }
}
