//! The task that discovers one cache's topology.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::collect::discovery::{CacheDiscoveryClient, Member};
use crate::config::Cache;
use crate::engine::Input;
use crate::engine_handle::EngineHandle;
use crate::redis_io::dns_discovery::{DnsMemberTracker, resolve_members};

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);
/// Each retry asks the next node. After this many, attempts continue at `DISCOVERY_INTERVAL`.
const MAX_FAST_RETRIES: u32 = 5;
const FAST_RETRY_DELAY: Duration = Duration::from_millis(100);

/// What the polling and discovery tasks report to the fleet. The first field is the cache's name.
pub enum DiscoveryEvent {
    /// Whether a node of this cache has cluster mode enabled.
    ClusterMode(Arc<str>, bool),
    MembersChanged(Arc<str>, Vec<Member>),
}

/// Shared by a cache's DNS discovery task and its polling tasks.
pub type SharedDnsTracker = Arc<Mutex<DnsMemberTracker>>;

/// A failed lookup changes no member, since a resolver's outage and a service without ready pods are indistinguishable.
pub async fn run_dns_discovery_loop(cache: Cache, tracker: SharedDnsTracker, events: mpsc::Sender<DiscoveryEvent>) {
    let (mut reported_members, mut was_failing) = (Vec::new(), false);
    loop {
        let result = resolve_members(&cache).await;
        match &result {
            Ok(listed_members) => {
                let members = tracker.lock().update_members(Instant::now(), listed_members);
                if members != reported_members {
                    reported_members.clone_from(&members);
                    let _ = events.send(DiscoveryEvent::MembersChanged(cache.name.clone(), members)).await;
                }
            }
            Err(_) if was_failing => {}
            Err(error) => {
                tracing::warn!("{}: DNS discovery failed, so only the known nodes are watched: {error}", cache.name)
            }
        }
        was_failing = result.is_err();
        tokio::time::sleep(DISCOVERY_INTERVAL).await;
    }
}

pub async fn run_discovery_loop(
    mut client: CacheDiscoveryClient,
    cache: Arc<str>,
    engine: EngineHandle,
    events: mpsc::Sender<DiscoveryEvent>,
) {
    let (mut failure_count, mut reported_members, mut replaced_replicas) = (0, Vec::new(), Vec::new());
    loop {
        match client.discover_topology().await {
            Ok(result) => {
                if !result.members.is_empty() && result.members != reported_members {
                    reported_members = result.members;
                    let _ = events.send(DiscoveryEvent::MembersChanged(cache.clone(), reported_members.clone())).await;
                }
                let master_name = result.topology.sentinel_master.as_deref().unwrap_or_default();
                for address in
                    result.topology.replaced_replicas.iter().filter(|address| !replaced_replicas.contains(*address))
                {
                    tracing::warn!(
                        "{cache}: the replica {address} is down and has been replaced, so it is no longer watched; \
                         to remove it from Sentinel, run `SENTINEL RESET {master_name}` on each sentinel, 30 s apart"
                    );
                }
                replaced_replicas.clone_from(&result.topology.replaced_replicas);
                engine.submit_input(Input::Topology(cache.clone(), result.topology));
                failure_count = 0;
            }
            Err(error) => {
                if failure_count == MAX_FAST_RETRIES {
                    tracing::warn!(
                        "{cache}: node discovery failed, so only the known nodes are watched, and the quorum is \
                         unknown: {error}"
                    );
                }
                failure_count = failure_count.saturating_add(1);
            }
        }
        let is_fast_retry = (1..=MAX_FAST_RETRIES).contains(&failure_count);
        tokio::time::sleep(if is_fast_retry { FAST_RETRY_DELAY } else { DISCOVERY_INTERVAL }).await;
    }
}
