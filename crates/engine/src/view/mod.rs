//! Copies of the engine's state, for the metrics, the API and the terminal.

mod evidence;
mod keys;

use std::sync::Arc;

use strum::{EnumCount, VariantArray};

pub use evidence::{BlindSpot, EvidenceView};
pub use keys::*;

use super::Engine;
use super::evidence::{ApplicationReports, SkipReason};
use super::node::Node;
use cachewarden_model::{BaselineEstimate, Fault, Incident, NodeId, Now, Prefix, Role, Sample, Signal, Source, Unit};

const MAX_METRIC_PREFIXES: usize = 8;

pub struct NodeView {
    /// Indexed by [`Signal`]: the value, and the estimate that it is compared with.
    pub signals: [(Option<f64>, Option<BaselineEstimate>); Signal::COUNT],
    pub link_up: Option<bool>,
    pub null_source: Option<&'static str>,
    /// The most read prefixes, each with its current and baseline null share.
    pub prefix_nulls: Vec<(Prefix, f64, Option<f64>)>,
    pub refused_sources: Vec<Source>,
    pub probes: ProbeView,
}

/// The cost of evidence collection on the node.
pub struct ProbeView {
    /// Shares of one core over the last minute.
    pub used_cpu_share: f64,
    pub allowed_cpu_share: f64,
    pub cpu_seconds: f64,
    pub captures: u64,
    pub captured_bytes: f64,
    pub skipped_captures: u64,
    pub skip_reason: Option<&'static str>,
    pub sampled_keys: u64,
}

/// Totals over a cache's nodes. Replicas count towards reads, but not towards keys.
#[derive(Default)]
pub struct CacheTotals {
    pub nodes: f64,
    pub nodes_up: f64,
    pub reads: Option<f64>,
    pub miss_ratio: Option<f64>,
    pub null_ratio: Option<f64>,
    pub keys: Option<f64>,
    pub memory: Option<f64>,
}

/// A borrowed view of one node, for callers that frequently iterate over all nodes.
pub struct NodeSummary<'a> {
    pub address: &'a Arc<str>,
    node: &'a Node,
}

impl NodeSummary<'_> {
    pub fn get_value(&self, signal: Signal) -> Option<f64> {
        self.node.signals[signal].value
    }

    pub fn get_estimate(&self, signal: Signal) -> Option<BaselineEstimate> {
        self.node.signals[signal].get_effective_estimate()
    }

    /// The last two minutes' values, oldest first. NaN where there was none.
    pub fn list_recent_values(&self, signal: Signal) -> impl Iterator<Item = f32> {
        self.node.signals[signal].history.iter().copied()
    }

    /// While the node is serving.
    pub fn get_serving_sample(&self) -> Option<&Sample> {
        self.node.get_serving_sample()
    }

    pub fn get_fault(&self) -> Option<&Fault> {
        self.node.outage.as_ref().map(|outage| &outage.fault)
    }

    pub fn is_loading(&self) -> bool {
        self.node.loading.is_some()
    }

    /// `None` for a sentinel, and for a node that is not serving.
    pub fn get_evidence_view(&self) -> Option<EvidenceView> {
        evidence::create_evidence_view(self.node)
    }

    /// The reason, if any, why the hits and misses of a serving node cannot be measured.
    pub fn find_measurement_blind_spot(&self) -> Option<BlindSpot> {
        evidence::find_measurement_blind_spot(self.node)
    }
}

impl Engine {
    pub fn get_node_summaries(&self, cache: &str) -> impl Iterator<Item = NodeSummary<'_>> {
        self.caches
            .get(cache)
            .into_iter()
            .flat_map(|cache| &cache.nodes)
            .map(|(address, node)| NodeSummary { address, node })
    }

    pub fn list_cache_incidents(&self, cache: &str) -> impl Iterator<Item = &Incident> {
        self.caches.get(cache).into_iter().flat_map(|cache| cache.incidents.list_open_incidents())
    }

    pub fn compute_totals(&self, cache: &str) -> CacheTotals {
        let nodes: Vec<NodeSummary<'_>> = self.get_node_summaries(cache).collect();
        let list_serving_samples = || nodes.iter().filter_map(NodeSummary::get_serving_sample);
        let sum_over_primaries = |part: fn(&Sample) -> Option<f64>| {
            list_serving_samples()
                .filter(|sample| sample.role == Role::Primary)
                .filter_map(part)
                .reduce(|sum, next| sum + next)
        };
        let aggregate = |signal| aggregate_signal(signal, &nodes, NodeSummary::get_value);
        CacheTotals {
            nodes: nodes.len() as f64,
            nodes_up: list_serving_samples().count() as f64,
            reads: aggregate(Signal::Reads),
            miss_ratio: aggregate(Signal::MissRatio),
            null_ratio: aggregate(Signal::NullRatio),
            keys: sum_over_primaries(|sample| sample.keys),
            memory: sum_over_primaries(|sample| sample.used_memory),
        }
    }

    pub fn get_node_view(&self, now: Now, id: &NodeId) -> Option<NodeView> {
        let cache = self.caches.get(&id.cache)?;
        Some(create_node_view(now.monotonic_seconds, cache.nodes.get(&id.address)?, &cache.application_reports))
    }

    /// The latest value of `signal` on each of a cache's nodes that has one.
    pub fn list_signal_values(&self, cache: &str, signal: Signal) -> impl Iterator<Item = f64> {
        self.caches
            .get(cache)
            .into_iter()
            .flat_map(|cache| cache.nodes.values())
            .filter_map(move |node| node.signals[signal].value)
    }
}

/// Aggregates `signal` over a cache's nodes or a fleet's caches: the sum for rates and counts, the read-weighted mean
/// for shares of reads, and the maximum otherwise.
pub fn aggregate_signal<T>(signal: Signal, parts: &[T], value: impl Fn(&T, Signal) -> Option<f64>) -> Option<f64> {
    let values = parts.iter().filter_map(|part| value(part, signal));
    match (signal, signal.get_unit()) {
        (Signal::MissRatio | Signal::NullRatio, _) => {
            let weighted = parts.iter().filter_map(|part| value(part, signal).zip(value(part, Signal::Reads)));
            let (sum, total_reads) = weighted
                .fold((0.0, 0.0), |(sum, total_reads), (share, reads)| (sum + share * reads, total_reads + reads));
            (total_reads > 0.0).then(|| sum / total_reads)
        }
        (_, Unit::PerSecond | Unit::Count) => values.reduce(|sum, value| sum + value),
        (_, Unit::Ratio | Unit::Seconds) => values.reduce(f64::max),
    }
}

fn create_node_view(now_seconds: f64, node: &Node, application_reports: &ApplicationReports) -> NodeView {
    let source = node
        .get_null_source(now_seconds, application_reports)
        .filter(|_| node.signals[Signal::NullRatio].value.is_some());
    let mut prefixes = source.map(|_| list_read_prefixes(now_seconds, node, application_reports)).unwrap_or_default();
    prefixes.truncate(MAX_METRIC_PREFIXES);
    let log = &node.captures;
    // Disabled keymiss events are the default, and are a refusal only where MONITOR is refused too.
    let is_monitor_refused = matches!(log.skip, Some(SkipReason::Refused | SkipReason::Replica | SkipReason::NoWait));
    let refused_sources =
        node.refused.iter().copied().filter(|source| is_monitor_refused || *source != Source::MissEvents);
    NodeView {
        signals: std::array::from_fn(|index| {
            let state = &node.signals[Signal::VARIANTS[index]];
            (state.value, state.get_effective_estimate())
        }),
        link_up: node.get_serving_sample().and_then(|sample| sample.link_up),
        null_source: source.map(|(name, _)| name),
        prefix_nulls: prefixes
            .into_iter()
            .filter_map(|view| Some((view.prefix, view.null_ratio?, view.usual_null_ratio)))
            .collect(),
        refused_sources: refused_sources.collect(),
        probes: ProbeView {
            used_cpu_share: node.budget.get_used_share(),
            allowed_cpu_share: node.budget.tier.get_cpu_share(),
            cpu_seconds: node.budget.total,
            captures: log.capture_count,
            captured_bytes: log.bytes,
            skipped_captures: log.skipped,
            skip_reason: log.skip.map(Into::into),
            sampled_keys: node.key_sample.scanned_key_count,
        },
    }
}

fn list_limitations(node: &Node) -> Vec<String> {
    evidence::create_evidence_view(node).iter().flat_map(|view| &view.blind_spots).map(ToString::to_string).collect()
}
