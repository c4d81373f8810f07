//! Sets rustls up from libpq's files, and words its refusals.

use std::error::Error;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use oncewire::Fault;
use postgres::error::SqlState;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, SupportedProtocolVersion};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Check;
use super::verifier::{Trust, Verifier};
use crate::error::explain;
use crate::libpq::Settings;

pub fn make(settings: &Settings, check: Check) -> Result<MakeRustlsConnect, Fault> {
    #[allow(
        deprecated,
        reason = "it lacks only post-quantum key exchange, and needs no more than a C compiler"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let revoked = || {
        let path = settings.file("sslcrl", ".postgresql/root.crl");
        path.map_or(Ok(Vec::new()), |path| read_all("sslcrl", &path))
    };
    let trust = match check {
        Check::Nothing => None,
        Check::File { roots, checks_name } => {
            let roots = read_all("sslrootcert", &roots)?;
            Some(Trust::in_own(roots, revoked()?, checks_name, &provider)?)
        }
        Check::System => {
            let roots = rustls_native_certs::load_native_certs().certs;
            Some(Trust::in_system(roots, revoked()?, &provider)?)
        }
    };
    let verifier = Verifier { trust, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(settings)?)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity(settings, &provider)? {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = settings.get("sslsni") != Some("0");
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(MakeRustlsConnect::new(config))
}

fn read_all<T: PemObject>(keyword: &str, path: &Path) -> Result<Vec<T>, Fault> {
    let unreadable = |reason| format!("cannot read the {keyword} {path:?}: {reason}");
    let items: Result<Vec<_>, _> = T::pem_file_iter(path).and_then(Iterator::collect);
    match items.map_err(|error| unreadable(error.to_string()))? {
        items if items.is_empty() => {
            Err(unreadable("it has none in PEM form, unencrypted".into()).into())
        }
        items => Ok(items),
    }
}

/// The client's certificate and key, if it has them.
fn identity(settings: &Settings, provider: &CryptoProvider) -> Result<Option<CertifiedKey>, Fault> {
    let chain = settings.file("sslcert", ".postgresql/postgresql.crt");
    let Some(chain) = chain.filter(|_| settings.get("sslcertmode") != Some("disable")) else {
        return Ok(None);
    };
    let path = settings
        .file("sslkey", ".postgresql/postgresql.key")
        .ok_or_else(|| format!("the sslcert {chain:?} has no key: give sslkey"))?;
    // Root may share a key with a group.
    let is_exposed =
        |about: std::fs::Metadata| about.mode() & if about.uid() == 0 { 0o037 } else { 0o077 } != 0;
    if path.metadata().is_ok_and(is_exposed) {
        return Err(format!("others may read the sslkey {path:?}: chmod 600 it").into());
    }
    let key = read_all::<PrivateKeyDer>("sslkey", &path)?.remove(0);
    let key = provider.key_provider.load_private_key(key);
    let key = key.map_err(|error| format!("cannot use the sslkey {path:?}: {error}"))?;
    Ok(Some(CertifiedKey::new(read_all("sslcert", &chain)?, key)))
}

fn versions(settings: &Settings) -> Result<Vec<&'static SupportedProtocolVersion>, Fault> {
    const NAMES: [&str; 4] = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
    let bound = |keyword, default| {
        let name = settings.get(keyword).unwrap_or(default);
        let index = NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
        index.ok_or_else(|| format!("{keyword} is one of {}", NAMES.join(", ")))
    };
    let allowed =
        bound("ssl_min_protocol_version", NAMES[0])?..=bound("ssl_max_protocol_version", NAMES[3])?;
    let spoken =
        [(3, &TLS13), (2, &TLS12)].into_iter().filter(|(index, _)| allowed.contains(index));
    match Vec::from_iter(spoken.map(|(_, version)| version)) {
        versions if versions.is_empty() => Err("the settings allow neither TLS 1.2 nor 1.3".into()),
        versions => Ok(versions),
    }
}

fn tls_error(error: &postgres::Error) -> Option<&rustls::Error> {
    error.source()?.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}

/// Whether the handshake failed, or the server's rules may have turned the connection away for using TLS.
pub fn is_due_to_tls(error: &postgres::Error) -> bool {
    let is_turned_away = error.as_db_error().is_some_and(|refusal| {
        *refusal.code() == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
            && refusal.message().contains("SSL")
    });
    is_turned_away || tls_error(error).is_some()
}

/// Adds the way out to the refusal of a certificate.
pub fn advise(error: postgres::Error) -> Fault {
    use CertificateError::*;
    let advice = match tls_error(&error) {
        Some(rustls::Error::InvalidCertificate(
            NotValidForName | NotValidForNameContext { .. },
        )) => {
            "connect by a name that the certificate has, or give sslmode=verify-ca with an sslrootcert"
        }
        Some(rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "give the certificate of the server or of its authority as sslrootcert, or else \
             sslmode=no-verify and no sslrootcert, which encrypts unchecked as libpq's require does"
        }
        _ => return explain(error),
    };
    format!("{}: {advice}", explain(error)).into()
}
