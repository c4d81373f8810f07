//! What a command's process does between `fork` and `exec`. This is the command's only unsafe code.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::Errno;
use rustix::process::{getpid, getppid};

use super::guard::Guard;

/// Has the kernel kill the process when the calling thread ends, and `guard` kill its group.
///
/// The process tells the guard itself, so that there is no moment at which it runs unrecorded.
pub fn end_with_this_thread(command: &mut Command, guard: Guard, slot: u16) {
    let parent = getpid();
    let prepare = move || {
        crate::sys::end_with_parent()?;
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        guard.record(slot, Some(getpid()));
        Ok(())
    };
    // SAFETY: After `fork` only async-signal-safe work is allowed. The closure makes nothing but plain
    // system calls, `Guard::record` included: it allocates nothing and takes no lock.
    unsafe { command.pre_exec(prepare) };
}
