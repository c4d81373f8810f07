//! What a node tells its application about peers and failures.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, TrySendError};
use parking_lot::{Mutex, MutexGuard};

use crate::base::time::Now;
use crate::protocol::LinkError;
use crate::ring::Stopped;
use crate::status::{EventStatus, Health, Traffic};
use crate::wire::{Halt, Position, Seq, shell_word};

/// Something that happened in a node. Its `Display` form is a line for a log.
///
/// Each is also sent to `tracing`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A handshake has ended well.
    #[non_exhaustive]
    LinkUp {
        /// The peer's name.
        peer: String,
        /// The address that was dialled, or that the peer came from.
        address: String,
    },
    /// A link that was up has ended.
    #[non_exhaustive]
    LinkDown {
        /// The peer's name.
        peer: String,
        /// Why it ended.
        error: LinkError,
    },
    /// A link did not come up. A dialler tells of the same failure only once in a row, and a listener
    /// of the same host's once a minute.
    #[non_exhaustive]
    LinkFailed {
        /// The address that was dialled, or that the peer came from.
        address: String,
        /// Why it failed.
        error: LinkError,
    },
    /// A consumer, of this node or of one of its producers, has stopped taking a producer's ops.
    #[non_exhaustive]
    Halted {
        /// The consumer's name.
        consumer: String,
        /// The producer and the cause.
        halt: Halt,
    },
    /// A consumer of this node has left a branch that lost a fork, and follows the producer again.
    #[non_exhaustive]
    Resolved {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// Where it stood.
        from: Position,
        /// Where it stands now.
        to: Position,
        /// Whether it has undone the ops of that branch, or kept their effects.
        rolled_back: bool,
    },
    /// A consumer of this node cannot follow a producer for now.
    #[non_exhaustive]
    Refused {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// Why not.
        reason: String,
    },
    /// A consumer's handler or sink has failed, and will be tried again.
    #[non_exhaustive]
    Failing {
        /// The consumer's name.
        consumer: String,
        /// What failed, with the producer and the ops if they are to blame.
        reason: String,
    },
    /// An op has waited for over a second for one that it depends on.
    #[non_exhaustive]
    Waiting {
        /// The consumer's name.
        consumer: String,
        /// The producer of the op that waits.
        producer: String,
        /// Its seq.
        seq: Seq,
        /// The producer that it waits for.
        on_producer: String,
        /// The op that the consumer must reach there.
        on_seq: Seq,
    },
    /// A full ring of this node has stopped keeping ops for a consumer that lags too much.
    #[non_exhaustive]
    Evicted {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
    },
    /// A relay's copy has been full for over a second, so it takes no more of that producer.
    #[non_exhaustive]
    CopyFull {
        /// The producer's name.
        producer: String,
        /// The consumers that it waits for; none if no consumer has come yet.
        consumers: Vec<String>,
    },
    /// A consumer has set aside a record that kept failing.
    #[non_exhaustive]
    Parked {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// The record's first op.
        first: Seq,
        /// Its last op.
        last: Seq,
    },
    /// A source is not served for now, because it has failed or another node holds its lock.
    #[non_exhaustive]
    SourceDown {
        /// The producer's name.
        producer: String,
        /// Why not.
        reason: String,
    },
    /// A source has been opened, and is served from here.
    #[non_exhaustive]
    SourceUp {
        /// The producer's name.
        producer: String,
        /// Where its new epoch begins.
        start: Position,
    },
    /// Either this node or a peer has ignored something that the other has no right to. It is told once on a link.
    #[non_exhaustive]
    Denied {
        /// The peer's name.
        peer: String,
        /// Who may not do what.
        reason: String,
    },
    /// A consumer of this node has passed over ops, as it was told to.
    #[non_exhaustive]
    Skipped {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// The first op that has had no effect.
        first: Seq,
        /// The last.
        last: Seq,
    },
    /// A task's step has failed, and will be taken again. The same failure is told only once in a row.
    #[non_exhaustive]
    TaskFailing {
        /// The task's name.
        task: String,
        /// What failed.
        reason: String,
    },
    /// A producer of this node takes no more ops, though it was not closed.
    #[non_exhaustive]
    ProducerStopped {
        /// The producer's name.
        producer: String,
        /// Why.
        reason: Stopped,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LinkUp { peer, address } => write!(f, "linked with {peer:?} at {address}"),
            Self::LinkDown { peer, error } => write!(f, "the link with {peer:?} is down: {error}"),
            Self::LinkFailed { address, error } => write!(f, "no link with {address}: {error}"),
            Self::Halted { consumer, halt } => write!(f, "consumer {consumer:?}: {halt}"),
            Self::Resolved { consumer, producer, from, to, rolled_back } => {
                let how = if *rolled_back { "rolling back" } else { "keeping" };
                write!(
                    f,
                    "consumer {consumer:?} has moved from {from} to {to} in {producer:?}, {how} what it had after op {}",
                    to.seq
                )
            }
            Self::Refused { consumer, producer, reason } => {
                write!(f, "consumer {consumer:?} cannot follow {producer:?} for now: {reason}")
            }
            Self::Failing { consumer, reason } => write!(f, "consumer {consumer:?}: {reason}"),
            Self::Waiting { consumer, producer, seq, on_producer, on_seq } => {
                write!(
                    f,
                    "consumer {consumer:?} holds op {seq} of {producer:?} until it has op {on_seq} of {on_producer:?}: give it a path to that producer, or if that has gone for good, run `oncewire retire --producer {}`",
                    shell_word(on_producer)
                )
            }
            Self::Evicted { consumer, producer } => {
                write!(f, "the full ring of {producer:?} has evicted consumer {consumer:?}")
            }
            Self::CopyFull { producer, consumers } if consumers.is_empty() => {
                write!(f, "the copy of {producer:?} is full, and waits for its first consumer")
            }
            Self::CopyFull { producer, consumers } => write!(
                f,
                "the copy of {producer:?} is full, and waits for {consumers:?}: run them, or forget them"
            ),
            Self::Parked { consumer, producer, first, last } => {
                write!(f, "consumer {consumer:?} parked ops {first} to {last} of {producer:?}")
            }
            Self::SourceDown { producer, reason } => {
                write!(f, "producer {producer:?} is not served from here for now: {reason}")
            }
            Self::SourceUp { producer, start } => {
                write!(f, "producer {producer:?} is served from here, after {start}")
            }
            Self::Denied { reason, .. } => write!(f, "denied: {reason}"),
            Self::Skipped { consumer, producer, first, last } => {
                write!(f, "consumer {consumer:?} has skipped ops {first} to {last} of {producer:?}")
            }
            Self::TaskFailing { task, reason } => write!(f, "{task}: {reason}"),
            Self::ProducerStopped { producer, reason } => {
                write!(f, "producer {producer:?} has stopped: {reason}")
            }
        }
    }
}

/// The latest events that the application has not taken.
#[derive(Clone)]
pub(crate) struct Events {
    sender: Sender<Event>,
    receiver: Receiver<Event>,
    /// The latest, whether taken or not.
    recent: Arc<Mutex<VecDeque<(Instant, Event)>>>,
    health: Arc<Mutex<Health>>,
    traffic: Arc<Traffic>,
}

impl Events {
    const CAPACITY: usize = 1024;
    const RECENT: usize = 32;

    pub fn new() -> Self {
        let (sender, receiver) = crossbeam_channel::bounded(Self::CAPACITY);
        Self {
            sender,
            receiver,
            recent: Arc::default(),
            health: Arc::default(),
            traffic: Arc::default(),
        }
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock()
    }

    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    fn count(&self, event: &Event) {
        let mut health = self.health();
        match event {
            Event::LinkUp { peer, .. } => health.note_link(peer),
            Event::LinkDown { peer, .. } => health.note_parting(peer),
            Event::Denied { .. } => health.counters.denials += 1,
            Event::Halted { .. } => health.counters.halts += 1,
            Event::Evicted { .. } => health.counters.evictions += 1,
            Event::Failing { .. } => health.counters.sink_failures += 1,
            _ => {}
        }
    }

    /// Never blocks: the oldest event makes way.
    pub fn emit(&self, mut event: Event) {
        match event {
            Event::LinkUp { .. } | Event::LinkDown { .. } | Event::SourceUp { .. } => {
                tracing::info!("{event}")
            }
            Event::Halted { .. } | Event::ProducerStopped { .. } => tracing::error!("{event}"),
            _ => tracing::warn!("{event}"),
        }
        self.count(&event);
        let mut recent = self.recent.lock();
        // A failure that is retried would otherwise crowd out all else.
        if let Event::Failing { reason, .. } = &event {
            recent.retain(
                |(_, old)| !matches!(old, Event::Failing { reason: same, .. } if same == reason),
            );
        }
        recent.push_back((Now::read().instant, event.clone()));
        if recent.len() > Self::RECENT {
            recent.pop_front();
        }
        drop(recent);
        while let Err(TrySendError::Full(back)) = self.sender.try_send(event) {
            event = back;
            let _ = self.receiver.try_recv();
        }
    }

    pub fn recent(&self, now: Instant) -> Vec<EventStatus> {
        let describe = |(at, event): &(Instant, Event)| EventStatus {
            age_s: now.saturating_duration_since(*at).as_secs_f64(),
            text: event.to_string(),
        };
        let recent = self.recent.lock().clone();
        recent.iter().map(describe).collect()
    }

    pub fn next(&self, timeout: Duration) -> Option<Event> {
        // A timed receive would spin and yield before it looked at the time.
        if timeout.is_zero() {
            self.receiver.try_recv().ok()
        } else {
            self.receiver.recv_timeout(timeout).ok()
        }
    }
}
