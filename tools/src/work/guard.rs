//! A second process that kills the commands' process groups if `work` is killed.
//!
//! The kernel can kill a child when its parent dies, but not what that child has started, such as the
//! programs of a shell script. The guard is told each slot's group over a socket, and acts when that closes.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::Context;
use rustix::net::send;
use rustix::process::{Pid, Signal, kill_process_group};
use socket2::{Domain, Socket, Type};

use crate::{own, sys};

/// The worker's end of the socket.
#[derive(Clone)]
pub struct Guard(Arc<Socket>);

impl Guard {
    pub fn start() -> anyhow::Result<Self> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let mut command = own::command_of_same_release()?;
        command.arg("guard").process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // It is never waited for, as it ends only after this process has.
        command.spawn().context("cannot start the process that guards the commands")?;
        Ok(Self(Arc::new(ours)))
    }

    /// Says which process group a slot has now. It is called after `fork`, so it must not allocate or lock.
    pub fn record(&self, slot: u16, group: Option<Pid>) {
        let message = u64::from(slot) << 32 | Pid::as_raw(group) as u64;
        // If the guard has been killed, the kernel still ends each command's own process.
        let _ = send(&*self.0, &message.to_le_bytes(), sys::SEND_FLAGS);
    }
}

/// The guard's process. It ignores the signals that stop `work`, and ends when that has.
pub fn run() -> anyhow::Result<()> {
    let (mut groups, mut bytes) = (BTreeMap::new(), [0; 8]);
    let is_socket = rustix::net::sockopt::socket_type(io::stdin()).is_ok();
    anyhow::ensure!(is_socket, "only `oncewire work` runs this");
    while io::stdin().read_exact(&mut bytes).is_ok() {
        let message = u64::from_le_bytes(bytes);
        groups.insert((message >> 32) as u16, Pid::from_raw((message as i32).max(0)));
    }
    for group in groups.into_values().flatten().filter(|group| !group.is_init()) {
        // It may have ended by itself.
        let _ = kill_process_group(group, Signal::KILL);
    }
    Ok(())
}
