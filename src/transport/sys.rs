//! A system call that rustix does not wrap soundly for every caller.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Uid;

/// The user at the other end of a Unix socket.
///
/// A peer in another container has the process id 0 here, which rustix's type for the answer cannot hold.
pub(super) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<Uid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: The descriptor is open, and the kernel writes at most `len` bytes to `peer`, which has so many.
    let outcome = unsafe {
        let place = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
    };
    if outcome == 0 { Ok(Uid::from_raw(peer.uid)) } else { Err(io::Error::last_os_error()) }
}
