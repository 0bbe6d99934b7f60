//! The most read keys that held a value in captures, and their state from TTL probes.

use std::sync::Arc;

use crate::detect::MissLevel;
use cachewarden_model::{HotKey, Key, KeyTtl, Prefix};

const MAX_PROBED_KEYS: usize = 4;
const DECAY_SECONDS: f64 = 60.0;
/// With fewer captured reads, a key's share is dominated by sampling noise.
const MIN_READS: f64 = 5.0;
/// Two readings of one expiry time differ by less than this.
const EXPIRY_TOLERANCE_SECONDS: f64 = 1.5;
const MAX_RANKED_KEYS: usize = 16;
/// A capture contradicts the ranking if a key's read count and its expected count differ by this factor.
const CONTRADICTION_FACTOR: f64 = 4.0;

/// On a low-traffic node captures are infrequent, and each is too small a sample by itself.
fn compute_decay_factor(elapsed_seconds: f64) -> f64 {
    (-elapsed_seconds.max(0.0) / DECAY_SECONDS).exp().max(0.5)
}

pub struct RankedKey {
    pub key: Key,
    pub label: Arc<str>,
    reads: f64,
    /// Whether most of its reads in the latest capture found nothing.
    pub is_absent: bool,
}

/// The most read keys, for display. Unlike the tracked keys it includes absent ones, and follows a change at once.
#[derive(Default)]
pub struct HotKeyRanking {
    /// By descending read count.
    keys: Vec<RankedKey>,
    reads: f64,
    updated_at: f64,
}

impl HotKeyRanking {
    fn add_capture(&mut self, now_seconds: f64, captured_keys: &[HotKey], all_reads: f64) {
        let get_expected_reads =
            |key: &Key| self.iter().find(|(ranked, _)| ranked.key == *key).map_or(0.0, |(_, share)| share * all_reads);
        let get_captured_reads = |key: &Key| {
            captured_keys.iter().find(|hot_key| hot_key.key == *key).map_or(0.0, |hot_key| hot_key.outcomes.reads)
        };
        let top_keys = [self.keys.first().map(|ranked| &ranked.key), captured_keys.first().map(|hot_key| &hot_key.key)];
        let is_contradicted = top_keys.into_iter().flatten().any(|key| {
            let (expected, captured) = (get_expected_reads(key), get_captured_reads(key));
            expected.max(captured) >= MIN_READS.max(CONTRADICTION_FACTOR * expected.min(captured))
        });
        let decay_factor = if is_contradicted { 0.0 } else { compute_decay_factor(now_seconds - self.updated_at) };
        (self.reads, self.updated_at) = (decay_factor * self.reads + all_reads, now_seconds);
        self.keys.iter_mut().for_each(|ranked| ranked.reads *= decay_factor);
        for HotKey { key, label, outcomes, .. } in captured_keys {
            let earlier_reads: f64 =
                self.keys.extract_if(.., |ranked| ranked.key == *key).map(|ranked| ranked.reads).sum();
            let (reads, is_absent) = (earlier_reads + outcomes.reads, outcomes.absent > 0.5 * outcomes.reads);
            self.keys.push(RankedKey { key: key.clone(), label: label.clone(), reads, is_absent });
        }
        self.keys.retain(|ranked| ranked.reads >= 1.0);
        self.keys.sort_by(|a, b| b.reads.total_cmp(&a.reads));
        self.keys.truncate(MAX_RANKED_KEYS);
    }

    /// Each key with its share of the reads.
    pub fn iter(&self) -> impl Iterator<Item = (&RankedKey, f64)> {
        self.keys.iter().map(|ranked| (ranked, ranked.reads / self.reads.max(1.0)))
    }
}

pub struct TrackedKey {
    pub key: Key,
    pub label: Arc<str>,
    pub prefix: Prefix,
    reads: f64,
    /// The monotonic time at which it was first found absent.
    pub absent_since: Option<f64>,
    expires: Option<f64>,
    /// The share of polls that find a new expiry time. For a constantly renewed key, a renewal does not indicate a
    /// loss.
    renewal_ratio: f64,
    /// The extra misses in which it was lost and rebuilt, if the latest poll showed that.
    pub stampede: Option<MissLevel>,
    /// The memory usage, if a diagnosis has needed it.
    pub bytes: Option<f64>,
}

#[derive(Default)]
pub struct HotKeys {
    /// By descending read count.
    tracked: Vec<TrackedKey>,
    reads: f64,
    updated_at: f64,
    previous_level: Option<MissLevel>,
    pub ranking: HotKeyRanking,
}

impl HotKeys {
    pub const MAX_COUNT: usize = 32;

    pub fn add(&mut self, now_seconds: f64, captured_keys: &[HotKey], all_reads: f64) {
        self.ranking.add_capture(now_seconds, captured_keys, all_reads);
        let decay_factor = compute_decay_factor(now_seconds - self.updated_at);
        (self.reads, self.updated_at) = (decay_factor * self.reads + all_reads, now_seconds);
        self.tracked.iter_mut().for_each(|tracked| tracked.reads *= decay_factor);
        for hot_key in captured_keys {
            match self.tracked.iter_mut().find(|tracked| tracked.key == hot_key.key) {
                Some(tracked) => tracked.reads += hot_key.outcomes.reads,
                None if hot_key.outcomes.count_nulls() == 0.0 => self.tracked.push(TrackedKey {
                    key: hot_key.key.clone(),
                    label: hot_key.label.clone(),
                    prefix: hot_key.prefix.clone(),
                    reads: hot_key.outcomes.reads,
                    absent_since: None,
                    expires: None,
                    renewal_ratio: 0.0,
                    stampede: None,
                    bytes: None,
                }),
                None => {}
            }
        }
        self.tracked.sort_by(|a, b| b.reads.total_cmp(&a.reads));
        self.tracked.truncate(Self::MAX_COUNT);
        self.tracked.retain(|tracked| tracked.reads >= 1.0);
    }

    /// `level` is the misses of the interval that ends with these readings.
    pub fn apply_ttl_readings(&mut self, now_seconds: f64, readings: &[(Key, KeyTtl)], level: Option<MissLevel>) {
        let previous = std::mem::replace(&mut self.previous_level, level);
        self.tracked
            .retain(|tracked| !readings.iter().any(|(key, key_ttl)| *key == tracked.key && *key_ttl == KeyTtl::Moved));
        for tracked in &mut self.tracked {
            tracked.stampede = None;
            let Some((_, key_ttl)) = readings.iter().find(|(key, _)| *key == tracked.key) else {
                (tracked.absent_since, tracked.expires) = (None, None);
                continue;
            };
            let expires =
                if let KeyTtl::Expires(ttl_seconds) = key_ttl { Some(now_seconds + ttl_seconds) } else { None };
            let is_renewed = tracked
                .expires
                .zip(expires)
                .is_some_and(|(before, after)| (after - before).abs() > EXPIRY_TOLERANCE_SECONDS);
            let is_restored = *key_ttl != KeyTtl::Absent && tracked.absent_since.is_some();
            let was_normal = previous.is_none_or(|level| !level.is_elevated());
            if is_restored {
                tracked.stampede = [previous, level]
                    .into_iter()
                    .flatten()
                    .max_by(|a, b| a.get_extra_count().total_cmp(&b.get_extra_count()));
            } else if is_renewed && tracked.renewal_ratio < 0.2 && was_normal {
                tracked.stampede = level.filter(|level| level.get_multiple() >= 0.8 * level.baseline.limits.watch);
            }
            tracked.renewal_ratio += 0.1 * (f64::from(is_renewed) - tracked.renewal_ratio);
            tracked.absent_since = (*key_ttl == KeyTtl::Absent).then(|| tracked.absent_since.unwrap_or(now_seconds));
            tracked.expires = expires;
        }
        // Remove keys absent for 5 s or more while the miss rate is below the watch threshold.
        if level.is_some_and(|level| !level.is_elevated()) {
            self.tracked.retain(|tracked| tracked.absent_since.is_none_or(|since| now_seconds - since < 5.0));
        }
    }

    pub fn apply_sizes(&mut self, sizes: &[(Key, f64)]) {
        for tracked in self.tracked.iter_mut().filter(|_| !sizes.is_empty()) {
            tracked.bytes = sizes.iter().find(|(key, _)| *key == tracked.key).map(|(_, bytes)| *bytes);
        }
    }

    /// The keys with at least `min_read_rate` reads per second, given the node's `reads` per second.
    pub fn select_keys_to_probe(&self, reads: f64, min_read_rate: f64) -> impl Iterator<Item = &Key> {
        let hot_keys = self
            .iter()
            .take_while(move |(tracked, share)| tracked.reads >= MIN_READS && share * reads >= min_read_rate);
        hot_keys.take(MAX_PROBED_KEYS).map(|(tracked, _)| &tracked.key)
    }

    /// Each key with its share of the reads.
    pub fn iter(&self) -> impl Iterator<Item = (&TrackedKey, f64)> + Clone {
        self.tracked.iter().map(|tracked| (tracked, tracked.reads / self.reads.max(1.0)))
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.tracked.iter().any(|tracked| tracked.key == *key)
    }
}
