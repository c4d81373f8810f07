//! The work that runs outside the schedule's lock: the application's code.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::track::Entry;
use super::{Advance, Batch, Checkpoint, Fault, Group, Sink};

/// An application's `prepare`, with the type of its values erased.
pub(super) type Prepare = Box<dyn Fn(&Batch) -> Result<Box<dyn Any + Send>, Fault> + Send + Sync>;

/// A sink, with room for the group that it is given. It travels with its lane's one job.
pub(super) struct Kit {
    sink: Box<dyn AnySink>,
    pub entries: Vec<Entry>,
    pub advances: Vec<Advance>,
}

/// What a lane's sink is to do.
pub(super) enum Task {
    Load,
    Commit,
    /// With the fault for which the record is parked.
    Park(String),
    Sync,
    Close,
}

pub(super) enum Job {
    Prepare { track: usize, batch: Batch },
    Lane { lane: usize, kit: Box<Kit>, task: Task },
}

pub(super) enum Outcome {
    Prepared {
        track: usize,
        batch: Batch,
        result: Result<Box<dyn Any + Send>, String>,
    },
    /// Only a load gives a checkpoint.
    Done {
        lane: usize,
        kit: Box<Kit>,
        task: Task,
        result: Result<Option<Checkpoint>, String>,
    },
    Closed {
        lane: usize,
    },
}

impl Job {
    pub fn run(self, prepare: Option<&Prepare>) -> Outcome {
        match self {
            Self::Prepare { track, batch } => {
                let prepare = prepare.expect("only a consumer that prepares has raw batches");
                Outcome::Prepared { track, result: guarded(|| prepare(&batch)), batch }
            }
            Self::Lane { lane, kit, task: Task::Close } => {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(kit)));
                Outcome::Closed { lane }
            }
            Self::Lane { lane, mut kit, task } => {
                let result = guarded(|| kit.sink.perform(&task, &mut kit.entries, &kit.advances));
                Outcome::Done { lane, kit, task, result }
            }
        }
    }
}

/// Turns a failure or a panic into one printable line.
fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, String> {
    let described = || {
        work().map_err(|fault| {
            let mut text = fault.to_string();
            for cause in std::iter::successors(fault.source(), |cause| cause.source()).take(8) {
                let cause = cause.to_string();
                if !text.contains(&cause) {
                    text = format!("{text}: {cause}");
                }
            }
            text
        })
    };
    let result = catch_unwind(AssertUnwindSafe(described)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        Err(format!("panic: {}", message.or(panic.downcast_ref().copied()).unwrap_or("no message")))
    });
    result.map_err(|text| text.replace(char::is_control, " "))
}

impl Kit {
    pub fn new<T: 'static>(sink: impl Sink<T>) -> Box<Self> {
        let sink = Box::new(Typed(sink, PhantomData));
        Box::new(Self { sink, entries: Vec::new(), advances: Vec::new() })
    }
}

trait AnySink: Send {
    fn perform(
        &mut self,
        task: &Task,
        entries: &mut [Entry],
        advances: &[Advance],
    ) -> Result<Option<Checkpoint>, Fault>;
}

struct Typed<S, T>(S, PhantomData<fn(T)>);

impl<S: Sink<T>, T> AnySink for Typed<S, T> {
    fn perform(
        &mut self,
        task: &Task,
        entries: &mut [Entry],
        advances: &[Advance],
    ) -> Result<Option<Checkpoint>, Fault> {
        match task {
            Task::Load => return self.0.load().map(Some),
            Task::Commit => self.0.commit(Group::new(entries, advances))?,
            Task::Park(fault) => self.0.park(Group::new(entries, advances), fault)?,
            Task::Sync => self.0.sync()?,
            Task::Close => {}
        }
        Ok(None)
    }
}
