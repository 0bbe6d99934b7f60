//! Builds and caches TLS client configurations.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::TlsSettings;
use crate::certificate_verifier::{CertificateVerifier, NoVerifier};

/// Shares configurations between nodes, since loading the system's root certificates costs milliseconds and 1 MB.
#[derive(Default)]
pub struct TlsConfigCache(Mutex<HashMap<TlsSettings, CachedConfig>>);

struct CachedConfig {
    /// The concatenated files that `config` was built from.
    file_contents: Vec<u8>,
    config: Arc<ClientConfig>,
}

impl TlsConfigCache {
    /// Reads the files on each call, so that renewed certificates apply to the next connection.
    pub(crate) fn load_config(&self, settings: &TlsSettings) -> Result<Arc<ClientConfig>, String> {
        let read_file = |path: &Path| std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()));
        let ca_pem = settings.ca_path.as_deref().map(read_file).transpose()?;
        let identity_pems = match &settings.identity_paths {
            Some((certificate_path, key_path)) => Some([read_file(certificate_path)?, read_file(key_path)?]),
            None => None,
        };
        let file_contents: Vec<u8> = ca_pem.iter().chain(identity_pems.iter().flatten()).flatten().copied().collect();
        let mut cache = self.0.lock();
        if let Some(cached) = cache.get(settings).filter(|cached| cached.file_contents == file_contents) {
            return Ok(cached.config.clone());
        }
        let config = Arc::new(
            build_config(ca_pem, identity_pems, settings.skip_verification).map_err(|error| format!("{error:#}"))?,
        );
        cache.insert(settings.clone(), CachedConfig { file_contents, config: config.clone() });
        Ok(config)
    }
}

pub(crate) fn create_config_builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
}

fn build_config(
    ca_pem: Option<Vec<u8>>,
    identity_pems: Option<[Vec<u8>; 2]>,
    skip_verification: bool,
) -> anyhow::Result<ClientConfig> {
    let builder = match ca_pem {
        _ if skip_verification => {
            let builder = create_config_builder()?;
            let verifier = NoVerifier(builder.crypto_provider().clone());
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        }
        None => create_config_builder()?.with_platform_verifier()?,
        Some(pem) => {
            let builder = create_config_builder()?;
            let provider = builder.crypto_provider().clone();
            let verifier = CertificateVerifier::new(parse_certificates(&pem, "tls_ca")?, provider);
            let verifier = verifier.ok().context("`tls_ca` contains no valid certificate")?;
            builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
        }
    };
    let Some([certificate_pem, key_pem]) = identity_pems else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(&key_pem).ok().context("`tls_key` contains no unencrypted PEM key")?;
    let certificates = parse_certificates(&certificate_pem, "tls_cert")?;
    builder.with_client_auth_cert(certificates, key).context("`tls_cert` and `tls_key`")
}

fn parse_certificates(pem: &[u8], setting_name: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    anyhow::ensure!(!certificates.is_empty(), "`{setting_name}` contains no PEM certificate");
    Ok(certificates)
}
