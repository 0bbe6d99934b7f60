//! Queries a cluster's topology, and replaces the announced address of a seed that is behind a port mapping.
//!
//! An announced address is kept if it connects to the same node, because the seed may be a load balancer or a DNS name for
//! the whole cluster, which reaches another node with each connection.

use std::sync::Arc;
use std::time::Duration;

use cachewarden_model::Quorum;
use cachewarden_model::connection::Endpoint;
use futures_util::future::join_all;
use tokio::time::Instant;

use crate::cluster::{ClusterNode, build_cluster_topology, parse_cluster_nodes};
use crate::discovery::{DiscoveryResult, Member, format_invalid_list_error};
use crate::discovery_target::{DiscoveryTarget, rebuild_targets};
use crate::{CacheSettings, NodeSettings, ReadCommand, ReadPipeline, TlsConfigCache, as_bytes};

/// Between queries to a seed that has not answered yet.
const IDENTIFICATION_INTERVAL: Duration = Duration::from_secs(10);
/// Between attempts to reach a seed at its announced address.
const VERIFICATION_INTERVAL: Duration = Duration::from_secs(60);

/// The `myself` line of a seed.
struct SeedIdentity {
    node_id: String,
    announced: Member,
    /// `announced` does not lead to the node.
    is_mapped: bool,
    verified_at: Instant,
}

impl SeedIdentity {
    fn is_verification_due(&self) -> bool {
        self.is_mapped && self.verified_at.elapsed() >= VERIFICATION_INTERVAL
    }
}

type Target = DiscoveryTarget<Option<SeedIdentity>>;

/// Queries one node at a time. Switches to the next after an error or a lost quorum, which may indicate a partition.
#[derive(Default)]
pub(crate) struct ClusterDiscovery {
    /// The seeds, then the other members.
    targets: Vec<Target>,
    current_index: usize,
    was_quorum_held: bool,
    identified_at: Option<Instant>,
}

impl ClusterDiscovery {
    pub fn set_nodes(&mut self, nodes: impl Iterator<Item = impl NodeSettings>, tls_configs: &Arc<TlsConfigCache>) {
        let current_endpoint = self.targets.get(self.current_index).map(|target| target.get_endpoint().clone());
        self.targets = rebuild_targets(std::mem::take(&mut self.targets), nodes, tls_configs);
        let is_current = |target: &Target| Some(target.get_endpoint()) == current_endpoint.as_ref();
        self.current_index = self.targets.iter().position(is_current).unwrap_or(0);
    }

    pub async fn query_topology(
        &mut self,
        cache: &impl CacheSettings,
        tls_configs: &Arc<TlsConfigCache>,
    ) -> Result<DiscoveryResult, String> {
        let is_identification_due = self.identified_at.is_none_or(|time| time.elapsed() >= IDENTIFICATION_INTERVAL);
        if is_identification_due {
            self.identified_at = Some(Instant::now());
        }
        let mut queries = Vec::new();
        for (index, target) in self.targets.iter_mut().enumerate() {
            let is_seed = cache.get_seeds().iter().any(|seed| seed.get_endpoint() == target.get_endpoint());
            let is_due = is_identification_due && target.state.as_ref().is_none_or(SeedIdentity::is_verification_due);
            if index == self.current_index || (is_seed && (is_due || !self.was_quorum_held)) {
                queries.push(async move {
                    let nodes = query_nodes(target).await;
                    if is_seed && let Ok(nodes) = &nodes {
                        identify_seed(target, nodes, cache, tls_configs).await;
                    }
                    (index, nodes)
                });
            }
        }
        let replies = join_all(queries).await;
        let results = replies.into_iter().map(|(index, nodes)| (index, self.build_result(index, nodes)));
        let has_quorum = |result: &Result<DiscoveryResult, String>| {
            result.as_ref().is_ok_and(|result| result.topology.quorum == Quorum::Held)
        };
        let (index, result) = results
            .min_by_key(|(index, result)| (result.is_err(), !has_quorum(result), *index != self.current_index))
            .expect("the current target is always queried");
        self.was_quorum_held = has_quorum(&result);
        self.current_index = if self.was_quorum_held { index } else { (self.current_index + 1) % self.targets.len() };
        for (_, target) in self.targets.iter_mut().enumerate().filter(|(index, _)| *index != self.current_index) {
            target.disconnect();
        }
        result
    }

    /// `nodes` is the reply of the target at `index`.
    fn build_result(&self, index: usize, nodes: Result<Vec<ClusterNode>, String>) -> Result<DiscoveryResult, String> {
        let mut nodes = nodes?;
        // In reverse, so that the first of several seeds of one node takes precedence.
        for target in self.targets.iter().rev() {
            if let Some(identity) = target.state.as_ref().filter(|identity| identity.is_mapped)
                && let Endpoint::Tcp { host, port, .. } = target.get_endpoint()
                && let Some(node) = nodes.iter_mut().find(|node| node.id == identity.node_id)
            {
                (node.ip, node.port, node.hostname) = (host.clone(), *port, None);
            }
        }
        let endpoint = self.targets[index].get_endpoint();
        build_cluster_topology(&nodes, endpoint).ok_or_else(|| format_invalid_list_error(endpoint))
    }
}

async fn query_nodes(target: &mut Target) -> Result<Vec<ClusterNode>, String> {
    let mut pipeline = ReadPipeline::default();
    pipeline.add_command(ReadCommand::ClusterNodes);
    let replies = target.execute_query(pipeline, "+cluster|nodes").await?;
    Ok(parse_cluster_nodes(as_bytes(&replies[0]).unwrap_or_default()))
}

/// `nodes` is the reply of `seed`.
async fn identify_seed(
    seed: &mut Target,
    nodes: &[ClusterNode],
    cache: &impl CacheSettings,
    tls_configs: &Arc<TlsConfigCache>,
) {
    let Some(myself) = nodes.iter().find(|node| node.is_myself) else { return };
    let announced = myself.to_member(seed.get_endpoint());
    let is_current = |identity: &SeedIdentity| {
        identity.node_id == myself.id && identity.announced == announced && !identity.is_verification_due()
    };
    if seed.state.as_ref().is_some_and(is_current) {
        return;
    }
    let mut announced_target = Target::new(announced.to_node(cache), tls_configs);
    let is_same_node = |nodes: Vec<ClusterNode>| nodes.iter().any(|node| node.is_myself && node.id == myself.id);
    let is_mapped = matches!(seed.get_endpoint(), Endpoint::Tcp { .. })
        && announced_target.get_endpoint() != seed.get_endpoint()
        && !query_nodes(&mut announced_target).await.is_ok_and(is_same_node);
    seed.state = Some(SeedIdentity { node_id: myself.id.clone(), announced, is_mapped, verified_at: Instant::now() });
}
