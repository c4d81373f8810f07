//! A ring that has lost unsynced ops, while consumers hand them back.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::ring::Ring;
use super::store::Store;
use crate::base::deadline::{Changed, Deadline, GaveUp};
use crate::wire::record::Records;
use crate::wire::{Name, Position};

/// The loop fills the ring, and the application waits until nobody is silent.
pub(crate) struct Recall {
    producer: Name,
    /// Where the ring ended when it was opened.
    head: Position,
    state: Mutex<State>,
    changed: Changed,
}

struct State {
    /// Absent once the recall is over.
    ring: Option<Ring>,
    /// The consumers that may hold lost ops, and have not answered.
    silent: BTreeSet<Name>,
    is_cancelled: bool,
}

impl Recall {
    pub fn new(producer: Name, ring: Ring) -> Self {
        let (head, silent) = (ring.store().head(), ring.store().holders_of_lost_ops());
        let state = State { ring: Some(ring), silent, is_cancelled: false };
        Self { producer, head, state: Mutex::new(state), changed: Changed::default() }
    }

    pub fn producer(&self) -> &Name {
        &self.producer
    }

    pub fn changed(&self) -> &Changed {
        &self.changed
    }

    pub fn head(&self) -> Position {
        self.head
    }

    pub fn silent(&self) -> Vec<String> {
        self.state.lock().silent.iter().map(Name::to_string).collect()
    }

    /// Waits until nobody is silent, and returns `false` if the recall is cancelled first.
    pub fn wait(&self, deadline: Deadline) -> Result<bool, GaveUp> {
        let mut state = self.state.lock();
        while !state.silent.is_empty() && !state.is_cancelled {
            deadline.wait(&self.changed.threads, &mut state)?;
        }
        Ok(state.silent.is_empty())
    }

    /// Says that no more answers can come, as the node has shut down.
    pub fn cancel(&self) {
        self.state.lock().is_cancelled = true;
        self.changed.notify_all();
    }

    /// Ends the recall. The ring is given only once.
    pub fn take_ring(&self) -> Option<Ring> {
        self.state.lock().ring.take()
    }

    fn change(&self, change: impl FnOnce(&mut Store, &mut BTreeSet<Name>)) {
        if let State { ring: Some(ring), silent, .. } = &mut *self.state.lock() {
            change(ring.store_mut(), silent);
            self.changed.notify_all();
        }
    }

    /// The records must have been checked.
    pub fn take_back(&self, records: Records<'_>) {
        self.change(|store, silent| {
            store.take_back(records);
            // The sent mark may show that all that was ever sent is back.
            if store.holders_of_lost_ops().is_empty() {
                silent.clear();
            }
        });
    }

    pub fn note_answer(&self, consumer: &Name) {
        self.change(|_, silent| _ = silent.remove(consumer));
    }

    /// Notes how far a peer has got. Under a higher term, there is nothing left to wait for.
    pub fn observe(&self, position: Position) {
        self.change(|store, silent| {
            if store.observe(position) {
                silent.clear();
            }
        });
    }
}
