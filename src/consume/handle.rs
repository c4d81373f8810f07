//! The application's view of a running consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Scheduler;
use crate::error::{Error, WaitError};
use crate::patience::Patience;
use crate::wire::{Halt, Progress, Seq};

/// A running consumer. Dropping the handle leaves it running until its node shuts down.
pub struct Consumer {
    scheduler: Arc<Scheduler>,
}

/// How far a consumer has got in one producer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Followed {
    /// The producer's name.
    pub name: String,
    /// The consumer's positions in it.
    pub progress: Progress,
    /// Why commits are not going on.
    pub stall: Option<String>,
    /// Why they have stopped for good.
    pub halt: Option<Halt>,
}

impl Consumer {
    pub(super) fn new(scheduler: Arc<Scheduler>) -> Self {
        Self { scheduler }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.scheduler.name
    }

    /// The producers that it has met, or that its sink has a position for, by name.
    pub fn producers(&self) -> Vec<Followed> {
        let schedule = self.scheduler.schedule.lock();
        let describe = |&index: &usize| {
            let track = &schedule.tracks[index];
            let stall = schedule.stall(index).map(String::from);
            Followed {
                name: track.producer.to_string(),
                progress: track.progress,
                stall,
                halt: track.halt.clone(),
            }
        };
        schedule.by_name.values().map(describe).collect()
    }

    /// Waits until op `seq` of `producer` is committed.
    ///
    /// # Errors
    /// If the time runs out, that producer halts, or the consumer stops.
    pub fn wait(&self, producer: &str, seq: Seq, timeout: Duration) -> Result<(), WaitError> {
        let patience = Patience::new(Some(timeout));
        let mut schedule = self.scheduler.schedule.lock();
        loop {
            let track = schedule.by_name.get(producer).map(|&index| &schedule.tracks[index]);
            if track.map_or(Seq(0), |track| track.progress.committed.seq) >= seq {
                return Ok(());
            }
            if let Some(halt) = track.and_then(|track| track.halt.clone()) {
                return Err(halt.into());
            }
            if schedule.is_over() {
                return Err(WaitError::Closed);
            }
            patience.wait(&self.scheduler.changed, &mut schedule)?;
        }
    }

    /// Lets commits that are under way end, then syncs and drops the sinks.
    ///
    /// On a loop's or a handler's thread it cannot wait for that, and only asks for it; the name is
    /// then taken until it is done. The consumer stays registered with its producers, which keep
    /// ops for it until it is run again.
    ///
    /// # Errors
    /// If commits are left unsynced, because the sink has failed.
    pub fn stop(self) -> Result<(), Error> {
        self.scheduler.stop();
        let mut schedule = self.scheduler.schedule.lock();
        while !schedule.is_over()
            && Patience::new(None).wait(&self.scheduler.changed, &mut schedule).is_ok()
        {}
        let fault = schedule.last_fault.take();
        fault.map_or(Ok(()), |fault| Err(Error::Sink(fault.into())))
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("name", &self.name()).finish_non_exhaustive()
    }
}
