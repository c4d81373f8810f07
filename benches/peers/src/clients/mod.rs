//! How each peer is used. A peer whose cargo feature is off is not built.

#[cfg(feature = "aeron")]
mod aeron;
#[cfg(feature = "beanstalkd")]
mod beanstalkd;
#[cfg(feature = "iceoryx2")]
mod iceoryx2;
mod jobs;
#[cfg(feature = "nats")]
mod nats;
mod oncewire;
pub mod python;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq_stream;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "nats", feature = "rabbitmq"))]
pub mod runtime;
mod tcp;
#[cfg(feature = "zenoh")]
mod zenoh;
#[cfg(feature = "zeromq")]
mod zeromq;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::case::Case;
use crate::checker::Checker;
use crate::contender::{Contender, Peer};
use crate::script::Burst;
use crate::seat::{Pinger, Seat};
use crate::trial::Trial;
use crate::window::Window;

/// One process's connections. A client that calls handlers replaces the three loops, and has no `receive`.
pub trait Client: Sized {
    /// Returns once nothing that is sent can be missed.
    fn open(seat: &Seat) -> Result<Self>;

    /// It may hold messages back, to batch them.
    fn send(&mut self, burst: Burst<'_>) -> Result<()>;

    /// Called when nothing more is due for now.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for a message, and takes it with any others that are at hand.
    fn receive(&mut self, _each: impl FnMut(&[u8])) -> Result<()> {
        bail!("this client calls handlers")
    }

    /// Passes up to so much time, while what has been sent goes on its way.
    fn rest(&mut self, time: Duration) -> Result<()> {
        std::thread::sleep(time);
        Ok(())
    }

    fn consume(&mut self, mut checker: Checker, mut window: Option<Window>) -> Result<()> {
        loop {
            self.receive(
                #[inline(always)]
                |message| checker.see(message),
            )?;
            checker.end_batch();
            window.iter_mut().try_for_each(|window| window.note(checker.taken()))?;
        }
    }

    fn ping(&mut self, mut pinger: Pinger) -> Result<()> {
        while let Some(ping) = pinger.next() {
            self.send(ping)?;
            self.flush()?;
            self.receive(|message| pinger.checker.see(message))?;
            pinger.checker.end_batch();
        }
        Ok(())
    }

    fn echo(&mut self) -> Result<()> {
        let mut ping = Vec::new();
        loop {
            self.receive(|message| message.clone_into(&mut ping))?;
            self.send(ping.chunks_exact(ping.len()))?;
            self.flush()?;
        }
    }
}

/// Waits a little between two looks at a stream in shared memory. A reader that keeps right behind its writer
/// takes each cache line away while that is still being written, which slows both several times.
#[cfg(any(feature = "aeron", feature = "iceoryx2"))]
fn let_messages_gather() {
    let start = std::time::Instant::now();
    while start.elapsed() < Duration::from_micros(20) {}
}

pub fn play(seat: &Seat) -> Result<Infallible> {
    match seat.trial.contender.peer() {
        Peer::Control if seat.trial.case == Case::RoundTrip => seat.play::<tcp::Wire>(),
        Peer::Control => seat.play::<tcp::Stream>(),
        _ if seat.trial.contender == Contender::OncewireJobs => seat.play::<jobs::Jobs>(),
        Peer::Oncewire => seat.play::<oncewire::Oncewire>(),
        #[cfg(feature = "aeron")]
        Peer::Aeron => seat.play::<aeron::Aeron>(),
        #[cfg(feature = "beanstalkd")]
        Peer::Beanstalkd => seat.play::<beanstalkd::Beanstalkd>(),
        #[cfg(feature = "nats")]
        Peer::Nats => seat.play::<nats::Nats>(),
        #[cfg(feature = "iceoryx2")]
        Peer::Iceoryx2 => seat.play::<iceoryx2::Iceoryx2>(),
        #[cfg(feature = "zenoh")]
        Peer::Zenoh => seat.play::<zenoh::Zenoh>(),
        #[cfg(feature = "rabbitmq")]
        _ if seat.trial.contender == Contender::RabbitmqStream => {
            seat.play::<rabbitmq_stream::RabbitmqStream>()
        }
        #[cfg(feature = "rabbitmq")]
        Peer::Rabbitmq => seat.play::<rabbitmq::Rabbitmq>(),
        #[cfg(feature = "redis")]
        Peer::Redis => seat.play::<redis::Redis>(),
        #[cfg(feature = "zeromq")]
        Peer::Zeromq => seat.play::<zeromq::Zeromq>(),
        #[allow(unreachable_patterns)]
        peer => bail!("{peer} was not built"),
    }
}

pub fn check_built(peer: Peer) -> Result<()> {
    let is_built = match peer {
        Peer::Control | Peer::Oncewire => true,
        Peer::Aeron => cfg!(feature = "aeron"),
        Peer::Beanstalkd => cfg!(feature = "beanstalkd"),
        Peer::Iceoryx2 => cfg!(feature = "iceoryx2"),
        Peer::Zenoh => cfg!(feature = "zenoh"),
        Peer::Nats => cfg!(feature = "nats"),
        Peer::Rabbitmq => cfg!(feature = "rabbitmq"),
        Peer::Redis => cfg!(feature = "redis"),
        Peer::Zeromq => cfg!(feature = "zeromq"),
    };
    ensure!(is_built, "its client was not built: the cargo feature {peer} is off");
    Ok(())
}

/// The version of a crate in this build.
fn locked(name: &str) -> String {
    let lock = include_str!("../../Cargo.lock");
    let entry = lock.split_once(&format!("name = \"{name}\"\nversion = \""));
    format!("{name} {}", entry.and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default())
}

/// The version of a server that tells it only to a client.
pub fn server_version(peer: Peer, _port: u16) -> Result<Option<String>> {
    match peer {
        #[cfg(feature = "rabbitmq")]
        Peer::Rabbitmq => rabbitmq::version(_port).map(Some),
        _ => Ok(None),
    }
}

/// The version of the client.
pub fn version(peer: Peer) -> Result<String> {
    Ok(match peer {
        Peer::Control => locked("mio"),
        Peer::Oncewire => locked("oncewire"),
        #[cfg(feature = "aeron")]
        Peer::Aeron => format!("{}, {}", aeron::version()?, locked("rusteron-client")),
        Peer::Iceoryx2 => locked("iceoryx2"),
        Peer::Zenoh => locked("zenoh"),
        Peer::Nats => locked("async-nats"),
        Peer::Rabbitmq => [locked("amqprs"), locked("rabbitmq-stream-client")].join(", "),
        Peer::Redis => locked("redis"),
        #[cfg(feature = "zeromq")]
        Peer::Zeromq => format!("{}, {}", zeromq::version(), locked("zmq")),
        _ => "a pipelining client".into(),
    })
}

/// For the processes of a trial.
pub fn environment(trial: &Trial) -> Vec<(&'static str, &'static str)> {
    match trial.contender.peer() {
        #[cfg(feature = "aeron")]
        Peer::Aeron => aeron::environment(trial),
        _ => Vec::new(),
    }
}

/// Makes a trial's queues on its server.
pub fn prepare(trial: &Trial) -> Result<()> {
    match trial.contender {
        #[cfg(feature = "nats")]
        Contender::NatsJetstream => nats::prepare(trial),
        #[cfg(feature = "redis")]
        Contender::RedisStreams | Contender::RedisStreamsSynced => redis::prepare(trial),
        #[cfg(feature = "rabbitmq")]
        Contender::RabbitmqStream => rabbitmq_stream::prepare(trial),
        #[cfg(feature = "rabbitmq")]
        contender if contender.peer() == Peer::Rabbitmq => rabbitmq::prepare(trial),
        _ => Ok(()),
    }
}

/// Removes what would outlive the trial's processes and directories.
pub fn clear(trial: &Trial) -> Result<()> {
    match trial.contender.peer() {
        _ if trial.contender == Contender::OncewireEager => oncewire::clear(trial),
        #[cfg(feature = "iceoryx2")]
        Peer::Iceoryx2 => iceoryx2::clear(trial),
        #[cfg(feature = "rabbitmq")]
        _ if trial.contender == Contender::RabbitmqStream => rabbitmq_stream::clear(trial),
        #[cfg(feature = "rabbitmq")]
        Peer::Rabbitmq => rabbitmq::clear(trial),
        _ => Ok(()),
    }
}
