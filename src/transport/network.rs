//! What the loop needs of a network, so that it can run over a real one or a simulated one.

use std::io::{self, IoSlice};
use std::net::TcpStream;

use rustix::process::Uid;
use rustls::pki_types::CertificateDer;

use super::address::Target;
use crate::proto::{ConnectionId, goodbye_bytes};

/// Nothing here blocks.
pub(crate) trait Network: Send {
    /// Starts to connect. The socket becomes writable, or fails a read or a write.
    fn connect(&mut self, target: &Target) -> io::Result<Box<dyn Socket>>;

    /// The next connection that waits at any listener, and where it is from.
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Socket>, String)>>;

    fn adopt(&mut self, stream: TcpStream) -> io::Result<Box<dyn Socket>>;

    fn stop_listening(&mut self);
}

/// One end of a connection. Readiness is reported on its edges.
pub(crate) trait Socket: Send {
    /// Has its readiness reported under `id`.
    fn watch(&mut self, id: ConnectionId) -> io::Result<()>;

    /// Called when it has been reported as readable, or as hung up.
    fn note_readable(&mut self) {}

    /// Stops reporting input, if [`Self::has_input`] can find that with no system call. Returns whether it can.
    fn begin_polling(&mut self) -> bool {
        false
    }

    /// Has input reported again. What has come before this is not.
    fn end_polling(&mut self) {}

    fn has_input(&self) -> bool {
        false
    }

    /// A read that does not fill `buf` has taken all there is, except perhaps the stream's end.
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize>;

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Ends the outgoing stream.
    fn finish(&mut self);

    /// Writes what it has taken and still holds.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Lets go of memory that only a busy link needs.
    fn release_buffers(&mut self) {}

    /// What the peer has proved to be its own.
    fn certificates(&self) -> &[CertificateDer<'static>] {
        &[]
    }

    /// The peer's user, if it is on this host and the kernel vouches for that.
    fn user(&self) -> Option<Uid> {
        None
    }
}

/// Says why a connection is about to be closed, if the socket takes that at once.
pub(crate) fn turn_away(socket: &mut dyn Socket, reason: &str) {
    let _ = socket.write(&[IoSlice::new(&goodbye_bytes(reason))]);
}

/// What a socket has become ready for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Readiness {
    pub readable: bool,
    pub writable: bool,
    pub hung_up: bool,
}
