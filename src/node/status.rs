//! Gathers a node's status from its parts.

use std::time::Duration;

use crate::base::time::Now;
use crate::runtime::NodeState;
use crate::status::{self, Counters, LinkStatus, Status};
use crate::transport::Tls;
use crate::wire::Name;

pub(super) fn collect(node: &Name, state: &NodeState) -> Status {
    let (now, context) = (Now::read(), &state.context);
    let mut producers =
        Vec::from_iter(context.logs().all().iter().map(|log| status::describe(log, now.wall_us)));
    let sources =
        state.sources.all().iter().map(|source| source.describe(&mut producers, now)).collect();
    let (mut consumers, mut sinks) = (Vec::new(), Vec::new());
    for scheduler in state.consumers.running() {
        sinks.push(scheduler.describe(&mut consumers, now));
    }
    let mut retired =
        Vec::from_iter(context.clock().retired().read().oldest_first().map(Name::to_string));
    retired.sort();
    let (certificate_end, authority_end) =
        state.tls.lock().as_ref().map_or((None, None), Tls::expiries);
    let left_s = |end: Duration| end.as_secs_f64() - now.wall_us as f64 / 1e6;

    let events = context.events().recent(now.instant);
    let (health, traffic) = (context.events().health(), context.events().traffic());
    let up = health.peers.values().map(|peer| LinkStatus {
        address: peer.address.clone(),
        peer: Some(peer.name.clone()),
        round_trip_s: peer.round_trip.map(|time| time.as_secs_f64()),
        error: None,
        has_left: false,
    });
    Status {
        node: node.to_string(),
        links: up.chain(health.unreached.values().cloned()).collect(),
        producers,
        consumers,
        events,
        sources,
        replicas: state.replicas.describe(),
        sinks,
        retired,
        failing_tasks: health.failing_tasks.clone().into_iter().collect(),
        accept_error: health.accept_error.clone(),
        certificate_left_s: certificate_end.map(left_s),
        authority_left_s: authority_end.map(left_s),
        counters: Counters {
            bytes_sent: traffic.sent.get(),
            bytes_received: traffic.received.get(),
            ..health.counters.clone()
        },
    }
}
