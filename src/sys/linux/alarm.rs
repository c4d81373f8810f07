//! Ends the loop's sleep at its next deadline.
//!
//! A timeout on the wait itself would be started and cancelled around every sleep. When it is the
//! core's next timer, each of those reprograms the hardware, which a virtual machine makes slow.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub(crate) struct Alarm {
    timer: OwnedFd,
    set_for: Option<Instant>,
}

impl Alarm {
    pub fn new(registry: &Registry, token: Token) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        registry.register(&mut SourceFd(&timer.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self { timer, set_for: None })
    }

    /// One that is set for earlier is left alone, as waking once too often costs less than setting it.
    /// Returns the timeout that the wait needs besides, which on Linux is none.
    pub fn ring_by(&mut self, deadline: Instant) -> io::Result<Option<Duration>> {
        if self.set_for.is_none_or(|set_for| deadline < set_for) {
            // No time at all would turn it off.
            let left = deadline.saturating_duration_since(Instant::now());
            let left = left.clamp(Duration::from_nanos(1), Duration::from_secs(86_400));
            let it_value = Timespec::try_from(left).map_err(io::Error::other)?;
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            self.set_for = Some(deadline);
        }
        Ok(None)
    }

    pub fn has_rung(&mut self) {
        self.set_for = None;
    }
}
