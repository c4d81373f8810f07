//! Readings of the clocks, which state machines are handed rather than take.

use std::time::{Instant, SystemTime};

#[cfg(test)]
thread_local! {
    /// What the clocks read on a simulator's thread.
    pub(crate) static SIMULATED: std::cell::Cell<Option<Now>> = const { std::cell::Cell::new(None) };
}

/// One reading of both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub instant: Instant,
    /// Microseconds since 1970.
    pub wall_us: u64,
}

impl Now {
    pub fn read() -> Self {
        #[cfg(test)]
        if let Some(now) = SIMULATED.get() {
            return now;
        }
        let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { instant: Instant::now(), wall_us: wall.as_micros() as u64 }
    }
}

/// The wall clock as of the last kernel tick. The precise clock would double an append's cost.
#[inline]
pub(crate) fn coarse_wall_us() -> u64 {
    #[cfg(test)]
    if let Some(now) = SIMULATED.get() {
        return now.wall_us;
    }
    let time = crate::sys::clock::coarse_wall_time();
    time.tv_sec.max(0) as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// The earlier of two deadlines, where `None` is never.
pub(crate) fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
