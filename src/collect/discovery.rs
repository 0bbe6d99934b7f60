//! One-shot node discovery, for commands that run without a daemon.

use std::sync::Arc;
use std::time::Duration;

use super::info::{self, Replies};
use crate::config::{Cache, Node};
use crate::model::Fault;
pub use crate::redis_io::discovery::Member;
use crate::redis_io::discovery::{DiscoveryClient, find_data_seeds};
use crate::redis_io::{Connector, ReadCommand, as_bytes};

const INFO_TIMEOUT: Duration = Duration::from_secs(5);

pub type CacheDiscoveryClient = DiscoveryClient<Cache>;

/// The nodes that the daemon would poll: the discovered ones, or the configured ones if discovery does not apply.
pub async fn discover_nodes(cache: &Cache) -> Result<Vec<Node>, String> {
    let mut needs_discovery = cache.sentinel.is_some();
    for seed in cache.nodes.iter().filter(|_| cache.discover && cache.sentinel.is_none()) {
        if let Ok(is_enabled) = is_cluster_enabled(seed).await {
            needs_discovery = is_enabled;
            break;
        }
    }
    if !needs_discovery && cache.dns_sd {
        return find_data_seeds(cache, &Arc::default()).await;
    }
    if !needs_discovery {
        return Ok(cache.nodes.clone());
    }
    let result = DiscoveryClient::new(cache.clone(), Vec::new(), Arc::default()).discover_members().await;
    let result = result.map_err(|error| format!("cannot discover the nodes of {}: {error}", cache.name))?;
    Ok(result.members.iter().map(|member| member.to_node(cache)).collect())
}

async fn is_cluster_enabled(node: &Node) -> Result<bool, Fault> {
    let mut client = Connector::new(node.clone(), Arc::default()).connect_read_only().await?;
    let reply = client.execute_command(ReadCommand::Info, &[], INFO_TIMEOUT).await?;
    let info = as_bytes(&reply).unwrap_or_default().to_vec();
    Ok(info::parse_sample(&Replies { info, ..Replies::default() }).is_clustered)
}
