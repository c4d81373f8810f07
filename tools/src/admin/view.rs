//! A node's status, for people: what is wrong comes first.

use indicatif::{HumanBytes, HumanCount};
use oncewire::status::{ConsumerStatus, ProducerStatus, Status};

const EVENTS: usize = 5;

pub fn render(status: &Status) -> String {
    let mut lines = vec![format!("node {:?}", status.node)];
    for link in status.links.iter().filter(|link| link.peer.is_none()) {
        lines.push(format!(
            "  ! dead link to {}: {}",
            link.address,
            link.error.as_deref().unwrap_or_default()
        ));
    }
    for producer in &status.producers {
        lines.extend(
            producer
                .stopped
                .iter()
                .map(|reason| format!("  ! producer {:?} has stopped: {reason}", producer.name)),
        );
        lines.extend(
            producer
                .input_stall
                .iter()
                .map(|reason| format!("  ! producer {:?}: {reason}", producer.name)),
        );
        if producer.consumers.is_empty() && producer.appended > 0 {
            lines.push(format!(
                "  ! producer {:?} has no consumer yet, and keeps its ops for the first",
                producer.name
            ));
        }
    }
    let mut stalls = Vec::new();
    for one in status
        .consumers
        .iter()
        .chain(status.producers.iter().flat_map(|producer| &producer.consumers))
    {
        let stall = one.stall.iter().map(|stall| {
            format!(
                "  ! {}: consumer {:?} of {:?}: {}",
                stall.cause.name(),
                one.consumer,
                one.producer,
                stall.detail
            )
        });
        stalls.extend(Vec::from_iter(stall.filter(|line| !stalls.contains(line))));
    }
    lines.append(&mut stalls);
    if lines.len() == 1 {
        lines.push("  nothing is stalled".into());
    }
    for producer in &status.producers {
        lines.extend([String::new(), heading(producer)]);
        lines.extend(table(&producer.consumers));
    }
    if !status.consumers.is_empty() {
        lines.extend([String::new(), "consumers here".into()]);
        lines.extend(table(&status.consumers));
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
