//! Dials and listens on the address at which the two ends of a test meet: a port, or a path.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::units::socket_path;

pub fn dial(address: &str, timeout: Duration) -> io::Result<Socket> {
    if let Some(path) = socket_path(address) {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        return match socket.connect_timeout(&SockAddr::unix(path)?, timeout) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::PROTOTYPE) => {
                Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "the other end is not an `oncewire load` or `serve`",
                ))
            }
            outcome => outcome.map(|()| socket),
        };
    }
    let mut stream = Err(ErrorKind::AddrNotAvailable.into());
    for target in address.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&target, timeout));
    }
    without_delay(stream?.into())
}

fn without_delay(socket: Socket) -> io::Result<Socket> {
    if !socket.local_addr()?.is_unix() {
        socket.set_tcp_nodelay(true)?;
    }
    Ok(socket)
}

/// Whether the other end of a connection is on this host.
pub fn is_local(socket: &Socket) -> io::Result<bool> {
    Ok(socket.peer_addr()?.as_socket().is_none_or(|peer| peer.ip().is_loopback()))
}

/// It never blocks, and removes its socket's file when it is dropped.
pub struct Listener {
    pub socket: Socket,
    /// With the port that was picked.
    pub address: String,
}

impl Listener {
    pub fn bind(address: &str) -> io::Result<Self> {
        let listener = match socket_path(address) {
            Some(path) => {
                remove_if_abandoned(path, address)?;
                Self { socket: UnixListener::bind(path)?.into(), address: address.into() }
            }
            None => {
                let socket = TcpListener::bind(address)?;
                Self { address: socket.local_addr()?.to_string(), socket: socket.into() }
            }
        };
        listener.socket.set_nonblocking(true).map(|()| listener)
    }

    pub fn accept(&self) -> io::Result<Socket> {
        without_delay(self.socket.accept()?.0)
    }
}

/// Removes a socket that a killed process has left, and no other file.
fn remove_if_abandoned(path: &Path, address: &str) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::other("that file is not a socket"));
    }
    match dial(address, Duration::from_secs(1)) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        _ => Ok(()),
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = socket_path(&self.address).map(fs::remove_file);
    }
}
