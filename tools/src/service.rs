//! What a service manager or a container runtime expects of a long-running process.

use std::time::{Duration, Instant};

use rustix::process::{WaitOptions, getpid, wait};
use sd_notify::NotifyState;

use crate::signals;

/// `__WNOTHREAD` of `wait(2)`. Orphans become children of the main thread, while each job's command
/// belongs to the thread that waits for its status.
const ONLY_THIS_THREAD: WaitOptions = WaitOptions::from_bits_retain(0x2000_0000);

/// Kept by the main thread of a command, from when all of it has started.
pub struct Service {
    /// How often the manager's watchdog is told that the main loop runs, if it has one.
    watchdog: Option<Duration>,
    reported_at: Instant,
}

impl Service {
    /// Tells the manager that the command has started.
    pub fn ready() -> Self {
        notify(&[NotifyState::Ready, NotifyState::Status("running")]);
        let watchdog = sd_notify::watchdog_enabled().map(|limit| limit / 3);
        Self { watchdog, reported_at: Instant::now() }
    }

    /// Does a service's periodic duties, and returns false once it should stop.
    pub fn goes_on(&mut self) -> bool {
        if self.watchdog.is_some_and(|period| self.reported_at.elapsed() >= period) {
            self.reported_at = Instant::now();
            notify(&[NotifyState::Watchdog]);
        }
        // The first process of a container inherits every orphan, which stays a zombie until it is waited for.
        if getpid().is_init() {
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG | ONLY_THIS_THREAD) {}
        }
        !signals::should_stop()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        notify(&[NotifyState::Stopping]);
    }
}

/// Tells the manager what the start is waiting for, and asks it for `time` and a minute more.
pub fn still_starting(reason: &str, time: Duration) {
    let reason = reason.replace(char::is_control, " ");
    let extension = (time + Duration::from_secs(60)).as_micros().try_into().unwrap_or(u32::MAX);
    notify(&[NotifyState::Status(&reason), NotifyState::ExtendTimeoutUsec(extension)]);
}

fn notify(states: &[NotifyState<'_>]) {
    // A manager that hears nothing has its own timeouts.
    let _ = sd_notify::notify(states);
}
