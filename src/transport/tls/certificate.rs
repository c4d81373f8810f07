//! What is read from a certificate besides its signature: its names and its dates.

use std::time::Duration;

use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::name::Name;

pub(super) const SUPPORTED: &str = "Keys and authorities must use ECDSA with P-256 or P-384, Ed25519, or plain RSA of \
    2,048 bits or more; not P-521 or RSA-PSS";

#[derive(Debug)]
pub(super) struct Facts {
    pub subject: Name,
    pub issuer: Name,
    /// Since 1970.
    pub not_after: Duration,
}

impl Facts {
    pub fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let signed = Certificate::from_der(certificate).ok()?.tbs_certificate;
        let not_after = signed.validity.not_after.to_unix_duration();
        Some(Self { subject: signed.subject, issuer: signed.issuer, not_after })
    }

    fn common_name(&self) -> Option<String> {
        let mut parts = self.subject.0.iter().flat_map(|part| part.0.iter());
        let name = parts.find(|part| part.oid == COMMON_NAME)?;
        str::from_utf8(name.value.value()).ok().map(String::from)
    }
}

/// The names that a certificate gives a node. An authority's limits on names do not cover the
/// common name, so that counts only where it is allowed to.
pub(super) fn names(certificate: &CertificateDer<'_>, allows_common_name: bool) -> Vec<String> {
    let parsed = EndEntityCert::try_from(certificate);
    let dns_names = parsed.iter().flat_map(|parsed| parsed.valid_dns_names());
    let mut names = Vec::from_iter(dns_names.map(String::from));
    if names.is_empty() && allows_common_name {
        names.extend(Facts::of(certificate).and_then(|facts| facts.common_name()));
    }
    names.retain(|name| !name.contains('*'));
    names
}
