//! oncewire, through its public API.

use std::time::Duration;

use anyhow::Result;
use oncewire::{
    AppendError, Checkpoint, Driver, Fault, Group, Idle, MIB, Node, NodeBuilder, Producer, Release,
    Ring, Sink,
};

use super::Client;
use crate::checker::Checker;
use crate::contender::{Contender, Durability};
use crate::script::Burst;
use crate::seat::{Pinger, Seat};
use crate::trial::Trial;
use crate::window::Window;

const GROUP: usize = 64;
/// A node that its producer drives is polled once in so many bytes, which is what one poll sends.
const BYTES_PER_POLL: usize = 512 << 10;

pub struct Oncewire {
    seat: Seat,
    producer: Option<Producer>,
    node: Node,
    driver: Option<Driver>,
    unpolled: usize,
}

/// Keeps its positions in memory, and hands each commit to a function.
struct Handler<F>(F, Checkpoint);

impl<F: FnMut(&Group<'_>) -> Result<(), Fault> + Send + 'static> Sink for Handler<F> {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.1.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        self.0(&group)?;
        self.1.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

/// A node that listens or dials as its seat says, and how many links it is to have.
pub fn builder(seat: &Seat) -> (NodeBuilder, usize) {
    let builder = Node::builder(&format!("{:?} {}", seat.role, seat.number)).plaintext();
    let address = |consumer| match seat.trial.contender {
        Contender::OncewireShm | Contender::OncewireShmEach => {
            format!("shm:{}/consumer-{consumer}", seat.trial.memory_dir.display())
        }
        _ => seat.address(consumer).to_string(),
    };
    let case = seat.trial.case;
    if seat.is_listener() {
        (builder.listen(address(seat.number)), case.producers())
    } else {
        ((0..case.consumers()).map(address).fold(builder, NodeBuilder::connect), case.consumers())
    }
}

/// Whether the node has a thread of its own, and is not driven by the application's.
fn has_thread(contender: Contender) -> bool {
    matches!(
        contender,
        Contender::Oncewire | Contender::OncewirePoolBlocking | Contender::OncewireThread
    )
}

pub fn ring(seat: &Seat, name: &str) -> Result<Ring> {
    let (durability, size) = (seat.trial.contender.durability(), seat.trial.ring_size);
    if !durability.is_on_disk() {
        // One that its own thread drains can be small enough to stay in the cache.
        let usual = if has_thread(seat.trial.contender) { 8 * MIB } else { 2 * MIB };
        return Ok(Ring::memory(size.unwrap_or(usual))?);
    }
    let mut ring = Ring::open(seat.trial.disk_dir.join(name), size.unwrap_or(64 * MIB))?;
    ring.set_release(if durability == Durability::SyncedFirst {
        Release::Synced
    } else {
        Release::Eager
    })?;
    Ok(ring)
}

/// An eager ring whose process is killed leaves a note in `/dev/shm` for its next opening.
pub fn clear(trial: &Trial) -> Result<()> {
    let node = Node::builder("harness").spawn()?;
    for entry in std::fs::read_dir(&trial.disk_dir)? {
        let entry = entry?;
        let ring = Ring::open_existing(entry.path())?;
        node.producer(&entry.file_name().to_string_lossy(), ring)?.close()?;
    }
    Ok(())
}

impl Oncewire {
    fn run(
        &self,
        handler: impl FnMut(&Group<'_>) -> Result<(), Fault> + Send + 'static,
    ) -> Result<()> {
        let pattern = format!("{}-*", self.seat.topics()[1].unwrap_or_default());
        let consumer = self.node.consumer(&format!("consumer-{}", self.seat.number)).from(&pattern);
        let consumer =
            if self.driver.is_some() || self.seat.trial.contender == Contender::OncewireThread {
                consumer.inline()
            } else {
                consumer
            };
        consumer.run(Handler(handler, Checkpoint::default()))?;
        Ok(())
    }

    /// A driven node has to be polled to make room.
    #[inline(always)]
    fn insist(
        &mut self,
        mut append: impl FnMut(&mut Producer) -> Result<(), AppendError>,
    ) -> Result<()> {
        while let Some(producer) = &mut self.producer {
            match append(producer) {
                Err(AppendError::WouldBlock) => self.rest(Duration::from_millis(100))?,
                outcome => return Ok(outcome?),
            }
        }
        Ok(())
    }
}

impl Client for Oncewire {
    fn open(seat: &Seat) -> Result<Self> {
        let (builder, links) = builder(seat);
        let builder = match seat.trial.contender {
            Contender::OncewirePoolBlocking | Contender::OncewireBlocking => {
                builder.idle(Idle::Block)
            }
            Contender::OncewireLowLatency
            | Contender::OncewireShm
            | Contender::OncewireShmEach
            | Contender::OncewireSyncedLowLatency => builder.low_latency(),
            _ => builder,
        };
        let (node, driver) = match seat.trial.contender {
            contender if has_thread(contender) => (builder.spawn()?, None),
            _ => builder.build().map(|(node, driver)| (node, Some(driver)))?,
        };
        let mut client = Self { seat: seat.clone(), producer: None, node, driver, unpolled: 0 };
        if let Some(topic) = seat.topics()[0] {
            let name = format!("{topic}-{}", seat.number);
            let mut ring = ring(seat, &name)?;
            (0..seat.trial.case.consumers())
                .try_for_each(|number| ring.expect_consumer(&format!("consumer-{number}")))?;
            client.producer = Some(client.node.producer(&name, ring)?);
        }
        while client.node.peers().len() < links {
            client.rest(Duration::from_millis(1))?;
        }
        Ok(client)
    }

    fn send(&mut self, mut burst: Burst<'_>) -> Result<()> {
        self.unpolled += burst.len() * (16 + self.seat.trial.case.size());
        match self.seat.trial.contender {
            Contender::OncewireGroups => {
                while burst.len() > 0 {
                    self.insist(|producer| {
                        producer.append_group(burst.clone().take(GROUP)).map(drop)
                    })?;
                    burst.nth(GROUP - 1);
                }
            }
            Contender::OncewireEach | Contender::OncewireShmEach => {
                let before = self.producer.as_ref().map_or(0, |producer| producer.appended().0);
                self.insist(|producer| {
                    let mut left = burst.clone();
                    (before..producer.appended().0).for_each(|_| _ = left.next());
                    producer.append_each(left).map(drop)
                })?;
            }
            _ => self.insist(|producer| {
                while let Some(message) = burst.clone().next() {
                    producer.append(message)?;
                    burst.next();
                }
                Ok(())
            })?,
        }
        if self.unpolled >= BYTES_PER_POLL { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.unpolled = 0;
        Ok(self.driver.iter_mut().try_for_each(|driver| driver.poll(Duration::ZERO))?)
    }

    fn rest(&mut self, time: Duration) -> Result<()> {
        match &mut self.driver {
            Some(driver) => driver.poll(time)?,
            None => std::thread::sleep(time),
        }
        Ok(())
    }

    fn consume(&mut self, mut checker: Checker, _: Option<Window>) -> Result<()> {
        self.run(move |group| {
            for batch in group.batches() {
                for op in batch.ops() {
                    checker.see(op.payload());
                }
            }
            checker.end_batch();
            Ok(())
        })
    }

    /// The handler of an echo appends the next ping.
    fn ping(&mut self, mut pinger: Pinger) -> Result<()> {
        pinger.next().map_or(Ok(()), |first| self.send(first))?;
        let mut producer = self.producer.take().expect("a pinger sends");
        self.run(move |group| {
            for op in group.ops() {
                pinger.checker.see(op.payload());
                pinger.checker.end_batch();
                for ping in pinger.next().into_iter().flatten() {
                    producer.append(ping)?;
                }
            }
            Ok(())
        })
    }

    fn echo(&mut self) -> Result<()> {
        let mut producer = self.producer.take().expect("an echoer sends");
        self.run(move |group| {
            Ok(group.ops().try_for_each(|op| producer.append(op.payload()).map(drop))?)
        })
    }
}
