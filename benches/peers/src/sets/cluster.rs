//! Three servers of one peer, all on this machine.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;

use crate::process::{Process, free_ports, wait_for};
use crate::server::configure_rabbitmq;

#[derive(Default)]
pub struct Cluster {
    pub servers: Vec<Process>,
    /// Where each takes clients.
    pub ports: Vec<u16>,
    /// RabbitMQ's port mapper.
    helpers: Vec<Process>,
}

fn start(command: &mut Command, dir: &Path) -> Result<Process> {
    fs::create_dir_all(dir)?;
    let log = dir.join("log");
    let output = File::options().append(true).create(true).open(&log)?;
    Process::start(command.current_dir(dir).stdin(Stdio::null()).stdout(output), &log)
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

impl Cluster {
    /// `line` makes a server's command from its number, its port for clients, and each one's port for the others.
    pub fn start(dir: &Path, line: impl Fn(usize, u16, &[u16]) -> String) -> Result<Self> {
        let (mut cluster, ports) = (Self::default(), free_ports::<6>()?);
        for (number, &port) in ports[..3].iter().enumerate() {
            let mut server = command(&line(number, port, &ports[3..]));
            cluster.servers.push(start(&mut server, &dir.join(number.to_string()))?);
            cluster.ports.push(port);
        }
        cluster.await_last().map(|()| cluster)
    }

    /// Its clients speak the protocol of streams if `has_streams`, and otherwise AMQP.
    pub fn rabbitmq(dir: &Path, has_streams: bool) -> Result<Self> {
        let (mut cluster, [epmd, ports @ ..]) = (Self::default(), free_ports::<10>()?);
        cluster
            .helpers
            .push(start(&mut command(&format!("epmd -address 127.0.0.1 -port {epmd}")), dir)?);
        for (number, &[amqp, distribution, streams]) in ports.as_chunks().0.iter().enumerate() {
            // Each joins those that have started before it.
            let known = (0..=number).map(|it| {
                format!("cluster_formation.classic_config.nodes.{it} = n{it}@localhost\n")
            });
            let more = format!(
                "cluster_formation.peer_discovery_backend = classic_config\n{}",
                String::from_iter(known)
            );
            let (own, mut server) = (dir.join(number.to_string()), command("rabbitmq-server"));
            fs::create_dir_all(&own)?;
            configure_rabbitmq(
                &mut server,
                &own,
                [amqp, epmd, distribution],
                has_streams.then_some(streams),
                &more,
            )?;
            server.env("HOME", dir).env("RABBITMQ_NODENAME", format!("n{number}@localhost"));
            cluster.servers.push(start(&mut server, &own)?);
            cluster.ports.push(if has_streams { streams } else { amqp });
            cluster.await_last()?;
        }
        Ok(cluster)
    }

    fn await_last(&mut self) -> Result<()> {
        wait_for("the server to listen", Duration::from_secs(120), || {
            self.servers.iter_mut().try_for_each(Process::check)?;
            Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, self.ports[self.ports.len() - 1]))
                .ok()
                .map(drop))
        })
    }
}
