//! The primitives of the lock-free parts. `tests/loom.rs` compiles those parts against loom's.

pub(crate) use std::sync::Arc;
use std::sync::LazyLock;
use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

pub(crate) use parking_lot::Mutex;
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

/// It takes no instruction, and acts as a full fence towards a thread that calls [`heavy_fence`].
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}
