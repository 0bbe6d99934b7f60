//! The plan and the results of the key sample.
//!
//! Each SCAN batch has three nested samples: every name is counted, some sizes are read, and fewer TTLs. PTTL counts as
//! a hit in INFO, and MEMORY USAGE does not.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::masking::mask;
use super::{Key, Plan, Poll, Prefix};

/// Keys of at least this size are listed by name.
pub const MIN_BIG_KEY_BYTES: f64 = 10_240.0;
pub const MAX_BIG_KEYS: usize = 10;
/// The memory usage of a key with a value of a few bytes, excluding its name.
const MAX_PLACEHOLDER_USAGE_BYTES: f64 = 96.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum KeyTtl {
    Absent,
    /// Its slot has moved to another node.
    #[serde(rename = "Elsewhere")]
    Moved,
    #[serde(rename = "Endless")]
    Persistent,
    /// The remaining TTL in seconds.
    Expires(f64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledKey {
    pub key: Key,
    pub prefix: Prefix,
    #[serde(rename = "lifetime")]
    pub ttl: KeyTtl,
    pub bytes: Option<f64>,
    /// Small enough to be a null placeholder.
    #[serde(rename = "tiny")]
    pub is_placeholder_sized: bool,
    /// The masked name of a big key, in recordings that have no [`KeyScan`].
    pub label: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyScanPlan {
    /// The COUNT of the next SCAN; 0 for no SCAN.
    pub key_count: usize,
    /// `None` selects the largest database.
    pub db: Option<u32>,
    /// Limits the sizes that are read for each prefix of the batch. `None` reads all of them.
    pub max_sizes_per_prefix: Option<usize>,
    /// Read the memory usage of these keys.
    pub big_keys: Vec<Key>,
}

/// The sums over one SCAN batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyScan {
    pub db: u32,
    /// The number and key count of each database that can be scanned.
    pub databases: Vec<(u32, f64)>,
    /// Whether the SCAN started at cursor 0, and whether it returned cursor 0.
    pub is_first_batch: bool,
    pub is_last_batch: bool,
    pub key_count: f64,
    pub probe_count: f64,
    /// The part of `used_memory` that is neither keys nor the buffers of normal clients.
    pub overhead_bytes: Option<f64>,
    pub prefixes: Vec<(Prefix, PrefixSums)>,
    pub big_keys: Vec<BigKey>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefixSums {
    pub key_count: f64,
    /// The number of sizes that were read, their sum, and the sum of their squares.
    pub size_count: f64,
    pub bytes: f64,
    pub squared_bytes: f64,
    /// The number of probed keys without a TTL and with one, and the sum of those TTLs.
    pub persistent_count: f64,
    pub expiring_count: f64,
    pub ttl_seconds: f64,
}

impl PrefixSums {
    pub fn add(&mut self, other: &Self) {
        self.key_count += other.key_count;
        self.size_count += other.size_count;
        self.bytes += other.bytes;
        self.squared_bytes += other.squared_bytes;
        self.persistent_count += other.persistent_count;
        self.expiring_count += other.expiring_count;
        self.ttl_seconds += other.ttl_seconds;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BigKey {
    pub key: Key,
    pub prefix: Prefix,
    /// The masked name.
    pub label: Arc<str>,
    pub bytes: f64,
}

/// A key that SCAN returned, the probes that it gets, and their results.
pub struct ScannedKey {
    pub key: Key,
    prefix: Prefix,
    pub should_probe_ttl: bool,
    pub should_probe_size: bool,
    pub ttl: Option<KeyTtl>,
    pub bytes: Option<f64>,
}

/// A SCAN reply, until the replies to its probes have arrived.
pub struct ScanBatch {
    scan: KeyScan,
    pub keys: Vec<ScannedKey>,
}

impl ScanBatch {
    /// `keys` is in hash order, so the first keys of a batch, or of a prefix, are a uniform sample.
    pub fn new(scan: KeyScan, keys: impl Iterator<Item = (Key, Prefix)>, limits: ProbeLimits) -> Self {
        let mut counts: BTreeMap<Prefix, usize> = BTreeMap::new();
        let select_probes = |(index, (key, prefix)): (usize, (Key, Prefix))| {
            let count = counts.entry(prefix.clone()).or_default();
            *count += 1;
            let should_probe_ttl = index < limits.ttl_count;
            // Another monitor recognises a PTTL as a probe by the MEMORY USAGE that accompanies it.
            let should_probe_size = should_probe_ttl || *count <= limits.sizes_per_prefix;
            ScannedKey { key, prefix, should_probe_ttl, should_probe_size, ttl: None, bytes: None }
        };
        Self { scan, keys: keys.enumerate().map(select_probes).collect() }
    }

    /// Sets `poll.key_scan` and `poll.sampled_keys`.
    pub fn add_to_poll(self, poll: &mut Poll) {
        let (mut scan, mut sums_by_prefix) = (self.scan, BTreeMap::<Prefix, PrefixSums>::new());
        for ScannedKey { key, prefix, should_probe_ttl, should_probe_size, ttl, bytes } in self.keys {
            scan.key_count += 1.0;
            scan.probe_count += f64::from(should_probe_ttl) + f64::from(should_probe_size);
            let sums = sums_by_prefix.entry(prefix.clone()).or_default();
            sums.key_count += 1.0;
            if let Some(bytes) = bytes {
                sums.add(&PrefixSums { size_count: 1.0, bytes, squared_bytes: bytes * bytes, ..PrefixSums::default() });
            }
            match ttl {
                Some(KeyTtl::Persistent) => sums.persistent_count += 1.0,
                Some(KeyTtl::Expires(ttl_seconds)) => {
                    sums.add(&PrefixSums { expiring_count: 1.0, ttl_seconds, ..PrefixSums::default() })
                }
                _ => {}
            }
            if let Some(bytes) = bytes.filter(|bytes| *bytes >= MIN_BIG_KEY_BYTES) {
                scan.big_keys.push(BigKey { key: key.clone(), prefix: prefix.clone(), label: Arc::default(), bytes });
            }
            let is_placeholder_sized =
                bytes.is_some_and(|bytes| bytes <= key.name().len() as f64 + MAX_PLACEHOLDER_USAGE_BYTES);
            poll.sampled_keys.extend(ttl.map(|ttl| SampledKey {
                key,
                prefix,
                ttl,
                bytes,
                is_placeholder_sized,
                label: None,
            }));
        }
        scan.big_keys.sort_by(|left, right| right.bytes.total_cmp(&left.bytes));
        scan.big_keys.truncate(MAX_BIG_KEYS);
        scan.big_keys.iter_mut().for_each(|big_key| big_key.label = mask(big_key.key.name()).into());
        scan.prefixes = sums_by_prefix.into_iter().collect();
        poll.key_scan = Some(Box::new(scan));
    }
}

/// The maximum numbers of probes for one SCAN batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeLimits {
    ttl_count: usize,
    sizes_per_prefix: usize,
}

impl From<&Plan> for ProbeLimits {
    fn from(plan: &Plan) -> Self {
        // SCAN may return more keys than its COUNT.
        let has_all_ttls = plan.sample_key_count >= plan.key_scan.key_count;
        Self {
            ttl_count: if has_all_ttls { usize::MAX } else { plan.sample_key_count },
            sizes_per_prefix: plan.key_scan.max_sizes_per_prefix.unwrap_or(usize::MAX),
        }
    }
}
