//! The options of one group member.

use std::time::Duration;

use crate::Filter;
use crate::dispatch::consumer_setup::ConsumerSetup;

/// Filled in by the member's builder, whose methods document each option.
pub(super) struct MemberSettings {
    pub group: String,
    pub partitions: u16,
    pub lease: Duration,
    pub filter: Filter,
    pub consumer_setup: ConsumerSetup,
}
