//! What two nodes say to each other first, and whether they may then be linked.
//!
//! A dialler says hello first, and an acceptor answers only once it has accepted that, so a
//! refused dialler never sees the link come up.

use std::time::Duration;

use crate::error::LinkError;
use crate::wire::{Hello, Name, REPLICA_FEATURE};

/// The only version of the protocol that this release speaks.
const VERSION: u16 = 1;

/// What a node says of itself on every link.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub cluster: Name,
    pub node: Name,
    pub instance: u64,
    pub timeout: Duration,
}

impl Identity {
    pub fn hello(&self, dial: u32) -> Hello {
        Hello {
            min_version: VERSION,
            max_version: VERSION,
            features: REPLICA_FEATURE,
            cluster: self.cluster.clone(),
            node: self.node.clone(),
            instance: self.instance,
            dial,
            timeout_ms: self.timeout.as_millis().try_into().unwrap_or(u32::MAX),
        }
    }

    /// The reason in the goodbye of a node that shuts down in good order.
    pub fn farewell(&self) -> String {
        format!("node {:?} {}", self.node, LinkError::FAREWELL)
    }

    /// Says, in words that make sense at both ends, why a peer cannot be linked with.
    pub fn check_peer(&self, peer: &Hello) -> Result<(), String> {
        let (us, them) = (&self.node, &peer.node);
        if !(peer.min_version..=peer.max_version).contains(&VERSION) {
            return Err(format!(
                "node {us:?} speaks protocol version {VERSION}, and node {them:?} versions {} to {}: upgrade the older one",
                peer.min_version, peer.max_version
            ));
        }
        if peer.cluster != self.cluster {
            return Err(format!(
                "node {us:?} is in cluster {:?}, and node {them:?} in cluster {:?}: check the address, or give both one cluster name",
                self.cluster, peer.cluster
            ));
        }
        if peer.instance == self.instance {
            return Err(format!("node {us:?} has dialled itself: check the address"));
        }
        if us == them {
            return Err(format!("both ends are called {us:?}: give each node its own name"));
        }
        Ok(())
    }
}
