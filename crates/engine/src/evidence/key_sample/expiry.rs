//! Estimates how many keys expire in each bucket of a timeline.
//!
//! An old sample's expiry time is valid only for keys that are neither replaced nor renewed. In a steady state it is
//! the distribution of the remaining TTL that stays constant. For each prefix, the sample shows which of the two holds:
//! the constant one has the smaller variance.

use std::collections::{BTreeMap, HashSet};

use cachewarden_model::Prefix;

use super::estimate::DEVIATIONS;
use super::{Estimate, KeySample, KeySampleEntry, KeyspaceEstimate};
use crate::measure::compute_wilson_bound;

/// With this many entries since the keyspace changed, the older ones are not used.
const MIN_CURRENT_ENTRIES: usize = 100;

impl KeySample {
    /// Returns an estimate for each of the ascending `bounds`, in seconds, and a last one for the keys without a TTL.
    /// Empty if no TTL has been read.
    pub fn estimate_expiry(&self, now_seconds: f64, keyspace: &KeyspaceEstimate, bounds: &[f64]) -> Vec<Estimate> {
        let Some(totals) = self.totals else { return Vec::new() };
        let entry_count = Some(self.count_current_entries()).filter(|count| *count >= MIN_CURRENT_ENTRIES);
        // On a small keyspace the scan wraps around, so only the latest sample of each key counts.
        let mut seen_keys = HashSet::with_hasher(foldhash::fast::FixedState::default());
        let entries = self.entries.iter().rev().take(entry_count.unwrap_or(usize::MAX));
        let mut groups: BTreeMap<&Prefix, Vec<&KeySampleEntry>> = BTreeMap::new();
        for entry in entries.filter(|entry| seen_keys.insert(&entry.key)) {
            groups.entry(&entry.prefix).or_default().push(entry);
        }
        let (mut weights, mut sample_size) = (vec![0.0; bounds.len() + 1], 0.0);
        for (prefix, entries) in groups {
            let Some(estimate) = keyspace.find_prefix(prefix) else { continue };
            let ttls = list_remaining_ttls(now_seconds, &entries, self.is_idle(now_seconds));
            for ttl in &ttls {
                let index = ttl.map_or(bounds.len(), |seconds| bounds.partition_point(|bound| *bound < seconds));
                weights[index] += estimate.keys.value / ttls.len() as f64;
            }
            sample_size += ttls.len() as f64;
        }
        if sample_size == 0.0 {
            return Vec::new();
        }
        let (total_weight, expiring_weight) =
            (weights.iter().sum::<f64>(), weights[..bounds.len()].iter().sum::<f64>());
        let estimate_count = |population: f64, share: f64, sample_size: f64| {
            let [low, high] =
                [-DEVIATIONS, DEVIATIONS].map(|deviations| compute_wilson_bound(share, sample_size, deviations));
            Estimate { value: population * share, low: population * low.max(0.0), high: population * high }
        };
        let Some(expiring_count) = totals.expiring_count else {
            return weights
                .iter()
                .map(|weight| estimate_count(totals.key_count, weight / total_weight, sample_size))
                .collect();
        };
        // INFO counts the keys with a TTL exactly.
        let expiring_sample_size = sample_size * expiring_weight / total_weight;
        let expiring_buckets = weights[..bounds.len()]
            .iter()
            .map(|weight| estimate_count(expiring_count, weight / expiring_weight.max(1e-9), expiring_sample_size));
        let value = (totals.key_count - expiring_count).max(0.0);
        expiring_buckets.chain([Estimate { value, low: value, high: value }]).collect()
    }
}

/// The current TTL that each of `entries` represents; `None` for a persistent key. Omits the keys that have expired.
fn list_remaining_ttls(now_seconds: f64, entries: &[&KeySampleEntry], is_idle: bool) -> Vec<Option<f64>> {
    let compute_variance = |get_origin: fn(&KeySampleEntry) -> f64| {
        let values = entries.iter().filter_map(|entry| Some(entry.expires_at? - get_origin(entry)));
        let count = values.clone().count() as f64;
        let mean = values.clone().sum::<f64>() / count;
        values.map(|value| (value - mean).powi(2)).sum::<f64>() / count
    };
    // The prefix still has keys, so if most of its sampled keys are past their expiry time, they have been replaced.
    let expired_count = entries.iter().filter(|entry| entry.expires_at.is_some_and(|time| time <= now_seconds)).count();
    let is_steady = (!is_idle && 2 * expired_count > entries.len())
        || compute_variance(|entry| entry.sampled_at) + 1e-3 < compute_variance(|_| 0.0);
    let get_ttl =
        |entry: &&KeySampleEntry| Some(entry.expires_at? - if is_steady { entry.sampled_at } else { now_seconds });
    entries.iter().map(get_ttl).filter(|ttl| ttl.is_none_or(|seconds| seconds > 0.0)).collect()
}
