//! What a consumer can tell of itself.

use std::time::{Duration, Instant};

use super::Schedule;
use crate::base::time::Now;
use crate::consume::lane::Lane;
use crate::consume::track::{LastHolder, Track};
use crate::status::{ConsumerStatus, LONG_LAG, SinkStatus, Stall, StallCause, age_s};
use crate::wire::{Position, Progress};

/// A sink that has been in one call for so long is reported, even if no op waits for it.
const LONG_CALL: Duration = Duration::from_secs(3);

impl Schedule {
    pub fn sink_status(&self, now: Instant) -> SinkStatus {
        let stall_of = |lane: &Lane| lane.stall.clone().or_else(|| long_call(lane, now));
        // A lane's own stall ends with each load that works, though every commit may still fail.
        let mut stalls = self.tracks.iter().filter_map(|track| track.stall.as_ref());
        let failing = stalls.find(|stall| stall.cause == StallCause::FailingSink);
        SinkStatus {
            consumer: self.rules.consumer.to_string(),
            stall: failing.cloned().or_else(|| self.lanes.iter().find_map(stall_of)),
            parked: self.parked,
            delivery_times: self.delivery_times.clone(),
            commit_times: self.commit_times.clone(),
        }
    }

    pub fn status(&self, now: Now) -> impl Iterator<Item = ConsumerStatus> {
        self.by_name.values().map(move |&index| self.track_status(index, now))
    }

    fn track_status(&self, index: usize, now: Now) -> ConsumerStatus {
        let track = &self.tracks[index];
        let lane = &self.lanes[track.lane];
        let Progress { received, committed, durable } = track.progress;
        let mut queued = track.queue.iter().flat_map(|entry| entry.batch.records());
        let queued_s = queued
            .find(|record| record.has_ops())
            .map_or(0.0, |record| age_s(now.wall_us, record.appended_us()));
        let committing_s = (lane.started.filter(|_| track.taken > committed))
            .map_or(0.0, |since| now.instant.saturating_duration_since(since).as_secs_f64());
        let lag_s = queued_s.max(committing_s);
        let lag_ops = received.seq.0.saturating_sub(committed.seq.0);
        let is_linked = track.path.strong_count() > 0;
        // It asks again twice a second, so a refusal that has not been repeated is over.
        let refusal = track.refusal.as_ref().filter(|(_, at)| now.instant < *at + LONG_LAG);
        let stall = (track.halt.as_ref())
            .map(|halt| Stall::new(StallCause::Halted, halt.to_string()))
            .or_else(|| self.stall(index).cloned())
            .or_else(|| refusal.map(|(reason, _)| Stall::new(StallCause::Refused, reason)))
            .or_else(|| long_call(lane, now.instant))
            .or_else(|| (lag_s >= LONG_LAG.as_secs_f64()).then(|| Stall::slow_sink(lag_ops)))
            .or_else(|| (!is_linked && self.expects_a_holder(track)).then(no_holder));
        ConsumerStatus {
            consumer: self.rules.consumer.to_string(),
            producer: track.producer.to_string(),
            sent: None,
            received: received.seq.0,
            committed: committed.seq.0,
            durable: durable.seq.0,
            lag_ops,
            lag_s: Some(lag_s),
            pins_ring: false,
            stall,
            is_linked,
        }
    }

    /// A producer that is known only from the sink may have finished long ago, unless it is asked for by name.
    fn expects_a_holder(&self, track: &Track) -> bool {
        match track.last_holder {
            _ if track.is_retired => false,
            LastHolder::Lost => true,
            LastHolder::Left => false,
            LastHolder::Unknown => {
                track.progress.committed == Position::START
                    || self.rules.patterns.names(&track.producer)
            }
        }
    }
}

fn no_holder() -> Stall {
    let detail = "no holder serves it: check the links and the events, and that the producer runs";
    Stall::new(StallCause::DeadLink, detail)
}

fn long_call(lane: &Lane, now: Instant) -> Option<Stall> {
    let since = lane.started.filter(|_| lane.kit.is_none() && !lane.is_closed)?;
    let time = now.saturating_duration_since(since);
    (time >= LONG_CALL).then(|| {
        let detail = format!(
            "its sink has not answered for {} s: check the handler and the disk, or in a database look \
             for a lock or an absent synchronous standby",
            time.as_secs()
        );
        Stall::new(StallCause::SlowSink, detail)
    })
}
