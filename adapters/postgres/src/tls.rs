//! TLS to the server, whose certificate and name are always checked.

use std::sync::Arc;

use oncewire::Fault;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_postgres_rustls::MakeRustlsConnect;

/// Trusts the certificates in the file `roots`, or else the system's.
pub fn connector(roots: Option<&str>) -> Result<MakeRustlsConnect, Fault> {
    let certificates = match roots.filter(|&roots| roots != "system") {
        Some(path) => CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read the sslrootcert {path:?}: {error}"))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    #[allow(
        deprecated,
        reason = "it lacks only post-quantum key exchange, and needs no more than a C compiler"
    )]
    let builder =
        ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(MakeRustlsConnect::new(
        builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth(),
    ))
}
