//! The application's view of a running consumer.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::fork::Resolution;
use super::policy::OnFork;
use super::scheduler::{Scheduler, Threading};
use super::track::Track;
use crate::base::deadline::{Deadline, NoBlocking, is_done};
use crate::error::{Error, WaitError};
use crate::proto::{ConsumerKind, ConsumerPort};
use crate::wire::{Halt, Progress, Seq, Stall, StallCause};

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
    pub stall: Option<Stall>,
    /// Why they have stopped for good.
    pub halt: Option<Halt>,
}

impl Consumer {
    pub(crate) fn new(scheduler: Arc<Scheduler>) -> Self {
        Self { scheduler }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.scheduler.profile().name
    }

    /// The producers that it has met, or that its sink has a position for, by name.
    pub fn producers(&self) -> Vec<Followed> {
        let schedule = &self.scheduler.lock().schedule;
        let describe = |track: &Track| Followed {
            name: track.producer.to_string(),
            progress: track.progress(),
            stall: schedule.stall(track).cloned(),
            halt: track.halt().cloned(),
        };
        schedule.tracks().by_name().map(describe).collect()
    }

    /// Waits until op `seq` of `producer` is committed.
    ///
    /// # Errors
    /// If the time runs out, that producer halts, or the consumer is closed.
    pub fn wait(&self, producer: &str, seq: Seq, timeout: Duration) -> Result<(), WaitError> {
        let deadline = Deadline::after(timeout);
        let mut shared = self.scheduler.lock();
        loop {
            let track = shared.schedule.tracks().find(producer);
            if track.map_or(Seq(0), |track| track.progress().committed.seq) >= seq {
                return Ok(());
            }
            if let Some(halt) = track.and_then(Track::halt) {
                return Err(halt.clone().into());
            }
            if shared.schedule.is_over() {
                return Err(WaitError::Closed);
            }
            deadline.wait(&self.scheduler.changed().threads, &mut shared)?;
        }
    }

    /// Whether op `seq` of `producer` is committed.
    ///
    /// # Errors
    /// As for `wait`.
    pub fn try_wait(&self, producer: &str, seq: Seq) -> Result<bool, WaitError> {
        is_done(self.wait(producer, seq, Duration::ZERO))
    }

    /// As [`wait`](Self::wait), as a future.
    ///
    /// # Errors
    /// As for `wait`.
    pub async fn wait_async(&self, producer: &str, seq: Seq) -> Result<(), WaitError> {
        self.scheduler.changed().retry(|| self.wait(producer, seq, Duration::ZERO)).await
    }

    /// Resolves the fork at which `producer` has halted, by rolling back or by continuing.
    ///
    /// `common` names the last op that both histories have, and is needed unless the halt gives it,
    /// or this is a relay. The work is done once a holder has answered, and an
    /// [`Event::Resolved`](crate::Event::Resolved) tells of it. If no record of the holder's ends at
    /// `common`, the consumer halts again.
    ///
    /// # Errors
    /// [`Error::Setting`], if there is no such halt or these terms cannot resolve it.
    pub fn resolve(
        &self,
        producer: &str,
        policy: OnFork,
        common: Option<Seq>,
    ) -> Result<(), Error> {
        let resolution = Resolution { policy, common };
        self.scheduler
            .change(|schedule| schedule.resolve(producer, resolution))
            .map_err(Error::Setting)
    }

    /// Passes over the record that keeps failing in `producer`, or over a gap, so that those ops never take effect.
    ///
    /// `through` must be the last of them, as the stall or the halt gives it. An
    /// [`Event::Skipped`](crate::Event::Skipped) tells when it is done.
    ///
    /// # Errors
    /// [`Error::Setting`], if the consumer is not held up by just those ops.
    pub fn skip(&self, producer: &str, through: Seq) -> Result<(), Error> {
        self.scheduler.change(|schedule| schedule.skip(producer, through)).map_err(Error::Setting)
    }

    /// Commits nothing more until it is resumed, so that ops wait at their holders. Those are told
    /// `reason` as its stall. It may be called from the sink.
    pub fn pause(&self, reason: &str) {
        let stall = Stall::new(StallCause::Paused, reason.replace(char::is_control, " "));
        self.scheduler.change(|schedule| schedule.set_pause(Some(stall)));
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.scheduler.change(|schedule| schedule.set_pause(None));
    }

    /// Whether it has closed, and has dropped its sinks.
    pub fn is_closed(&self) -> bool {
        self.scheduler.is_over()
    }

    /// Begins what [`close`](Self::close) does, without waiting for it.
    pub fn ask_to_close(&self) {
        self.scheduler.stop();
    }

    /// Lets commits that are under way end, then syncs and drops the sinks.
    ///
    /// The consumer stays registered with its producers, which keep ops for it until it is run again. A
    /// relay closes its copies, and lets go of their directories.
    ///
    /// Inside a handler or a task, or on a thread that drives another node, this may not wait. It then
    /// does as [`ask_to_close`](Self::ask_to_close), and the name is taken until the consumer has closed.
    ///
    /// # Errors
    /// [`Error::Sink`] with a [`Failure`](crate::Failure), if commits are left unsynced.
    /// [`Error::WouldBlock`] for a relay, if this may not wait and its directories are still in use.
    pub fn close(self) -> Result<(), Error> {
        const ASKED: &str = "the relay has been asked to close, and has not closed yet";
        let (scheduler, context) = (&self.scheduler, self.scheduler.context());
        let is_relay = scheduler.profile().kind == ConsumerKind::Relay;
        scheduler.stop();
        // Between two polls, the thread that drives the loop can safely wait: workers never wait for the loop.
        let drives_loop = NoBlocking::applies() && context.try_drive_loop();
        if drives_loop && scheduler.threading() == Threading::Inline {
            scheduler.run_pending();
        }
        let mut shared = scheduler.lock();
        while !shared.schedule.is_over() {
            if NoBlocking::applies() && !drives_loop {
                return if is_relay { Err(Error::WouldBlock(ASKED)) } else { Ok(()) };
            }
            scheduler.changed().threads.wait(&mut shared);
        }
        let failure = shared.schedule.last_failure().cloned();
        drop(shared);
        if is_relay && !context.await_loop() {
            return Err(Error::WouldBlock(ASKED));
        }
        failure.map_or(Ok(()), |failure| Err(Error::Sink(failure.into())))
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer").field("name", &self.name()).finish_non_exhaustive()
    }
}
