//! What the tests share.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncewire::{
    Cause, Checkpoint, Event, Fault, Group, MIB, Node, Piece, Producer, Ring, Seq, Sink, WaitError,
};

/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(60);

pub fn listener(name: &str) -> Node {
    Node::builder(name).listen("127.0.0.1:0").spawn().unwrap()
}

pub fn address(node: &Node) -> SocketAddr {
    node.local_addrs()[0]
}

pub fn dialler(name: &str, to: &Node) -> Node {
    Node::builder(name).connect(address(to)).spawn().unwrap()
}

pub fn linked() -> (Node, Node) {
    let near = listener("near");
    let far = dialler("far", &near);
    (near, far)
}

pub fn producer(node: &Node, name: &str) -> Producer {
    node.producer(name, Ring::memory(MIB).unwrap()).unwrap()
}

/// What the op with this seq holds, unless a test says otherwise.
pub fn payload(seq: u64) -> Vec<u8> {
    format!("{seq:0width$}", width = seq as usize % 90).into()
}

pub fn payloads(count: u64) -> Vec<Vec<u8>> {
    (1..=count).map(payload).collect()
}

pub fn append(producer: &mut Producer, count: u64) -> Seq {
    for _ in 0..count {
        producer.append_timeout(&payload(producer.appended().0 + 1), LONG).unwrap();
    }
    producer.appended()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// The next event that `pick` makes something of.
#[track_caller]
pub fn event<T>(node: &Node, pick: impl FnMut(Event) -> Option<T>) -> T {
    let start = Instant::now();
    std::iter::from_fn(|| node.next_event(LONG.checked_sub(start.elapsed())?))
        .find_map(pick)
        .expect("no such event")
}

/// The next event whose message holds `text`.
#[track_caller]
pub fn told(node: &Node, text: &str) -> Event {
    event(node, |event| event.to_string().contains(text).then_some(event))
}

pub fn events_so_far(node: &Node) -> Vec<Event> {
    std::iter::from_fn(|| node.next_event(Duration::ZERO)).collect()
}

/// A transactional store that outlives its consumers. It does nothing to hide a repeated op.
#[derive(Clone, Default)]
pub struct Store(pub Arc<Mutex<Contents>>);

#[derive(Clone, Default)]
pub struct Contents {
    pub ops: Vec<(String, Vec<u8>)>,
    pub checkpoint: Checkpoint,
    pub synced: Checkpoint,
}

impl Store {
    pub fn of(&self, producer: &str) -> Vec<Vec<u8>> {
        self.0
            .lock()
            .unwrap()
            .ops
            .iter()
            .filter(|op| op.0 == producer)
            .map(|op| op.1.clone())
            .collect()
    }

    #[track_caller]
    pub fn assert_holds(&self, producer: &str, count: u64) {
        let ops = self.of(producer);
        assert!(ops == payloads(count), "{} ops, where {count} in order were expected", ops.len());
    }

    /// A sink on this store that leaves each commit to `hook`.
    pub fn hooked<F>(&self, hook: F) -> Hooked<F>
    where
        F: FnMut(&mut Store, Group<'_>) -> Result<(), Fault>,
    {
        Hooked(self.clone(), hook)
    }
}

impl Sink for Store {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.0.lock().unwrap().checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let mut contents = self.0.lock().unwrap();
        if group
            .advances()
            .iter()
            .any(|advance| contents.checkpoint.position(advance.producer()) != advance.from())
        {
            return Err("the position has moved".into());
        }
        contents.ops.extend(group.ops().map(|op| (op.producer().into(), op.payload().into())));
        contents.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        let mut contents = self.0.lock().unwrap();
        contents.synced = contents.checkpoint.clone();
        Ok(())
    }
}

pub struct Hooked<F>(Store, F);

impl<F: FnMut(&mut Store, Group<'_>) -> Result<(), Fault> + Send + 'static> Sink for Hooked<F> {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        self.0.load()
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        (self.1)(&mut self.0, group)
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.0.sync()
    }
}

/// A backup of a directory of files.
pub fn copy(from: &Path) -> tempfile::TempDir {
    let to = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(from).unwrap().flatten() {
        fs::copy(entry.path(), to.path().join(entry.file_name())).unwrap();
    }
    to
}

#[track_caller]
pub fn cause(outcome: Result<(), WaitError>) -> Cause {
    let Err(WaitError::Halted(halt)) = outcome else { panic!("{outcome:?}") };
    assert_eq!(halt.producer(), "p");
    halt.cause().clone()
}

/// Counts ops, or takes the count from a snapshot: a megabyte of padding, then the number.
#[derive(Default)]
pub struct Counter(pub Arc<AtomicU64>, Vec<u8>, Checkpoint);

impl Counter {
    pub fn sharing(count: Arc<AtomicU64>) -> Self {
        Self(count, Vec::new(), Checkpoint::default())
    }
}

impl Sink for Counter {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.2.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.0.fetch_add(group.ops().count() as u64, Ordering::SeqCst);
        self.2.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn restore(&mut self, piece: Piece<'_>) -> Result<(), Fault> {
        assert!(piece.bytes.len() <= 256 << 10);
        self.1.truncate(piece.offset as usize);
        self.1.extend_from_slice(piece.bytes);
        if let Some(end) = piece.end {
            self.0.store(u64::from_le_bytes(self.1[MIB as usize..].try_into()?), Ordering::SeqCst);
            self.2.apply(&end);
        }
        Ok(())
    }
}

/// Sees that a future, which could go to any thread, is not ready until `cause` has run, and then wakes.
#[track_caller]
pub fn finish_after<T>(future: impl Future<Output = T> + Send, cause: impl FnOnce()) -> T {
    let mut future = std::pin::pin!(future);
    let (mut cause, mut has_waited) = (Some(cause), false);
    let outcome = futures_lite::future::block_on(std::future::poll_fn(|context| {
        let polled = future.as_mut().poll(context);
        has_waited |= polled.is_pending();
        cause.take().into_iter().for_each(|cause| cause());
        polled
    }));
    assert!(has_waited, "the future was ready too soon");
    outcome
}
