//! The loops that the current thread drives by itself.
//!
//! Such a thread cannot wait for its loop. But between two polls it can handle the loop's commands on the spot.

use std::cell::RefCell;
use std::rc::Weak;

pub(crate) trait LocalLoop {
    /// Handles the commands that are waiting. Returns `false` if the loop is in the middle of a poll.
    fn try_handle_commands(&self) -> bool;
}

thread_local! {
    /// Each with the address of its node's context.
    static LOOPS: RefCell<Vec<(usize, Weak<dyn LocalLoop>)>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a loop on this thread's list.
pub(crate) struct Registration(usize);

impl Registration {
    pub(super) fn new(node: usize, local: Weak<dyn LocalLoop>) -> Self {
        LOOPS.with_borrow_mut(|loops| loops.push((node, local)));
        Self(node)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // A driver that is itself in a thread-local may outlive the list.
        let _ = LOOPS.try_with(|loops| loops.borrow_mut().retain(|(node, _)| *node != self.0));
    }
}

/// Returns whether this thread drives that node's loop, and has handled its commands.
pub(super) fn try_handle_commands(node: usize) -> bool {
    let found = LOOPS.try_with(|loops| {
        loops
            .borrow()
            .iter()
            .find(|(other, _)| *other == node)
            .and_then(|(_, local)| local.upgrade())
    });
    found.ok().flatten().is_some_and(|local| local.try_handle_commands())
}
