//! `oncewire load` as a whole: a test for each size and rate, the files that it writes, and its verdict.

use std::io::{self, Write};

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::plan::Plan;
use super::report::Report;
use super::search::Search;
use super::verdict::{Verdict, latency_misses};
use super::{near, page, set};
use crate::args::{Load, Release, Usage};
use crate::console::say;
use crate::inspect::written;
use crate::signals;

struct Sweep<'a> {
    args: &'a Load,
    reports: Vec<Report>,
    verdict: Verdict<'a>,
}

pub fn run(args: &Load) -> anyhow::Result<()> {
    let rates = if args.rate.is_empty() {
        vec![None]
    } else {
        args.rate.iter().copied().map(Some).collect()
    };
    let plans = Vec::from_iter(
        args.size
            .iter()
            .flat_map(|&size| rates.iter().map(move |&rate| Plan::new(args, size, rate))),
    );
    plans.iter().try_for_each(|plan| check(args, plan))?;
    for path in args.report.iter().chain(&args.hdr_log) {
        let dir = std::path::absolute(path)?.with_file_name("");
        ensure!(
            !path.is_dir() && tempfile::tempfile_in(dir).is_ok(),
            "cannot write {path:?}: name a file in a directory that can be written"
        );
    }
    let mut sweep = Sweep { args, reports: Vec::new(), verdict: Verdict::new(args) };
    for &plan in &plans {
        if signals::should_stop() {
            sweep.verdict.note_stop();
        } else if args.find_rate {
            sweep.search(plan)?;
        } else {
            sweep.test(plan)?;
        }
    }
    sweep.write_results(plans.len() == 1 && !args.find_rate)?;
    let mut failures = sweep.verdict.failures();
    let Some(last) = failures.pop() else { return Ok(()) };
    failures.iter().for_each(say);
    bail!(last)
}

impl Sweep<'_> {
    fn print(&self, text: impl std::fmt::Display) -> anyhow::Result<()> {
        if self.args.json { Ok(()) } else { written(write!(io::stdout(), "{text}")) }
    }

    fn test(&mut self, plan: Plan) -> anyhow::Result<&Report> {
        let report = match self.args.set.replicas {
            Some(members) => set::test(self.args, plan, members)?,
            None => near::test(self.args, plan)?,
        };
        if !self.args.find_rate && !report.oncewire.elapsed.is_zero() {
            self.print(format_args!(
                "{}{report}",
                if self.reports.is_empty() { "" } else { "\n\n" }
            ))?;
        }
        self.verdict.judge(&report);
        Ok(self.reports.push_mut(report))
    }

    /// A run flat out gives the search its ceiling. No test of a search has a control.
    fn search(&mut self, flat_out: Plan) -> anyhow::Result<()> {
        let (args, size) = (self.args, flat_out.size);
        let ceiling =
            self.test(Plan { control: false, ..flat_out })?.carried_rate() as u64 / args.consumers;
        self.print(format_args!("{size} B flat out: {} ops/s\n", indicatif::HumanCount(ceiling)))?;
        let mut search = Search::below(ceiling);
        while let Some(rate) = search.next() {
            if signals::should_stop() {
                self.verdict.note_stop();
                break;
            }
            let report = self.test(Plan { control: false, ..Plan::new(args, size, Some(rate)) })?;
            if report.was_stopped {
                break;
            }
            let mut misses = latency_misses(args, report);
            misses.extend((!report.kept_up()).then(|| "the link did not keep up".into()));
            search.note(rate, misses.is_empty());
            let outcome = match &misses[..] {
                [] => format!("carried, with a p99 of {:.1} µs", report.oncewire.latency_us(0.99)),
                misses => misses.join("; "),
            };
            let label = report.label();
            self.print(format_args!("{label}: {outcome}\n"))?;
        }
        self.verdict.judge_search(size, search.highest());
        Ok(())
    }

    /// The JSON of a single test is not wrapped in a list.
    fn write_results(&mut self, is_single: bool) -> anyhow::Result<()> {
        let args = self.args;
        if args.json {
            let mut runs = Vec::from_iter(self.reports.iter().map(Report::to_json));
            let mut object = runs.pop_if(|_| is_single).unwrap_or_else(|| json!({ "runs": runs }));
            self.verdict.add_to(&mut object);
            written(writeln!(io::stdout(), "{object}"))?;
        }
        self.verdict.findings().try_for_each(|line| self.print(format_args!("\n{line}\n")))?;
        if args.is_gate() {
            self.print(format_args!(
                "\nVerdict: {} ({})\n",
                self.verdict.word(),
                self.verdict.thresholds()
            ))?;
        }
        self.reports.retain(|report| !report.oncewire.elapsed.is_zero());
        let save = |path, bytes: &[u8]| {
            std::fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"))
        };
        if let Some(path) = &args.report {
            save(path, page::html(&self.reports, &self.verdict)?.as_bytes())?;
        }
        if let Some(path) = &args.hdr_log {
            save(path, &page::histogram_log(&self.reports, self.verdict.began)?)?;
        }
        Ok(())
    }
}

fn check(args: &Load, plan: &Plan) -> Result<(), Usage> {
    let least = if args.set.replicas.is_some() {
        set::least_ring_size(plan)
    } else {
        2 * plan.append_len() + 4096
    };
    match plan.check() {
        Err(reason) => Err(Usage(reason)),
        Ok(()) if args.release == Release::Replicated => Err(Usage(
            "`load` runs no standby: use --release synced or eager, or --replicas".into(),
        )),
        Ok(()) if args.ring_size.is_some_and(|size| size < least) => {
            Err(Usage(format!("--ring-size must be at least {least} bytes for these appends")))
        }
        Ok(()) => Ok(()),
    }
}
