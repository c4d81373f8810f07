//! Why delivery of a producer does not go on for now.

use std::fmt;

use super::{Field, Halt, Malformed, Name, Seq, tagged, take_added};

/// Why a consumer is not getting on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub struct Stall {
    /// The cause.
    pub cause: StallCause,
    /// The particulars and the way out, for people.
    pub detail: String,
    /// The particulars for a program that acts on them.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "Option::is_none"))]
    pub obstacle: Option<Obstacle>,
}

/// What an operator would have to clear, for a [`Stall`] to end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Obstacle {
    /// The consumer has halted.
    Halt(Halt),
    /// The record that ends with this op keeps failing. [`Consumer::skip`](crate::Consumer::skip) passes over it.
    FailingRecord(Seq),
    /// An op waits for this producer. [`Node::retire`](crate::Node::retire) ends the wait.
    Dependency(String),
    /// The producer is as old as some that were retired and forgotten.
    /// [`Node::reinstate`](crate::Node::reinstate) says that it is not one of those.
    MaybeForgotten,
}

/// The kinds of [`Stall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum StallCause {
    /// It has never come, or has closed its link or its subscription.
    DeadConsumer,
    /// The link has fallen silent or cannot be made; or no peer offers the producer.
    DeadLink,
    /// What is sent is slow to arrive.
    SlowLink,
    /// What has arrived is slow to be committed.
    SlowSink,
    /// An op keeps failing in the handler.
    FailingOp,
    /// The sink itself does not work.
    FailingSink,
    /// An op waits for one of another producer.
    MissingDependency,
    /// The application has paused it, or a queue or a relay's copy is full.
    Paused,
    /// The ops wait here for a sync or a standby.
    Unreleased,
    /// It has stopped for good.
    Halted,
    /// A holder turns its subscription away, as one does for want of a right.
    Refused,
}

impl Field for Stall {
    fn put(&self, out: &mut Vec<u8>) {
        self.cause.put(out);
        self.detail.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self::new(StallCause::take(input)?, String::take(input)?))
    }
}

/// An obstacle at the end of a report. A halt is not among them, as that ends the subscription.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReportedObstacle(pub Option<Obstacle>);

impl Field for ReportedObstacle {
    fn put(&self, out: &mut Vec<u8>) {
        match &self.0 {
            None | Some(Obstacle::Halt(_)) => {}
            Some(Obstacle::FailingRecord(last)) => (1u8, *last).put(out),
            Some(Obstacle::Dependency(producer)) => {
                Name::new(producer).into_iter().for_each(|name| (2u8, name).put(out))
            }
            Some(Obstacle::MaybeForgotten) => 3u8.put(out),
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self(match take_added(input)? {
            1u8 => Some(Obstacle::FailingRecord(Seq::take(input)?)),
            2 => Some(Obstacle::Dependency(Name::take(input)?.to_string())),
            3 => Some(Obstacle::MaybeForgotten),
            _ => None,
        }))
    }
}

tagged!(StallCause {
    1 => DeadConsumer {},
    2 => DeadLink {},
    3 => SlowLink {},
    4 => SlowSink {},
    5 => FailingOp {},
    6 => FailingSink {},
    7 => MissingDependency {},
    8 => Paused {},
    9 => Unreleased {},
    10 => Halted {},
    11 => Refused {},
});

impl Stall {
    pub(crate) fn new(cause: StallCause, detail: impl Into<String>) -> Self {
        Self { cause, detail: detail.into(), obstacle: None }
    }

    pub(crate) fn with(self, obstacle: Obstacle) -> Self {
        Self { obstacle: Some(obstacle), ..self }
    }

    pub(crate) fn halted(halt: &Halt) -> Self {
        Self::new(StallCause::Halted, halt.to_string()).with(Obstacle::Halt(halt.clone()))
    }

    pub(crate) fn slow_sink(waiting: u64) -> Self {
        let detail = format!(
            "{waiting} ops have arrived and wait for its handler or its sink: speed that up, or share the work"
        );
        Self::new(StallCause::SlowSink, detail)
    }
}

impl StallCause {
    /// Every cause, so that a metric can have a series for each.
    #[cfg(feature = "admin")]
    pub(crate) const ALL: &[Self] = &[
        Self::DeadConsumer,
        Self::DeadLink,
        Self::SlowLink,
        Self::SlowSink,
        Self::FailingOp,
        Self::FailingSink,
        Self::MissingDependency,
        Self::Paused,
        Self::Unreleased,
        Self::Halted,
        Self::Refused,
    ];

    /// In words, such as `dead consumer`.
    pub fn name(self) -> &'static str {
        match self {
            Self::DeadConsumer => "dead consumer",
            Self::DeadLink => "dead link",
            Self::SlowLink => "slow link",
            Self::SlowSink => "slow sink",
            Self::FailingOp => "failing op",
            Self::FailingSink => "failing sink",
            Self::MissingDependency => "missing dependency",
            Self::Paused => "paused",
            Self::Unreleased => "unreleased",
            Self::Halted => "halted",
            Self::Refused => "refused",
        }
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.cause.name(), self.detail)
    }
}
