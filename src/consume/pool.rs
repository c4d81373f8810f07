//! The threads of a pooled consumer.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use crossbeam_channel::Receiver;

use super::Scheduler;
use crate::patience::NoBlocking;

/// Starts workers that end when the consumer has stopped. They sleep on `tokens`.
pub(super) fn spawn(
    scheduler: &Arc<Scheduler>,
    workers: usize,
    tokens: &Receiver<()>,
) -> io::Result<()> {
    (0..workers).try_for_each(|_| {
        let (scheduler, tokens) = (scheduler.clone(), tokens.clone());
        std::thread::Builder::new()
            .name("oncewire-work".into())
            .spawn(move || work(&scheduler, &tokens))
            .map(drop)
    })
}

fn work(scheduler: &Scheduler, tokens: &Receiver<()>) {
    let _no_blocking = NoBlocking::on_this_thread();
    let mut schedule = scheduler.lock();
    let mut now = Instant::now();
    while !schedule.is_over() {
        if let Some(job) = schedule.next_job(now) {
            drop(schedule);
            let outcome = job.run(scheduler.prepare.as_ref());
            now = Instant::now();
            schedule = scheduler.lock();
            schedule.finish(outcome, now);
        } else {
            let deadline = schedule.deadline().filter(|_| !schedule.is_stopping);
            schedule.idle_workers += 1;
            schedule.wakes_workers = false;
            drop(schedule);
            match deadline {
                Some(deadline) => drop(tokens.recv_deadline(deadline)),
                None => drop(tokens.recv()),
            }
            now = Instant::now();
            schedule = scheduler.lock();
            schedule.idle_workers -= 1;
        }
    }
}
