//! Finds the brokers' programs and starts them, on loopback only and with files of their own.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::contender::{Contender, Peer};
use crate::process::{Process, free_ports, wait_for};

pub struct Server {
    port: u16,
    /// Where RabbitMQ takes the protocol of streams.
    stream_port: u16,
    /// The first is the broker.
    pub processes: Vec<Process>,
    _dir: TempDir,
}

/// `None` for a peer that needs no server.
pub fn version(peer: Peer) -> Result<Option<String>> {
    let (program, flag) = match peer {
        Peer::Nats => ("nats-server", "-v"),
        Peer::Redis => ("redis-server", "--version"),
        Peer::Beanstalkd => ("beanstalkd", "-v"),
        // Only a running server tells it.
        Peer::Rabbitmq => {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let is_there =
                std::env::split_paths(&path).any(|dir| dir.join("rabbitmq-server").exists());
            return is_there.then_some(None).context("rabbitmq-server is not on the PATH");
        }
        Peer::Control
        | Peer::Oncewire
        | Peer::Aeron
        | Peer::Iceoryx2
        | Peer::Zenoh
        | Peer::Zeromq => return Ok(None),
    };
    let output = Command::new(program).arg(flag).output();
    let output = output.with_context(|| format!("{program} is not on the PATH"))?.stdout;
    let output = String::from_utf8_lossy(&output);
    let number =
        output.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| word.contains('.'));
    Ok(Some(format!("{program} {}", number.unwrap_or("of an unknown version"))))
}

impl Server {
    /// `None` for a contender that needs no server.
    pub fn start(contender: Contender, scratch: &Path) -> Result<Option<Self>> {
        let (dir, [port, epmd, distribution, stream_port]) =
            (tempfile::tempdir_in(scratch)?, free_ports()?);
        let command = |line: &str| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().unwrap_or_default());
            command.args(words).current_dir(&dir).stdin(Stdio::null());
            command
        };
        let redis = format!("redis-server --bind 127.0.0.1 --port {port}");
        let logging_redis =
            format!("{redis} --auto-aof-rewrite-percentage 0 --appendonly yes --appendfsync");
        let mut broker = match contender {
            Contender::NatsCore => command(&format!("nats-server -a 127.0.0.1 -p {port}")),
            Contender::NatsJetstream => {
                command(&format!("nats-server -a 127.0.0.1 -p {port} -js -sd ."))
            }
            Contender::RedisList => command(&redis),
            Contender::RedisStreams => command(&format!("{logging_redis} everysec")),
            Contender::RedisStreamsSynced => command(&format!("{logging_redis} always")),
            Contender::Beanstalkd => {
                command(&format!("beanstalkd -l 127.0.0.1 -p {port} -z 131072 -b ."))
            }
            _ if contender.peer() == Peer::Rabbitmq => command("rabbitmq-server"),
            _ => return Ok(None),
        };
        let (log, mut processes) = (dir.path().join("log"), Vec::new());
        let mut start = |command: &mut Command, port| {
            let output = File::options().append(true).create(true).open(&log)?;
            processes.insert(0, Process::start(command.stdout(output), &log)?);
            wait_for("the server to listen", Duration::from_secs(120), || {
                processes.iter_mut().try_for_each(Process::check)?;
                Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok())
            })
        };
        match contender.peer() {
            Peer::Redis => _ = broker.args(["--save", ""]),
            Peer::Rabbitmq => {
                configure_rabbitmq(
                    &mut broker,
                    dir.path(),
                    [port, epmd, distribution],
                    Some(stream_port),
                    "",
                )?;
                // Erlang would otherwise start a daemon of its own, which would outlive the run.
                start(&mut command(&format!("epmd -address 127.0.0.1 -port {epmd}")), epmd)?;
            }
            _ => {}
        }
        start(&mut broker, port)?;
        Ok(Some(Self { port, stream_port, processes, _dir: dir }))
    }

    pub fn port(&self, contender: Contender) -> u16 {
        if contender == Contender::RabbitmqStream { self.stream_port } else { self.port }
    }
}

/// `more` is added to its config.
pub fn configure_rabbitmq(
    command: &mut Command,
    dir: &Path,
    [port, epmd, distribution]: [u16; 3],
    stream_port: Option<u16>,
    more: &str,
) -> Result<()> {
    let streams = String::from_iter(stream_port.map(|port| {
        format!("stream.listeners.tcp.1 = 127.0.0.1:{port}\nstream.advertised_host = 127.0.0.1\n")
    }));
    let config = format!(
        "listeners.tcp.default = 127.0.0.1:{port}\n\
         distribution.listener.interface = 127.0.0.1\n\
         log.console = true\n\
         log.console.level = warning\n{streams}{more}"
    );
    fs::write(dir.join("rabbitmq.conf"), config)?;
    fs::write(
        dir.join("plugins"),
        if stream_port.is_some() { "[rabbitmq_stream]." } else { "[]." },
    )?;
    command
        .env("HOME", dir)
        .env("ERL_EPMD_ADDRESS", "127.0.0.1")
        .env("ERL_EPMD_PORT", epmd.to_string())
        .env("RABBITMQ_DIST_PORT", distribution.to_string())
        .env("RABBITMQ_NODENAME", "peers@localhost")
        .env("RABBITMQ_CONF_ENV_FILE", dir.join("none"))
        .env("RABBITMQ_CONFIG_FILE", dir.join("rabbitmq.conf"))
        .env("RABBITMQ_ENABLED_PLUGINS_FILE", dir.join("plugins"))
        .env("RABBITMQ_LOG_BASE", dir)
        .env("RABBITMQ_MNESIA_BASE", dir.join("data"));
    Ok(())
}
