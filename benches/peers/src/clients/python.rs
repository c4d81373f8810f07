//! The contenders that are used from Python. `python/seat.py` plays their seats.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::contender::Peer;
use crate::seat::{Role, Seat};

fn library(peer: Peer) -> &'static str {
    match peer {
        Peer::Zeromq => "pyzmq",
        Peer::Rabbitmq => "pika",
        _ => "oncewire",
    }
}

pub fn version(peer: Peer) -> Result<String> {
    const SCRIPT: &str = "import sys, importlib.metadata as packages; \
        print(sys.argv[1], packages.version(sys.argv[1]), 'on Python', sys.version.split()[0])";
    let output = Command::new("python3").args(["-c", SCRIPT, library(peer)]).output();
    let output = output.context("cannot run python3")?;
    ensure!(output.status.success(), "python3 has no {}", library(peer));
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

pub fn command(seat: &Seat) -> Command {
    let (trial, span_ns) = (&seat.trial, seat.trial.span_ns(0));
    let settings = serde_json::json!({
        "library": library(trial.contender.peer()),
        "is_producer": seat.role == Role::Producer,
        "size": trial.case.size(),
        "port": trial.ports[0],
        "server_port": trial.server_port,
        "warm_up_ns": span_ns.start,
        "duration_ns": span_ns.end - span_ns.start,
        "window": trial.window(),
        "window_file": trial.memory_dir.join("window"),
    });
    let mut command = Command::new("python3");
    command.args(["-c", include_str!("../../python/seat.py"), &settings.to_string()]);
    command
}
