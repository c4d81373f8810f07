//! The state that a queue's handles, its sink and its dispatcher share.

use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

use super::id::JobId;
use super::settings::QueueSettings;
use super::store::Store;
use crate::Consumer;
use crate::base::deadline::Changed;

/// The application's callback for a new dead letter, with the job's id and the reason.
pub(super) type OnDeath = Box<dyn Fn(&JobId, &str) + Send + Sync>;

pub(super) struct QueueShared {
    pub store: Mutex<Store>,
    /// Notified after a commit, and when the store is closed.
    pub store_changed: Changed,
    pub settings: QueueSettings,
    /// Wakes the dispatcher.
    pub waker: Waker,
    /// The consumer that feeds the queue. `None` if the queue is not running.
    pub consumer: Mutex<Option<Consumer>>,
    on_death: Option<OnDeath>,
}

impl QueueShared {
    pub fn new(
        store: Store,
        settings: QueueSettings,
        waker: Waker,
        on_death: Option<OnDeath>,
    ) -> Self {
        Self {
            store: Mutex::new(store),
            store_changed: Changed::default(),
            settings,
            waker,
            consumer: Mutex::new(None),
            on_death,
        }
    }

    /// Must be called after each commit. Applies backpressure to the consumer, unlocks the store,
    /// wakes whoever waits for a change, and reports new dead letters.
    pub fn after_commit(&self, mut store: MutexGuard<'_, Store>) {
        if let Some(consumer) = &*self.consumer.lock() {
            if store.tally().bytes >= self.settings.capacity_bytes {
                consumer.pause(
                    "its queue is full: add workers, discard dead letters, or raise its capacity",
                );
            } else {
                consumer.resume();
            }
        }
        let deaths = store.take_unreported_deaths();
        // A fair unlock hands the store to the thread that has waited longest, so that the sink and
        // the dispatcher cannot starve each other.
        MutexGuard::unlock_fair(store);
        self.store_changed.notify_all();
        self.waker.wake_by_ref();
        for (id, reason) in deaths {
            tracing::warn!("job {id} is dead: {reason}");
            if let Some(on_death) = &self.on_death {
                on_death(&id, &reason);
            }
        }
    }

    /// Asks the consumer to sync and stop. It then drops its sink, which closes the store.
    pub fn stop_consumer(&self) {
        let consumer = self.consumer.lock().take();
        if let Some(consumer) = consumer {
            consumer.ask_to_close();
        }
    }

    pub fn close_store(&self) {
        self.store.lock().close();
        self.store_changed.notify_all();
        self.waker.wake_by_ref();
    }
}
