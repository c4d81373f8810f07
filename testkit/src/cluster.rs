//! A PostgreSQL server of a test's own.

use std::process::Command;

use tempfile::TempDir;

use crate::{lasting_address, run};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../.ci/postgres");

/// It is stopped and removed when this is dropped.
pub struct Cluster {
    pub dir: TempDir,
    address: String,
}

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self { dir: tempfile::tempdir().unwrap(), address: lasting_address() };
        cluster.restart();
        cluster
    }

    pub fn restart(&self) {
        run(Command::new(SCRIPT).arg("start").arg(self.dir.path()).args(self.address.split(':')));
    }

    /// Stops it in immediate mode, which loses every commit that has not been flushed.
    pub fn crash(&self) {
        run(Command::new(SCRIPT).arg("stop").arg(self.dir.path()));
    }

    /// Makes a database, and returns its URL.
    pub fn database(&self, name: &str) -> String {
        let url = |name| format!("postgres://postgres@{}/{name}", self.address);
        run(Command::new("psql")
            .args([url("postgres"), format!("--command=CREATE DATABASE {name}")]));
        url(name)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = Command::new(SCRIPT).arg("stop").arg(self.dir.path()).output();
    }
}
