//! Messages on stderr, written by a thread of their own so that a full pipe holds up nothing else.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{signals, stdio};

/// Messages beyond so many are counted and dropped.
const MAX_WAITING: usize = 1024;

struct Backlog {
    lines: VecDeque<String>,
    dropped: u64,
    is_writing: bool,
}

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { lines: VecDeque::new(), dropped: 0, is_writing: false });
static CHANGED: Condvar = Condvar::new();
static HAS_WRITER: LazyLock<bool> = LazyLock::new(|| {
    thread::Builder::new().name("oncewire-stderr".into()).spawn(write_forever).is_ok()
});

impl Backlog {
    fn is_busy(&mut self) -> bool {
        self.is_writing || !self.lines.is_empty()
    }
}

/// Writes a line on stderr. It returns once that is done, or after a moment if stderr takes nothing.
pub fn say(text: impl Display) {
    let line = format!("oncewire: {text}\n");
    if !*HAS_WRITER {
        return write(&line);
    }
    let mut backlog = BACKLOG.lock();
    let was_busy = backlog.is_busy();
    if backlog.lines.len() < MAX_WAITING {
        backlog.lines.push_back(line);
    } else {
        backlog.dropped += 1;
    }
    CHANGED.notify_all();
    if !was_busy {
        CHANGED.wait_while_for(&mut backlog, Backlog::is_busy, Duration::from_millis(100));
    }
}

/// Gives the last messages time to leave before the process ends.
pub fn flush() {
    let time = Duration::from_millis(if signals::should_stop() { 250 } else { 5000 });
    CHANGED.wait_while_for(&mut BACKLOG.lock(), Backlog::is_busy, time);
}

fn write_forever() {
    let mut backlog = BACKLOG.lock();
    loop {
        let line = match backlog.lines.pop_front() {
            Some(line) => line,
            None if backlog.dropped > 0 => {
                let count = mem::take(&mut backlog.dropped);
                format!("oncewire: {count} messages were dropped, as stderr did not take them\n")
            }
            None => {
                backlog.is_writing = false;
                CHANGED.notify_all();
                CHANGED.wait(&mut backlog);
                continue;
            }
        };
        backlog.is_writing = true;
        MutexGuard::unlocked(&mut backlog, || write(&line));
    }
}

fn write(line: &str) {
    // There is nowhere left to report a failure.
    let _ = stdio::write_all(io::stderr(), line.as_bytes());
}
