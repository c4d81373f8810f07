//! A sink for effects that live and die with the process.

use std::collections::BTreeMap;
use std::fmt;

use super::checkpoint::Checkpoint;
use super::group::Group;
use super::sink::Sink;
use crate::base::fault::Fault;
use crate::wire::{Name, Op, Position};

type OnPark = Box<dyn FnMut(Op<'_>, &str) + Send>;

/// Calls a handler with each op, in order, and keeps its positions in memory.
///
/// While the process lives, an op for which the handler returned `Ok` is never shown again. A new
/// process has no positions, and begins where its consumer's [`Start`](crate::Start) says.
pub struct MemorySink<F> {
    handler: F,
    on_park: Option<OnPark>,
    checkpoint: Checkpoint,
    /// Where a failed commit got to in each producer. The handler's effects cannot be taken back.
    handled: BTreeMap<Name, Position>,
}

impl<F> MemorySink<F>
where
    F: FnMut(Op<'_>) -> Result<(), Fault> + Send + 'static,
{
    /// A sink that has seen nothing.
    pub fn new(handler: F) -> Self {
        Self { handler, on_park: None, checkpoint: Checkpoint::default(), handled: BTreeMap::new() }
    }

    /// Takes the ops that [`OnFailure::Park`](super::OnFailure::Park) sets aside, each with its
    /// fault. Of an atomic group, those are the op that failed and the ones after it.
    #[must_use]
    pub fn on_park(self, on_park: impl FnMut(Op<'_>, &str) + Send + 'static) -> Self {
        Self { on_park: Some(Box::new(on_park)), ..self }
    }
}

/// Calls `visit` with the ops that no earlier attempt got past.
#[inline]
fn visit_new(
    group: &Group<'_>,
    handled: &mut BTreeMap<Name, Position>,
    mut visit: impl FnMut(Op<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    for batch in group.batches() {
        let last = match handled.get_mut(batch.producer()) {
            Some(last) => last,
            None => handled.entry(batch.name().clone()).or_default(),
        };
        for op in batch.ops() {
            if op.position() > *last {
                visit(op)?;
                *last = op.position();
            }
        }
    }
    // The resolution of a fork may lower a position.
    for advance in group.advances().iter().filter(|_| group.batches().next().is_none()) {
        handled.insert(advance.producer.clone(), advance.to);
    }
    group.forgotten().for_each(|producer| _ = handled.remove(producer));
    Ok(())
}

impl<F> Sink for MemorySink<F>
where
    F: FnMut(Op<'_>) -> Result<(), Fault> + Send + 'static,
{
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        visit_new(&group, &mut self.handled, &mut self.handler)?;
        self.checkpoint.apply(&group);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn park(&mut self, group: Group<'_>, fault: &str) -> Result<(), Fault> {
        let on_park =
            self.on_park.as_mut().ok_or("this sink has nowhere to park ops: call `on_park`")?;
        visit_new(&group, &mut self.handled, |op| {
            on_park(op, fault);
            Ok(())
        })?;
        self.checkpoint.apply(&group);
        Ok(())
    }
}

impl<F> fmt::Debug for MemorySink<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemorySink").field("checkpoint", &self.checkpoint).finish_non_exhaustive()
    }
}
