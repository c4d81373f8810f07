//! What a test is to do, as both ends know it.

use std::path::Path;
use std::time::Duration;

use oncewire::{KIB, MAX_RECORD, MIB, NodeBuilder, Ring, RingError};
use serde::{Deserialize, Serialize};

use crate::args::{Idle, Load, Release, Transport};
use crate::security::Security;

const MAX_NODES: u64 = 2000;
const MAX_LINKS: u64 = 4000;
/// Bounds the memory that a plan can make the far end take.
const MAX_BYTES_ON_ALL_LINKS: u64 = 256 * MIB;
/// What an append may take besides its payloads: for each op, and for the header with the time.
const OP_OVERHEAD: u64 = 4;
const APPEND_OVERHEAD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// Tells this test's connections from any other's.
    pub token: u64,
    pub size: u64,
    pub duration: Duration,
    pub group: u64,
    #[serde(default)]
    pub each: bool,
    pub rate: Option<u64>,
    pub ping: bool,
    pub inline: bool,
    #[serde(default)]
    pub low_latency: bool,
    pub idle: Option<Idle>,
    #[serde(default)]
    pub transport: Transport,
    pub on_disk: bool,
    pub eager: bool,
    pub producers: u64,
    pub consumers: u64,
    pub control: bool,
    pub tls: bool,
    pub window: Option<u64>,
}

impl Plan {
    pub fn new(args: &Load, size: u64, rate: Option<u64>) -> Self {
        let &Load { seconds, group, window, ping, low_latency, producers, consumers, .. } = args;
        let (token, on_disk, control) = (fastrand::u64(..), args.ring.is_some(), !args.no_control);
        Self {
            token,
            size,
            duration: seconds,
            group,
            each: args.each,
            rate,
            ping,
            inline: args.inline || low_latency,
            low_latency,
            idle: args.idle.or(low_latency.then_some(Idle::Spin)),
            transport: args.addresses.local().map_or(args.transport, |(transport, _)| transport),
            on_disk,
            eager: args.release == Release::Eager,
            producers,
            consumers,
            control,
            tls: args.tls || args.addresses.cert.is_some(),
            window,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let links = self.producers.saturating_mul(self.consumers);
        if self.group == 0 || self.rate == Some(0) || self.duration > Duration::from_secs(86_400) {
            Err("the plan is not one that `load` makes".into())
        } else if self.append_len() > MAX_RECORD as u64 {
            Err(format!(
                "one append of --size times --group is over the limit of {MAX_RECORD} bytes, counting {OP_OVERHEAD} more for each op and {APPEND_OVERHEAD} for its time: lower either"
            ))
        } else if self.producers.max(self.consumers) > MAX_NODES
            || !(1..=MAX_LINKS).contains(&links)
        {
            Err(format!(
                "a test has at most {MAX_NODES} producers or consumers, and {MAX_LINKS} links between them"
            ))
        } else if links * self.append_len() > MAX_BYTES_ON_ALL_LINKS {
            Err("one append on every link may take at most 256 MiB in all: use fewer links or smaller appends".into())
        } else if self.window.is_some_and(|window| {
            !(1..=MAX_BYTES_ON_ALL_LINKS * 4).contains(&window.saturating_mul(links))
        }) {
            Err("--window is from 1 byte to 1 GiB on all links together".into())
        } else if self.ping && self.group > 1 {
            Err("--ping keeps one op in flight, so it takes no --group".into())
        } else {
            Ok(())
        }
    }

    /// The most bytes that one append stores.
    pub fn append_len(&self) -> u64 {
        self.size
            .saturating_add(OP_OVERHEAD)
            .saturating_mul(self.group)
            .saturating_add(APPEND_OVERHEAD)
    }

    /// How long each step of the timeline is.
    pub fn step(&self) -> Duration {
        (self.duration / 500).max(Duration::from_millis(100))
    }

    /// A node of this test can link with no other, so it can never be a real producer's consumer.
    pub fn node(&self, name: &str, security: &Security) -> NodeBuilder {
        self.set_up(security.node(None, name))
    }

    pub fn set_up(&self, node: NodeBuilder) -> NodeBuilder {
        let node = if self.low_latency { node.low_latency() } else { node };
        node.cluster(&format!("load-{:016x}", self.token)).idle(match self.idle {
            None => oncewire::Idle::Adaptive,
            Some(Idle::Block) => oncewire::Idle::Block,
            Some(Idle::Spin) => oncewire::Idle::Spin,
        })
    }

    /// The ways in which the controls wait, in their order. Nodes that choose for themselves get both for a ping.
    pub fn control_idles(&self) -> &'static [Idle] {
        match self.idle {
            Some(Idle::Spin) => &[Idle::Spin],
            None if self.ping => &[Idle::Spin, Idle::Block],
            None | Some(Idle::Block) => &[Idle::Block],
        }
    }

    /// How long a control runs.
    pub fn control_duration(&self) -> Duration {
        self.duration.min(Duration::from_secs(2))
    }

    /// The size of each of `rings` rings. In memory they are small enough to stay in a cache.
    pub fn ring_size(&self, rings: u64) -> u64 {
        let total = if self.on_disk { 64 * MIB } else { 8 * MIB };
        (total / rings).max(256 * KIB).max(4 * self.append_len())
    }

    /// A producer's ring has to hold what is on its way over a long link, and what its consumer has yet to sync.
    pub fn ring_size_for(&self, round_trip: Duration) -> u64 {
        let by_distance =
            (round_trip.as_millis() as u64).saturating_sub(1).min(128) * 2 * MIB / self.producers;
        self.ring_size(self.producers).max(self.window.map_or(by_distance, |window| 3 * window))
    }

    pub fn ring(&self, dir: Option<&Path>, name: &str, size: u64) -> Result<Ring, RingError> {
        let mut ring =
            dir.map_or_else(|| Ring::memory(size), |dir| Ring::open(dir.join(name), size))?;
        ring.set_release(if self.eager {
            oncewire::Release::Eager
        } else {
            oncewire::Release::Synced
        })
        .map(|()| ring)
    }

    /// Every pair of a producer and a consumer.
    pub fn links(&self) -> impl Iterator<Item = (u64, u64)> + use<> {
        let consumers = self.consumers;
        (0..self.producers)
            .flat_map(move |producer| (0..consumers).map(move |consumer| (producer, consumer)))
    }
}

/// A directory below `dir` that goes when the test does.
pub fn scratch(dir: &Path) -> anyhow::Result<tempfile::TempDir> {
    let made = std::fs::create_dir_all(dir)
        .and_then(|()| tempfile::Builder::new().prefix("load-").tempdir_in(dir));
    anyhow::Context::with_context(made, || {
        format!("cannot make a directory for the rings in {dir:?}")
    })
}
