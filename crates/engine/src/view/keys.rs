//! What a node holds and what is read from it, by prefix and by key.

use std::collections::BTreeMap;
use std::sync::Arc;

use cachewarden_model::{KeyRole, NodeId, Now, Outcomes, Prefix, Signal, SlowCommand, Time, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::list_limitations;
use crate::Engine;
use crate::calendar::EvaluationContext;
use crate::evidence::{ApplicationReports, Estimate, KeyspaceEstimate, PrefixEstimate, Usage, infer_role};
use crate::measure::compute_wilson_bound;
use crate::node::Node;
use crate::planner::find_capture_blocker;

/// The maximum number of prefixes, and the part of it that is reserved for the most read ones.
const LISTED_PREFIX_LIMITS: (usize, usize) = (50, 25);
const USAGE_PREFIX_LIMITS: (usize, usize) = (KeyspaceUsage::MAX_PREFIXES, 6);
/// A prefix is unread if captures hold this many writes to it, and under `MIN_HITS` hits after their decay.
const MIN_UNREAD_WRITES: f64 = 30.0;
const MIN_HITS: f64 = 0.1;
/// Fewer reads give no hit ratio.
const MIN_HIT_RATIO_READS: f64 = 30.0;
/// The half-width of a 95% interval, and the distance at which recent reads contradict the baseline, in standard errors.
const INTERVAL_DEVIATIONS: f64 = 1.96;
const CONTRADICTION_DEVIATIONS: f64 = 4.0;
const MAX_LISTED_HOT_KEYS: usize = 10;
/// The upper bounds of the expiry histogram's buckets, in seconds.
const EXPIRY_BUCKET_BOUNDS: [f64; 8] = [10.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0, f64::INFINITY];

/// What one node holds and what is read from it. All figures but `keys` and `used_memory_bytes` are estimates, and
/// their intervals are at 95%.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KeysView {
    pub cache: Arc<str>,
    pub node: Arc<str>,
    pub keys: Option<f64>,
    pub used_memory_bytes: Option<f64>,
    /// The part of `used_memory_bytes` that keys and values hold.
    pub dataset_bytes: Option<f64>,
    /// The part of `dataset_bytes` that no prefix accounts for; 0 if that is within the error of `dataset_bytes`.
    pub unattributed_bytes: Option<f64>,
    /// Whether `unattributed_bytes` is above 0.
    #[serde(default)]
    pub has_unattributed_memory: bool,
    pub memory_forecast: Option<MemoryForecastView>,
    pub reads_per_second: Option<f64>,
    pub sampled_keys: usize,
    pub sample_age_seconds: Option<f64>,
    pub captured_reads: f64,
    pub null_source: Option<String>,
    /// What cannot be seen, and why.
    #[serde(rename = "blind_spots")]
    pub limitations: Vec<String>,
    pub hot_keys: Vec<HotKeyView>,
    /// The reason, if `hot_keys` is empty because they are unknown.
    pub hot_keys_unknown: Option<String>,
    pub hot_keys_age_seconds: Option<f64>,
    pub big_keys: Vec<BigKeyView>,
    pub prefixes: Vec<PrefixView>,
    pub expiry: Vec<ExpiryBucket>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HotKeyView {
    pub key: Arc<str>,
    pub db: u32,
    pub read_share: f64,
    /// Whether the key does not exist.
    #[serde(default)]
    pub absent: bool,
}

/// Memory will run out, and the eviction policy cannot free any.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemoryForecastView {
    pub full_in_seconds: f64,
    pub bytes_per_second: f64,
    /// The prefix that grew most.
    pub prefix: Option<Prefix>,
}

/// A node's largest and most read prefixes, for the metrics and the history.
pub struct KeyspaceUsage {
    pub is_primary: bool,
    pub used_memory_bytes: Option<f64>,
    /// As in [`KeysView`].
    pub unattributed_bytes: Option<f64>,
    /// The dataset minus the prefixes, even if that is within the error.
    pub residual_bytes: Option<f64>,
    pub sample_age_seconds: Option<f64>,
    pub memory_forecast: Option<MemoryForecastView>,
    pub prefixes: Vec<PrefixView>,
    /// The size of the largest prefix that `prefixes` omits. `None` without a key sample.
    pub max_unlisted_bytes: Option<f64>,
}

impl KeyspaceUsage {
    pub const MAX_PREFIXES: usize = 16;
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct BigKeyView {
    pub key: Arc<str>,
    pub bytes: f64,
    pub age_seconds: Option<f64>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PrefixView {
    pub prefix: Prefix,
    /// What the application uses it for. Only `cache_aside` misses count as database reads.
    pub role: Option<KeyRole>,
    pub read_share: Option<f64>,
    /// Over about an hour, or the latest reads if they differ or misses are surging. Null under 30 reads.
    pub hit_ratio: Option<f64>,
    pub hit_ratio_interval: Option<[f64; 2]>,
    pub null_ratio: Option<f64>,
    pub usual_null_ratio: Option<f64>,
    pub reads_per_second: Option<f64>,
    pub keys: Option<f64>,
    pub keys_interval: Option<[f64; 2]>,
    pub bytes: Option<f64>,
    pub bytes_interval: Option<[f64; 2]>,
    /// The mean age of the samples behind `keys` and `bytes`.
    pub age_seconds: Option<f64>,
    /// The share of its keys without a TTL, and the mean remaining TTL of the others.
    pub persistent_ratio: Option<f64>,
    pub mean_ttl_seconds: Option<f64>,
    /// For a `cache_aside` prefix: its hits a second per 10^9 bytes.
    pub saved_reads_per_gb: Option<f64>,
    /// For a `cache_aside` prefix: `bytes` if captures show writes and no hit, and 0 if they show a hit.
    pub unread_bytes: Option<f64>,
}

impl PrefixView {
    fn set_estimate(&mut self, estimate: &PrefixEstimate) {
        (self.keys, self.keys_interval) = (Some(estimate.keys.value.round()), Some(round_interval(estimate.keys)));
        (self.bytes, self.bytes_interval) =
            estimate.bytes.map(|bytes| (bytes.value.round(), round_interval(bytes))).unzip();
        self.age_seconds = Some(estimate.age_seconds.round());
        (self.persistent_ratio, self.mean_ttl_seconds) = (estimate.persistent_ratio, estimate.mean_ttl_seconds);
    }

    fn set_hit_ratio(&mut self, recent: Outcomes, baseline: Outcomes, is_in_episode: bool) {
        let compute_ratio = |outcomes: &Outcomes| (1.0 - outcomes.count_misses() / outcomes.reads).clamp(0.0, 1.0);
        let compute_interval = |outcomes: &Outcomes, deviations: f64| {
            [-deviations, deviations]
                .map(|offset| compute_wilson_bound(compute_ratio(outcomes), outcomes.reads, offset))
        };
        let overlaps =
            |[low, high]: [f64; 2], [other_low, other_high]: [f64; 2]| low <= other_high && other_low <= high;
        let uses_baseline = !is_in_episode
            && baseline.reads > recent.reads
            && overlaps(
                compute_interval(&recent, CONTRADICTION_DEVIATIONS),
                compute_interval(&baseline, INTERVAL_DEVIATIONS),
            );
        let outcomes = if uses_baseline { baseline } else { recent };
        if outcomes.reads >= MIN_HIT_RATIO_READS {
            let round_ratio = |ratio: f64| (1000.0 * ratio.max(0.0)).round() / 1000.0;
            self.hit_ratio = Some(round_ratio(compute_ratio(&outcomes)));
            self.hit_ratio_interval = Some(compute_interval(&outcomes, INTERVAL_DEVIATIONS).map(round_ratio));
        }
    }

    /// Half of `bytes_interval`.
    pub fn get_bytes_error(&self) -> Option<f64> {
        self.bytes_interval.map(|[low, high]| 0.5 * (high - low))
    }
}

/// The keys that expire after the previous step and within `seconds`. Without `seconds`: later, or never.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ExpiryStep")]
pub struct ExpiryBucket {
    pub within_seconds: Option<f64>,
    pub never: bool,
    pub keys: f64,
    pub keys_interval: Option<[f64; 2]>,
}

impl Engine {
    pub fn get_keys_view(&self, now: Now, id: NodeId) -> Option<KeysView> {
        let cache = self.caches.get(&id.cache)?;
        let node = cache.nodes.get(&id.address)?;
        let evaluation = self.calendar.compute_context(&id.cache, now.time);
        Some(create_keys_view(now.monotonic_seconds, id, node, &cache.application_reports, &evaluation))
    }

    /// `None` while the node is not serving.
    pub fn get_keyspace_usage(&self, now: Now, id: &NodeId) -> Option<KeyspaceUsage> {
        let (cache, now_seconds) = (self.caches.get(&id.cache)?, now.monotonic_seconds);
        let node = cache.nodes.get(&id.address)?;
        let (sample, keyspace) = (node.get_serving_sample()?, estimate_keyspace(now_seconds, node));
        let (keyspace, evaluation) = (keyspace.as_ref(), self.calendar.compute_context(&id.cache, now.time));
        let prefixes =
            list_prefixes(now_seconds, node, &cache.application_reports, keyspace, &evaluation, USAGE_PREFIX_LIMITS);
        let is_unlisted = |estimate: &&PrefixEstimate| prefixes.iter().all(|view| view.prefix != estimate.prefix);
        Some(KeyspaceUsage {
            is_primary: node.is_primary(),
            used_memory_bytes: sample.used_memory,
            unattributed_bytes: keyspace.and_then(KeyspaceEstimate::get_significant_unattributed_bytes),
            residual_bytes: keyspace.and_then(|keyspace| keyspace.unattributed_bytes),
            sample_age_seconds: keyspace.and_then(|keyspace| keyspace.age_seconds).map(f64::round),
            memory_forecast: create_forecast_view(now_seconds, node),
            max_unlisted_bytes: keyspace.map(|keyspace| {
                keyspace.prefixes.iter().find(is_unlisted).and_then(|estimate| estimate.bytes).unwrap_or_default().high
            }),
            prefixes,
        })
    }

    /// The node's latest slow log entries, each with the time at which it was logged.
    pub fn list_slow_commands(&self, now: Now, id: &NodeId) -> Vec<(Time, SlowCommand)> {
        let node = self.caches.get(&id.cache).and_then(|cache| cache.nodes.get(&id.address));
        let entries = node.into_iter().flat_map(|node| node.command_stats.list_slow_commands(now));
        entries.map(|(time, entry)| (time, entry.clone())).collect()
    }

    /// The roles that the user has configured, in their order, and then those of the prefixes that captures have seen.
    pub fn get_prefix_roles(&self, cache: &str, time: Time) -> Vec<(Prefix, KeyRole)> {
        let evaluation = &self.calendar.compute_context(cache, time);
        let configured =
            evaluation.list_prefix_rules().iter().filter_map(|rule| Some((rule.pattern.as_str().into(), rule.role?)));
        let nodes = self.caches.get(cache).into_iter().flat_map(|cache| cache.nodes.values());
        let mut learned = BTreeMap::new();
        for (node, prefix) in
            nodes.flat_map(|node| node.store.profile.usual.prefixes.keys().map(move |prefix| (node, prefix)))
        {
            learned
                .entry(prefix.clone())
                .or_insert_with(|| infer_role(prefix, &Usage::default(), &node.store.profile, evaluation));
        }
        configured.chain(learned).collect()
    }
}

/// By descending read share.
pub(super) fn list_read_prefixes(
    now_seconds: f64,
    node: &Node,
    application_reports: &ApplicationReports,
) -> Vec<PrefixView> {
    let Some((_, profile)) = node.get_null_source(now_seconds, application_reports) else { return Vec::new() };
    let (total_reads, baselines) = (profile.recent.count_reads(), &profile.usual.prefixes);
    let compute_share = |outcomes: &Outcomes, part: f64| {
        (outcomes.reads >= 1.0).then(|| text::round_significant((part / outcomes.reads).clamp(0.0, 1.0), 3))
    };
    let read_prefixes = profile.recent.prefixes.iter().filter(|(_, usage)| usage.outcomes.reads >= 1.0);
    let mut views: Vec<PrefixView> = read_prefixes
        .map(|(prefix, usage)| PrefixView {
            read_share: Some(text::round_significant(usage.outcomes.reads / total_reads, 3)),
            null_ratio: compute_share(&usage.outcomes, usage.outcomes.count_nulls()),
            usual_null_ratio: baselines
                .get(prefix)
                .and_then(|baseline| compute_share(&baseline.outcomes, baseline.outcomes.count_nulls())),
            prefix: prefix.clone(),
            ..PrefixView::default()
        })
        .collect();
    views.sort_by(|a, b| b.read_share.partial_cmp(&a.read_share).unwrap_or(std::cmp::Ordering::Equal));
    views
}

/// The prefixes that are read, by descending read share, and then the others, by descending size. Values are not rounded.
fn list_prefixes(
    now_seconds: f64,
    node: &Node,
    application_reports: &ApplicationReports,
    keyspace: Option<&KeyspaceEstimate>,
    evaluation: &EvaluationContext,
    (max_count, max_read_count): (usize, usize),
) -> Vec<PrefixView> {
    let estimates = keyspace.map_or(&[][..], |keyspace| &keyspace.prefixes[..]);
    let mut views = list_read_prefixes(now_seconds, node, application_reports);
    // Many read prefixes must not displace the largest ones.
    let largest = &estimates[..estimates.len().min(max_count - max_read_count)];
    let mut free_count = max_count - largest.len();
    views.retain(|view| {
        let is_largest = largest.iter().any(|estimate| estimate.prefix == view.prefix);
        let is_retained = is_largest || free_count > 0;
        free_count = free_count.saturating_sub(usize::from(!is_largest));
        is_retained
    });
    for estimate in estimates {
        match views.iter().position(|view| view.prefix == estimate.prefix) {
            Some(index) => views[index].set_estimate(estimate),
            None if views.len() < max_count => {
                let mut view = PrefixView { prefix: estimate.prefix.clone(), ..PrefixView::default() };
                view.set_estimate(estimate);
                views.push(view);
            }
            None => {}
        }
    }
    let read_rate = node.signals[Signal::Reads].value;
    let profile = node.get_null_source(now_seconds, application_reports).map(|(_, profile)| profile);
    for view in &mut views {
        if let Some(profile) = profile.filter(|_| view.read_share.is_some()) {
            let [recent, usual] =
                [&profile.recent, &profile.usual].map(|traffic| traffic.get_usage(&view.prefix).outcomes);
            view.set_hit_ratio(recent, usual, node.detector.episode.is_some());
        }
        view.role = get_role(&view.prefix, node, evaluation);
        view.reads_per_second = view.read_share.zip(read_rate).map(|(share, rate)| share * rate);
        let hit_rate = view.reads_per_second.zip(view.hit_ratio).map(|(rate, ratio)| rate * ratio);
        let is_cache = view.role == Some(KeyRole::CacheAside);
        view.unread_bytes = view
            .bytes
            .zip(is_unread(now_seconds, node, &view.prefix).filter(|_| is_cache))
            .map(|(bytes, is_unread)| bytes * f64::from(is_unread));
        let hit_rate = if view.unread_bytes > Some(0.0) { Some(0.0) } else { hit_rate };
        view.saved_reads_per_gb =
            hit_rate.zip(view.bytes.filter(|bytes| is_cache && *bytes > 0.0)).map(|(rate, bytes)| 1e9 * rate / bytes);
    }
    views
}

/// Whether captures show writes to `prefix` and no hit. `None` if they show too little, or replicas may serve its reads.
fn is_unread(now_seconds: f64, node: &Node, prefix: &str) -> Option<bool> {
    let profile = &node.store.profile;
    let [recent, usual] = [&profile.recent, &profile.usual].map(|traffic| traffic.get_usage(prefix));
    if recent.get_hits() + usual.get_hits() >= MIN_HITS {
        return Some(false);
    }
    let has_replicas = node.get_serving_sample()?.replicas > Some(0.0);
    let has_writes = recent.operations.writes.max(usual.operations.writes) >= MIN_UNREAD_WRITES;
    (has_writes && !has_replicas && node.captures.is_fresh(now_seconds)).then_some(true)
}

fn estimate_keyspace(now_seconds: f64, node: &Node) -> Option<KeyspaceEstimate> {
    node.get_serving_sample().and_then(|_| node.key_sample.estimate_keyspace(now_seconds))
}

fn create_forecast_view(now_seconds: f64, node: &Node) -> Option<MemoryForecastView> {
    let forecast = node.get_serving_sample().and(node.memory_trend.forecast.as_ref())?;
    Some(MemoryForecastView {
        full_in_seconds: (forecast.full_at - now_seconds).max(0.0).round(),
        bytes_per_second: forecast.bytes_per_second.round(),
        prefix: forecast.prefixes.first().map(|(prefix, _)| prefix.clone()),
    })
}

/// `None` if a recent capture shows the hot keys.
fn describe_unknown_hot_keys(now_seconds: f64, node: &Node) -> Option<&'static str> {
    let Some(sample) = node.get_serving_sample() else { return Some("the node is not serving") };
    let skip_reason = find_capture_blocker(node, sample).or(node.captures.skip);
    // A demoted node loses its ranking, although its last capture is recent.
    let has_lost_ranking =
        node.store.profile.recent.prefixes.is_empty() && node.store.hot_keys.ranking.iter().next().is_none();
    (has_lost_ranking || !node.captures.is_fresh(now_seconds))
        .then(|| skip_reason.map_or("no reads have been captured recently", |reason| reason.describe_reason()))
}

fn round_interval(estimate: Estimate) -> [f64; 2] {
    [estimate.low.round(), estimate.high.round()]
}

fn create_keys_view(
    now_seconds: f64,
    id: NodeId,
    node: &Node,
    application_reports: &ApplicationReports,
    evaluation: &EvaluationContext,
) -> KeysView {
    let (sample, keyspace) = (node.get_serving_sample(), estimate_keyspace(now_seconds, node));
    let keyspace = keyspace.as_ref();
    let mut prefixes =
        list_prefixes(now_seconds, node, application_reports, keyspace, evaluation, LISTED_PREFIX_LIMITS);
    for view in &mut prefixes {
        let values = [
            &mut view.reads_per_second,
            &mut view.persistent_ratio,
            &mut view.mean_ttl_seconds,
            &mut view.saved_reads_per_gb,
        ];
        values.into_iter().flatten().for_each(|value| *value = text::round_significant(*value, 3));
    }
    let buckets =
        keyspace.map(|keyspace| node.key_sample.estimate_expiry(now_seconds, keyspace, &EXPIRY_BUCKET_BOUNDS));
    let expiry = buckets.into_iter().flatten().enumerate().map(|(index, keys)| ExpiryBucket {
        within_seconds: EXPIRY_BUCKET_BOUNDS.get(index).copied().filter(|end| end.is_finite()),
        never: index == EXPIRY_BUCKET_BOUNDS.len(),
        keys: keys.value.round(),
        keys_interval: Some(round_interval(keys)),
    });
    let hot_keys_unknown = describe_unknown_hot_keys(now_seconds, node);
    let hot_keys = node.store.hot_keys.ranking.iter().filter(|_| hot_keys_unknown.is_none());
    let captured_at = node.captures.last_capture_at.filter(|_| hot_keys_unknown.is_none());
    KeysView {
        cache: id.cache,
        node: id.address,
        keys: sample.and_then(|sample| sample.keys),
        used_memory_bytes: sample.and_then(|sample| sample.used_memory),
        dataset_bytes: keyspace.and_then(|keyspace| keyspace.dataset_bytes).map(f64::round),
        unattributed_bytes: keyspace.and_then(KeyspaceEstimate::get_significant_unattributed_bytes),
        has_unattributed_memory: keyspace.is_some_and(|keyspace| keyspace.has_unattributed_memory),
        memory_forecast: create_forecast_view(now_seconds, node),
        reads_per_second: node.signals[Signal::Reads].value.map(f64::round),
        sampled_keys: keyspace.map_or(0, |keyspace| keyspace.sampled_count as usize),
        sample_age_seconds: keyspace.and_then(|keyspace| keyspace.age_seconds).map(f64::round),
        captured_reads: node.captures.captured_read_count,
        null_source: node.get_null_source(now_seconds, application_reports).map(|(name, _)| name.to_owned()),
        limitations: list_limitations(node),
        hot_keys: hot_keys
            .take(MAX_LISTED_HOT_KEYS)
            .map(|(ranked, share)| HotKeyView {
                key: ranked.label.clone(),
                db: ranked.key.db,
                read_share: text::round_significant(share, 3),
                absent: ranked.is_absent,
            })
            .collect(),
        hot_keys_unknown: hot_keys_unknown.map(str::to_owned),
        hot_keys_age_seconds: captured_at.map(|captured_at| (now_seconds - captured_at).round()),
        big_keys: (node.key_sample.big_keys.iter().filter(|_| sample.is_some()))
            .map(|(big_key, measured_at)| BigKeyView {
                key: big_key.label.clone(),
                bytes: big_key.bytes,
                age_seconds: Some((now_seconds - measured_at).round()),
            })
            .collect(),
        prefixes,
        expiry: expiry.collect(),
    }
}

/// `None` if no capture, key name or rule indicates a role for `prefix`.
fn get_role(prefix: &str, node: &Node, evaluation: &EvaluationContext) -> Option<KeyRole> {
    let profile = &node.store.profile;
    let role = infer_role(prefix, &profile.recent.get_usage(prefix), profile, evaluation);
    let is_captured = [&profile.recent, &profile.usual].iter().any(|traffic| traffic.prefixes.contains_key(prefix));
    let is_configured = evaluation.find_prefix_rule(prefix).is_some_and(|(_, rule)| rule.role.is_some());
    (role != KeyRole::CacheAside || is_captured || is_configured).then_some(role)
}
