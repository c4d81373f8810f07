//! A source's job: it takes the lock, opens an epoch, serves, and begins again after any failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::interface::{Opened, Source};
use super::session::{Answered, Session};
use super::table::SourceTable;
use crate::base::backoff::Backoff;
use crate::base::fault::{Failure, Fault, guarded};
use crate::base::job::{BoxedJob, Job, Placement, Step};
use crate::base::notifier::Notifier;
use crate::base::time::Now;
use crate::context::Context;
use crate::error::Error;
use crate::event::Event;
use crate::log::{Log, Snapshots, SourcedLog, Stopped};
use crate::status::{Phase, SourceWatch};
use crate::wire::{Name, Seq};

/// How often consumers' progress is saved, and the source is trimmed.
const UPKEEP_GAP: Duration = Duration::from_secs(1);
/// New ops are served before more are looked for, so that consumers work meanwhile. The next look
/// comes once no fetch has come for this long.
const FETCH_WAIT: Duration = Duration::from_millis(1);
/// Fetches put the next look off by no more than this.
const MAX_FETCH_WAIT: Duration = Duration::from_millis(20);
/// How soon a save is tried again when the store is busy.
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Settings {
    pub expected: Vec<String>,
    pub forgotten: Vec<String>,
    pub snapshots: Option<Snapshots>,
    pub poll: Duration,
}

/// What the job shares with the application's handle, and with the source's waker.
pub(super) struct Control {
    name: Name,
    /// Present while the source is served from here.
    log: Mutex<Option<Arc<Log>>>,
    is_closing: AtomicBool,
    /// The source has said that it may have new ops.
    is_woken: AtomicBool,
    notifier: Arc<Notifier>,
}

impl Control {
    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn log(&self) -> Option<Arc<Log>> {
        self.log.lock().clone()
    }

    pub fn ask_to_close(&self) {
        self.is_closing.store(true, Ordering::Release);
        self.notifier.notify();
    }

    fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Acquire)
    }
}

impl Wake for Control {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.notifier.notify();
    }
}

pub(super) struct Server {
    control: Arc<Control>,
    source: Box<dyn Source>,
    settings: Settings,
    context: Arc<Context>,
    watch: Arc<SourceWatch>,
    /// `None` while the source is closed.
    open: Option<OpenSource>,
    /// When to open the source next, or when that was last done.
    open_at: Instant,
    backoff: Backoff,
    /// The reason in the last `SourceDown`, which is not reported again until the source has been served.
    last_reported: Option<String>,
    /// Last, so that it is dropped after the source.
    _is_running: Sender<()>,
}

struct OpenSource {
    log: SourcedLog,
    poll_at: Instant,
    /// If the last look found new ops, the time by which there must be another look.
    more_by: Option<Instant>,
    upkeep_at: Instant,
}

enum Outcome {
    /// It is served, and has more to do at this time.
    Served(Instant),
    Locked,
    Closed,
    Superseded(Stopped),
}

impl Server {
    /// The receiver is disconnected once the source has been dropped.
    pub fn spawn(
        name: Name,
        source: Box<dyn Source>,
        settings: Settings,
        context: Arc<Context>,
        table: &SourceTable,
    ) -> Result<(Arc<Control>, Receiver<()>), Error> {
        let watch = Arc::new(SourceWatch::new(name.clone()));
        table.add(&watch);
        let control = Arc::new(Control {
            name,
            log: Mutex::new(None),
            is_closing: AtomicBool::new(false),
            is_woken: AtomicBool::new(false),
            notifier: Notifier::new(),
        });
        let (is_running, has_ended) = crossbeam_channel::bounded(0);
        let server = Self {
            control: control.clone(),
            source,
            settings,
            context: context.clone(),
            watch,
            open: None,
            open_at: Now::read().instant,
            backoff: Backoff::default(),
            last_reported: None,
            _is_running: is_running,
        };
        let job = BoxedJob::new(server, control.notifier.clone());
        context.executor().spawn(Placement::Thread("oncewire-source"), job)?;
        Ok((control, has_ended))
    }

    fn open(&mut self) -> Result<Outcome, Fault> {
        let waker = Waker::from(self.control.clone());
        let Some(opened) = self.source.open(&self.control.name, waker)? else {
            return Ok(Outcome::Locked);
        };
        let log = self.open_epoch(opened)?;
        let shared = log.log().clone();
        self.context.wait_for_room()?;
        self.context.logs().add_sourced(shared.clone())?;
        *self.control.log.lock() = Some(shared.clone());
        self.watch.enter(Phase::Served(shared.clone()));
        let (producer, start) = (self.control.name.to_string(), shared.offer().latest);
        self.context.events().emit(Event::SourceUp { producer, start });
        // Before the first advance, so that the backlog shows even if every advance fails.
        self.watch.set_backlog(self.source.measure()?);
        let now = Now::read().instant;
        self.open =
            Some(OpenSource { log, poll_at: now, more_by: None, upkeep_at: now + UPKEEP_GAP });
        Ok(Outcome::Served(now))
    }

    /// The epoch is saved before anything can be sent in it.
    fn open_epoch(
        &mut self,
        Opened { state, head, explain_wait }: Opened,
    ) -> Result<SourcedLog, Fault> {
        self.watch.set_explain_wait(explain_wait);
        let environment = self.context.logs().environment(self.control.notifier.clone());
        let (name, snapshots) = (self.control.name.clone(), self.settings.snapshots.clone());
        let mut log = SourcedLog::open(name, &state, head, snapshots, &environment)?;
        for consumer in &self.settings.expected {
            log.expect_consumer(&Name::new(consumer)?)?;
        }
        self.settings.forgotten.iter().for_each(|consumer| _ = log.log().forget(consumer));
        let mut session = Session { source: &mut *self.source, log: &mut log };
        session.trim(Seq(0))?;
        if !session.save()? {
            return Err("its store is busy".into());
        }
        self.settings.forgotten.clear();
        Ok(log)
    }

    fn serve(&mut self, now: Instant) -> Result<Outcome, Fault> {
        let Some(OpenSource { log, poll_at, more_by, upkeep_at }) = &mut self.open else {
            return self.open();
        };
        log.arm();
        let stopped = log.log().stopped();
        let mut session = Session { source: &mut *self.source, log };
        // If this fails, the source has merely lost its lock to a successor, and may take it again later.
        if let Some(reason @ Stopped::Superseded(_)) = stopped {
            return session.source.advance().map(|_| Outcome::Superseded(reason));
        }
        if stopped.is_some() || self.control.is_closing() {
            return session.save().map(|_| Outcome::Closed);
        }
        let is_saved = !session.log.has_unsaved_registrations() || session.save()?;
        let answered = session.answer_fetches()?;
        match (answered, *more_by) {
            (Answered::AtHead, Some(_)) => *poll_at = now,
            (Answered::Behind, Some(limit)) => {
                *poll_at = limit.min(Now::read().instant + FETCH_WAIT)
            }
            _ => {}
        }
        let is_woken = more_by.is_none() && self.control.is_woken.load(Ordering::Relaxed);
        if is_woken || now >= *poll_at {
            self.control.is_woken.swap(false, Ordering::Acquire);
            let (has_risen, ended) = (session.advance()?, Now::read().instant);
            *more_by = has_risen.then_some(ended + MAX_FETCH_WAIT);
            *poll_at = if has_risen { ended + FETCH_WAIT } else { now + self.settings.poll };
        }
        if now >= *upkeep_at {
            session.trim(session.log.freed())?;
            session.save()?;
            self.watch.set_backlog(session.source.measure()?);
            session.sample_lags()?;
            self.watch.clear_failure();
            *upkeep_at = now + UPKEEP_GAP;
        }
        Ok(Outcome::Served(if is_saved { *poll_at.min(upkeep_at) } else { now + BUSY_PAUSE }))
    }

    fn close(&mut self) {
        self.open = None;
        let log = self.control.log.lock().take();
        if let Some(log) = log {
            self.context.logs().remove(&log);
            self.last_reported = None;
        }
        let _ = guarded(|| {
            self.source.close();
            Ok(())
        });
    }

    /// `failure` is `None` if another node has the lock.
    fn open_later(&mut self, failure: Option<Failure>) -> Step {
        self.watch.enter(failure.as_ref().map_or(Phase::Spare, |it| Phase::Failed(it.to_string())));
        self.close();
        let now = Now::read().instant;
        if now > self.open_at + UPKEEP_GAP {
            self.backoff = Backoff::default();
        }
        let (reason, pause) = match &failure {
            None => ("another node holds its lock".into(), self.settings.poll),
            Some(failure) => (failure.to_string(), self.backoff.fail(&mut self.context.rng())),
        };
        if self.last_reported.replace(reason.clone()).as_ref() != Some(&reason) {
            let producer = self.control.name.to_string();
            self.context.events().emit(Event::SourceDown { producer, reason, failure });
        }
        self.open_at = now + pause;
        Step::Sleep(Some(self.open_at))
    }
}

impl Job for Server {
    fn poll(&mut self, now: Instant) -> Step {
        if self.open.is_none() {
            if self.control.is_closing() || self.context.logs().is_closed() {
                return Step::Done;
            }
            if now < self.open_at {
                return Step::Sleep(Some(self.open_at));
            }
        }
        self.watch.set_busy(Some(now));
        let outcome = guarded(|| self.serve(now));
        self.watch.set_busy(None);
        match outcome {
            Ok(Outcome::Served(until)) => Step::Sleep(Some(until)),
            Ok(Outcome::Locked) => self.open_later(None),
            Err(failure) => self.open_later(Some(failure)),
            Ok(Outcome::Closed) => {
                self.close();
                Step::Done
            }
            Ok(Outcome::Superseded(reason)) => {
                self.close();
                let producer = self.control.name.to_string();
                self.context.events().emit(Event::ProducerStopped { producer, reason });
                Step::Done
            }
        }
    }

    fn handle_panic(&mut self, failure: Failure) {
        self.close();
        let what = format!("source {:?}", self.control.name);
        self.context.events().emit(Event::Panicked { what, failure });
    }
}
