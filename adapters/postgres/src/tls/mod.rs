//! Whether a connection is encrypted, and what is checked. It is never less than `psql` would do.

#[cfg(feature = "tls")]
mod connector;
#[cfg(feature = "tls")]
mod verifier;

use std::path::PathBuf;

use oncewire::Fault;
use postgres::config::SslMode;
use postgres::{Client, Config, NoTls};

use crate::error::explain;
use crate::libpq::Settings;

/// What a server's certificate must pass.
#[cfg_attr(not(feature = "tls"), allow(dead_code))]
enum Check {
    Nothing,
    /// It is vouched for by a certificate in this file, and perhaps must have the host's name.
    File {
        roots: PathBuf,
        checks_name: bool,
    },
    /// It is vouched for by one of the system's authorities. They vouch for anyone, so the name counts.
    System,
}

pub struct Tls {
    mode: SslMode,
    /// Whether a failure with TLS may be followed by an attempt without.
    #[cfg_attr(not(feature = "tls"), allow(dead_code))]
    may_fall_back: bool,
    #[cfg(feature = "tls")]
    connector: Option<tokio_postgres_rustls::MakeRustlsConnect>,
}

impl Tls {
    pub fn of(settings: &Settings) -> Result<Self, Fault> {
        let is_system = settings.get("sslrootcert") == Some("system");
        let default = if settings.get("requiressl") == Some("1") { "no-verify" } else { "prefer" };
        let roots = settings.file("sslrootcert", ".postgresql/root.crt").filter(|_| !is_system);
        let (mode, check) = match (settings.get("sslmode").unwrap_or(default), roots) {
            ("disable" | "no-verify", _) if is_system => {
                return Err("sslrootcert=system asks for the server to be checked, and sslmode forbids that: use verify-full".into());
            }
            ("allow" | "prefer", _) if is_system => (SslMode::Require, Check::System),
            ("disable", _) => (SslMode::Disable, Check::Nothing),
            ("allow" | "prefer", None) => (SslMode::Prefer, Check::Nothing),
            ("allow" | "prefer", Some(roots)) => {
                (SslMode::Prefer, Check::File { roots, checks_name: false })
            }
            ("no-verify", None) => (SslMode::Require, Check::Nothing),
            ("no-verify" | "verify-ca", Some(roots)) => {
                (SslMode::Require, Check::File { roots, checks_name: false })
            }
            ("require" | "verify-full", Some(roots)) => {
                (SslMode::Require, Check::File { roots, checks_name: true })
            }
            ("require" | "verify-ca" | "verify-full", None) => (SslMode::Require, Check::System),
            _ => {
                return Err("sslmode is one of disable, allow, prefer, no-verify, require, verify-ca and verify-full".into());
            }
        };
        // Whoever names a certificate does not mean to go on in plain text when it is wrong.
        let may_fall_back = mode == SslMode::Prefer && settings.get("sslrootcert").is_none();
        #[cfg(not(feature = "tls"))]
        if mode == SslMode::Require || mode == SslMode::Prefer && !matches!(check, Check::Nothing) {
            return Err(
                "these settings ask for TLS: build oncewire-postgres with its feature `tls`".into(),
            );
        }
        Ok(Self {
            mode,
            may_fall_back,
            #[cfg(feature = "tls")]
            connector: (mode != SslMode::Disable)
                .then(|| connector::make(settings, check))
                .transpose()?,
        })
    }

    pub fn connect(&self, mut config: Config) -> Result<Client, Fault> {
        config.ssl_mode(self.mode);
        #[cfg(feature = "tls")]
        if let Some(connector) = &self.connector {
            let error = match config.connect(connector.clone()) {
                Ok(client) => return Ok(client),
                Err(error) => error,
            };
            let is_due_to_tls = connector::is_due_to_tls(&error);
            let first = connector::advise(error);
            if !(self.may_fall_back && is_due_to_tls) {
                return Err(first);
            }
            let plain = config.ssl_mode(SslMode::Disable).connect(NoTls);
            return plain
                .map_err(|second| format!("{first}; and without TLS, {}", explain(second)).into());
        }
        config.connect(NoTls).map_err(explain)
    }
}
