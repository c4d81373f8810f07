//! A socket that encrypts another, without blocking.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::ops::Range;

use rustls::pki_types::CertificateDer;
use rustls::{AlertDescription, CertificateError, Connection, Error};

use super::certificate::SUPPORTED;
use crate::error::LinkError;
use crate::proto::ConnectionId;
use crate::transport::network::{Socket, turn_away};
use crate::wire::{Field, FrameHeader, MAGIC, Message};

/// The most that is encrypted before it is written, and read before it is decrypted.
const STRIDE: usize = 128 << 10;
const FIRST_READ: usize = 4 << 10;

struct Secured {
    inner: Box<dyn Socket>,
    connection: Connection,
    /// It is large only while reads keep filling it.
    incoming: Vec<u8>,
    unread: Range<usize>,
    has_heard: bool,
}

/// Wraps a socket, over which `connection` has yet to make its handshake.
pub(super) fn secure(inner: Box<dyn Socket>, mut connection: Connection) -> Box<dyn Socket> {
    connection.set_buffer_limit(Some(STRIDE));
    Box::new(Secured { inner, connection, incoming: Vec::new(), unread: 0..0, has_heard: false })
}

pub(super) fn explain(error: &Error) -> String {
    use {AlertDescription as Alert, CertificateError as Theirs};
    let known = match error {
        Error::InvalidCertificate(Theirs::ExpiredContext { .. }) => {
            "the peer's certificate has expired: renew it"
        }
        Error::InvalidCertificate(Theirs::Expired) => {
            "the authority of the peer's certificate has expired: renew that, and trust the new one here"
        }
        Error::InvalidCertificate(Theirs::UnsupportedSignatureAlgorithmContext { .. }) => {
            return format!(
                "the peer's certificate is signed with an algorithm that is not supported. {SUPPORTED}"
            );
        }
        Error::AlertReceived(Alert::DecryptError) => {
            return format!(
                "the peer cannot check this node's certificate, whose algorithm may not be supported. {SUPPORTED}"
            );
        }
        Error::InvalidCertificate(Theirs::NotValidYet) => {
            "the peer's certificate is not valid yet: check both clocks"
        }
        Error::InvalidCertificate(Theirs::UnknownIssuer) => {
            "the peer's certificate is unknown here: trust its authority, or pin it"
        }
        Error::InvalidCertificate(Theirs::InvalidPurpose) => {
            "the peer's certificate is an authority's and is not pinned here, or is not for both clients and servers"
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            "the peer finds this node's certificate expired, or not valid yet, or its authority expired: renew it"
        }
        Error::AlertReceived(Alert::UnknownCA) => {
            "this node's certificate is unknown to the peer: have that trust its authority, or pin it"
        }
        other => return format!("TLS failed: {other}"),
    };
    known.into()
}

fn refusal(reason: String) -> io::Error {
    io::Error::other(LinkError::Tls(reason))
}

impl Secured {
    /// Returns whether that was all there is.
    fn fetch(&mut self) -> io::Result<bool> {
        let was_full = self.unread.end > 0 && self.unread.end == self.incoming.len();
        self.incoming
            .resize(if was_full { STRIDE } else { self.incoming.len().max(FIRST_READ) }, 0);
        self.unread = 0..0;
        self.unread.end = self.inner.read(&mut self.incoming)?;
        if self.unread.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if !std::mem::replace(&mut self.has_heard, true) && self.incoming[0] == MAGIC[0] {
            return Err(self.refuse_plaintext());
        }
        Ok(self.unread.end < self.incoming.len())
    }

    /// A node that is full says so before any handshake, and so in plaintext.
    fn refuse_plaintext(&mut self) -> io::Error {
        let message = self.incoming[self.unread.clone()].get(MAGIC.len() + FrameHeader::LEN..);
        if let Some(Ok(Message::Goodbye { reason })) =
            message.map(|mut message| Message::take(&mut message))
        {
            return io::Error::other(LinkError::ByPeer(reason));
        }
        // A hello that has yet to leave lets the peer see what is wrong too.
        let _ = self.flush();
        if let Connection::Server(_) = self.connection {
            turn_away(&mut *self.inner, "this port takes only TLS: give the node a certificate");
        }
        refusal("the peer speaks plaintext, and this node only TLS: give both certificates".into())
    }

    fn take_plaintext(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let mut reader = self.connection.reader();
        Piecemeal(reader.fill_buf()?).read(buf).inspect(|&len| reader.consume(len))
    }

    fn decrypt(&mut self) -> io::Result<()> {
        self.unread.start +=
            self.connection.read_tls(&mut Piecemeal(&self.incoming[self.unread.clone()]))?;
        let outcome = self.connection.process_new_packets().map(drop);
        // A handshake's next step, or an alert that says why it has failed. A failure shows at the next write.
        let _ = self.flush();
        outcome.map_err(|error| refusal(explain(&error)))
    }
}

impl Socket for Secured {
    fn watch(&mut self, id: ConnectionId) -> io::Result<()> {
        self.inner.watch(id)
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let (mut len, mut is_drained) = (0, false);
        while len < buf.len() {
            match self.take_plaintext(&mut buf[len..]) {
                Ok(0) => return Ok(len),
                Ok(more) => len += more,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if !self.unread.is_empty() => self.decrypt()?,
                Err(_) if is_drained && len > 0 => break,
                Err(_) => match self.fetch() {
                    Ok(is_all) => is_drained = is_all,
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(len),
                    Err(error) if len > 0 && error.kind() != ErrorKind::Other => break,
                    Err(error) => return Err(error),
                },
            }
        }
        Ok(len)
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        match self.connection.writer().write_vectored(slices)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            len => Ok(len),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.connection.wants_write() {
            self.connection.write_tls(&mut Plain(&mut *self.inner))?;
        }
        Ok(())
    }

    fn release_buffers(&mut self) {
        if self.unread.is_empty() {
            self.incoming = Vec::new();
            self.unread = 0..0;
        }
    }

    fn finish(&mut self) {
        self.connection.send_close_notify();
        let _ = self.flush();
        self.inner.finish();
    }

    fn certificates(&self) -> &[CertificateDer<'static>] {
        self.connection.peer_certificates().unwrap_or_default()
    }
}

/// Copies 2 KiB at a time. Above that, glibc uses an instruction that some processors run several
/// times slower when the two places are not aligned alike, as the parts of TLS records never are.
struct Piecemeal<'a>(&'a [u8]);

impl Read for Piecemeal<'_> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        buf.chunks_mut(2 << 10)
            .map(|piece| self.0.read(piece))
            .take_while(|len| !matches!(len, Ok(0)))
            .sum()
    }
}

struct Plain<'a>(&'a mut dyn Socket);

impl Write for Plain<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
