//! `GET /api/v1/caches` and `GET /api/v1/history`: the current state of the fleet and the signal history of a node.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aide::axum::ApiRouter;
use aide::axum::routing::get_with;
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use super::ApiError;
use super::openapi::with_summary;
use crate::clock;
use crate::config::{Cache, SettingsReceiver};
use crate::engine::Engine;
use crate::engine::view::{EvidenceView, NodeSummary, aggregate_signal};
use crate::engine_handle::EngineHandle;
use crate::history::{History, HistoryResponse, Window};
use crate::http::ApiState;
use crate::model::{Incident, NodeId, Role, Severity, Signal, Time};

const TREND_SECONDS: usize = 120;

/// Nested under `/api/v1`; requires authentication.
pub fn create_routes() -> ApiRouter<ApiState> {
    ApiRouter::new()
        .api_route("/caches", get_with(get_overview, with_summary("The fleet, worst first")))
        .api_route("/history", get_with(get_history, with_summary("A node's signals over a span of time")))
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    pub time: Time,
    /// Totals over the whole fleet, regardless of `search`.
    pub totals: Totals,
    /// The number of matching caches, before `offset` and `limit` apply.
    pub matching: usize,
    /// Sorted by descending severity.
    pub caches: Vec<CacheView>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Totals {
    pub caches: usize,
    /// Caches at `warning` or above.
    #[serde(rename = "in_trouble")]
    pub unhealthy_caches: usize,
    /// Caches whose health is `unknown`.
    #[serde(default, rename = "unknown")]
    pub unknown_caches: usize,
    pub nodes: usize,
    pub nodes_down: usize,
    pub reads: Option<f32>,
    pub miss_ratio: Option<f32>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CacheView {
    pub name: Arc<str>,
    pub labels: BTreeMap<String, String>,
    pub health: Health,
    /// Why `health` is `unknown`, and what to do.
    pub health_reason: Option<String>,
    /// Aggregated over all nodes: the sum of rates and counts, the read-weighted mean of read ratios, otherwise the
    /// maximum.
    pub signals: BTreeMap<Signal, f32>,
    /// With `brief`: the miss ratio of the last two minutes, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub miss_trend: Vec<Option<f32>>,
    /// Sorted by descending severity.
    pub nodes: Vec<NodeView>,
    /// Open incidents, sorted by descending severity.
    pub incidents: Vec<Incident>,
}

/// The severity of a cache's most severe open incident. A node that is down makes it at least `warning`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Health {
    Healthy,
    /// No node has a baseline yet.
    Learning,
    /// No node's hits and misses can be measured.
    Unknown,
    Watch,
    Warning,
    Critical,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub address: Arc<str>,
    pub state: NodeState,
    /// The error of a node that is down, worded to follow `address` in a sentence.
    pub fault: Option<String>,
    /// `primary`, `replica` or `sentinel`, while the node is up.
    pub role: Option<String>,
    /// INFO's `used_memory`, while the node is up.
    pub used_memory_bytes: Option<u64>,
    /// The signals that have a value. Empty with `brief`.
    pub signals: BTreeMap<Signal, SignalValue>,
    /// Null with `brief`, for a sentinel, and while the node is not up.
    pub evidence: Option<EvidenceView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NodeState {
    Up,
    /// The first poll is in progress.
    Connecting,
    Loading,
    Down,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Level")]
pub struct SignalValue {
    pub value: f32,
    pub usual: Option<f32>,
    /// The deviation of `value` from `usual`, in multiples of the baseline fluctuation; negative below the baseline.
    pub multiple: Option<f32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Filter")]
struct CachesQuery {
    cache: Option<String>,
    /// Case-insensitive terms, each matching the name, a `label=value`, an address, a node's state, the health or an
    /// incident kind.
    #[serde(default)]
    search: String,
    /// Only the caches with this health.
    health: Option<Health>,
    /// The number of caches to skip.
    #[serde(default)]
    offset: usize,
    /// The maximum number of caches. Unlimited by default.
    limit: Option<usize>,
    /// Omits each node's signals and evidence, and adds `miss_trend`.
    #[serde(default)]
    brief: bool,
}

async fn get_overview(
    State(engine): State<EngineHandle>,
    State(settings): State<SettingsReceiver>,
    query: Result<Query<CachesQuery>, QueryRejection>,
) -> Result<Json<Overview>, ApiError> {
    let Query(query) = query?;
    let settings = settings.borrow().clone();
    let selected_caches =
        settings.caches.iter().filter(|cache| query.cache.as_ref().is_none_or(|name| **name == *cache.name));
    let mut caches: Vec<CacheView> = selected_caches.map(|cache| CacheView::from_engine(&engine, cache)).collect();
    if let Some(name) = query.cache.filter(|_| caches.is_empty()) {
        return Err(ApiError::not_found(format!("no cache is named `{name}`")));
    }
    let totals = Totals::from_caches(&caches);
    let search = query.search.to_lowercase();
    caches.retain(|cache| search.is_empty() || cache.matches_search(&search));
    caches.retain(|cache| query.health.is_none_or(|health| cache.health == health));
    caches.sort_by_cached_key(|cache| (Reverse(cache.get_sort_key()), cache.name.clone()));
    let matching = caches.len();
    caches.drain(..query.offset.min(matching));
    caches.truncate(query.limit.unwrap_or(matching));
    for cache in &mut caches {
        engine.read_view(
            |engine| if query.brief { cache.add_miss_trend(engine) } else { cache.add_node_details(engine) },
        );
    }
    Ok(Json(Overview { time: clock::now().time, totals, matching, caches }))
}

impl CacheView {
    /// Sets the fields needed to search, sort and count; omits node signals and `miss_trend`.
    fn from_engine(engine: &EngineHandle, cache: &Cache) -> Self {
        let (mut incidents, mut nodes, signals, has_baseline, unknown_reason) = engine.read_view(|engine| {
            let incidents: Vec<Incident> = engine.list_cache_incidents(&cache.name).cloned().collect();
            let summaries: Vec<NodeSummary<'_>> = engine.get_node_summaries(&cache.name).collect();
            let nodes: Vec<NodeView> = summaries.iter().map(NodeView::from_summary).collect();
            let aggregate =
                |&signal| Some((signal, aggregate_signal(signal, &summaries, NodeSummary::get_value)? as f32));
            let signals = Signal::VARIANTS.iter().filter_map(aggregate).collect();
            let has_baseline = summaries.iter().any(|node| node.get_estimate(Signal::RoundTrip).is_some());
            (incidents, nodes, signals, has_baseline, find_unknown_reason(&summaries))
        });

        incidents.sort_by_key(|incident| (Reverse(incident.severity), incident.kind));
        let severity_by_address: HashMap<&str, Severity> = (incidents.iter().rev())
            .flat_map(|incident| incident.nodes.iter().map(|node| (node.as_str(), incident.severity)))
            .collect();
        nodes.sort_by_cached_key(|node| {
            Reverse((node.state, severity_by_address.get(&*node.address), node.role.as_deref() == Some("primary")))
        });
        let has_down_node = nodes.iter().any(|node| node.state == NodeState::Down);
        let severity =
            incidents.first().map(|incident| incident.severity).max(has_down_node.then_some(Severity::Warning));
        let health = match severity {
            Some(Severity::Critical) => Health::Critical,
            Some(Severity::Warning) => Health::Warning,
            Some(Severity::Watch) => Health::Watch,
            None if unknown_reason.is_some() => Health::Unknown,
            None if has_baseline => Health::Healthy,
            None => Health::Learning,
        };
        let (name, labels) = (cache.name.clone(), cache.labels.clone());
        let health_reason = unknown_reason.filter(|_| health == Health::Unknown);
        Self { name, labels, health, health_reason, signals, miss_trend: Vec::new(), nodes, incidents }
    }

    pub fn count_down_nodes(&self) -> usize {
        self.nodes.iter().filter(|node| node.state == NodeState::Down).count()
    }

    fn get_sort_key(&self) -> (Health, usize, u64) {
        let extra_reads: f64 = self.incidents.iter().filter_map(|incident| incident.extra_reads).sum();
        (self.health, self.count_down_nodes(), extra_reads as u64)
    }

    fn matches_search(&self, search: &str) -> bool {
        let mut text = format!("{} {}", self.name, <&str>::from(self.health));
        text.extend(self.labels.iter().map(|(name, value)| format!(" {name}={value}")));
        text.extend(self.nodes.iter().flat_map(|node| [" ", &node.address, " ", node.state.into()]));
        text.extend(
            self.incidents.iter().flat_map(|incident| [" ", incident.kind.name(), " ", incident.kind.get_title()]),
        );
        let text = text.to_lowercase();
        search.split_whitespace().all(|term| text.contains(term))
    }

    fn add_node_details(&mut self, engine: &Engine) {
        let summaries: HashMap<_, _> =
            engine.get_node_summaries(&self.name).map(|summary| (summary.address, summary)).collect();
        for (summary, node) in self.nodes.iter_mut().filter_map(|node| Some((summaries.get(&node.address)?, node))) {
            node.evidence = summary.get_evidence_view();
            node.signals.extend(Signal::VARIANTS.iter().filter_map(|&signal| {
                let (value, estimate) = (summary.get_value(signal)?, summary.get_estimate(signal));
                let (usual, multiple) =
                    estimate.map(|estimate| (estimate.usual as f32, estimate.compute_multiple(value) as f32)).unzip();
                Some((signal, SignalValue { value: value as f32, usual, multiple }))
            }));
        }
    }

    fn add_miss_trend(&mut self, engine: &Engine) {
        let mut counts_by_second = [(0.0, 0.0); TREND_SECONDS];
        for node in engine.get_node_summaries(&self.name).filter(|node| node.get_serving_sample().is_some()) {
            let [reads, ratios] =
                [Signal::Reads, Signal::MissRatio].map(|signal| node.list_recent_values(signal).collect::<Vec<_>>());
            let newest_first = reads.iter().rev().zip(ratios.iter().rev()).zip(counts_by_second.iter_mut().rev());
            for ((reads, ratio), (misses, total_reads)) in
                newest_first.filter(|((reads, ratio), _)| (*reads * *ratio) >= 0.0)
            {
                (*misses, *total_reads) = (*misses + reads * ratio, *total_reads + reads);
            }
        }
        let compute_ratio =
            |(misses, total_reads): (f32, f32)| (total_reads > 0.0).then(|| (misses / total_reads * 1e4).round() / 1e4);
        self.miss_trend = counts_by_second.map(compute_ratio).into();
    }
}

/// The first serving data node's reason, if the traffic of none can be measured.
fn find_unknown_reason(summaries: &[NodeSummary<'_>]) -> Option<String> {
    let holds_data =
        |node: &&NodeSummary<'_>| node.get_serving_sample().is_some_and(|sample| sample.role != Role::Sentinel);
    let mut blind_spots = summaries.iter().filter(holds_data).map(NodeSummary::find_measurement_blind_spot);
    let first_blind_spot = blind_spots.next()??;
    blind_spots.all(|blind_spot| blind_spot.is_some()).then(|| first_blind_spot.to_string())
}

impl NodeView {
    fn from_summary(summary: &NodeSummary<'_>) -> Self {
        let state = match (summary.get_fault(), summary.get_serving_sample()) {
            (Some(_), _) => NodeState::Down,
            (None, Some(_)) => NodeState::Up,
            (None, None) if summary.is_loading() => NodeState::Loading,
            (None, None) => NodeState::Connecting,
        };
        let role = summary.get_serving_sample().map(|sample| match sample.role {
            Role::Primary => "primary".to_owned(),
            Role::Replica => "replica".to_owned(),
            Role::Sentinel => "sentinel".to_owned(),
        });
        let fault = summary.get_fault().map(ToString::to_string);
        let used_memory_bytes = summary.get_serving_sample().and_then(|sample| Some(sample.used_memory? as u64));
        Self {
            address: summary.address.clone(),
            state,
            fault,
            role,
            used_memory_bytes,
            signals: BTreeMap::new(),
            evidence: None,
        }
    }
}

impl Totals {
    fn from_caches(caches: &[CacheView]) -> Self {
        let get_value = |cache: &CacheView, signal| cache.signals.get(&signal).copied().map(f64::from);
        let aggregate = |signal| aggregate_signal(signal, caches, get_value).map(|value| value as f32);
        Self {
            caches: caches.len(),
            unhealthy_caches: caches.iter().filter(|cache| cache.health >= Health::Warning).count(),
            unknown_caches: caches.iter().filter(|cache| cache.health == Health::Unknown).count(),
            nodes: caches.iter().map(|cache| cache.nodes.len()).sum(),
            nodes_down: caches.iter().map(CacheView::count_down_nodes).sum(),
            reads: aggregate(Signal::Reads),
            miss_ratio: aggregate(Signal::MissRatio),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Question")]
struct HistoryQuery {
    cache: String,
    /// Required if the cache has several nodes.
    node: Option<String>,
    /// Five minutes before `to` by default.
    from: Option<Time>,
    /// Now by default, and at most 31 days after `from`.
    to: Option<Time>,
}

async fn get_history(
    State(engine): State<EngineHandle>,
    State(history): State<Arc<History>>,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Json<HistoryResponse>, ApiError> {
    let Query(HistoryQuery { cache, node, from, to }) = query?;
    let to = to.unwrap_or(clock::now().time);
    let window = Window::new(from.unwrap_or(to.add_seconds(-300.0)), to).map_err(ApiError::bad_request)?;
    let addresses: Vec<Arc<str>> =
        engine.read_view(|engine| engine.get_node_summaries(&cache).map(|node| node.address.clone()).collect());
    // An explicit `node` may no longer be monitored: its incidents remain after its removal.
    let address = match (node, &addresses[..]) {
        (Some(address), _) => address.into(),
        (None, [address]) => address.clone(),
        (None, []) => return Err(ApiError::not_found(format!("no cache is named `{cache}`"))),
        (None, _) => return Err(ApiError::bad_request(format!("`{cache}` has several nodes: specify `node`"))),
    };
    Ok(Json(history.read_window(NodeId { cache: cache.into(), address }, window).await))
}
