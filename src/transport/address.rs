//! The addresses that a node listens on and dials.

use std::fmt;
use std::net::SocketAddr;

use crate::error::Error;

/// Text of the form `HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(String);

impl Address {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let is_host = |host: &str| {
            !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
        };
        let is_named = text
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
        if is_named && text.len() <= 260 || text.parse::<SocketAddr>().is_ok() {
            Ok(Self(text.into()))
        } else {
            Err(Error::Address(text.chars().take(260).collect()))
        }
    }

    /// The address itself, if it needs no lookup.
    pub fn literal(&self) -> Option<SocketAddr> {
        self.0.parse().ok()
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
        address.literal().map_or(Ok(()), |literal| self.check(literal)).map(|()| address)
    }
}
