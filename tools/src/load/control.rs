//! The raw TCP control: the least that two processes can do to move the same ops.
//!
//! For a stream, one end copies records, each after its length, into writes of 256 KiB with one
//! CRC apiece, and the other checks the CRC and walks the records. For a ping, one message goes to
//! and fro, with a mio wait, a read and a write at each end, or spinning on the read. There is no ring,
//! credit or commit. Under TLS a stream goes through bare rustls, and a ping stays raw.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use socket2::SockRef;

use super::bare_tls;
use super::exchange::{read_message, write_message};
use super::pace::{Next, Pace};
use super::payload::wall_ns;
use super::plan::Plan;
use super::report::Measured;
use super::tally::Tally;
use crate::args::Idle;
use crate::signals;

const WRITE_LEN: usize = 256 << 10;
/// Before each write: the length of its records, their CRC, and when the first was due.
const HEADER_LEN: usize = 16;
const SILENCE: Duration = Duration::from_secs(5);

/// On loopback, buffers that stay in the cache are faster than the ones that Linux grows.
fn tune(stream: &TcpStream) -> io::Result<()> {
    if stream.peer_addr()?.ip().is_loopback() {
        SockRef::from(stream).set_send_buffer_size(WRITE_LEN)?;
        SockRef::from(stream).set_recv_buffer_size(WRITE_LEN)?;
    }
    stream.set_read_timeout(Some(SILENCE))?;
    stream.set_write_timeout(Some(SILENCE))
}

pub fn run_near(plan: &Plan, stream: TcpStream) -> io::Result<Measured> {
    tune(&stream)?;
    let offset_ns = clock_offset_ns(&stream)?;
    let start = Instant::now();
    let tally = match (plan.ping, plan.tls) {
        (true, _) => ping(plan, stream)?,
        (false, true) => pour(plan, bare_tls::near(stream)?, offset_ns)?,
        (false, false) => pour(plan, stream, offset_ns)?,
    };
    Ok(Measured { tally, elapsed: start.elapsed() })
}

pub fn run_far(plan: &Plan, mut stream: TcpStream) -> io::Result<()> {
    tune(&stream)?;
    for _ in 0..CLOCK_READINGS {
        stream.read_exact(&mut [0])?;
        stream.write_all(&wall_ns().to_le_bytes())?;
    }
    if !plan.ping {
        return if plan.tls { drain(plan, bare_tls::far(stream)?) } else { drain(plan, stream) };
    }
    let (mut wire, mut message) = (Wire::new(stream, plan)?, vec![0; plan.size.max(1) as usize]);
    while wire.receive(&mut message)? && !signals::should_stop() {
        wire.send(&message)?;
    }
    Ok(())
}

const CLOCK_READINGS: usize = 4;

/// How far the far end's clock is ahead, from the quickest of a few round trips.
fn clock_offset_ns(mut stream: &TcpStream) -> io::Result<i64> {
    let mut best = (u64::MAX, 0);
    for _ in 0..CLOCK_READINGS {
        let (before, mut theirs) = (wall_ns(), [0; 8]);
        stream.write_all(&[0])?;
        stream.read_exact(&mut theirs)?;
        let round_trip = wall_ns().saturating_sub(before);
        best = best.min((
            round_trip,
            u64::from_le_bytes(theirs).wrapping_sub(before + round_trip / 2) as i64,
        ));
    }
    Ok(if stream.peer_addr()?.ip().is_loopback() { 0 } else { best.1 })
}

fn pour(plan: &Plan, mut stream: impl Read + Write, offset_ns: i64) -> io::Result<Tally> {
    let size = plan.size as usize;
    let (payload, mut out) = (vec![0x5a; size], vec![0; HEADER_LEN + WRITE_LEN.max(4 + size)]);
    let (pace, mut index) =
        (Pace::start(plan.control_duration(), plan.rate.map(|rate| rate as f64)), 0u64);
    loop {
        let due_ns = match pace.next(index) {
            Next::Due(due_ns) => due_ns.saturating_add_signed(offset_ns),
            Next::Wait(time) => {
                std::thread::sleep(time);
                continue;
            }
            Next::Over => break,
        };
        let mut len = HEADER_LEN;
        for record in out[HEADER_LEN..].chunks_exact_mut(4 + size) {
            record[..4].copy_from_slice(&(size as u32).to_le_bytes());
            record[4..].copy_from_slice(&payload);
            record[4..].first_chunk_mut().into_iter().for_each(|word| *word = index.to_le_bytes());
            (len, index) = (len + 4 + size, index + 1);
            if plan.rate.is_some() && !matches!(pace.next(index), Next::Due(_)) {
                break;
            }
        }
        let check = crc32fast::hash(&out[HEADER_LEN..len]);
        out[..4].copy_from_slice(&((len - HEADER_LEN) as u32).to_le_bytes());
        out[4..8].copy_from_slice(&check.to_le_bytes());
        out[8..16].copy_from_slice(&due_ns.to_le_bytes());
        stream.write_all(&out[..len])?;
    }
    stream.write_all(&[0; HEADER_LEN]).and_then(|()| stream.flush())?;
    read_message(stream)
}

fn drain(plan: &Plan, stream: impl Read + Write) -> io::Result<()> {
    let damaged = || io::Error::other("bytes were changed on the way");
    // A small write arrives in one read, and a large one bypasses this buffer.
    let mut input = BufReader::with_capacity(4096, stream);
    let (mut tally, mut buffer) =
        (Tally::default(), vec![0; WRITE_LEN.max(4 + plan.size as usize)]);
    while !signals::should_stop() {
        let mut header = [0; HEADER_LEN];
        input.read_exact(&mut header)?;
        let header = u128::from_le_bytes(header);
        let records = buffer.get_mut(..header as u32 as usize).ok_or_else(damaged)?;
        if records.is_empty() {
            break;
        }
        input.read_exact(records)?;
        if crc32fast::hash(records) != (header >> 32) as u32 {
            return Err(damaged());
        }
        let mut rest = &*records;
        while let Some((len, after)) = rest.split_first_chunk() {
            let (record, after) =
                after.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(damaged)?;
            if record.first_chunk().is_some_and(|word| u64::from_le_bytes(*word) != tally.ops) {
                return Err(damaged());
            }
            (rest, tally.ops) = (after, tally.ops + 1);
        }
        tally.latency.record(wall_ns().saturating_sub((header >> 64) as u64));
    }
    write_message(input.get_mut(), &tally).and_then(|()| input.get_mut().flush())
}

fn ping(plan: &Plan, stream: TcpStream) -> io::Result<Tally> {
    let (mut wire, mut message) = (Wire::new(stream, plan)?, vec![0; plan.size.max(1) as usize]);
    let (mut tally, start) = (Tally::default(), Instant::now());
    let mut sent = start;
    while sent - start < plan.control_duration() && !signals::should_stop() {
        wire.send(&message)?;
        if !wire.receive(&mut message)? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let now = Instant::now();
        tally.latency.record((now - sent).as_nanos() as u64);
        (sent, tally.ops) = (now, tally.ops + 1);
    }
    wire.stream.shutdown(Shutdown::Write).map(|()| tally)
}

/// A socket that is waited on with mio, unless it spins.
struct Wire {
    stream: mio::net::TcpStream,
    poll: Poll,
    events: Events,
    spins: bool,
}

impl Wire {
    fn new(stream: TcpStream, plan: &Plan) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (mut stream, poll) = (mio::net::TcpStream::from_std(stream), Poll::new()?);
        let spins = plan.idle == Some(Idle::Spin);
        if !spins {
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut stream, Token(0), interest)?;
        }
        Ok(Self { stream, poll, events: Events::with_capacity(1), spins })
    }

    /// `since` is when it first had to spin for this message.
    fn wait(&mut self, since: &mut Option<Instant>) -> io::Result<()> {
        if self.spins {
            let is_silent = since.get_or_insert_with(Instant::now).elapsed() > SILENCE;
            return if is_silent { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) };
        }
        match self.poll.poll(&mut self.events, Some(SILENCE)) {
            Ok(()) if self.events.is_empty() => Err(io::ErrorKind::TimedOut.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            outcome => outcome,
        }
    }

    fn send(&mut self, mut message: &[u8]) -> io::Result<()> {
        let mut since = None;
        while !message.is_empty() {
            match self.stream.write(message) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.wait(&mut since)?,
                written => message = &message[written?..],
            }
        }
        Ok(())
    }

    /// Returns false at the end of the stream.
    fn receive(&mut self, mut message: &mut [u8]) -> io::Result<bool> {
        let mut since = None;
        while !message.is_empty() {
            self.wait(&mut since)?;
            match self.stream.read(message) {
                Ok(0) => return Ok(false),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => message = &mut message[read?..],
            }
        }
        Ok(true)
    }
}
