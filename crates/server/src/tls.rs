//! The certificate that clients see, which can be read again while the node runs, and a check of the one that peers see.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use lockstep_model::{Error, Result};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, RootCertStore, ServerConfig};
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

/// A node is both a client and a server to its peers, and all that they would say of a certificate for one of those
/// purposes alone is that the connection failed. Other faults only warn: its peers may trust another authority.
pub fn check_purposes(certificate: &Path, authority: &Path) -> Result<()> {
    const FLAG: &str = "--peer-tls-cert";
    let (chain, mut roots) = (certificates(FLAG, certificate)?, RootCertStore::empty());
    roots.add_parsable_certificates(certificates("--peer-tls-ca", authority)?);
    let (own, issuers) = chain.split_first().ok_or_else(|| unusable(FLAG, certificate, "it holds no certificate"))?;
    let (provider, now) = (Arc::new(provider()), UnixTime::now());
    let as_server = ParsedCertificate::try_from(own).and_then(|own| {
        verify_server_cert_signed_by_trust_anchor(
            &own,
            &roots,
            issuers,
            now,
            provider.signature_verification_algorithms.all,
        )
    });
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
    let verifier = verifier.map_err(|error| unusable("--peer-tls-ca", authority, error))?;
    let as_client = verifier.verify_client_cert(own, issuers, now).map(drop);
    for (purpose, verdict) in [("serverAuth", as_server), ("clientAuth", as_client)] {
        match verdict {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. },
            )) => {
                let cause = format!("its extendedKeyUsage lacks {purpose}; give it serverAuth and clientAuth, or none");
                return Err(unusable(FLAG, certificate, cause));
            }
            Err(error) => tracing::warn!(%error, purpose, "a peer with this --peer-tls-ca will refuse {FLAG}"),
            Ok(()) => {}
        }
    }
    Ok(())
}

fn certificates(flag: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| unusable(flag, path, error))
}

fn read(certificate: &Path, key: &Path) -> Result<ServerConfig> {
    let chain = certificates("--tls-cert", certificate)?;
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
