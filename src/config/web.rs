//! `[web]`: the listener's certificate.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde::Deserialize;

use super::{FilePath, SettingsError, values};

const MAX_PEM_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "WebTable")]
pub struct Web {
    /// The certificate chain and its key.
    pub identity: Option<[FilePath; 2]>,
    /// If set, every client needs a certificate that this authority has issued. Set only by redis_exporter's flags.
    pub client_ca: Option<FilePath>,
    /// Set only by redis_exporter's flags.
    pub is_tls13_required: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WebTable {
    tls_cert: Option<FilePath>,
    tls_key: Option<FilePath>,
}

impl TryFrom<WebTable> for Web {
    type Error = &'static str;

    fn try_from(table: WebTable) -> Result<Self, Self::Error> {
        match (table.tls_cert, table.tls_key) {
            (Some(cert), Some(key)) => Ok(Self { identity: Some([cert, key]), ..Self::default() }),
            (None, None) => Ok(Self::default()),
            _ => Err("expected `tls_cert` and `tls_key` together"),
        }
    }
}

impl Web {
    /// Reads the certificate and key. Only the daemon and `check` call this, since other commands may lack permission
    /// to read the key.
    pub fn load_tls_config(&self) -> Result<Option<Arc<ServerConfig>>, SettingsError> {
        let Some([cert, key]) = &self.identity else { return Ok(None) };
        let create_error = |setting: &str, path: &Path, message: &str| {
            SettingsError(format!("web.{setting}: {}: {message}", path.display()))
        };
        let read_pem = |setting: &str, path: &Path| {
            let text = values::read_text(path, MAX_PEM_BYTES)
                .map_err(|error| create_error(setting, path, &error.to_string()))?;
            Ok(text.trim_start_matches('\u{feff}').as_bytes().to_vec())
        };
        let chain = CertificateDer::pem_slice_iter(&read_pem("tls_cert", cert)?).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain
            .filter(|chain| !chain.is_empty())
            .ok_or_else(|| create_error("tls_cert", cert, "holds no PEM certificate"))?;
        let private_key = PrivateKeyDer::from_pem_slice(&read_pem("tls_key", key)?)
            .map_err(|_| create_error("tls_key", key, "holds no unencrypted PEM key"))?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let client_verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots
                    .add_parsable_certificates(CertificateDer::pem_slice_iter(&read_pem("client_ca", path)?).flatten());
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build();
                verifier.map_err(|_| create_error("client_ca", path, "holds no PEM certificate"))?
            }
        };
        let versions = if self.is_tls13_required { &[&rustls::version::TLS13][..] } else { rustls::DEFAULT_VERSIONS };
        let config =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(versions).and_then(|builder| {
                builder.with_client_cert_verifier(client_verifier).with_single_cert(chain, private_key)
            });
        config.map(|config| Some(Arc::new(config))).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                create_error("tls_key", key, "is not the key of the first certificate")
            }
            rustls::Error::InvalidCertificate(_) => create_error("tls_cert", cert, &error.to_string()),
            _ => create_error("tls_key", key, &error.to_string()),
        })
    }
}
