//! A wall clock that is cheap to read.

use rustix::time::{ClockId, Timespec, clock_gettime};

/// The time as of the last kernel tick.
#[inline]
pub(crate) fn coarse_wall_time() -> Timespec {
    clock_gettime(ClockId::RealtimeCoarse)
}
