//! Listening on and dialling Unix sockets, and what a peer there may call itself.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{Uid, geteuid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::address::Medium;
use crate::proto::principal;

/// The two have different types, so the kernel refuses a caller that has mistaken one for the other.
fn new_socket(medium: Medium) -> io::Result<Socket> {
    let kind = match medium {
        Medium::Socket => Type::STREAM,
        Medium::SharedMemory => crate::sys::socket::shared_memory_type()?,
    };
    let socket = Socket::new(Domain::UNIX, kind, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

/// The file of a socket that this node listens on. It is removed when this is dropped.
pub(super) struct SocketFile {
    path: PathBuf,
    /// The lock file stays, or two nodes could each lock one of their own.
    _lock: File,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Replaces a socket that nobody listens on, as a killed node leaves one, and no other file.
pub(super) fn bind(medium: Medium, path: &Path) -> io::Result<(Socket, SocketFile)> {
    let in_use = |reason| io::Error::new(ErrorKind::AddrInUse, reason);
    let old = fs::symlink_metadata(path);
    if old.is_ok_and(|old| !old.file_type().is_socket()) {
        return Err(io::Error::new(ErrorKind::AlreadyExists, "that file is not a socket"));
    }
    let lock_path = path.with_added_extension("lock");
    let lock = File::options().append(true).create(true).open(lock_path)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => in_use("another node listens there"),
        TryLockError::Error(error) => error,
    })?;
    if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
        if !connect(medium, path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            return Err(in_use("another program listens there"));
        }
        fs::remove_file(path)?;
    }
    let (socket, absolute) = (new_socket(medium)?, std::path::absolute(path)?);
    socket.bind(&SockAddr::unix(path)?)?;
    Ok((socket, SocketFile { path: absolute, _lock: lock }))
}

/// It connects at once, or fails.
pub(super) fn connect(medium: Medium, path: &Path) -> io::Result<Socket> {
    let socket = new_socket(medium)?;
    match socket.connect(&SockAddr::unix(path)?) {
        Ok(()) => Ok(socket),
        Err(error) => Err(match Errno::from_io_error(&error) {
            Some(Errno::PROTOTYPE) => io::Error::other(
                "it listens for another kind of link: give both ends unix:, or both shm:",
            ),
            // That is how a node that has not started yet looks, as a closed port does over TCP.
            Some(Errno::NOENT) => {
                io::Error::new(ErrorKind::ConnectionRefused, "there is no such socket")
            }
            _ => error,
        }),
    }
}

/// This node's own user, and root, could read its key and its files, so they may give any name.
/// Any other user goes by its number.
pub(crate) fn check_name_of_user(user: Uid, node: &str) -> Result<(), String> {
    let proven = format!("uid-{}", user.as_raw());
    if user.is_root() || user == geteuid() || principal(node) == proven {
        return Ok(());
    }
    Err(format!(
        "node {node:?} runs as another user: call it {proven:?}, or that and `#` and any text"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_user_can_give_only_its_own_number() {
        let other = Uid::from_raw(geteuid().as_raw() + 1);
        let own_name = format!("uid-{}#worker", other.as_raw());
        assert_eq!(check_name_of_user(geteuid(), "office"), Ok(()));
        assert_eq!(check_name_of_user(other, &own_name), Ok(()));
        for name in ["office", "uid-0", &own_name.replace('#', "0#")] {
            assert!(check_name_of_user(other, name).is_err(), "{name}");
        }
    }
}
