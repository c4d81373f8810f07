//! Heartbeats: whether the peer is alive, how far away it is, and how its clock differs from ours.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::base::time::Now;
use crate::error::LinkError;
use crate::wire::Heartbeat;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
/// How long a peer has to answer a probe, beyond four round trips.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The most heartbeats that are remembered while their echoes are awaited.
const MAX_UNECHOED: usize = 32;

pub(crate) struct Liveness {
    timeout: Duration,
    /// When the peer last showed life; before the handshake ends, when that began.
    heard_at: Instant,
    probe_deadline: Option<Instant>,
    interval: Duration,
    /// `None` until the handshake has ended.
    next_heartbeat: Option<Instant>,
    /// When our latest heartbeats left. An echo names one by its wall clock, but that clock may be
    /// stepped, so the round trip is measured on the monotonic one.
    unechoed: VecDeque<Now>,
    /// The `sent_us` of the peer's last heartbeat, and when that arrived.
    to_echo: Option<(u64, Instant)>,
    round_trip: Option<Duration>,
    shortest_round_trip: Option<Duration>,
    clock_offset_us: Option<i64>,
}

impl Liveness {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self {
            timeout,
            heard_at: now,
            probe_deadline: None,
            interval: timeout / 5,
            next_heartbeat: None,
            unechoed: VecDeque::new(),
            to_echo: None,
            round_trip: None,
            shortest_round_trip: None,
            clock_offset_us: None,
        }
    }

    /// Ends the handshake. Returns a heartbeat whose answer will give a first round trip.
    pub fn start(&mut self, peer_timeout: Duration, now: Now) -> Heartbeat {
        self.interval = (self.timeout.min(peer_timeout) / 5).max(SHORTEST_INTERVAL);
        self.heard_at = now.instant;
        self.heartbeat(true, now)
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }

    /// The round trip that had the least queueing in it.
    pub fn shortest_round_trip(&self) -> Option<Duration> {
        self.shortest_round_trip
    }

    /// How far the peer's wall clock is ahead of ours.
    pub fn clock_offset_us(&self) -> Option<i64> {
        self.clock_offset_us
    }

    /// Any bytes are a sign of life, so a long frame on a slow link is not taken for silence. They do
    /// not prolong a handshake.
    pub fn handle_bytes(&mut self, now: Instant) {
        if self.next_heartbeat.is_some() {
            self.heard_at = now;
            self.probe_deadline = None;
        }
    }

    /// Returns the answer to a probe.
    pub fn handle_heartbeat(&mut self, heartbeat: Heartbeat, now: Now) -> Option<Heartbeat> {
        self.to_echo = Some((heartbeat.sent_us, now.instant));
        if let Some(index) = self.unechoed.iter().position(|sent| sent.wall_us == heartbeat.echo_us)
        {
            // The peer may echo the same one again.
            self.unechoed.drain(..index);
            let away = now.instant.saturating_duration_since(self.unechoed[0].instant);
            if let Some(round_trip) = away.checked_sub(Duration::from_micros(heartbeat.held_us)) {
                self.round_trip = Some(round_trip);
                self.shortest_round_trip =
                    Some(self.shortest_round_trip.map_or(round_trip, |old| old.min(round_trip)));
                let peer_now_us = heartbeat.sent_us.wrapping_add(round_trip.as_micros() as u64 / 2);
                self.clock_offset_us = Some(peer_now_us.wrapping_sub(now.wall_us) as i64);
            }
        }
        heartbeat.probe.then(|| self.heartbeat(false, now))
    }

    /// Demands a prompt sign of life, unless that has been done already.
    pub fn probe(&mut self, now: Now) -> Option<Heartbeat> {
        let allowed = PROBE_TIMEOUT + 4 * self.round_trip.unwrap_or_default().min(self.timeout);
        self.probe_deadline.is_none().then(|| {
            self.probe_deadline = Some(now.instant + allowed);
            self.heartbeat(true, now)
        })
    }

    /// A heartbeat that is due, or so nearly that it can share a wake-up with those of other links.
    pub fn poll_heartbeat(&mut self, now: Now) -> Option<Heartbeat> {
        let is_due = self.next_heartbeat.is_some_and(|due| now.instant + self.interval / 4 >= due);
        is_due.then(|| self.heartbeat(false, now))
    }

    fn heartbeat(&mut self, probe: bool, now: Now) -> Heartbeat {
        self.next_heartbeat = Some(now.instant + self.interval);
        if self.unechoed.len() == MAX_UNECHOED {
            self.unechoed.pop_front();
        }
        self.unechoed.push_back(now);
        let (echo_us, arrived) = self.to_echo.unwrap_or((0, now.instant));
        let held_us = (now.instant - arrived).as_micros() as u64;
        Heartbeat { probe, sent_us: now.wall_us, echo_us, held_us }
    }

    pub fn check_alive(&self, now: Instant) -> Result<(), LinkError> {
        if now < self.expiry() { Ok(()) } else { Err(LinkError::Silent(now - self.heard_at)) }
    }

    fn expiry(&self) -> Instant {
        let silent = self.heard_at + self.timeout;
        self.probe_deadline.map_or(silent, |deadline| deadline.min(silent))
    }

    /// When there is next something to do. A heartbeat is brought forward to a whole number of quarter
    /// intervals since `origin`, so that many links wake the loop together.
    pub fn poll_timeout(&self, origin: Instant) -> Instant {
        let rounded = self.next_heartbeat.map(|due| {
            let excess = (due - origin).as_nanos() % (self.interval / 4).as_nanos();
            due - Duration::from_nanos(excess as u64)
        });
        rounded.map_or(self.expiry(), |due| due.min(self.expiry()))
    }
}
