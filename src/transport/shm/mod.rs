//! A link's bytes in shared memory, beside a Unix socket that carries none of them.
//!
//! The end that dials makes the memory, and sends its descriptor. After that the socket only wakes an
//! end that sleeps, with a message of one byte, and tells each when the other has gone.

mod memory;
mod pipes;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, recvmsg,
    sendmsg,
};
use rustix::process::Uid;

use self::memory::SharedMemory;
use self::pipes::{MEMORY_LEN, Pipes};
use super::network::Socket;
use super::stream::Stream;
use crate::proto::{ConnectionId, Side};
use crate::sys::socket::{RECEIVE_DESCRIPTOR_FLAGS, SEND_FLAGS};

/// It comes with the descriptor, and names the memory's layout.
const GREETING: &[u8] = b"oncewire shm 1";
/// An honest peer has only a few wake-ups on their way, so a flood of them is not read in one go.
const MAX_WAKE_UPS: usize = 16;

pub(super) struct SharedMemorySocket {
    socket: Stream,
    /// The end that has accepted has none until the descriptor arrives.
    pipes: Option<Pipes>,
    has_wake_ups: bool,
    is_closed: bool,
    is_polled: bool,
}

impl SharedMemorySocket {
    pub fn dialled(socket: Stream) -> io::Result<Self> {
        let (memory, descriptor) = SharedMemory::create(MEMORY_LEN)?;
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let pipes = Pipes::new(memory, Side::Dialled);
        // Neither end reads before its socket has been readable, and a write may take the greeting from it.
        pipes.mark_both_asleep();
        sendmsg(&socket, &[IoSlice::new(GREETING)], &mut control, SEND_FLAGS)?;
        Ok(Self { pipes: Some(pipes), ..Self::accepted(socket) })
    }

    pub fn accepted(socket: Stream) -> Self {
        Self { socket, pipes: None, has_wake_ups: false, is_closed: false, is_polled: false }
    }
}

#[derive(PartialEq)]
enum WakeUps {
    Taken,
    More,
    Closed,
}

/// Reads the messages whose only purpose was to make the socket readable.
fn take_wake_ups(socket: &mut Stream) -> WakeUps {
    for _ in 0..MAX_WAKE_UPS {
        match socket.read(&mut [0]) {
            Ok(1..) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return WakeUps::Taken,
            Ok(0) | Err(_) => return WakeUps::Closed,
        }
    }
    WakeUps::More
}

/// The pipes, or `WouldBlock` if their descriptor has yet to come.
fn receive_pipes<'a>(pipes: &'a mut Option<Pipes>, socket: &Stream) -> io::Result<&'a mut Pipes> {
    if let Some(pipes) = pipes {
        return Ok(pipes);
    }
    let (mut text, mut space) = ([0; 32], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RECEIVE_DESCRIPTOR_FLAGS;
    let len = recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, flags)?.bytes;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let Some(descriptor) = descriptor.filter(|_| text[..len] == *GREETING) else {
        return Err(io::Error::other("no shared memory has come from it"));
    };
    Ok(pipes.insert(Pipes::new(SharedMemory::open(descriptor, MEMORY_LEN)?, Side::Accepted)))
}

/// A failure needs no handling: either the peer has wake-ups to read already, or it has gone.
fn wake_peer(socket: &mut Stream) {
    let _ = socket.write(&[IoSlice::new(&[0])]);
}

impl Socket for SharedMemorySocket {
    fn watch(&mut self, id: ConnectionId) -> io::Result<()> {
        self.socket.watch(id)
    }

    fn note_readable(&mut self) {
        self.has_wake_ups = true;
    }

    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let pipes = receive_pipes(&mut self.pipes, &self.socket)?;
        // The socket's end is looked for first, so that all that was written before it is still read.
        if self.has_wake_ups {
            let outcome = take_wake_ups(&mut self.socket);
            self.has_wake_ups = outcome == WakeUps::More;
            self.is_closed |= outcome == WakeUps::Closed;
        }
        let mut len = pipes.read(buf)?;
        if len < buf.len() && !self.is_polled {
            pipes.await_input();
            len += pipes.read(&mut buf[len..])?;
        }
        if len == 0 && !self.is_closed {
            return Err(ErrorKind::WouldBlock.into());
        }
        if pipes.take_sleeping_writer() {
            wake_peer(&mut self.socket);
        }
        Ok(len)
    }

    /// epoll reports the socket as writable with each wake-up, and so a blocked writer is tried again.
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let pipes = receive_pipes(&mut self.pipes, &self.socket)?;
        let mut len = pipes.write(slices)?;
        if len == 0 {
            pipes.await_room();
            len = pipes.write(slices)?;
        }
        if len == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        if pipes.take_sleeping_reader() {
            wake_peer(&mut self.socket);
        }
        Ok(len)
    }

    fn finish(&mut self) {
        self.socket.finish();
    }

    fn begin_polling(&mut self) -> bool {
        self.is_polled = self.pipes.as_ref().inspect(|pipes| pipes.stop_awaiting_input()).is_some();
        self.is_polled
    }

    fn end_polling(&mut self) {
        self.is_polled = false;
        self.pipes.iter().for_each(Pipes::await_input);
    }

    fn has_input(&self) -> bool {
        self.pipes.as_ref().is_some_and(Pipes::has_input)
    }

    fn user(&self) -> Option<Uid> {
        self.socket.user()
    }
}
