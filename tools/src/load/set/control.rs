//! The control for a set's latency: a bare TCP round trip to every follower, which ends when a majority has answered.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};

use crate::args::Idle;
use crate::load::bare_socket::SILENCE;
use crate::load::plan::Plan;
use crate::load::report::Measured;
use crate::load::tally::Tally;
use crate::signals;

/// For so long a busy node looks for work by default, and gives way between looks, before it sleeps.
const BRIEF_SPIN: Duration = Duration::from_micros(50);
const BUFFER_LEN: usize = 256 << 10;

/// Answers each message with one byte, until the leader closes the connection.
pub fn follow(plan: &Plan, address: &str) -> io::Result<()> {
    let (size, mut unanswered) = (plan.size.max(1) as usize, 0);
    let answers = vec![0; BUFFER_LEN];
    let mut sockets = Sockets::new(vec![TcpStream::connect(address)?], plan.idle)?;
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
        (Sockets::new(followers, plan.idle)?, Tally::default(), Instant::now());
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

/// They are waited on as a node's are.
struct Sockets {
    streams: Vec<mio::net::TcpStream>,
    /// The bytes that have come on each.
    counts: Vec<usize>,
    poll: Poll,
    events: Events,
    buffer: Vec<u8>,
    idle: Option<Idle>,
}

impl Sockets {
    fn new(blocking: Vec<TcpStream>, idle: Option<Idle>) -> io::Result<Self> {
        let (poll, mut streams) = (Poll::new()?, Vec::new());
        for stream in blocking {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let mut stream = mio::net::TcpStream::from_std(stream);
            poll.registry().register(&mut stream, Token(streams.len()), Interest::READABLE)?;
            streams.push(stream);
        }
        let (counts, events) = (vec![0; streams.len()], Events::with_capacity(streams.len()));
        Ok(Self { streams, counts, poll, events, buffer: vec![0; BUFFER_LEN], idle })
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

    fn wait(&mut self) -> io::Result<()> {
        let spin = match self.idle {
            None => BRIEF_SPIN,
            Some(Idle::Block) => Duration::ZERO,
            Some(Idle::Spin) => SILENCE,
        };
        let start = Instant::now();
        while start.elapsed() < spin {
            self.poll.poll(&mut self.events, Some(Duration::ZERO))?;
            if !self.events.is_empty() {
                return Ok(());
            }
            if self.idle.is_none() {
                std::thread::yield_now();
            }
        }
        self.poll.poll(&mut self.events, Some(SILENCE))
    }

    /// Waits for bytes, and returns the counts. `None` is the end of a connection.
    fn receive(&mut self) -> io::Result<Option<&mut [usize]>> {
        match self.wait() {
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
