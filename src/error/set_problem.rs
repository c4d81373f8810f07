//! What keeps a replica set from going on, or from surviving a loss.

use std::fmt;

/// Something that is wrong with a replica set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SetProblem {
    /// What is wrong, and the way out.
    pub detail: String,
    /// The call that ends it, if one does.
    pub remedy: Option<Remedy>,
}

/// A call that ends a [`SetProblem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Remedy {
    /// [`Set::add_member`](crate::replica::Set::add_member).
    AddMember,
    /// [`Set::accept_loss`](crate::replica::Set::accept_loss).
    AcceptLoss,
    /// [`Replica::restore_record`](crate::replica::Replica::restore_record).
    RestoreRecord,
}

impl SetProblem {
    pub(crate) fn new(detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), remedy: None }
    }

    pub(crate) fn with_remedy(detail: String, remedy: Remedy) -> Self {
        Self { detail, remedy: Some(remedy) }
    }
}

impl fmt::Display for SetProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}
