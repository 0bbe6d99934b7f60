//! The accumulated evidence about one node. It is bounded, contains no key name, and can be stored.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

use cachewarden_model::Prefix;
use serde::{Deserialize, Serialize};
use strum::EnumCount;

use crate::age_bins::{find_bin, split_into_bins};
use crate::ttl_model::TtlSamples;

/// Keys are partitioned by hash into this many groups, for the jackknife.
pub const GROUP_COUNT: usize = 8;
const MAX_PREFIXES: usize = 16;
const DECAY_INTERVAL_SECONDS: f64 = 60.0;
/// The time constant of the decay equals the observed time within this range, so that a warm-up is soon outweighed.
const DECAY_SECONDS: Range<f64> = 600.0..2.0 * 86_400.0;
/// Fewer evictions, or fewer per miss, do not affect the miss ratio.
const MIN_EVICTIONS: f64 = 10.0;
const MIN_EVICTIONS_PER_MISS: f64 = 0.01;

/// The columns of a [`Row`]. They are stored by position.
#[derive(Clone, Copy, EnumCount)]
pub enum Column {
    /// Sampled keys of this age that can be evicted, and their memory.
    Keys,
    Bytes,
    /// Sampled keys that the policy never evicts, and their memory.
    PinnedKeys,
    PinnedBytes,
    /// The number of intervals between two probes that overlap this age.
    Intervals,
    /// The key-seconds in which a reuse was observable, and the reuses. Then both, weighted by the key's memory.
    ReuseExposure,
    Reuses,
    ByteReuseExposure,
    ByteReuses,
    /// Likewise for expiries.
    ExpiryExposure,
    Expiries,
    ByteExpiryExposure,
    ByteExpiries,
    /// Reuses of evicted keys, and the misses that unlimited memory would have saved on them.
    Refills,
    SavedMisses,
}

/// The sums for one age bin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row<T = f64>(pub [T; Column::COUNT]);

impl<T> Index<Column> for Row<T> {
    type Output = T;

    fn index(&self, column: Column) -> &T {
        &self.0[column as usize]
    }
}

impl<T> IndexMut<Column> for Row<T> {
    fn index_mut(&mut self, column: Column) -> &mut T {
        &mut self.0[column as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Policy {
    #[default]
    AllKeysLru,
    VolatileLru,
    /// With its name. The server keeps idle times, but does not evict by them.
    Other(String),
}

/// A node's memory at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryState {
    pub policy: Policy,
    pub max_bytes: Option<f64>,
    pub used_bytes: f64,
    /// The part of `used_bytes` that does not depend on the number of keys.
    pub overhead_bytes: f64,
    pub key_count: f64,
}

/// The application's counts over `seconds`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub seconds: f64,
    pub reads: f64,
    pub misses: f64,
    pub writes: f64,
    pub deletes: f64,
    pub evictions: f64,
    /// Writes that were rejected for lack of memory.
    pub rejected_writes: f64,
}

impl Traffic {
    fn add_scaled(&mut self, other: Self, factor: f64) {
        self.seconds += factor * other.seconds;
        self.reads += factor * other.reads;
        self.misses += factor * other.misses;
        self.writes += factor * other.writes;
        self.deletes += factor * other.deletes;
        self.evictions += factor * other.evictions;
        self.rejected_writes += factor * other.rejected_writes;
    }

    /// The share of reuses that are reads, if overwrites and deletes have the same key distribution as reads.
    pub(crate) fn get_read_share(&self) -> f64 {
        self.reads / (self.reads + (self.writes - self.misses).max(0.0) + self.deletes)
    }
}

/// Identifies a key's group, and weights it in the byte columns.
#[derive(Clone, Copy)]
pub struct KeyWeight {
    pub group: usize,
    pub bytes: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observations {
    /// By age bin, then by group.
    rows: Vec<[Row<f32>; GROUP_COUNT]>,
    pub(crate) prefixes: BTreeMap<Prefix, TtlSamples>,
    pub(crate) traffic: Traffic,
    /// The integral of the key count over `traffic.seconds`.
    key_seconds: f64,
    pub(crate) memory: MemoryState,
    /// Since the last change of `maxmemory` or the policy, without decay.
    pub(crate) observed_seconds: f64,
    decayed_at_seconds: f64,
    /// The part of `Column::Bytes` in keys that cannot be rebuilt: queues, sessions, locks and counters.
    #[serde(default)]
    pub(crate) state_bytes: f64,
}

impl Observations {
    pub fn record_traffic(&mut self, traffic: Traffic, memory: MemoryState) {
        if (memory.max_bytes, &memory.policy) != (self.memory.max_bytes, &self.memory.policy) {
            self.reset_resident_keys();
        }
        self.traffic.add_scaled(traffic, 1.0);
        self.key_seconds += traffic.seconds * memory.key_count;
        self.observed_seconds += traffic.seconds;
        self.memory = memory;
    }

    /// Keeps the rates of reuse and expiry, which depend on the workload and not on the memory.
    fn reset_resident_keys(&mut self) {
        for row in self.rows.iter_mut().flatten() {
            for column in [Column::Keys, Column::Bytes, Column::PinnedKeys, Column::PinnedBytes] {
                row[column] = 0.0;
            }
        }
        *self = Self { rows: std::mem::take(&mut self.rows), ..Self::default() };
    }

    /// Reduces the weight of earlier observations. A continuous observer calls this after `record_traffic`.
    pub fn apply_decay(&mut self) {
        let elapsed_seconds = self.observed_seconds - self.decayed_at_seconds;
        if elapsed_seconds < DECAY_INTERVAL_SECONDS {
            return;
        }
        self.decayed_at_seconds = self.observed_seconds;
        let factor = (-elapsed_seconds / self.observed_seconds.clamp(DECAY_SECONDS.start, DECAY_SECONDS.end)).exp();
        self.rows.iter_mut().flatten().flat_map(|row| &mut row.0).for_each(|sum| *sum *= factor as f32);
        self.prefixes.values_mut().for_each(|samples| samples.scale_counts(factor));
        self.traffic.add_scaled(self.traffic, factor - 1.0);
        self.key_seconds *= factor;
        self.state_bytes *= factor;
    }

    pub(crate) fn is_evicting(&self) -> bool {
        self.memory.max_bytes.is_some()
            && self.traffic.evictions >= MIN_EVICTIONS.max(MIN_EVICTIONS_PER_MISS * self.traffic.misses)
    }

    pub(crate) fn get_mean_key_count(&self) -> f64 {
        self.key_seconds / self.traffic.seconds
    }

    /// Whether the policy never evicts a key without a TTL, which then counts as fixed memory.
    pub(crate) fn pins_persistent_keys(&self) -> bool {
        self.memory.policy == Policy::VolatileLru && self.memory.max_bytes.is_some()
    }

    /// The name of the present policy, unless the curve's smaller sizes apply to it.
    pub(crate) fn find_unmodelled_policy(&self) -> Option<&str> {
        match &self.memory.policy {
            Policy::Other(name) => Some(name),
            Policy::VolatileLru if !self.pins_persistent_keys() => Some("volatile-lru"),
            Policy::VolatileLru | Policy::AllKeysLru => None,
        }
    }

    fn add_to_row(&mut self, bin: usize, key: KeyWeight, amounts: &[(Column, f64)]) {
        if self.rows.len() <= bin {
            self.rows.reserve_exact(bin + 1 - self.rows.len());
            self.rows.resize(bin + 1, Default::default());
        }
        amounts.iter().for_each(|(column, amount)| self.rows[bin][key.group][*column] += *amount as f32);
    }

    pub(crate) fn record_sample(&mut self, key: KeyWeight, age: f64) {
        self.add_to_row(find_bin(age), key, &[(Column::Keys, 1.0), (Column::Bytes, key.bytes)]);
    }

    pub(crate) fn record_pinned_sample(&mut self, key: KeyWeight) {
        self.add_to_row(0, key, &[(Column::PinnedKeys, 1.0), (Column::PinnedBytes, key.bytes)]);
    }

    /// When `prefixes` is full, a new prefix replaces the rarest one, so the frequent prefixes stay.
    pub(crate) fn record_ttl_sample(&mut self, prefix: Prefix, bytes: f64, age: f64, remaining_seconds: f64) {
        if self.prefixes.len() >= MAX_PREFIXES && !self.prefixes.contains_key(&prefix) {
            let rarest = self.prefixes.iter().min_by(|left, right| left.1.count.total_cmp(&right.1.count));
            if let Some(rarest_prefix) = rarest.map(|(prefix, _)| prefix.clone()) {
                self.prefixes.remove(&rarest_prefix);
            }
        }
        self.prefixes.entry(prefix).or_default().add_sample(bytes, age, remaining_seconds);
    }

    /// The key had no reuse during `ages`, except at its end if `is_reused`.
    pub(crate) fn record_reuse_interval(&mut self, key: KeyWeight, ages: Range<f64>, is_reused: bool) {
        use Column::{ByteReuseExposure, ByteReuses, Intervals, ReuseExposure, Reuses};
        if is_reused {
            self.add_to_row(find_bin(ages.end), key, &[(Reuses, 1.0), (ByteReuses, key.bytes)]);
        }
        for (bin, seconds) in split_into_bins(ages) {
            let amounts = [(Intervals, 1.0), (ReuseExposure, seconds), (ByteReuseExposure, seconds * key.bytes)];
            self.add_to_row(bin, key, &amounts);
        }
    }

    /// The key does not expire during `ages`, except at its end if `expires`.
    pub(crate) fn record_expiry_interval(&mut self, key: KeyWeight, ages: Range<f64>, expires: bool) {
        use Column::{ByteExpiries, ByteExpiryExposure, Expiries, ExpiryExposure};
        if expires {
            self.add_to_row(find_bin(ages.end), key, &[(Expiries, 1.0), (ByteExpiries, key.bytes)]);
        }
        for (bin, seconds) in split_into_bins(ages) {
            self.add_to_row(bin, key, &[(ExpiryExposure, seconds), (ByteExpiryExposure, seconds * key.bytes)]);
        }
    }

    /// An evicted key was refilled at `age`. `ttl` is its full TTL, and the time since its previous fill.
    ///
    /// With unlimited memory, a key that is read at rate h still misses h / (1 + h × TTL) times a second.
    pub(crate) fn record_refill(&mut self, key: KeyWeight, age: f64, ttl: Option<(f64, f64)>) {
        let bin = find_bin(age);
        let sum_nearby = |column| {
            let nearby_rows = self.rows.iter().take(bin + 3).skip(bin.saturating_sub(2)).flatten();
            nearby_rows.map(|row| f64::from(row[column])).sum::<f64>()
        };
        let reuse_rate = sum_nearby(Column::Reuses) / sum_nearby(Column::ReuseExposure).max(1.0);
        let remaining_misses = ttl.map_or(0.0, |(ttl_seconds, seconds_since_fill)| {
            (seconds_since_fill * reuse_rate / (1.0 + reuse_rate * ttl_seconds)).min(1.0)
        });
        self.add_to_row(bin, key, &[(Column::Refills, 1.0), (Column::SavedMisses, 1.0 - remaining_misses)]);
    }

    /// One row per age bin, summed over all groups except `omitted_group`.
    pub(crate) fn sum_groups(&self, omitted_group: Option<usize>) -> Vec<Row> {
        let sum_bin = |groups: &[Row<f32>; GROUP_COUNT]| {
            let included = || groups.iter().enumerate().filter(|(group, _)| Some(*group) != omitted_group);
            Row(std::array::from_fn(|column| included().map(|(_, row)| f64::from(row.0[column])).sum()))
        };
        self.rows.iter().map(sum_bin).collect()
    }
}

pub fn sum_column(rows: &[Row], column: Column) -> f64 {
    rows.iter().map(|row| row[column]).sum()
}
