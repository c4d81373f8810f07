//! A consumer's schedule as the loop, the workers and the application share it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::diagnosis;
use super::schedule::Schedule;
use super::work::{Outcome, Prepare, Work};
use crate::base::deadline::Changed;
use crate::base::fault::Failure;
use crate::base::job::Step;
use crate::base::notifier::Notifier;
use crate::base::time::Now;
use crate::context::Context;
use crate::event::Event;
use crate::proto::{
    ConsumerPort, ConsumerProfile, Follow, TrackInput, TrackView, Updates, Urgency,
};
use crate::status::{ConsumerStatus, SinkStatus};
use crate::wire::Name;

pub(crate) struct Scheduler {
    profile: Arc<ConsumerProfile>,
    prepare: Option<Prepare>,
    shared: Mutex<Shared>,
    /// Notified after each change to the schedule.
    changed: Changed,
    /// The schedule's urgency, readable without the lock.
    urgency: AtomicU8,
    loop_notifier: Arc<Notifier>,
    threading: Threading,
    workers: Vec<Arc<Notifier>>,
    context: Arc<Context>,
}

/// Where a consumer's workers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Threading {
    /// There is one, on the node's loop.
    Inline,
    Pool {
        workers: usize,
    },
}

pub(super) struct Shared {
    pub schedule: Schedule,
    /// The one that went to sleep last is woken first, as its cache is the warmest.
    idle_workers: Vec<usize>,
}

impl Scheduler {
    pub(super) fn new(
        profile: Arc<ConsumerProfile>,
        schedule: Schedule,
        prepare: Option<Prepare>,
        threading: Threading,
        context: Arc<Context>,
    ) -> Arc<Self> {
        let workers = if let Threading::Pool { workers } = threading { workers } else { 1 };
        Arc::new(Self {
            profile,
            prepare,
            shared: Mutex::new(Shared { schedule, idle_workers: Vec::new() }),
            changed: Changed::default(),
            urgency: AtomicU8::new(Urgency::None as u8),
            loop_notifier: Notifier::new(),
            threading,
            workers: (0..workers).map(|_| Notifier::new()).collect(),
            context,
        })
    }

    pub(super) fn threading(&self) -> Threading {
        self.threading
    }

    pub(super) fn workers(&self) -> &[Arc<Notifier>] {
        &self.workers
    }

    pub(super) fn loop_notifier(&self) -> &Arc<Notifier> {
        &self.loop_notifier
    }

    pub(super) fn context(&self) -> &Context {
        &self.context
    }

    /// For looking only, and for waiting on [`Self::changed`].
    pub(super) fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock()
    }

    pub(super) fn changed(&self) -> &Changed {
        &self.changed
    }

    pub(super) fn is_over(&self) -> bool {
        self.lock().schedule.is_over()
    }

    /// Changes the schedule, and wakes whoever has to act on that.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Schedule) -> T) -> T {
        let mut shared = self.lock();
        let result = change(&mut shared.schedule);
        self.unlock(shared, true);
        result
    }

    fn unlock(&self, mut shared: MutexGuard<'_, Shared>, may_wake_worker: bool) {
        let is_needed =
            may_wake_worker && !shared.idle_workers.is_empty() && shared.schedule.has_work();
        let worker = shared.idle_workers.pop_if(|_| is_needed);
        let (before, after) =
            (self.urgency.load(Ordering::Relaxed), shared.schedule.urgency() as u8);
        if after != before {
            self.urgency.store(after, Ordering::Release);
        }
        // Unlock first, or whoever is woken would only sleep again on the lock.
        drop(shared);
        if let Some(worker) = worker {
            self.workers[worker].notify();
        }
        if after > before {
            self.loop_notifier.notify();
        }
        self.changed.notify_all();
    }

    /// Takes a worker's last outcome, and gives it more work, or says when to come back.
    ///
    /// `held_lane` is kept at the lane whose sink the worker has, in case of a panic.
    pub(super) fn exchange(
        &self,
        worker: Option<usize>,
        outcome: Option<Outcome>,
        held_lane: &mut Option<usize>,
        now: Instant,
    ) -> Result<Work, Step> {
        let mut shared = self.lock();
        let Shared { schedule, idle_workers } = &mut *shared;
        idle_workers.retain(|&idle| Some(idle) != worker);
        if let Some(outcome) = outcome {
            schedule.finish(outcome, now);
            *held_lane = None;
        }
        let next = match schedule.next_work(now) {
            Some(work) => Ok(work),
            None if schedule.is_over() => Err(Step::Done),
            None => {
                idle_workers.extend(worker);
                Err(Step::Sleep(schedule.deadline()))
            }
        };
        *held_lane = next.as_ref().ok().and_then(Work::lane);
        // A worker that goes to sleep has found nothing for the others either.
        self.unlock(shared, worker.is_none() || !matches!(next, Err(Step::Sleep(_))));
        next
    }

    /// Calls the application. The schedule must not be locked.
    pub(super) fn run(&self, work: Work) -> Outcome {
        work.run(self.prepare.as_ref())
    }

    /// Does the work that is due on this thread, in place of a worker that cannot.
    pub(super) fn run_pending(&self) {
        let mut outcome = None;
        while let Ok(work) = self.exchange(None, outcome, &mut None, Now::read().instant) {
            outcome = Some(self.run(work));
        }
    }

    /// Stops the consumer after a worker has panicked outside the application's calls.
    pub(super) fn abort(&self, lost_lane: Option<usize>, failure: Failure) {
        let what = format!("consumer {:?}", self.profile.name);
        self.context.events().emit(Event::Panicked { what, failure: failure.clone() });
        self.change(|schedule| schedule.abort(lost_lane, failure));
        self.run_pending();
    }

    /// Adds each of its tracks to `tracks`.
    pub fn describe(&self, tracks: &mut Vec<ConsumerStatus>, now: Now) -> SinkStatus {
        let schedule = &self.lock().schedule;
        let describe = |track| diagnosis::describe_track(schedule, &self.profile, track, now);
        tracks.extend(schedule.tracks().by_name().map(describe));
        diagnosis::describe_sink(schedule, &self.profile, now.instant)
    }
}

impl ConsumerPort for Scheduler {
    fn profile(&self) -> &ConsumerProfile {
        &self.profile
    }

    fn follow(&self, producer: &Name, is_subscribed: bool, now: Instant) -> Follow {
        self.change(|schedule| schedule.follow(producer, is_subscribed, now))
    }

    fn view(&self, producer: &Name) -> Option<TrackView> {
        let schedule = &self.lock().schedule;
        schedule.tracks().find(producer).map(|track| schedule.view(track))
    }

    fn handle(&self, producer: &Name, input: TrackInput, now: Instant) {
        self.change(|schedule| schedule.handle(producer, input, now));
    }

    fn poll_urgency(&self) -> Urgency {
        self.loop_notifier.clear();
        [Urgency::None, Urgency::Soon, Urgency::Now]
            [usize::from(self.urgency.load(Ordering::Acquire))]
    }

    fn take_updates(&self, updates: &mut Updates) {
        let mut shared = self.lock();
        shared.schedule.take_updates(updates);
        self.urgency.store(Urgency::None as u8, Ordering::Release);
    }

    fn stop(&self) {
        self.change(Schedule::stop);
    }
}
