//! A service's priority queue of requests, with load shedding, cancellation and responses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::message::{CallId, MAX_PAYLOAD, Status, ToCaller, ToService};
use super::request::Request;
use crate::channel::Channel;
use crate::dispatch::codec::{decode, encode};
use crate::dispatch::limits::capped_duration;
use crate::dispatch::sessions::SessionTable;

/// The maximum total size of the requests that wait.
const MAX_WAITING_BYTES: usize = 64 << 20;
/// Backpressure for a caller that does not read its responses: while this many bytes wait to be
/// sent to it, its requests stay queued.
const PAUSE_CALLER_AT_BYTES: usize = 4 << 20;
/// At this many unsent bytes, not counting the replies of handlers that were already running, its
/// new requests are ignored. Even rejecting them would grow the send buffer without limit.
const IGNORE_CALLER_AT_BYTES: usize = 64 << 20;

pub(super) struct RequestQueue {
    callers: SessionTable<CallerState>,
    waiting: BTreeMap<QueueKey, Request>,
    waiting_bytes: usize,
    /// How many requests have ever been queued.
    arrivals: u64,
    running: usize,
    /// The highest that `running` has been.
    peak_running: usize,
    /// The maximum number of requests, waiting and running together.
    capacity: usize,
    phase: Phase,
}

/// Orders requests by priority, and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    rank: u8,
    arrival: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Accepting,
    /// New requests are rejected, and those that were accepted still run.
    Draining,
    Closed,
}

#[derive(Default)]
struct CallerState {
    /// This caller's requests that are waiting or running.
    active: BTreeMap<CallId, ActiveRequest>,
    is_drain_announced: bool,
}

/// What it takes to cancel a request, whether it is waiting or running.
#[derive(Clone)]
struct ActiveRequest {
    key: QueueKey,
    is_cancelled: Arc<AtomicBool>,
}

impl RequestQueue {
    pub fn new(channel: Channel, capacity: usize) -> Self {
        Self {
            callers: SessionTable::new(channel),
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
            arrivals: 0,
            running: 0,
            peak_running: 0,
            capacity,
            phase: Phase::Accepting,
        }
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    fn active_count(&self) -> usize {
        self.waiting.len() + self.running
    }

    /// Whether every request has a response, and every response has been handed to the channel.
    pub fn is_idle(&self) -> bool {
        self.active_count() == 0
            && self.callers.sessions.values().all(|caller| caller.unsent_bytes() == 0)
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn begin_drain(&mut self) {
        if self.phase == Phase::Accepting {
            self.phase = Phase::Draining;
        }
    }

    /// Handles new messages, cancels the requests of disconnected callers, and announces a drain.
    pub fn poll_callers(&mut self, now: Instant) {
        while let Some((caller_id, message)) = self.callers.receive() {
            match decode(&message) {
                Some((ToService::Request { call_id, rank, timeout_us }, payload)) => {
                    let request = Request {
                        caller_id,
                        call_id,
                        payload_start: message.len() - payload.len(),
                        message,
                        deadline: now + capped_duration(timeout_us),
                        is_cancelled: Arc::default(),
                    };
                    self.enqueue(request, rank);
                }
                Some((ToService::Cancel { call_id }, _)) => {
                    let caller = &self.callers.sessions[&caller_id].state;
                    if let Some(request) = caller.active.get(&call_id).cloned() {
                        self.cancel(request);
                    }
                }
                None => {}
            }
        }
        for (_, disconnected) in self.callers.refresh() {
            for request in disconnected.state.active.into_values() {
                self.cancel(request);
            }
        }
        if self.phase == Phase::Draining {
            for caller in self.callers.sessions.values_mut() {
                if !caller.state.is_drain_announced {
                    caller.state.is_drain_announced = true;
                    caller.send(encode(&ToCaller::Draining, &[]));
                }
            }
        }
    }

    fn enqueue(&mut self, request: Request, rank: u8) {
        let Some(caller) = self.callers.sessions.get_mut(&request.caller_id) else { return };
        let max_unsent_bytes = IGNORE_CALLER_AT_BYTES + self.peak_running * MAX_PAYLOAD;
        let is_duplicate = caller.state.active.contains_key(&request.call_id);
        if caller.unsent_bytes() >= max_unsent_bytes || is_duplicate {
            return;
        }
        if self.phase == Phase::Draining {
            self.respond(&request, Status::Draining, &[]);
            return;
        }

        self.arrivals += 1;
        let key = QueueKey { rank, arrival: self.arrivals };
        let is_cancelled = request.is_cancelled.clone();
        caller.state.active.insert(request.call_id, ActiveRequest { key, is_cancelled });
        self.waiting_bytes += request.message.len();
        self.waiting.insert(key, request);

        // Shed load from the back: the newest request of the lowest priority, which may be this one.
        while (self.active_count() > self.capacity || self.waiting_bytes > MAX_WAITING_BYTES)
            && let Some((&last, _)) = self.waiting.last_key_value()
        {
            self.reject(last, Status::Overloaded);
        }
    }

    /// Drops a waiting request. A running one is only flagged, and gets its response in `finish`.
    fn cancel(&mut self, request: ActiveRequest) {
        request.is_cancelled.store(true, Ordering::Relaxed);
        self.reject(request.key, Status::Dropped);
    }

    /// Responds to a request without running it, if it is still waiting.
    fn reject(&mut self, key: QueueKey, status: Status) {
        if let Some(request) = self.remove_waiting(key) {
            self.respond(&request, status, &[]);
        }
    }

    fn remove_waiting(&mut self, key: QueueKey) -> Option<Request> {
        let request = self.waiting.remove(&key)?;
        self.waiting_bytes -= request.message.len();
        Some(request)
    }

    /// Takes the next request to run, and drops expired ones on the way. The request counts as
    /// running until it is passed to [`Self::finish`].
    pub fn start_next(&mut self, now: Instant) -> Option<Request> {
        loop {
            let is_paused = |request: &Request| {
                let caller = self.callers.sessions.get(&request.caller_id);
                caller.is_some_and(|caller| caller.unsent_bytes() >= PAUSE_CALLER_AT_BYTES)
            };
            let (&key, request) = self.waiting.iter().find(|(_, request)| !is_paused(request))?;
            if now < request.deadline {
                self.running += 1;
                self.peak_running = self.peak_running.max(self.running);
                return self.remove_waiting(key);
            }
            self.reject(key, Status::Dropped);
        }
    }

    /// Sends the response for a request whose handler has returned `result`.
    pub fn finish(&mut self, request: &Request, result: Result<Vec<u8>, String>) {
        self.running -= 1;
        match result {
            _ if request.is_cancelled() => self.respond(request, Status::Dropped, &[]),
            Ok(reply) if reply.len() <= MAX_PAYLOAD => {
                self.respond(request, Status::Replied, &reply);
            }
            Ok(reply) => {
                let fault = format!(
                    "its reply of {} bytes is over the limit of {MAX_PAYLOAD}",
                    reply.len()
                );
                self.respond(request, Status::Failed { fault }, &[]);
            }
            Err(fault) => self.respond(request, Status::Failed { fault }, &[]),
        }
    }

    fn respond(&mut self, request: &Request, status: Status, reply: &[u8]) {
        let total_load = self.active_count();
        let Some(caller) = self.callers.sessions.get_mut(&request.caller_id) else { return };
        caller.state.active.remove(&request.call_id);
        let other_load = total_load.saturating_sub(caller.state.active.len()) as u32;
        let response = ToCaller::Response { call_id: request.call_id, other_load, status };
        caller.send(encode(&response, reply));
    }

    /// Rejects the waiting requests, so that their callers send them to another worker, and cancels
    /// the running ones.
    pub fn close(&mut self) {
        self.phase = Phase::Closed;
        while let Some((&key, _)) = self.waiting.first_key_value() {
            self.reject(key, Status::Draining);
        }
        for caller in self.callers.sessions.values() {
            for request in caller.state.active.values() {
                request.is_cancelled.store(true, Ordering::Relaxed);
            }
        }
        self.callers.close();
    }
}
