//! The state that a member's handle shares with its rebalancing task.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::base::deadline::Deadline;
use crate::{Consumer, WaitError};

#[derive(Default)]
pub(super) struct MemberState {
    /// The consumer of each partition that this member is running.
    pub running: Mutex<BTreeMap<u16, Consumer>>,
    phase: Mutex<Phase>,
    phase_changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Running,
    /// The application has asked to leave, and the partitions are being handed over.
    Leaving,
    Left,
}

impl MemberState {
    pub fn is_running_partition(&self, partition: u16) -> bool {
        self.running.lock().contains_key(&partition)
    }

    pub fn is_leaving(&self) -> bool {
        *self.phase.lock() != Phase::Running
    }

    pub fn has_left(&self) -> bool {
        *self.phase.lock() == Phase::Left
    }

    /// Asks the rebalancing task to leave the group, and waits until it has.
    pub fn leave(&self, rebalancer: &Waker, timeout: Duration) -> Result<(), WaitError> {
        let deadline = Deadline::after(timeout);
        let mut phase = self.phase.lock();
        if *phase == Phase::Running {
            *phase = Phase::Leaving;
        }
        rebalancer.wake_by_ref();
        while *phase != Phase::Left {
            deadline.wait(&self.phase_changed, &mut phase)?;
        }
        Ok(())
    }

    pub fn mark_left(&self) {
        *self.phase.lock() = Phase::Left;
        self.phase_changed.notify_all();
    }
}
