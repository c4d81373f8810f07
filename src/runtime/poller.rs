//! Waits for a loop's sockets, timers and doorbell with mio, and steps it.

use std::time::{Duration, Instant};
use std::{io, mem};

use mio::Token;

use super::event_loop::EventLoop;
use super::idle::{Idle, Idler};
use super::sys::Alarm;
use crate::base::doorbell::Doorbell;
use crate::base::fault::{Failure, guarded};
use crate::base::time::{Now, earlier};
use crate::event::Event;
use crate::transport::{LISTENER, Readiness, connection_of};

const WAKER: Token = Token(LISTENER.0 - 1);
const ALARM: Token = Token(LISTENER.0 - 2);
/// While every link is polled in shared memory, the kernel is asked only this often for callers and hang-ups.
const KERNEL_GAP: Duration = Duration::from_millis(1);

/// A poll, and the doorbell that ends a wait on it.
pub(crate) fn new_poll() -> io::Result<(mio::Poll, Doorbell)> {
    let poll = mio::Poll::new()?;
    let waker = mio::Waker::new(poll.registry(), WAKER)?;
    Ok((poll, Doorbell::new(move || waker.wake().expect("an eventfd can be written"))))
}

/// Dropping it closes the node's logs, consumers and channels, without waiting for any peer.
pub(crate) struct Poller {
    event_loop: EventLoop,
    poll: mio::Poll,
    events: mio::Events,
    alarm: Alarm,
    idler: Idler,
    next_kernel_check: Instant,
}

impl Poller {
    pub fn new(event_loop: EventLoop, poll: mio::Poll, idle: Idle) -> io::Result<Self> {
        let alarm = Alarm::new(poll.registry(), ALARM)?;
        Ok(Self {
            event_loop,
            poll,
            events: mio::Events::with_capacity(1024),
            alarm,
            idler: Idler::new(idle),
            next_kernel_check: Instant::now(),
        })
    }

    pub fn handle_commands(&mut self) {
        while self.event_loop.handle_commands(Now::read()) {}
    }

    /// Does what is waiting, and unless that has changed anything, waits up to `timeout` for more.
    pub fn poll(&mut self, mut timeout: Duration) -> io::Result<()> {
        let now = Now::read();
        if self.event_loop.has_work() && self.event_loop.step(now) {
            timeout = Duration::ZERO;
        }
        self.turn(now.instant, now.instant.checked_add(timeout)).map(drop)
    }

    pub fn shut_down(&mut self) {
        self.event_loop.shut_down(Now::read());
    }

    /// Runs until the node has shut down. If the loop fails first, the application is told.
    pub fn run(&mut self) {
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
        let Self { event_loop, poll, events, alarm, idler, next_kernel_check } = self;
        events.clear();
        let polls_every_link = event_loop.polls_every_link();
        let mut ask_kernel = |now: Instant| {
            if !polls_every_link || now >= *next_kernel_check {
                *next_kernel_check = now + KERNEL_GAP;
                poll.poll(events, Some(Duration::ZERO))?;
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
        deadline.map_or(Ok(()), |deadline| alarm.ring_by(deadline))?;
        event_loop.prepare_to_sleep();
        let bell = event_loop.state().context.bell();
        bell.park(|| poll.poll(events, event_loop.has_work().then_some(Duration::ZERO)))?;
        Ok(None)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.event_loop.close();
    }
}
