//! Why a consumer is not getting on, as far as it can tell itself.

use std::time::{Duration, Instant};

use super::lane::Lane;
use super::presence::LastHolder;
use super::schedule::Schedule;
use super::track::Track;
use crate::base::time::Now;
use crate::proto::ConsumerProfile;
use crate::status::{ConsumerStatus, LONG_LAG, SinkStatus, age_s};
use crate::wire::{Position, Progress, Stall, StallCause};

/// A sink that has been in one call for so long is reported, even if no op waits for it.
const LONG_CALL: Duration = Duration::from_secs(3);

pub(super) fn describe_sink(
    schedule: &Schedule,
    profile: &ConsumerProfile,
    now: Instant,
) -> SinkStatus {
    // A lane's own stall ends with each load that works, though every commit may still fail.
    let mut stalls = schedule.tracks().by_name().filter_map(Track::stall);
    let failing = stalls.find(|stall| stall.cause == StallCause::FailingSink);
    let stall_of = |lane: &Lane| lane.stall().cloned().or_else(|| long_call(lane, now));
    let stats = schedule.stats();
    SinkStatus {
        consumer: profile.name.to_string(),
        stall: failing.cloned().or_else(|| schedule.lanes().iter().find_map(stall_of)),
        parked: stats.parked,
        delivery_times: stats.delivery_times.clone(),
        commit_times: stats.commit_times.clone(),
    }
}

pub(super) fn describe_track(
    schedule: &Schedule,
    profile: &ConsumerProfile,
    track: &Track,
    now: Now,
) -> ConsumerStatus {
    let lane = &schedule.lanes()[track.lane];
    let Progress { received, committed, durable } = track.progress();
    let mut queued = track.queue.iter().flat_map(|queued| queued.batch.records());
    let queued_s = queued
        .find(|record| record.has_ops())
        .map_or(0.0, |record| age_s(now.wall_us, record.appended_us()));
    let committing_since = lane.busy_since().filter(|_| track.queue.taken() > committed);
    let committing_s = committing_since
        .map_or(0.0, |since| now.instant.saturating_duration_since(since).as_secs_f64());
    let (lag_s, lag_ops) =
        (queued_s.max(committing_s), received.seq.0.saturating_sub(committed.seq.0));
    // It asks again twice a second, so a refusal that has not been repeated is over.
    let refusal = track.presence.refusal.as_ref().filter(|(_, at)| now.instant < *at + LONG_LAG);
    let stall = track
        .halt()
        .map(Stall::halted)
        .or_else(|| schedule.stall(track).cloned())
        .or_else(|| refusal.map(|(reason, _)| Stall::new(StallCause::Refused, reason)))
        .or_else(|| long_call(lane, now.instant))
        .or_else(|| (lag_s >= LONG_LAG.as_secs_f64()).then(|| Stall::slow_sink(lag_ops)))
        .or_else(|| {
            missing_holder(track, profile).filter(|_| !schedule.tracks().is_retired(track.id))
        });
    ConsumerStatus {
        consumer: profile.name.to_string(),
        producer: track.producer.to_string(),
        sent: None,
        received: received.seq.0,
        committed: committed.seq.0,
        durable: durable.seq.0,
        lag_ops,
        lag_s: Some(lag_s),
        pins_ring: false,
        stall,
        is_linked: track.presence.is_subscribed,
    }
}

fn missing_holder(track: &Track, profile: &ConsumerProfile) -> Option<Stall> {
    let is_missing = match track.presence.last_holder {
        _ if track.presence.is_subscribed => false,
        LastHolder::Lost => true,
        LastHolder::Left => false,
        // A producer that is known only from the sink may have finished long ago, unless it is asked for by name.
        LastHolder::Unknown => {
            track.progress().committed == Position::START || profile.patterns.names(&track.producer)
        }
    };
    let detail = "no holder serves it: check the links and the events, and that the producer runs";
    is_missing.then(|| Stall::new(StallCause::DeadLink, detail))
}

fn long_call(lane: &Lane, now: Instant) -> Option<Stall> {
    let time = now.saturating_duration_since(lane.busy_since()?);
    (time >= LONG_CALL).then(|| {
        let detail = format!(
            "its sink has not answered for {} s: check the handler and the disk, or in a database look \
             for a lock or an absent synchronous standby",
            time.as_secs()
        );
        Stall::new(StallCause::SlowSink, detail)
    })
}
