//! A thread that answers the callers of one listener, one at a time.

use std::io;
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::send;
use socket2::{SockAddr, Socket, Type};

use crate::base::thread::{Spawner, join_unless_current};
use crate::sys::socket::SEND_FLAGS;

const CALLER: Token = Token(0);
const STOP: Token = Token(1);
/// How long it waits before it accepts again, after a failure such as a lack of descriptors.
const PAUSE: Duration = Duration::from_millis(100);
/// One would do, but another thread may take its number in the moment for which that is free.
const SPARE_DESCRIPTORS: usize = 2;

/// Dropping it frees the address, once the present caller has been answered.
pub(super) struct Acceptor {
    address: SockAddr,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub fn start(
        spawner: &Spawner,
        name: &'static str,
        address: &SockAddr,
        mut answer: impl FnMut(&Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let listener = Socket::new(address.domain(), Type::STREAM, None)?;
        listener.set_reuse_address(true)?;
        listener.set_nonblocking(true)?;
        listener.bind(address)?;
        listener.listen(128)?;
        let (address, mut poll) = (listener.local_addr()?, Poll::new()?);
        poll.registry().register(
            &mut SourceFd(&listener.as_raw_fd()),
            CALLER,
            Interest::READABLE,
        )?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let mut listener = Listener { socket: listener, spares: Vec::new() };
        listener.refill();
        let run = move || {
            let mut events = Events::with_capacity(2);
            while !events.iter().any(|event| event.token() == STOP) {
                let timeout = match listener.accept() {
                    Ok(caller) => {
                        // A caller that fails has only itself to tell.
                        let _ = caller.set_nonblocking(false).and_then(|()| answer(&caller));
                        Some(Duration::ZERO)
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                    Err(_) => Some(PAUSE),
                };
                listener.refill();
                let _ = poll.poll(&mut events, timeout);
            }
        };
        Ok(Self { address, stop, thread: Some(spawner.spawn(name, run)?) })
    }

    pub fn address(&self) -> &SockAddr {
        &self.address
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (self.stop.wake(), self.thread.take()) {
            join_unless_current(thread);
        }
        if let Some(path) = self.address.as_pathname() {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Holds descriptors in reserve, so that a process which has run out of them can still say so.
struct Listener {
    socket: Socket,
    spares: Vec<Socket>,
}

impl Listener {
    fn accept(&mut self) -> io::Result<Socket> {
        loop {
            match self.socket.accept() {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                    drop(self.spares.pop().ok_or(error)?);
                }
                accepted => return accepted.map(|(caller, _)| caller),
            }
        }
    }

    fn refill(&mut self) {
        let copies = (self.spares.len()..SPARE_DESCRIPTORS).map(|_| self.socket.try_clone());
        self.spares.extend(copies.flatten());
    }
}

/// As `write_all`, but a caller that has left raises no SIGPIPE in the host program.
pub(super) fn send_all(caller: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| send(caller, bytes, SEND_FLAGS))?..];
    }
    Ok(())
}
