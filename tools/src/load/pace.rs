//! When each append of a stream is due.

use std::time::{Duration, Instant};

use super::payload::wall_ns;

/// Flat out, the clock is read once in so many bytes, and a driven node is polled once in so many.
pub const BYTES_PER_TIMING: u64 = 60 << 10;
pub const BYTES_PER_POLL: u64 = 200 << 10;

/// How long after the end of a test its last ops may still be on their way, at a rate that is kept up.
pub fn grace(duration: Duration) -> Duration {
    (duration / 100).max(Duration::from_millis(50))
}

pub struct Pace {
    start: Instant,
    start_ns: u64,
    duration: Duration,
    /// Ops a second, or flat out.
    rate: Option<f64>,
}

pub enum Next {
    /// The op is due, and was so at this time on the wall clock.
    Due(u64),
    Wait(Duration),
    Over,
}

impl Pace {
    pub fn start(duration: Duration, rate: Option<f64>) -> Self {
        Self::since(wall_ns(), duration, rate)
    }

    /// For a stream that began at this time on the wall clock, perhaps in another process.
    pub fn since(start_ns: u64, duration: Duration, rate: Option<f64>) -> Self {
        // A late wake-up would be counted as latency.
        crate::sys::tighten_sleeps();
        let start = Instant::now() - Duration::from_nanos(wall_ns().saturating_sub(start_ns));
        Self { start, start_ns, duration, rate }
    }

    /// At a fixed rate an op is due whether or not those before it were on time, so a stall shows
    /// in the latency of every op that it delays.
    pub fn next(&self, index: u64) -> Next {
        let elapsed = self.start.elapsed();
        let due = self.rate.map_or(elapsed, |rate| Duration::from_secs_f64(index as f64 / rate));
        // An op that was due before the end is still sent, unless the link has fallen behind.
        let end =
            self.duration + if due < self.duration { grace(self.duration) } else { Duration::ZERO };
        if elapsed >= end && index > 0 || crate::signals::should_stop() {
            Next::Over
        } else if due > elapsed {
            Next::Wait((due.min(self.duration).saturating_sub(elapsed)).min(crate::signals::TICK))
        } else {
            Next::Due(self.start_ns + due.as_nanos() as u64)
        }
    }
}
