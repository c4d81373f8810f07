//! The flags and the peers of sockets, and the sockets at which operators find nodes.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Uid;
use socket2::Type;

/// socket2 and the standard library set `SO_NOSIGPIPE` on the sockets that they make.
pub(crate) const SEND_FLAGS: SendFlags = SendFlags::empty();
pub(crate) const RECEIVE_DESCRIPTOR_FLAGS: RecvFlags = RecvFlags::empty();

/// Memory cannot be sealed here, so a peer could crash a node by shrinking it.
pub(crate) fn shared_memory_type() -> io::Result<Type> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "shm: needs Linux, so use unix: instead"))
}

pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<Uid> {
    let (mut user, mut group) = (0, 0);
    // SAFETY: The descriptor is open, and the call writes only to the two integers.
    let outcome = unsafe { libc::getpeereid(socket.as_raw_fd(), &mut user, &mut group) };
    if outcome == 0 { Ok(Uid::from_raw(user)) } else { Err(io::Error::last_os_error()) }
}

/// They are files in a directory of the user's own.
#[cfg(feature = "admin")]
pub(crate) mod admin {
    use std::fs::{self, DirBuilder};
    use std::io;
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};
    use std::path::PathBuf;

    use socket2::{SockAddr, Socket, Type};

    pub(crate) const NODE_NAME_LEN: usize = 48;
    /// It stands for a slash in a file's name. No node's name has a control character.
    const SLASH: &str = "\u{1}";

    fn own_dir() -> io::Result<PathBuf> {
        let user = rustix::process::geteuid().as_raw();
        let dir = PathBuf::from(format!("/tmp/oncewire-admin-{user}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        if fs::symlink_metadata(&dir)?.uid() != user {
            return Err(io::Error::other(format!("{dir:?} belongs to another user: remove it")));
        }
        Ok(dir)
    }

    pub(crate) fn address(name: &str) -> io::Result<SockAddr> {
        SockAddr::unix(own_dir()?.join(name.replace('/', SLASH)))
    }

    /// A listener cannot be shut down here, so it is given a caller.
    pub(crate) fn interrupt_accept(listener: &Socket) -> io::Result<()> {
        let address = listener.local_addr()?;
        Socket::new(address.domain(), Type::STREAM, None)?.connect(&address)
    }

    pub(crate) fn list() -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().replace(SLASH, "/");
        fs::read_dir(own_dir()?)?.map(|entry| entry.map(name)).collect()
    }
}
