//! What each round has measured, and the tables of that.

use std::collections::BTreeMap;
use std::fmt;

use crate::results::spread;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Row {
    Memory,
    Disk,
    Jetstream,
    Streams,
    Synced,
    Quorum,
    Etcd,
}

impl Row {
    pub const ALL: [Self; 7] = [
        Self::Memory,
        Self::Disk,
        Self::Jetstream,
        Self::Streams,
        Self::Synced,
        Self::Quorum,
        Self::Etcd,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "oncewire, rings in memory",
            Self::Disk => "oncewire, rings on disk",
            Self::Jetstream => "NATS JetStream",
            Self::Streams => "RabbitMQ streams",
            Self::Synced => "oncewire, synced copies",
            Self::Quorum => "RabbitMQ quorum queues",
            Self::Etcd => "etcd",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    /// Ops a second, of so many bytes.
    Rate(usize),
    /// The same from one producer to two consumers.
    FanOut(usize),
    /// The median in µs, with one op in flight.
    Latency,
    /// The same for bare TCP, with one sync added if the copies are synced.
    BareLatency,
    /// The same two if all sleep at once, where by default they spin briefly.
    BlockingLatency,
    BareBlockingLatency,
    /// The longest pause in ms. It is infinite if the measurement ended first.
    Killed,
    KilledWithFullRing,
    Frozen,
    HandedOver,
}

pub const SIZES: [usize; 2] = [64, 1 << 10];

pub type Measured = Vec<(Measure, f64)>;
type Round = BTreeMap<(Row, Measure), f64>;

#[derive(Default)]
pub struct Figures(Vec<Round>);

impl Figures {
    pub fn begin_round(&mut self) {
        self.0.push(Round::new());
    }

    pub fn add(&mut self, row: Row, measured: Measured) {
        let round = self.0.last_mut().expect("a round has begun");
        round.extend(measured.into_iter().map(|(measure, value)| ((row, measure), value)));
    }

    fn median(&self, key: (Row, Measure)) -> Option<f64> {
        spread(self.0.iter().filter_map(|round| round.get(&key).copied()))
            .map(|[_, median, _]| median)
    }

    /// A line with the median of the rounds' own ratios, and their range.
    fn ratio(
        &self,
        name: &str,
        ours: (Row, Measure),
        theirs: (Row, Measure),
        target: &str,
    ) -> String {
        let ratios = self.0.iter().map(|round| round[&ours] / round[&theirs]);
        let [least, median, most] = spread(ratios).expect("there is a round");
        format!("| {name} | {median:.3} | {least:.3} to {most:.3} | {target} |\n")
    }

    /// The same against whichever peer has the best median.
    fn against_peers(
        &self,
        what: &str,
        (row, measure): (Row, Measure),
        peers: [Row; 2],
        target: &str,
    ) -> String {
        let [first, second] = peers.map(|peer| self.median((peer, measure)));
        let best = peers[usize::from((first < second) != (measure == Measure::Latency))];
        let name = format!("{what}, {}, against {}", row.name(), best.name());
        self.ratio(&name, (row, measure), (best, measure), target)
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Measure::{
            BareBlockingLatency, BareLatency, BlockingLatency, FanOut, Frozen, HandedOver, Killed,
            KilledWithFullRing, Latency, Rate,
        };
        let columns = [
            ("64 B, ops/s", Rate(SIZES[0])),
            ("1 KiB, ops/s", Rate(SIZES[1])),
            ("p50, µs", Latency),
            ("leader killed, ms", Killed),
            ("the same with a full ring of 1 GiB", KilledWithFullRing),
            ("frozen, ms", Frozen),
            ("handover, ms", HandedOver),
        ];
        writeln!(f, "| |{}", String::from_iter(columns.map(|(name, _)| format!(" {name} |"))))?;
        writeln!(f, "|{}", " --- |".repeat(columns.len() + 1))?;
        for row in Row::ALL {
            let cells = columns.map(|(_, measure)| match self.median((row, measure)) {
                None => " |".into(),
                Some(f64::INFINITY) => " no takeover in the time |".into(),
                Some(value) => format!(" {value:.*} |", usize::from(value < 100.0)),
            });
            writeln!(f, "| {} |{}", row.name(), String::from_iter(cells))?;
        }

        writeln!(f, "\n| case | ratio | range | target |\n| --- | --- | --- | --- |")?;
        let classes =
            [(Row::Disk, [Row::Jetstream, Row::Streams]), (Row::Synced, [Row::Quorum, Row::Etcd])];
        for size in SIZES {
            let what = format!("rate at {}", crate::case::size_name(size));
            let name = format!("{what}, {}, against a fan-out to two", Row::Memory.name());
            f.write_str(&self.ratio(
                &name,
                (Row::Memory, Rate(size)),
                (Row::Memory, FanOut(size)),
                "≥ 0.8",
            ))?;
            for (row, peers) in classes {
                f.write_str(&self.against_peers(&what, (row, Rate(size)), peers, "≥ 20"))?;
            }
        }
        for (row, control) in
            [(Row::Memory, "bare TCP"), (Row::Disk, "bare TCP"), (Row::Synced, "that and a sync")]
        {
            let name = format!("p50, {}, against {control}", row.name());
            f.write_str(&self.ratio(&name, (row, Latency), (row, BareLatency), "≤ 1.5"))?;
            let (ours, bare) = ((row, BlockingLatency), (row, BareBlockingLatency));
            f.write_str(&self.ratio("the same, with both blocking", ours, bare, "≤ 1.5"))?;
        }
        classes.into_iter().try_for_each(|(row, peers)| {
            f.write_str(&self.against_peers("p50", (row, Latency), peers, "≤ 0.25"))
        })
    }
}
