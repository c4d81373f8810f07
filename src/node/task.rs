//! The application's own state machines, which a node steps when they are woken or due.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Instant;

use super::handle::Node;
use crate::base::backoff::Backoff;
use crate::base::deadline::NoBlocking;
use crate::base::fault::{Failure, Fault, guarded};
use crate::base::job::{BoxedJob, Job, Placement, Step};
use crate::base::notifier::Notifier;
use crate::context::Command;
use crate::error::Error;
use crate::event::Event;
use crate::runtime::RunningTask;

/// Work that lives with a node, such as a protocol over a [`Channel`](crate::channel::Channel). Run it with [`Node::task`].
///
/// It is dropped when it is over, or as the node begins to shut down. What it sends then still leaves.
pub trait Task: Send + 'static {
    /// Does what can be done now. A wait in here returns an error instead of blocking.
    ///
    /// # Errors
    /// A failure or a panic is told as [`Event::TaskFailing`], and the step is taken again after a
    /// pause that grows to a second.
    fn step(&mut self, node: &Node, now: Instant) -> Result<Next, Fault>;
}

/// When a [`Task`] is to be stepped again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// When it is woken.
    Woken,
    /// At this time, or when it is woken.
    At(Instant),
    /// Never.
    Over,
}

impl From<Option<Instant>> for Next {
    fn from(deadline: Option<Instant>) -> Self {
        deadline.map_or(Self::Woken, Self::At)
    }
}

/// Where a [`Task`] runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// On the node's loop, between its reads and its writes. While it runs, every link waits.
    Loop,
    /// On a thread of its own, where it may wait for a disk or a database.
    Thread,
}

/// A task that is being set up, from [`Node::task`].
#[must_use = "a task does nothing until it is run"]
pub struct TaskBuilder {
    name: String,
    node: Node,
    place: Place,
    waker: Arc<TaskWaker>,
}

/// A job may be polled for no reason, and a task is promised more than that. So its wakes are counted apart.
struct TaskWaker {
    is_woken: AtomicBool,
    notifier: Arc<Notifier>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            self.notifier.notify();
        }
    }
}

impl Node {
    /// Begins a task. Events give its name.
    pub fn task(&self, name: &str, place: Place) -> TaskBuilder {
        let waker = Arc::new(TaskWaker { is_woken: true.into(), notifier: Notifier::new() });
        TaskBuilder { name: name.into(), node: self.lend(), place, waker }
    }
}

impl TaskBuilder {
    /// Has the task stepped soon, from any thread.
    pub fn waker(&self) -> Waker {
        self.waker.clone().into()
    }

    /// Steps the task for the first time, and from then on as it asks.
    ///
    /// # Errors
    /// If the node has shut down, or no thread can be had.
    pub fn run(self, task: impl Task) -> Result<(), Error> {
        let Self { name, node, place, waker } = self;
        let (context, notifier) = (node.state().context.clone(), waker.notifier.clone());
        if context.logs().is_closed() {
            return Err(Error::Closed);
        }
        let job = TaskJob {
            name,
            task: Some(Box::new(task)),
            running: node.state().tasks.add(notifier.clone()),
            node,
            waker,
            due: None,
            backoff: Backoff::default(),
            last_failure: None,
        };
        let job = BoxedJob::new(job, notifier);
        match place {
            Place::Loop => context.send(Command::AddJob(job)),
            Place::Thread => {
                Ok(context.executor().spawn(Placement::Thread("oncewire-task"), job)?)
            }
        }
    }
}

/// A task, with what decides when it is stepped.
struct TaskJob {
    name: String,
    /// Absent only while this is dropped.
    task: Option<Box<dyn Task>>,
    running: RunningTask,
    node: Node,
    waker: Arc<TaskWaker>,
    due: Option<Instant>,
    backoff: Backoff,
    /// The failure that the application was last told of, for as long as steps keep failing.
    last_failure: Option<String>,
}

impl TaskJob {
    fn clear_failure(&mut self) {
        if self.last_failure.take().is_some() {
            self.backoff = Backoff::default();
            self.node.state().context.events().health().failing_tasks.remove(&self.name);
        }
    }

    #[cold]
    fn fail(&mut self, failure: Failure, now: Instant) {
        let (context, reason) = (&self.node.state().context, failure.to_string());
        self.due = Some(now + self.backoff.fail(&mut context.rng()));
        if self.last_failure.replace(reason.clone()).as_ref() != Some(&reason) {
            context.events().health().failing_tasks.insert(self.name.clone(), reason.clone());
            context.events().emit(Event::TaskFailing { task: self.name.clone(), reason, failure });
        }
    }
}

impl Job for TaskJob {
    fn poll(&mut self, now: Instant) -> Step {
        let _no_blocking = NoBlocking::on_this_thread();
        let Some(task) = self.task.as_mut().filter(|_| !self.running.must_stop()) else {
            return Step::Done;
        };
        // A wake does not cut short the pause after a failure.
        let is_woken = self.last_failure.is_none() && self.waker.is_woken.load(Ordering::Acquire);
        if is_woken || self.due.is_some_and(|due| now >= due) {
            self.waker.is_woken.swap(false, Ordering::AcqRel);
            match guarded(|| task.step(&self.node, now)) {
                Ok(Next::Over) => return Step::Done,
                Ok(next) => {
                    self.due = if let Next::At(due) = next { Some(due) } else { None };
                    self.clear_failure();
                }
                Err(failure) => self.fail(failure, now),
            }
        }
        Step::Sleep(self.due)
    }

    fn handle_panic(&mut self, failure: Failure) {
        self.last_failure = None;
        self.node
            .state()
            .context
            .events()
            .emit(Event::Panicked { what: self.name.clone(), failure });
    }
}

impl Drop for TaskJob {
    fn drop(&mut self) {
        self.clear_failure();
        let (task, _no_blocking) = (self.task.take(), NoBlocking::on_this_thread());
        let _ = guarded(move || {
            drop(task);
            Ok(())
        });
    }
}

impl fmt::Debug for TaskBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskBuilder").field(&self.name).finish()
    }
}
