//! Why delivery of a producer does not go on for now.

use std::fmt;

use super::{fields, tagged};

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

fields!(Stall { cause, detail });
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
        Self { cause, detail: detail.into() }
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
    pub const ALL: &[Self] = &[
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
