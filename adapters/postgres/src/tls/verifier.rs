//! Checks a server's certificate, accepting those that PostgreSQL's manual has people make.
//!
//! rustls alone refuses them all: one is its own authority, another has X.509 version 1, and each
//! has the host only as its common name. Those forms pass only under roots that the user has chosen.

use std::sync::Arc;

use oncewire::Fault;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::RawPublicKeyEntity;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};
use x509_cert::{Certificate, Version};

#[derive(Debug)]
pub struct Verifier {
    /// With none, any certificate passes whose key the server has.
    pub trust: Option<Trust>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
pub struct Trust {
    /// It is absent if there are no roots that it can use.
    standard: Option<Arc<WebPkiServerVerifier>>,
    /// The roots, if the user has chosen them.
    own_roots: Vec<Certificate>,
    has_revocations: bool,
    checks_name: bool,
}

impl Trust {
    pub fn in_system(
        roots: Vec<CertificateDer<'static>>,
        revoked: Vec<CertificateRevocationListDer<'static>>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Fault> {
        let (mut store, has_revocations) = (RootCertStore::empty(), !revoked.is_empty());
        store.add_parsable_certificates(roots);
        let standard = (!store.is_empty()).then(|| {
            WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
                .with_crls(revoked)
                .enforce_revocation_expiration()
                .build()
        });
        let standard =
            standard.transpose().map_err(|error| format!("cannot use the sslcrl: {error}"))?;
        Ok(Self { standard, own_roots: Vec::new(), has_revocations, checks_name: true })
    }

    /// rustls would go on trusting a root that has expired.
    pub fn in_own(
        roots: Vec<CertificateDer<'static>>,
        revoked: Vec<CertificateRevocationListDer<'static>>,
        checks_name: bool,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self, Fault> {
        let (roots, own_roots): (Vec<_>, Vec<_>) = roots
            .into_iter()
            .filter_map(|root| parse(&root).ok().map(|parsed| (root, parsed)))
            .filter(|(_, parsed)| check_dates(parsed, UnixTime::now()).is_ok())
            .unzip();
        if roots.is_empty() {
            return Err("every certificate in the sslrootcert has expired, is not valid yet, or is damaged: replace it".into());
        }
        Ok(Self { own_roots, checks_name, ..Self::in_system(roots, revoked, provider)? })
    }

    /// Whether it is one of the user's roots, or has version 1 and is signed by one of them.
    /// Neither form can be looked up in a list of revocations.
    fn knows_directly(&self, leaf: &Certificate, algorithms: &WebPkiSupportedAlgorithms) -> bool {
        let has_signed = |root: &Certificate| {
            let (signed, root_fields) = (&leaf.tbs_certificate, &root.tbs_certificate);
            let is_authority = root_fields.version == Version::V1
                || matches!(root_fields.get(), Ok(Some((_, BasicConstraints { ca: true, .. }))));
            is_authority
                && signed.version == Version::V1
                && signed.issuer == root_fields.subject
                && signed.to_der().is_ok_and(|message| {
                    verify(root, algorithms.all, &message, leaf.signature.raw_bytes()).is_ok()
                })
        };
        !self.has_revocations && self.own_roots.iter().any(|root| root == leaf || has_signed(root))
    }

    /// The common name counts only in a certificate that has no other names.
    fn check_name(&self, der: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), Error> {
        let fields = parse(der)?.tbs_certificate;
        if self.own_roots.is_empty() || !matches!(fields.get::<SubjectAltName>(), Ok(None)) {
            return rustls::client::verify_server_name(&ParsedCertificate::try_from(der)?, name);
        }
        let mut parts = fields.subject.0.iter().flat_map(|part| part.0.iter());
        let common = parts.find(|part| part.oid == COMMON_NAME).map(|part| part.value.value());
        let common = String::from_utf8_lossy(common.unwrap_or_default());
        let host = name.to_str();
        let is_match = match (common.strip_prefix("*."), name) {
            (Some(domain), ServerName::DnsName(_)) => {
                host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
            }
            _ => common.eq_ignore_ascii_case(&host),
        };
        let (expected, presented) = (name.to_owned(), vec![format!("{common:?}")]);
        if is_match {
            Ok(())
        } else {
            Err(CertificateError::NotValidForNameContext { expected, presented }.into())
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext, UnknownIssuer};
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let leaf = parse(der)?;
        let fields = &leaf.tbs_certificate;
        if trust.knows_directly(&leaf, &self.algorithms) {
            check_dates(&leaf, now)?;
        } else if fields.version == Version::V1 || fields.subject == fields.issuer {
            // rustls would complain of the form, when what is wrong is that no root vouches for it.
            return Err(UnknownIssuer.into());
        } else {
            let standard = trust.standard.as_ref().ok_or(UnknownIssuer)?;
            match standard.verify_server_cert(der, intermediates, name, ocsp, now) {
                // It looks at the name last of all.
                Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
                }
                outcome => return outcome,
            }
        }
        if trust.checks_name {
            trust.check_name(der, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let found = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = found.map_or(&[][..], |(_, algorithms)| algorithms);
        verify(&parse(der)?, algorithms, message, signed.signature())?;
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(
            message,
            &public_key(&parse(der)?)?,
            signed,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)
}

fn public_key(
    certificate: &Certificate,
) -> Result<SubjectPublicKeyInfoDer<'static>, CertificateError> {
    let key = certificate.tbs_certificate.subject_public_key_info.to_der();
    key.map(Into::into).map_err(|_| CertificateError::BadEncoding)
}

/// Checks that `signer`'s key made the signature, by one of the algorithms.
fn verify(
    signer: &Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> Result<(), CertificateError> {
    let key = public_key(signer)?;
    let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    let is_valid = algorithms
        .iter()
        .any(|&algorithm| key.verify_signature(algorithm, message, signature).is_ok());
    if is_valid { Ok(()) } else { Err(CertificateError::BadSignature) }
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = &certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}
