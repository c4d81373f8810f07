//! What a track knows of its producer's holders.

use std::time::Instant;

#[derive(Default)]
pub(super) struct Presence {
    /// Whether any link offers the producer.
    pub is_offered: bool,
    /// Whether a subscription brings the ops.
    pub is_subscribed: bool,
    pub last_holder: LastHolder,
    /// Why a holder last turned the consumer away, and when.
    pub refusal: Option<(String, Instant)>,
}

/// Why a track has no subscription, whenever it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum LastHolder {
    /// None has served it since the consumer started.
    #[default]
    Unknown,
    /// It shut down in good order.
    Left,
    Lost,
}
