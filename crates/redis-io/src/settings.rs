//! The settings that this crate reads. The application implements both traits for its configuration types.

use std::path::PathBuf;
use std::sync::Arc;

use cachewarden_credentials::SecretCache;
use cachewarden_model::connection::Endpoint;
use secrecy::SecretString;

use crate::discovery::Member;

pub trait NodeSettings: Send + Sync + 'static {
    fn get_endpoint(&self) -> &Endpoint;
    fn get_tls_settings(&self) -> TlsSettings;
    /// Called for each connection, so that a rotated password applies without a restart. Must not block on a fetch.
    fn read_credentials(&self) -> Result<Credentials, String>;
}

pub trait CacheSettings {
    type Node: NodeSettings + Clone + PartialEq;

    /// The configured nodes. Never empty.
    fn get_seeds(&self) -> &[Self::Node];
    /// The master name, if the seeds are sentinels.
    fn get_sentinel_master(&self) -> Option<&str>;
    /// Whether each address of the seeds' host names is a node.
    fn uses_dns_discovery(&self) -> bool {
        false
    }
    /// Combines the address of `member` with the cache's credentials and TLS settings.
    fn create_member_node(&self, member: &Member) -> Self::Node;
}

pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<Password>,
}

pub enum Password {
    Static(SecretString),
    /// A command's output.
    Renewable(Arc<SecretCache>),
    /// Like `Renewable`, but never sent without TLS.
    Token(Arc<SecretCache>),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct TlsSettings {
    /// Replaces the system's root certificates.
    pub ca_path: Option<PathBuf>,
    /// The client certificate and its private key.
    pub identity_paths: Option<(PathBuf, PathBuf)>,
    pub server_name: Option<String>,
    /// Accepts any server certificate.
    pub skip_verification: bool,
}
