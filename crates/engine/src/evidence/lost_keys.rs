//! Probes the key sample again after a loss of keys, to find the prefixes that it affected without a capture.

use cachewarden_model::{Key, KeyTtl, Prefix};

use super::{KeySample, Loss};
use crate::parameters::losses::MAX_GAP_SECONDS;

const MAX_KEYS: usize = 128;
/// Fewer lost keys may be ordinary deletions.
const MIN_LOST_KEYS: usize = 3;
/// A mass expiry may take several seconds, so the keys are probed repeatedly.
const PROBE_INTERVAL_SECONDS: f64 = 1.9;
const MAX_PROBE_ROUNDS: u32 = 6;

struct ProbedKey {
    key: Key,
    prefix: Prefix,
    /// As of the key sample.
    expires_at: Option<f64>,
    is_lost: bool,
}

pub struct LostKeys {
    keys: Vec<ProbedKey>,
    next_probe_at: f64,
    round_count: u32,
}

impl LostKeys {
    /// Selects the most recently sampled keys that should have existed when `loss` started.
    pub fn new(sample: &KeySample, loss: &Loss) -> Self {
        let entries = sample.entries.iter().rev().filter(|entry| {
            !entry.is_during_surge && entry.expires_at.is_none_or(|time| time >= loss.started_at - MAX_GAP_SECONDS)
        });
        let keys = entries.take(MAX_KEYS).map(|entry| ProbedKey {
            key: entry.key.clone(),
            prefix: entry.prefix.clone(),
            expires_at: entry.expires_at,
            is_lost: false,
        });
        Self { keys: keys.collect(), next_probe_at: f64::NEG_INFINITY, round_count: 0 }
    }

    /// The keys whose TTL the next poll must read.
    pub fn plan_probes(&mut self, now_seconds: f64) -> Vec<Key> {
        if now_seconds < self.next_probe_at || self.round_count == MAX_PROBE_ROUNDS {
            return Vec::new();
        }
        (self.next_probe_at, self.round_count) = (now_seconds + PROBE_INTERVAL_SECONDS, self.round_count + 1);
        self.keys.iter().filter(|probed| !probed.is_lost).map(|probed| probed.key.clone()).collect()
    }

    /// A key that exists after its sampled expiry time counts as lost and refilled.
    pub fn apply_ttl_readings(&mut self, now_seconds: f64, readings: &[(Key, KeyTtl)]) {
        for (key, key_ttl) in readings {
            for probed in self.keys.iter_mut().filter(|probed| probed.key == *key) {
                probed.is_lost |=
                    *key_ttl == KeyTtl::Absent || probed.expires_at.is_some_and(|time| time < now_seconds);
            }
        }
    }

    /// Divides `key_count` equally among the lost keys, by prefix. Empty if too few are lost.
    pub fn divide_among_prefixes(&self, key_count: f64) -> Vec<(Prefix, f64)> {
        let lost_keys = self.keys.iter().filter(|probed| probed.is_lost);
        match lost_keys.clone().count() {
            ..MIN_LOST_KEYS => Vec::new(),
            lost_count => lost_keys.map(|probed| (probed.prefix.clone(), key_count / lost_count as f64)).collect(),
        }
    }
}
