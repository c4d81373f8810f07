//! What the tests, examples and benchmarks of several crates share. Everything here panics on failure.

#![allow(missing_docs)]

mod app;
pub mod arbiters;
mod cluster;
pub mod conformance;
mod etcd;
mod golden;
mod groups;
mod namespace;
mod production;
mod troupe;
mod volume;

use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

pub use self::app::App;
pub use self::cluster::{Cluster, Pooler, psql};
pub use self::etcd::EtcdCluster;
pub use self::namespace::Namespace;
pub use self::troupe::Troupe;
pub use self::volume::Volume;

/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(120);

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A loopback address that stays free while its listener is restarted, as nothing else has its host.
pub fn lasting_address() -> String {
    static HOSTS: AtomicU8 = AtomicU8::new(2);
    let ([.., high, low], host) =
        (std::process::id().to_be_bytes(), HOSTS.fetch_add(1, Ordering::Relaxed));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    format!("127.{high}.{low}.{host}:{port}")
}

#[track_caller]
pub fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
