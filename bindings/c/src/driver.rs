//! A node within the caller's own loop.

use std::cell::{RefCell, RefMut};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::thread::{self, ThreadId};
use std::time::Instant;

use crate::boundary::{Outcome, free, guard, output, required, timeout};
use crate::node::{Config, Node};
use crate::status::{Failure, Status};

/// The loop of a node that has no thread of its own.
pub struct Driver {
    driver: RefCell<oncewire::Driver>,
    descriptor: c_int,
    thread: ThreadId,
}

impl Driver {
    fn get(driver: Option<&Self>) -> Outcome<RefMut<'_, oncewire::Driver>> {
        let driver = required(driver, "driver")?;
        if driver.thread != thread::current().id() {
            return Err(Failure::invalid("a driver works only on the thread that made it"));
        }
        let within = |_| Failure::invalid("a callback may not use the driver that runs it");
        driver.driver.try_borrow_mut().map_err(within)
    }
}

/// Makes a node that works only while this thread polls `driver`. A config serves for one attempt.
///
/// While the driver lives, a call on this thread that would have to wait is ONCEWIRE_WOULD_BLOCK.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_node_build(
    config: Option<&mut Config>,
    node: Option<&mut MaybeUninit<Option<Box<Node>>>>,
    driver: Option<&mut MaybeUninit<Option<Box<Driver>>>>,
) -> Status {
    guard(|| {
        let (node_place, driver_place) = (output(node, "node"), output(driver, "driver"));
        let (node_place, driver_place) = (node_place?, driver_place?);
        let (node, driver) = Config::take(config)?.build()?;
        let (descriptor, thread) = (driver.as_raw_fd(), thread::current().id());
        *node_place = Some(Box::new(Node(node)));
        *driver_place = Some(Box::new(Driver { driver: driver.into(), descriptor, thread }));
        Ok(())
    })
}

/// The descriptor to wait on for reading, in a loop of your own. It stays the driver's. For NULL it is -1.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_driver_fd(driver: Option<&Driver>) -> c_int {
    driver.map_or(-1, |driver| driver.descriptor)
}

/// Gives the timeout for a wait on the descriptor, as poll(2) takes it. Call it before each such wait.
///
/// From then until the next poll, any new work makes the descriptor readable.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_driver_next_timeout(
    driver: Option<&Driver>,
    timeout_ms: Option<&mut MaybeUninit<c_int>>,
) -> Status {
    guard(|| {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        let left_ms =
            Driver::get(driver)?.next_deadline().map(|it| left(it).as_micros().div_ceil(1000));
        let left_ms = left_ms.map_or(-1, |ms| ms.try_into().unwrap_or(c_int::MAX));
        required(timeout_ms, "timeout_ms")?.write(left_ms);
        Ok(())
    })
}

/// Sends what has been appended, waits up to the timeout for something to happen, and handles it.
///
/// Inline sinks are called within it. After a wait of your own, give it a timeout of 0.
/// Once the node has been freed and has shut down, it is ONCEWIRE_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn oncewire_driver_poll(driver: Option<&Driver>, timeout_ms: i64) -> Status {
    guard(|| {
        let mut driver = Driver::get(driver)?;
        if driver.has_shut_down() {
            return Err(oncewire::Error::Closed.into());
        }
        Ok(driver.poll(timeout(timeout_ms)).map_err(oncewire::Error::Io)?)
    })
}

/// Shuts the driver's node down, and frees the driver. It may be NULL.
///
/// On another thread, or within a callback, it fails and frees nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oncewire_driver_free(driver: *mut Driver) -> Status {
    guard(|| {
        // SAFETY: It is null, or a live handle.
        if let Some(live) = unsafe { driver.as_ref() } {
            drop(Driver::get(Some(live))?);
            // SAFETY: It came from a `Box`, and no poll is using it.
            free(Some(unsafe { Box::from_raw(driver) }));
        }
        Ok(())
    })
}
