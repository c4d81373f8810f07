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

pub fn command() -> io::Result<Command> {
    let Some([program, arguments @ ..]) = LAUNCHER.get().map(Vec::as_slice) else {
        return sys::own_executable();
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}
