//! Converts an [`AgeModel`] into miss ratios at values of `maxmemory`, each with an interval.

use crate::age_bins::get_bin_start;
use crate::age_model::{AgeModel, CacheState, list_observed_bins};
use crate::observations::{Column, GROUP_COUNT, Observations, sum_column};
use crate::report::{CurvePoint, WorkingSet};

/// The exponent of the reuse rate at unobserved ages, and its two extremes.
const EXPONENT: f64 = -0.5;
const EXTREME_EXPONENTS: [f64; 2] = [0.0, -2.0];
/// Student's t at 95% for `GROUP_COUNT` groups.
const STANDARD_ERROR_MULTIPLE: f64 = 2.4;
/// The model's own error, as a share of the estimated change.
const MODEL_ERROR: f64 = 0.2;
/// The interval allows for this many reuses more or fewer, since the jackknife gives no error if none was observed.
const UNSEEN_REUSES: f64 = 2.0;
/// A point is extrapolated if more of the memory between it and the present size is at unobserved ages.
const MAX_EXTRAPOLATED_SHARE: f64 = 0.15;
const NEGLIGIBLE_SIZE: f64 = 0.01;
/// The increase of the miss ratio that `find_min_memory` accepts: a share of it, or at least a share of the reads.
const ACCEPTED_RELATIVE_INCREASE: f64 = 0.05;
const ACCEPTED_ABSOLUTE_INCREASE: f64 = 0.001;
/// From this share of the memory in keys that cannot be rebuilt, no lower limit is advised.
const MIN_STATE_SHARE: f64 = 0.01;

pub struct Estimator {
    pub model: AgeModel,
    /// Each omits one group of keys.
    replicates: Vec<AgeModel>,
    extremes: [AgeModel; 2],
    pub miss_ratio: f64,
    pub read_rate: f64,
    pub read_share: f64,
    /// `maxmemory` if the node evicts, and else its used memory.
    pub present_bytes: f64,
    /// The part of `present_bytes` that eviction cannot free, and the part of that in keys.
    fixed_bytes: f64,
    pinned_bytes: f64,
    /// The memory of evictable keys that cannot be rebuilt. `None` under `MIN_STATE_SHARE` of the keys' memory.
    pub state_bytes: Option<f64>,
    pub max_observed_age: f64,
}

impl Estimator {
    /// `observations` must contain reads, and samples in more than one group.
    pub fn new(observations: &Observations) -> Self {
        let (rows, memory, traffic) = (observations.sum_groups(None), &observations.memory, &observations.traffic);
        let observed_bins = list_observed_bins(&rows);
        let create_replicate =
            |group| AgeModel::new(observations, &observations.sum_groups(Some(group)), &observed_bins, EXPONENT);
        let present_bytes = memory.max_bytes.filter(|_| observations.is_evicting()).unwrap_or(memory.used_bytes);
        let overhead_bytes = memory.overhead_bytes.min(0.99 * present_bytes);
        let sampled_pinned_bytes = sum_column(&rows, Column::PinnedBytes);
        let sampled_bytes = sampled_pinned_bytes + sum_column(&rows, Column::Bytes);
        let (pinned_share, state_share) =
            (sampled_pinned_bytes / sampled_bytes, observations.state_bytes / sampled_bytes);
        let pinned_bytes = pinned_share * (present_bytes - overhead_bytes);
        Self {
            model: AgeModel::new(observations, &rows, &observed_bins, EXPONENT),
            replicates: (0..GROUP_COUNT).map(create_replicate).collect(),
            extremes: EXTREME_EXPONENTS.map(|exponent| AgeModel::new(observations, &rows, &observed_bins, exponent)),
            miss_ratio: traffic.misses / traffic.reads,
            read_rate: traffic.reads / traffic.seconds,
            read_share: traffic.get_read_share(),
            present_bytes,
            fixed_bytes: overhead_bytes + pinned_bytes,
            pinned_bytes,
            state_bytes: (state_share >= MIN_STATE_SHARE).then_some(state_share * (present_bytes - overhead_bytes)),
            max_observed_age: observed_bins.last().map_or(0.0, |bin| get_bin_start(bin + 1)),
        }
    }

    fn compute_relative_size(&self, memory_bytes: f64) -> f64 {
        (memory_bytes - self.fixed_bytes) / (self.present_bytes - self.fixed_bytes)
    }

    pub fn find_state(&self, memory_bytes: f64) -> Option<CacheState> {
        self.model.find_state(self.compute_relative_size(memory_bytes))
    }

    /// The change of the miss ratio at `size`, according to `model`.
    fn compute_change(&self, model: &AgeModel, size: f64) -> Option<f64> {
        let gain = model.find_state(size)?.reuses_per_second - model.find_state(1.0)?.reuses_per_second;
        Some((-self.read_share * gain.min(model.max_gain) / self.read_rate).max(-self.miss_ratio))
    }

    /// `None` if `memory_bytes` is too small for an estimate.
    pub fn estimate_point(&self, memory_bytes: f64) -> Option<CurvePoint> {
        let size = self.compute_relative_size(memory_bytes);
        let (state, present_state) = (self.model.find_state(size)?, self.model.find_state(1.0)?);
        let change = self.compute_change(&self.model, size)?;
        let compute_variant = |model| self.compute_change(model, size).unwrap_or(change);

        let changes: Vec<f64> = self.replicates.iter().map(compute_variant).collect();
        let group_count = GROUP_COUNT as f64;
        let mean_change = changes.iter().sum::<f64>() / group_count;
        let squared_deviations: f64 = changes.iter().map(|change| (change - mean_change).powi(2)).sum();
        let jackknife_error = STANDARD_ERROR_MULTIPLE * (squared_deviations * (1.0 - 1.0 / group_count)).sqrt();
        let keys_per_exposure = (state.observed_keys - present_state.observed_keys).abs()
            / (state.exposure - present_state.exposure).abs().max(1.0);
        let error =
            jackknife_error.max(UNSEEN_REUSES * keys_per_exposure / self.read_rate) + MODEL_ERROR * change.abs();

        // If writes follow reads of the same keys, every reuse starts with a read.
        let variants = self.extremes.iter().map(compute_variant).chain([change / self.read_share]);
        let (min_change, max_change) =
            variants.fold((change, change), |(min, max), change| (min.min(change), max.max(change)));
        // Less memory cannot lower the miss ratio, and more cannot raise it.
        let (floor, ceiling) = if size < 1.0 { (self.miss_ratio, 1.0) } else { (0.0, self.miss_ratio) };
        let to_miss_ratio = |change: f64| (self.miss_ratio + change).clamp(floor, ceiling);
        Some(CurvePoint {
            memory_bytes: memory_bytes.round(),
            miss_ratio: to_miss_ratio(change),
            low: to_miss_ratio(min_change - error),
            high: to_miss_ratio(max_change + error),
            is_extrapolated: (state.extrapolated_size - present_state.extrapolated_size).abs()
                > MAX_EXTRAPOLATED_SHARE * (state.size - present_state.size).abs() + NEGLIGIBLE_SIZE,
        })
    }

    /// The least memory at which even the upper end of the interval is close to the present miss ratio.
    pub fn find_min_memory(&self) -> f64 {
        let max_miss_ratio =
            self.miss_ratio + (ACCEPTED_RELATIVE_INCREASE * self.miss_ratio).max(ACCEPTED_ABSOLUTE_INCREASE);
        let candidates = (1..500).map(|step| self.present_bytes * 0.99_f64.powi(step));
        let is_acceptable = |bytes: &f64| {
            self.estimate_point(*bytes).is_some_and(|point| point.high <= max_miss_ratio && !point.is_extrapolated)
        };
        candidates.take_while(is_acceptable).last().unwrap_or(self.present_bytes).round()
    }

    /// The keys that a cache of `memory_bytes` would never evict.
    pub fn estimate_working_set(&self, memory_bytes: f64) -> Option<WorkingSet> {
        let state = self.find_state(memory_bytes)?;
        let bytes = self.pinned_bytes + state.recent_size * (self.present_bytes - self.fixed_bytes);
        Some(WorkingSet { bytes: bytes.round(), window_seconds: state.eviction_age })
    }
}
