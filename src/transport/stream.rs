//! A non-blocking socket of the kernel's, in a mio registry.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::{RecvFlags, SendAncillaryBuffer, recv, send, sendmsg};
use rustix::process::Uid;
use slotmap::{Key, KeyData};
use smallvec::SmallVec;

use super::network::Socket;
use crate::proto::ConnectionId;
use crate::sys::socket::{SEND_FLAGS, peer_user};

/// Up to this many bytes are quicker to join here than for the kernel to gather.
const MAX_JOINED: usize = 512;

/// The connection whose socket was registered under a token.
pub(crate) fn connection_of(token: Token) -> ConnectionId {
    KeyData::from_ffi(token.0 as u64).into()
}

pub(super) struct Stream {
    socket: socket2::Socket,
    registry: Arc<Registry>,
    user: Option<Uid>,
}

impl Stream {
    pub fn tcp(socket: socket2::Socket, registry: Arc<Registry>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, registry, user: None })
    }

    pub fn unix(socket: socket2::Socket, registry: Arc<Registry>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { user: Some(peer_user(socket.as_fd())?), socket, registry })
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Socket for Stream {
    fn watch(&mut self, id: ConnectionId) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        let token = Token(id.data().as_ffi() as usize);
        self.registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, interest)
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.socket, buf, RecvFlags::empty())?.0)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if slices.iter().map(|slice| slice.len()).sum::<usize>() > MAX_JOINED {
            return Ok(sendmsg(
                &self.socket,
                slices,
                &mut SendAncillaryBuffer::default(),
                SEND_FLAGS,
            )?);
        }
        let mut joined = SmallVec::<[u8; MAX_JOINED]>::new();
        slices.iter().for_each(|slice| joined.extend_from_slice(slice));
        Ok(send(&self.socket, &joined, SEND_FLAGS)?)
    }

    fn finish(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn user(&self) -> Option<Uid> {
        self.user
    }
}
