//! All that a node tells an operator: its status, its queues, and the verdict.

use std::collections::BTreeSet;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::node::handle::Node;
use crate::status::queue::QueueStatus;
use crate::status::{Obstacle, Status};

/// What the command adds to the library's answers.
pub trait Extension: Send + Sync {
    /// Changes a report before it leaves.
    fn amend(&self, _report: &mut Report) {}

    /// Answers a request of the command's own, which only a local caller can make.
    fn answer_local(&self, _request: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// Records what an operator has done, or should know.
    fn log(&self, line: &str) {
        tracing::warn!("{line}");
    }
}

pub(super) struct NoExtension;

impl Extension for NoExtension {}

/// A node's answer to an operator.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// What [`Node::status`] gives.
    #[serde(flatten)]
    pub status: Status,
    /// The job queues that it runs.
    #[serde(default)]
    pub queues: Vec<QueueStatus>,
    /// Those of the status, and then any others. A healthy node has none.
    #[serde(default)]
    pub problems: Vec<String>,
    /// The producers that a consumer holds back until they are reinstated.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub held_back: BTreeSet<String>,
    /// Whether its texts have yet to be told which commands mend what they describe.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_advice: bool,
}

impl Report {
    pub(super) fn of(node: &Node, extension: &dyn Extension) -> Self {
        let status = node.status();
        let mut problems = status.problems();
        let queues = node.state().queues.measure(&mut problems);
        let held_back = status.consumers.iter().filter(|one| {
            one.stall.as_ref().is_some_and(|stall| stall.obstacle == Some(Obstacle::MaybeForgotten))
        });
        let held_back = held_back.map(|one| one.producer.clone()).collect();
        let mut report = Self { queues, status, problems, held_back, lacks_advice: true };
        extension.amend(&mut report);
        report
    }
}

impl Deref for Report {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.status
    }
}
