//! The arbiter that a URL names.

use std::env;
use std::path::Path;

use anyhow::{anyhow, bail};
use oncewire::replica::{Arbiter, MemoryArbiter};
use oncewire_etcd::Etcd;
use oncewire_postgres::PostgresArbiter;
use oncewire_sqlite::SqliteArbiter;

use crate::args::Usage;
use crate::database::failed;

/// Whether an SQLite database is made if it is missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    Make,
    Fail,
    /// For a rehearsal, which is to change nothing. The database is not opened even if it is there.
    Pretend,
}

/// No message repeats the URL, which may hold a password.
pub fn open(url: &str, if_missing: IfMissing) -> anyhow::Result<Box<dyn Arbiter>> {
    Ok(match url.split_once(':').unwrap_or_default() {
        ("sqlite", path) if if_missing == IfMissing::Pretend && !path.is_empty() => Box::new(MemoryArbiter::default()),
        ("sqlite", path) if !path.is_empty() => {
            if if_missing == IfMissing::Fail && !Path::new(path).exists() {
                bail!("there is no database at {path:?}: check the path, or start the set's members");
            }
            Box::new(SqliteArbiter::open(path).map_err(failed)?)
        }
        ("postgres" | "postgresql", _) => Box::new(PostgresArbiter::new(url)),
        ("etcd", rest) if rest.starts_with("//") => etcd(Etcd::new(rest[2..].split(',')))?,
        ("etcds", rest) if rest.starts_with("//") => etcd(Etcd::new(rest[2..].split(',')).tls())?,
        _ => bail!(Usage(
            "--arbiter is sqlite:FILE, etcd://HOST:PORT[,HOST:PORT]…, the same with etcds:// for TLS, or postgres://…".into()
        )),
    })
}

/// It takes the variables that `etcdctl` takes.
fn etcd(mut etcd: Etcd) -> anyhow::Result<Box<dyn Arbiter>> {
    let variable =
        |name: &str| env::var(format!("ETCDCTL_{name}")).ok().filter(|value| !value.is_empty());
    if let Some(file) = variable("CACERT") {
        etcd = etcd.authority(file);
    }
    etcd = match (variable("CERT"), variable("KEY")) {
        (Some(chain), Some(key)) => etcd.certificate(chain, key),
        (None, None) => etcd,
        _ => bail!(Usage("ETCDCTL_CERT and ETCDCTL_KEY go together: set both".into())),
    };
    etcd = match (variable("USER").as_deref(), variable("PASSWORD")) {
        (Some(name), Some(password)) => etcd.user(name, &password),
        (Some(both), None) => {
            let missing = || Usage("etcd's user has no password: set ETCDCTL_PASSWORD".into());
            let (name, password) = both.split_once(':').ok_or_else(missing)?;
            etcd.user(name, password)
        }
        (None, _) => etcd,
    };
    Ok(Box::new(etcd.connect().map_err(|fault| anyhow!(Usage(fault.to_string())))?))
}
