//! A bounded queue of requests from any thread to a loop.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

use super::deadline::{Deadline, GaveUp};
use super::doorbell::Doorbell;

/// Waiting for room and posting are separate steps, so that a caller can post while it holds a lock.
/// A request that undoes an earlier one needs no room: there is at most one for each of those.
pub(crate) struct Mailbox<T> {
    /// `None` once it is closed.
    queue: Mutex<Option<VecDeque<T>>>,
    has_mail: AtomicBool,
    capacity: usize,
    has_room: Condvar,
    bell: Arc<Doorbell>,
}

impl<T> Mailbox<T> {
    pub fn new(capacity: usize, bell: Arc<Doorbell>) -> Self {
        Self {
            queue: Mutex::new(Some(VecDeque::new())),
            has_mail: AtomicBool::new(false),
            capacity,
            has_room: Condvar::new(),
            bell,
        }
    }

    pub fn wait_for_room(&self) -> Result<(), GaveUp> {
        let mut queue = self.queue.lock();
        while queue.as_ref().is_some_and(|queue| queue.len() >= self.capacity) {
            Deadline::NEVER.wait(&self.has_room, &mut queue)?;
        }
        Ok(())
    }

    /// Gives the request back if the mailbox is closed.
    pub fn post(&self, request: T) -> Result<(), T> {
        let mut guard = self.queue.lock();
        let Some(queue) = &mut *guard else { return Err(request) };
        queue.push_back(request);
        self.has_mail.store(true, Ordering::Release);
        drop(guard);
        self.bell.ring();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        !self.has_mail.load(Ordering::Acquire)
    }

    #[inline]
    pub fn take(&self) -> Option<T> {
        if self.is_empty() { None } else { self.take_locked() }
    }

    #[cold]
    fn take_locked(&self) -> Option<T> {
        let mut guard = self.queue.lock();
        let queue = guard.as_mut()?;
        let request = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to(64);
            self.has_mail.store(false, Ordering::Release);
        }
        self.has_room.notify_all();
        request
    }

    /// Refuses anything more, and returns what was waiting.
    pub fn close(&self) -> VecDeque<T> {
        let waiting = self.queue.lock().take();
        self.has_mail.store(false, Ordering::Release);
        self.has_room.notify_all();
        waiting.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::deadline::NoBlocking;

    #[test]
    fn a_full_mailbox_has_room_again_once_a_request_is_taken() {
        let _no_blocking = NoBlocking::on_this_thread();
        let mailbox = Mailbox::new(2, Arc::new(Doorbell::new(|| ())));
        (1..=2).for_each(|request| mailbox.post(request).unwrap());
        assert_eq!(mailbox.wait_for_room(), Err(GaveUp::WouldBlock));
        assert_eq!((mailbox.take(), mailbox.wait_for_room()), (Some(1), Ok(())));
    }
}
