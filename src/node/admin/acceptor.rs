//! A thread that answers the callers of one listener, one at a time.

use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::retry_on_intr;
use rustix::net::send;
use socket2::{SockAddr, Socket, Type};

use crate::base::thread::{Spawner, join_unless_current};
use crate::sys::socket::{SEND_FLAGS, admin};

/// How long it waits before it accepts again, after a failure.
const PAUSE: Duration = Duration::from_millis(100);

/// Dropping it frees the address, once a request that has already arrived has been answered.
pub(super) struct Acceptor {
    address: SockAddr,
    listener: Arc<Listener>,
    thread: Option<JoinHandle<()>>,
}

struct Listener {
    socket: Socket,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_stopped: bool,
    caller: Weak<Socket>,
}

impl Acceptor {
    pub fn start(
        spawner: &Spawner,
        name: &'static str,
        address: &SockAddr,
        mut answer: impl FnMut(&Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(address)?;
        socket.listen(128)?;
        let address = socket.local_addr()?;
        let listener = Arc::new(Listener { socket, state: Mutex::default() });
        let shared = listener.clone();
        let run = move || {
            while let Some(caller) = shared.next_caller() {
                // A caller that fails has only itself to tell.
                let _ = answer(&caller);
            }
        };
        Ok(Self { address, listener, thread: Some(spawner.spawn(name, run)?) })
    }

    pub fn address(&self) -> &SockAddr {
        &self.address
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (self.listener.stop(), self.thread.take()) {
            join_unless_current(thread);
        }
        if let Some(path) = self.address.as_pathname() {
            let _ = std::fs::remove_file(path);
        }
    }
}

impl Listener {
    /// `None` once it has been stopped.
    ///
    /// It blocks rather than polls, because Linux sets the caller's descriptor aside as `accept` begins.
    /// So a process that then runs out of descriptors can still say so.
    fn next_caller(&self) -> Option<Arc<Socket>> {
        loop {
            let accepted = self.socket.accept().map(|(caller, _)| Arc::new(caller));
            let mut state = self.state.lock();
            if state.is_stopped {
                return None;
            }
            if let Ok(caller) = accepted {
                state.caller = Arc::downgrade(&caller);
                return Some(caller);
            }
            drop(state);
            thread::sleep(PAUSE);
        }
    }

    /// Ends the wait for a caller, or for the rest of a request.
    fn stop(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_stopped = true;
        if let Some(caller) = state.caller.upgrade() {
            let _ = caller.shutdown(Shutdown::Read);
        }
        drop(state);
        admin::interrupt_accept(&self.socket)
    }
}

/// As `write_all`, but a caller that has left raises no SIGPIPE in the host program.
pub(super) fn send_all(caller: &Socket, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| send(caller, bytes, SEND_FLAGS))?..];
    }
    Ok(())
}
