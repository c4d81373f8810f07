//! What a peer may be allowed to do.

use std::fmt;
use std::sync::Arc;

use crate::base::fault::guarded;
use crate::wire::{Message, Name, ReplicaMessage, Subscribe};

/// Something that a peer wants of a node, for [`NodeBuilder::authorise`](crate::NodeBuilder::authorise).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action<'a> {
    /// To be linked at all.
    Link,
    /// To give this node a producer's ops, as its origin or a relay. Such a peer is believed about
    /// that producer: it can supersede its origin here, and ask for any of its ops back.
    #[non_exhaustive]
    Supply {
        /// The producer's name.
        producer: &'a str,
    },
    /// To be sent a producer's ops.
    #[non_exhaustive]
    Read {
        /// The producer's name.
        producer: &'a str,
        /// What its filter has every key begin with. It is empty if that leaves out no key, and for a snapshot.
        key_prefix: &'a [u8],
    },
    /// To speak for a consumer: to have ops kept for it, and to move its position. Every reader needs this too.
    #[non_exhaustive]
    Register {
        /// The producer's name.
        producer: &'a str,
        /// The consumer's name.
        consumer: &'a str,
    },
    /// To be believed about ops that the producer lacks: to be sent unsynced ones and hand them back,
    /// and to stop it as superseded by being ahead of it.
    #[non_exhaustive]
    HandBack {
        /// The producer's name.
        producer: &'a str,
    },
    /// To use a channel.
    #[non_exhaustive]
    Open {
        /// The name of the peer's end. To take a queue's jobs it is `worker:` and the queue's name, and
        /// to give them `queue:`. To call a service it is `caller:`, and to answer `service:`.
        channel: &'a str,
    },
    /// To act as a member of the replica set that holds a producer. Such a peer is believed about all of it.
    #[non_exhaustive]
    Replicate {
        /// The producer's name.
        producer: &'a str,
    },
}

/// As in "may not *read producer "orders"*".
impl fmt::Display for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Link => write!(f, "link"),
            Self::Supply { producer } => write!(f, "supply producer {producer:?}"),
            Self::Read { producer, key_prefix: [] } => {
                write!(f, "read all of producer {producer:?}")
            }
            Self::Read { producer, key_prefix } => {
                write!(
                    f,
                    "read the keys \"{}\" of producer {producer:?}",
                    key_prefix[..key_prefix.len().min(64)].escape_ascii()
                )
            }
            Self::Register { producer, consumer } => {
                write!(f, "register as consumer {consumer:?} of producer {producer:?}")
            }
            Self::HandBack { producer } => {
                write!(f, "hand back ops of producer {producer:?}, or supersede it")
            }
            Self::Open { channel } => write!(f, "open channel {channel:?}"),
            Self::Replicate { producer } => write!(f, "be a member of replica set {producer:?}"),
        }
    }
}

pub(crate) type Authorise = Arc<dyn Fn(&str, Action<'_>) -> bool + Send + Sync>;

/// The application's decisions on what peers may do. An error says why not, in words for both ends.
#[derive(Clone)]
pub(super) struct AccessRules {
    node: Name,
    /// Without one, all is allowed.
    hook: Option<Authorise>,
}

impl AccessRules {
    pub fn new(node: Name, hook: Option<Authorise>) -> Self {
        Self { node, hook }
    }

    /// `peer` is `None` for the node itself, which may do anything. A hook that panics denies.
    pub fn check(&self, peer: Option<&Name>, action: Action<'_>) -> Result<(), String> {
        let (Some(hook), Some(peer)) = (&self.hook, peer) else { return Ok(()) };
        let peer = principal(peer);
        if guarded(|| Ok(hook(peer, action))).unwrap_or(false) {
            return Ok(());
        }
        Err(format!("{peer:?} may not {action}: allow it in the rules of node {:?}", self.node))
    }

    /// Checks a message before it is handled. `recalled` gives the producer of a recall's stream.
    ///
    /// A snapshot is not filtered, so a subscription that may read only some keys loses its snapshots.
    pub fn screen<'a>(
        &self,
        peer: Option<&Name>,
        message: &mut Message,
        recalled: impl Fn(u32) -> Option<&'a Name>,
    ) -> Result<(), String> {
        let check = |action: Action<'_>| self.check(peer, action);
        match message {
            _ if self.hook.is_none() => Ok(()),
            Message::Offer { producer, .. } | Message::Recall { producer, .. } => {
                check(Action::Supply { producer })
            }
            Message::Subscribe {
                subscribe: Subscribe { producer, consumer, terms, .. }, ..
            } => {
                terms.takes_snapshots = terms.takes_snapshots
                    && check(Action::Read { producer, key_prefix: &[] }).is_ok();
                check(Action::Read { producer, key_prefix: terms.filter.prefix() })?;
                let mut all = std::iter::once(consumer.clone()).chain(terms.siblings_of(consumer));
                all.try_for_each(|consumer| {
                    check(Action::Register { producer, consumer: &consumer })
                })
            }
            Message::Halted { consumer, halt } => {
                check(Action::Register { producer: halt.producer(), consumer })
            }
            Message::Returned { stream, consumer, .. } => {
                recalled(*stream).map_or(Ok(()), |producer| {
                    check(Action::HandBack { producer })?;
                    check(Action::Register { producer, consumer })
                })
            }
            Message::Open { channel, .. } => check(Action::Open { channel }),
            // A member's other messages count only on a link on which its state has been taken.
            Message::Replica { producer, message: ReplicaMessage::State { .. } } => {
                check(Action::Replicate { producer })
            }
            _ => Ok(()),
        }
    }
}

/// A node's name up to any `#`, which is what a certificate vouches for.
pub(crate) fn principal(node: &str) -> &str {
    node.split_once('#').map_or(node, |(principal, _)| principal)
}
