//! Keeps a node's events until the application takes them, and counts them for its status.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, TrySendError};
use parking_lot::{Mutex, MutexGuard};

use crate::base::time::Now;
use crate::event::Event;
use crate::status::{EventStatus, Health, Traffic};

/// The latest events that the application has not taken.
#[derive(Clone)]
pub(crate) struct Events {
    sender: Sender<Event>,
    receiver: Receiver<Event>,
    /// The latest, whether taken or not.
    recent: Arc<Mutex<VecDeque<(Instant, Event)>>>,
    health: Arc<Mutex<Health>>,
    traffic: Arc<Traffic>,
    listeners: Arc<Listeners>,
}

/// The futures that wait for an event.
#[derive(Default)]
struct Listeners {
    wake: event_listener::Event,
    has_shut_down: AtomicBool,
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
            listeners: Arc::default(),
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
            Event::Panicked { what, failure } => {
                health.failing_tasks.insert(what.clone(), format!("it has stopped: {failure}"));
            }
            _ => {}
        }
    }

    /// Never blocks: the oldest event makes way.
    pub fn emit(&self, mut event: Event) {
        match event {
            Event::LinkUp { .. }
            | Event::LinkDown { .. }
            | Event::SourceUp { .. }
            | Event::NewLeader { .. } => {
                tracing::info!("{event}")
            }
            Event::Halted { .. } | Event::ProducerStopped { .. } | Event::Panicked { .. } => {
                tracing::error!("{event}")
            }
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
        self.listeners.wake.notify(usize::MAX);
    }

    /// Tells the futures that no more events are to come.
    pub fn close(&self) {
        self.listeners.has_shut_down.store(true, Ordering::Release);
        self.listeners.wake.notify(usize::MAX);
    }

    /// `None` once the node has shut down, and every event has been taken.
    pub async fn next_async(&self) -> Option<Event> {
        loop {
            let change = self.listeners.wake.listen();
            let has_shut_down = self.listeners.has_shut_down.load(Ordering::Acquire);
            match self.receiver.try_recv() {
                Ok(event) => return Some(event),
                Err(_) if has_shut_down => return None,
                Err(_) => change.await,
            }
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
