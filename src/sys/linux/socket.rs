//! The flags and the peers of sockets, and the sockets at which operators find nodes.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Uid;
use socket2::Type;

/// Without it, a closed peer would kill a host program that does not ignore SIGPIPE.
pub(crate) const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
pub(crate) const RECEIVE_DESCRIPTOR_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// The type of socket over which the two ends of an `shm:` link meet.
pub(crate) fn shared_memory_type() -> io::Result<Type> {
    Ok(Type::SEQPACKET)
}

/// The user at the other end of a Unix socket.
///
/// A peer in another container has the process id 0 here, which rustix's type for the answer cannot hold.
pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<Uid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: The descriptor is open, and the kernel writes at most `len` bytes to `peer`, which has so many.
    let outcome = unsafe {
        let place = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    };
    if outcome == 0 { Ok(Uid::from_raw(peer.uid)) } else { Err(io::Error::last_os_error()) }
}

/// They are abstract sockets, which leave no file behind.
#[cfg(feature = "admin")]
pub(crate) mod admin {
    use std::io;

    use socket2::{SockAddr, Socket};

    const PREFIX: &str = "oncewire-admin/";
    /// How many bytes of a node's name fit in its socket's.
    pub(crate) const NODE_NAME_LEN: usize = 64;

    pub(crate) fn address(name: &str) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0{PREFIX}{name}"))
    }

    /// Has the next `accept` return, or the one that is blocked.
    pub(crate) fn interrupt_accept(listener: &Socket) -> io::Result<()> {
        listener.shutdown(std::net::Shutdown::Read)
    }

    /// The names of those on this host. A name may come several times.
    pub(crate) fn list() -> io::Result<Vec<String>> {
        let (sockets, marker) = (std::fs::read("/proc/net/unix")?, format!(" @{PREFIX}"));
        let name = |line: &str| Some(line.split_once(&marker)?.1.into());
        Ok(String::from_utf8_lossy(&sockets).lines().filter_map(name).collect())
    }
}
