//! Linux.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::SendFlags;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, set_parent_process_death_signal};

/// Keeps a send to a closed socket from raising SIGPIPE.
pub const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;

/// It is still this very program after that has been upgraded on disk.
pub fn own_executable() -> io::Result<Command> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("oncewire");
    Ok(command)
}

/// Has the kernel kill this process when the thread that started it ends. It is a plain system call.
pub fn end_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// A descriptor that is readable once `child` has ended. An old kernel gives none.
pub fn watch_for_end(child: &Child) -> Option<OwnedFd> {
    pidfd_open(Pid::from_child(child), PidfdFlags::empty()).ok()
}

pub fn nameless_file() -> io::Result<File> {
    Ok(memfd_create("job", MemfdFlags::CLOEXEC)?.into())
}

/// By default, this thread's sleeps may last 50 µs too long.
pub fn tighten_sleeps() {
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
}
