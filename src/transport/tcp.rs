//! The real network: non-blocking sockets in a mio registry.

use std::io::{self, IoSlice, Read};
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::SendFlags;
use slotmap::{Key, KeyData};
use socket2::{Domain, Type};

use super::address::{Address, Scope};
use super::network::{Network, Socket};
use crate::error::Error;
use crate::proto::ConnectionId;

/// No connection has this token, or the few below it.
pub(crate) const LISTENER: Token = Token(usize::MAX);

/// The connection whose socket was registered under a token.
pub(crate) fn connection_of(token: Token) -> ConnectionId {
    KeyData::from_ffi(token.0 as u64).into()
}

/// Room for every peer of a restarted node to redial at once.
const BACKLOG: i32 = 4096;

pub(crate) struct Tcp {
    registry: Arc<Registry>,
    listeners: Vec<socket2::Socket>,
    scope: Scope,
}

struct Stream {
    socket: socket2::Socket,
    registry: Arc<Registry>,
}

impl Tcp {
    pub fn new(registry: Registry, scope: Scope) -> Self {
        Self { registry: Arc::new(registry), listeners: Vec::new(), scope }
    }

    /// Listens on the first of the name's addresses that can be bound.
    pub fn listen(&mut self, text: &str) -> Result<SocketAddr, Error> {
        Address::parse(text)?;
        let failed = |error| Error::Listen { address: text.into(), error };
        let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in text.to_socket_addrs().map_err(failed)? {
            self.scope.check(address)?;
            bound = bound.or_else(|_| self.bind(address));
        }
        bound.map_err(failed)
    }

    fn bind(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        self.listeners.push(socket);
        Ok(bound)
    }

    fn stream(&self, socket: socket2::Socket) -> io::Result<Box<dyn Socket>> {
        socket.set_nonblocking(true)?;
        Ok(Box::new(Stream { socket, registry: self.registry.clone() }))
    }
}

impl Network for Tcp {
    fn connect(&mut self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        self.scope.check(address).map_err(io::Error::other)?;
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        match socket.connect(&address.into()) {
            Err(error)
                if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                Err(error)
            }
            _ => self.stream(socket),
        }
    }

    fn accept(&mut self) -> io::Result<Option<(Box<dyn Socket>, SocketAddr)>> {
        for listener in &self.listeners {
            match listener.accept() {
                Ok((socket, from)) => {
                    let from = from.as_socket().ok_or(io::ErrorKind::InvalidData)?;
                    socket.set_tcp_nodelay(true)?;
                    return Ok(Some((self.stream(socket)?, from)));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn adopt(&mut self, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        stream.set_nodelay(true)?;
        self.stream(stream.into())
    }

    fn stop_listening(&mut self) {
        self.listeners.clear();
    }
}

impl Socket for Stream {
    fn watch(&mut self, id: ConnectionId) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        let token = Token(id.data().as_ffi() as usize);
        self.registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, interest)
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buf)
    }

    /// Without the flag, a closed peer would kill a host program that does not ignore SIGPIPE.
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.send_vectored_with_flags(slices, SendFlags::NOSIGNAL.bits() as i32)
    }

    fn finish(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
