//! The control for a set's latency: a bare TCP round trip to every follower, which ends when a majority has answered.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};

use crate::load::plan::Plan;
use crate::load::report::Measured;
use crate::load::tally::Tally;
use crate::signals;

const SILENCE: Duration = Duration::from_secs(5);
const BUFFER_LEN: usize = 256 << 10;

/// Answers each message with one byte, until the leader closes the connection.
pub fn follow(plan: &Plan, address: &str) -> io::Result<()> {
    let (size, mut unanswered) = (plan.size.max(1) as usize, 0);
    let answers = vec![0; BUFFER_LEN];
    let mut sockets = Sockets::new(vec![TcpStream::connect(address)?])?;
    while let Some(counts) = sockets.receive()? {
        unanswered += std::mem::take(&mut counts[0]);
        let whole = (unanswered / size).min(answers.len());
        sockets.send(&answers[..whole])?;
        unanswered -= whole * size;
    }
    Ok(())
}

pub fn lead(plan: &Plan, followers: Vec<TcpStream>) -> io::Result<Measured> {
    let (acks, message) = (followers.len().div_ceil(2), vec![0; plan.size.max(1) as usize]);
    let (mut sockets, mut tally, start) =
        (Sockets::new(followers)?, Tally::default(), Instant::now());
    let mut sent = start;
    while sent - start < plan.control_duration() && !signals::should_stop() {
        sockets.send(&message)?;
        tally.ops += 1;
        let is_released = |counts: &[usize]| {
            counts.iter().filter(|&&count| count as u64 >= tally.ops).count() >= acks
        };
        while !is_released(sockets.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?) {}
        let now = Instant::now();
        tally.latency.record((now - sent).as_nanos() as u64);
        sent = now;
    }
    Ok(Measured { tally, elapsed: start.elapsed() })
}

/// They are waited on with mio, as a node's are.
struct Sockets {
    streams: Vec<mio::net::TcpStream>,
    /// The bytes that have come on each.
    counts: Vec<usize>,
    poll: Poll,
    events: Events,
    buffer: Vec<u8>,
}

impl Sockets {
    fn new(blocking: Vec<TcpStream>) -> io::Result<Self> {
        let (poll, mut streams) = (Poll::new()?, Vec::new());
        for stream in blocking {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let mut stream = mio::net::TcpStream::from_std(stream);
            poll.registry().register(&mut stream, Token(streams.len()), Interest::READABLE)?;
            streams.push(stream);
        }
        let (counts, events) = (vec![0; streams.len()], Events::with_capacity(streams.len()));
        Ok(Self { streams, counts, poll, events, buffer: vec![0; BUFFER_LEN] })
    }

    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        for stream in &mut self.streams {
            let (mut rest, start) = (message, Instant::now());
            while !rest.is_empty() {
                match stream.write(rest) {
                    Err(error)
                        if error.kind() == io::ErrorKind::WouldBlock
                            && start.elapsed() < SILENCE =>
                    {
                        std::thread::yield_now();
                    }
                    written => rest = &rest[written?..],
                }
            }
        }
        Ok(())
    }

    /// Waits for bytes, and returns the counts. `None` is the end of a connection.
    fn receive(&mut self) -> io::Result<Option<&mut [usize]>> {
        match self.poll.poll(&mut self.events, Some(SILENCE)) {
            Ok(()) if self.events.is_empty() => return Err(io::ErrorKind::TimedOut.into()),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        for event in &self.events {
            let Token(at) = event.token();
            if event.is_read_closed() {
                return Ok(None);
            }
            // A short read has emptied the socket.
            let mut len = self.buffer.len();
            while len == self.buffer.len() {
                len = match self.streams[at].read(&mut self.buffer) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                    read => read?,
                };
                self.counts[at] += len;
            }
        }
        Ok(Some(&mut self.counts))
    }
}
