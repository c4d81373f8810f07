//! Where etcd is, and how to log in.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use oncewire::Fault;
use ureq::http::uri::Authority;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::arbiter::EtcdArbiter;
use crate::gateway::Gateway;

/// The way to an etcd cluster.
#[must_use = "it does nothing until it is connected"]
pub struct Etcd {
    endpoints: Vec<String>,
    has_tls: bool,
    authority: Option<PathBuf>,
    identity: Option<[PathBuf; 2]>,
    user: Option<[String; 2]>,
    prefix: String,
    timeout: Duration,
}

impl Etcd {
    /// Names its members, each as `HOST:PORT`. One is used until it fails, and then the next.
    pub fn new(endpoints: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            endpoints: endpoints.into_iter().map(|endpoint| endpoint.to_string()).collect(),
            has_tls: false,
            authority: None,
            identity: None,
            user: None,
            prefix: "oncewire/".into(),
            timeout: Duration::from_secs(1),
        }
    }

    /// Uses TLS, and trusts the system's authorities.
    pub fn tls(self) -> Self {
        Self { has_tls: true, ..self }
    }

    /// Uses TLS, and trusts only the authorities in this PEM file.
    pub fn authority(self, file: impl Into<PathBuf>) -> Self {
        Self { authority: Some(file.into()), ..self.tls() }
    }

    /// Uses TLS, and shows this certificate. Both files are PEM.
    pub fn certificate(self, chain: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { identity: Some([chain.into(), key.into()]), ..self.tls() }
    }

    /// Logs in as one of etcd's users.
    pub fn user(self, name: &str, password: &str) -> Self {
        Self { user: Some([name.into(), password.into()]), ..self }
    }

    /// Sets what comes before a set's name in its key: `oncewire/` by default.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Sets how long one request may take: a second by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Reads the certificates. etcd itself is first reached when the arbiter is called.
    ///
    /// # Errors
    /// If an endpoint is not of the form `HOST:PORT`, or a file cannot be used.
    pub fn connect(self) -> Result<EtcdArbiter, Fault> {
        let is_valid = |endpoint: &&String| {
            endpoint
                .parse::<Authority>()
                .is_ok_and(|it| it.port().is_some() && !endpoint.contains('@'))
        };
        if self.endpoints.is_empty() || !self.endpoints.iter().all(|endpoint| is_valid(&endpoint)) {
            return Err(
                "etcd's endpoints are not valid: write each as HOST:PORT, such as 127.0.0.1:2379"
                    .into(),
            );
        }
        let roots = match &self.authority {
            Some(file) => certificates(file)?,
            None if self.has_tls => system_authorities(),
            None => Vec::new(),
        };
        let identity =
            self.identity.as_ref().map(|[chain, key]| identity(chain, key)).transpose()?;
        #[allow(deprecated, reason = "it is the one that the links use")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(RootCerts::new_with_certs(&roots))
            .client_cert(identity);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(self.timeout))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None);
        let scheme = if self.has_tls { "https" } else { "http" };
        let urls = self.endpoints.iter().map(|endpoint| format!("{scheme}://{endpoint}")).collect();
        Ok(EtcdArbiter::new(Gateway::new(config.build().into(), urls, self.user), self.prefix))
    }
}

fn system_authorities() -> Vec<Certificate<'static>> {
    let found = rustls_native_certs::load_native_certs().certs;
    found.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect()
}

fn read(file: &Path) -> Result<Vec<u8>, Fault> {
    Ok(std::fs::read(file).map_err(|error| format!("cannot read {file:?}: {error}"))?)
}

fn certificates(file: &Path) -> Result<Vec<Certificate<'static>>, Fault> {
    let found = Vec::from_iter(parse_pem(&read(file)?).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    }));
    if found.is_empty() {
        Err(format!("{file:?} has no certificate in PEM").into())
    } else {
        Ok(found)
    }
}

fn identity(chain: &Path, key: &Path) -> Result<ClientCert, Fault> {
    let key = PrivateKey::from_pem(&read(key)?)
        .map_err(|_| format!("{key:?} has no private key in PEM"))?;
    Ok(ClientCert::new_with_certs(&certificates(chain)?, key))
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Etcd").field("endpoints", &self.endpoints).finish_non_exhaustive()
    }
}
