//! The addresses that a node listens on and dials.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::error::Error;

/// The longest path that a Unix socket can have.
const MAX_PATH: usize = 107;

/// Text of the form `HOST:PORT`, `unix:PATH` or `shm:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(String);

/// What can be dialled with no lookup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Tcp(SocketAddr),
    Local(Medium, PathBuf),
}

/// What carries the bytes between two nodes that meet at a Unix socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Socket,
    SharedMemory,
}

/// Text such as `unix:7400` names a port of a host called `unix`.
fn split_local(text: &str) -> Option<(Medium, &str)> {
    let (medium, path) = match text.split_once(':')? {
        ("unix", path) => (Medium::Socket, path),
        ("shm", path) => (Medium::SharedMemory, path),
        _ => return None,
    };
    let is_path = !path.is_empty() && !path.contains('\0') && path.parse::<u16>().is_err();
    is_path.then_some((medium, path))
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let local = split_local(text);
        if let Some((_, path)) = local.filter(|(_, path)| path.len() > MAX_PATH) {
            return Err(Error::Setting(format!(
                "a socket's path has at most {MAX_PATH} bytes, and this one has {}: choose a shorter one, or a relative one",
                path.len()
            )));
        }
        let is_host = |host: &str| {
            !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
        };
        let is_named = text
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
        if local.is_some() || is_named && text.len() <= 260 || text.parse::<SocketAddr>().is_ok() {
            Ok(Self(text.into()))
        } else {
            Err(Error::Address(text.chars().take(260).collect()))
        }
    }

    /// The address itself, if it needs no lookup.
    pub fn literal(&self) -> Option<Target> {
        let local = split_local(&self.0).map(|(medium, path)| Target::Local(medium, path.into()));
        local.or_else(|| self.0.parse().ok().map(Target::Tcp))
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How far a node's links may reach.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Loopback,
    Anywhere,
}

impl Scope {
    pub fn check(self, address: SocketAddr) -> Result<(), Error> {
        match self {
            Self::Loopback if !address.ip().to_canonical().is_loopback() => {
                Err(Error::Plaintext(address.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// A name is checked once it has been looked up.
    pub fn parse(self, text: &str) -> Result<Address, Error> {
        let address = Address::parse(text)?;
        if let Some(Target::Tcp(literal)) = address.literal() {
            self.check(literal)?;
        }
        Ok(address)
    }
}
