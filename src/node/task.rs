//! The application's own state machines, which a node steps when they are woken or due.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread;
use std::time::Instant;

use crossbeam_utils::sync::Parker;

use super::{Command, Node};
use crate::base::fault::{Fault, guarded};
use crate::base::patience::NoBlocking;
use crate::error::Error;
use crate::event::Event;
use crate::home::Home;
use crate::protocol::Backoff;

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
    signal: Arc<Signal>,
    parker: Option<Parker>,
}

struct Signal {
    is_woken: AtomicBool,
    is_dismissed: AtomicBool,
    is_over: AtomicBool,
    ring: Box<dyn Fn() + Send + Sync>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            (self.ring)();
        }
    }
}

impl TaskBuilder {
    pub(super) fn new(node: Node, name: &str, place: Place) -> Self {
        let parker = (place == Place::Thread).then(Parker::new);
        let (unparker, bell) = (
            parker.as_ref().map(|parker| parker.unparker().clone()),
            node.membership.bell().clone(),
        );
        let ring = move || unparker.as_ref().map_or_else(|| bell.ring(), |thread| thread.unpark());
        let signal = Signal {
            is_woken: true.into(),
            is_dismissed: false.into(),
            is_over: false.into(),
            ring: Box::new(ring),
        };
        Self { name: name.into(), node, signal: Arc::new(signal), parker }
    }

    /// Has the task stepped soon, from any thread.
    pub fn waker(&self) -> Waker {
        self.signal.clone().into()
    }

    /// Steps the task for the first time, and from then on as it asks.
    ///
    /// # Errors
    /// If the node has shut down, or no thread can be had.
    pub fn run(self, task: impl Task) -> Result<(), Error> {
        let Self { name, node, signal, parker } = self;
        let membership = node.membership.clone();
        let runner = Runner {
            name,
            task: Some(Box::new(task)),
            node,
            signal,
            due: None,
            backoff: Backoff::default(),
            told: None,
        };
        let Some(parker) = parker else {
            return membership.send(Command::AddTask(Box::new(runner)));
        };
        let leash = Leash(runner.signal.clone());
        membership.host().run_task(runner, parker)?;
        membership.send(Command::AddLeash(leash))
    }
}

/// A task, with what decides when it is stepped.
pub(crate) struct Runner {
    name: String,
    /// Absent once it is over.
    task: Option<Box<dyn Task>>,
    node: Node,
    signal: Arc<Signal>,
    pub due: Option<Instant>,
    backoff: Backoff,
    /// The failure that the application was last told of, for as long as steps keep failing.
    told: Option<String>,
}

impl Runner {
    /// The pause after a failure is not cut short.
    pub fn is_woken(&self) -> bool {
        self.told.is_none() && self.signal.is_woken.load(Ordering::Acquire)
    }

    pub fn is_over(&self) -> bool {
        self.task.is_none()
    }

    /// Steps the task if it is woken or due, and returns whether it was.
    pub fn poll(&mut self, now: Instant) -> bool {
        if self.signal.is_dismissed.load(Ordering::Acquire) {
            return self.end();
        }
        let is_due = self.is_woken() || self.due.is_some_and(|at| now >= at);
        let Some(task) = self.task.as_mut().filter(|_| is_due) else { return false };
        self.signal.is_woken.swap(false, Ordering::AcqRel);
        match guarded(|| task.step(&self.node, now)) {
            Ok(Next::Over) => _ = self.end(),
            Ok(next) => {
                self.due = if let Next::At(at) = next { Some(at) } else { None };
                self.recover();
            }
            Err(reason) => self.fail(reason, now),
        }
        true
    }

    fn recover(&mut self) {
        if self.told.take().is_some() {
            self.backoff = Backoff::default();
            self.node.membership.events().health().failing_tasks.remove(&self.name);
        }
    }

    #[cold]
    fn fail(&mut self, reason: String, now: Instant) {
        let membership = &self.node.membership;
        self.due = Some(now + self.backoff.fail(&mut membership.rng()));
        if self.told.replace(reason.clone()).as_ref() != Some(&reason) {
            membership.events().health().failing_tasks.insert(self.name.clone(), reason.clone());
            membership.events().emit(Event::TaskFailing { task: self.name.clone(), reason });
        }
    }

    /// Returns whether the task was still there.
    fn end(&mut self) -> bool {
        let Some(task) = self.task.take() else { return false };
        self.recover();
        let _ = guarded(move || {
            drop(task);
            Ok(())
        });
        self.signal.is_over.store(true, Ordering::Release);
        self.node.membership.bell().ring();
        true
    }

    /// Runs on a thread until the task is over. `parker` is the one that its waker wakes.
    pub fn spawn(mut self, parker: Parker) -> io::Result<()> {
        let run = move || {
            let _no_blocking = NoBlocking::on_this_thread();
            while !self.is_over() {
                if !self.poll(Instant::now()) {
                    self.due.map_or_else(|| parker.park(), |at| parker.park_deadline(at));
                }
            }
        };
        thread::Builder::new().name("oncewire-task".into()).spawn(run).map(drop)
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.end();
    }
}

/// The loop's hold on a task that has a thread. Dropping it ends the task.
pub(crate) struct Leash(Arc<Signal>);

impl Leash {
    pub fn dismiss(&self) {
        self.0.is_dismissed.store(true, Ordering::Release);
        (self.0.ring)();
    }

    pub fn is_over(&self) -> bool {
        self.0.is_over.load(Ordering::Acquire)
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        self.dismiss();
    }
}

impl fmt::Debug for TaskBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskBuilder").field(&self.name).finish()
    }
}
