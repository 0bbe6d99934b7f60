//! Estimates each prefix's keys and bytes from a window, stratified by database, and reconciles them with INFO.

use std::collections::BTreeMap;

use cachewarden_model::{Prefix, PrefixSums};

use super::KeySample;
use super::window::{Stratum, Totals, Window};
use crate::measure::compute_wilson_bound;

/// The half-width of a 95% interval, in standard errors.
pub const DEVIATIONS: f64 = 1.96;
/// The precision goal: every interval is within this share of its prefix's bytes, or of `MIN_PRECISE_SHARE` of all.
const MAX_RELATIVE_ERROR: f64 = 0.15;
const MIN_PRECISE_SHARE: f64 = 0.05;
/// Fewer sizes do not show their variance, so the standard deviation is assumed to be at least the mean.
const MIN_VARIANCE_SIZES: f64 = 5.0;
/// A share is contradicted by a sample that is this many standard errors away.
const CONTRADICTION_DEVIATIONS: f64 = 4.5;

/// A value with its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// The interval is that of a scaled Poisson count, so it is asymmetric for a small sample, and never negative.
    fn new(value: f64, variance: f64, max_value: f64) -> Self {
        let half_weight = 0.5 * DEVIATIONS * DEVIATIONS * variance / value.max(1e-9);
        let margin = (DEVIATIONS * DEVIATIONS * variance + half_weight * half_weight).sqrt();
        let high = (value + half_weight + margin).min(max_value.max(value));
        Self { value, low: (value + half_weight - margin).clamp(0.0, value), high }
    }

    /// Half of the interval.
    pub fn get_error(&self) -> f64 {
        0.5 * (self.high - self.low)
    }
}

pub struct PrefixEstimate {
    pub prefix: Prefix,
    pub keys: Estimate,
    /// `None` if no size was read.
    pub bytes: Option<Estimate>,
    pub age_seconds: f64,
    pub persistent_ratio: Option<f64>,
    pub mean_ttl_seconds: Option<f64>,
}

pub struct KeyspaceEstimate {
    /// By descending bytes, then keys.
    pub prefixes: Vec<PrefixEstimate>,
    pub sampled_count: f64,
    /// `None` if the node has no keys.
    pub age_seconds: Option<f64>,
    pub dataset_bytes: Option<f64>,
    pub unattributed_bytes: Option<f64>,
    /// Whether `unattributed_bytes` exceeds the error of `dataset_bytes`.
    pub has_unattributed_memory: bool,
}

impl KeyspaceEstimate {
    /// `unattributed_bytes`, or 0 if it is within the error of `dataset_bytes`.
    pub fn get_significant_unattributed_bytes(&self) -> Option<f64> {
        self.unattributed_bytes.map(|bytes| if self.has_unattributed_memory { bytes.round() } else { 0.0 })
    }

    pub fn find_prefix(&self, prefix: &str) -> Option<&PrefixEstimate> {
        self.prefixes.iter().find(|estimate| *estimate.prefix == *prefix)
    }

    pub(super) fn is_precise(&self) -> bool {
        let list_sizes = || self.prefixes.iter().filter_map(|estimate| estimate.bytes);
        let min_bytes = MIN_PRECISE_SHARE * list_sizes().map(|bytes| bytes.value).sum::<f64>();
        list_sizes().all(|bytes| bytes.get_error() <= MAX_RELATIVE_ERROR * bytes.value.max(min_bytes))
    }

    /// Whether a prefix is far more frequent in `sampled_prefixes` than its estimated share of the keys.
    pub(super) fn is_contradicted_by(&self, sampled_prefixes: &[&Prefix]) -> bool {
        let mut counts: BTreeMap<&Prefix, f64> = BTreeMap::new();
        sampled_prefixes.iter().for_each(|prefix| *counts.entry(prefix).or_default() += 1.0);
        let sample_size = sampled_prefixes.len() as f64;
        let key_count: f64 = self.prefixes.iter().map(|estimate| estimate.keys.value).sum();
        counts.into_iter().any(|(prefix, count)| {
            let max_share = self.find_prefix(prefix).map_or(0.0, |estimate| estimate.keys.high / key_count);
            compute_wilson_bound(count / sample_size, sample_size, -CONTRADICTION_DEVIATIONS) > max_share + 0.02
        })
    }
}

/// A prefix's totals over the databases.
#[derive(Default)]
struct PrefixTotal {
    sums: PrefixSums,
    keys: f64,
    key_variance: f64,
    bytes: f64,
    byte_variance: f64,
    time_sum: f64,
}

impl PrefixTotal {
    /// `population` is the key count of `stratum`'s database.
    fn add_stratum(&mut self, sums: &PrefixSums, stratum: &Stratum, population: f64) {
        let sampled_share = if stratum.is_complete { 1.0 } else { (stratum.key_count / population).min(1.0) };
        let share = sums.key_count / stratum.key_count;
        let keys = population * share;
        let key_variance = population * keys * (1.0 - share) * (1.0 - sampled_share) / stratum.key_count;
        self.sums.add(sums);
        self.keys += keys;
        self.key_variance += key_variance;
        self.time_sum += sums.key_count * stratum.time_sum / stratum.key_count;
        if sums.size_count > 0.0 {
            let mean = sums.bytes / sums.size_count;
            let min_variance = f64::from(sums.size_count < MIN_VARIANCE_SIZES) * mean * mean;
            let size_variance = (sums.squared_bytes / sums.size_count - mean * mean).max(min_variance);
            let unmeasured_share = 1.0 - sampled_share * sums.size_count / sums.key_count;
            self.bytes += keys * mean;
            self.byte_variance +=
                mean * mean * key_variance + keys * keys * size_variance * unmeasured_share / sums.size_count;
        }
    }
}

impl KeySample {
    pub(super) fn estimate_window(&self, now_seconds: f64, window: &Window, totals: &Totals) -> KeyspaceEstimate {
        let mut prefixes: BTreeMap<&Prefix, PrefixTotal> = BTreeMap::new();
        // The databases' key counts are from the latest batch, and keys may have been deleted since.
        let scale = (totals.key_count / self.databases.iter().map(|(_, count)| count).sum::<f64>()).min(1.0);
        for (db, key_count) in &self.databases {
            let Some(stratum) = window.find_stratum(*db) else { continue };
            for (prefix, sums) in &stratum.prefixes {
                prefixes.entry(prefix).or_default().add_stratum(sums, stratum, scale * key_count);
            }
        }
        // INFO does not show which prefix has changed since the window's start.
        let drift = window.compute_drift(totals);
        for total in prefixes.values_mut() {
            total.key_variance += (drift * total.keys).powi(2);
            total.byte_variance += (drift * total.bytes).powi(2);
        }
        let dataset_bytes = totals.dataset_bytes;
        let has_sizes = totals.key_count == 0.0 || prefixes.values().any(|total| total.sums.size_count > 0.0);
        let unattributed_bytes = (dataset_bytes.filter(|_| has_sizes))
            .map(|dataset_bytes| self.reconcile_bytes(&mut prefixes, dataset_bytes, totals.get_dataset_error()));
        let max_bytes = dataset_bytes.map_or(f64::INFINITY, |bytes| bytes + DEVIATIONS * totals.get_dataset_error());
        let create_estimate = |(prefix, total): (&Prefix, PrefixTotal)| {
            // Few TTLs are read, so those of both windows are used.
            let mut sums = PrefixSums::default();
            let strata = self.previous.iter().chain([&self.current]).flat_map(|window| &window.strata);
            strata.filter_map(|stratum| stratum.find_sums(prefix)).for_each(|other| sums.add(other));
            let ttl_count = sums.persistent_count + sums.expiring_count;
            PrefixEstimate {
                prefix: prefix.clone(),
                keys: Estimate::new(total.keys, total.key_variance, totals.key_count),
                bytes: (total.sums.size_count > 0.0)
                    .then(|| Estimate::new(total.bytes, total.byte_variance, max_bytes)),
                age_seconds: (now_seconds - total.time_sum / total.sums.key_count).max(0.0),
                persistent_ratio: (ttl_count > 0.0).then(|| sums.persistent_count / ttl_count),
                mean_ttl_seconds: (sums.expiring_count > 0.0).then(|| sums.ttl_seconds / sums.expiring_count),
            }
        };
        let mut prefixes: Vec<_> = prefixes.into_iter().map(create_estimate).collect();
        let get_rank = |estimate: &PrefixEstimate| estimate.bytes.map_or(estimate.keys.value, |bytes| bytes.value);
        prefixes.sort_by(|left, right| get_rank(right).total_cmp(&get_rank(left)));
        let (sampled_count, time_sum) = (window.count_keys(), window.strata.iter().map(|stratum| stratum.time_sum));
        KeyspaceEstimate {
            prefixes,
            sampled_count,
            age_seconds: (sampled_count > 0.0).then(|| (now_seconds - time_sum.sum::<f64>() / sampled_count).max(0.0)),
            dataset_bytes,
            unattributed_bytes,
            has_unattributed_memory: unattributed_bytes > Some(DEVIATIONS * totals.get_dataset_error()),
        }
    }

    /// Adds the big keys that the window lacks, and divides the difference from `dataset_bytes` among the prefixes in
    /// proportion to their variances. Returns the unattributed bytes.
    fn reconcile_bytes<'a>(
        &'a self,
        prefixes: &mut BTreeMap<&'a Prefix, PrefixTotal>,
        dataset_bytes: f64,
        dataset_error: f64,
    ) -> f64 {
        let mut residual = dataset_bytes - prefixes.values().map(|total| total.bytes).sum::<f64>();
        for (big_key, measured_at) in &self.big_keys {
            let squared_bytes = prefixes.get(&big_key.prefix).map_or(0.0, |total| total.sums.squared_bytes);
            let is_in_window = squared_bytes.sqrt() >= 0.5 * big_key.bytes;
            if !is_in_window && residual + dataset_error >= big_key.bytes {
                let total = prefixes.entry(&big_key.prefix).or_default();
                total.sums.add(&PrefixSums { key_count: 1.0, size_count: 1.0, ..PrefixSums::default() });
                (total.keys, total.bytes) = (total.keys + 1.0, total.bytes + big_key.bytes);
                total.time_sum += measured_at;
                residual -= big_key.bytes;
            }
        }
        let variance = dataset_error.powi(2) + prefixes.values().map(|total| total.byte_variance).sum::<f64>();
        let mut remaining_bytes = residual;
        for total in prefixes.values_mut() {
            let gain = total.byte_variance / variance;
            // A large positive residual may belong to keys that have not been found.
            let adjustment = (gain * residual).min(DEVIATIONS * total.byte_variance.sqrt()).max(-total.bytes);
            (total.bytes, total.byte_variance) = (total.bytes + adjustment, total.byte_variance * (1.0 - gain));
            remaining_bytes -= adjustment;
        }
        remaining_bytes.max(0.0)
    }
}
