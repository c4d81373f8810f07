//! A network namespace, which stands for a host. It needs root.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::run;

/// It is removed when this is dropped.
pub struct Namespace(String);

impl Default for Namespace {
    fn default() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name =
            format!("oncewire-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        run(Command::new("ip").args(["netns", "add", &name]));
        let namespace = Self(name);
        namespace.ip("link set lo up");
        namespace
    }
}

impl Namespace {
    /// Two hosts, 10.0.0.1 and 10.0.0.2, joined by an interface that each calls `wire`.
    pub fn pair() -> [Self; 2] {
        let pair: [Self; 2] = Default::default();
        pair[0].ip(&format!("link add wire type veth peer name wire netns {}", pair[1].0));
        for (number, host) in (1..).zip(&pair) {
            host.ip(&format!("address add 10.0.0.{number}/24 dev wire"));
            host.ip("link set wire up");
        }
        pair
    }

    /// A switch that is 10.0.0.100, and hosts from 10.0.0.1 on. The switch calls their ports `port1` and so on.
    pub fn switched<const N: usize>() -> (Self, [Self; N]) {
        let switch = Self::default();
        switch.ip("link add bridge0 up type bridge");
        switch.ip("address add 10.0.0.100/24 dev bridge0");
        let hosts = std::array::from_fn(|index| {
            let (host, number) = (Self::default(), index + 1);
            switch.ip(&format!("link add port{number} type veth peer name wire netns {}", host.0));
            switch.ip(&format!("link set port{number} master bridge0 up"));
            host.ip(&format!("address add 10.0.0.{number}/24 dev wire"));
            host.ip("link set wire up");
            host
        });
        (switch, hosts)
    }

    pub fn ip(&self, args: &str) {
        run(self.command("ip").args(args.split(' ')));
    }

    /// The program takes the place of the process that is started, so it can be signalled.
    ///
    /// `ip netns exec` would also copy the mounts, and so keep another test's volume from going down.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.0)).arg(program);
        command
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}
