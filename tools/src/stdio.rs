//! Reading and writing descriptors that were inherited, and so may or may not block.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// Waits for up to `time` until `fd` is ready for `wanted`, and returns what it is ready for.
pub fn wait(fd: impl AsFd, wanted: PollFlags, time: Duration) -> PollFlags {
    let mut watched = [PollFd::new(&fd, wanted)];
    // A signal ends the wait early, with nothing ready.
    let _ = poll(&mut watched, Timespec::try_from(time).ok().as_ref());
    watched[0].revents()
}

/// Waits for some bytes, or the end.
pub fn read(fd: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match rustix::io::read(&fd, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => wait(&fd, PollFlags::IN, Duration::MAX),
            outcome => return Ok(outcome?),
        };
    }
}

pub fn write_all(fd: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&fd, bytes) {
            Err(Errno::AGAIN | Errno::INTR) => drop(wait(&fd, PollFlags::OUT, Duration::MAX)),
            outcome => bytes = &bytes[outcome?..],
        }
    }
    Ok(())
}

/// Writes whole lines in pieces that a pipe takes all at once or not at all. So when this process
/// ends with the pipe full, the reader sees no half of a line that fits in such a piece.
pub fn write_lines(fd: impl AsFd, mut lines: &[u8]) -> io::Result<()> {
    while !lines.is_empty() {
        let piece = &lines[..lines.len().min(rustix::pipe::PIPE_BUF)];
        let end = memchr::memrchr(b'\n', piece).or_else(|| memchr::memchr(b'\n', lines));
        let (now, later) = lines.split_at(end.map_or(lines.len(), |end| end + 1));
        write_all(&fd, now)?;
        lines = later;
    }
    Ok(())
}
