//! What carries a link's bytes, behind two traits: TCP with or without TLS, Unix sockets, and shared memory.

mod address;
mod network;
mod shm;
mod stream;
mod system;
mod tcp;
mod tls;
mod unix;

pub(crate) use address::{Address, Scope, Target};
pub(crate) use network::{Network, Readiness, Socket, turn_away};
pub(crate) use stream::connection_of;
pub(crate) use system::{LISTENER, SystemNetwork};
pub use tls::{Tls, Trust};
pub(crate) use unix::check_name_of_user;
