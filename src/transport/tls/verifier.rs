//! Whether a peer's certificate is trusted. Its name is checked later, against the peer's hello.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use webpki::{EndEntityCert, KeyUsage};

use super::certificate::Facts;

#[derive(Debug)]
pub(super) struct Verifier {
    pub authorities: Vec<Authority>,
    pub pins: Vec<CertificateDer<'static>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// An anchor has no dates, so they are kept beside it.
#[derive(Debug)]
pub(super) struct Authority {
    anchor: TrustAnchor<'static>,
    pub facts: Option<Facts>,
}

impl Authority {
    pub fn new(certificate: &CertificateDer<'_>) -> Result<Self, webpki::Error> {
        let anchor = webpki::anchor_from_trusted_cert(certificate)?.to_owned();
        Ok(Self { anchor, facts: Facts::of(certificate) })
    }

    fn has_expired(&self, now: UnixTime) -> bool {
        self.facts.as_ref().is_some_and(|facts| facts.not_after.as_secs() < now.as_secs())
    }
}

impl Verifier {
    pub fn is_pinned(&self, certificate: &CertificateDer<'_>) -> bool {
        self.pins.iter().any(|pin| pin == certificate)
    }

    /// Without a `usage`, either will do.
    pub fn verify(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
        usage: Option<KeyUsage>,
    ) -> Result<(), Error> {
        let Some(usage) = usage else {
            let attempt = |usage| self.verify(first, rest, now, Some(usage));
            return attempt(KeyUsage::server_auth()).or_else(|_| attempt(KeyUsage::client_auth()));
        };
        let parsed = EndEntityCert::try_from(first).map_err(|_| CertificateError::BadEncoding)?;
        let verify = |anchors: &[TrustAnchor<'_>], rest| {
            let algorithms = self.algorithms.all;
            parsed.verify_for_usage(algorithms, anchors, rest, now, usage, None, None).map(drop)
        };
        if self.is_pinned(first) {
            return match verify(&[], &[]) {
                // Its dates are checked before either of these. `openssl req -x509` marks every
                // certificate as an authority's, but a pin trusts only the certificate itself.
                Ok(()) | Err(webpki::Error::UnknownIssuer | webpki::Error::CaUsedAsEndEntity) => {
                    Ok(())
                }
                Err(error) => Err(refusal(error).into()),
            };
        }
        let anchors = |has_expired| {
            let chosen =
                self.authorities.iter().filter(|root| root.has_expired(now) == has_expired);
            Vec::from_iter(chosen.map(|root| root.anchor.clone()))
        };
        match verify(&anchors(false), rest) {
            Ok(()) => Ok(()),
            Err(_) if verify(&anchors(true), rest).is_ok() => Err(CertificateError::Expired.into()),
            Err(error) => Err(refusal(error).into()),
        }
    }
}

/// The kind of refusal decides which alert the peer is sent.
fn refusal(error: webpki::Error) -> CertificateError {
    use webpki::Error::*;
    match error {
        CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
        CertNotValidYet { .. } => CertificateError::NotValidYet,
        RequiredEkuNotFoundContext(_) | CaUsedAsEndEntity => CertificateError::InvalidPurpose,
        UnsupportedSignatureAlgorithmContext(_)
        | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            CertificateError::UnsupportedSignatureAlgorithmContext {
                signature_algorithm_id: Vec::new(),
                supported_algorithms: Vec::new(),
            }
        }
        _ => CertificateError::UnknownIssuer,
    }
}

/// A peer proves that it has its certificate's key in the same way at either end, pinned or not.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signed, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(first, rest, now, Some(KeyUsage::server_auth()))
            .map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(first, rest, now, Some(KeyUsage::client_auth()))
            .map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}
