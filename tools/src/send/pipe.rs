//! Reads a pipe without taking from it, so that a stop leaves there whatever is not in the ring.
//!
//! `tee(2)` copies what a pipe holds into a second pipe, which is what gets read. Bytes are taken
//! out of the first only once their line has been appended.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, tee};

use super::stream::{Source, Supply};
use crate::lines::LineBuffer;
use crate::stdio;

/// The largest that a pipe is made, which is what the system allows an ordinary user by default.
const MAX_SIZE: usize = 1 << 20;

pub struct Pipe {
    input: File,
    copy: (PipeReader, PipeWriter),
    /// Edge-triggered, as a pipe that holds half a line stays readable.
    poll: Poll,
    events: Events,
    scratch: Vec<u8>,
    /// How much of the input has been taken out of the pipe.
    taken: u64,
    /// How much of the input has been put in the line buffer.
    seen: u64,
}

impl Pipe {
    pub fn new(input: File) -> io::Result<Self> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(1));
        poll.registry().register(
            &mut SourceFd(&input.as_raw_fd()),
            Token(0),
            Interest::READABLE,
        )?;
        Ok(Self { input, copy: io::pipe()?, poll, events, scratch: Vec::new(), taken: 0, seen: 0 })
    }

    fn grow(&self) -> io::Result<()> {
        let size = 2 * fcntl_getpipe_size(&self.copy.1)?;
        if size > MAX_SIZE {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        fcntl_setpipe_size(&self.copy.1, size)?;
        if fcntl_getpipe_size(&self.input)? < size {
            fcntl_setpipe_size(&self.input, size)?;
        }
        Ok(())
    }

    fn look(&mut self, lines: &mut LineBuffer) -> io::Result<Supply> {
        // Asked first, so that nothing can have been written after the copy is made.
        let has_ended =
            stdio::wait(&self.input, PollFlags::IN, Duration::ZERO).contains(PollFlags::HUP);
        let len = match tee(&self.input, &self.copy.1, usize::MAX >> 1, SpliceFlags::NONBLOCK) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Supply::Idle),
            len => len?,
        };
        let is_full = stdio::wait(&self.copy.1, PollFlags::OUT, Duration::ZERO).is_empty();
        self.scratch.resize(len, 0);
        self.copy.0.read_exact(&mut self.scratch)?;

        let new = self.scratch.get((self.seen - self.taken) as usize..).unwrap_or_default();
        if !new.is_empty() {
            lines.push(new);
            self.seen += new.len() as u64;
            return Ok(Supply::More);
        }
        if is_full {
            // The line is longer than the pipe. Unless that can grow, the line's start must make way for the rest.
            if lines.len() == 0 || self.grow().is_err() {
                self.consume(self.seen)?;
            }
            return Ok(Supply::More);
        }
        // A full copy stands for a full input only while the two are of one size. Growing may be refused.
        let size = fcntl_getpipe_size(&self.input)?;
        if size != fcntl_getpipe_size(&self.copy.1)? {
            let _ = fcntl_setpipe_size(&self.copy.1, size);
        }
        Ok(if has_ended { Supply::Ended } else { Supply::Idle })
    }
}

impl Source for Pipe {
    fn read(&mut self, lines: &mut LineBuffer, time: Duration) -> io::Result<Supply> {
        match self.look(lines)? {
            Supply::Idle => {
                // A signal ends the wait early, which does no harm.
                let _ = self.poll.poll(&mut self.events, Some(time));
                self.look(lines)
            }
            supply => Ok(supply),
        }
    }

    fn consume(&mut self, offset: u64) -> io::Result<()> {
        let len = offset.saturating_sub(self.taken);
        if len == 0 {
            return Ok(());
        }
        if rustix::io::ioctl_fionread(&self.input)? < len {
            return Err(io::Error::other("another program reads the same pipe: stop that one"));
        }
        self.scratch.resize(len as usize, 0);
        self.input.read_exact(&mut self.scratch)?;
        self.taken = offset;
        Ok(())
    }

    fn taken_from(&self, offset: u64) -> u64 {
        self.taken.saturating_sub(offset)
    }
}
