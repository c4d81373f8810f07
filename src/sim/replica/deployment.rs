//! What each node runs when it starts.

use std::sync::Arc;

use parking_lot::Mutex;

use super::application::Application;
use super::arbiter::{SimArbiter, Store};
use super::checker::{CheckedSink, Checker};
use super::plan::Plan;
use crate::context::Storage;
use crate::sim::process::Process;
use crate::{DependsOn, Error, Start};

pub struct Deployment<'a> {
    pub plan: &'a Plan,
    pub arbiter: &'a Arc<Mutex<Store>>,
    pub checker: &'a Arc<Mutex<Checker>>,
    pub has_accepted_loss: bool,
    pub is_inline: bool,
}

pub fn address(node: usize) -> String {
    format!("127.0.0.1:{node}")
}

impl Deployment<'_> {
    /// `application` is the place for that of a member. The far node has none.
    pub fn set_up(
        &self,
        process: &mut Process,
        application: Option<&mut Option<Application>>,
    ) -> Result<(), Error> {
        let is_far = application.is_none();
        if let Some(application) = application {
            *application = Some(self.join(process)?);
        } else if self.plan.has_writer && !self.has_accepted_loss {
            let mut ring = process.host.open_ring("w".as_ref(), 4 << 10)?;
            ring.expect_consumer("p")?;
            let mut writer = process.node.producer("w", ring)?;
            writer.depend_on(DependsOn::Nothing)?;
            process.producers.push(writer);
        }
        if is_far || process.number < self.plan.local_consumers {
            self.consume(process, is_far)?;
        }
        Ok(())
    }

    fn join(&self, process: &Process) -> Result<Application, Error> {
        let (plan, number) = (self.plan, process.number);
        let mut ring = process.host.open_ring("p".as_ref(), plan.ring_len)?;
        ring.expect_consumer("far")?;
        (0..plan.local_consumers)
            .try_for_each(|node| ring.expect_consumer(&format!("state@n{node}")))?;
        let (checker, far) = (self.checker.clone(), plan.far());
        ring.offer_snapshots(move || checker.lock().snapshot(far));

        let first = (0..plan.members).filter(|_| number < plan.members);
        let first = first.map(|node| (format!("n{node}"), address(node)));
        let builder = process.node.replica("p", ring).members(first).writers("w*");
        let builder = if plan.counts_synced { builder.synced() } else { builder };
        let arbiter = SimArbiter { store: self.arbiter.clone(), node: Some(number) };
        Ok(Application::new(builder.arbiter(arbiter).join()?))
    }

    fn consume(&self, process: &mut Process, is_far: bool) -> Result<(), Error> {
        let may_start_late = self.has_accepted_loss;
        let is_rebuilt = self.plan.has_snapshots && !is_far && !may_start_late;
        let builder = process.node.consumer(if is_far { "far" } else { "state" });
        let builder = if self.plan.has_writer { builder.from("p").from("(*") } else { builder };
        let builder = builder.start(if may_start_late { Start::Latest } else { Start::First });
        let builder = if is_rebuilt { builder.accept_snapshots() } else { builder };
        let builder = if self.is_inline { builder.inline() } else { builder };
        let sink =
            CheckedSink { checker: self.checker.clone(), node: process.number, may_start_late };
        process.consumers.push(builder.run(sink)?);
        Ok(())
    }
}
