//! The control's sockets, which sleep or spin as the nodes of its test do.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::Socket;

use crate::args::Idle;

pub const SILENCE: Duration = Duration::from_secs(5);

/// Repeats a call for as long as it would block.
fn spin<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    // Reading the clock at every turn would slow the control down.
    const TURNS_PER_CHECK: usize = 4096;
    let mut since = None;
    loop {
        for _ in 0..TURNS_PER_CHECK {
            match call() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
        if since.get_or_insert_with(Instant::now).elapsed() > SILENCE {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

/// It blocks in its reads and writes, or spins on them.
pub struct StreamSocket(Socket, Idle);

impl StreamSocket {
    pub fn new(stream: Socket, idle: Idle) -> io::Result<Self> {
        stream.set_nonblocking(idle == Idle::Spin).map(|()| Self(stream, idle))
    }
}

impl Read for StreamSocket {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if self.1 == Idle::Spin { spin(|| self.0.read(buf)) } else { self.0.read(buf) }
    }
}

impl Write for StreamSocket {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        if self.1 == Idle::Spin { spin(|| self.0.write(buf)) } else { self.0.write(buf) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It waits in mio before each read, or spins on the read and is in no poll at all.
pub struct PingSocket {
    stream: Socket,
    poll: Poll,
    events: Events,
    idle: Idle,
}

impl PingSocket {
    pub fn new(stream: Socket) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let events = Events::with_capacity(1);
        let mut socket = Self { stream, poll: Poll::new()?, events, idle: Idle::Spin };
        socket.set_idle(Idle::Block).map(|()| socket)
    }

    pub fn set_idle(&mut self, idle: Idle) -> io::Result<()> {
        let (registry, mut source) = (self.poll.registry(), SourceFd(&self.stream.as_raw_fd()));
        match (std::mem::replace(&mut self.idle, idle), idle) {
            (Idle::Spin, Idle::Block) => {
                registry.register(&mut source, Token(0), Interest::READABLE | Interest::WRITABLE)
            }
            (Idle::Block, Idle::Spin) => registry.deregister(&mut source),
            _ => Ok(()),
        }
    }

    fn sleep(&mut self) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(SILENCE)) {
            Ok(()) if self.events.is_empty() => Err(ErrorKind::TimedOut.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
            outcome => outcome,
        }
    }

    pub fn send(&mut self, mut message: &[u8]) -> io::Result<()> {
        while !message.is_empty() {
            let written = match self.idle {
                Idle::Spin => spin(|| self.stream.write(message)),
                Idle::Block => self.stream.write(message),
            };
            match written {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.sleep()?,
                written => message = &message[written?..],
            }
        }
        Ok(())
    }

    /// Returns false at the end of the stream.
    pub fn receive(&mut self, mut message: &mut [u8]) -> io::Result<bool> {
        while !message.is_empty() {
            let read = match self.idle {
                Idle::Spin => spin(|| self.stream.read(message)),
                Idle::Block => self.sleep().and_then(|()| self.stream.read(message)),
            };
            match read {
                Ok(0) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => message = &mut message[read?..],
            }
        }
        Ok(true)
    }
}
