//! A rustls stream for the control. It measures encryption, so its certificate is made on the spot.

use std::io::{self, Read, Write};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::exchange::{read_message, write_message};

const NAME: &str = "control";

#[allow(deprecated, reason = "it is the one that the links use")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn near<S: Read + Write>(mut stream: S) -> io::Result<StreamOwned<ClientConnection, S>> {
    let (certificate, mut roots) = (read_message::<Vec<u8>>(&mut stream)?, RootCertStore::empty());
    let connect = || -> anyhow::Result<_> {
        roots.add(certificate.into())?;
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        Ok(ClientConnection::new(
            Arc::new(config.with_root_certificates(roots).with_no_client_auth()),
            NAME.try_into()?,
        )?)
    };
    Ok(StreamOwned::new(connect().map_err(io::Error::other)?, stream))
}

pub fn far<S: Read + Write>(mut stream: S) -> io::Result<StreamOwned<ServerConnection, S>> {
    let mut accept = || -> anyhow::Result<_> {
        let made = rcgen::generate_simple_self_signed([NAME.into()])?;
        write_message(&mut stream, &made.cert.der().to_vec())?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let key = rustls::pki_types::PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        Ok(ServerConnection::new(Arc::new(
            config.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key)?,
        ))?)
    };
    Ok(StreamOwned::new(accept().map_err(io::Error::other)?, stream))
}
