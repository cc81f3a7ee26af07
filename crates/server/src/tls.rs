//! The certificate that clients see. It can be read again while the node runs.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use lockstep_model::{Error, Result};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    config: ArcSwap<ServerConfig>,
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let config = ArcSwap::from_pointee(read(certificate, key)?);
        Ok(Self { certificate: certificate.to_owned(), key: key.to_owned(), config })
    }

    /// Applies to new connections. If the files are unusable, the certificate in force stays so.
    pub fn reload(&self) -> Result<()> {
        self.config.store(Arc::new(read(&self.certificate, &self.key)?));
        Ok(())
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.config.load_full().into()
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn read(certificate: &Path, key: &Path) -> Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unusable("--tls-cert", certificate, error))?;
    // The parser's errors quote lines of the file.
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
        rustls::pki_types::pem::Error::Io(error) => unusable("--tls-key", key, error),
        _ => unusable("--tls-key", key, "it holds no private key in PEM form"),
    })?;
    let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private));
    let mut config = config.map_err(|error| unusable("--tls-cert", certificate, error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

fn unusable(flag: &str, path: &Path, cause: impl Display) -> Error {
    Error::invalid_argument(format!("{flag} {}: {cause}", path.display()))
}
