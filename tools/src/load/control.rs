//! The raw TCP control: the least that two processes can do to move the same ops.
//!
//! For a stream, one end copies records, each after its length, into writes of 256 KiB with one
//! CRC apiece, and the other checks the CRC and walks the records. For a ping, one message goes to
//! and fro, with a mio wait, a read and a write at each end, or spinning on the read. There is no ring,
//! credit or commit. Under TLS a stream goes through bare rustls, and a ping stays raw.

use std::io::{self, BufReader, Read, Write};
use std::time::Instant;

use socket2::Socket;

use super::address::is_local;
use super::bare_socket::{PingSocket, SILENCE, StreamSocket};
use super::bare_tls;
use super::exchange::{read_message, write_message};
use super::pace::{Next, Pace};
use super::payload::wall_ns;
use super::plan::Plan;
use super::report::Control;
use super::tally::Tally;
use crate::args::Idle;
use crate::signals;

const WRITE_LEN: usize = 256 << 10;
/// Before each write: the length of its records, their CRC, and when the first was due.
const HEADER_LEN: usize = 16;
/// A ping that begins with this has the far end spin for the next.
const SPIN: u8 = 1;

/// On loopback, buffers that stay in the cache are faster than the ones that Linux grows.
fn tune(stream: &Socket) -> io::Result<()> {
    if is_local(stream)? {
        stream.set_send_buffer_size(WRITE_LEN)?;
        stream.set_recv_buffer_size(WRITE_LEN)?;
    }
    stream.set_read_timeout(Some(SILENCE))?;
    stream.set_write_timeout(Some(SILENCE))
}

pub fn run_near(plan: &Plan, stream: Socket) -> io::Result<Vec<Control>> {
    tune(&stream)?;
    let (offset_ns, idles) = (clock_offset_ns(&stream)?, plan.control_idles());
    if plan.ping {
        let mut wire = PingSocket::new(stream)?;
        let run = |&idle| Control::time(Some(idle), || ping(plan, idle, &mut wire));
        return idles.iter().map(run).collect();
    }
    let stream = StreamSocket::new(stream, idles[0])?;
    let run = || {
        if plan.tls {
            pour(plan, bare_tls::near(stream)?, offset_ns)
        } else {
            pour(plan, stream, offset_ns)
        }
    };
    Ok(vec![Control::time(Some(idles[0]), run)?])
}

pub fn run_far(plan: &Plan, mut stream: Socket) -> io::Result<()> {
    tune(&stream)?;
    for _ in 0..CLOCK_READINGS {
        stream.read_exact(&mut [0])?;
        stream.write_all(&wall_ns().to_le_bytes())?;
    }
    if !plan.ping {
        let stream = StreamSocket::new(stream, plan.control_idles()[0])?;
        return if plan.tls { drain(plan, bare_tls::far(stream)?) } else { drain(plan, stream) };
    }
    let (mut wire, mut message) = (PingSocket::new(stream)?, vec![0; plan.size.max(1) as usize]);
    while wire.receive(&mut message)? && !signals::should_stop() {
        wire.set_idle(if message[0] == SPIN { Idle::Spin } else { Idle::Block })?;
        wire.send(&message)?;
    }
    Ok(())
}

const CLOCK_READINGS: usize = 4;

/// How far the far end's clock is ahead, from the quickest of a few round trips.
fn clock_offset_ns(mut stream: &Socket) -> io::Result<i64> {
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
    Ok(if is_local(stream)? { 0 } else { best.1 })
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

fn ping(plan: &Plan, idle: Idle, wire: &mut PingSocket) -> io::Result<Tally> {
    let mut message = vec![if idle == Idle::Spin { SPIN } else { 0 }; plan.size.max(1) as usize];
    wire.set_idle(idle)?;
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
    Ok(tally)
}
