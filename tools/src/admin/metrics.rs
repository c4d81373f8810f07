//! A status as Prometheus metrics, and the little HTTP that a scrape needs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use oncewire::Node;
use oncewire::status::{ConsumerStatus, Status};

/// The samples of each gauge, by its name and its help.
#[derive(Default)]
struct Gauges(BTreeMap<(&'static str, &'static str), BTreeMap<String, String>>);

impl Gauges {
    fn set(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &[(&str, &str)],
        value: Option<impl Display>,
    ) {
        let escape = |text: &str| {
            text.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, " ")
        };
        let labels = Vec::from_iter(
            labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escape(text))),
        )
        .join(",");
        self.0
            .entry((name, help))
            .or_default()
            .extend(value.map(|value| (labels, value.to_string())));
    }

    fn consumer(&mut self, node: &str, side: &str, one: &ConsumerStatus) {
        let own = [
            ("node", node),
            ("side", side),
            ("producer", &one.producer),
            ("consumer", &one.consumer),
        ];
        let with = |label, text| [&own[..], &[(label, text)]].concat();
        for (stage, seq) in [
            ("sent", one.sent),
            ("received", Some(one.received)),
            ("committed", Some(one.committed)),
            ("durable", Some(one.durable)),
        ] {
            self.set(
                "consumer_seq",
                "The last op that has reached each stage.",
                &with("stage", stage),
                seq,
            );
        }
        self.set(
            "consumer_lag_ops",
            "Ops at this node that are not committed.",
            &own,
            Some(one.lag_ops),
        );
        self.set("consumer_lag_seconds", "The age of the first of those.", &own, one.lag_s);
        self.set(
            "consumer_pins_ring",
            "1 if it keeps the oldest op from being freed.",
            &own,
            Some(u8::from(one.pins_ring)),
        );
        let cause = one.stall.as_ref().map_or("none", |stall| stall.cause.name());
        self.set(
            "consumer_stalled",
            "1 if it is not getting on, with the cause.",
            &with("cause", cause),
            Some(u8::from(one.stall.is_some())),
        );
    }
}

pub fn render(nodes: &[Status]) -> String {
    let mut gauges = Gauges::default();
    for Status { node, links, producers, consumers, .. } in nodes {
        let up = links.iter().filter(|link| link.peer.is_some()).count();
        for (state, count) in [("up", up), ("down", links.len() - up)] {
            gauges.set(
                "links",
                "Links that are up, and addresses that are dialled in vain.",
                &[("node", node), ("state", state)],
                Some(count),
            );
        }
        for (link, peer) in links.iter().filter_map(|link| Some((link, link.peer.as_ref()?))) {
            gauges.set(
                "link_round_trip_seconds",
                "Of the last heartbeat.",
                &[("node", node), ("peer", peer)],
                link.round_trip_s,
            );
        }
        for producer in producers {
            let own = [("node", &**node), ("producer", &producer.name)];
            for (stage, seq) in [("appended", producer.appended), ("synced", producer.synced)] {
                gauges.set(
                    "producer_seq",
                    "The last op that has reached each stage.",
                    &[own[0], own[1], ("stage", stage)],
                    Some(seq),
                );
            }
            gauges.set(
                "producer_stopped",
                "1 if it takes no more ops.",
                &own,
                Some(u8::from(producer.stopped.is_some())),
            );
            gauges.set(
                "producer_input_stalled",
                "1 if its input is not being read.",
                &own,
                Some(u8::from(producer.input_stall.is_some())),
            );
            gauges.set("ring_capacity_bytes", "The size of the ring.", &own, producer.capacity);
            gauges.set(
                "ring_pinned_bytes",
                "What some consumer still needs.",
                &own,
                producer.capacity.map(|_| producer.pinned),
            );
            gauges.set(
                "ring_full_in_seconds",
                "At the rate at which the pinned ops came.",
                &own,
                producer.full_in_s,
            );
            producer.consumers.iter().for_each(|one| gauges.consumer(node, "holder", one));
        }
        consumers.iter().for_each(|one| gauges.consumer(node, "consumer", one));
    }
    let mut text = String::new();
    for ((name, help), samples) in gauges.0 {
        text += &format!("# HELP oncewire_{name} {help}\n# TYPE oncewire_{name} gauge\n");
        text.extend(
            samples.iter().map(|(labels, value)| format!("oncewire_{name}{{{labels}}} {value}\n")),
        );
    }
    text
}

pub fn serve_metrics(address: &str, node: Node) -> anyhow::Result<SocketAddr> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))?;
    let bound = listener.local_addr()?;
    let serve = move || {
        for caller in listener.incoming() {
            if caller.and_then(|caller| answer(&caller, &node)).is_err() {
                thread::sleep(Duration::from_millis(10));
            }
        }
    };
    thread::Builder::new().name("oncewire-metrics".into()).spawn(serve)?;
    Ok(bound)
}

/// Only the start of the request is looked at, and a caller that dawdles is dropped.
fn answer(mut caller: &TcpStream, node: &Node) -> io::Result<()> {
    let mut request = [0; 8192];
    caller.set_read_timeout(Some(Duration::from_millis(500)))?;
    caller.set_write_timeout(Some(Duration::from_secs(1)))?;
    let len = caller.read(&mut request)?;
    let (status, body) = match request[..len].strip_prefix(b"GET /metrics") {
        Some([b' ' | b'?', ..]) => ("200 OK", render(&[node.status()])),
        _ => ("404 Not Found", "The metrics are at /metrics.\n".into()),
    };
    let head = format!(
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    caller.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes())?;
    // Closing with some of the request unread would reset the connection, and could cut the answer short.
    caller.shutdown(Shutdown::Write).and_then(|()| caller.read(&mut request)).map(drop)
}
