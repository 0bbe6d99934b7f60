//! Discovers a cache's nodes through Cluster or Sentinel. Addresses that appear only in INFO are never used.

use std::net::IpAddr;
use std::sync::Arc;

use cachewarden_model::Topology;
use cachewarden_model::connection::Endpoint;

use crate::cluster_discovery::ClusterDiscovery;
use crate::dns_discovery::resolve_members;
use crate::sentinel_discovery::SentinelDiscovery;
use crate::{CacheSettings, TlsConfigCache};

/// The largest cluster that Redis supports, with one replica per primary.
const MAX_NODES: usize = 2000;

/// The address of a discovered node.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Member {
    pub host: String,
    pub port: u16,
    pub is_sentinel: bool,
}

impl Member {
    pub fn to_node<C: CacheSettings>(&self, cache: &C) -> C::Node {
        cache.create_member_node(self)
    }

    pub(crate) fn format_address(&self) -> Arc<str> {
        Endpoint::Tcp { host: self.host.clone(), port: self.port, tls: false }.to_string().into()
    }
}

/// An announced host is used in connections, logs and labels, so it must be an IP address or a host name.
pub(crate) fn is_valid_host(host: &str) -> bool {
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    (1..=253).contains(&host.len()) && (is_name || host.parse::<IpAddr>().is_ok())
}

#[derive(Debug, PartialEq)]
pub struct DiscoveryResult {
    /// Sorted by address. Empty if no queried sentinel monitors the master.
    pub members: Vec<Member>,
    pub topology: Topology,
}

impl DiscoveryResult {
    pub(crate) fn new(mut members: Vec<Member>, topology: Topology) -> Option<Self> {
        members.sort_by(|left, right| (&left.host, left.port).cmp(&(&right.host, right.port)));
        members.dedup_by(|left, right| (&left.host, left.port) == (&right.host, right.port));
        (1..=MAX_NODES).contains(&members.len()).then_some(Self { members, topology })
    }
}

pub(crate) fn format_invalid_list_error(endpoint: &Endpoint) -> String {
    format!("{endpoint} returned an invalid node list: expected 1 to {MAX_NODES} nodes")
}

enum Strategy {
    Cluster(ClusterDiscovery),
    /// With the master name.
    Sentinel(SentinelDiscovery, String),
}

/// Queries the seeds and the members that it has discovered.
pub struct DiscoveryClient<C> {
    cache: C,
    tls_configs: Arc<TlsConfigCache>,
    members: Vec<Member>,
    strategy: Strategy,
}

impl<C: CacheSettings> DiscoveryClient<C> {
    /// `members` are previously discovered nodes, which are queried if the seeds are unavailable.
    pub fn new(cache: C, members: Vec<Member>, tls_configs: Arc<TlsConfigCache>) -> Self {
        let strategy = match cache.get_sentinel_master() {
            Some(master_name) => Strategy::Sentinel(SentinelDiscovery::default(), master_name.to_owned()),
            None => Strategy::Cluster(ClusterDiscovery::default()),
        };
        let mut client = Self { cache, tls_configs, members: Vec::new(), strategy };
        client.set_members(members);
        client
    }

    pub async fn discover_topology(&mut self) -> Result<DiscoveryResult, String> {
        let result = match &mut self.strategy {
            Strategy::Cluster(discovery) => discovery.query_topology(&self.cache, &self.tls_configs).await?,
            Strategy::Sentinel(discovery, master_name) => discovery.query_topology(master_name, &self.members).await?,
        };
        if !result.members.is_empty() && result.members != self.members {
            self.set_members(result.members.clone());
        }
        Ok(result)
    }

    /// Queries every seed once. The result has members.
    pub async fn discover_members(mut self) -> Result<DiscoveryResult, String> {
        let result = self.discover_topology().await?;
        if result.members.is_empty() {
            Err("the Sentinels monitor no master with that name".into())
        } else {
            Ok(result)
        }
    }

    fn set_members(&mut self, members: Vec<Member>) {
        let uses_sentinel = matches!(self.strategy, Strategy::Sentinel(..));
        let candidates = members.iter().filter(|member| member.is_sentinel == uses_sentinel);
        let nodes = self.cache.get_seeds().iter().cloned().chain(candidates.map(|member| member.to_node(&self.cache)));
        match &mut self.strategy {
            Strategy::Cluster(discovery) => discovery.set_nodes(nodes, &self.tls_configs),
            Strategy::Sentinel(discovery, _) => discovery.set_nodes(nodes, &self.tls_configs),
        }
        self.members = members;
    }
}

/// The nodes that can start a routing table: the primary that Sentinel reports, the addresses in DNS, or else the
/// configured seeds.
pub async fn find_data_seeds<C: CacheSettings + Clone>(
    cache: &C,
    tls_configs: &Arc<TlsConfigCache>,
) -> Result<Vec<C::Node>, String> {
    if cache.uses_dns_discovery() {
        return Ok(resolve_members(cache).await?.iter().map(|member| member.to_node(cache)).collect());
    }
    if cache.get_sentinel_master().is_none() {
        return Ok(cache.get_seeds().to_vec());
    }
    let result = DiscoveryClient::new(cache.clone(), Vec::new(), tls_configs.clone()).discover_members().await?;
    let primaries = result.members.iter().filter(|member| result.topology.primaries.contains(&member.format_address()));
    Ok(primaries.map(|member| member.to_node(cache)).collect())
}
