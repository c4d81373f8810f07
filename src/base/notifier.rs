//! Tells one party that it has work, once, however often the work is announced.

use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use crate::base::sync::{AtomicBool, Ordering};

/// It starts out pending, so nothing is missed before a waker has been attached.
pub(crate) struct Notifier {
    is_pending: AtomicBool,
    waker: OnceLock<Waker>,
}

impl Notifier {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { is_pending: AtomicBool::new(true), waker: OnceLock::new() })
    }

    /// Sets whom to wake. That party must look for work once without being woken.
    pub fn attach(&self, waker: Waker) {
        self.waker.get_or_init(|| waker);
    }

    /// Call after publishing the work.
    pub fn notify(&self) {
        if !self.is_pending.swap(true, Ordering::AcqRel)
            && let Some(waker) = self.waker.get()
        {
            waker.wake_by_ref();
        }
    }

    /// Call before looking for work, so that anything published later wakes the party again.
    pub fn clear(&self) {
        self.is_pending.swap(false, Ordering::AcqRel);
    }

    #[cfg(test)]
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Acquire)
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.notify();
    }
}
