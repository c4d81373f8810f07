//! The links whose input a loop that is awake finds by looking at shared memory.

use smallvec::SmallVec;

use crate::proto::ConnectionId;

/// Each costs a look at every step, so any more have their input reported as a socket's is.
const MAX_POLLED: usize = 8;

type List = SmallVec<[ConnectionId; MAX_POLLED]>;

#[derive(Default)]
pub(super) struct PolledLinks(List);

impl PolledLinks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, id: ConnectionId) -> bool {
        self.0.contains(&id)
    }

    pub fn any(&self, holds: impl Fn(ConnectionId) -> bool) -> bool {
        self.0.iter().copied().any(holds)
    }

    pub fn to_list(&self) -> List {
        List::from_slice(&self.0)
    }

    /// Calls `begin` if there is room for the link, and adds it if that succeeds.
    pub fn add_if(&mut self, id: ConnectionId, begin: impl FnOnce() -> bool) {
        if self.0.len() < MAX_POLLED && !self.contains(id) && begin() {
            self.0.push(id);
        }
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.0.retain(|other| *other != id);
    }
}
