//! Implements the settings traits of `redis_io` for the configuration types.

use std::net::IpAddr;

use super::credentials::resolve_credentials;
use crate::config::{Cache, Node};
use crate::model::connection::Endpoint;
use crate::redis_io::discovery::Member;
use crate::redis_io::{CacheSettings, Credentials, NodeSettings, TlsSettings};

impl NodeSettings for Node {
    fn get_endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn get_tls_settings(&self) -> TlsSettings {
        let tls = self.tls.clone();
        TlsSettings {
            ca_path: tls.ca.map(Into::into),
            identity_paths: tls.identity.map(|(certificate, key)| (certificate.into(), key.into())),
            server_name: tls.server_name,
            skip_verification: tls.skip_verification,
        }
    }

    fn read_credentials(&self) -> Result<Credentials, String> {
        resolve_credentials(&self.login)
    }
}

impl CacheSettings for Cache {
    type Node = Node;

    fn get_seeds(&self) -> &[Node] {
        &self.nodes
    }

    fn get_sentinel_master(&self) -> Option<&str> {
        self.sentinel.as_ref().map(|sentinel| sentinel.master.as_str())
    }

    fn uses_dns_discovery(&self) -> bool {
        self.dns_sd
    }

    /// Copies the settings of the first seed.
    fn create_member_node(&self, member: &Member) -> Node {
        let seed = &self.nodes[0];
        let (seed_host, tls) = match &seed.endpoint {
            Endpoint::Tcp { host, tls, .. } => (Some(host), *tls),
            Endpoint::Unix(_) => (None, false),
        };
        let endpoint = Endpoint::Tcp { host: member.host.clone(), port: member.port, tls };
        let mut node = Node { endpoint, ..seed.clone() };
        // Certificates are issued for host names, while most nodes announce IP addresses.
        if tls && member.host.parse::<IpAddr>().is_ok() {
            let seed_name = seed_host.filter(|host| host.parse::<IpAddr>().is_err());
            node.tls.server_name = node.tls.server_name.or(seed_name.cloned());
        }
        if let Some(sentinel) = self.sentinel.as_ref().filter(|_| !member.is_sentinel) {
            node.login = sentinel.data_login.clone();
        }
        node
    }
}
