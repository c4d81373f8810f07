//! A memory fence that one thread forces on all the others.

use std::sync::LazyLock;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether this process can use [`heavy_fence`]. The first call may take some milliseconds.
pub(crate) fn has_heavy_fence() -> bool {
    static IS_REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok());
    *IS_REGISTERED
}

/// Makes every thread of the process pass a full fence, by interrupting those that are running.
pub(crate) fn heavy_fence() {
    membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered for it");
}
