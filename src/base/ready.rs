//! A list on which other threads put the things that a loop should look at.
//!
//! It is why a step of the loop costs what is ready, and not what exists.

use std::sync::Arc;
use std::task::{Wake, Waker};

use crossbeam_queue::{ArrayQueue, SegQueue};

use super::doorbell::Doorbell;

/// Pushing takes no lock. Each key should be behind a [`Notifier`](super::notifier::Notifier),
/// which lists it at most once and so bounds the list.
pub(crate) struct ReadyList<K> {
    /// Used first, because it never allocates.
    few: ArrayQueue<K>,
    many: SegQueue<K>,
    bell: Arc<Doorbell>,
}

impl<K: Copy + Send + Sync + 'static> ReadyList<K> {
    pub fn new(bell: Arc<Doorbell>) -> Arc<Self> {
        Arc::new(Self { few: ArrayQueue::new(64), many: SegQueue::new(), bell })
    }

    /// A waker that puts `key` on the list.
    pub fn waker(self: &Arc<Self>, key: K) -> Waker {
        Arc::new(KeyWaker { list: self.clone(), key }).into()
    }

    pub fn push(&self, key: K) {
        if let Err(key) = self.few.push(key) {
            self.many.push(key);
        }
        self.bell.ring();
    }

    pub fn is_empty(&self) -> bool {
        self.few.is_empty() && self.many.is_empty()
    }

    /// Moves the keys that are listed now to `keys`. Those that are pushed meanwhile stay for the next call.
    pub fn take(&self, keys: &mut Vec<K>) {
        if !self.is_empty() {
            keys.extend((0..self.few.len()).map_while(|_| self.few.pop()));
            keys.extend((0..self.many.len()).map_while(|_| self.many.pop()));
        }
    }
}

struct KeyWaker<K> {
    list: Arc<ReadyList<K>>,
    key: K,
}

impl<K: Copy + Send + Sync + 'static> Wake for KeyWaker<K> {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.list.push(self.key);
    }
}
