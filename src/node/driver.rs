//! The loop of a node that has no thread of its own.

use std::cell::RefCell;
use std::fmt;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::base::deadline::NoBlocking;
use crate::context::{Context, LocalLoop, LocalLoopRegistration};
use crate::runtime::Poller;

/// The loop of a node that its caller drives, from [`NodeBuilder::build`](super::NodeBuilder::build).
///
/// Either let it wait by itself, in [`poll`](Self::poll), or wait for its [descriptor](AsFd) and its
/// [deadline](Self::next_deadline) in a loop of your own.
///
/// While it lives, an append or a wait on its thread returns an error where it would block: poll,
/// then try again. Dropping it shuts the node down.
pub struct Driver {
    poller: Rc<RefCell<Poller>>,
    /// Another descriptor of what the poller waits on.
    registry: mio::Registry,
    _registration: LocalLoopRegistration,
    _no_blocking: NoBlocking,
}

impl LocalLoop for RefCell<Poller> {
    fn try_handle_commands(&self) -> bool {
        self.try_borrow_mut().map(|mut poller| poller.handle_commands()).is_ok()
    }
}

impl Driver {
    pub(super) fn new(poller: Poller, context: &Context) -> io::Result<Self> {
        let registry = poller.registry().try_clone()?;
        let poller = Rc::new(RefCell::new(poller));
        Ok(Self {
            _registration: context.register_local_loop(Rc::<RefCell<Poller>>::downgrade(&poller)),
            _no_blocking: NoBlocking::on_this_thread(),
            registry,
            poller,
        })
    }

    /// Sends what has been appended, waits up to `timeout` for something to happen, and handles it.
    ///
    /// It may return sooner. Inline consumers commit within it. Call it at least several times
    /// within the node's timeout, or peers will take the node for dead.
    ///
    /// # Errors
    /// If the operating system fails the wait.
    pub fn poll(&mut self, timeout: Duration) -> io::Result<()> {
        self.poller.borrow_mut().poll(timeout)
    }

    /// When to poll at the latest, which is now if there is work or the node has shut down. Call it before each wait of your own.
    ///
    /// From this call until the next poll, any new work makes the descriptor readable, whether it comes
    /// from a peer or from any thread. So wait for either, and then poll with `Duration::ZERO`. The wait may be
    /// level-triggered or edge-triggered.
    pub fn next_deadline(&mut self) -> Option<Instant> {
        self.poller.borrow_mut().prepare_for_outer_wait()
    }

    /// Whether the node has shut down, as it does soon after it is dropped. Nothing is left to poll for then.
    pub fn has_shut_down(&self) -> bool {
        self.poller.borrow().has_shut_down()
    }

    /// Drives the node within a tokio runtime until it has shut down. It needs the feature `tokio`.
    ///
    /// The future stays on this thread, so give it to `spawn_local`, or join it with others in `block_on`.
    ///
    /// # Errors
    /// If the operating system fails a wait.
    ///
    /// # Panics
    /// Outside a runtime that has its I/O and its timers enabled.
    #[cfg(feature = "tokio")]
    pub async fn run_on_tokio(self) -> io::Result<()> {
        crate::runtime::run_on_tokio(&self.poller, self.registry.as_fd()).await
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.registry.as_fd()
    }
}

impl AsRawFd for Driver {
    fn as_raw_fd(&self) -> RawFd {
        self.registry.as_raw_fd()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let mut poller = self.poller.borrow_mut();
            poller.shut_down();
            poller.run();
        }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
