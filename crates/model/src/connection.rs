//! The network address of a Redis server, and the issuers of its access tokens.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Tcp { host: String, port: u16, tls: bool },
    Unix(PathBuf),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(formatter, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(formatter),
        }
    }
}

/// The identity provider whose access token is the Redis password.
#[derive(Clone, Debug, PartialEq)]
pub enum TokenService {
    Aws(AwsCache),
    Entra,
    Google,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AwsCache {
    pub service: AwsService,
    /// The resource's name, not its host name.
    pub name: String,
    /// Overrides the region of the environment and the profile.
    pub region: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AwsService {
    ElastiCache,
    ElastiCacheServerless,
    MemoryDb,
}

impl fmt::Display for TokenService {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Aws(_) => "AWS IAM",
            Self::Entra => "Microsoft Entra",
            Self::Google => "Google IAM",
        })
    }
}
