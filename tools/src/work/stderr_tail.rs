//! Passes a command's stderr on to ours, and keeps its end as the reason for a failure.

use std::io;
use std::process::ChildStderr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};

use crate::stdio;

/// A queue keeps 1 KiB of a reason, which has more to say than this.
const MAX_LEN: usize = 600;
/// How long to wait for the rest to be passed on, as our own stderr may take nothing.
const MAX_WAIT: Duration = Duration::from_millis(200);

/// The stderr of the latest command of one slot.
#[derive(Default)]
pub struct StderrTail(Mutex<Option<Arc<Pipe>>>);

struct Pipe {
    reader: ChildStderr,
    /// It is locked from a read until what was read has been passed on.
    end: Mutex<Vec<u8>>,
}

impl StderrTail {
    /// The thread lasts until the command, and all that it has started, have closed the pipe.
    pub fn follow(&self, reader: ChildStderr) -> io::Result<()> {
        ioctl_fionbio(&reader, true)?;
        let pipe = Arc::new(Pipe { reader, end: Mutex::default() });
        *self.0.lock() = Some(pipe.clone());
        thread::Builder::new().name("oncewire-tail".into()).spawn(move || pipe.pass_on()).map(drop)
    }

    /// What the command has written since the last call, on one line, or the end of that.
    pub fn take(&self) -> String {
        let Some(pipe) = self.0.lock().clone() else { return String::new() };
        let began = Instant::now();
        while ioctl_fionread(&pipe.reader).is_ok_and(|unread| unread > 0)
            && began.elapsed() < MAX_WAIT
        {
            thread::sleep(Duration::from_micros(100));
        }
        let end = pipe.end.try_lock_for(MAX_WAIT).map(|mut end| std::mem::take(&mut *end));
        let text = String::from_utf8_lossy(&end.unwrap_or_default()).replace(char::is_control, " ");
        text[text.ceil_char_boundary(text.len().saturating_sub(MAX_LEN))..].trim().into()
    }
}

impl Pipe {
    fn pass_on(&self) {
        let mut buffer = [0; 16 << 10];
        loop {
            stdio::wait(&self.reader, PollFlags::IN, Duration::MAX);
            let mut end = self.end.lock();
            let bytes = match rustix::io::read(&self.reader, &mut buffer) {
                Err(Errno::AGAIN | Errno::INTR) => continue,
                Ok(0) | Err(_) => return,
                Ok(len) => &buffer[..len],
            };
            end.extend(bytes);
            let excess = end.len().saturating_sub(MAX_LEN);
            end.drain(..excess);
            // There is nowhere to report a failure.
            let _ = stdio::write_all(io::stderr(), bytes);
        }
    }
}
