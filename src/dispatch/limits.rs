//! Limits on durations and names that all three patterns share.

use std::time::Duration;

use crate::error::in_range;
use crate::{Error, check_name};

/// The longest lease, delay, backoff or deadline: about ten years. The cap ensures that adding a
/// duration to an `Instant` never overflows.
pub(super) const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);

/// Converts microseconds from a message or a stored row, capped at [`MAX_DURATION`].
pub(super) fn capped_duration(micros: u64) -> Duration {
    Duration::from_micros(micros).min(MAX_DURATION)
}

/// Checks the name of a group, queue or service. Its limit is lower than that of other names, to
/// leave room for a role prefix (`worker:NAME`) or a partition number (`NAME/15`).
pub(super) fn check_short_name(name: &str) -> Result<(), Error> {
    check_name(name)?;
    in_range("the length of this name", name.len(), 1..=200)
}
