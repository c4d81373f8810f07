//! The ratios that oncewire aims for. Each is the median of the rounds' own ratios.

use std::fmt::{self, Write};

use super::{Figure, LATENCIES, RATE, short};
use crate::case::{Case, SIZES};
use crate::contender::Contender::{self, *};
use crate::results::{Results, spread};

#[derive(Clone, Copy)]
enum Goal {
    AtLeast(f64),
    AtMost(f64),
}
use Goal::{AtLeast, AtMost};

const SMALL: (&str, Case, Figure) = ("64 B", Case::one_to_one(SIZES[0]), RATE);
const MEDIUM: (&str, Case, Figure) = ("1 KiB", Case::one_to_one(SIZES[1]), RATE);
const LARGE: (&str, Case, Figure) = ("64 KiB", Case::one_to_one(SIZES[2]), RATE);
const P50: (&str, Case, Figure) = ("round trip p50", Case::RoundTrip, LATENCIES[0].1);
const P99: (&str, Case, Figure) = ("round trip p99", Case::RoundTrip, LATENCIES[2].1);
const PACED: (&str, Case, Figure) =
    ("open loop at 10%, p50", Case::Paced { percent: 10 }, LATENCIES[0].1);
const JOBS: (&str, Case, Figure) = ("jobs", Case::Jobs, RATE);
const AERONS: &[Contender] = &[Aeron, AeronInvoker, AeronSpinning];
const SINGLY: &[Contender] = &[Oncewire, OncewireThread, OncewireInline, OncewireLowLatency];

/// What is measured, of the best of whom, and against the best of whom.
type Target = ((&'static str, Case, Figure), &'static [Contender], &'static [Contender], Goal);

const TARGETS: &[Target] = &[
    (SMALL, SINGLY, &[Tcp], AtLeast(0.7)),
    (SMALL, SINGLY, AERONS, AtLeast(1.2)),
    (SMALL, &[OncewireShm], &[AeronIpc], AtLeast(1.0)),
    (SMALL, &[OncewireEach], &[Tcp], AtLeast(0.7)),
    (SMALL, &[OncewireEach], AERONS, AtLeast(1.2)),
    (SMALL, &[OncewireShmEach], &[AeronIpc], AtLeast(1.0)),
    (SMALL, SINGLY, &[Zeromq], AtLeast(8.0)),
    (SMALL, &[OncewirePython], &[Pyzmq], AtLeast(1.0)),
    (SMALL, &[OncewirePython], &[Pika], AtLeast(10.0)),
    (SMALL, &[OncewireGroups], &[Tcp], AtLeast(0.95)),
    (MEDIUM, SINGLY, &[Tcp], AtLeast(0.95)),
    (LARGE, SINGLY, &[Tcp], AtLeast(0.95)),
    (SMALL, &[OncewireSynced], &[RabbitmqPersistent], AtLeast(100.0)),
    (SMALL, &[OncewireSynced], &[NatsJetstream], AtLeast(50.0)),
    (MEDIUM, &[OncewireSynced], &[Disk], AtLeast(0.8)),
    (P50, &[OncewireBlocking], &[Tcp], AtMost(1.1)),
    (P99, &[OncewireBlocking], &[Tcp], AtMost(1.1)),
    (P50, &[OncewireLowLatency], &[TcpSpinning], AtMost(1.25)),
    (P99, &[OncewireLowLatency], &[TcpSpinning], AtMost(1.5)),
    (P50, &[OncewireLowLatency], AERONS, AtMost(1.0)),
    (P99, &[OncewireLowLatency], AERONS, AtMost(1.0)),
    (P50, &[OncewireShm], &[TcpSpinning], AtMost(0.25)),
    (P50, &[OncewireShm], &[AeronIpc], AtMost(1.25)),
    (PACED, SINGLY, AERONS, AtMost(1.25)),
    (P50, &[OncewirePoolBlocking], &[Tcp], AtMost(2.0)),
    (P50, &[Oncewire], &[Zeromq], AtMost(1.0)),
    (P50, &[OncewireSynced, OncewireSyncedLowLatency], &[RabbitmqQuorum], AtMost(0.33)),
    (JOBS, &[OncewireJobs], &[Beanstalkd], AtLeast(30.0)),
    (JOBS, &[OncewireJobs], &[RabbitmqPersistent], AtLeast(15.0)),
];

/// The rows of the targets for which both sides were run.
pub fn rows(results: &Results) -> Result<String, fmt::Error> {
    let mut rows = String::new();
    for &((what, case, figure), ours, rivals, goal) in TARGETS {
        let (sign, bound, better) = match goal {
            AtLeast(bound) => ('≥', bound, 1.0),
            AtMost(bound) => ('≤', bound, -1.0),
        };
        let best = |side: &[Contender]| {
            let medians = side
                .iter()
                .filter_map(|&one| Some((one, results.median(one, case, figure)? * better)));
            medians.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(one, _)| one)
        };
        let (Some(ours), Some(rival)) = (best(ours), best(rivals)) else { continue };
        let theirs = results.by_round(rival, case, figure);
        let ratios = results.by_round(ours, case, figure).into_iter();
        let ratios = ratios.filter_map(|(round, ours)| Some(ours / theirs.get(&round)?));
        let Some(ratios) = spread(ratios) else { continue };
        let verdict = if (ratios[1] - bound) * better >= 0.0 { "met" } else { "**missed**" };
        let [least, median, most] = ratios.map(short);
        writeln!(
            rows,
            "| {what} | {ours} | {rival} | {median} | {least} to {most} | {sign} {bound} | {verdict} |"
        )?;
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Outcome, Run};
    use crate::trial::Figures;

    #[test]
    fn a_ratio_pairs_rounds_and_is_against_the_best_rival_that_ran() {
        let run = |(round, contender, per_second)| {
            let outcome = Outcome::Done(Figures { per_second, ..Figures::default() });
            Run { round, contender, case: SMALL.1, outcome }
        };
        let runs = [
            (0, OncewireInline, 30.0),
            (0, Aeron, 5.0),
            (0, AeronInvoker, 20.0),
            (1, OncewireInline, 900.0),
        ];
        let results = Results {
            machine: String::new(),
            overrides: Vec::new(),
            seconds: 1.0,
            peers: Default::default(),
            runs: runs.map(run).into(),
        };
        let row =
            "| 64 B | oncewire, inline | Aeron, invoker | 1.50 | 1.50 to 1.50 | ≥ 1.2 | met |\n";
        assert_eq!(rows(&results).unwrap(), row);
    }
}
