//! A PostgreSQL server of a test's own, with a standby or a pooler if it asks.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::{Namespace, eventually, lasting_address, run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/postgres");

/// It is stopped and removed when this is dropped.
pub struct Cluster {
    pub dir: TempDir,
    pub address: String,
}

/// PgBouncer in transaction mode. It is killed when this is dropped.
pub struct Pooler {
    process: Child,
    pub address: String,
}

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self { dir: tempfile::tempdir().unwrap(), address: lasting_address() };
        cluster.restart();
        cluster
    }

    /// Starts it on another host, from which alone it can be reached. It cannot be restarted.
    pub fn start_in(host: &Namespace, address: &str) -> Self {
        let cluster = Self { dir: tempfile::tempdir().unwrap(), address: address.into() };
        run(host.command(SCRIPT).arg("start").arg(cluster.dir.path()).args(address.split(':')));
        cluster
    }

    /// Starts a copy of it that streams its log.
    pub fn standby(&self) -> Self {
        let standby = Self { dir: tempfile::tempdir().unwrap(), address: lasting_address() };
        run(standby.script("copy").args(self.address.split(':')));
        standby.restart();
        standby
    }

    pub fn pooler(&self) -> Pooler {
        let address = lasting_address();
        let mut command = self.script("pool");
        let process = command.args(address.split(':')).args(self.address.split(':')).spawn();
        let pooler = Pooler { process: process.unwrap(), address };
        eventually(|| TcpStream::connect(&pooler.address).is_ok());
        pooler
    }

    fn script(&self, action: &str) -> Command {
        let mut command = Command::new(SCRIPT);
        command.arg(action).arg(self.dir.path());
        command
    }

    pub fn restart(&self) {
        run(self.script("start").args(self.address.split(':')));
    }

    /// Stops it in immediate mode, which loses every commit that has not been flushed.
    pub fn crash(&self) {
        run(&mut self.script("stop"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@{}/{database}", self.address)
    }

    /// Makes a database, and returns its URL.
    pub fn database(&self, name: &str) -> String {
        psql(&self.url("postgres"), &format!("CREATE DATABASE {name}"));
        self.url(name)
    }

    /// Changes a setting of the whole server, and waits until new connections have it.
    pub fn set(&self, name: &str, value: &str) {
        let url = self.url("postgres");
        psql(&url, &format!("ALTER SYSTEM SET {name} = '{value}'"));
        psql(&url, "SELECT pg_reload_conf()");
        eventually(|| psql(&url, &format!("SHOW {name}")) == value);
    }
}

/// Runs statements, and returns what they print, with `|` between columns.
#[track_caller]
pub fn psql(url: &str, sql: &str) -> String {
    let output = Command::new("psql").args(["-XAtq", url, "--command", sql]).output().unwrap();
    assert!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script("stop").output();
    }
}

impl Pooler {
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@{}/{database}", self.address)
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
