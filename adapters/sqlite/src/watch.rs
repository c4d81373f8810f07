//! Wakes an outbox when its database's log is written, by any process.
//!
//! Nothing here opens the database's own files: closing one would drop the process's locks on it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::task::Waker;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::pipe::{PipeFlags, pipe_with};

/// A commit becomes visible a little after its last write, and a sync may lie between. So a write is
/// followed by further wakes, after these pauses in microseconds.
const ECHOES_US: [i64; 9] = [100, 200, 400, 800, 2000, 5000, 10_000, 30_000, 100_000];

/// Watches until the result is dropped.
pub fn watch(log: &Path, waker: Waker) -> io::Result<OwnedFd> {
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&events, log, WatchFlags::MODIFY)?;
    let (ended, alive) = pipe_with(PipeFlags::CLOEXEC)?;
    let run = move || {
        let mut echoes = ECHOES_US[..0].iter();
        loop {
            let pause = echoes.next().map(|us| Timespec { tv_sec: 0, tv_nsec: us * 1000 });
            let mut ready =
                [PollFd::new(&events, PollFlags::IN), PollFd::new(&ended, PollFlags::IN)];
            let _ = poll(&mut ready, pause.as_ref());
            if !ready[1].revents().is_empty() {
                return;
            }
            waker.wake_by_ref();
            if !ready[0].revents().is_empty() {
                // A large transaction is thousands of writes, which are not worth a wake each.
                thread::sleep(std::time::Duration::from_micros(if echoes.len() > 6 {
                    1000
                } else {
                    100
                }));
                let _ = rustix::io::read(&events, &mut [0; 4096]);
                waker.wake_by_ref();
                echoes = ECHOES_US.iter();
            }
        }
    };
    oncewire::spawn_helper("oncewire-watch", run).map(|()| alive)
}
