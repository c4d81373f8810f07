//! A node's report as Prometheus metrics.

use super::exposition::{Labels, Samples, counter, gauge, histogram, position};
use super::report::Report;
use crate::status::queue::QueueStatus;
use crate::status::{
    ConsumerStatus, ProducerStatus, ReplicaStatus, SinkStatus, SourceStatus, StallCause,
};

const STAGE_HELP: &str = "The last op that has reached each stage.";

/// A node's name without a random tag, so that it is the same after a restart.
pub fn lasting_name(node: &str) -> &str {
    let is_tag = |tag: &str| tag.len() == 7 && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    node.rsplit_once("#r").filter(|(_, tag)| is_tag(tag)).map_or(node, |(name, _)| name)
}

/// The reports in Prometheus's text format.
pub fn to_prometheus(reports: &[Report]) -> String {
    collect(reports).to_string()
}

pub(super) fn collect(reports: &[Report]) -> Samples {
    let mut samples = Samples::default();
    for report in reports {
        // Replicas on one host differ only by their tags.
        let lasting = lasting_name(&report.node);
        let has_twin =
            reports.iter().filter(|other| lasting_name(&other.node) == lasting).count() > 1;
        let node = &Labels::default().with("node", if has_twin { &report.node } else { lasting });
        add_node(&mut samples, node, report);
        add_links(&mut samples, node, report);
        report.producers.iter().for_each(|one| add_producer(&mut samples, node, one));
        report.replicas.iter().for_each(|one| add_replica_set(&mut samples, node, one));
        report.sources.iter().for_each(|one| add_outbox(&mut samples, node, one));
        report.consumers.iter().for_each(|one| add_consumer(&mut samples, node, "consumer", one));
        report.sinks.iter().for_each(|one| add_sink(&mut samples, node, one));
        report.queues.iter().for_each(|one| add_queue(&mut samples, node, one));
    }
    samples
}

fn add_node(samples: &mut Samples, node: &Labels, report: &Report) {
    let healthy = gauge("healthy", "1 if `oncewire status` finds nothing wrong.");
    samples.count(healthy, node, report.problems.is_empty());
    let failing =
        gauge("accept_failing", "1 if no link can be accepted, as when descriptors have run out.");
    samples.count(failing, node, report.accept_error.is_some());
    let remaining = position(
        "certificate_remaining_seconds",
        "Until the node's certificate, or its authority's, expires.",
    );
    for (whose, left_s) in
        [("node", report.certificate_left_s), ("authority", report.authority_left_s)]
    {
        left_s.iter().for_each(|left_s| samples.set(remaining, &node.with("of", whose), *left_s));
    }
    let counts = &report.counters;
    for (name, help, count) in [
        ("sent_bytes_total", "Written to links, before any encryption.", counts.bytes_sent),
        ("received_bytes_total", "Read from links.", counts.bytes_received),
        ("reconnects_total", "Links that came back.", counts.reconnects),
        ("denials_total", "What either end refused for want of a right.", counts.denials),
        ("halts_total", "Halts of consumers, here or of producers here.", counts.halts),
        ("evictions_total", "Consumers that a full ring has evicted.", counts.evictions),
        ("sink_failures_total", "Failures of handlers and sinks.", counts.sink_failures),
    ] {
        samples.count(counter(name, help), node, count);
    }
}

fn add_replica_set(samples: &mut Samples, node: &Labels, set: &ReplicaStatus) {
    let labels = &node.with("producer", &set.producer);
    samples.count(
        position("replica_term", "The latest term that this member knows of."),
        labels,
        set.term,
    );
    samples.count(
        position("replica_released", "The last op that it knows to be released."),
        labels,
        set.released,
    );
    let survives = gauge(
        "replica_survives_loss",
        "1 if the set would go on after the loss of any one member.",
    );
    samples.count(survives, labels, set.survives_loss);
    for member in &set.members {
        let labels = &labels.with("member", &member.name);
        let leads = set.leader.as_ref() == Some(&member.name);
        samples.count(gauge("replica_leader", "1 for the active leader."), labels, leads);
        samples.count(
            gauge("replica_standby", "1 for a member whose word counts."),
            labels,
            member.is_standby,
        );
        let lag = gauge(
            "replica_lag_ops",
            "The leader's ops that a member lacks. Only the leader knows.",
        );
        samples.count(lag, labels, member.lag_ops.unwrap_or(0));
    }
}

fn add_links(samples: &mut Samples, node: &Labels, report: &Report) {
    let links =
        gauge("links", "Links that are up, dialled in vain, or closed by a peer that finished.");
    let up = report.links.iter().filter(|link| link.peer.is_some()).count();
    let left = report.links.iter().filter(|link| link.has_left).count();
    for (state, count) in
        [("up", up), ("down", report.links.len().saturating_sub(up + left)), ("left", left)]
    {
        samples.count(links, &node.with("state", state), count as u64);
    }
    let round_trip = position("link_round_trip_seconds", "Of the last heartbeat.");
    for link in &report.links {
        if let (Some(peer), Some(seconds)) = (&link.peer, link.round_trip_s) {
            samples.set(round_trip, &node.with("peer", lasting_name(peer)), seconds);
        }
    }
}

fn add_producer(samples: &mut Samples, node: &Labels, producer: &ProducerStatus) {
    let own = &node.with("producer", &producer.name);
    for (stage, seq) in [("appended", producer.appended), ("synced", producer.synced)] {
        samples.count(position("producer_seq", STAGE_HELP), &own.with("stage", stage), seq);
    }
    samples.count(
        counter("appended_ops_total", "In the producer's whole life."),
        own,
        producer.appended,
    );
    samples.count(
        gauge("producer_stopped", "1 if it takes no more ops."),
        own,
        producer.stopped.is_some(),
    );
    let input = gauge("producer_input_stalled", "1 if its input is not being read.");
    samples.count(input, own, producer.input_stall.is_some());
    if let Some(capacity) = producer.capacity {
        samples.count(position("ring_capacity_bytes", "The size of the ring."), own, capacity);
        samples.count(
            gauge("ring_pinned_bytes", "What some consumer still needs."),
            own,
            producer.pinned,
        );
        let full_in = position("ring_full_in_seconds", "At the rate at which the pinned ops came.");
        samples.set(full_in, own, producer.full_in_s.unwrap_or(f64::INFINITY));
    }
    producer.consumers.iter().for_each(|one| add_consumer(samples, node, "holder", one));
}

fn add_outbox(samples: &mut Samples, node: &Labels, source: &SourceStatus) {
    let (own, backlog) = (&node.with("producer", &source.name), &source.backlog);
    let lag = gauge(
        "outbox_lag_seconds",
        "The age of the oldest op that some consumer lacks, or of a fault.",
    );
    samples.set(lag, own, source.lag_s);
    for (name, help, count) in [
        ("outbox_served", "1 if this node holds the producer's lock.", source.is_served.into()),
        (
            "outbox_failing",
            "1 if its database fails or does not answer.",
            source.fault.is_some().into(),
        ),
        ("outbox_backlog_rows", "Rows that wait to be numbered.", backlog.rows),
        ("outbox_log_ops", "Numbered ops that the database still holds.", source.log_ops),
        ("outbox_log_bytes", "The size of those.", backlog.log_bytes),
    ] {
        samples.count(gauge(name, help), own, count);
    }
    let unserved = gauge("outbox_unserved_rows", "Rows of a producer that nobody serves.");
    if source.is_served {
        samples.set(unserved, own, 0.0);
    }
    for (producer, rows) in &backlog.unserved {
        samples.count(unserved, &node.with("producer", producer), *rows);
    }
}

fn add_consumer(samples: &mut Samples, node: &Labels, side: &str, one: &ConsumerStatus) {
    let own =
        &node.with("side", side).with("producer", &one.producer).with("consumer", &one.consumer);
    for (stage, seq) in [
        ("sent", one.sent),
        ("received", Some(one.received)),
        ("committed", Some(one.committed)),
        ("durable", Some(one.durable)),
    ] {
        let labels = own.with("stage", stage);
        seq.iter()
            .for_each(|&seq| samples.count(position("consumer_seq", STAGE_HELP), &labels, seq));
    }
    samples.count(
        gauge("consumer_lag_ops", "Ops at this node that are not committed."),
        own,
        one.lag_ops,
    );
    samples.set(
        gauge("consumer_lag_seconds", "The age of the first of those."),
        own,
        one.lag_s.unwrap_or(0.0),
    );
    let pins = gauge("consumer_pins_ring", "1 if it keeps the oldest op from being freed.");
    samples.count(pins, own, one.pins_ring);
    let stalled = gauge("consumer_stalled", "1 for the cause that keeps it from getting on.");
    samples.set(stalled, &own.with("cause", "none"), 0.0);
    for &cause in StallCause::ALL {
        let is_cause = one.stall.as_ref().is_some_and(|stall| stall.cause == cause);
        samples.count(stalled, &own.with("cause", cause.name()), is_cause);
    }
}

fn add_sink(samples: &mut Samples, node: &Labels, sink: &SinkStatus) {
    let own = &node.with("consumer", &sink.consumer);
    let failing =
        gauge("sink_failing", "1 if the consumer's file or database fails or does not answer.");
    samples.count(failing, own, sink.stall.is_some());
    samples.count(
        gauge("parked_ops", "Ops that were set aside because they kept failing."),
        own,
        sink.parked,
    );
    let committed = sink.delivery_times.buckets().last().map_or(0, |(_, count)| count);
    samples.count(counter("committed_ops_total", "Since the node started."), own, committed);
    let delivery = histogram(
        "delivery_seconds",
        "From an op's append, by its producer's clock, to its commit.",
    );
    samples.times(delivery, own, &sink.delivery_times);
    samples.times(
        histogram("commit_seconds", "Each commit, with its handler."),
        own,
        &sink.commit_times,
    );
}

fn add_queue(samples: &mut Samples, node: &Labels, queue: &QueueStatus) {
    let own = &node.with("queue", &queue.name);
    for (state, count) in
        [("waiting", queue.waiting), ("leased", queue.leased), ("dead", queue.dead)]
    {
        samples.count(gauge("queue_jobs", "Jobs in each state."), &own.with("state", state), count);
    }
    samples.count(
        counter("queue_completed_jobs_total", "In the queue's whole life."),
        own,
        queue.completed,
    );
    let oldest =
        gauge("queue_oldest_job_seconds", "How long the oldest job that is due has waited.");
    samples.set(oldest, own, queue.oldest_s);
    samples.count(gauge("queue_workers", "Workers that are linked."), own, queue.workers as u64);
}
