//! The primitives of the lock-free parts. `tests/loom.rs` compiles those parts against loom's.

pub(crate) use std::sync::Arc;
use std::sync::atomic::compiler_fence;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};

pub(crate) use parking_lot::Mutex;

pub(crate) use crate::sys::fence::{has_heavy_fence, heavy_fence};

/// It takes no instruction, and acts as a full fence towards a thread that calls [`heavy_fence`].
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(Ordering::SeqCst);
}
