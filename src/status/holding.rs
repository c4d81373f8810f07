//! What a holder can tell of a producer and its consumers.

use std::sync::atomic::Ordering;

use super::{ConsumerStatus, LONG_LAG, ProducerStatus, Stall, StallCause, age_s};
use crate::log::{LagSample, Log, Reach, Registration, Role};
use crate::wire::{Name, Progress, Seq};

pub(crate) fn describe(log: &Log, now_us: u64) -> ProducerStatus {
    let appended = log.history().head.seq.0;
    let state = log.lock();
    let (consumers, freed, stopped) =
        (state.registry.consumers.clone(), state.registry.freed(), state.stopped.clone());
    let (synced, overwrites) = (
        if log.is_durable() { state.synced.position.seq.0.min(appended) } else { appended },
        state.overwrites(),
    );
    let input_stall = state.input_stall.clone();
    drop(state);
    let (pinned, oldest_us) = log.backlog(freed);
    let capacity = (log.role() != Role::Source).then(|| log.capacity());
    let age = oldest_us
        .map(|us| age_s(now_us, us))
        .filter(|&age| age >= LONG_LAG.as_secs_f64() && !overwrites);
    let describe = |(name, known): (&Name, &Registration)| {
        let Progress { received, committed, durable } = known.progress;
        let mut status = ConsumerStatus {
            consumer: name.to_string(),
            producer: log.producer().to_string(),
            sent: known.sent.upgrade().map(|sent| sent.load(Ordering::Relaxed)),
            received: received.seq.0,
            committed: committed.seq.0,
            durable: durable.seq.0,
            lag_ops: appended.saturating_sub(committed.seq.0),
            lag_s: match known.lag_sample {
                _ if log.role() != Role::Source => {
                    Some(log.backlog(committed).1.map_or(0.0, |us| age_s(now_us, us)))
                }
                Some(sample) if committed.seq.0 < appended => lag_s(sample, committed.seq, now_us),
                _ => Some(0.0),
            },
            pins_ring: known.pins_at(freed) && freed.seq.0 < appended,
            stall: None,
            is_linked: known.is_linked,
        };
        let released = log
            .last_released(Reach { past_sync: false, past_standbys: log.is_standby(name) })
            .seq
            .0;
        // A member that has not caught up keeps subscriptions waiting, so it cannot tell who is absent.
        if known.is_linked || !log.may_be_stale() {
            status.stall = diagnose(known, &status, released);
        }
        status
    };
    ProducerStatus {
        name: log.producer().to_string(),
        is_copy: log.role() == Role::Copy,
        appended,
        synced,
        capacity,
        pinned,
        full_in_s: capacity.zip(age).map(|(capacity, age)| {
            capacity.saturating_sub(pinned) as f64 * age / pinned.max(1) as f64
        }),
        stopped: stopped.map(|reason| reason.to_string()),
        input_stall,
        consumers: consumers.iter().map(describe).collect(),
    }
}

/// A consumer that has moved since the sample is taken to lag as much as it did then.
fn lag_s(sample: LagSample, committed: Seq, now_us: u64) -> Option<f64> {
    let until_us = if sample.committed == committed { now_us } else { sample.taken_us };
    (sample.next_appended_us > 0).then(|| age_s(until_us, sample.next_appended_us))
}

fn diagnose(known: &Registration, status: &ConsumerStatus, released: u64) -> Option<Stall> {
    if let Some(halt) = &known.halt {
        return Some(Stall::halted(halt));
    }
    if let Some(refusal) =
        known.parting.as_ref().filter(|parting| parting.cause == StallCause::Refused)
    {
        return Some(refusal.clone());
    }
    if !known.is_linked {
        let Stall { cause, detail, .. } = known
            .parting
            .clone()
            .unwrap_or(Stall::new(StallCause::DeadConsumer, "it is not subscribed"));
        let way_out =
            if cause == StallCause::DeadLink { "check the network and its host" } else { "run it" };
        return Some(Stall::new(
            cause,
            format!("{detail}; {way_out}, or let go of it (Node::forget)"),
        ));
    }
    // Where a source gives no times, it is the ops that cannot be sent yet which count.
    let is_lagging = status
        .lag_s
        .map_or(status.sent.is_some_and(|sent| released.saturating_sub(sent) > 1000), |lag| {
            lag >= LONG_LAG.as_secs_f64()
        });
    let (in_flight, waiting) = (
        status.sent.unwrap_or(0).saturating_sub(status.received),
        status.received.saturating_sub(status.committed),
    );
    known.stall.clone().or_else(|| match () {
        () if !is_lagging => None,
        () if waiting > in_flight => Some(Stall::slow_sink(waiting)),
        () if in_flight > 0 => Some(Stall::new(
            StallCause::SlowLink,
            format!(
                "{in_flight} ops are on their way: test the link, or widen the consumer's window"
            ),
        )),
        () => (status.received >= released).then(|| {
            Stall::new(StallCause::Unreleased, "its ops wait for a sync, or for a standby")
        }),
    })
}
