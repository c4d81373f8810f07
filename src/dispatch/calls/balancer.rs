//! The caller's load balancer: picks a worker for each call, and handles retries, hedges and
//! deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::call::Call;
use super::error::CallError;
use super::message::{CallId, MAX_PAYLOAD, Status, ToCaller, ToService};
use super::reply_slot::{CallResult, ReplySlot};
use crate::channel::Channel;
use crate::dispatch::codec::{decode, encode, priority_to_rank};
use crate::dispatch::limits::MAX_DURATION;
use crate::dispatch::sessions::{Session, SessionId, SessionTable};
use crate::task::Next;
use crate::wire::micros;

const MAX_RETRY_BUDGET: f64 = 10.0;
/// How long a worker's report of its load stays valid. Reports come only with responses, so without
/// an expiry a worker that is avoided for being busy would look busy for ever.
const LOAD_REPORT_TTL: Duration = Duration::from_millis(100);

pub(super) struct Balancer {
    workers: SessionTable<WorkerState>,
    calls: BTreeMap<CallId, ActiveCall>,
    last_call_id: CallId,
    /// The calls that wait for a worker with room, ordered by rank and then by age.
    queued: BTreeSet<(u8, CallId)>,
    /// The deadline of every call, and the time of every scheduled hedge.
    timers: BTreeSet<(Instant, CallId)>,
    /// When the node will next call [`Self::step`], if nothing wakes the task earlier.
    next_step_at: Option<Instant>,
    /// A token bucket: each new call adds `retry_ratio` to the budget, and each retry takes 1.
    retry_budget: f64,
    retry_ratio: f64,
    max_calls: usize,
    requests_sent: u64,
    is_closed: bool,
}

/// What this caller knows about one worker.
#[derive(Default)]
struct WorkerState {
    /// This caller's requests that the worker has not responded to yet.
    outstanding: usize,
    load_report: Option<LoadReport>,
    /// [`Balancer::requests_sent`] as of the last request to this worker. Among equally loaded
    /// workers, the least recently used one is picked.
    last_used: u64,
    is_draining: bool,
}

#[derive(Clone, Copy)]
struct LoadReport {
    /// How many requests from other callers the worker had.
    other_load: usize,
    received_at: Instant,
}

/// A call that has no result yet.
struct ActiveCall {
    slot: Arc<ReplySlot>,
    payload: Vec<u8>,
    key_hash: Option<u64>,
    rank: u8,
    deadline: Instant,
    /// `None` if the call is not hedged, or its hedge has been used.
    hedge: Option<ScheduledHedge>,
    is_idempotent: bool,
    /// The workers that have the call now.
    in_flight_at: Vec<SessionId>,
    /// The name hash of every worker that the call has been sent to. Unlike a session id, a name
    /// stays the same when the worker reconnects.
    tried: Vec<u64>,
    /// The error from a worker that may have run the call. Once it is set, the call must not end
    /// with an error that says "not run".
    failure: Option<CallError>,
}

#[derive(Clone, Copy)]
struct ScheduledHedge {
    at: Instant,
    rank: u8,
}

/// Which workers a request may be sent to.
#[derive(Clone, Copy)]
enum Candidates {
    All,
    /// Only those that have not had this call yet.
    Untried,
}

impl Balancer {
    pub fn new(channel: Channel, retry_ratio: f64, max_calls: usize) -> Self {
        Self {
            workers: SessionTable::new(channel),
            calls: BTreeMap::new(),
            last_call_id: 0,
            queued: BTreeSet::new(),
            timers: BTreeSet::new(),
            next_step_at: None,
            retry_budget: if retry_ratio > 0.0 { MAX_RETRY_BUDGET } else { 0.0 },
            retry_ratio,
            max_calls,
            requests_sent: 0,
            is_closed: false,
        }
    }

    /// The names of the workers that accept calls, sorted and without duplicates.
    pub fn worker_names(&self) -> Vec<String> {
        let accepting = self.workers.sessions.values().filter(|worker| !worker.state.is_draining);
        Vec::from_iter(BTreeSet::from_iter(accepting.map(|worker| worker.peer_name().into())))
    }

    /// Starts a call, whose result will be put in `slot`. Returns its id, or `None` if it is refused,
    /// in which case the error is already in `slot`.
    pub fn start(&mut self, call: Call<'_>, slot: Arc<ReplySlot>, now: Instant) -> Option<CallId> {
        if let Err(error) = self.check_admission(&call) {
            slot.fill(Err(error));
            return None;
        }
        let hedge =
            call.hedge.filter(|hedge| hedge.delay < call.deadline).map(|hedge| ScheduledHedge {
                at: now + hedge.delay.min(MAX_DURATION),
                rank: priority_to_rank(hedge.priority),
            });
        let call = ActiveCall {
            slot,
            payload: call.payload.into(),
            key_hash: call.key.map(xxh3_64),
            rank: priority_to_rank(call.priority),
            deadline: now + call.deadline.min(MAX_DURATION),
            hedge,
            is_idempotent: call.is_idempotent,
            in_flight_at: Vec::new(),
            tried: Vec::new(),
            failure: None,
        };
        self.last_call_id += 1;
        let call_id = self.last_call_id;
        self.retry_budget = (self.retry_budget + self.retry_ratio).min(MAX_RETRY_BUDGET);
        self.timers.insert((call.deadline, call_id));
        self.queued.insert((call.rank, call_id));
        self.calls.insert(call_id, call);
        self.send_queued(now);
        Some(call_id)
    }

    fn check_admission(&self, call: &Call<'_>) -> Result<(), CallError> {
        if self.is_closed {
            Err(CallError::Closed)
        } else if call.payload.len() > MAX_PAYLOAD {
            Err(CallError::TooLarge(call.payload.len()))
        } else if self.calls.len() >= self.max_calls {
            Err(CallError::Overloaded)
        } else {
            Ok(())
        }
    }

    /// Whether a timer is due before the next scheduled step, so that the task must be woken.
    pub fn needs_earlier_step(&self) -> bool {
        let Some(&(first_timer, _)) = self.timers.first() else { return false };
        self.next_step_at.is_none_or(|step_at| first_timer < step_at)
    }

    /// Handles responses, lost workers and timers, and sends what is queued.
    pub fn step(&mut self, now: Instant) -> Next {
        if self.is_closed {
            return Next::Over;
        }
        while let Some((worker_id, message)) = self.workers.receive() {
            self.handle_message(worker_id, &message, now);
        }
        for (worker_id, _) in self.workers.refresh() {
            let lost = self.calls.iter().filter(|(_, call)| call.in_flight_at.contains(&worker_id));
            for call_id in Vec::from_iter(lost.map(|(&call_id, _)| call_id)) {
                self.handle_failure(call_id, worker_id, CallError::Lost, now);
            }
        }
        while let Some(&(at, call_id)) = self.timers.first()
            && at <= now
        {
            self.timers.pop_first();
            self.handle_timer(call_id, now);
        }
        self.send_queued(now);
        // A scheduled step is kept even if its call has finished. New calls mostly have later
        // deadlines, so they can then start without waking the task.
        let scheduled = self.next_step_at.filter(|&at| at > now);
        let first_timer = self.timers.first().map(|&(at, _)| at);
        self.next_step_at = crate::base::time::earlier(scheduled, first_timer);
        self.next_step_at.into()
    }

    fn handle_message(&mut self, worker_id: SessionId, message: &[u8], now: Instant) {
        let Some(session) = self.workers.sessions.get_mut(&worker_id) else { return };
        let Some((message, reply)) = decode(message) else { return };
        let worker = &mut session.state;
        match message {
            ToCaller::Draining => worker.is_draining = true,
            ToCaller::Response { call_id, other_load, status } => {
                worker.outstanding = worker.outstanding.saturating_sub(1);
                worker.load_report =
                    Some(LoadReport { other_load: other_load as usize, received_at: now });
                worker.is_draining |= matches!(status, Status::Draining);
                self.handle_response(call_id, worker_id, status, reply, now);
            }
        }
    }

    fn handle_response(
        &mut self,
        call_id: CallId,
        worker_id: SessionId,
        status: Status,
        reply: &[u8],
        now: Instant,
    ) {
        let Some(call) = self.calls.get_mut(&call_id) else { return };
        if !call.in_flight_at.contains(&worker_id) {
            return;
        }
        call.in_flight_at.retain(|&other| other != worker_id);
        match status {
            Status::Replied => self.finish(call_id, Ok(reply.into())),
            Status::Failed { fault } => {
                self.handle_failure(call_id, worker_id, CallError::Failed(fault), now);
            }
            Status::Overloaded => {
                self.handle_failure(call_id, worker_id, CallError::Overloaded, now);
            }
            Status::Draining => {
                if call.in_flight_at.is_empty() {
                    self.queued.insert((call.rank, call_id));
                }
            }
            // The deadline has passed at the worker, so the timer here is about to end the call.
            Status::Dropped => {
                call.failure.get_or_insert(CallError::TimedOut);
            }
        }
    }

    /// Retries or fails a call, now that one of its workers will not reply.
    fn handle_failure(
        &mut self,
        call_id: CallId,
        worker_id: SessionId,
        error: CallError,
        now: Instant,
    ) {
        let Some(call) = self.calls.get_mut(&call_id) else { return };
        call.in_flight_at.retain(|&other| other != worker_id);
        let is_first_failure = call.failure.is_none();
        // An overloaded worker did not run the call. A handler's own error is never replaced, as it
        // says the most.
        if error != CallError::Overloaded && !matches!(call.failure, Some(CallError::Failed(_))) {
            call.failure = Some(error.clone());
        }
        if !call.in_flight_at.is_empty() {
            // The other copy of a hedged call may still succeed.
            return;
        }

        let rank = call.rank;
        let has_budget = self.retry_budget >= 1.0;
        let final_error = call.failure.clone().unwrap_or(CallError::Overloaded);
        match error {
            // The first such retry is free: it only moves load that the lost worker already had.
            CallError::Lost if call.is_idempotent && is_first_failure => {
                self.queued.insert((rank, call_id));
            }
            CallError::Lost if call.is_idempotent && has_budget => {
                self.retry_budget -= 1.0;
                self.queued.insert((rank, call_id));
            }
            // A call with a key belongs to one worker, so it is not offered to another.
            CallError::Overloaded if call.key_hash.is_none() && has_budget => {
                if self.try_send(call_id, rank, Candidates::Untried, now) {
                    self.retry_budget -= 1.0;
                } else {
                    self.finish(call_id, Err(final_error));
                }
            }
            _ => self.finish(call_id, Err(final_error)),
        }
    }

    /// Fails a call whose deadline has passed, or else sends its hedge.
    fn handle_timer(&mut self, call_id: CallId, now: Instant) {
        let Some(call) = self.calls.get_mut(&call_id) else { return };
        if now >= call.deadline {
            let may_have_run = !call.in_flight_at.is_empty() || call.failure.is_some();
            let error = if may_have_run {
                CallError::TimedOut
            } else if self.workers.sessions.values().any(|worker| !worker.state.is_draining) {
                CallError::Overloaded
            } else {
                CallError::NoWorker
            };
            self.finish(call_id, Err(error));
        } else if !call.in_flight_at.is_empty()
            && let Some(hedge) = call.hedge.take()
        {
            self.try_send(call_id, hedge.rank, Candidates::Untried, now);
        }
    }

    /// Sends queued calls, highest priority first, while any worker has room. A call whose own
    /// worker has no room stays queued, and does not block those behind it.
    fn send_queued(&mut self, now: Instant) {
        let has_room =
            |worker: &Session<WorkerState>| !worker.state.is_draining && worker.unsent_bytes() == 0;
        let mut cursor = (0, 0);
        while let Some(&(rank, call_id)) = self.queued.range(cursor..).next()
            && self.workers.sessions.values().any(has_room)
        {
            cursor = (rank, call_id + 1);
            if !self.try_send(call_id, rank, Candidates::All, now) {
                continue;
            }
            self.queued.remove(&(rank, call_id));
            match self.calls[&call_id].hedge {
                Some(hedge) if hedge.at > now => {
                    self.timers.insert((hedge.at, call_id));
                }
                Some(_) => self.handle_timer(call_id, now),
                None => {}
            }
        }
    }

    /// Sends a call to the best of `candidates`. Returns `false` if there is none, or if the best
    /// one's channel is full.
    fn try_send(
        &mut self,
        call_id: CallId,
        rank: u8,
        candidates: Candidates,
        now: Instant,
    ) -> bool {
        let Some(call) = self.calls.get_mut(&call_id) else { return false };
        let name_hash = |worker: &Session<WorkerState>| xxh3_64(worker.peer_name().as_bytes());
        let eligible = self.workers.sessions.iter_mut().filter(|(_, worker)| {
            !worker.state.is_draining
                && match candidates {
                    Candidates::All => true,
                    Candidates::Untried => !call.tried.contains(&name_hash(worker)),
                }
        });
        let best = match call.key_hash {
            // Rendezvous hashing: every caller picks the same worker for a key.
            Some(key_hash) => eligible.min_by_key(|(_, worker)| {
                xxh3_64_with_seed(worker.peer_name().as_bytes(), key_hash)
            }),
            None => eligible.min_by_key(|(_, worker)| {
                (worker.unsent_bytes(), worker.state.load(now), worker.state.last_used)
            }),
        };
        let Some((&worker_id, worker)) = best else { return false };
        if worker.unsent_bytes() > 0 {
            return false;
        }

        let timeout_us = micros(call.deadline.saturating_duration_since(now));
        worker.send(encode(&ToService::Request { call_id, rank, timeout_us }, &call.payload));
        self.requests_sent += 1;
        worker.state.outstanding += 1;
        worker.state.last_used = self.requests_sent;
        call.in_flight_at.push(worker_id);
        call.tried.push(name_hash(worker));
        true
    }

    /// Delivers a call's result, and cancels the call at every worker that still has it.
    pub fn finish(&mut self, call_id: CallId, result: CallResult) {
        let Some(call) = self.calls.remove(&call_id) else { return };
        call.slot.fill(result);
        self.queued.remove(&(call.rank, call_id));
        self.timers.remove(&(call.deadline, call_id));
        if let Some(hedge) = call.hedge {
            self.timers.remove(&(hedge.at, call_id));
        }
        for worker_id in call.in_flight_at {
            if let Some(worker) = self.workers.sessions.get_mut(&worker_id) {
                worker.send(encode(&ToService::Cancel { call_id }, &[]));
            }
        }
    }

    /// Fails every active call, and refuses new ones.
    pub fn close(&mut self) {
        self.is_closed = true;
        while let Some((&call_id, _)) = self.calls.first_key_value() {
            self.finish(call_id, Err(CallError::Closed));
        }
        self.workers.close();
    }
}

impl WorkerState {
    /// An estimate of how many requests the worker has, from all callers.
    fn load(&self, now: Instant) -> usize {
        let fresh = self.load_report.filter(|report| now < report.received_at + LOAD_REPORT_TTL);
        self.outstanding + fresh.map_or(0, |report| report.other_load)
    }
}
