//! The socket at which a node answers on its own host: its name, and both ends of a conversation.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

use super::acceptor::send_all;
use crate::sys::socket::{admin, peer_user};

fn name_start(node: &str) -> &str {
    &node[..node.floor_char_boundary(admin::NODE_NAME_LEN)]
}

/// Its name is the process's id, a random tag, and the start of the node's name.
pub(super) fn new_address(node: &str) -> io::Result<SockAddr> {
    let (process, tag) = (std::process::id(), fastrand::u32(..));
    admin::address(&format!("{process}.{tag:08x}/{}", name_start(node)))
}

/// Answers one request, if it comes from the node's own user or from root.
pub(super) fn serve(caller: &Socket, answer: impl Fn(&[u8]) -> Vec<u8>) -> io::Result<()> {
    let (user, mut request) = (peer_user(caller.as_fd())?, Vec::new());
    if user == geteuid() || user.is_root() {
        caller.set_read_timeout(Some(Duration::from_secs(1)))?;
        caller.set_write_timeout(Some(Duration::from_secs(1)))?;
        caller.take(8 << 20).read_to_end(&mut request)?;
        send_all(caller, &answer(&request))?;
    }
    Ok(())
}

/// The socket of a node on this host.
#[derive(Debug)]
pub struct LocalNode(String);

/// The sockets of the nodes whose names may begin with `prefix`.
///
/// # Errors
/// If the system's sockets cannot be listed.
pub fn local_nodes(prefix: &str) -> io::Result<Vec<LocalNode>> {
    let all = BTreeSet::from_iter(admin::list()?).into_iter().map(LocalNode);
    Ok(all.filter(|node| node.name_start().starts_with(name_start(prefix))).collect())
}

impl LocalNode {
    /// As much of the node's name as fits in a socket's.
    pub fn name_start(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }

    /// The id of its process, by its own word.
    pub fn process(&self) -> &str {
        self.0.split_once('.').unwrap_or_default().0
    }

    /// Sends a request, and returns the answer.
    ///
    /// # Errors
    /// If the node is another user's, has ended, or is silent for `timeout`.
    pub fn ask(&self, request: &[u8], timeout: Duration) -> io::Result<Vec<u8>> {
        let (mut socket, mut reply) = (Socket::new(Domain::UNIX, Type::STREAM, None)?, Vec::new());
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        socket.connect(&admin::address(&self.0)?)?;
        if peer_user(socket.as_fd())? != geteuid() && !geteuid().is_root() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        socket.write_all(request)?;
        socket.shutdown(Shutdown::Write)?;
        socket.take(256 << 20).read_to_end(&mut reply).map(|_| reply)
    }
}
