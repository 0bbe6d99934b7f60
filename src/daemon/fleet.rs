//! Runs one polling task per node, and one discovery task per cache, on a dedicated thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::discovery::{DiscoveryEvent, SharedDnsTracker, run_discovery_loop, run_dns_discovery_loop};
use super::members::MemberStore;
use super::polling::PollLoop;
use crate::clock;
use crate::collect::discovery::CacheDiscoveryClient;
use crate::collect::info::Replies;
use crate::collect::key_checks::{KeyCheckHandle, KeyChecker};
use crate::collect::{Observer, Tick};
use crate::config::{Cache, Evidence, KeyChecks, Node};
use crate::engine::{CacheSetup, Input, Probing};
use crate::engine_handle::EngineHandle;
use crate::metrics::{ScrapeCache, ScrapeCacheEntry};
use crate::model::{NodeId, Plan, Reading};
use crate::redis_io::{Connector, TlsConfigCache};
use crate::remedy::Remedies;
use crate::sizing::SizingStore;
use crate::supervisor::{SUPERVISOR, ServiceTask};

const EVENT_QUEUE_CAPACITY: usize = 1024;
const MAX_BLOCKING_THREADS: usize = 8;

struct PollTask {
    node: Node,
    evidence: Evidence,
    key_checks: Arc<KeyChecks>,
    dns_sd: bool,
    scrape_entry: Arc<ScrapeCacheEntry>,
    _task: ServiceTask,
    _key_check_task: Option<ServiceTask>,
}

impl PollTask {
    fn has_settings(&self, cache: &Cache, node: &Node) -> bool {
        (&self.node, &self.evidence, &self.key_checks, self.dns_sd)
            == (node, &cache.evidence, &cache.key_checks, cache.dns_sd)
    }
}

struct DiscoveryTask {
    cache: Cache,
    /// False for Cluster and Sentinel. Cluster discovery replaces DNS discovery, since it also reports the topology.
    uses_dns: bool,
    _task: ServiceTask,
}

pub struct Fleet {
    engine: EngineHandle,
    scrape_cache: Arc<ScrapeCache>,
    remedies: Option<Arc<Remedies>>,
    sizing: Option<Arc<SizingStore>>,
    runtime: Handle,
    tls_configs: Arc<TlsConfigCache>,
    start_time: Instant,
    configured_caches: Vec<Cache>,
    /// `configured_caches`, with the discovered nodes instead of their seeds.
    watched_caches: Vec<Cache>,
    members: MemberStore,
    poll_tasks: BTreeMap<NodeId, PollTask>,
    discovery_tasks: BTreeMap<Arc<str>, DiscoveryTask>,
    dns_trackers: BTreeMap<Arc<str>, SharedDnsTracker>,
    event_sender: mpsc::Sender<DiscoveryEvent>,
    event_receiver: mpsc::Receiver<DiscoveryEvent>,
    _shutdown_guard: DropGuard,
}

impl Fleet {
    pub fn new(
        engine: EngineHandle,
        scrape_cache: Arc<ScrapeCache>,
        remedies: Option<Arc<Remedies>>,
        sizing: Option<Arc<SizingStore>>,
        members: MemberStore,
    ) -> anyhow::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(MAX_BLOCKING_THREADS).build()?;
        let (runtime_handle, shutdown) = (runtime.handle().clone(), CancellationToken::new());
        let cancelled = shutdown.clone().cancelled_owned();
        SUPERVISOR.spawn_thread("collect", move || runtime.block_on(cancelled))?;
        let (event_sender, event_receiver) = mpsc::channel(EVENT_QUEUE_CAPACITY);
        Ok(Self {
            engine,
            scrape_cache,
            remedies,
            sizing,
            runtime: runtime_handle,
            tls_configs: Arc::default(),
            start_time: Instant::now(),
            configured_caches: Vec::new(),
            watched_caches: Vec::new(),
            members,
            poll_tasks: BTreeMap::new(),
            discovery_tasks: BTreeMap::new(),
            dns_trackers: BTreeMap::new(),
            event_sender,
            event_receiver,
            _shutdown_guard: shutdown.drop_guard(),
        })
    }

    /// Registers the nodes of `caches` with the engine. [`Fleet::reconcile_tasks`] must follow.
    pub fn register_caches(&mut self, caches: Vec<Cache>) {
        self.watched_caches = resolve_members(&caches, &self.members);
        self.configured_caches = caches;
        let build_setup = |cache: &Cache| CacheSetup {
            name: cache.name.clone(),
            nodes: cache.nodes.iter().map(|node| node.endpoint.to_string().into()).collect(),
            probing: Probing { capture: cache.evidence.capture, key_sample: cache.evidence.key_sample, survey: false },
        };
        self.engine.submit_input(Input::Watch(self.watched_caches.iter().map(build_setup).collect()));
    }

    /// Starts and stops tasks to match the registered nodes. A node with unchanged settings keeps its connection.
    pub fn reconcile_tasks(&mut self) {
        self.reconcile_dns_trackers();
        let mut previous_tasks = std::mem::take(&mut self.poll_tasks);
        let nodes = self.watched_caches.iter().flat_map(|cache| cache.nodes.iter().map(move |node| (cache, node)));
        for (index, (cache, node)) in nodes.enumerate() {
            let id = NodeId { cache: cache.name.clone(), address: node.endpoint.to_string().into() };
            let previous = previous_tasks.remove(&id);
            let scrape_entry = previous.as_ref().map(|task| task.scrape_entry.clone()).unwrap_or_default();
            let unchanged = previous.filter(|task| task.has_settings(cache, node));
            let task = unchanged.unwrap_or_else(|| self.spawn_poll_task(&id, index, node, cache, scrape_entry));
            self.poll_tasks.insert(id, task);
        }
        self.scrape_cache.replace_entries(
            self.poll_tasks.iter().map(|(id, task)| (id.clone(), task.scrape_entry.clone())).collect(),
        );
        let mut previous_tasks = std::mem::take(&mut self.discovery_tasks);
        for cache in &self.configured_caches {
            let previous = previous_tasks.remove(&cache.name);
            let is_cluster = previous.as_ref().is_some_and(|task| !task.uses_dns);
            let has_members = is_cluster || cache.sentinel.is_some() || self.members.get(cache).is_some();
            if cache.discover && (cache.dns_sd || has_members) {
                let unchanged = previous.filter(|task| task.cache == *cache);
                let task = unchanged.unwrap_or_else(|| self.spawn_discovery_task(cache, cache.dns_sd && !is_cluster));
                self.discovery_tasks.insert(cache.name.clone(), task);
            }
        }
    }

    fn reconcile_dns_trackers(&mut self) {
        let mut previous_trackers = std::mem::take(&mut self.dns_trackers);
        for cache in self.configured_caches.iter().filter(|cache| cache.dns_sd) {
            self.dns_trackers.insert(cache.name.clone(), previous_trackers.remove(&cache.name).unwrap_or_default());
        }
    }

    pub async fn handle_next_event(&mut self) {
        let Some(event) = self.event_receiver.recv().await else { return };
        let (DiscoveryEvent::ClusterMode(name, _) | DiscoveryEvent::MembersChanged(name, _)) = &event;
        let Some(cache) = self.configured_caches.iter().find(|cache| cache.name == *name && cache.discover) else {
            return;
        };
        let members = match event {
            DiscoveryEvent::MembersChanged(_, members) => members,
            DiscoveryEvent::ClusterMode(..) if cache.sentinel.is_some() => return,
            DiscoveryEvent::ClusterMode(name, true) => {
                if self.discovery_tasks.get(&name).is_none_or(|task| task.uses_dns) {
                    self.discovery_tasks.insert(name, self.spawn_discovery_task(cache, false));
                }
                return;
            }
            DiscoveryEvent::ClusterMode(name, false) if cache.dns_sd => {
                if self.discovery_tasks.get(&name).is_none_or(|task| !task.uses_dns) {
                    self.discovery_tasks.insert(name, self.spawn_discovery_task(cache, true));
                }
                return;
            }
            // The address is now a standalone server, so its stored cluster members are stale.
            DiscoveryEvent::ClusterMode(name, false) if self.discovery_tasks.remove(&name).is_some() => Vec::new(),
            DiscoveryEvent::ClusterMode(..) => return,
        };
        if self.members.set(cache, members, &self.configured_caches) {
            let node_count = self.members.get(cache).map_or(cache.nodes.len(), <[_]>::len);
            tracing::info!("{}: now {node_count} node(s)", cache.name);
            self.register_caches(self.configured_caches.clone());
            self.reconcile_tasks();
        }
    }

    fn spawn_poll_task(
        &self,
        id: &NodeId,
        index: usize,
        node: &Node,
        cache: &Cache,
        scrape_entry: Arc<ScrapeCacheEntry>,
    ) -> PollTask {
        let service = SUPERVISOR.register(format!("diagnosis of {} ({})", id.cache, id.address));
        service.report_progress(clock::now().monotonic_seconds);
        let connector = Connector::new(node.clone(), self.tls_configs.clone());
        scrape_entry.set_key_samples(None);
        let key_check_handle = (!cache.key_checks.is_empty()).then(KeyCheckHandle::default);
        let _key_check_task = key_check_handle.clone().map(|handle| {
            let (checker, scrape_entry) =
                (KeyChecker::new(connector.clone(), cache.key_checks.clone(), &handle), scrape_entry.clone());
            let task = checker.run_checks(handle, move |samples| scrape_entry.set_key_samples(samples));
            SUPERVISOR
                .register(format!("key checks of {} ({})", id.cache, id.address))
                .spawn_task_on(&self.runtime, task)
        });
        let poll_loop = PollLoop {
            connector,
            evidence: cache.evidence.clone(),
            tick: Tick::from_node_index(index, self.start_time),
            scrape_entry: scrape_entry.clone(),
            sizing: self.sizing.as_ref().map(|store| store.register_node(id)),
            key_check_handle: key_check_handle.clone(),
            observer: PollObserver {
                engine: self.engine.clone(),
                remedies: self.remedies.clone(),
                id: id.clone(),
                scrape_entry: scrape_entry.clone(),
                events: self.event_sender.clone(),
                reported_cluster_mode: None,
                key_check_handle,
                dns_tracker: self.dns_trackers.get(&cache.name).cloned(),
            },
            service: service.clone(),
        };
        let _task = service.spawn_task_on(&self.runtime, poll_loop.run());
        let (evidence, key_checks) = (cache.evidence.clone(), cache.key_checks.clone());
        PollTask {
            node: node.clone(),
            evidence,
            key_checks,
            dns_sd: cache.dns_sd,
            scrape_entry,
            _task,
            _key_check_task,
        }
    }

    fn spawn_discovery_task(&self, cache: &Cache, uses_dns: bool) -> DiscoveryTask {
        let known_members = self.members.get(cache).unwrap_or_default().to_vec();
        let (service, events) =
            (SUPERVISOR.register(format!("discovery of {}", cache.name)), self.event_sender.clone());
        let tracker = self.dns_trackers.get(&cache.name).cloned().unwrap_or_default();
        let _task = if uses_dns {
            tracker.lock().restore_members(&known_members);
            service.spawn_task_on(&self.runtime, run_dns_discovery_loop(cache.clone(), tracker, events))
        } else {
            // An empty tracker treats no fault as expected.
            std::mem::take(&mut *tracker.lock());
            let client = CacheDiscoveryClient::new(cache.clone(), known_members, self.tls_configs.clone());
            service.spawn_task_on(
                &self.runtime,
                run_discovery_loop(client, cache.name.clone(), self.engine.clone(), events),
            )
        };
        DiscoveryTask { cache: cache.clone(), uses_dns, _task }
    }
}

/// A data node belongs to the cache that configures it, or else to the first that discovers it, so it alerts once.
fn resolve_members(caches: &[Cache], members: &MemberStore) -> Vec<Cache> {
    let configured_nodes =
        caches.iter().flat_map(|cache| cache.nodes.iter().map(|node| (node.endpoint.to_string(), &cache.name)));
    let mut owners: BTreeMap<String, &Arc<str>> = configured_nodes.rev().collect();
    let mut resolved_caches = caches.to_vec();
    for (cache, resolved_cache) in caches.iter().zip(&mut resolved_caches) {
        let discovered = members.get(cache).unwrap_or_default().iter();
        let owned_nodes =
            discovered.map(|member| (member.is_sentinel, member.to_node(cache))).filter(|(is_sentinel, node)| {
                *is_sentinel || **owners.entry(node.endpoint.to_string()).or_insert(&cache.name) == cache.name
            });
        // A seed that is also a member keeps its own credentials.
        let prefer_seed =
            |node: Node| cache.nodes.iter().find(|seed| seed.endpoint == node.endpoint).cloned().unwrap_or(node);
        let nodes: Vec<Node> = owned_nodes.map(|(_, node)| prefer_seed(node)).collect();
        if !nodes.is_empty() {
            resolved_cache.nodes = nodes;
        }
    }
    resolved_caches
}

#[derive(Clone)]
struct PollObserver {
    engine: EngineHandle,
    remedies: Option<Arc<Remedies>>,
    id: NodeId,
    scrape_entry: Arc<ScrapeCacheEntry>,
    events: mpsc::Sender<DiscoveryEvent>,
    reported_cluster_mode: Option<bool>,
    key_check_handle: Option<KeyCheckHandle>,
    dns_tracker: Option<SharedDnsTracker>,
}

impl Observer for PollObserver {
    fn handle_reading(&mut self, mut reading: Reading, replies: Option<&Arc<Replies>>) -> Plan {
        self.scrape_entry.record_poll(replies.cloned());
        if let Some(tracker) = &self.dns_tracker {
            match &mut reading {
                Reading::Poll(poll) => tracker.lock().record_poll(&self.id.address, &poll.sample),
                Reading::Fault(fault) => tracker.lock().classify_fault(Instant::now(), &self.id.address, fault),
            }
        }
        if let Reading::Poll(poll) = &mut reading {
            if let Some(remedies) = &self.remedies {
                remedies.record_poll(&self.id, poll);
            }
            let is_cluster = poll.sample.is_clustered;
            if self.reported_cluster_mode != Some(is_cluster)
                && self.events.try_send(DiscoveryEvent::ClusterMode(self.id.cache.clone(), is_cluster)).is_ok()
            {
                self.reported_cluster_mode = Some(is_cluster);
            }
        }
        let plan = self.engine.submit_input(Input::Reading(self.id.clone(), reading));
        // A capture starts immediately, and must not include the lookups.
        if let Some(handle) = self.key_check_handle.as_ref().filter(|_| replies.is_some() && plan.capture.is_none()) {
            handle.start_step();
        }
        plan
    }
}
