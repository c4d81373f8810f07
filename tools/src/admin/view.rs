//! A node's status, for people: what is wrong comes first.

use indicatif::{HumanBytes, HumanCount};
use oncewire::status::{ConsumerStatus, MemberStatus, ProducerStatus, ReplicaStatus, SourceStatus};

use oncewire::admin::{QueueStatus, Report};

const EVENTS: usize = 5;

pub fn render(status: &Report) -> String {
    let mut lines = vec![format!("node {:?}", status.node)];
    lines.extend(status.problems.iter().map(|problem| format!("  ! {problem}")));
    if status.problems.is_empty() {
        lines.push("  nothing is stalled".into());
    }
    for set in &status.replicas {
        lines.push(String::new());
        lines.extend(replica_set(set));
    }
    for producer in &status.producers {
        lines.extend([String::new(), heading(producer)]);
        lines.extend(table(&producer.consumers));
    }
    for line in status.sources.iter().map(outbox).chain(status.queues.iter().map(queue)) {
        lines.extend([String::new(), line]);
    }
    if !status.consumers.is_empty() {
        lines.extend([String::new(), "consumers here".into()]);
        lines.extend(table(&status.consumers));
    }
    for sink in status.sinks.iter().filter(|sink| sink.parked > 0) {
        lines.push(format!("  parked ops of {:?}: {}", sink.consumer, HumanCount(sink.parked)));
    }
    if !status.retired.is_empty() {
        let (shown, rest) = status.retired.split_at(status.retired.len().min(20));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        lines.extend([String::new(), format!("retired producers: {shown:?}{more}")]);
    }
    lines.extend([
        String::new(),
        format!("links: {}", status.links.iter().filter(|link| link.peer.is_some()).count()),
    ]);
    for (link, peer) in status.links.iter().filter_map(|link| Some((link, link.peer.as_ref()?))) {
        lines.push(format!(
            "  {peer:?} at {}, round trip {}",
            link.address,
            link.round_trip_s.map_or("unknown".into(), time)
        ));
    }
    for link in status.links.iter().filter(|link| link.has_left) {
        lines.push(format!("  the peer at {} has shut down in good order", link.address));
    }
    if let Some(left_s) = status.certificate_left_s.filter(|&left_s| left_s >= 0.0) {
        lines.push(format!("  days left on this node's certificate: {:.0}", left_s / 86_400.0));
    }
    if !status.events.is_empty() {
        lines.extend([String::new(), "latest events".into()]);
        let latest = &status.events[status.events.len().saturating_sub(EVENTS)..];
        lines.extend(
            latest.iter().map(|event| format!("  {:>7} ago  {}", time(event.age_s), event.text)),
        );
    }
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

fn heading(producer: &ProducerStatus) -> String {
    let (role, [appended, synced]) = (
        if producer.is_copy { "copy of" } else { "producer" },
        [producer.appended, producer.synced].map(HumanCount),
    );
    let mut line = format!("{role} {:?}: appended {appended}, synced {synced}", producer.name);
    if let Some(capacity) = producer.capacity {
        line += &format!("; {} of {} pinned", HumanBytes(producer.pinned), HumanBytes(capacity));
        match producer.full_in_s {
            _ if capacity.saturating_sub(producer.pinned) <= (capacity / 8).min(8192) => {
                line += ", full"
            }
            Some(seconds) if seconds < 30.0 * 86_400.0 => {
                line += &format!(", full in about {}", time(seconds))
            }
            _ => {}
        }
    }
    line
}

fn replica_set(set: &ReplicaStatus) -> Vec<String> {
    let verdict = match (&set.leader, set.survives_loss) {
        (None, _) => "has no leader that this member follows",
        (Some(_), true) => "would survive the loss of any one member",
        (Some(_), false) => "might not survive another loss",
    };
    let heading = format!(
        "replica set {:?}: term {}, {} ops here, {} known to be released; it {verdict}",
        set.producer,
        set.term,
        HumanCount(set.appended),
        HumanCount(set.released)
    );
    let members = set.members.iter().map(|member| {
        let lag = member.lag_ops.map(|ops| format!(", {} ops behind", HumanCount(ops)));
        let link = if member.is_linked { "" } else { ", not linked" };
        format!("  {:?}: {}{}{link}", member.name, role_of(member, set), lag.unwrap_or_default())
    });
    [heading].into_iter().chain(members).collect()
}

pub fn role_of(member: &MemberStatus, set: &ReplicaStatus) -> &'static str {
    match member.is_standby {
        _ if set.leader.as_ref() == Some(&member.name) => "leader",
        true => "standby",
        false => "not a standby",
    }
}

fn outbox(source: &SourceStatus) -> String {
    let SourceStatus { name, backlog, .. } = source;
    if !source.is_served && source.fault.is_none() {
        return format!("outbox {name:?}: waits for the lock, which another node holds");
    }
    format!(
        "outbox {name:?}: lag {}; rows waiting: {}; ops in its log: {} ({})",
        time(source.lag_s),
        HumanCount(backlog.rows),
        HumanCount(source.log_ops),
        HumanBytes(backlog.log_bytes)
    )
}

fn queue(queue: &QueueStatus) -> String {
    let [waiting, leased, completed, dead] =
        [queue.waiting, queue.leased, queue.completed, queue.dead].map(HumanCount);
    format!(
        "queue {:?}: {waiting} waiting, {leased} leased, {completed} completed, {dead} dead; longest wait {}; workers: {}",
        queue.name,
        time(queue.oldest_s),
        queue.workers
    )
}

fn table(consumers: &[ConsumerStatus]) -> Vec<String> {
    let row = |one: &ConsumerStatus| {
        let count = |number| HumanCount(number).to_string();
        let notes = one
            .stall
            .iter()
            .map(|stall| stall.cause.name())
            .chain(one.pins_ring.then_some("pins the ring"));
        [
            one.consumer.clone(),
            one.producer.clone(),
            one.sent.map_or("-".into(), count),
            count(one.received),
            count(one.committed),
            count(one.durable),
            count(one.lag_ops),
            one.lag_s.map_or("-".into(), time),
            Vec::from_iter(notes).join(", "),
        ]
    };
    let head =
        ["consumer", "producer", "sent", "received", "committed", "durable", "lag, ops", "lag", ""]
            .map(String::from);
    let rows = Vec::from_iter(
        (!consumers.is_empty()).then_some(head).into_iter().chain(consumers.iter().map(row)),
    );
    let widths: [usize; 9] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(255)
    });
    let cell = |(column, text): (usize, &String)| match widths[column] {
        width if (2..8).contains(&column) => format!("  {text:>width$}"),
        width => format!("  {text:<width$}"),
    };
    rows.iter()
        .map(|row| String::from_iter(row.iter().enumerate().map(cell)).trim_end().into())
        .collect()
}

fn time(seconds: f64) -> String {
    match seconds {
        0.0 => "0".into(),
        ..0.001 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}
