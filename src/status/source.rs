//! What a source's thread notes down, so that a status can be given while that thread is stuck.

use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Backlog, ProducerStatus, SourceStatus};
use crate::base::time::Now;
use crate::log::Log;
use crate::wire::Name;

/// A store that has not answered for so long is reported.
const LONG_CALL: Duration = Duration::from_secs(3);

pub(crate) type ExplainWait = Arc<dyn Fn() -> Option<String> + Send + Sync + RefUnwindSafe>;

pub(crate) enum Phase {
    Opening,
    Served(Arc<Log>),
    /// Another node holds its lock.
    Spare,
    Failed(String),
}

pub(crate) struct SourceWatch {
    name: Name,
    notes: Mutex<Notes>,
}

struct Notes {
    phase: Phase,
    /// It outlasts a failure, so that the producer's figures do not vanish just when they matter.
    last_log: Option<Arc<Log>>,
    /// The last fault, and when the faults began. Opening the source again does not end them.
    failure: Option<(String, Instant)>,
    /// When the thread began the calls that it is in.
    busy_since: Option<Instant>,
    explain_wait: Option<ExplainWait>,
    backlog: Backlog,
}

impl SourceWatch {
    pub fn new(name: Name) -> Self {
        let notes = Notes {
            phase: Phase::Opening,
            last_log: None,
            failure: None,
            busy_since: None,
            explain_wait: None,
            backlog: Backlog::default(),
        };
        Self { name, notes: Mutex::new(notes) }
    }

    pub fn enter(&self, phase: Phase) {
        let mut notes = self.notes.lock();
        match &phase {
            Phase::Served(log) => notes.last_log = Some(log.clone()),
            Phase::Failed(fault) => {
                let since = notes.failure.take().map_or(Now::read().instant, |(_, since)| since);
                notes.failure = Some((fault.clone(), since));
            }
            Phase::Opening | Phase::Spare => {
                notes.backlog = Backlog::default();
                notes.failure = None;
            }
        }
        notes.phase = phase;
    }

    /// Notes that every one of the source's methods has worked since it was last opened.
    pub fn clear_failure(&self) {
        self.notes.lock().failure = None;
    }

    pub fn set_busy(&self, since: Option<Instant>) {
        self.notes.lock().busy_since = since;
    }

    pub fn set_explain_wait(&self, explain: Option<ExplainWait>) {
        self.notes.lock().explain_wait = explain;
    }

    pub fn set_backlog(&self, backlog: Backlog) {
        self.notes.lock().backlog = backlog;
    }

    /// Also adds the producer to `producers` as it last stood, if it is not served from here now.
    pub fn describe(&self, producers: &mut Vec<ProducerStatus>, now: Now) -> SourceStatus {
        let notes = self.notes.lock();
        let age = |since| now.instant.saturating_duration_since(since);
        let stuck_for = notes.busy_since.map(age).filter(|&time| time >= LONG_CALL);
        let (last_fault, failing_since) = notes.failure.clone().unzip();
        let blocked_s = notes.backlog.blocked_s;
        let fault = match stuck_for {
            Some(time) => {
                let cause = notes.explain_wait.as_ref().and_then(|explain| explain());
                let cause = cause
                    .or(last_fault)
                    .unwrap_or("check that it is up, and look for a lock".into());
                Some(format!("its store has not answered for {} s: {cause}", time.as_secs()))
            }
            None if last_fault.is_none() && blocked_s >= LONG_CALL.as_secs_f64() => Some(format!(
                "another writer has kept its store locked for {blocked_s:.0} s: end that transaction"
            )),
            None => last_fault,
        };
        let is_spare = matches!(notes.phase, Phase::Spare);
        let mut index = producers.iter().position(|producer| producer.name == *self.name);
        if let (None, Some(log)) = (index, &notes.last_log) {
            let mut last = super::describe(log, now.wall_us);
            last.stopped = None;
            // What its consumers do is for the source's fault, or for the node that serves it, to tell.
            last.consumers.retain(|_| !is_spare);
            last.consumers.iter_mut().for_each(|one| (one.stall, one.is_linked) = (None, false));
            index = Some(producers.len());
            producers.push(last);
        }
        let consumers = index.iter().flat_map(|&index| &producers[index].consumers);
        let fault_s = stuck_for.max(failing_since.map(age)).unwrap_or_default().as_secs_f64();
        let history = notes.last_log.as_ref().filter(|_| !is_spare).map(|log| log.history());
        SourceStatus {
            name: self.name.to_string(),
            is_served: matches!(notes.phase, Phase::Served(_)),
            fault,
            lag_s: consumers
                .filter_map(|one| one.lag_s)
                .fold(notes.backlog.waited_s + fault_s, f64::max),
            log_ops: history
                .map_or(0, |history| history.head.seq.0.saturating_sub(history.base.seq.0)),
            backlog: notes.backlog.clone(),
        }
    }
}
