//! The request to stop, from SIGINT or SIGTERM, and the request to reload, from SIGHUP.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// How long a command goes without asking whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// A stop came while a command was still starting. That is no failure, so the exit status is 0.
#[derive(Debug)]
pub struct Interrupted(pub String);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Interrupted {}

/// One listener's view of SIGHUP. Once any has been made, that signal no longer kills the process.
#[derive(Clone)]
pub struct Hangups(Arc<AtomicBool>);

impl Hangups {
    pub fn watch() -> io::Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        signal_hook::flag::register(SIGHUP, flag.clone())?;
        Ok(Self(flag))
    }

    /// Whether one has come since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

pub fn watch(is_long_running: bool) -> anyhow::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, STOP.clone())?;
    }
    // A limit on file sizes then fails a write, as a full disk does, instead of killing us.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    if is_long_running {
        Hangups::watch()?;
    }
    Ok(())
}

pub fn stop() {
    STOP.store(true, Ordering::Relaxed);
}

pub fn should_stop() -> bool {
    STOP.load(Ordering::Relaxed)
}

/// Sleeps for `time` or until a stop, and returns whether one has come.
pub fn stops_within(time: Duration) -> bool {
    let start = Instant::now();
    while !should_stop() && start.elapsed() < time {
        thread::sleep(time.min(TICK / 5));
    }
    should_stop()
}

/// Gives some tidying up a second, as a database may never answer, and a kill would lose nothing.
pub fn briefly(tidy: impl FnOnce() + Send + 'static) {
    let (done, is_done) = std::sync::mpsc::channel();
    let _ = thread::Builder::new().spawn(move || {
        tidy();
        done.send(())
    });
    let _ = is_done.recv_timeout(Duration::from_secs(1));
}
