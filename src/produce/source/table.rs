//! The sources that run in a node, whether or not they are served from there now.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::status::SourceWatch;

#[derive(Default)]
pub(crate) struct SourceTable(Mutex<Vec<Weak<SourceWatch>>>);

impl SourceTable {
    /// Lists a source for as long as `watch` lives.
    pub(super) fn add(&self, watch: &Arc<SourceWatch>) {
        let mut sources = self.0.lock();
        sources.retain(|other| other.strong_count() > 0);
        sources.push(Arc::downgrade(watch));
    }

    pub fn all(&self) -> Vec<Arc<SourceWatch>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
