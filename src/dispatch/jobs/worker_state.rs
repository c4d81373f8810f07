//! A worker's state machine: it grants credit to its queues, buffers the jobs that they send, and
//! reports the outcomes.
//!
//! Application threads call [`WorkerState::take_job`] and [`WorkerState::record_outcome`], and the
//! node's event loop calls [`WorkerState::step`]. Nothing here blocks.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::entry::split_entries;
use super::message::{Outcome, Report, Span, ToWorker};
use super::outcomes::{Confirmation, ConfirmationSlot, UnsentOutcomes};
use super::prefetch::{BatchInfo, JobBatch, PrefetchBuffer, ReceivedJob};
use super::queue_session::QueueSession;
use crate::base::time::earlier;
use crate::channel::Channel;
use crate::dispatch::codec::{decode, encode};
use crate::dispatch::limits::capped_duration;
use crate::dispatch::sessions::{SessionId, SessionTable};
use crate::task::Next;
use crate::wire::micros;

/// How long outcomes are held back, to send them in one report, if no thread waits for a receipt.
const REPORT_LINGER: Duration = Duration::from_millis(2);

pub(super) struct WorkerState {
    queues: SessionTable<QueueSession>,
    /// Keyed by store id and not by session, because jobs and outcomes outlive a reconnect.
    stores: BTreeMap<u64, PerStore>,
    buffer: PrefetchBuffer,
    prefetch: u32,
    receive_and_delete: bool,
    /// The zero of the worker's clock, on which queues state lease expiries.
    clock_origin: Instant,
    /// How many threads and futures are waiting for a job.
    pub waiters: u32,
    demand: Demand,
    taken_since_report: u32,
    /// Jobs that the application has taken and not yet settled.
    running_jobs: u64,
    /// Whether the next step must report without waiting for `linger_until`.
    is_report_urgent: bool,
    /// Whether the application has recorded an outcome since the last report.
    has_new_outcomes: bool,
    linger_until: Option<Instant>,
    /// Whether a message has arrived since the waiting threads were last notified.
    has_new_messages: bool,
    phase: Phase,
}

/// The part of a worker's state that belongs to one queue's store.
#[derive(Default)]
struct PerStore {
    /// How many of the jobs in the prefetch buffer came from this store.
    buffered_jobs: u32,
    unsent: UnsentOutcomes,
}

/// Whether the application wants jobs, which decides how much credit the queues get.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    /// It has not asked for a job yet, or has let prefetched jobs go stale. The queues get no credit
    /// until it asks.
    Idle,
    /// The last time that it asked, a job was in the buffer.
    Satisfied,
    /// The last time that it asked, the buffer was empty. One job is requested for it even if it has
    /// stopped waiting, so that polling with a zero timeout works.
    Unsatisfied,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// No more jobs are requested. Running jobs can finish, and their outcomes are still reported.
    Draining,
    Closed,
}

impl WorkerState {
    pub fn new(channel: Channel, prefetch: u32, receive_and_delete: bool, now: Instant) -> Self {
        Self {
            queues: SessionTable::new(channel),
            stores: BTreeMap::new(),
            buffer: PrefetchBuffer::default(),
            prefetch,
            receive_and_delete,
            clock_origin: now,
            waiters: 0,
            demand: Demand::Idle,
            taken_since_report: 0,
            running_jobs: 0,
            is_report_urgent: false,
            has_new_outcomes: false,
            linger_until: None,
            has_new_messages: false,
            phase: Phase::Running,
        }
    }

    pub fn set_prefetch(&mut self, jobs: u32) {
        self.prefetch = jobs;
    }

    pub fn queue_names(&self) -> Vec<String> {
        self.queues.sessions.values().map(|queue| queue.peer_name().into()).collect()
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// Whether the worker is draining or closed.
    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Running
    }

    /// Makes the next step report at once. Returns whether the caller must wake the task for that.
    pub fn request_report(&mut self) -> bool {
        !mem::replace(&mut self.is_report_urgent, true)
    }

    /// Whether the waiting threads should be notified after this step. Resets the flag for new messages.
    pub fn take_should_notify(&mut self) -> bool {
        mem::take(&mut self.has_new_messages) || self.is_stopping()
    }

    /// Whether to grant the queues more credit now: the buffer ran empty, or half of the prefetch has
    /// been used since the last report.
    pub fn needs_refill(&self) -> bool {
        self.demand == Demand::Unsatisfied || self.taken_since_report >= self.prefetch.div_ceil(2)
    }

    /// Takes the buffered job of the highest priority, for the application to run.
    #[inline]
    pub fn take_job(&mut self, now: Instant) -> Option<ReceivedJob> {
        self.release_stale(now);
        self.demand = if self.buffer.is_empty() { Demand::Unsatisfied } else { Demand::Satisfied };
        let job = self.buffer.pop()?;
        self.stores.entry(job.batch.store_id).or_default().buffered_jobs -= 1;
        self.taken_since_report = self.taken_since_report.saturating_add(1);
        self.running_jobs += 1;
        Some(job)
    }

    /// Adds a job's outcome to the next report. Returns the slot for the queue's confirmation, and
    /// whether the caller must wake the task.
    #[inline]
    pub fn record_outcome(
        &mut self,
        job: &ReceivedJob,
        outcome: Outcome,
    ) -> (ConfirmationSlot, bool) {
        if outcome != Outcome::Renew {
            self.running_jobs -= 1;
        }
        if job.batch.expires_at.is_none() {
            // The queue has already deleted the job, so there is nothing to report. A drain may be
            // waiting for the job to finish, though.
            let confirmed = Confirmation {
                refused: Vec::new(),
                is_retry: false,
                expires_at: self.clock_origin,
            };
            return (Arc::new(OnceLock::from(confirmed)), self.is_stopping());
        }
        let span = Span { chunk: job.batch.chunk, first: job.index, count: 1 };
        let slot = self.stores.entry(job.batch.store_id).or_default().unsent.push(span, outcome);
        let is_first_since_report = !mem::replace(&mut self.has_new_outcomes, true);
        (slot, is_first_since_report)
    }

    /// Releases the buffered jobs that have used up half of their lease.
    #[inline]
    fn release_stale(&mut self, now: Instant) {
        if self.buffer.earliest_stale_at().is_some_and(|at| now >= at) {
            let stale = self.buffer.remove_stale(now);
            // The application is not keeping up, so new jobs would only go stale as well.
            if !stale.is_empty() && self.waiters == 0 {
                self.demand = Demand::Idle;
            }
            self.release(stale);
        }
    }

    fn release_all(&mut self) {
        let leased = self.buffer.remove_leased();
        self.release(leased);
    }

    /// Gives jobs that were never started back to their queues.
    fn release(&mut self, batches: Vec<JobBatch>) {
        for JobBatch { info, indexes, .. } in batches {
            let store = self.stores.entry(info.store_id).or_default();
            store.buffered_jobs -= indexes.len() as u32;
            store.unsent.push(Span::new(info.chunk, indexes), Outcome::Release);
            self.is_report_urgent = true;
        }
    }

    /// Handles messages and lost sessions, and sends the reports that are due.
    pub fn step(&mut self, now: Instant) -> Next {
        if self.is_closed() {
            return Next::Over;
        }
        while let Some((session_id, message)) = self.queues.receive() {
            self.handle_message(session_id, message.into());
            self.has_new_messages = true;
        }
        // Unconfirmed outcomes are sent again when a queue with the same store connects.
        for (_, ended) in self.queues.refresh() {
            let store = self.stores.entry(ended.state.store_id.unwrap_or(0)).or_default();
            for outcome in ended.state.into_unconfirmed().rev() {
                store.unsent.push_retry(outcome);
                self.is_report_urgent = true;
            }
        }

        self.release_stale(now);
        // Even with no prefetch there can be spare jobs: a request for one job goes to every queue,
        // and several of them may answer it.
        let wants_no_jobs =
            self.prefetch == 0 && self.waiters == 0 && self.demand != Demand::Unsatisfied;
        if self.is_stopping() || wants_no_jobs {
            self.release_all();
        }

        if self.has_new_outcomes {
            self.linger_until.get_or_insert(now + REPORT_LINGER);
        }
        if self.is_report_urgent || self.next_report_at().is_some_and(|at| now >= at) {
            self.send_reports(now);
        }
        earlier(self.next_report_at(), self.buffer.earliest_stale_at()).into()
    }

    /// When lingering outcomes must be sent, or some queue needs a fresh clock reading.
    fn next_report_at(&self) -> Option<Instant> {
        let sessions = self.queues.sessions.values();
        let clock_report_at = sessions.filter_map(|queue| queue.state.clock_report_due_at()).min();
        earlier(self.linger_until, clock_report_at)
    }

    /// Ignores a message that is malformed or breaks the protocol.
    fn handle_message(&mut self, session_id: SessionId, bytes: Bytes) {
        let Some(queue) = self.queues.sessions.get_mut(&session_id) else { return };
        let Some((message, entries)) = decode(&bytes) else { return };
        let session = &mut queue.state;
        let to_instant = |clock_us| self.clock_origin + capped_duration(clock_us);
        match message {
            ToWorker::Hello { store_id } => {
                if session.store_id.is_none() {
                    session.store_id = Some(store_id);
                    self.is_report_urgent = true;
                }
            }
            ToWorker::Jobs { span, header, expires_us, lease_us } => {
                let Some(store_id) = session.store_id else { return };
                let mut rest = entries;
                let (_, count) = split_entries(&mut rest, span.count);
                session.jobs_received += u64::from(count);
                let is_complete = count > 0 && count as usize == span.indexes().len();
                if !is_complete || !session.is_within_credit() {
                    return;
                }
                let has_lease = !self.receive_and_delete;
                let expires_at = has_lease.then(|| to_instant(expires_us));
                let stale_at =
                    has_lease.then(|| to_instant(expires_us.saturating_sub(lease_us / 2)));
                self.buffer.push(JobBatch {
                    info: Arc::new(BatchInfo { store_id, chunk: span.chunk, header, expires_at }),
                    indexes: span.indexes(),
                    entries: bytes.slice_ref(entries),
                    stale_at,
                });
                self.stores.entry(store_id).or_default().buffered_jobs += count;
            }
            ToWorker::Confirm { refused, expires_us, is_retry } => {
                session.confirm_report(refused, to_instant(expires_us), is_retry);
            }
        }
    }

    /// How many jobs the worker wants to have from each queue, including those already buffered.
    fn wanted_jobs(&self) -> u32 {
        match self.demand {
            _ if self.is_stopping() => 0,
            Demand::Idle => 0,
            Demand::Satisfied => self.prefetch + self.waiters,
            Demand::Unsatisfied => self.prefetch + self.waiters.max(1),
        }
    }

    /// Reports to each queue that has unsent outcomes, a new credit limit or an old clock reading.
    fn send_reports(&mut self, now: Instant) {
        self.is_report_urgent = false;
        self.has_new_outcomes = false;
        self.linger_until = None;
        self.taken_since_report = 0;

        let wanted_jobs = self.wanted_jobs();
        let clock_us = micros(now.saturating_duration_since(self.clock_origin));
        for queue in self.queues.sessions.values_mut() {
            let Some(store_id) = queue.state.store_id else { continue };
            let store = self.stores.entry(store_id).or_default();
            let credit = wanted_jobs.saturating_sub(store.buffered_jobs);
            let credit_limit = queue.state.jobs_received + u64::from(credit);
            while !store.unsent.is_empty() || queue.state.needs_report(credit_limit, now) {
                let pending = store.unsent.take_for_report();
                let report = Report {
                    clock_us,
                    credit_limit,
                    receive_and_delete: self.receive_and_delete,
                    outcomes: pending.iter().map(|one| (one.span, one.outcome.clone())).collect(),
                };
                queue.send(encode(&report, &[]));
                queue.state.record_report(credit_limit, pending, now);
            }
        }
        self.stores.retain(|_, store| store.buffered_jobs > 0 || !store.unsent.is_empty());
    }

    /// Whether no job is buffered or can still arrive, and every report has been confirmed.
    fn is_idle(&self) -> bool {
        self.buffer.is_empty() && self.queues.sessions.values().all(|queue| queue.state.is_idle())
    }

    /// Whether it is worth waiting for another job.
    pub fn may_yield_jobs(&self) -> bool {
        match self.phase {
            Phase::Running => true,
            // Jobs that the queue has already deleted cannot be given back, so they are still run.
            Phase::Draining => self.receive_and_delete && !self.is_idle(),
            Phase::Closed => false,
        }
    }

    /// Withdraws all credit, and releases the buffered jobs.
    pub fn begin_drain(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Draining;
        }
        self.is_report_urgent = true;
        self.release_all();
    }

    pub fn is_drained(&self) -> bool {
        self.running_jobs == 0
            && self.is_idle()
            && self.stores.values().all(|store| store.unsent.is_empty())
    }

    /// Sends a last report, and closes the channel without waiting for the confirmation.
    pub fn close(&mut self, now: Instant) {
        if !self.is_closed() {
            self.phase = Phase::Closed;
            self.begin_drain();
            self.send_reports(now);
            self.queues.close();
        }
    }
}
