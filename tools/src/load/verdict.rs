//! Holds the results against the thresholds, and records what a reader needs to trust the verdict.

use std::time::{Duration, SystemTime};

use indicatif::HumanCount;
use serde_json::{Value, json};

use super::report::Report;
use super::verify::Faults;
use crate::args::Load;
use crate::units;

/// The outcome of a whole `load` command.
pub struct Verdict<'a> {
    args: &'a Load,
    pub began: SystemTime,
    peer: Option<String>,
    misses: Vec<String>,
    was_stopped: bool,
    /// The highest rate that a search found, for each size.
    found: Vec<(u64, Option<u64>)>,
}

fn latency_bounds(args: &Load) -> impl Iterator<Item = (&'static str, f64, Duration)> {
    [("p50", 0.5, args.max_p50), ("p99", 0.99, args.max_p99), ("p999", 0.999, args.max_p999)]
        .into_iter()
        .filter_map(|(name, quantile, most)| Some((name, quantile, most?)))
}

pub fn latency_misses(args: &Load, report: &Report) -> Vec<String> {
    let miss = |(name, quantile, most): (_, _, Duration)| {
        let measured = report.oncewire.latency_us(quantile);
        if report.oncewire.tally.latency.0.is_empty() {
            return Some(format!("no latency was measured to hold against --max-{name}"));
        }
        (measured > most.as_secs_f64() * 1e6)
            .then(|| format!("a latency of {measured:.1} µs is above the --max-{name} of {most:?}"))
    };
    latency_bounds(args).filter_map(miss).collect()
}

impl<'a> Verdict<'a> {
    pub fn new(args: &'a Load) -> Self {
        let began = SystemTime::now();
        Self { args, began, peer: None, misses: Vec::new(), was_stopped: false, found: Vec::new() }
    }

    /// A test of a search may miss the thresholds, but no test may damage an op.
    pub fn judge(&mut self, report: &Report) {
        self.peer = report.peer.clone().or(self.peer.take());
        self.was_stopped |= report.was_stopped;
        let mut misses = Vec::new();
        if report.oncewire.tally.faults != Faults::default() {
            misses.push("ops did not arrive as they were sent".into());
        }
        if !self.args.find_rate && !report.oncewire.elapsed.is_zero() {
            misses.extend(self.rate_miss(report.carried_rate()));
            misses.extend(latency_misses(self.args, report));
        }
        self.misses.extend(misses.iter().map(|miss| format!("{}: {miss}", report.label())));
    }

    pub fn judge_search(&mut self, size: u64, highest: Option<u64>) {
        self.found.push((size, highest));
        let miss = match highest {
            _ if self.was_stopped => None,
            Some(rate) => self.rate_miss(rate as f64 * self.args.consumers as f64),
            None => Some("no rate is carried within the bounds".into()),
        };
        self.misses.extend(miss.map(|miss| format!("{size} B: {miss}")));
    }

    fn rate_miss(&self, rate: f64) -> Option<String> {
        let least = self.args.min_rate.filter(|&least| rate < least as f64)?;
        Some(format!("{:.0} ops/s is below the --min-rate of {least}", rate.floor()))
    }

    pub fn note_stop(&mut self) {
        self.was_stopped = true;
    }

    pub fn word(&self) -> &'static str {
        match (self.misses.is_empty(), self.was_stopped) {
            (false, _) => "fail",
            (true, true) => "stopped",
            (true, false) => "pass",
        }
    }

    /// Each reason for the command to fail. A stop is one only if a verdict was asked for.
    pub fn failures(&self) -> Vec<String> {
        let stop = (self.was_stopped && self.args.is_gate())
            .then(|| "it was stopped before its tests were over, so nothing has passed".into());
        self.misses.iter().cloned().chain(stop).collect()
    }

    pub fn findings(&self) -> impl Iterator<Item = String> {
        self.found.iter().filter_map(|&(size, rate)| {
            Some(format!(
                "{size} B: the highest rate within the bounds is {} ops/s",
                HumanCount(rate?)
            ))
        })
    }

    pub fn thresholds(&self) -> String {
        let rate = self.args.min_rate.map(|least| format!("at least {} ops/s", HumanCount(least)));
        let latencies =
            latency_bounds(self.args).map(|(name, _, most)| format!("{name} at most {most:?}"));
        let intact = "every op once, in order and unchanged".to_owned();
        Vec::from_iter(rate.into_iter().chain(latencies).chain([intact])).join("; ")
    }

    /// What was tested, when and by what.
    pub fn circumstances(&self) -> [(&'static str, String); 4] {
        let words =
            Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
        let command = shlex::try_join(words.iter().map(String::as_str));
        [
            ("peer", self.peer.clone().unwrap_or("none".into())),
            ("date", units::date(self.began)),
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("command", command.expect("an argument holds no NUL")),
        ]
    }

    /// Adds its members to an object.
    pub fn add_to(&self, object: &mut Value) {
        object["verdict"] = self.word().into();
        object["misses"] = json!(self.misses);
        object["thresholds"] = json!({ "min_rate": self.args.min_rate });
        for (name, _, most) in latency_bounds(self.args) {
            object["thresholds"][format!("max_{name}_us")] = (most.as_nanos() as f64 / 1e3).into();
        }
        for (name, text) in self.circumstances() {
            object[name] = text.into();
        }
        if self.args.find_rate {
            let each = self.found.iter().map(|(size, rate)| json!({ "size": size, "rate": rate }));
            object["found"] = each.collect();
            object["found_rate"] = json!(self.found.iter().map(|&(_, rate)| rate).min().flatten());
        }
    }
}
