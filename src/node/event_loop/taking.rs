//! The consumer's side: a node's consumers, and the link over which each takes each producer.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::links::{Links, streams_of};
use crate::consume::{MAX_PRODUCERS, Schedule, Scheduler, Urgency};
use crate::event::{Event, Events};
use crate::node::network::LinkKey;
use crate::protocol::{Chunk, Intake, LinkError};
use crate::time::earlier;
use crate::wire::{Asked, Ending, FrameHeader, Message, Name, Report, Subscribe};

/// How long progress that nobody waits for may go unreported.
const REPORT_LAG: Duration = Duration::from_millis(20);
/// The pause after a holder has refused a subscription.
const REFUSAL_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Taking {
    takers: Slab<Taker>,
    subscriptions: BTreeMap<(LinkKey, u32), Subscription>,
    /// The links that offer each producer, and the producers that each link offers.
    holders: BTreeMap<Name, BTreeSet<LinkKey>>,
    offers: BTreeMap<LinkKey, BTreeSet<Name>>,
    /// Kept for its memory.
    news: Vec<usize>,
    events: Events,
}

/// A consumer, as the loop knows it.
struct Taker {
    scheduler: Arc<Scheduler>,
    /// The one subscription of each track that has one.
    routes: BTreeMap<usize, (LinkKey, u32)>,
    /// The last reason for which each producer was refused, and when to try those again.
    refused: BTreeMap<Name, String>,
    retry_at: Option<Instant>,
    report_at: Option<Instant>,
    /// For an inline consumer: whether it has been given something, and when else it has work.
    has_input: bool,
    work_at: Option<Instant>,
}

struct Subscription {
    taker: usize,
    track: usize,
    producer: Name,
    intake: Intake,
}

impl Subscription {
    fn poll_report(&mut self, schedule: &Schedule) -> Option<Report> {
        let track = self.track;
        self.intake.poll_report(
            schedule.tracks[track].progress,
            schedule.room(track),
            schedule.stall(track),
        )
    }
}

impl Taking {
    pub fn new(events: Events) -> Self {
        let (takers, subscriptions, holders, offers, news) = Default::default();
        Self { takers, subscriptions, holders, offers, news, events }
    }

    pub fn is_empty(&self) -> bool {
        self.takers.is_empty()
    }

    pub fn follows(&self, producer: &str) -> bool {
        self.takers.iter().any(|(_, taker)| taker.scheduler.patterns.matches(producer))
    }

    pub fn add(&mut self, scheduler: Arc<Scheduler>, links: &mut Links, now: Instant) {
        // One that had its name, and has stopped, must unsubscribe first.
        self.poll(links, now);
        let (routes, refused, retry_at, report_at, work_at) = Default::default();
        let taker = self.takers.insert(Taker {
            scheduler,
            routes,
            refused,
            retry_at,
            report_at,
            has_input: false,
            work_at,
        });
        for producer in Vec::from_iter(self.holders.keys().cloned()) {
            self.subscribe(taker, &producer, links);
        }
    }

    pub fn stop_all(&self) {
        self.takers.iter().for_each(|(_, taker)| taker.scheduler.stop());
    }

    pub fn handle_offer(
        &mut self,
        key: LinkKey,
        producer: Name,
        links: &mut Links,
    ) -> Result<(), LinkError> {
        let offers = self.offers.entry(key).or_default();
        if offers.len() >= MAX_PRODUCERS {
            return Err(LinkError::Violation("it offered too many producers"));
        }
        offers.insert(producer.clone());
        self.holders.entry(producer.clone()).or_default().insert(key);
        self.subscribe_all(&producer, links);
        Ok(())
    }

    pub fn handle_withdraw(&mut self, key: LinkKey, producer: &Name, links: &mut Links) {
        while let Some((&id, _)) =
            self.subscriptions.range(streams_of(key)).find(|(_, open)| open.producer == *producer)
        {
            // It may have crossed the withdrawal, and reached a producer that was opened since.
            links.send(key, &Message::Unsubscribe { stream: id.1, halt: None });
            self.forget(id);
        }
        self.offers.entry(key).or_default().remove(producer);
        self.lose_holder(key, producer, links);
    }

    pub fn link_down(&mut self, key: LinkKey, links: &mut Links) {
        while let Some((&id, _)) = self.subscriptions.range(streams_of(key)).next() {
            self.forget(id);
        }
        for producer in self.offers.remove(&key).unwrap_or_default() {
            self.lose_holder(key, &producer, links);
        }
    }

    fn lose_holder(&mut self, key: LinkKey, producer: &Name, links: &mut Links) {
        let Some(holders) = self.holders.get_mut(producer) else { return };
        holders.remove(&key);
        if holders.is_empty() {
            self.holders.remove(producer);
            self.takers.iter_mut().for_each(|(_, taker)| drop(taker.refused.remove(producer)));
        }
        self.subscribe_all(producer, links);
    }

    fn forget(&mut self, id: (LinkKey, u32)) -> Option<Subscription> {
        self.subscriptions.remove(&id).inspect(|ended| {
            self.takers[ended.taker].routes.remove(&ended.track);
        })
    }

    fn subscribe_all(&mut self, producer: &Name, links: &mut Links) {
        for taker in Vec::from_iter(self.takers.iter().map(|(taker, _)| taker)) {
            self.subscribe(taker, producer, links);
        }
    }

    /// Subscribes, if the consumer follows the producer, has no subscription, and a link offers it.
    fn subscribe(&mut self, index: usize, producer: &Name, links: &mut Links) {
        let scheduler = self.takers[index].scheduler.clone();
        let holder = self.holders.get(producer).and_then(|holders| holders.first());
        let Some(&key) = holder.filter(|_| scheduler.patterns.matches(producer)) else { return };
        let mut schedule = scheduler.lock();
        let Some(track) = schedule.track_of(producer) else {
            let reason = format!(
                "it follows {MAX_PRODUCERS} producers already: share them among several consumers"
            );
            return self.refuse(index, producer.clone(), reason);
        };
        let routes = &mut self.takers[index].routes;
        if routes.contains_key(&track) || schedule.tracks[track].is_ending() {
            return;
        }
        schedule.tracks[track].rewound = false;
        let intake = Intake::new(schedule.tracks[track].progress.received);
        let mut subscription =
            Subscription { taker: index, track, producer: producer.clone(), intake };
        let report = subscription.poll_report(&schedule).unwrap_or_default();
        let stream = links[key].new_stream();
        let subscribe =
            Subscribe { producer: producer.clone(), consumer: scheduler.name.clone(), report };
        links.send(key, &Message::Subscribe { stream, subscribe });
        routes.insert(track, (key, stream));
        self.subscriptions.insert((key, stream), subscription);
    }

    fn refuse(&mut self, index: usize, producer: Name, reason: String) {
        let taker = &mut self.takers[index];
        if taker.refused.insert(producer.clone(), reason.clone()).as_ref() != Some(&reason) {
            let consumer = taker.scheduler.name.to_string();
            self.events.emit(Event::Refused { consumer, producer: producer.to_string(), reason });
        }
    }

    pub fn handle_end(&mut self, key: LinkKey, stream: u32, ending: Ending, now: Instant) {
        let Some(Subscription { taker, track, producer, .. }) = self.forget((key, stream)) else {
            return;
        };
        match ending {
            Ending::Halted { halt } => self.takers[taker].scheduler.lock().doom(track, halt),
            Ending::Refused { reason } => {
                self.takers[taker].retry_at.get_or_insert(now + REFUSAL_PAUSE);
                self.refuse(taker, producer, reason);
            }
        }
    }

    pub fn handle_ask(&mut self, key: LinkKey, stream: u32, asked: Asked) {
        if let Some(subscription) = self.subscriptions.get(&(key, stream)) {
            self.takers[subscription.taker].scheduler.lock().ask(subscription.track, asked);
        }
    }

    /// A batch that crossed the end of its subscription is not wanted.
    pub fn wants(&self, key: LinkKey, header: &FrameHeader) -> Result<bool, LinkError> {
        let subscription = self.subscriptions.get(&(key, header.stream()));
        subscription
            .map_or(Ok(false), |subscription| subscription.intake.admit(header).map(|()| true))
    }

    pub fn handle_batch(
        &mut self,
        key: LinkKey,
        header: &FrameHeader,
        body: Chunk,
    ) -> Result<(), LinkError> {
        if let Some(subscription) = self.subscriptions.get_mut(&(key, header.stream())) {
            let checked = subscription.intake.check(header, body)?;
            let taker = &mut self.takers[subscription.taker];
            taker.scheduler.lock().receive(subscription.track, checked);
            taker.has_input = taker.scheduler.is_inline();
        }
        Ok(())
    }

    pub fn is_due(&self) -> bool {
        self.takers.iter().any(|(_, taker)| match taker.scheduler.urgency() {
            Urgency::None => false,
            Urgency::Soon => taker.report_at.is_none(),
            Urgency::Now => true,
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = self
            .takers
            .iter()
            .map(|(_, taker)| earlier(taker.report_at, earlier(taker.retry_at, taker.work_at)));
        deadlines.flatten().min()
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
                for producer in Vec::from_iter(taker.refused.keys().cloned()) {
                    self.subscribe(index, &producer, links);
                }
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
            let state = &schedule.tracks[track];
            rewound.extend((state.rewound && !is_over).then(|| state.producer.clone()));
            let Some(&(key, stream)) = self.takers[index].routes.get(&track) else { continue };
            let subscription = self.subscriptions.get_mut(&(key, stream));
            // A sink that has jumped may be past what this subscription has sent.
            if let Some(report) =
                subscription.filter(|_| !state.rewound).and_then(|open| open.poll_report(&schedule))
            {
                links.send(key, &Message::Report { stream, report });
            }
            if is_over || state.rewound || state.halt.is_some() {
                links.send(key, &Message::Unsubscribe { stream, halt: state.halt.clone() });
                self.forget((key, stream));
            }
        }
        drop(schedule);
        (self.news, self.takers[index].report_at) = (news, None);
        rewound.iter().for_each(|producer| self.subscribe(index, producer, links));
        if is_over {
            self.takers.remove(index);
        }
    }
}
