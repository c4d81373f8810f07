//! How long a call may block, and the threads on which it may not block at all.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::discriminant;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use event_listener::EventListener;
use parking_lot::{Condvar, MutexGuard};

use super::time::earlier;

thread_local! {
    static GUARDS: Cell<u32> = const { Cell::new(0) };
}

/// Marks a thread that runs a loop or handlers. A blocking call there could be waiting for that very
/// thread, so while a guard lives such calls fail instead.
#[derive(Debug)]
pub(crate) struct NoBlocking(PhantomData<*const ()>);

impl NoBlocking {
    pub fn on_this_thread() -> Self {
        GUARDS.set(GUARDS.get() + 1);
        Self(PhantomData)
    }

    /// Lets `wait` block even so. What it waits for must need nothing of this thread, or the wait must be short.
    pub fn except<T>(wait: impl FnOnce() -> T) -> T {
        let guards = GUARDS.replace(0);
        let result = wait();
        GUARDS.set(guards);
        result
    }

    pub fn applies() -> bool {
        GUARDS.get() > 0
    }
}

impl Drop for NoBlocking {
    fn drop(&mut self) {
        GUARDS.set(GUARDS.get() - 1);
    }
}

/// Wakes the threads and the tasks that wait for something to change. A lock must guard what they look at.
#[derive(Default)]
pub(crate) struct Changed {
    pub threads: Condvar,
    tasks: event_listener::Event,
    /// Notifying `tasks` takes a lock even if none waits. The waiters' own lock orders this flag.
    has_had_tasks: AtomicBool,
}

impl Changed {
    pub fn notify_all(&self) {
        self.threads.notify_all();
        if self.has_had_tasks.load(Ordering::Relaxed) {
            self.tasks.notify(usize::MAX);
        }
    }

    /// Ends at the next change. Look once more after this call, so that no change is missed.
    pub fn listen(&self) -> EventListener {
        self.has_had_tasks.store(true, Ordering::Relaxed);
        self.tasks.listen()
    }

    /// Makes a future of a blocking call: `attempt` makes the call with no time to wait, and is repeated
    /// after each change for as long as it times out. Between attempts, nothing is left half done.
    pub async fn retry<T, E: From<GaveUp>>(
        &self,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut change = None;
        loop {
            if let Some(found) = unless_timed_out(attempt())? {
                return Ok(found);
            }
            match change.take() {
                None => change = Some(self.listen()),
                Some(change) => change.await,
            }
        }
    }
}

/// What a `try_` call makes of a blocking call that was given no time to wait.
pub(crate) fn unless_timed_out<T, E: From<GaveUp>>(outcome: Result<T, E>) -> Result<Option<T>, E> {
    match outcome {
        Err(error) if discriminant(&error) == discriminant(&GaveUp::TimedOut.into()) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The same for a call that returns nothing.
pub(crate) fn is_done<E: From<GaveUp>>(outcome: Result<(), E>) -> Result<bool, E> {
    unless_timed_out(outcome).map(|done| done.is_some())
}

/// Why a call gives up instead of blocking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GaveUp {
    TimedOut,
    WouldBlock,
}

/// When a blocking call must give up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    /// A timeout that is too long to represent never runs out.
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    /// Sleeps until notified, or says why not. The caller checks its condition after each sleep.
    pub fn wait<T>(self, condvar: &Condvar, guard: &mut MutexGuard<'_, T>) -> Result<(), GaveUp> {
        self.wait_at_most(None, condvar, guard)
    }

    /// As [`Self::wait`], but also wakes at `recheck`, for a condition that notifies nobody.
    pub fn wait_at_most<T>(
        self,
        recheck: Option<Instant>,
        condvar: &Condvar,
        guard: &mut MutexGuard<'_, T>,
    ) -> Result<(), GaveUp> {
        if self.0.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(GaveUp::TimedOut);
        }
        if NoBlocking::applies() {
            return Err(GaveUp::WouldBlock);
        }
        match earlier(self.0, recheck) {
            Some(deadline) => drop(condvar.wait_until(guard, deadline)),
            None => condvar.wait(guard),
        }
        Ok(())
    }
}
