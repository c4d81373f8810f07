//! A command's process, which leads a group of its own so that all it starts can be killed with it.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::bail;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process_group};

use super::guard::Guard;
use super::pre_exec;
use super::stderr_tail::StderrTail;
use crate::args::Work;

/// Fails if there is no such program, before a job is taken for it.
pub fn check_command(args: &Work) -> anyhow::Result<()> {
    let program = Path::new(&args.command[0]);
    let can_run = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        if !can_run(program) {
            bail!("cannot run {program:?}: it is missing, or is not executable");
        }
    } else if let Some(dirs) = std::env::var_os("PATH")
        && !std::env::split_paths(&dirs).any(|dir| can_run(&dir.join(program)))
    {
        bail!("cannot run {program:?}: there is no such program on PATH");
    }
    Ok(())
}

/// Starts the commands of one slot, one after another.
#[derive(Clone, Copy)]
pub struct Launcher<'a> {
    pub command: &'a [OsString],
    pub guard: &'a Guard,
    pub slot: u16,
    pub stderr: &'a StderrTail,
}

impl<'a> Launcher<'a> {
    /// The calling thread must outlive the process.
    pub fn spawn(
        self,
        set_up: impl FnOnce(&mut Command) -> &mut Command,
    ) -> io::Result<Process<'a>> {
        let mut command = Command::new(&self.command[0]);
        // The service manager is to hear from us alone.
        command.args(&self.command[1..]).process_group(0).env_remove("NOTIFY_SOCKET");
        command.stderr(Stdio::piped());
        pre_exec::end_with_this_thread(&mut command, self.guard.clone(), self.slot);
        let child =
            set_up(&mut command).spawn().inspect_err(|_| self.guard.record(self.slot, None))?;
        let ended = crate::sys::watch_for_end(&child);
        let mut process = Process { child, ended, launcher: self };
        self.stderr.follow(process.child.stderr.take().expect("it was asked for"))?;
        Ok(process)
    }
}

/// It is killed, with its group, unless it has ended by the time this is dropped.
pub struct Process<'a> {
    child: Child,
    /// It is readable once the command has ended, where the system can tell.
    ended: Option<OwnedFd>,
    launcher: Launcher<'a>,
}

impl Process<'_> {
    pub fn take_pipes(&mut self) -> (ChildStdin, ChildStdout) {
        self.child.stdin.take().zip(self.child.stdout.take()).expect("both were asked for")
    }

    /// Kills all that is left of its group, whether or not it has ended itself.
    pub fn kill_group(&self) {
        // There may be nothing left.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
    }

    /// Waits up to `time` for its end, or for one of `others` to be ready.
    pub fn wait(
        &mut self,
        others: Vec<PollFd<'_>>,
        time: Duration,
    ) -> io::Result<Option<ExitStatus>> {
        let mut watched = others;
        watched.extend(self.ended.iter().map(|ended| PollFd::new(ended, PollFlags::IN)));
        // A signal ends the wait early, which does no harm.
        let _ = poll(&mut watched, Timespec::try_from(time).ok().as_ref());
        self.child.try_wait()
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.kill_group();
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
        self.launcher.guard.record(self.launcher.slot, None);
    }
}
