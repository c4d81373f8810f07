//! What a seed makes: one origin, its relays and its consumers, each on a node of its own.

use std::ops::Range;

use fastrand::Rng;

use crate::OnFork;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Synced,
    Eager,
    /// To the first so many relays.
    Replicated(usize),
}

/// What an operator does to the history, besides the faults that every schedule has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upheaval {
    None,
    Abandon,
    Restore,
    Clone,
    Promote,
}

#[derive(Debug)]
pub struct Plan {
    pub mode: Mode,
    pub upheaval: Upheaval,
    /// The origin is node 0, and the last node is kept for a clone.
    pub nodes: usize,
    pub relays: Range<usize>,
    pub consumers: Range<usize>,
    /// Who dials whom.
    pub links: Vec<(usize, usize)>,
    /// For each node.
    pub policies: Vec<OnFork>,
    pub windows: Vec<usize>,
    /// A filter that passes every op of these schedules, but makes the holder wait for its sync.
    pub is_filtered: Vec<bool>,
    /// Whether only the origin ever crashes or loses power.
    pub spares_others: bool,
    pub ring_len: u64,
    /// In a thousand steps, how many are faults.
    pub fault_rate: u32,
}

impl Plan {
    pub fn new(rng: &mut Rng) -> Self {
        let upheavals = [
            Upheaval::None,
            Upheaval::None,
            Upheaval::Abandon,
            Upheaval::Restore,
            Upheaval::Clone,
            Upheaval::Promote,
            Upheaval::Promote,
        ];
        let upheaval = upheavals[rng.usize(..upheavals.len())];
        let relays = 1..1 + rng.usize(usize::from(upheaval == Upheaval::Promote)..=2);
        let consumers = relays.end..relays.end + rng.usize(1..=3);
        let nodes = consumers.end + 1;
        let mode = match rng.u8(..5) {
            0 => Mode::Synced,
            1 | 2 if !relays.is_empty() => Mode::Replicated(rng.usize(1..=relays.len())),
            _ => Mode::Eager,
        };
        let mut links = Vec::from_iter(
            relays.clone().flat_map(|relay| (0..relay).map(move |other| (relay, other))),
        );
        for consumer in consumers.clone() {
            let is_behind_relays =
                !relays.is_empty() && !matches!(mode, Mode::Replicated(_)) && rng.u8(..3) == 0;
            links.extend(
                (usize::from(is_behind_relays)..relays.end).map(|holder| (consumer, holder)),
            );
        }
        if upheaval == Upheaval::Clone {
            links.extend(
                (1..consumers.end).filter(|_| rng.u8(..4) > 0).map(|other| (nodes - 1, other)),
            );
        }
        Self {
            mode,
            upheaval,
            nodes,
            relays,
            consumers,
            links,
            policies: (0..nodes)
                .map(|_| [OnFork::Halt, OnFork::RollBack, OnFork::Continue][rng.usize(..3)])
                .collect(),
            windows: (0..nodes).map(|_| [1, 20_000, 1 << 20, 1 << 20][rng.usize(..4)]).collect(),
            is_filtered: (0..nodes).map(|_| rng.u8(..6) == 0).collect(),
            spares_others: rng.bool(),
            ring_len: [4096, 8192, 65_536][rng.usize(..3)],
            fault_rate: [5, 15, 40][rng.usize(..3)],
        }
    }

    pub fn name(&self, node: usize) -> String {
        format!("{}{node}", if self.consumers.contains(&node) { 'c' } else { 'r' })
    }

    pub fn standbys(&self) -> Range<usize> {
        if let Mode::Replicated(count) = self.mode { 1..1 + count } else { 0..0 }
    }

    /// The consumers and relays that are linked with a holder.
    pub fn readers(&self, holder: usize) -> impl Iterator<Item = usize> {
        (1..self.consumers.end).filter(move |&other| {
            self.links.contains(&(other, holder)) || self.links.contains(&(holder, other))
        })
    }
}
