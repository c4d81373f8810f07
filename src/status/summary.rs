//! A node's status as a whole, and the verdict on it.

use super::parts::{
    ConsumerStatus, Counters, EventStatus, LinkStatus, ProducerStatus, SinkStatus, SourceStatus,
};
use crate::proto::ReplicaStatus;
use crate::wire::Stall;

/// What [`Node::status`](crate::Node::status) finds. With the feature `serde` it can be serialised.
///
/// Positions are seqs, and times are in seconds.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Status {
    /// The node's name.
    pub node: String,
    /// The links that are up, and then the addresses that are dialled in vain.
    pub links: Vec<LinkStatus>,
    /// Its producers, and its relays' copies.
    pub producers: Vec<ProducerStatus>,
    /// Each producer that each of its consumers has met.
    pub consumers: Vec<ConsumerStatus>,
    /// The latest 32 events, oldest first.
    pub events: Vec<EventStatus>,
    /// Its sources, whether or not they are served from here now.
    #[cfg_attr(feature = "serde", serde(default))]
    pub sources: Vec<SourceStatus>,
    /// Each of its consumers and relays as a whole.
    #[cfg_attr(feature = "serde", serde(default))]
    pub sinks: Vec<SinkStatus>,
    /// The producers that have been [retired](crate::Node::retire) here.
    #[cfg_attr(feature = "serde", serde(default))]
    pub retired: Vec<String>,
    /// The name and the failure of each task whose steps keep failing.
    #[cfg_attr(feature = "serde", serde(default))]
    pub failing_tasks: Vec<(String, String)>,
    /// Why it cannot accept links, such as that descriptors have run out.
    #[cfg_attr(feature = "serde", serde(default))]
    pub accept_error: Option<String>,
    /// How long its certificate stays valid. It is below 0 once that has expired.
    #[cfg_attr(feature = "serde", serde(default))]
    pub certificate_left_s: Option<f64>,
    /// The same for the authority that issued it, if that is among those which it trusts.
    #[cfg_attr(feature = "serde", serde(default))]
    pub authority_left_s: Option<f64>,
    /// What has happened since it started.
    #[cfg_attr(feature = "serde", serde(default))]
    pub counters: Counters,
    /// The replica sets of which it is a member.
    #[cfg_attr(feature = "serde", serde(default))]
    pub replicas: Vec<ReplicaStatus>,
}

impl Status {
    /// A line for each thing that is wrong now, with its way out. A healthy node has none.
    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(error) = &self.accept_error {
            lines.push(format!(
                "no link can be accepted: {error}. If descriptors have run out, raise the limit (ulimit -n, LimitNOFILE)"
            ));
        }
        for (what, left_s) in [
            ("this node's certificate", self.certificate_left_s),
            ("the authority of this node's certificate", self.authority_left_s),
        ] {
            if left_s.is_some_and(|left_s| left_s < 0.0) {
                lines.push(format!("{what} has expired, so no new link can be made: renew it"));
            }
        }
        for link in self.links.iter().filter(|link| link.peer.is_none() && !link.has_left) {
            let error = link.error.as_deref().unwrap_or_default();
            lines.push(format!("dead link to {}: {error}", link.address));
        }
        lines.extend(self.failing_tasks.iter().map(|(task, reason)| format!("{task}: {reason}")));
        for ReplicaStatus { producer, problems, .. } in &self.replicas {
            lines.extend(
                problems.iter().map(|problem| format!("replica set {producer:?}: {problem}")),
            );
        }
        self.add_source_problems(&mut lines);
        self.add_producer_problems(&mut lines);
        self.add_consumer_problems(&mut lines);
        lines
    }

    fn add_source_problems(&self, lines: &mut Vec<String>) {
        for source in &self.sources {
            if let Some(fault) = &source.fault {
                lines.push(format!("producer {:?} sends nothing new: {fault}", source.name));
            }
            for (producer, rows) in &source.backlog.unserved {
                let line = format!(
                    "nobody serves producer {producer:?}, whose rows wait in the outbox: run a sender for it, or correct the name"
                );
                if *rows > 0 && !lines.contains(&line) {
                    lines.push(line);
                }
            }
        }
    }

    fn add_producer_problems(&self, lines: &mut Vec<String>) {
        for producer in &self.producers {
            let name = &producer.name;
            if let Some(reason) = &producer.stopped {
                lines.push(format!("producer {name:?} has stopped: {reason}"));
            }
            if let Some(reason) = &producer.input_stall {
                lines.push(format!("producer {name:?}: {reason}"));
            }
            let is_elsewhere =
                self.sources.iter().any(|source| source.name == *name && !source.is_served);
            if producer.consumers.is_empty() && producer.appended > 0 && !is_elsewhere {
                lines.push(format!(
                    "producer {name:?} has no consumer yet, and keeps its ops for the first"
                ));
            }
        }
    }

    fn add_consumer_problems(&self, lines: &mut Vec<String>) {
        let registered = self.producers.iter().flat_map(|producer| &producer.consumers);
        // A consumer of the node's own producer is in both lists.
        let mut seen = std::collections::BTreeSet::new();
        for ConsumerStatus { consumer, producer, stall, .. } in
            self.consumers.iter().chain(registered)
        {
            if let Some(Stall { cause, detail, .. }) = stall {
                let line =
                    format!("{}: consumer {consumer:?} of {producer:?}: {detail}", cause.name());
                if seen.insert(line.clone()) {
                    lines.push(line);
                }
            }
        }
        for sink in &self.sinks {
            let is_shown =
                |one: &ConsumerStatus| one.consumer == sink.consumer && one.stall.is_some();
            if let Some(Stall { cause, detail, .. }) = &sink.stall
                && !self.consumers.iter().any(is_shown)
            {
                lines.push(format!("{}: consumer {:?}: {detail}", cause.name(), sink.consumer));
            }
        }
    }
}
