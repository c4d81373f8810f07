//! The jobs that run on the loop itself: inline consumers, and tasks.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use slotmap::SlotMap;

use crate::base::doorbell::Doorbell;
use crate::base::job::{BoxedJob, Step};
use crate::base::ready::ReadyList;
use crate::base::timers::Timers;

slotmap::new_key_type! {
    struct JobId;
}

pub(super) struct LoopJobs {
    jobs: SlotMap<JobId, BoxedJob>,
    ready: Arc<ReadyList<JobId>>,
    timers: Timers<JobId>,
    /// Kept for its memory.
    due: Vec<JobId>,
    yielded: Vec<JobId>,
}

impl LoopJobs {
    pub fn new(bell: Arc<Doorbell>) -> Self {
        Self {
            jobs: SlotMap::with_key(),
            ready: ReadyList::new(bell),
            timers: Timers::default(),
            due: Vec::new(),
            yielded: Vec::new(),
        }
    }

    pub fn add(&mut self, job: BoxedJob) {
        let id = self.jobs.insert(job);
        self.jobs[id].attach(self.ready.waker(id));
        self.ready.push(id);
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// Polls each job that is ready or due, once. Returns whether there was any.
    pub fn run(&mut self, now: Instant) -> bool {
        let mut due = mem::take(&mut self.due);
        self.ready.take(&mut due);
        due.extend(std::iter::from_fn(|| self.timers.pop_expired(now)));
        let has_run = !due.is_empty();
        // A job that is listed twice would otherwise list itself twice again, for ever.
        due.sort_unstable();
        due.dedup();
        due.drain(..).for_each(|id| self.poll(id, now));
        self.due = due;
        has_run
    }

    pub fn has_yielded(&self) -> bool {
        !self.yielded.is_empty()
    }

    /// Polls the jobs that have yielded, until they no longer do.
    pub fn resume(&mut self, now: Instant) {
        while let Some(id) = self.yielded.pop() {
            self.poll(id, now);
        }
    }

    fn poll(&mut self, id: JobId, now: Instant) {
        match self.jobs.get_mut(id).map(|job| job.poll(now)) {
            Some(Step::Again) => self.ready.push(id),
            Some(Step::Yield) => self.yielded.push(id),
            Some(Step::Sleep(Some(until))) => self.timers.expire_by(id, until),
            Some(Step::Sleep(None)) | None => {}
            Some(Step::Done) => {
                self.timers.cancel(id);
                self.jobs.remove(id);
            }
        }
    }
}
