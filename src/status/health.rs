//! What the parts of a node note down as it happens, for its status.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Counters, LinkStatus};
use crate::error::LinkError;
use crate::proto::{ConnectionId, Peer};

/// The most peers that are remembered as having gone, to tell a reconnect from a first link.
const MAX_PARTED: usize = 1024;

#[derive(Default)]
pub(crate) struct Health {
    /// The links that are up.
    pub peers: BTreeMap<ConnectionId, Peer>,
    /// Each dialler that has no link, by its number.
    pub unreached: BTreeMap<u32, LinkStatus>,
    pub accept_error: Option<String>,
    pub failing_tasks: BTreeMap<String, String>,
    pub counters: Counters,
    parted: VecDeque<String>,
}

impl Health {
    /// A peer that has left counts as that for as long as its address merely does not answer.
    pub fn note_unreached(&mut self, dial: u32, address: String, error: &LinkError) {
        let had_left = self.unreached.get(&dial).is_some_and(|link| link.has_left);
        let is_absent = match error {
            LinkError::Io(error) => {
                error.raw_os_error() != Some(rustix::io::Errno::MFILE.raw_os_error())
            }
            other => matches!(other, LinkError::Closed | LinkError::Silent(_)),
        };
        let link = LinkStatus {
            address,
            peer: None,
            round_trip_s: None,
            error: Some(error.to_string()),
            has_left: error.is_farewell() || had_left && is_absent,
        };
        self.unreached.insert(dial, link);
    }

    pub fn note_link(&mut self, peer: &str) {
        if let Some(index) = self.parted.iter().position(|parted| parted == peer) {
            self.parted.remove(index);
            self.counters.reconnects += 1;
        }
    }

    pub fn note_parting(&mut self, peer: &str) {
        if self.parted.len() == MAX_PARTED {
            self.parted.pop_front();
        }
        self.parted.push_back(peer.into());
    }
}

/// The bytes that have crossed a node's links.
#[derive(Default)]
pub(crate) struct Traffic {
    pub sent: ByteCount,
    pub received: ByteCount,
}

/// Only the loop adds to it, so that needs no locked instruction.
#[derive(Default)]
pub(crate) struct ByteCount(AtomicU64);

impl ByteCount {
    pub fn add(&self, bytes: usize) {
        self.0.store(self.get() + bytes as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
