//! Waits for a loop's sockets, timers and doorbell with mio, and steps it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, mem};

use mio::Token;
use parking_lot::Mutex;

use super::event_loop::EventLoop;
use super::idle::{Idle, Idler};
use crate::base::doorbell::Doorbell;
use crate::base::fault::{Failure, guarded};
use crate::base::time::{Now, earlier};
use crate::event::Event;
use crate::sys::alarm::Alarm;
use crate::transport::{LISTENER, Readiness, connection_of};

const WAKER: Token = Token(LISTENER.0 - 1);
const ALARM: Token = Token(LISTENER.0 - 2);
/// While every link is polled in shared memory, the kernel is asked only this often for callers and hang-ups.
const KERNEL_GAP: Duration = Duration::from_millis(1);

/// What a loop waits on.
pub(crate) struct WaitSet {
    poll: mio::Poll,
    /// Set while a task waits in the loop's place. Waking that takes no system call on its own thread.
    task: Arc<Mutex<Option<Waker>>>,
}

impl WaitSet {
    /// Returns it with the doorbell that ends a wait.
    pub fn new() -> io::Result<(Self, Doorbell)> {
        let set = Self { poll: mio::Poll::new()?, task: Arc::default() };
        let (waker, task) = (mio::Waker::new(set.registry(), WAKER)?, set.task.clone());
        let bell = Doorbell::new(move || match &*task.lock() {
            Some(task) => task.wake_by_ref(),
            None => waker.wake().expect("an eventfd can be written"),
        });
        Ok((set, bell))
    }

    pub fn registry(&self) -> &mio::Registry {
        self.poll.registry()
    }
}

/// Dropping it closes the node's logs, consumers and channels, without waiting for any peer.
pub(crate) struct Poller {
    event_loop: EventLoop,
    wait_set: WaitSet,
    events: mio::Events,
    alarm: Alarm,
    idler: Idler,
    next_kernel_check: Option<Instant>,
}

impl Poller {
    pub fn new(event_loop: EventLoop, wait_set: WaitSet, idle: Idle) -> io::Result<Self> {
        let alarm = Alarm::new(wait_set.registry(), ALARM)?;
        Ok(Self {
            event_loop,
            wait_set,
            events: mio::Events::with_capacity(1024),
            alarm,
            idler: Idler::new(idle),
            next_kernel_check: None,
        })
    }

    pub fn registry(&self) -> &mio::Registry {
        self.wait_set.registry()
    }

    pub fn handle_commands(&mut self) {
        while self.event_loop.handle_commands(Now::read()) {}
    }

    /// Does what is waiting, and unless that has changed anything, waits up to `timeout` for more.
    pub fn poll(&mut self, mut timeout: Duration) -> io::Result<()> {
        let now = Now::read();
        self.event_loop.state().context.bell().disarm();
        if self.event_loop.has_work() && self.event_loop.step(now) {
            timeout = Duration::ZERO;
        }
        self.turn(now.instant, now.instant.checked_add(timeout)).map(drop)
    }

    /// Has all new work make the poll's descriptor readable, for a wait outside this. Returns when that must end.
    pub fn prepare_for_outer_wait(&mut self) -> Option<Instant> {
        if self.arm() { self.event_loop.poll_timeout() } else { Some(Instant::now()) }
    }

    /// The same for a task, which other threads and tasks wake directly. Returns the timeout of its wait.
    #[cfg(feature = "tokio")]
    pub fn prepare_task_to_wait(&mut self, waker: &Waker) -> io::Result<Option<Duration>> {
        self.wait_set.task.lock().get_or_insert_with(|| waker.clone()).clone_from(waker);
        if self.arm() {
            self.set_alarm(self.event_loop.poll_timeout())
        } else {
            Ok(Some(Duration::ZERO))
        }
    }

    /// Handles any input on the link that has had all recent input, without asking the kernel what else is ready.
    /// Returns whether there was some.
    #[cfg(feature = "tokio")]
    pub fn step_hot_link(&mut self) -> bool {
        let now = Now::read();
        self.event_loop.state().context.bell().disarm();
        let has_read = self.event_loop.read_hot_link(now);
        if has_read {
            self.event_loop.step(now);
        }
        has_read
    }

    /// Returns `false` if there is work already, or none can ever come.
    fn arm(&mut self) -> bool {
        // The next poll must ask the kernel, which may have events left, or may be what ends the wait.
        self.next_kernel_check = None;
        let has_events_left = self.events.iter().count() == self.events.capacity();
        if has_events_left || self.event_loop.has_work() || self.has_shut_down() {
            return false;
        }
        self.event_loop.prepare_to_sleep();
        self.event_loop.state().context.bell().arm();
        !self.event_loop.has_work()
    }

    /// Returns the timeout that a wait needs besides.
    fn set_alarm(&mut self, deadline: Option<Instant>) -> io::Result<Option<Duration>> {
        deadline.map_or(Ok(None), |deadline| self.alarm.ring_by(deadline))
    }

    pub fn has_shut_down(&self) -> bool {
        self.event_loop.is_over()
    }

    pub fn shut_down(&mut self) {
        self.event_loop.shut_down(Now::read());
    }

    /// Runs until the node has shut down. If the loop fails first, the application is told.
    pub fn run(&mut self) {
        self.wait_set.task.lock().take();
        let outcome = guarded(|| {
            let mut now = Instant::now();
            while !self.event_loop.is_over() {
                now = self.turn(now, None)?;
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| self.report(failure));
    }

    fn report(&self, failure: Failure) {
        let event = Event::Panicked { what: "the node's loop".into(), failure };
        self.event_loop.state().context.events().emit(event);
    }

    /// Waits and then steps. `now` may be a little old. Returns the time of the step.
    fn turn(&mut self, now: Instant, limit: Option<Instant>) -> io::Result<Instant> {
        let found_at = match self.wait(now, limit) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => None,
            found_at => found_at?,
        };
        for event in &self.events {
            match event.token() {
                WAKER => {}
                ALARM => self.alarm.has_rung(),
                LISTENER => self.event_loop.handle_caller(),
                token => {
                    let readiness = Readiness {
                        readable: event.is_readable(),
                        writable: event.is_writable(),
                        hung_up: event.is_read_closed() || event.is_error(),
                    };
                    self.event_loop.handle_readiness(connection_of(token), readiness);
                }
            }
        }
        let now = found_at.unwrap_or_else(Now::read);
        self.event_loop.step(now);
        Ok(now.instant)
    }

    /// Returns the time at which a spin has ended, so that the step need not read the clocks again.
    fn wait(&mut self, now: Instant, limit: Option<Instant>) -> io::Result<Option<Now>> {
        let Self { event_loop, wait_set, events, idler, next_kernel_check, .. } = self;
        events.clear();
        let polls_every_link = event_loop.polls_every_link();
        let mut ask_kernel = |now: Instant| {
            if !polls_every_link || next_kernel_check.is_none_or(|due| now >= due) {
                *next_kernel_check = Some(now + KERNEL_GAP);
                wait_set.poll.poll(events, Some(Duration::ZERO))?;
            }
            io::Result::Ok(!events.is_empty())
        };
        if limit.is_some_and(|limit| now >= limit) || event_loop.has_work() {
            return ask_kernel(now).map(|_| None);
        }
        let deadline = earlier(limit, event_loop.poll_timeout());
        if deadline.is_some_and(|deadline| now >= deadline) {
            return ask_kernel(now).map(|_| None);
        }
        // The first look is always at every socket, so that a busy link starves no other.
        let mut has_looked = false;
        let ended_at = idler.spin(deadline, |now| {
            let is_later = mem::replace(&mut has_looked, true);
            Ok(is_later && (event_loop.has_work() || event_loop.read_hot_link(now))
                || ask_kernel(now.instant)?
                || event_loop.has_work())
        })?;
        if ended_at.is_some() {
            return Ok(ended_at);
        }
        let timeout = self.set_alarm(deadline)?;
        self.event_loop.prepare_to_sleep();
        self.event_loop.state().context.bell().park(|| {
            let timeout = if self.event_loop.has_work() { Some(Duration::ZERO) } else { timeout };
            self.wait_set.poll.poll(&mut self.events, timeout)
        })?;
        Ok(None)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.event_loop.close();
    }
}
