//! The real network: a node's listeners, and the sockets that it makes.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::address::{Address, Medium, Scope, Target};
use super::network::{Network, Socket};
use super::shm::SharedMemorySocket;
use super::stream::Stream;
use super::unix::SocketFile;
use super::{tcp, unix};
use crate::error::Error;

/// No connection has this token, or the few below it.
pub(crate) const LISTENER: Token = Token(usize::MAX);
/// Room for every peer of a restarted node to redial at once.
const BACKLOG: i32 = 4096;
/// The descriptors that callers may not take, so that a flood of them leaves some for files and for status.
const HEADROOM: u64 = 4;

pub(crate) struct SystemNetwork {
    registry: Arc<Registry>,
    listeners: Vec<(socket2::Socket, Place)>,
    scope: Scope,
}

/// Where a listener is.
enum Place {
    Port,
    Path { medium: Medium, address: String, _file: SocketFile },
}

impl SystemNetwork {
    pub fn new(registry: Registry, scope: Scope) -> Self {
        Self { registry: Arc::new(registry), listeners: Vec::new(), scope }
    }

    /// Listens on a path, or on the first of a name's addresses that can be bound, which it returns.
    pub fn listen(&mut self, text: &str) -> Result<Option<SocketAddr>, Error> {
        let failed = |error| Error::Listen { address: text.into(), error };
        if let Some(Target::Local(medium, path)) = Address::parse(text)?.literal() {
            return self.listen_on_path(medium, &path, text).map(|()| None).map_err(failed);
        }
        let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in text.to_socket_addrs().map_err(failed)? {
            self.scope.check(address)?;
            bound = bound.or_else(|_| self.listen_on_port(address));
        }
        bound.map(Some).map_err(failed)
    }

    fn listen_on_port(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let socket = tcp::bind(address)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        self.add_listener(socket, Place::Port).map(|()| bound)
    }

    fn listen_on_path(&mut self, medium: Medium, path: &Path, address: &str) -> io::Result<()> {
        let (socket, _file) = unix::bind(medium, path)?;
        self.add_listener(socket, Place::Path { medium, address: address.into(), _file })
    }

    fn add_listener(&mut self, socket: socket2::Socket, place: Place) -> io::Result<()> {
        socket.listen(BACKLOG)?;
        self.registry.register(&mut SourceFd(&socket.as_raw_fd()), LISTENER, Interest::READABLE)?;
        self.listeners.push((socket, place));
        Ok(())
    }
}

impl Network for SystemNetwork {
    fn connect(&mut self, target: &Target) -> io::Result<Box<dyn Socket>> {
        let registry = self.registry.clone();
        match *target {
            Target::Tcp(address) => {
                self.scope.check(address).map_err(io::Error::other)?;
                Ok(Box::new(Stream::tcp(tcp::connect(address)?, registry)?))
            }
            Target::Local(medium, ref path) => {
                let stream = Stream::unix(unix::connect(medium, path)?, registry)?;
                Ok(match medium {
                    Medium::Socket => Box::new(stream),
                    Medium::SharedMemory => Box::new(SharedMemorySocket::dialled(stream)?),
                })
            }
        }
    }

    fn accept(&mut self) -> io::Result<Option<(Box<dyn Socket>, String)>> {
        for (listener, place) in &self.listeners {
            check_headroom(listener)?;
            let (socket, from) = match listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                accepted => accepted?,
            };
            let Place::Path { medium, address, .. } = place else {
                let from = from.as_socket().ok_or(io::ErrorKind::InvalidData)?;
                let stream = Stream::tcp(socket, self.registry.clone())?;
                return Ok(Some((Box::new(stream), from.to_string())));
            };
            let stream = Stream::unix(socket, self.registry.clone())?;
            let socket: Box<dyn Socket> = match medium {
                Medium::Socket => Box::new(stream),
                Medium::SharedMemory => Box::new(SharedMemorySocket::accepted(stream)),
            };
            return Ok(Some((socket, address.clone())));
        }
        Ok(None)
    }

    fn adopt(&mut self, stream: TcpStream) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(Stream::tcp(stream.into(), self.registry.clone())?))
    }

    fn stop_listening(&mut self) {
        self.listeners.clear();
    }
}

/// Fails as if descriptors had run out, if only the last few are free.
fn check_headroom(listener: &socket2::Socket) -> io::Result<()> {
    // A new descriptor gets the lowest free number, and the limit is one on those numbers.
    let lowest_free = listener.try_clone()?.as_raw_fd() as u64;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if lowest_free + HEADROOM >= limit => Err(Errno::MFILE.into()),
        _ => Ok(()),
    }
}
