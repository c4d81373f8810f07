//! Prometheus's text format, and keeping a series in it after its subject has gone.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::status::Histogram;

/// Beyond so many series of subjects that have gone, others are let go.
const MAX_KEPT: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// It is 0 once its subject has gone.
    Gauge,
    /// A gauge that then keeps its last value.
    Position,
    Counter,
    Histogram,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Metric {
    name: &'static str,
    help: &'static str,
    kind: Kind,
}

pub(super) const fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Gauge }
}

pub(super) const fn position(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Position }
}

pub(super) const fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Counter }
}

pub(super) const fn histogram(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, kind: Kind::Histogram }
}

/// Labels, as they stand between the braces.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Labels(String);

impl Labels {
    pub fn with(&self, label: &str, text: &str) -> Self {
        let text = text.replace('\\', r"\\").replace('"', "\\\"").replace(char::is_control, " ");
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{label}=\"{text}\"", self.0))
    }
}

#[derive(Clone)]
enum Sample {
    Number(f64),
    Times(Box<Histogram>),
}

#[derive(Default)]
pub(super) struct Samples(BTreeMap<(Metric, Labels), Sample>);

impl Samples {
    pub fn set(&mut self, metric: Metric, labels: &Labels, value: f64) {
        self.0.insert((metric, labels.clone()), Sample::Number(value));
    }

    pub fn count(&mut self, metric: Metric, labels: &Labels, count: impl Into<u64>) {
        self.set(metric, labels, count.into() as f64);
    }

    pub fn times(&mut self, metric: Metric, labels: &Labels, times: &Histogram) {
        self.0.insert((metric, labels.clone()), Sample::Times(Box::new(times.clone())));
    }

    /// Adds the series of an earlier scrape that this one lacks. A series that vanished would clear
    /// its alerts, and look like no news.
    pub fn keep(&mut self, earlier: Self) {
        let gone = earlier.0.into_iter().filter(|(series, _)| !self.0.contains_key(series));
        for (series, last) in Vec::from_iter(gone.take(MAX_KEPT)) {
            let sample = if series.0.kind == Kind::Gauge { Sample::Number(0.0) } else { last };
            self.0.insert(series, sample);
        }
    }
}

fn number(value: f64) -> String {
    if value == f64::INFINITY { "+Inf".into() } else { value.to_string() }
}

impl Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut last_name = "";
        for ((Metric { name, help, kind }, labels), sample) in &self.0 {
            if std::mem::replace(&mut last_name, name) != *name {
                let kind = match kind {
                    Kind::Gauge | Kind::Position => "gauge",
                    Kind::Counter => "counter",
                    Kind::Histogram => "histogram",
                };
                writeln!(f, "# HELP oncewire_{name} {help}\n# TYPE oncewire_{name} {kind}")?;
            }
            match sample {
                Sample::Number(value) => {
                    writeln!(f, "oncewire_{name}{{{}}} {}", labels.0, number(*value))?
                }
                Sample::Times(times) => {
                    let mut total = 0;
                    for (bound, count) in times.buckets() {
                        let labels = labels.with("le", &number(bound));
                        writeln!(f, "oncewire_{name}_bucket{{{}}} {count}", labels.0)?;
                        total = count;
                    }
                    writeln!(f, "oncewire_{name}_sum{{{}}} {}", labels.0, times.sum_s())?;
                    writeln!(f, "oncewire_{name}_count{{{}}} {total}", labels.0)?;
                }
            }
        }
        Ok(())
    }
}
