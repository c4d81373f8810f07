//! The loop of a node that has no thread of its own.

use std::cell::RefCell;
use std::fmt;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use crate::base::deadline::NoBlocking;
use crate::context::{Context, LocalLoop, LocalLoopRegistration};
use crate::runtime::Poller;

/// The loop of a node that its caller drives, from [`NodeBuilder::build`](super::NodeBuilder::build).
///
/// While it lives, an append or a wait on its thread returns an error where it would block: poll,
/// then try again. Dropping it shuts the node down.
pub struct Driver {
    poller: Rc<RefCell<Poller>>,
    _registration: LocalLoopRegistration,
    _no_blocking: NoBlocking,
}

impl LocalLoop for RefCell<Poller> {
    fn try_handle_commands(&self) -> bool {
        self.try_borrow_mut().map(|mut poller| poller.handle_commands()).is_ok()
    }
}

impl Driver {
    pub(super) fn new(poller: Poller, context: &Context) -> Self {
        let poller = Rc::new(RefCell::new(poller));
        Self {
            _registration: context.register_local_loop(Rc::<RefCell<Poller>>::downgrade(&poller)),
            _no_blocking: NoBlocking::on_this_thread(),
            poller,
        }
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
