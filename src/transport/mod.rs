//! What carries a link's bytes, behind two traits: TCP, with or without TLS.

mod address;
mod network;
mod tcp;
mod tls;

pub(crate) use address::{Address, Scope};
pub(crate) use network::{Network, Readiness, Socket, turn_away};
pub(crate) use tcp::{LISTENER, Tcp, connection_of};
pub use tls::{Tls, Trust};
