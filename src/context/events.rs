//! Keeps a node's events until the application takes them, and counts them for its status.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::base::deadline::{Changed, Deadline};
use crate::base::time::Now;
use crate::error::WaitError;
use crate::event::Event;
use crate::status::{EventStatus, Health, Traffic};

/// The latest events that the application has not taken.
#[derive(Clone, Default)]
pub(crate) struct Events {
    untaken: Arc<Mutex<Untaken>>,
    changed: Arc<Changed>,
    /// The latest, whether taken or not.
    recent: Arc<Mutex<VecDeque<(Instant, Event)>>>,
    health: Arc<Mutex<Health>>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Untaken {
    events: VecDeque<Event>,
    has_shut_down: bool,
}

impl Events {
    const CAPACITY: usize = 1024;
    const RECENT: usize = 32;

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
    pub fn emit(&self, event: Event) {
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
        let mut untaken = self.untaken.lock();
        if untaken.events.len() == Self::CAPACITY {
            untaken.events.pop_front();
        }
        untaken.events.push_back(event);
        drop(untaken);
        self.changed.notify_all();
    }

    /// Notes that no more events are to come.
    pub fn close(&self) {
        self.untaken.lock().has_shut_down = true;
        self.changed.notify_all();
    }

    /// Takes the oldest. It is [`WaitError::Closed`] once the node has shut down, and every event has been taken.
    pub fn wait(&self, timeout: Duration) -> Result<Event, WaitError> {
        let (deadline, mut untaken) = (Deadline::after(timeout), self.untaken.lock());
        loop {
            match untaken.events.pop_front() {
                Some(event) => return Ok(event),
                None if untaken.has_shut_down => return Err(WaitError::Closed),
                None => deadline.wait(&self.changed.threads, &mut untaken)?,
            }
        }
    }

    /// As [`Self::wait`], as a future.
    pub async fn wait_async(&self) -> Result<Event, WaitError> {
        self.changed.retry(|| self.wait(Duration::ZERO)).await
    }

    /// As [`Self::wait`], but it may block any thread, and a shutdown does not end it.
    pub fn next(&self, timeout: Duration) -> Option<Event> {
        let mut untaken = self.untaken.lock();
        self.changed.threads.wait_while_for(&mut untaken, |it| it.events.is_empty(), timeout);
        untaken.events.pop_front()
    }

    pub fn recent(&self, now: Instant) -> Vec<EventStatus> {
        let describe = |(at, event): &(Instant, Event)| EventStatus {
            age_s: now.saturating_duration_since(*at).as_secs_f64(),
            text: event.to_string(),
        };
        let recent = self.recent.lock().clone();
        recent.iter().map(describe).collect()
    }
}
