//! A peer's bytes, into the loop of a node that has one of everything.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::input::Input;
use crate::base::doorbell::Doorbell;
use crate::base::time::Now;
use crate::calls::{Caller, Service};
use crate::context::{Context, FileSystem, Preset};
use crate::proto::{ConnectionId, Identity};
use crate::runtime::{EventLoop, NodeState, Settings, Threads};
use crate::transport::{Network, Readiness, Scope, Socket, Target};
use crate::wire::{
    BatchHeader, Field, FrameHeader, FrameKind, MAGIC, Message, Name, Offer, Position,
};
use crate::{Draft, Event, KIB, MemorySink, Node, Ring};

/// One caller, whose bytes wait here. What is sent to it is dropped.
#[derive(Clone, Default)]
struct Wire {
    waiting: Arc<Mutex<VecDeque<u8>>>,
    id: Arc<Mutex<ConnectionId>>,
    has_called: bool,
}

impl Network for Wire {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Socket>, String)>> {
        let is_first = !std::mem::replace(&mut self.has_called, true);
        Ok(is_first.then(|| (Box::new(self.clone()) as _, "127.0.0.1:9".into())))
    }

    fn connect(&mut self, _: &Target) -> io::Result<Box<dyn Socket>> {
        Err(ErrorKind::Unsupported.into())
    }

    fn adopt(&mut self, _: TcpStream) -> io::Result<Box<dyn Socket>> {
        Err(ErrorKind::Unsupported.into())
    }

    fn stop_listening(&mut self) {}
}

impl Socket for Wire {
    fn watch(&mut self, id: ConnectionId) -> io::Result<()> {
        *self.id.lock() = id;
        Ok(())
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut waiting = self.waiting.lock();
        waiting.make_contiguous();
        if waiting.is_empty() { Err(ErrorKind::WouldBlock.into()) } else { waiting.read(buf) }
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(slices.iter().map(|slice| slice.len()).sum())
    }

    fn finish(&mut self) {}
}

pub(super) struct Harness {
    pub node: Node,
    event_loop: EventLoop,
    wire: Wire,
    frames: u32,
    /// After the records that have been sent.
    position: Position,
}

fn name(text: &str) -> Name {
    Name::new(text).expect("it is valid")
}

fn identity(node: &str, instance: u64) -> Identity {
    Identity { cluster: name("c"), node: name(node), instance, timeout: Duration::from_secs(60) }
}

impl Harness {
    pub fn new() -> Self {
        let rng = fastrand::Rng::with_seed(1);
        let context = Context::new(
            Doorbell::new(|| ()),
            Arc::new(Threads::new(Default::default())),
            Arc::new(FileSystem),
            Preset::Standard,
            rng,
        );
        let state = NodeState::new(context, None, Scope::Loopback, false);
        let resolver = Arc::new(|_: &str| Err(ErrorKind::Unsupported.into()));
        let settings =
            Settings { identity: identity("n", 1), max_links: 2, authorise: None, resolver };
        let wire = Wire::default();
        let mut event_loop = EventLoop::new(settings, Box::new(wire.clone()), state.clone());
        event_loop.handle_caller();
        Self {
            node: Node::new(name("n"), Vec::new(), state),
            event_loop,
            wire,
            frames: 0,
            position: Position::START,
        }
    }

    fn send(&mut self, bytes: &[u8]) {
        self.wire.waiting.lock().extend(bytes);
        for _ in 0..2 {
            self.event_loop.handle_readiness(
                *self.wire.id.lock(),
                Readiness { readable: true, writable: true, hung_up: false },
            );
            self.event_loop.step(Now::read());
        }
    }

    fn frame(&mut self, kind: FrameKind, stream: u32, checked: &[u8], records: &[u8]) {
        let header = FrameHeader::new(self.frames, kind, stream, checked, records.len());
        self.frames += 1;
        self.send(&[header.as_bytes(), checked, records].concat());
    }

    fn say(&mut self, message: &Message) {
        let mut body = Vec::new();
        message.put(&mut body);
        self.frame(FrameKind::Control, 0, &body, &[]);
    }

    fn feed(&mut self, input: &mut Input<'_>) {
        let (shape, piece) = (input.byte(), input.piece());
        let stream = u32::from(shape >> 5);
        match shape & 7 {
            0..=2 => self.frame(FrameKind::Control, 0, piece, &[]),
            3 => self.frame(FrameKind::Channel, stream, piece, &[]),
            4 => self.frame(
                FrameKind::Channel,
                stream,
                &[&(piece.len() as u32).to_le_bytes(), piece].concat(),
                &[],
            ),
            5 | 6 => {
                let (from, records) = (self.position, Input(piece).records(&mut self.position));
                let kind = if shape & 7 == 5 { FrameKind::Batch } else { FrameKind::Returned };
                self.frame(
                    kind,
                    stream,
                    BatchHeader::new(from, self.position).as_bytes(),
                    &records,
                );
            }
            _ => self.send(piece),
        }
    }

    /// With a peer that has said hello, and has subscribed to `p` from its start.
    pub fn serve(&mut self) {
        self.send(MAGIC);
        self.say(&Message::Hello { hello: identity("peer", 2).hello(1) });
        let report = crate::wire::Report { credit: 1 << 20, ..Default::default() };
        let terms = crate::wire::Terms { start: crate::Start::Earliest, ..Default::default() };
        let subscribe = crate::wire::Subscribe {
            producer: name("p"),
            consumer: name("c"),
            report,
            terms,
            is_spare: false,
            common: None,
            resumes_from_holder: false,
        };
        self.say(&Message::Subscribe { stream: 1, subscribe });
    }
}

impl Drop for Harness {
    /// A panic in a handler or a task is caught, so it shows only as an event.
    fn drop(&mut self) {
        self.node.status();
        while let Some(event) = self.node.next_event(Duration::ZERO) {
            assert!(
                !matches!(
                    &event,
                    Event::TaskFailing { .. } | Event::Failing { .. } | Event::Panicked { .. }
                ) || !event.to_string().contains("panic"),
                "{event}"
            );
        }
        self.event_loop.shut_down(Now::read());
        self.event_loop.state().close();
    }
}

/// Anything in place of the magic and the hello.
pub fn handshake(bytes: &[u8]) {
    let (mut harness, mut input) = (Harness::new(), Input(bytes));
    if input.byte() > 0 {
        harness.send(MAGIC);
    }
    while !input.0.is_empty() {
        harness.feed(&mut input);
    }
}

/// Anything after a good handshake, with a subscription each way and some channels open.
pub fn frames(bytes: &[u8]) {
    let (mut harness, mut input) = (Harness::new(), Input(bytes));
    let node = harness.node.lend();
    let mut producer =
        node.producer("p", Ring::memory(4 * KIB).expect("it is small")).expect("it is new");
    let sink = MemorySink::new(|op| {
        std::hint::black_box((
            op.key(),
            op.headers().count(),
            op.dependencies().count(),
            op.appended(),
        ));
        Ok(())
    });
    node.consumer("c")
        .from("q*")
        .inline()
        .on_fork(crate::OnFork::Continue)
        .run(sink)
        .expect("it is new");
    Service::builder("s")
        .inline()
        .run(&node, |request| Ok(request.payload().into()))
        .expect("it is new");
    let caller = Caller::builder("t").run(&node).expect("it is new");
    #[cfg(feature = "jobs")]
    let worker = crate::jobs::Worker::builder("j").prefetch(4).run(&node).expect("it is new");
    harness.serve();
    harness.say(&Message::Offer { producer: name("q"), offer: Offer::default() });
    for (stream, channel) in (1..).zip(["caller:s", "service:t", "queue:j"]) {
        harness.say(&Message::Open { stream, channel: name(channel), credit: 1 << 20 });
    }
    let _call = caller.start("x");
    while !input.0.is_empty() {
        let _ = producer.try_append(Draft::new(&[0; 100]).key("k"));
        #[cfg(feature = "jobs")]
        let _ = worker
            .next(Duration::ZERO)
            .map(|job| (job.id(), job.header("h").is_some(), job.expires()));
        harness.feed(&mut input);
    }
}
