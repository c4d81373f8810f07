//! How the command starts another process of itself.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

use crate::sys;

/// The program and its first arguments, where the command runs within another program such as Python.
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn set_launcher(launcher: Vec<OsString>) {
    let _ = LAUNCHER.set(launcher);
}

/// The process has this one's name, so that `top` and `pgrep` show what it is.
pub fn command() -> io::Result<Command> {
    launcher().map_or_else(|| std::env::current_exe().map(Command::new), Ok)
}

/// For a helper that must be of this very release, even if the program has been upgraded on disk.
pub fn command_of_same_release() -> io::Result<Command> {
    launcher().map_or_else(sys::own_executable, Ok)
}

fn launcher() -> Option<Command> {
    let (program, arguments) = LAUNCHER.get()?.split_first()?;
    let mut command = Command::new(program);
    command.args(arguments);
    Some(command)
}
