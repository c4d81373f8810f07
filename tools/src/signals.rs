//! The request to stop, from SIGINT or SIGTERM.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

/// How long a command goes without asking whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn watch() -> anyhow::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, STOP.clone())?;
    }
    // A limit on file sizes then fails a write, as a full disk does, instead of killing us.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(())
}

pub fn stop() {
    STOP.store(true, Ordering::Relaxed);
}

pub fn should_stop() -> bool {
    STOP.load(Ordering::Relaxed)
}

/// Gives some tidying up a second, as a database may never answer, and a kill would lose nothing.
pub fn briefly(tidy: impl FnOnce() + Send + 'static) {
    let (done, is_done) = std::sync::mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || {
        tidy();
        done.send(())
    });
    let _ = is_done.recv_timeout(Duration::from_secs(1));
}
