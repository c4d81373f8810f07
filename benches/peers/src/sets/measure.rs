//! The same measurements for every peer, each from a write to its acknowledgement.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::figures::{Measure, Measured, SIZES};
use crate::clients::runtime;
use crate::process::{IS_INTERRUPTED, wait_for};
use crate::results::spread;

const WARM_UP: Duration = Duration::from_millis(500);
/// For a rate, so many connections each keep a batch in flight.
const CONNECTIONS: usize = 4;
/// While the leader is away, a write that takes this long is tried again on a new connection.
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// The client of RabbitMQ's streams takes over a quarter of a second to connect.
const CONNECT_LIMIT: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(60);

/// A client of a peer, which writes to one of its replicated logs.
pub trait Writer: Sized {
    /// How many writes go together for a rate.
    const BATCH: usize;

    fn start(dir: &Path) -> Result<Cluster>;

    /// Makes a log with three copies, and returns the number of the server that leads it.
    async fn create(ports: &[u16], log: &str) -> Result<usize>;

    async fn connect(port: u16, log: &str) -> Result<Self>;

    /// Returns once every one is acknowledged.
    async fn write(&mut self, payload: &[u8], count: usize) -> Result<()>;
}

/// Runs on a runtime of its own, which takes its connections with it.
fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    runtime::new()?.block_on(async { timeout(limit, work).await.context("it does not answer")? })
}

pub fn measure<W: Writer>(dir: &Path, time: Duration) -> Result<Measured> {
    let cluster = W::start(dir)?;
    let mut measured = Measured::new();
    let mut logs = (0..).map(|number| format!("log{number}"));
    let mut create = || {
        let mut failure = None;
        let created = wait_for("a log with three copies", PATIENCE, || {
            let log = logs.next().expect("they never end");
            let leader = within(MAX_PAUSE, W::create(&cluster.ports, &log));
            Ok(leader.map_err(|error| failure = Some(error)).ok().map(|leader| (log, leader)))
        });
        created.with_context(|| format!("{failure:?}"))
    };
    let (log, leader) = create()?;
    measured.push((
        Measure::Latency,
        within(time + PATIENCE, latency::<W>(cluster.ports[leader], &log, time))?,
    ));
    for size in SIZES {
        let (log, leader) = create()?;
        let port = cluster.ports[leader];
        let rate = || within(time + PATIENCE, rate::<W>(port, &log, size, time));
        let rates = thread::scope(|scope| {
            [(); CONNECTIONS].map(|()| scope.spawn(rate)).map(|it| it.join().unwrap())
        });
        measured.push((Measure::Rate(size), rates.into_iter().sum::<Result<_>>()?));
    }
    for (measure, signal) in [(Measure::Frozen, Signal::STOP), (Measure::Killed, Signal::KILL)] {
        let (log, leader) = create()?;
        let (server, follower) = (&cluster.servers[leader], cluster.ports[(leader + 1) % 3]);
        measured.push((
            measure,
            within(MAX_PAUSE + PATIENCE, pause::<W>(follower, &log, || server.signal(signal)))?,
        ));
        server.signal(Signal::CONT);
    }
    Ok(measured)
}

async fn latency<W: Writer>(port: u16, log: &str, time: Duration) -> Result<f64> {
    let (mut writer, start, mut micros) =
        (W::connect(port, log).await?, Instant::now(), Vec::new());
    while start.elapsed() < WARM_UP + time {
        let sent = Instant::now();
        writer.write(&[0x5a; SIZES[0]], 1).await?;
        micros.extend((sent > start + WARM_UP).then(|| sent.elapsed().as_secs_f64() * 1e6));
    }
    Ok(spread(micros.into_iter()).context("no write was timed")?[1])
}

async fn rate<W: Writer>(port: u16, log: &str, size: usize, time: Duration) -> Result<f64> {
    let (mut writer, payload) = (W::connect(port, log).await?, vec![0x5a; size]);
    let mut rate = 0.0;
    for time in [WARM_UP, time] {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < time {
            writer.write(&payload, W::BATCH).await?;
            count += W::BATCH;
        }
        rate = count as f64 / start.elapsed().as_secs_f64();
    }
    Ok(rate)
}

/// From `disrupt` until a write that began after it is acknowledged, in ms.
async fn pause<W: Writer>(port: u16, log: &str, disrupt: impl FnOnce()) -> Result<f64> {
    let (mut writer, payload, start) =
        (W::connect(port, log).await?, [0x5a; SIZES[0]], Instant::now());
    // Long enough for a server that has been frozen to catch up.
    while start.elapsed() < 4 * WARM_UP {
        writer.write(&payload, 1).await?;
    }
    disrupt();
    let (start, mut writer) = (Instant::now(), Some(writer));
    // A signal takes a moment to reach every thread.
    tokio::time::sleep(Duration::from_millis(5)).await;
    while start.elapsed() < MAX_PAUSE {
        let attempt = async {
            let mut writer = match writer.take() {
                Some(writer) => writer,
                None => timeout(CONNECT_LIMIT, W::connect(port, log)).await??,
            };
            timeout(RETRY_AFTER, writer.write(&payload, 1)).await?
        };
        if attempt.await.is_ok() {
            return Ok(start.elapsed().as_secs_f64() * 1e3);
        }
        ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(f64::INFINITY)
}
