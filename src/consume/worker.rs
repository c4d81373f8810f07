//! A consumer's worker: a job that takes work from the schedule, runs it, and hands in the outcome.

use std::sync::Arc;
use std::time::Instant;

use super::scheduler::{Scheduler, Threading};
use super::work::{Outcome, Work};
use crate::base::deadline::NoBlocking;
use crate::base::fault::Failure;
use crate::base::job::{Job, Step};

pub(super) struct Worker {
    scheduler: Arc<Scheduler>,
    number: usize,
    next: Next,
    held_lane: Option<usize>,
}

/// On a pool each of these is a separate poll, so that the simulator can interleave other threads between them.
enum Next {
    Exchange(Option<Outcome>),
    Run(Work),
}

impl Worker {
    pub fn new(scheduler: Arc<Scheduler>, number: usize) -> Self {
        Self { scheduler, number, next: Next::Exchange(None), held_lane: None }
    }

    fn advance(&mut self, now: Instant) -> Step {
        self.next = match std::mem::replace(&mut self.next, Next::Exchange(None)) {
            Next::Run(work) => {
                self.next = Next::Exchange(Some(self.scheduler.run(work)));
                return Step::Yield;
            }
            Next::Exchange(outcome) => {
                match self.scheduler.exchange(Some(self.number), outcome, &mut self.held_lane, now)
                {
                    Ok(work) => Next::Run(work),
                    Err(step) => return step,
                }
            }
        };
        Step::Again
    }
}

impl Job for Worker {
    fn poll(&mut self, now: Instant) -> Step {
        let _no_blocking = NoBlocking::on_this_thread();
        let mut step = self.advance(now);
        // An inline worker finishes all its work in this step of the loop, which writes once at its first yield.
        // No batch can arrive meanwhile, so the work is bounded.
        while step == Step::Again && self.scheduler.threading() == Threading::Inline {
            step = self.advance(now);
        }
        step
    }

    fn handle_panic(&mut self, panic: Failure) {
        self.scheduler.abort(self.held_lane, panic);
    }
}
