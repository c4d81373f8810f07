//! A one-shot slot that carries a call's result to the thread or future that waits for it.

use std::task::Waker;

use parking_lot::{Condvar, Mutex};

use super::error::CallError;
use crate::base::deadline::Deadline;

pub(super) type CallResult = Result<Vec<u8>, CallError>;

#[derive(Default)]
pub(super) struct ReplySlot {
    state: Mutex<SlotState>,
    filled: Condvar,
}

#[derive(Default)]
struct SlotState {
    result: Option<CallResult>,
    waker: Option<Waker>,
}

impl ReplySlot {
    /// Stores the result, and wakes whoever waits for it.
    pub fn fill(&self, result: CallResult) {
        let mut state = self.state.lock();
        state.result = Some(result);
        let waker = state.waker.take();
        drop(state);
        self.filled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub fn take(&self) -> Option<CallResult> {
        self.state.lock().result.take()
    }

    pub fn set_waker(&self, waker: Waker) {
        self.state.lock().waker = Some(waker);
    }

    /// Blocks until the slot holds a result. It needs no timeout, as every call has a deadline.
    pub fn wait_until_filled(&self) -> Result<(), CallError> {
        let mut state = self.state.lock();
        while state.result.is_none() {
            Deadline::NEVER.wait(&self.filled, &mut state).map_err(|_| CallError::WouldBlock)?;
        }
        Ok(())
    }
}
