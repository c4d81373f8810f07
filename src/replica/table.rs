//! The replica sets that a node has joined.

use std::sync::Arc;

use parking_lot::Mutex;

use super::shared::SharedRef;
use crate::proto::ReplicaStatus;

#[derive(Default)]
pub(crate) struct ReplicaTable(Mutex<Vec<Arc<SharedRef>>>);

impl ReplicaTable {
    pub(super) fn add(&self, member: Arc<SharedRef>) {
        let mut members = self.0.lock();
        members.retain(|other| other.with(|_| ()).is_some());
        members.push(member);
    }

    pub fn describe(&self) -> Vec<ReplicaStatus> {
        self.0.lock().iter().filter_map(|member| member.with(|shared| shared.status())).collect()
    }
}

impl Drop for ReplicaTable {
    fn drop(&mut self) {
        self.0.get_mut().iter().for_each(|member| member.detach());
    }
}
