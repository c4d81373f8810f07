//! A node's certificate, and whose it trusts.

use std::fmt;
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use super::certificate::{self, Facts, SUPPORTED};
use super::socket;
use super::verifier::{Authority, Verifier};
use crate::error::Error;
use crate::proto::{Side, principal};
use crate::transport::network::Socket;

/// The longest file of certificates.
const MAX_FILE: u64 = 4 << 20;

/// A node's certificate and key, and whom it trusts. Both ends of a link prove who they are, in TLS 1.3.
///
/// A certificate's DNS names are the names that a node may have, alone or followed by `#` and any
/// text, so that replicas can share one. A wildcard gives no name. A pinned certificate that has no
/// DNS name goes by its common name. The address that is dialled plays no part.
#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    verifier: Arc<Verifier>,
    names: Vec<String>,
    /// When its chain and its own authority expire, since 1970.
    expiries: (Option<Duration>, Option<Duration>),
}

/// Certificates that a node trusts: as the bytes of PEM, or as the path of such a file.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Trust<T> {
    /// Every certificate that one of these authorities has issued.
    Authority(T),
    /// These very certificates, whoever issued them.
    Pinned(T),
}

impl Tls {
    /// Takes a certificate with any intermediates after it, and its key, as PEM.
    ///
    /// # Errors
    /// If something cannot be parsed, the key is another's, or nobody is trusted.
    pub fn from_pem(
        certificate: &[u8],
        key: &[u8],
        trusted: &[Trust<&[u8]>],
    ) -> Result<Self, Error> {
        let pem = |what: &str, bytes: &[u8]| Ok(Pem { what: what.into(), bytes: bytes.into() });
        Self::new(pem("the certificate", certificate)?, pem("the key", key)?, trusted, |bytes| {
            pem("what is trusted", bytes)
        })
    }

    /// As [`from_pem`](Self::from_pem), from files.
    ///
    /// # Errors
    /// As for `from_pem`, and if a file cannot be read.
    pub fn from_files<P: AsRef<Path>>(
        certificate: P,
        key: P,
        trusted: &[Trust<P>],
    ) -> Result<Self, Error> {
        Self::new(Pem::read(&certificate)?, Pem::read(&key)?, trusted, Pem::read)
    }

    fn new<T>(
        own: Pem,
        key: Pem,
        trusted: &[Trust<T>],
        open: impl Fn(&T) -> Result<Pem, Error>,
    ) -> Result<Self, Error> {
        let (mut authorities, mut pins) = (Vec::new(), Vec::new());
        for trust in trusted {
            match trust {
                Trust::Pinned(pem) => pins.extend(open(pem)?.certificates()?),
                Trust::Authority(pem) => {
                    let pem = open(pem)?;
                    for root in pem.certificates()? {
                        authorities.push(Authority::new(&root).map_err(|error| pem.fault(error))?);
                    }
                }
            }
        }
        if trusted.is_empty() {
            return Err(Error::Tls(
                "nobody is trusted: give an authority, or pin the peers' certificates".into(),
            ));
        }
        #[allow(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and needs no more than a C compiler"
        )]
        let (chain, provider) =
            (own.certificates()?, Arc::new(rustls::crypto::ring::default_provider()));
        let facts = Vec::from_iter(chain.iter().filter_map(Facts::of));
        // Only a pin can vouch for a common name, and one that signs itself can be trusted in no other way.
        let is_self_signed = facts.first().is_some_and(|own| own.issuer == own.subject);
        let names = certificate::names(&chain[0], is_self_signed);
        if names.is_empty() {
            return Err(own.fault(
                "it has no DNS name for the node to take, and a wildcard is none. Use one with the node's name among its subject alternative names",
            ));
        }
        let issuers = authorities.iter().filter_map(|authority| authority.facts.as_ref());
        let expiries = (
            facts.iter().map(|link| link.not_after).min(),
            issuers
                .filter(|root| facts.last().is_some_and(|last| last.issuer == root.subject))
                .map(|root| root.not_after)
                .max(),
        );
        let secret = PrivateKeyDer::from_pem_slice(key.text())
            .map_err(|_| key.fault("it has no private key in PEM, unencrypted"))?;
        if provider.key_provider.load_private_key(secret.clone_key()).is_err() {
            return Err(key.fault(format_args!("its algorithm is not supported. {SUPPORTED}")));
        }
        let verifier = Arc::new(Verifier {
            authorities,
            pins,
            algorithms: provider.signature_verification_algorithms,
        });
        let build = || -> Result<_, rustls::Error> {
            let versions = [&rustls::version::TLS13];
            let client = ClientConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)?;
            let client = client.dangerous().with_custom_certificate_verifier(verifier.clone());
            let server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)?;
            let server = server.with_client_cert_verifier(verifier.clone());
            Ok((
                client.with_client_auth_cert(chain.clone(), secret.clone_key())?,
                server.with_single_cert(chain.clone(), secret.clone_key())?,
            ))
        };
        let (mut client, mut server) = build().map_err(|error| {
            key.fault(format_args!("it is not the key of {}: {error}", own.what))
        })?;
        // A session that was resumed would skip the check of its certificate.
        (client.resumption, client.enable_sni) = (rustls::client::Resumption::disabled(), false);
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Self { client: Arc::new(client), server: Arc::new(server), verifier, names, expiries })
    }

    /// The first name in its certificate.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    pub(crate) fn expiries(&self) -> (Option<Duration>, Option<Duration>) {
        self.expiries
    }

    /// Wraps a new connection's socket.
    pub(crate) fn secure(&self, inner: Box<dyn Socket>, side: Side) -> io::Result<Box<dyn Socket>> {
        let connection = match side {
            Side::Dialled => {
                ClientConnection::new(self.client.clone(), Ipv4Addr::UNSPECIFIED.into())
                    .map(Connection::from)
            }
            Side::Accepted => ServerConnection::new(self.server.clone()).map(Connection::from),
        };
        Ok(socket::secure(inner, connection.map_err(io::Error::other)?))
    }

    /// Whether this node may have that name.
    pub(crate) fn check_own(&self, node: &str) -> Result<(), Error> {
        check_name(&self.names, node).map_err(Error::Tls)
    }

    /// Whether a peer that has shown these certificates is trusted now, and may have that name.
    pub(crate) fn check_peer(
        &self,
        chain: &[CertificateDer<'_>],
        node: &str,
    ) -> Result<(), String> {
        let (first, rest) = chain.split_first().ok_or("it has shown no certificate")?;
        let verified = self.verifier.verify(first, rest, rustls::pki_types::UnixTime::now(), None);
        verified.map_err(|error| socket::explain(&error)).and_then(|()| {
            check_name(&certificate::names(first, self.verifier.is_pinned(first)), node)
        })
    }
}

fn check_name(names: &[String], node: &str) -> Result<(), String> {
    if names.iter().any(|name| name == principal(node)) {
        return Ok(());
    }
    Err(format!(
        "node {node:?} has a certificate for {names:?}: give it such a name, or a certificate for its own"
    ))
}

struct Pem {
    what: String,
    bytes: Vec<u8>,
}

impl Pem {
    fn read(path: &impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let mut read = || match path.metadata()? {
            about if about.is_file() && about.len() <= MAX_FILE => {
                std::fs::File::open(path)?.read_to_end(&mut bytes)
            }
            _ => Err(std::io::Error::other("it is not a file of at most 4 MiB")),
        };
        read().map_err(|error| Error::Tls(format!("cannot read {path:?}: {error}")))?;
        Ok(Self { what: format!("{path:?}"), bytes })
    }

    fn text(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes)
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let found = CertificateDer::pem_slice_iter(self.text()).collect::<Result<Vec<_>, _>>();
        found
            .ok()
            .filter(|found| !found.is_empty())
            .ok_or_else(|| self.fault("it has no certificate in PEM"))
    }

    fn fault(&self, reason: impl fmt::Display) -> Error {
        Error::Tls(format!("cannot use {}: {reason}", self.what))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("names", &self.names).finish_non_exhaustive()
    }
}
