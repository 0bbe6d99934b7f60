//! A node's estimates, as the API and `cachewarden size --json` return them.

use std::ops::RangeInclusive;

use cachewarden_model::{NodeId, Prefix, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::estimator::Estimator;
use crate::observations::{Column, Observations, Policy, sum_column};
use crate::summary;

/// Multiples of the present size.
const SMALLER_FACTORS: [f64; 10] = [0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.67, 0.75, 0.84, 0.92];
const LARGER_FACTORS: [f64; 9] = [1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0];
const MIN_OBSERVED_SECONDS: f64 = 10.0;
const MIN_SAMPLES: f64 = 200.0;
/// With fewer reuses, a curve needs a narrow interval: at most this share of the miss ratio, or of the reads.
const MIN_REUSES: f64 = 100.0;
const MAX_RELATIVE_WIDTH: f64 = 0.2;
const MAX_ABSOLUTE_WIDTH: f64 = 0.005;
/// A cache has recovered when the extra misses are under this share of the usual ones, or of the reads.
const RECOVERED_RELATIVE_EXCESS: f64 = 0.25;
const RECOVERED_ABSOLUTE_EXCESS: f64 = 0.01;
const MAX_TTL_EFFECTS: usize = 8;
const MAX_FILLS_PER_MISS: f64 = 1.25;
const DEFAULT_TTL_MULTIPLES: [f64; 2] = [0.5, 2.0];
const TTL_MULTIPLE_RANGE: RangeInclusive<f64> = 0.09..=4.4;

/// Why a node is not probed.
#[derive(Clone, Debug, PartialEq)]
pub enum SkipReason {
    /// A replica or a sentinel.
    NotPrimary,
    /// With the policy's name.
    NoIdleTimes(String),
    /// The node evicts by the named policy.
    OtherPolicy(String),
    /// With the commands, of which the server refuses at least one.
    Refused(&'static str),
    IncompleteInfo,
    /// With the memory from which a node without `maxmemory` is probed.
    Small(f64),
    /// The node is idle or in an incident, or its key sample is off.
    Paused,
}

/// All that is known about a node.
#[derive(Clone, Debug, Default)]
pub struct NodeSizing {
    pub skip_reason: Option<SkipReason>,
    pub observations: Option<Box<Observations>>,
}

#[derive(Clone, Debug, Default)]
pub struct ReportOptions {
    pub target_hit_ratio: Option<f64>,
    /// Prefixes, each with a TTL in seconds to estimate in addition to the default ones.
    pub ttls: Vec<(String, f64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "SizingStatus")]
pub enum Status {
    Ready,
    /// There are too few observations so far.
    #[default]
    Collecting,
    Unavailable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SizingReport {
    pub cache: String,
    pub node: String,
    pub status: Status,
    /// The result in words, or why there is none.
    pub summary: String,
    pub notes: Vec<String>,
    pub observed_seconds: f64,
    pub max_memory_bytes: Option<f64>,
    pub used_memory_bytes: Option<f64>,
    pub is_evicting: bool,
    pub miss_ratio: Option<f64>,
    pub reads_per_second: Option<f64>,
    /// In ascending `memory_bytes`.
    pub curve: Vec<CurvePoint>,
    /// Only for a node that does not evict.
    pub working_set: Option<WorkingSet>,
    /// The least `maxmemory` at which the misses rise by at most 5%, or 0.1% of the reads, under LRU eviction. Null if
    /// a lower limit would evict keys that cannot be rebuilt.
    pub min_memory_bytes: Option<f64>,
    pub target: Option<Target>,
    pub cold_start: Option<ColdStart>,
    pub ttl_effects: Vec<TtlEffect>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CurvePoint {
    /// A value of `maxmemory`.
    pub memory_bytes: f64,
    pub miss_ratio: f64,
    pub low: f64,
    pub high: f64,
    /// The estimate depends on idle times that have not been observed.
    pub is_extrapolated: bool,
}

/// The memory of the keys that were accessed in the last `window_seconds`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkingSet {
    pub bytes: f64,
    pub window_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "SizingTarget")]
pub struct Target {
    pub hit_ratio: f64,
    /// Null if no size on the curve reaches `hit_ratio`.
    pub memory_bytes: Option<f64>,
    pub summary: String,
}

/// The database's load after the node starts empty.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ColdStart {
    pub peak_reads_per_second: f64,
    pub usual_reads_per_second: f64,
    /// The load after `recovery_seconds`.
    pub recovered_reads_per_second: f64,
    pub recovery_seconds: f64,
    pub summary: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TtlEffect {
    pub prefix: Prefix,
    #[serde(flatten)]
    pub present: TtlPoint,
    /// In ascending `ttl_seconds`.
    pub points: Vec<TtlPoint>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TtlPoint {
    pub ttl_seconds: f64,
    pub misses_per_second: f64,
    /// The memory of the prefix's keys.
    pub memory_bytes: f64,
}

impl NodeSizing {
    pub fn create_report(&self, id: &NodeId, options: &ReportOptions) -> SizingReport {
        let mut report =
            SizingReport { cache: id.cache.to_string(), node: id.address.to_string(), ..Default::default() };
        let observations = self.observations.as_deref().filter(|observations| observations.traffic.seconds > 0.0);
        let result = match (&self.skip_reason, observations) {
            (None | Some(SkipReason::Paused), Some(observations)) => report.add_estimates(observations, options),
            (Some(skip_reason), _) => Err((Status::Unavailable, summary::describe_skip_reason(skip_reason))),
            (None, None) => Err((Status::Collecting, "No curve yet: nothing has been observed.".to_owned())),
        };
        (report.status, report.summary) = result.map_or_else(|reason| reason, |summary| (Status::Ready, summary));
        report
    }
}

impl SizingReport {
    /// Returns the summary, or the status and the reason if there is no curve.
    fn add_estimates(
        &mut self,
        observations: &Observations,
        options: &ReportOptions,
    ) -> Result<String, (Status, String)> {
        let (memory, traffic) = (&observations.memory, &observations.traffic);
        self.observed_seconds = observations.observed_seconds;
        (self.max_memory_bytes, self.used_memory_bytes) = (memory.max_bytes, Some(memory.used_bytes));
        self.is_evicting = observations.is_evicting();
        self.reads_per_second = Some(traffic.reads / traffic.seconds);
        self.miss_ratio = (traffic.reads > 0.0).then(|| traffic.misses / traffic.reads);

        let estimator = create_estimator(observations)?;
        let min_memory_bytes = estimator.find_min_memory();
        self.min_memory_bytes = estimator.state_bytes.is_none().then_some(min_memory_bytes);
        self.working_set = estimator.estimate_working_set(min_memory_bytes).filter(|_| !self.is_evicting);
        let sizes = list_memory_sizes(observations, estimator.present_bytes, min_memory_bytes);
        self.curve = sizes.into_iter().filter_map(|bytes| estimator.estimate_point(bytes)).collect();
        // More memory cannot raise the miss ratio, so each upper bound also holds for the larger sizes.
        let mut max_high = 1.0_f64;
        for point in &mut self.curve {
            point.high = point.high.min(max_high).max(point.miss_ratio);
            max_high = point.high;
        }
        self.target = options.target_hit_ratio.map(|hit_ratio| find_target(&self.curve, hit_ratio, &estimator));
        self.cold_start = Some(estimate_cold_start(&estimator));
        self.ttl_effects = estimate_ttl_effects(observations, &estimator, options);
        self.notes = summary::list_notes(self, observations, &estimator, options);
        Ok(summary::describe_curve(self, observations, &estimator))
    }
}

/// Fails with the status and the reason if `observations` do not support a curve.
fn create_estimator(observations: &Observations) -> Result<Estimator, (Status, String)> {
    let (rows, seconds) = (observations.sum_groups(None), observations.observed_seconds);
    let [sample_count, pinned_count, reuse_count] =
        [Column::Keys, Column::PinnedKeys, Column::Reuses].map(|column| sum_column(&rows, column));
    let fail = |reason: &str| Err((Status::Unavailable, format!("No curve: {reason}.")));
    // Reuses grow with the square of the duration.
    let request_more_time = || {
        let needed_seconds = seconds * (MIN_REUSES / reuse_count.max(1.0)).sqrt().max(1.5);
        Err((Status::Collecting, summary::describe_short_run(seconds, needed_seconds.max(3.0 * MIN_OBSERVED_SECONDS))))
    };
    match &observations.memory.policy {
        Policy::Other(name) if observations.is_evicting() => {
            return Err((Status::Unavailable, summary::describe_skip_reason(&SkipReason::OtherPolicy(name.clone()))));
        }
        _ if seconds < MIN_OBSERVED_SECONDS => return request_more_time(),
        _ if observations.traffic.reads < observations.traffic.seconds => {
            return fail("the node has under one read a second");
        }
        _ if observations.get_mean_key_count() < 1.0 => return fail("the node has no keys"),
        _ if pinned_count > MIN_SAMPLES.max(100.0 * sample_count) => {
            return fail("volatile-lru evicts only keys with a TTL, and almost no key has one");
        }
        _ if sample_count < MIN_SAMPLES => return request_more_time(),
        _ => {}
    }
    let estimator = Estimator::new(observations);
    if estimator.estimate_point(estimator.present_bytes).is_none() {
        return fail("keys are evicted within 2 s, and the server's idle times are too coarse for that");
    }
    let max_width = (MAX_RELATIVE_WIDTH * estimator.miss_ratio).max(MAX_ABSOLUTE_WIDTH);
    let is_precise = |factor: &f64| {
        let point = estimator.estimate_point(factor * estimator.present_bytes);
        point.is_none_or(|point| point.high - point.low <= max_width && (*factor > 1.0 || !point.is_extrapolated))
    };
    if reuse_count < MIN_REUSES && ![0.5, 0.92, 2.0].iter().all(is_precise) {
        return request_more_time();
    }
    Ok(estimator)
}

fn list_memory_sizes(observations: &Observations, present_bytes: f64, min_memory_bytes: f64) -> Vec<f64> {
    let mut sizes: Vec<f64> = SMALLER_FACTORS.iter().map(|factor| factor * present_bytes).collect();
    if observations.is_evicting() {
        sizes.extend(LARGER_FACTORS.map(|factor| factor * present_bytes));
    } else {
        sizes.extend([0.5, 0.75, 1.0].map(|factor| factor * min_memory_bytes));
        sizes.push(present_bytes);
        // The keys of rejected writes are unknown, and so is the effect of more memory.
        if observations.traffic.rejected_writes < 1.0 {
            sizes.extend([1.0, 2.0].map(|factor| factor * observations.memory.max_bytes.unwrap_or(present_bytes)));
        }
    }
    sizes.sort_by(f64::total_cmp);
    sizes.dedup_by_key(|bytes| bytes.round());
    sizes
}

/// The least memory at which `get_miss_ratio` is at most `miss_ratio`, and the first point at or above that memory.
pub(crate) fn find_crossing(
    curve: &[CurvePoint],
    miss_ratio: f64,
    get_miss_ratio: fn(&CurvePoint) -> f64,
) -> Option<(f64, &CurvePoint)> {
    let index = curve.iter().position(|point| get_miss_ratio(point) <= miss_ratio)?;
    let (left, right) = (&curve[index.saturating_sub(1)], &curve[index]);
    let weight = (get_miss_ratio(left) - miss_ratio) / (get_miss_ratio(left) - get_miss_ratio(right));
    let offset = if index == 0 { 0.0 } else { weight * (right.memory_bytes - left.memory_bytes) };
    Some(((left.memory_bytes + offset).round(), right))
}

fn find_target(curve: &[CurvePoint], hit_ratio: f64, estimator: &Estimator) -> Target {
    let memory_bytes = find_crossing(curve, 1.0 - hit_ratio, |point| point.miss_ratio).map(|(bytes, _)| bytes);
    let present_bytes = estimator.present_bytes.round();
    if estimator.state_bytes.is_some() && memory_bytes.is_some_and(|bytes| bytes < present_bytes) {
        let summary = summary::describe_reached_target(hit_ratio, present_bytes);
        return Target { hit_ratio, memory_bytes: Some(present_bytes), summary };
    }
    Target { hit_ratio, memory_bytes, summary: summary::describe_target(curve, hit_ratio) }
}

/// At time t after a cold start, a read also misses if its key's previous access was more than t earlier.
fn estimate_cold_start(estimator: &Estimator) -> ColdStart {
    let (peak_rate, usual_rate) = (estimator.read_rate, estimator.miss_ratio * estimator.read_rate);
    let excess_rate = (RECOVERED_RELATIVE_EXCESS * usual_rate).max(RECOVERED_ABSOLUTE_EXCESS * peak_rate);
    let recovered_rate = (usual_rate + excess_rate).min(peak_rate);
    let recovery_seconds = estimator.model.find_warm_up_seconds(excess_rate / estimator.read_share);
    let [peak, usual, recovered] = [peak_rate, usual_rate, recovered_rate].map(text::format_approximate);
    ColdStart {
        peak_reads_per_second: peak_rate,
        usual_reads_per_second: usual_rate,
        recovered_reads_per_second: recovered_rate,
        recovery_seconds,
        summary: format!(
            "After a cold start the database gets up to {peak} reads a second (usually {usual}), and under {recovered} after {}.",
            text::format_duration(recovery_seconds)
        ),
    }
}

/// The requested prefixes first, then those with the most misses.
fn estimate_ttl_effects(observations: &Observations, estimator: &Estimator, options: &ReportOptions) -> Vec<TtlEffect> {
    let rows = observations.sum_groups(None);
    let sum_columns = |columns: [Column; 2]| columns.map(|column| sum_column(&rows, column)).iter().sum::<f64>();
    let keys_per_sample = observations.get_mean_key_count() / sum_columns([Column::Keys, Column::PinnedKeys]);
    let bytes_per_sampled_byte = (estimator.present_bytes - observations.memory.overhead_bytes).max(0.0)
        / sum_columns([Column::Bytes, Column::PinnedBytes]);
    let evicting_state = estimator.find_state(estimator.present_bytes).filter(|_| observations.is_evicting());
    let max_ttl_seconds = evicting_state.map_or(f64::INFINITY, |state| state.eviction_age);
    let list_requested_ttls = |prefix: &Prefix| -> Vec<f64> {
        options.ttls.iter().filter(|(name, _)| **name == **prefix).map(|(_, seconds)| *seconds).collect()
    };
    let effects = observations.prefixes.iter().filter_map(|(prefix, samples)| {
        let model = samples.fit_model().filter(|model| model.ttl_seconds <= max_ttl_seconds)?;
        // Little's law: each miss adds a key that stays for one TTL.
        let fill_rate = keys_per_sample * samples.count / model.ttl_seconds;
        let total_miss_rate = estimator.miss_ratio * estimator.read_rate;
        // More fills than misses mean that the application writes these keys without reading them first.
        if fill_rate > MAX_FILLS_PER_MISS * total_miss_rate {
            return None;
        }
        let misses_per_second = fill_rate.min(total_miss_rate);
        let create_point = |ttl_seconds: f64| {
            let miss_multiple = model.estimate_miss_multiple(ttl_seconds);
            let memory_bytes = bytes_per_sampled_byte * samples.bytes * miss_multiple * ttl_seconds / model.ttl_seconds;
            TtlPoint {
                ttl_seconds,
                misses_per_second: miss_multiple * misses_per_second,
                memory_bytes: memory_bytes.round(),
            }
        };
        let mut ttls = list_requested_ttls(prefix);
        for default_ttl in DEFAULT_TTL_MULTIPLES.map(|multiple| multiple * model.ttl_seconds) {
            if ttls.iter().all(|ttl| (ttl / default_ttl - 1.0).abs() > 0.1) {
                ttls.push(default_ttl);
            }
        }
        ttls.retain(|ttl| TTL_MULTIPLE_RANGE.contains(&(ttl / model.ttl_seconds)) && *ttl <= max_ttl_seconds);
        ttls.sort_by(f64::total_cmp);
        let points = ttls.into_iter().map(create_point).collect();
        Some(TtlEffect { prefix: prefix.clone(), present: create_point(model.ttl_seconds), points })
    });
    let mut effects: Vec<_> = effects.collect();
    effects.sort_by(|left, right| right.present.misses_per_second.total_cmp(&left.present.misses_per_second));
    effects.sort_by_key(|effect| list_requested_ttls(&effect.prefix).is_empty());
    effects.truncate(MAX_TTL_EFFECTS);
    effects
}
