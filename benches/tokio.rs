//! A round trip of 64 B between two current-thread tokio runtimes, beside one over a bare tokio socket:
//! `cargo bench --bench tokio --features tokio`.
//!
//! In both, a task sends a ping and awaits its echo, and each thread sleeps in tokio's own wait.

use std::time::{Duration, Instant};

use oncewire::{Fault, MIB, MemorySink, Node, Ring};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::{LocalSet, spawn_local};

const ROUNDS: usize = 15;
const WARM_UP: Duration = Duration::from_millis(100);
const MEASURED: Duration = Duration::from_millis(400);
const PING: [u8; 64] = [7; 64];

/// Runs `work` as a task, since waking `block_on`'s own future would cost a system call.
fn run<T: 'static>(work: impl Future<Output = Result<T, Fault>> + 'static) -> Result<T, Fault> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async { spawn_local(work).await? })
}

/// The p50 and the p99, in microseconds.
async fn time(mut ping: impl AsyncFnMut() -> Result<(), Fault>) -> Result<[f64; 2], Fault> {
    ping().await?;
    let (began, mut times) = (Instant::now(), Vec::new());
    while began.elapsed() < WARM_UP + MEASURED {
        let start = Instant::now();
        ping().await?;
        if start > began + WARM_UP {
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    Ok([0.5, 0.99].map(|share| quantile(&mut times, share)))
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

fn bare_socket() -> Result<[f64; 2], Fault> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let ends = [std::net::TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    ends.iter().try_for_each(|end| end.set_nodelay(true).and(end.set_nonblocking(true)))?;
    let [near, far] = ends;
    let echoer = std::thread::spawn(|| {
        run(async {
            // A read that does not fill its buffer spares tokio another that finds nothing.
            let (mut far, mut buffer) = (TcpStream::from_std(far)?, [0; 1024]);
            while let len @ 1.. = far.read(&mut buffer).await? {
                far.write_all(&buffer[..len]).await?;
            }
            Ok(())
        })
    });
    let times = run(async {
        let (mut near, mut buffer) = (TcpStream::from_std(near)?, [0; 1024]);
        time(async || {
            near.write_all(&PING).await?;
            let len = near.read(&mut buffer).await?;
            assert_eq!(buffer[..len], PING);
            Ok(())
        })
        .await
    });
    echoer.join().expect("the echoer does not panic").and(times)
}

fn oncewire() -> Result<[f64; 2], Fault> {
    let (lend, lent) = std::sync::mpsc::channel();
    let echoer = std::thread::spawn(move || {
        run(async move {
            let (far, driver) = Node::builder("far").listen("127.0.0.1:0").build()?;
            let mut echoes = far.producer("echoes", Ring::memory(2 * MIB)?)?;
            let echo = MemorySink::new(move |op| Ok(echoes.append(op.payload()).map(drop)?));
            far.consumer("echo").from("pings").inline().run(echo)?;
            lend.send(far)?;
            Ok(driver.run_on_tokio().await?)
        })
    });
    let far = lent.recv()?;
    let times = run(async move {
        let (near, driver) = Node::builder("near").connect(far.local_addrs()[0]).build()?;
        let driven = spawn_local(driver.run_on_tokio());
        let pings = near.producer("pings", Ring::memory(2 * MIB)?)?.into_shared();
        let (echoed, mut echo) = tokio::sync::mpsc::unbounded_channel();
        let tell = MemorySink::new(move |op| Ok(echoed.send(op.payload() == PING)?));
        near.consumer("ping").from("echoes").inline().run(tell)?;
        let times = time(async || {
            pings.append(&PING).await?;
            assert_eq!(echo.recv().await, Some(true));
            Ok(())
        })
        .await;
        drop((near, far));
        driven.await??;
        times
    });
    echoer.join().expect("the echoer does not panic").and(times)
}

fn main() -> Result<(), Fault> {
    let rounds = (0..ROUNDS).map(|_| Ok((oncewire()?, bare_socket()?)));
    let rounds = rounds.collect::<Result<Vec<_>, Fault>>()?;
    println!("| | oncewire | bare socket | ratio | quartiles |\n| --- | --: | --: | --: | --- |");
    for (index, name) in ["p50", "p99"].into_iter().enumerate() {
        let (mut ours, mut bare): (Vec<_>, Vec<_>) =
            rounds.iter().map(|(ours, bare)| (ours[index], bare[index])).unzip();
        let mut ratios = Vec::from_iter(ours.iter().zip(&bare).map(|(ours, bare)| ours / bare));
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(&mut ratios, share));
        let (ours, bare) = (quantile(&mut ours, 0.5), quantile(&mut bare, 0.5));
        println!("| {name} | {ours:.1} µs | {bare:.1} µs | {median:.2} | {low:.2} to {high:.2} |");
    }
    Ok(())
}
