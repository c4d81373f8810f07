//! The results of a test, for people and as JSON.

use std::time::{Duration, Instant};
use std::{fmt, io};

use indicatif::HumanCount;
use serde_json::{Value, json};

use super::plan::Plan;
use super::tally::Tally;
use super::verify::Faults;
use super::{machine, pace};
use crate::args::{Idle, Transport};

const PERCENTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

#[derive(Default)]
pub struct Measured {
    pub tally: Tally,
    /// From the first append until the consumers' results were back.
    pub elapsed: Duration,
}

impl Measured {
    pub fn ops_per_s(&self) -> f64 {
        self.tally.ops as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    pub fn latency_us(&self, quantile: f64) -> f64 {
        self.tally.latency.0.value_at_quantile(quantile) as f64 / 1e3
    }

    fn to_json(&self) -> Value {
        let latency: serde_json::Map<_, _> = PERCENTILES
            .iter()
            .map(|&(name, at)| (name.into(), self.latency_us(at).into()))
            .collect();
        json!({ "ops": self.tally.ops, "seconds": self.elapsed.as_secs_f64(), "ops_per_s": self.ops_per_s(), "latency_us": latency })
    }
}

/// The same load with no oncewire in it.
pub struct Control {
    /// `None` is a brief spin before each sleep, as a node does by default.
    pub idle: Option<Idle>,
    pub measured: Measured,
}

impl Control {
    pub fn time(idle: Option<Idle>, run: impl FnOnce() -> io::Result<Tally>) -> io::Result<Self> {
        let start = Instant::now();
        Ok(Self { idle, measured: Measured { tally: run()?, elapsed: start.elapsed() } })
    }
}

pub struct Report {
    pub plan: Plan,
    pub oncewire: Measured,
    /// If there are two, the first spins and the last sleeps.
    pub controls: Vec<Control>,
    pub disk_bytes_per_s: Option<f64>,
    pub sync_time: Option<Duration>,
    /// Where the other end was, and the round trip to it when the two met.
    pub peer: Option<String>,
    pub round_trip: Duration,
    pub is_on_one_host: bool,
    /// Ends that meet at a path may have no network in common.
    pub has_unix_control: bool,
    /// Whether a signal cut it short.
    pub was_stopped: bool,
    pub set: Option<SetFigures>,
}

/// What a test of a replica set adds.
#[derive(Clone, Copy)]
pub struct SetFigures {
    pub members: u8,
    pub counts_synced: bool,
    /// The longest pause in releases, if the leader was taken away.
    pub failover: Option<Duration>,
}

impl Report {
    /// Nothing is measured yet.
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            oncewire: Measured::default(),
            controls: Vec::new(),
            disk_bytes_per_s: None,
            sync_time: None,
            peer: None,
            round_trip: Duration::ZERO,
            is_on_one_host: true,
            has_unix_control: false,
            was_stopped: false,
            set: None,
        }
    }

    /// What tells it from the other tests of a sweep.
    pub fn label(&self) -> String {
        let rate =
            self.plan.rate.map_or(String::new(), |rate| format!(" at {}/s", HumanCount(rate)));
        format!("{} B{rate}", self.plan.size)
    }

    /// Whether every op that was due at a fixed rate arrived, with no backlog left at the end.
    pub fn kept_up(&self) -> bool {
        let Plan { rate, duration, consumers, .. } = self.plan;
        let due = |rate| (rate as f64 * duration.as_secs_f64()) as u64;
        rate.is_some_and(|rate| self.oncewire.tally.ops >= due(rate).saturating_mul(consumers))
            && self.oncewire.elapsed <= duration + pace::grace(duration) + 2 * self.round_trip
    }

    /// The measured rate also counts the time that the last op and the results take, so it is always
    /// a little under a fixed rate, however well that is carried.
    pub fn carried_rate(&self) -> f64 {
        match self.plan.rate {
            Some(rate) if self.kept_up() => rate as f64 * self.plan.consumers as f64,
            _ => self.oncewire.ops_per_s(),
        }
    }

    /// The start of each step that has latencies, in seconds, with their median, p99 and maximum in µs.
    pub fn latency_over_time(&self) -> impl Iterator<Item = (f64, [f64; 3])> {
        let steps = (0..).zip(&self.oncewire.tally.latency_timeline);
        steps.filter(|(_, nanos)| nanos[2] > 0).map(|(step, nanos)| {
            ((self.plan.step() * step).as_secs_f64(), nanos.map(|nanos| nanos as f64 / 1e3))
        })
    }

    pub fn control_name(&self, control: &Control) -> String {
        let what = match self.plan {
            Plan { tls: true, ping: false, .. } => "bare rustls",
            _ if self.has_unix_control => "raw Unix",
            _ => "raw TCP",
        };
        match control.idle {
            Some(Idle::Spin) => format!("{what}, spinning"),
            Some(Idle::Block) if self.plan.ping => format!("{what}, sleeping"),
            Some(Idle::Block) | None => what.into(),
        }
    }

    /// Where the machine is in the way.
    fn hindrances(&self) -> Vec<String> {
        let Plan { producers, consumers, .. } = self.plan;
        let nodes = match self.set {
            Some(set) => set.members.into(),
            None if self.is_on_one_host => producers + consumers,
            None => producers,
        };
        let cores = std::thread::available_parallelism().ok();
        let cores =
            cores.and_then(|cores| machine::lack_of_cores(&self.plan, nodes, cores.get() as u64));
        let bytes_per_s = self.bytes_per_s(&self.oncewire) / (producers * consumers) as f64;
        let buffers = machine::send_buffer_limit().filter(|_| !self.is_on_one_host);
        let buffers = buffers
            .and_then(|limit| machine::small_send_buffer(bytes_per_s, self.round_trip, limit));
        cores.into_iter().chain(buffers).collect()
    }

    fn bytes_per_s(&self, measured: &Measured) -> f64 {
        measured.ops_per_s() * self.plan.size as f64
    }

    pub fn to_json(&self) -> Value {
        let Plan { size, group, rate, ping, inline, on_disk, producers, consumers, .. } = self.plan;
        let spinning = self.controls.iter().find(|control| control.idle == Some(Idle::Spin));
        let mut object = json!({
            "size": size, "group": group, "rate": rate, "ping": ping, "inline": inline, "on_disk": on_disk,
            "producers": producers, "consumers": consumers, "tls": self.plan.tls, "window": self.plan.window,
            "each": self.plan.each, "low_latency": self.plan.low_latency, "idle": self.plan.idle, "transport": self.plan.transport, "hindrances": self.hindrances(),
            "interrupted": self.was_stopped,
            "kept_up": rate.map(|_| self.kept_up()),
            "latency_over_time": self.latency_over_time().map(|(seconds, [p50, p99, max])| {
                json!({ "seconds": seconds, "p50_us": p50, "p99_us": p99, "max_us": max })
            }).collect::<Value>(),
            "bytes_per_s": self.bytes_per_s(&self.oncewire),
            "control": self.controls.last().map(|control| control.measured.to_json()),
            "spinning_control": spinning.map(|control| control.measured.to_json()),
            "disk_control_bytes_per_s": self.disk_bytes_per_s,
            "disk_control_sync_us": self.sync_time.map(|time| time.as_secs_f64() * 1e6),
            "release": if self.plan.eager { "eager" } else { "synced" },
        });
        if let Some(SetFigures { members, counts_synced, failover }) = self.set {
            object["replicas"] = members.into();
            object["synced"] = counts_synced.into();
            object["failover_ms"] = json!(failover.map(|pause| pause.as_secs_f64() * 1e3));
        }
        for part in [self.oncewire.to_json(), json!(self.oncewire.tally.faults)] {
            part.as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| object[key] = value.clone());
        }
        object
    }

    fn row(
        &self,
        f: &mut fmt::Formatter<'_>,
        label: &str,
        value: impl Fn(&Measured) -> f64,
    ) -> fmt::Result {
        write!(f, "{label:<22}{:>14}", number(value(&self.oncewire)))?;
        for control in self.controls.iter().map(|control| value(&control.measured)) {
            let ratio = format!("{:.2}×", value(&self.oncewire) / control);
            write!(f, "{:>22}{:>10}", number(control), if control > 0.0 { &ratio } else { "" })?;
        }
        writeln!(f)
    }
}

fn number(value: f64) -> String {
    if value < 1000.0 { format!("{value:.1}") } else { HumanCount(value as u64).to_string() }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { size, group, producers, consumers, .. } = self.plan;
        let pace = match self.plan.rate {
            _ if self.plan.ping => "one in flight".into(),
            Some(rate) => format!("{} a second", HumanCount(rate)),
            None => "flat out".into(),
        };
        let ring = match (self.plan.on_disk, self.plan.eager) {
            (true, true) => "eager disk",
            (true, false) => "disk",
            (false, _) => "memory",
        };
        let call = if self.plan.each { "append_each" } else { "append" };
        let commits = match self.plan {
            Plan { low_latency: true, .. } => "low latency",
            Plan { inline: true, .. } => "inline",
            _ => "pooled",
        };
        let link = match self.plan.transport {
            Transport::Tcp if self.plan.tls => ", TLS",
            Transport::Tcp => "",
            Transport::Unix => ", Unix sockets",
            Transport::Shm => ", shared memory",
        };
        let nodes = match self.set {
            Some(SetFigures { members, counts_synced: true, .. }) => {
                format!("{members} members with synced copies")
            }
            Some(SetFigures { members, .. }) => format!("{members} members"),
            None => format!("{producers} to {consumers}"),
        };
        writeln!(
            f,
            "{size} B ops, {group} to an {call}, {pace}; {ring} ring, {commits}, {nodes}{link}\n"
        )?;

        let headings =
            self.controls.iter().map(|it| format!("{:>22}{:>10}", self.control_name(it), "ratio"));
        let heading = String::from_iter(headings);
        writeln!(f, "{:>36}{heading}", "oncewire")?;
        self.row(f, "ops/s", Measured::ops_per_s)?;
        self.row(f, "MB/s", |measured| self.bytes_per_s(measured) / 1e6)?;
        let latency = if self.plan.ping { "round trip" } else { "latency" };
        for (name, quantile) in PERCENTILES {
            self.row(f, &format!("{latency} {}, µs", name.replace("999", "99.9")), |measured| {
                measured.latency_us(quantile)
            })?;
        }
        if let Some(disk) = self.disk_bytes_per_s {
            let ratio = self.bytes_per_s(&self.oncewire) / consumers as f64 / disk;
            writeln!(
                f,
                "\nA plain write and fdatasync loop reaches {} MB/s here, so the rings reach {ratio:.2}× that.",
                number(disk / 1e6)
            )?;
        }
        if let Some(time) = self.sync_time {
            writeln!(f, "\nA write and fdatasync of 4 KiB takes {time:.0?} here.")?;
        }
        if let Some(pause) = self.set.and_then(|set| set.failover) {
            writeln!(
                f,
                "\nThe longest pause in releases, as another member took over, was {pause:.1?}."
            )?;
        }
        let Faults { lost, duplicated, reordered, corrupt } = self.oncewire.tally.faults;
        let ops = HumanCount(self.oncewire.tally.ops);
        writeln!(
            f,
            "\n{ops} ops verified: {lost} lost, {duplicated} duplicated, {reordered} reordered, {corrupt} corrupt"
        )?;
        if self.plan.rate.is_some() && !self.was_stopped && !self.kept_up() {
            writeln!(f, "The link did not keep up with this rate.")?;
        }
        if !self.plan.ping && self.plan.rate.is_none() {
            writeln!(
                f,
                "Flat out, latency is time spent in full queues. For the link's own, use --ping or --rate."
            )?;
        }
        self.hindrances().iter().try_for_each(|hindrance| writeln!(f, "{hindrance}"))
    }
}
