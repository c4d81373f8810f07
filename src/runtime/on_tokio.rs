//! Runs a node's loop as a task of tokio's.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::poller::Poller;

/// `descriptor` is the one on which the poller would wait.
pub(crate) async fn run_on_tokio(
    poller: &RefCell<Poller>,
    descriptor: BorrowedFd<'_>,
) -> io::Result<()> {
    // SAFETY: A `BorrowedFd` stays open, and the same, for as long as it lives.
    let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
    let mut timer = pin!(tokio::time::sleep(Duration::MAX));
    let mut has_yielded = false;
    let mut turn = |context: &mut Context<'_>| {
        // It ends on `Pending`, so tokio wakes this task at the descriptor's next event.
        let mut is_readable = false;
        while let Poll::Ready(ready) = descriptor.poll_read_ready(context) {
            ready?.clear_ready();
            is_readable = true;
        }
        let mut poller = poller.borrow_mut();
        // A task that a handler has woken runs before the rest of this turn, so that its answer leaves sooner.
        has_yielded = is_readable && !has_yielded && poller.step_hot_link();
        if has_yielded {
            context.waker().wake_by_ref();
            return Ok(false);
        }
        poller.poll(Duration::ZERO)?;
        match poller.prepare_task_to_wait(context.waker())? {
            // tokio's timers would make that a whole millisecond.
            Some(Duration::ZERO) => context.waker().wake_by_ref(),
            Some(timeout) => {
                timer.as_mut().reset(tokio::time::Instant::now() + timeout);
                if timer.as_mut().poll(context).is_ready() {
                    context.waker().wake_by_ref();
                }
            }
            None => {}
        }
        Ok(poller.has_shut_down())
    };
    poll_fn(|context| match turn(context) {
        Ok(false) => Poll::Pending,
        outcome => Poll::Ready(outcome.map(drop)),
    })
    .await
}
