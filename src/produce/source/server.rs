//! A source's thread: it opens an epoch, looks for ops, and answers the loop's fetches.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::{Parker, Unparker};
use parking_lot::Mutex;

use super::{Opened, Page, Source};
use crate::base::doorbell::Doorbell;
use crate::base::fault::{Fault, guarded};
use crate::base::time::Now;
use crate::event::Event;
use crate::produce::ProducerHome;
use crate::protocol::Backoff;
use crate::ring::{Fetch, Fetched, LagSample, Ledger, Log, Ring, Snapshots, Stopped};
use crate::status::{Phase, SourceWatch};
use crate::wire::record::put_skip;
use crate::wire::{Cause, Clock, History, Name, Position, Seq};

/// How often consumers' progress is saved, and the source is trimmed.
const UPKEEP_GAP: Duration = Duration::from_secs(1);
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Settings {
    pub expected: Vec<String>,
    pub forgotten: Vec<String>,
    pub snapshots: Option<Snapshots>,
    pub poll: Duration,
}

/// What the thread shares with the application's handle, and with the source's waker.
pub(super) struct Shared {
    pub name: Name,
    /// Present while the source is served from here.
    pub log: Mutex<Option<Arc<Log>>>,
    pub is_closing: AtomicBool,
    is_woken: AtomicBool,
    pub unparker: Unparker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.unparker.unpark();
    }
}

pub(super) struct Server {
    pub shared: Arc<Shared>,
    source: Box<dyn Source>,
    settings: Settings,
    home: Arc<dyn ProducerHome>,
    parker: Parker,
    watch: Arc<SourceWatch>,
    /// What was last saved, and the revision of the registry in it.
    saved: (Ledger, u64),
}

/// Why the source is no longer served, if not for a failure.
enum Ended {
    Locked,
    Closed,
    Superseded(Stopped),
}

impl Server {
    pub fn new(
        name: Name,
        source: Box<dyn Source>,
        settings: Settings,
        home: Arc<dyn ProducerHome>,
    ) -> Self {
        let (parker, watch) = (Parker::new(), Arc::new(SourceWatch::new(name.clone())));
        home.watch_source(&watch);
        let shared = Arc::new(Shared {
            name,
            log: Mutex::new(None),
            is_closing: AtomicBool::new(false),
            is_woken: AtomicBool::new(false),
            unparker: parker.unparker().clone(),
        });
        Self { shared, source, settings, home, parker, watch, saved: Default::default() }
    }

    pub fn run(mut self) {
        let (mut backoff, mut rng, mut told) = (Backoff::default(), self.home.rng(), None);
        let (producer, events) = (self.shared.name.to_string(), self.home.events().clone());
        while !self.is_closing() {
            let began = Instant::now();
            self.watch.set_busy(Some(began));
            let outcome = guarded(|| self.open_and_serve());
            self.watch.set_busy(None);
            match &outcome {
                Ok(Ended::Locked) => self.watch.enter(Phase::Spare),
                Err(fault) => self.watch.enter(Phase::Failed(fault.clone())),
                Ok(Ended::Closed | Ended::Superseded(_)) => {}
            }
            if let Some(log) = self.shared.log.lock().take() {
                self.home.remove_producer(&log);
                told = None;
            }
            let _ = guarded(|| {
                self.source.close();
                Ok(())
            });
            if began.elapsed() > UPKEEP_GAP {
                backoff = Backoff::default();
            }
            let (reason, pause) = match outcome {
                Ok(Ended::Closed) => return,
                Ok(Ended::Superseded(reason)) => {
                    return events.emit(Event::ProducerStopped { producer, reason });
                }
                Ok(Ended::Locked) => ("another node holds its lock".into(), self.settings.poll),
                Err(fault) => (fault, backoff.fail(&mut rng)),
            };
            if told.replace(reason.clone()).as_ref() != Some(&reason) {
                events.emit(Event::SourceDown { producer: producer.clone(), reason });
            }
            let until = Instant::now() + pause;
            while Instant::now() < until && !self.shared.is_closing.load(Ordering::Acquire) {
                self.parker.park_deadline(until);
            }
        }
    }

    fn is_closing(&self) -> bool {
        self.shared.is_closing.load(Ordering::Acquire) || self.home.is_closed()
    }

    fn open_and_serve(&mut self) -> Result<Ended, Fault> {
        let waker = Waker::from(self.shared.clone());
        let Some(opened) = self.source.open(&self.shared.name, waker)? else {
            return Ok(Ended::Locked);
        };
        let (log, bell) = self.open_epoch(opened)?;
        self.home.add_source(&log)?;
        *self.shared.log.lock() = Some(log.clone());
        self.watch.enter(Phase::Served(log.clone()));
        self.home.events().emit(Event::SourceUp {
            producer: self.shared.name.to_string(),
            start: log.offer().latest,
        });

        // Before the first advance, so that the backlog shows even if every advance fails.
        self.watch.set_backlog(self.source.measure()?);
        let (mut poll_at, mut upkeep_at) = (Instant::now(), Instant::now() + UPKEEP_GAP);
        loop {
            bell.arm();
            let (now, stopped) = (Instant::now(), log.lock().stopped.clone());
            self.watch.set_busy(Some(now));
            if let Some(reason @ Stopped::Superseded(_)) = stopped {
                return self.source.advance().map(|_| Ended::Superseded(reason));
            }
            if stopped.is_some() || self.shared.is_closing.load(Ordering::Acquire) {
                return self.save(&log).map(|_| Ended::Closed);
            }
            let revision = log.lock().registry.revision;
            let is_saved = revision == self.saved.1 || self.save(&log)?;
            if self.shared.is_woken.swap(false, Ordering::Acquire) || now >= poll_at {
                poll_at = if self.advance(&log)? { now } else { now + self.settings.poll };
            }
            if let Some((fetches, history)) = log.take_fetches() {
                for fetch in fetches.iter().filter_map(Weak::upgrade) {
                    *fetch.answer.lock() = Some(self.answer(&fetch, &history)?);
                    log.tell_loop();
                }
            }
            if now >= upkeep_at {
                self.trim(&log)?;
                self.save(&log)?;
                self.watch.set_backlog(self.source.measure()?);
                self.sample_lags(&log)?;
                self.watch.clear_failure();
                upkeep_at = now + UPKEEP_GAP;
            }
            self.watch.set_busy(None);
            self.parker.park_deadline(if is_saved {
                poll_at.min(upkeep_at)
            } else {
                now + BUSY_PAUSE
            });
        }
    }

    /// The epoch is saved before anything can be sent in it.
    fn open_epoch(
        &mut self,
        Opened { state, head, explain_wait }: Opened,
    ) -> Result<(Arc<Log>, Arc<Doorbell>), Fault> {
        self.watch.set_explain_wait(explain_wait);
        let ledger = Ledger::decode(&state).map_err(|fault| format!("its saved state {fault}"))?;
        if !ledger.fits(head) {
            return Err(format!(
                "it ends at op {head}, but its saved state has later ones: restore the two together"
            )
            .into());
        }
        let mut ring = Ring::for_source(ledger, head)?;
        self.settings.expected.iter().try_for_each(|consumer| ring.expect_consumer(consumer))?;
        self.settings.forgotten.iter().for_each(|consumer| _ = ring.forget_consumer(consumer));
        ring.set_snapshots(self.settings.snapshots.clone());
        let unparker = self.parker.unparker().clone();
        let bell = Doorbell::new(move || unparker.unpark());
        let log = ring
            .start(self.shared.name.clone(), false, self.home.bell().clone(), bell, Now::read())?
            .0
            .log;
        log.extend(head);
        log.trimmed(self.source.trim(Seq(0))?.min(head));
        if !self.save(&log)? {
            return Err("its store is busy".into());
        }
        self.settings.forgotten.clear();
        let bell = log.syncer_bell.clone().expect("a source's thread has the syncer's bell");
        Ok((log, bell))
    }

    /// Returns whether there are new ops.
    fn advance(&mut self, log: &Log) -> Result<bool, Fault> {
        let old = log.lock().synced.position.seq;
        let head = self.source.advance()?;
        if head < old {
            return Err(format!("it has gone back from op {old} to op {head}").into());
        }
        log.extend(head);
        Ok(head > old)
    }

    fn trim(&mut self, log: &Log) -> Result<(), Fault> {
        let head = log.lock().synced.position.seq;
        log.trimmed(self.source.trim(log.freed())?.min(head));
        Ok(())
    }

    /// Looks up when the next op of each consumer that lags was appended. One that has not moved
    /// costs no read, and nor does one that stands where another does.
    fn sample_lags(&mut self, log: &Log) -> Result<(), Fault> {
        let (history, taken_us) = (log.history(), Now::read().wall_us);
        let (mut times, mut positions) = (BTreeMap::new(), Vec::new());
        for (name, known) in &log.lock().registry.consumers {
            times.extend(known.lag_sample.map(|old| (old.committed, old.next_appended_us)));
            positions.push((name.clone(), known.progress.committed.seq));
        }
        for (name, committed) in positions {
            let is_behind = (history.base.seq..history.head.seq).contains(&committed);
            if is_behind && !times.contains_key(&committed) {
                let (_, _, first_us) =
                    self.read(&history, history.at(committed), committed.plus(1))?;
                times.insert(committed, first_us.unwrap_or(0));
            }
            if let Some(known) = log.lock().registry.consumers.get_mut(&name) {
                known.lag_sample = is_behind.then(|| LagSample {
                    committed,
                    next_appended_us: times[&committed],
                    taken_us,
                });
            }
        }
        Ok(())
    }

    /// Returns whether the store could take it.
    fn save(&mut self, log: &Log) -> Result<bool, Fault> {
        let current = log.ledger();
        let is_saved = current.0 == self.saved.0 || self.source.save(&current.0.encode())?;
        if is_saved {
            log.stored(current.1);
            self.saved = current;
        }
        Ok(is_saved)
    }

    fn answer(&mut self, fetch: &Fetch, history: &History) -> Result<Fetched, Fault> {
        if let Some(since_us) = fetch.since_us {
            let (mut records, start) = (Vec::new(), self.find(since_us, history)?);
            put_skip(&mut records, &Clock::default(), fetch.after, start);
            return Ok(Ok((records, start)));
        }
        if fetch.after < history.base {
            return Ok(Err(Cause::Gap { position: fetch.after, base: history.base }));
        }
        self.read(history, fetch.after, history.head.seq).map(|(records, to, _)| Ok((records, to)))
    }

    /// Returns the records, the position after them, and when the first op was appended.
    fn read(
        &mut self,
        history: &History,
        after: Position,
        limit: Seq,
    ) -> Result<(Vec<u8>, Position, Option<u64>), Fault> {
        let mut page = Page::new(&self.shared.name, history, after, limit);
        if page.wants_ops() {
            self.source.read(after.seq, &mut page)?;
            page.first_us.ok_or_else(|| {
                format!("it has no op {}, which it has not trimmed", after.seq.plus(1))
            })?;
        }
        Ok((page.records, page.position, page.first_us))
    }

    /// The position before the first op that was appended at or after a time.
    fn find(&mut self, since_us: u64, history: &History) -> Result<Position, Fault> {
        let (mut low, mut high) = (history.base.seq.0, history.head.seq.0);
        while low < high {
            let middle = Seq(low.midpoint(high));
            if self.read(history, history.at(middle), middle.plus(1))?.2 < Some(since_us) {
                low = middle.0 + 1;
            } else {
                high = middle.0;
            }
        }
        Ok(history.at(Seq(low)))
    }
}
