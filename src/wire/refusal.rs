//! Why a holder turns a subscription away for now.

use super::{Field, Malformed, take_added};

/// Why a consumer cannot follow a producer for now, for a program to act on. The consumer keeps asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RefusalKind {
    /// The holder is of a release that gives no code, or one that this release does not know.
    #[default]
    Other = 0,
    /// The holder's access rules do not allow it.
    Denied = 1,
    /// The holder has closed the producer.
    Closed = 2,
    /// Another consumer of that name is subscribed.
    NameTaken = 3,
    /// A limit has been reached, on a link's subscriptions, a ring's consumers or a consumer's producers.
    Limit = 4,
    /// The holder is not the producer's latest origin.
    Superseded = 5,
    /// The holder has yet to sync the epoch that the consumer would move to, or to catch up with its replica set.
    NotReady = 6,
    /// The holder could not make a snapshot.
    SnapshotFailed = 7,
    /// One holder lacks the ops that the consumer needs, and another may yet get them.
    Gap = 8,
    /// The consumer holds the producer back, as it may be one that was [retired](crate::Node::retire) and forgotten.
    MaybeForgotten = 9,
}

impl RefusalKind {
    const CODED: [Self; 8] = [
        Self::Denied,
        Self::Closed,
        Self::NameTaken,
        Self::Limit,
        Self::Superseded,
        Self::NotReady,
        Self::SnapshotFailed,
        Self::Gap,
    ];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub kind: RefusalKind,
    pub reason: String,
}

/// The code follows the text and ends the message, where a release without codes ignores it.
impl Field for Refusal {
    fn put(&self, out: &mut Vec<u8>) {
        self.reason.put(out);
        if self.kind != RefusalKind::Other {
            (self.kind as u8).put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let reason = String::take(input)?;
        let code: u8 = take_added(input)?;
        let kind = RefusalKind::CODED.into_iter().find(|&kind| kind as u8 == code);
        Ok(Self { kind: kind.unwrap_or_default(), reason })
    }
}
