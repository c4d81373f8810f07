//! Makes a member's calls to its arbiter, off the loop.

use std::sync::Arc;
use std::time::Instant;

use super::arbiter::{Arbiter, read_record};
use super::shared::{Shared, SharedRef};
use crate::base::fault::{Failure, Fault, guarded};
use crate::base::job::{Job, Step};
use crate::proto::ArbiterCall;
use crate::wire::{Name, SetRecord};

pub(super) struct ArbiterJob {
    pub arbiter: Box<dyn Arbiter>,
    pub producer: Name,
    pub shared: Arc<SharedRef>,
}

impl ArbiterJob {
    fn call(&mut self, call: ArbiterCall) -> Result<Option<SetRecord>, Fault> {
        if let ArbiterCall::Swap { old, new } = call {
            let expected = (old.version > 0).then(|| old.encode());
            if self.arbiter.compare_and_set(&self.producer, expected.as_deref(), &new.encode())? {
                return Ok(Some(*new));
            }
        }
        read_record(&mut self.arbiter, &self.producer)
    }
}

impl Job for ArbiterJob {
    fn poll(&mut self, _: Instant) -> Step {
        let Some(call) = self.shared.with(Shared::take_call) else {
            return Step::Done;
        };
        if let Some(call) = call {
            let reply = guarded(|| self.call(call)).map_err(|failure| failure.to_string());
            self.shared.with(|shared| shared.give_reply(reply));
        }
        Step::Sleep(None)
    }

    fn handle_panic(&mut self, panic: Failure) {
        self.shared.with(|shared| shared.give_reply(Err(panic.to_string())));
    }
}
