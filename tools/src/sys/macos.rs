//! macOS, for development. It is type-checked and has never been run.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use rustix::net::SendFlags;

/// socket2 sets `SO_NOSIGPIPE` on the sockets that it makes.
pub const SEND_FLAGS: SendFlags = SendFlags::empty();

pub fn own_executable() -> io::Result<Command> {
    std::env::current_exe().map(Command::new)
}

/// There is no such call, so only the guard ends a command.
pub fn end_with_parent() -> io::Result<()> {
    Ok(())
}

pub fn watch_for_end(_: &Child) -> Option<OwnedFd> {
    None
}

pub fn nameless_file() -> io::Result<File> {
    tempfile::tempfile()
}

pub fn tighten_sleeps() {}
