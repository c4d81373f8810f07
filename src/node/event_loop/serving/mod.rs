//! The holder's side: a node's producers and copies, and the subscriptions that it serves from them.

mod snapshot;
mod subscriber;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use self::subscriber::Body;
use self::subscriber::Subscriber;
use super::links::{Link, Links, Origin, Phase, streams_of};
use crate::event::{Event, Events};
use crate::node::host::Host;
use crate::node::network::LinkKey;
use crate::protocol::{Feed, LinkError};
use crate::ring::{Log, Stopped};
use crate::wire::{Asked, Ending, Halt, Message, Name, Report, Subscribe};

/// The least time between two notices to a spare subscription that there is more here.
const NOTICE_GAP: Duration = Duration::from_millis(200);

pub(super) struct Serving {
    producers: BTreeMap<Name, Served>,
    subscribers: BTreeMap<(LinkKey, u32), Subscriber>,
    noticed_at: Option<Instant>,
    events: Events,
    host: Arc<dyn Host>,
}

struct Served {
    log: Arc<Log>,
    /// The version of the log that has been acted on, and what its waiters asked for then.
    version: (u64, u64),
    asked: Asked,
    has_failed: bool,
    /// The one subscription of each consumer.
    consumers: BTreeMap<Name, (LinkKey, u32)>,
}

impl Serving {
    pub fn new(events: Events, host: Arc<dyn Host>) -> Self {
        Self {
            producers: BTreeMap::new(),
            subscribers: BTreeMap::new(),
            noticed_at: None,
            events,
            host,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.producers.keys()
    }

    pub fn add(&mut self, log: Arc<Log>, links: &mut Links) {
        let producer = log.producer.clone();
        let (version, asked, consumers) = Default::default();
        self.producers
            .insert(producer.clone(), Served { log, version, asked, has_failed: false, consumers });
        announce(&Message::Offer { producer }, links);
    }

    pub fn remove(&mut self, producer: &Name, links: &mut Links) {
        let Some(served) = self.producers.remove(producer) else { return };
        self.subscribers.retain(|_, subscriber| !Arc::ptr_eq(&subscriber.log, &served.log));
        return_leases(links);
        announce(&Message::Withdraw { producer: producer.clone() }, links);
    }

    pub fn link_up(&mut self, key: LinkKey, links: &mut Links) {
        if is_offered_to(&links[key]) {
            self.producers.keys().for_each(|producer| {
                links.send(key, &Message::Offer { producer: producer.clone() })
            });
        }
    }

    pub fn link_down(&mut self, key: LinkKey) {
        while let Some((&id, _)) = self.subscribers.range(streams_of(key)).next() {
            self.release(id, None);
        }
    }

    /// Returns the link that already serves this consumer, if that is why it was refused.
    pub fn handle_subscribe(
        &mut self,
        key: LinkKey,
        stream: u32,
        subscribe: Subscribe,
        links: &mut Links,
    ) -> Result<Option<LinkKey>, LinkError> {
        let id = (key, stream);
        if self.subscribers.contains_key(&id) {
            return Err(LinkError::Violation("it gave two subscriptions one number"));
        }
        let mut refuse =
            |reason| links.send(key, &Message::End { stream, ending: Ending::Refused { reason } });
        let (consumer, report) = (&subscribe.consumer, &subscribe.report);
        let Some(served) = self.producers.get_mut(&subscribe.producer) else {
            refuse("the producer has been closed".into());
            return Ok(None);
        };
        if let Some(&(rival, _)) = served.consumers.get(consumer) {
            refuse(format!(
                "another consumer called {consumer:?} is subscribed: stop it, or use another name"
            ));
            return Ok(Some(rival));
        }
        let feed = Feed::new(report, served.log.capacity() / 4)?;
        served.consumers.insert(consumer.clone(), id);
        let subscriber = Subscriber::new(served.log.clone(), &subscribe, feed, served.asked);
        let subscriber = self.subscribers.entry(id).or_insert(subscriber);
        match subscriber.admit(report.progress) {
            Ok(()) if subscriber.is_ahead() => links.send(key, &Message::Ahead { stream }),
            Ok(()) => subscriber.give_turn(id, links),
            Err(ending) => links.send(key, &self.end(id, ending)),
        }
        Ok(None)
    }

    pub fn handle_unsubscribe(&mut self, key: LinkKey, stream: u32, halt: Option<Halt>) {
        self.release((key, stream), halt);
    }

    pub fn handle_report(
        &mut self,
        key: LinkKey,
        stream: u32,
        report: Report,
        links: &mut Links,
    ) -> Result<(), LinkError> {
        let Some(subscriber) = self.subscribers.get_mut(&(key, stream)) else { return Ok(()) };
        match subscriber.handle_report(report)? {
            Some(ending) => links.send(key, &self.end((key, stream), ending)),
            None if subscriber.may_send() => subscriber.give_turn((key, stream), links),
            None => {}
        }
        Ok(())
    }

    /// Ends a subscription, and returns the message that says so.
    fn end(&mut self, id: (LinkKey, u32), ending: Ending) -> Message {
        self.release(
            id,
            if let Ending::Halted { halt } = &ending { Some(halt.clone()) } else { None },
        );
        Message::End { stream: id.1, ending }
    }

    fn release(&mut self, id: (LinkKey, u32), halt: Option<Halt>) {
        let Some(Subscriber { log, consumer, .. }) = self.subscribers.remove(&id) else { return };
        self.producers.get_mut(&log.producer).map(|served| served.consumers.remove(&consumer));
        log.unsubscribe(&consumer);
        if let Some(halt) = halt {
            log.update(&consumer, |known| known.halt = Some(halt.clone()));
            self.events.emit(Event::Halted { consumer: consumer.to_string(), halt });
        }
    }

    /// Lets consumers whose path has gone quiet find out that this one has more.
    pub fn tell_spares(&mut self, links: &mut Links, now: Instant) {
        if self.noticed_at.is_none_or(|at| now >= at + NOTICE_GAP) {
            self.noticed_at = Some(now);
            for (&(key, stream), _) in
                self.subscribers.iter().filter(|(_, subscriber)| subscriber.is_ahead())
            {
                links.send(key, &Message::Ahead { stream });
            }
        }
    }

    pub fn is_due(&self) -> bool {
        self.producers.values().any(|served| served.version != served.log.version())
    }

    /// Gives turns to the subscribers of rings that have changed. Returns whether any ring has
    /// changed in more than its head.
    pub fn poll(&mut self, links: &mut Links) -> bool {
        let (mut has_news, mut superseded) = (false, Vec::new());
        for served in self.producers.values_mut() {
            let old = mem::replace(&mut served.version, served.log.version());
            if old == served.version {
                continue;
            }
            if old.1 != served.version.1 {
                has_news = true;
                if let Some(Stopped::Superseded(halt)) = served.take_news(&self.events, links) {
                    superseded.extend(served.consumers.values().map(|&id| (id, halt.clone())));
                }
            }
            for id in served.consumers.values() {
                let Some(subscriber) = self.subscribers.get_mut(id) else { continue };
                if mem::replace(&mut subscriber.asked, served.asked) != served.asked
                    || !subscriber.has_turn && subscriber.may_send()
                {
                    subscriber.give_turn(*id, links);
                }
            }
        }
        for (id, halt) in superseded {
            links.send(id.0, &self.end(id, Ending::Halted { halt }));
        }
        has_news
    }

    /// Lets the link's subscriptions send a batch each, in turn, while there is room.
    pub fn fill(&mut self, key: LinkKey, link: &mut Link, room: &mut isize) {
        for _ in 0..link.turns.len() {
            let Some(stream) = link.turns.pop_front_if(|_| *room > 0) else { break };
            let Some(subscriber) = self.subscribers.get_mut(&(key, stream)) else { continue };
            let from = subscriber.feed.position();
            match subscriber.next_batch(&*self.host) {
                Ok(None) => {}
                Ok(Some((body, to))) => {
                    *room -= body.len() as isize;
                    subscriber.feed.sent(body.len(), to);
                    link.outbox.batch(stream, from, to, body);
                }
                Err(ending) => {
                    link.outbox.control(&self.end((key, stream), ending));
                    continue;
                }
            }
            subscriber.has_turn = subscriber.may_send();
            link.turns.extend(subscriber.has_turn.then_some(stream));
            if let Some(asked) = subscriber.feed.poll_ask(subscriber.asked) {
                link.outbox.control(&Message::Ask { stream, asked });
            }
        }
    }
}

fn is_offered_to(link: &Link) -> bool {
    link.phase == Phase::Up && link.origin != Origin::LocalConsumer
}

fn announce(message: &Message, links: &mut Links) {
    links.select(is_offered_to).into_iter().for_each(|key| links.send(key, message));
}

/// Copies what slow links have yet to write, so that they keep no ring from being reused or closed.
fn return_leases(links: &mut Links) {
    for body in links.iter_mut().flat_map(|(_, link)| link.outbox.records_mut()) {
        if let Body::Lent(lease) = body {
            *body = Body::Made(lease.to_vec());
        }
    }
}

impl Served {
    /// Acts on what the ring has to say. Returns why it has failed, the first time that it is asked.
    fn take_news(&mut self, events: &Events, links: &mut Links) -> Option<Stopped> {
        self.asked = self.log.asked();
        let mut state = self.log.lock();
        let (stopped, evicted, wants_leases) = (
            state.stopped.clone(),
            mem::take(&mut state.evicted),
            mem::take(&mut state.wants_leases_back),
        );
        drop(state);
        let producer = &self.log.producer;
        if wants_leases {
            return_leases(links);
        }
        for consumer in evicted {
            events.emit(Event::Evicted {
                consumer: consumer.to_string(),
                producer: producer.to_string(),
            });
        }
        let reason =
            stopped.filter(|reason| !matches!(reason, Stopped::Closed) && !self.has_failed)?;
        self.has_failed = true;
        events.emit(Event::ProducerStopped {
            producer: producer.to_string(),
            reason: reason.clone(),
        });
        Some(reason)
    }
}
