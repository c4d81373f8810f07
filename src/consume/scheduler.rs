//! A consumer's schedule as the loop, the workers and the application share it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Instant;

use crossbeam_utils::sync::Unparker;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::schedule::Schedule;
use super::work::{Outcome, Prepare, Work};
use crate::base::doorbell::Doorbell;
use crate::protocol::Patterns;
use crate::wire::{Name, Terms};

/// How soon the loop must look at a consumer's news.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    None,
    /// Nobody waits for it, so it can gather for a while.
    Soon,
    Now,
}

pub(crate) struct Scheduler {
    pub name: Name,
    pub patterns: Patterns,
    pub terms: Terms,
    pub resumes_from_holder: bool,
    pub is_relay: bool,
    pub(super) prepare: Option<Prepare>,
    pub(super) schedule: Mutex<Schedule>,
    /// Notified after each change to the schedule.
    pub(super) changed: Condvar,
    /// `schedule.urgency`, readable without the lock.
    pub(super) urgency: AtomicU8,
    pub(super) loop_bell: Arc<Doorbell>,
    /// An inline consumer has none.
    pub(super) workers: Vec<Unparker>,
}

/// The locked schedule. Unlocking it wakes whoever has to act on what changed.
pub(crate) struct Locked<'a> {
    scheduler: &'a Scheduler,
    schedule: Option<MutexGuard<'a, Schedule>>,
    /// A worker that is going to sleep has found nothing for the others either.
    pub(super) wakes_workers: bool,
}

impl Scheduler {
    pub fn lock(&self) -> Locked<'_> {
        Locked { scheduler: self, schedule: Some(self.schedule.lock()), wakes_workers: true }
    }

    pub fn is_inline(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn urgency(&self) -> Urgency {
        [Urgency::None, Urgency::Soon, Urgency::Now]
            [usize::from(self.urgency.load(Ordering::Acquire))]
    }

    /// Locks the schedule, and moves the tracks that have news to `news`.
    pub fn take_news(&self, news: &mut Vec<usize>) -> Locked<'_> {
        let mut schedule = self.lock();
        schedule.take_news(news);
        schedule.wakes_workers = false;
        schedule
    }

    /// Calls the application. The schedule must not be locked.
    pub fn run(&self, work: Work) -> Outcome {
        work.run(self.prepare.as_ref())
    }

    /// Does all the work that is due, on this thread. Returns when more will be.
    pub fn work(&self, now: Instant) -> Option<Instant> {
        let mut schedule = self.lock();
        while let Some(work) = schedule.next_work(now) {
            drop(schedule);
            let outcome = self.run(work);
            schedule = self.lock();
            schedule.finish(outcome, now);
        }
        schedule.deadline()
    }

    /// Has the sinks synced and dropped, once the commits that are under way have ended.
    pub fn stop(&self) {
        let mut schedule = self.lock();
        (schedule.is_stopping, schedule.urgency) = (true, Urgency::Now);
    }
}

impl Deref for Locked<'_> {
    type Target = Schedule;

    fn deref(&self) -> &Schedule {
        self.schedule.as_ref().expect("it is locked until it is dropped")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Schedule {
        self.schedule.as_mut().expect("it is locked until it is dropped")
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let scheduler = self.scheduler;
        let is_needed = self.wakes_workers && !self.idle_workers.is_empty() && self.has_work();
        let worker = self.idle_workers.pop_if(|_| is_needed);
        let (before, after) = (scheduler.urgency(), self.urgency);
        if after != before {
            scheduler.urgency.store(after as u8, Ordering::Release);
        }
        // Unlock first, or whoever is woken would only sleep again on the lock.
        self.schedule = None;
        if let Some(worker) = worker {
            scheduler.workers[worker].unpark();
        }
        if after > before {
            scheduler.loop_bell.ring();
        }
        scheduler.changed.notify_all();
    }
}
