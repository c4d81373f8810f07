//! The two endpoints, and what stands in for their runtimes.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use super::ports::{FakeConsumer, FakeMember};
use crate::base::manual_executor::ManualExecutor;
use crate::base::notifier::Notifier;
use crate::base::time::Now;
use crate::event::Event;
use crate::log::{Environment, LogWriter, MemberLog, Ring, Role, Syncer};
use crate::proto::connection::{Arrival, Decoder};
use crate::proto::{
    Authorise, ChannelId, ConnectionId, ConsumerId, Endpoint, Identity, LogId, Origin, Output, Peer,
};
use crate::wire::record::Kind;
use crate::wire::{Field, FrameKind, Message, Name, SetRecord};

/// How long bytes take from one end to the other.
pub const LATENCY: Duration = Duration::from_millis(1);
pub const TIMEOUT: Duration = Duration::from_secs(5);

thread_local! {
    /// The tag of each message that has crossed between two ends on this thread.
    pub static SENT_TAGS: RefCell<BTreeSet<u8>> = RefCell::default();
}

pub fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

pub fn identity(node: &str, instance: u64) -> Identity {
    Identity { cluster: name("c"), node: name(node), instance, timeout: TIMEOUT }
}

pub fn append(writer: &mut LogWriter, len: usize) {
    writer.append(Kind::Plain, &[], len, Some(Duration::ZERO), |_| Ok((len, 1))).unwrap();
}

pub struct End {
    pub endpoint: Endpoint,
    pub link: ConnectionId,
    /// The peer, as of the last heartbeat, while the link is up.
    pub peer: Option<Peer>,
    /// Why the link ended, or did not come up.
    pub error: Option<String>,
    pub events: Vec<Event>,
    /// The control messages that it has sent.
    pub sent: Vec<Message>,
    pub channels: Vec<ChannelId>,
    pool: Arc<ManualExecutor>,
    logs: Vec<LogId>,
    consumers: Vec<ConsumerId>,
    /// Decodes a copy of what it sends.
    tap: Decoder,
    pub now: Now,
}

impl End {
    pub fn new(identity: Identity, origin: Origin, authorise: Option<Authorise>) -> Self {
        let now = Now::read();
        let mut endpoint = Endpoint::new(identity, authorise, now.instant);
        let link = endpoint
            .change_connections(now.instant, |all| all.open(origin, "there".into(), now.instant));
        Self {
            endpoint,
            link,
            peer: None,
            error: None,
            events: Vec::new(),
            sent: Vec::new(),
            channels: Vec::new(),
            pool: Arc::default(),
            logs: Vec::new(),
            consumers: Vec::new(),
            tap: Decoder::default(),
            now,
        }
    }

    pub fn now(&self) -> Now {
        self.now
    }

    /// Serves a ring as producer `p`. One on a volume moves only when its syncer is stepped.
    pub fn serve(&mut self, ring: Ring) -> (LogWriter, Option<Syncer>) {
        self.start(ring, Role::Origin)
    }

    fn start(&mut self, ring: Ring, role: Role) -> (LogWriter, Option<Syncer>) {
        let executor = self.pool.clone();
        let environment =
            Environment { executor, retired: Arc::default(), syncer: Notifier::new() };
        let (writer, mut syncer) = ring.start(name("p"), role, &environment).unwrap();
        syncer.iter_mut().for_each(|syncer| syncer.flush(self.now.instant).unwrap());
        self.logs.push(self.endpoint.add_log(writer.log().clone(), self.now.instant));
        (writer, syncer)
    }

    /// Becomes a member of set `p`, with a ring in memory.
    pub fn join(&mut self, port: Arc<FakeMember>, first: SetRecord) -> Arc<MemberLog> {
        let ring = Ring::memory(64 << 10).unwrap();
        let log = MemberLog::new(self.start(ring, Role::Member).0);
        let id = *self.logs.last().unwrap();
        self.endpoint.add_replica(id, log.clone(), port, first, self.now);
        log
    }

    pub fn consume(&mut self, consumer: FakeConsumer) -> Arc<FakeConsumer> {
        let consumer = Arc::new(consumer);
        self.consumers.push(self.endpoint.add_consumer(consumer.clone(), self.now.instant));
        consumer
    }

    pub fn has_sent(&self, test: impl Fn(&Message) -> bool) -> bool {
        self.sent.iter().any(test)
    }

    pub fn has_reported(&self, text: &str) -> bool {
        self.events.iter().any(|event| event.to_string().contains(text))
    }

    /// Lets time pass, takes `input`, and returns what it writes then.
    pub fn step(&mut self, time: Duration, mut input: &[u8]) -> Vec<u8> {
        self.now.instant += time;
        self.now.wall_us += time.as_micros() as u64;
        let (endpoint, now) = (&mut self.endpoint, self.now);
        while let Some(buffer) = endpoint.receive_buffer(self.link).filter(|_| !input.is_empty()) {
            let len = std::io::Read::read(&mut input, buffer).unwrap();
            endpoint.handle_received(self.link, len, &|_| Ok(()), now);
        }
        if endpoint.poll_timeout().is_some_and(|due| now.instant >= due) {
            endpoint.handle_timeout(now);
        }
        self.pool.step(now.instant, |_| true);
        self.logs.iter().for_each(|&id| _ = endpoint.handle_log_ready(id, now));
        self.consumers.iter().for_each(|&id| _ = endpoint.handle_consumer_ready(id, now.instant));
        self.channels.iter().for_each(|&id| endpoint.handle_channel_ready(id));
        endpoint.run_local_link(now);
        let output = self.transmit();
        self.take_outputs();
        output
    }

    fn transmit(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(id) = self.endpoint.poll_transmit() {
            let turn = self.endpoint.begin_turn(id);
            while let Some(slice) =
                self.endpoint.unsent(id, &mut [IoSlice::new(&[])]).first().map(|it| it.to_vec())
            {
                self.endpoint.handle_sent(id, slice.len());
                bytes.extend(slice);
            }
            self.endpoint.end_turn(id, turn, self.now.instant);
        }
        let (mut rest, pool) = (&bytes[..], Arc::default());
        while !rest.is_empty() {
            let len = std::io::Read::read(&mut rest, self.tap.space(&pool)).unwrap();
            self.tap.advance(len);
            while let Some(arrival) = self.tap.next().unwrap() {
                if let Arrival::Body(header, body) = arrival
                    && header.kind() == Some(FrameKind::Control)
                {
                    SENT_TAGS.with_borrow_mut(|tags| tags.insert(body[0]));
                    self.sent.push(Message::take(&mut &*body).unwrap());
                }
            }
        }
        bytes
    }

    fn take_outputs(&mut self) {
        while let Some(output) = self.endpoint.poll_output() {
            match output {
                Output::Event(event) => self.events.push(event),
                Output::LinkUp { peer, .. } | Output::PeerUpdated { peer, .. } => {
                    self.peer = Some(peer)
                }
                Output::LinkDown { error, .. } | Output::LinkFailed { error, .. } => {
                    self.peer = None;
                    self.error = Some(error.to_string());
                }
                Output::Silent(id) => {
                    self.endpoint
                        .change_connections(self.now.instant, |all| all.keep_alive(id, self.now));
                }
                Output::LinkDenied | Output::Finish(_) | Output::Close(_) => {}
            }
        }
    }
}

/// The holder dials, and the reader accepts.
pub struct Pair {
    pub holder: End,
    pub reader: End,
    to_holder: Vec<u8>,
    to_reader: Vec<u8>,
}

impl Pair {
    pub fn of(holder: End, reader: End) -> Self {
        Self { holder, reader, to_holder: Vec::new(), to_reader: Vec::new() }
    }

    pub fn holder(instance: u64) -> End {
        End::new(identity("holder", instance), Origin::Dialled(1), None)
    }

    pub fn linked() -> Self {
        let mut pair =
            Self::of(Self::holder(1), End::new(identity("reader", 2), Origin::Accepted, None));
        pair.settle();
        pair
    }

    pub fn run_for(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / LATENCY.as_millis() {
            let to_reader = self.holder.step(LATENCY, &self.to_holder);
            self.to_holder = self.reader.step(LATENCY, &self.to_reader);
            self.to_reader = to_reader;
        }
    }

    /// Long enough for any exchange, and for progress that nobody waits for to be reported.
    pub fn settle(&mut self) {
        self.run_for(Duration::from_millis(50));
    }

    /// Has the holder send a message of the test's own making.
    pub fn send_to_reader(&mut self, message: &Message) {
        let End { endpoint, link, now, .. } = &mut self.holder;
        endpoint.change_connections(now.instant, |all| all.send(*link, message));
        self.settle();
    }

    pub fn send_to_holder(&mut self, message: &Message) {
        let End { endpoint, link, now, .. } = &mut self.reader;
        endpoint.change_connections(now.instant, |all| all.send(*link, message));
        self.settle();
    }
}
