//! A job's id, and its text form.

use std::fmt;
use std::str::FromStr;

use crate::{Epoch, Seq};

/// Identifies a job, and stays the same across attempts. Its text form looks like
/// `mail:17@0.1798243200000000`.
///
/// The epoch is part of the id because a seq can be used again, after a ring is recreated or a fork
/// is continued.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct JobId {
    /// The name of the op's producer.
    pub producer: String,
    /// The epoch in which the op was appended.
    pub epoch: Epoch,
    /// The op's sequence number.
    pub seq: Seq,
}

/// A [`JobId`] as a key in the store's tables: producer, epoch term, epoch ordinal and seq.
pub(super) type JobKey<'a> = (&'a str, u32, u64, u64);

impl JobId {
    pub(super) fn key(&self) -> JobKey<'_> {
        (&self.producer, self.epoch.term, self.epoch.ordinal, self.seq.0)
    }

    fn parse(text: &str) -> Option<Self> {
        let (producer, position) = text.rsplit_once(':')?;
        let (seq, epoch) = position.split_once('@')?;
        let (term, ordinal) = epoch.split_once('.')?;
        let epoch = Epoch { term: term.parse().ok()?, ordinal: ordinal.parse().ok()? };
        Some(Self { producer: producer.into(), epoch, seq: Seq(seq.parse().ok()?) })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}@{}", self.producer, self.seq, self.epoch)
    }
}

/// Text that is not a [`JobId`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a job's id in full, as PRODUCER:SEQ@EPOCH, such as mail:17@0.1798243200000000")]
#[non_exhaustive]
pub struct InvalidJobId;

impl FromStr for JobId {
    type Err = InvalidJobId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).ok_or(InvalidJobId)
    }
}
