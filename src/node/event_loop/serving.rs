//! The holder's side: a node's producers, and the subscriptions that it serves from their rings.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::links::{Link, Links, Origin, Phase, streams_of};
use crate::event::{Event, Events};
use crate::node::network::LinkKey;
use crate::protocol::{Feed, LinkError, MAX_BATCH, resume};
use crate::ring::{Cursor, Log, MAX_CONSUMERS, Refusal, Span, Stopped};
use crate::wire::record::intact_prefix;
use crate::wire::{Asked, Cause, Ending, Halt, Message, Name, Report, Subscribe};

pub(super) struct Serving {
    producers: BTreeMap<Name, Served>,
    subscribers: BTreeMap<(LinkKey, u32), Subscriber>,
    events: Events,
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

struct Subscriber {
    log: Arc<Log>,
    consumer: Name,
    feed: Feed,
    cursor: Cursor,
    asked: Asked,
    /// The revision of the registry that must be on disk before anything is sent.
    awaited_revision: Option<u64>,
    /// Records are sent unread, except the first after a resume. A consumer that meets a bad record
    /// drops the link and resumes at it, and that is how damage in the ring comes to light.
    is_trusted: bool,
    has_turn: bool,
}

impl Serving {
    pub fn new(events: Events) -> Self {
        Self { producers: BTreeMap::new(), subscribers: BTreeMap::new(), events }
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
        links.iter_mut().for_each(|(_, link)| link.outbox.let_go_of_records());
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
        Subscribe { producer, consumer, report }: Subscribe,
        links: &mut Links,
    ) -> Result<Option<LinkKey>, LinkError> {
        if self.subscribers.contains_key(&(key, stream)) {
            return Err(LinkError::Violation("it gave two subscriptions one number"));
        }
        let mut refuse =
            |reason| links.send(key, &Message::End { stream, ending: Ending::Refused { reason } });
        let Some(served) = self.producers.get_mut(&producer) else {
            refuse("the producer has been closed".into());
            return Ok(None);
        };
        if let Some(&(rival, _)) = served.consumers.get(&consumer) {
            refuse(format!(
                "another consumer called {consumer:?} is subscribed: stop it, or use another name"
            ));
            return Ok(Some(rival));
        }
        let log = served.log.clone();
        let feed = Feed::new(&report, log.capacity() / 4)?;
        match admit(&log, &consumer, &report) {
            Ok((cursor, revision)) => {
                served.consumers.insert(consumer.clone(), (key, stream));
                let (asked, awaited_revision) = (served.asked, Some(revision));
                let subscriber = Subscriber {
                    log,
                    consumer,
                    feed,
                    cursor,
                    asked,
                    awaited_revision,
                    is_trusted: false,
                    has_turn: false,
                };
                self.subscribers
                    .entry((key, stream))
                    .or_insert(subscriber)
                    .give_turn((key, stream), links);
            }
            Err(Refusal::RegistryFull) => {
                refuse(format!("its ring has {MAX_CONSUMERS} consumers: forget some"))
            }
            Err(Refusal::Halt(cause)) => {
                let halt = Halt::new(producer, cause);
                if let Cause::Superseded { .. } = halt.cause() {
                    log.stop(Stopped::Superseded(halt.clone()));
                }
                links.send(
                    key,
                    &Message::End { stream, ending: Ending::Halted { halt: halt.clone() } },
                );
                self.note_halt(&log, &consumer, halt);
            }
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
        subscriber.feed.handle_report(&report)?;
        subscriber.log.report(&subscriber.consumer, report);
        if subscriber.may_send() {
            subscriber.give_turn((key, stream), links);
        }
        Ok(())
    }

    fn release(&mut self, id: (LinkKey, u32), halt: Option<Halt>) {
        let Some(Subscriber { log, consumer, .. }) = self.subscribers.remove(&id) else { return };
        self.producers.get_mut(&log.producer).map(|served| served.consumers.remove(&consumer));
        log.update(&consumer, |known| known.linked = false);
        halt.into_iter().for_each(|halt| self.note_halt(&log, &consumer, halt));
    }

    fn note_halt(&self, log: &Log, consumer: &Name, halt: Halt) {
        log.update(consumer, |known| known.halt = Some(halt.clone()));
        self.events.emit(Event::Halted { consumer: consumer.to_string(), halt });
    }

    pub fn is_due(&self) -> bool {
        self.producers.values().any(|served| served.version != served.log.version())
    }

    /// Gives turns to the subscribers of rings that have changed. Returns whether any ring has
    /// changed in more than its head.
    pub fn poll(&mut self, links: &mut Links) -> bool {
        let (mut has_news, mut superseded) = (false, Vec::new());
        for served in self.producers.values_mut() {
            let (answers, news) = served.log.version();
            let old = mem::replace(&mut served.version, (answers, news));
            if old == served.version {
                continue;
            }
            if old.1 != news {
                has_news = true;
                served.asked = served.log.asked();
                if let Some(Stopped::Superseded(halt)) = served.new_failure(&self.events) {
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
        for ((key, stream), halt) in superseded {
            links
                .send(key, &Message::End { stream, ending: Ending::Halted { halt: halt.clone() } });
            self.release((key, stream), Some(halt));
        }
        has_news
    }

    /// Lets the link's subscriptions send a batch each, in turn, while there is room.
    pub fn fill(&mut self, key: LinkKey, link: &mut Link, room: &mut isize) {
        for _ in 0..link.turns.len() {
            let Some(stream) = link.turns.pop_front_if(|_| *room > 0) else { break };
            let Some(subscriber) = self.subscribers.get_mut(&(key, stream)) else { continue };
            subscriber.has_turn = false;
            match subscriber.next_batch() {
                Ok(None) if subscriber.awaited_revision.is_some() => {}
                Ok(None) => subscriber.turn_again(stream, link),
                Ok(Some(Span { records, from, to })) => {
                    *room -= records.len() as isize;
                    link.outbox.batch(stream, from, to.position, records);
                    subscriber.turn_again(stream, link);
                }
                Err(cause) => {
                    let halt = Halt::new(subscriber.log.producer.clone(), cause);
                    link.outbox.control(&Message::End {
                        stream,
                        ending: Ending::Halted { halt: halt.clone() },
                    });
                    self.release((key, stream), Some(halt));
                    continue;
                }
            }
            if let Some(asked) = subscriber.feed.poll_ask(subscriber.asked) {
                link.outbox.control(&Message::Ask { stream, asked });
            }
        }
    }
}

/// Registers a consumer whose position is on the history of a producer that is not superseded.
fn admit(log: &Log, consumer: &Name, report: &Report) -> Result<(Cursor, u64), Refusal> {
    if let Some(Stopped::Superseded(halt)) = &log.lock().stopped {
        return Err(Refusal::Halt(halt.cause().clone()));
    }
    resume::judge(&log.history(), report.progress.received).map_err(Refusal::Halt)?;
    log.register(consumer, report.progress)
}

fn is_offered_to(link: &Link) -> bool {
    link.phase == Phase::Up && link.origin != Origin::LocalConsumer
}

fn announce(message: &Message, links: &mut Links) {
    links.select(is_offered_to).into_iter().for_each(|key| links.send(key, message));
}

impl Served {
    /// Why the producer has failed, the first time that it is asked.
    fn new_failure(&mut self, events: &Events) -> Option<Stopped> {
        let stopped = self.log.lock().stopped.clone();
        let reason =
            stopped.filter(|reason| !matches!(reason, Stopped::Closed) && !self.has_failed)?;
        self.has_failed = true;
        events.emit(Event::ProducerStopped {
            producer: self.log.producer.to_string(),
            reason: reason.clone(),
        });
        Some(reason)
    }
}

impl Subscriber {
    fn may_send(&self) -> bool {
        self.feed.may_send() && self.log.has_more(self.cursor)
    }

    fn give_turn(&mut self, (key, stream): (LinkKey, u32), links: &mut Links) {
        if !mem::replace(&mut self.has_turn, true) {
            links[key].turns.push_back(stream);
            links.want_write(key);
        }
    }

    fn turn_again(&mut self, stream: u32, link: &mut Link) {
        self.has_turn = self.may_send();
        link.turns.extend(self.has_turn.then_some(stream));
    }

    fn next_batch(&mut self) -> Result<Option<Span>, Cause> {
        self.awaited_revision.take_if(|&mut revision| self.log.has_stored(revision));
        if self.awaited_revision.is_some() || !self.feed.may_send() {
            return Ok(None);
        }
        let Some(mut span) = self.log.span(&mut self.cursor, MAX_BATCH)? else { return Ok(None) };
        if !self.is_trusted {
            let (len, position) = intact_prefix(&span.records, span.from);
            if len == 0 {
                return Err(Cause::Damage { first: span.from.seq.plus(1) });
            }
            self.is_trusted = len == span.records.len();
            span.records.truncate(len);
            span.to = Cursor { offset: self.cursor.offset + len as u64, position };
        }
        self.cursor = span.to;
        self.feed.sent(span.records.len(), span.to.position);
        Ok(Some(span))
    }
}
