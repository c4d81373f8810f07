//! Two network namespaces, joined by a veth pair with the MTU of Ethernet. It takes root.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub const SENDING: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
pub const LISTENING: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

/// The namespaces are named after the harness that has made them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hosts {
    harness: u32,
}

/// The namespaces are removed when this is dropped.
pub struct Veth(pub Hosts);

impl Hosts {
    fn namespace(self, address: Ipv4Addr) -> String {
        format!("oncewire-peers-{}-{address}", self.harness)
    }

    /// Runs a program on the host that has this address.
    pub fn command(self, address: Ipv4Addr, program: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.namespace(address))).arg(program);
        command
    }
}

fn ip(line: &str) -> Result<()> {
    let output = Command::new("ip").args(line.split(' ')).output().context("install iproute2")?;
    ensure!(
        output.status.success(),
        "ip {line}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

impl Veth {
    pub fn create() -> Result<Self> {
        let veth = Self(Hosts { harness: std::process::id() });
        let [near, far] = [SENDING, LISTENING].map(|address| veth.0.namespace(address));
        ip(&format!("netns add {near}")).and_then(|()| ip(&format!("netns add {far}")))?;
        ip(&format!("-n {near} link add wire type veth peer name wire netns {far}"))?;
        for (host, address) in [(near, SENDING), (far, LISTENING)] {
            ip(&format!("-n {host} address add {address}/24 dev wire"))?;
            ip(&format!("-n {host} link set wire mtu 1500 up"))?;
            ip(&format!("-n {host} link set lo up"))?;
        }
        Ok(veth)
    }
}

impl Drop for Veth {
    fn drop(&mut self) {
        for address in [SENDING, LISTENING] {
            let _ = ip(&format!("netns delete {}", self.0.namespace(address)));
        }
    }
}
