//! The key sample: sums per prefix, the biggest keys, and the keys whose TTLs were read in the last few minutes.
//!
//! The sums belong to a window, which starts when INFO shows that the keyspace has changed. The previous window is
//! reported until the current one is the better estimate.

mod estimate;
mod expiry;
mod window;

use std::collections::VecDeque;

use cachewarden_model::{BigKey, Key, KeyScan, KeyTtl, MAX_BIG_KEYS, MIN_BIG_KEY_BYTES, Prefix, Sample, SampledKey};

pub use estimate::{Estimate, KeyspaceEstimate, PrefixEstimate};
use window::{Totals, Window};

const MAX_KEYS: usize = 1000;
const CAPACITY_STEP: usize = 32;
const RETENTION_SECONDS: f64 = 300.0;

/// A window ends at this many keys. A prefix with 0.5% of the keys then has a standard error of 8%.
const MAX_WINDOW_KEYS: f64 = 30_000.0;
/// A refresh scans at least this many keys and this share of all keys, since a rare prefix shows no error until it is
/// found.
const MIN_REFRESH_KEYS: f64 = 1000.0;
const MIN_REFRESH_SHARE: f64 = 0.05;
/// The drift of INFO's totals that starts a refresh at once, and the one that starts it after the refresh interval.
const URGENT_DRIFT: f64 = 0.1;
const MIN_DRIFT: f64 = 0.02;
const MIN_WINDOW_SECONDS: f64 = 5.0;
/// The refresh interval is the time to scan every key at this rate, within these bounds.
const REFRESH_KEYS_PER_SECOND: f64 = 10.0;
const REFRESH_INTERVAL_SECONDS: (f64, f64) = (15.0, 300.0);
/// A node that is in use is refreshed at this age, or when this share of its keys has been replaced.
const MAX_AGE_SECONDS: f64 = 3600.0;
const MAX_TURNOVER: f64 = 0.5;
/// From this turnover, the latest `COMPARED_KEYS` entries are compared with the reported shares.
const MIN_COMPARED_TURNOVER: f64 = 0.1;
const COMPARED_KEYS: usize = 60;
const MIN_COMPARED_KEYS: usize = 20;
/// Big keys are probed again at the first interval if INFO's totals have moved, and at the second on a node in use.
const BIG_KEY_RECHECK_SECONDS: (f64, f64) = (20.0, 300.0);
/// A node without a read for this long is idle.
const IDLE_SECONDS: f64 = 60.0;

pub struct KeySampleEntry {
    pub key: Key,
    pub prefix: Prefix,
    pub sampled_at: f64,
    pub expires_at: Option<f64>,
    pub is_placeholder_sized: bool,
    /// Keys written during an incident are not representative of the cache's contents.
    pub is_during_surge: bool,
}

/// Why keys are scanned faster than their TTLs are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScanMode {
    /// The estimates are missing, outdated or imprecise.
    Refresh,
    /// The estimates leave part of the memory unattributed.
    Search,
}

#[derive(Default)]
pub struct KeySample {
    /// Oldest first.
    pub entries: VecDeque<KeySampleEntry>,
    /// Largest first, each with the time at which its size was read.
    pub big_keys: Vec<(BigKey, f64)>,
    /// The token buckets for TTL probes, in keys, and for further scanning, in server CPU seconds.
    pub tokens: f64,
    pub scan_tokens: f64,
    /// The probes per key of the latest batch.
    pub probes_per_key: Option<f64>,
    pub observed_seconds: f64,
    pub scanned_key_count: u64,
    current: Window,
    previous: Option<Window>,
    is_refreshed: bool,
    /// From the latest batch.
    databases: Vec<(u32, f64)>,
    overhead_bytes: Option<f64>,
    /// `None` until INFO has shown a key count.
    totals: Option<Totals>,
    /// The keys that were scanned since memory became unattributed, or `None` if none is.
    searched_count: Option<f64>,
    last_read_at: Option<f64>,
    last_big_key_recheck: (f64, Totals),
}

impl KeySample {
    /// Starts a refresh if `sample` shows a change. `created_count` and `read_count` are since the previous sample.
    pub fn update_totals(&mut self, now_seconds: f64, sample: &Sample, created_count: f64, read_count: f64) {
        let total_created_count = self.totals.map_or(0.0, |totals| totals.created_count) + created_count.max(0.0);
        let Some(totals) = Totals::from_sample(sample, self.overhead_bytes, total_created_count) else { return };
        self.last_read_at = (read_count > 0.0).then_some(now_seconds).or(self.last_read_at);
        if self.totals.replace(totals).is_none_or(|previous| previous.key_count == 0.0) || totals.key_count == 0.0 {
            (self.current, self.previous) = (Window::new(now_seconds, totals), None);
            (self.is_refreshed, self.searched_count) = (false, None);
            self.entries.clear();
            self.big_keys.clear();
            return;
        }
        let window = if self.is_refreshed { self.get_reported_window() } else { &self.current };
        let (age_seconds, drift) = (now_seconds - window.started_at, window.compute_drift(&totals));
        let (min_interval, max_interval) = REFRESH_INTERVAL_SECONDS;
        let is_due = self.is_refreshed
            && age_seconds >= (totals.key_count / REFRESH_KEYS_PER_SECOND).clamp(min_interval, max_interval)
            && (drift >= MIN_DRIFT
                || window.compute_turnover(&totals) >= MAX_TURNOVER
                || (age_seconds >= MAX_AGE_SECONDS && !self.is_idle(now_seconds)));
        if is_due || (drift >= URGENT_DRIFT && age_seconds >= MIN_WINDOW_SECONDS) {
            self.start_window(now_seconds, totals);
            self.is_refreshed = false;
        }
    }

    fn start_window(&mut self, now_seconds: f64, totals: Totals) {
        let window = std::mem::replace(&mut self.current, Window::new(now_seconds, totals));
        self.previous = self.previous.take().or((window.count_keys() > 0.0).then_some(window));
    }

    fn get_reported_window(&self) -> &Window {
        self.previous.as_ref().unwrap_or(&self.current)
    }

    pub fn is_idle(&self, now_seconds: f64) -> bool {
        self.last_read_at.is_none_or(|read_at| now_seconds - read_at >= IDLE_SECONDS)
    }

    pub fn add_entries(&mut self, now_seconds: f64, keys: Vec<SampledKey>, is_during_surge: bool) {
        while self.entries.front().is_some_and(|entry| now_seconds - entry.sampled_at > RETENTION_SECONDS) {
            self.entries.pop_front();
        }
        // The entries are a node's largest allocation, so their capacity does not double.
        let entry_count = (self.entries.len() + keys.len()).min(MAX_KEYS);
        if !(entry_count..=entry_count + 2 * CAPACITY_STEP).contains(&self.entries.capacity()) {
            let capacity = (entry_count + CAPACITY_STEP).min(MAX_KEYS);
            self.entries.reserve_exact(capacity - self.entries.len());
            self.entries.shrink_to(capacity);
        }
        for SampledKey { key, prefix, ttl: key_ttl, is_placeholder_sized, .. } in keys {
            let expires_at = match key_ttl {
                KeyTtl::Absent | KeyTtl::Moved => continue,
                KeyTtl::Persistent => None,
                KeyTtl::Expires(ttl_seconds) => Some(now_seconds + ttl_seconds),
            };
            if self.entries.len() == MAX_KEYS {
                self.entries.pop_front();
            }
            self.entries.push_back(KeySampleEntry {
                key,
                prefix,
                sampled_at: now_seconds,
                expires_at,
                is_placeholder_sized,
                is_during_surge,
            });
        }
    }

    pub fn add_scan(&mut self, now_seconds: f64, mut scan: KeyScan) {
        self.scanned_key_count += scan.key_count as u64;
        self.probes_per_key = Some(scan.probe_count / scan.key_count.max(1.0));
        let Some(mut totals) = self.totals.filter(|totals| totals.key_count > 0.0) else { return };
        if self.overhead_bytes.is_none() {
            // The totals so far include the overhead.
            for totals in [&mut totals, &mut self.current.totals] {
                totals.subtract_overhead(scan.overhead_bytes.unwrap_or(0.0));
            }
            self.totals = Some(totals);
        }
        self.overhead_bytes = scan.overhead_bytes.or(self.overhead_bytes);
        self.databases = std::mem::take(&mut scan.databases);
        std::mem::take(&mut scan.big_keys).into_iter().for_each(|big_key| self.add_big_key(now_seconds, big_key));
        self.current.add_scan(now_seconds, &scan, &self.databases);

        let key_count = self.current.count_keys();
        let is_full = key_count >= MAX_WINDOW_KEYS || self.current.is_complete(&self.databases);
        let has_all_databases = self.current.has_sampled_all(&self.databases);
        let is_precise = !self.is_refreshed
            && has_all_databases
            && key_count >= MIN_REFRESH_KEYS.max(MIN_REFRESH_SHARE * totals.key_count)
            && self.estimate_window(now_seconds, &self.current, &totals).is_precise();
        self.previous.take_if(|previous| {
            is_full || is_precise || (has_all_databases && key_count >= previous.count_keys_to_replace(&totals))
        });
        self.is_refreshed |= is_full || is_precise;
        if is_full {
            self.start_window(now_seconds, totals);
        }
        if self.is_refreshed {
            self.check_estimate(now_seconds, totals, scan.key_count);
        }
    }

    /// Starts a search if memory is unattributed, and a refresh if keys were replaced by those of other prefixes.
    fn check_estimate(&mut self, now_seconds: f64, totals: Totals, scanned_count: f64) {
        let window = self.get_reported_window();
        let estimate = self.estimate_window(now_seconds, window, &totals);
        let needs_search = estimate.has_unattributed_memory && !window.has_all_sizes(&self.databases);
        let recent_entries = self.entries.iter().rev().take_while(|entry| entry.sampled_at > window.started_at);
        let has_changed = window.compute_turnover(&totals) >= MIN_COMPARED_TURNOVER && {
            let prefixes: Vec<_> = recent_entries.take(COMPARED_KEYS).map(|entry| &entry.prefix).collect();
            prefixes.len() >= MIN_COMPARED_KEYS && estimate.is_contradicted_by(&prefixes)
        };
        self.searched_count = needs_search.then(|| self.searched_count.unwrap_or(0.0) + scanned_count);
        if has_changed {
            self.start_window(now_seconds, totals);
            self.previous.iter_mut().for_each(|previous| previous.is_contradicted = true);
            self.is_refreshed = false;
        }
    }

    pub fn add_big_key(&mut self, now_seconds: f64, big_key: BigKey) {
        self.remove_big_key(&big_key.key);
        if big_key.bytes >= MIN_BIG_KEY_BYTES {
            let index = self.big_keys.partition_point(|(other, _)| other.bytes >= big_key.bytes);
            self.big_keys.insert(index, (big_key, now_seconds));
            self.big_keys.truncate(MAX_BIG_KEYS);
        }
    }

    pub fn remove_big_key(&mut self, key: &Key) -> Option<BigKey> {
        let index = self.big_keys.iter().position(|(big_key, _)| big_key.key == *key)?;
        Some(self.big_keys.remove(index).0)
    }

    /// Whether the sizes of the big keys are to be read now.
    pub fn plan_big_key_recheck(&mut self, now_seconds: f64) -> bool {
        let (rechecked_at, earlier_totals) = self.last_big_key_recheck;
        let (min_seconds, max_seconds) = BIG_KEY_RECHECK_SECONDS;
        let Some(totals) = self.totals.filter(|_| now_seconds - rechecked_at >= min_seconds) else { return false };
        let is_due = totals.differs_from(&earlier_totals)
            || (now_seconds - rechecked_at >= max_seconds && !self.is_idle(now_seconds));
        if is_due {
            self.last_big_key_recheck = (now_seconds, totals);
        }
        is_due
    }

    /// `None` while the estimates are current and precise. A search ends after one pass, or one window on an idle node.
    pub fn get_scan_mode(&self, now_seconds: f64) -> Option<ScanMode> {
        let key_count = self.totals?.key_count;
        let max_count = if self.is_idle(now_seconds) { key_count.min(MAX_WINDOW_KEYS) } else { key_count };
        match self.searched_count {
            _ if key_count == 0.0 => None,
            _ if !self.is_refreshed => Some(ScanMode::Refresh),
            searched_count => searched_count.filter(|count| *count < max_count).map(|_| ScanMode::Search),
        }
    }

    pub fn has_unattributed_memory(&self) -> bool {
        self.searched_count.is_some()
    }

    /// Returns the database of the next batch, and the part of `key_count` that the window needs from it.
    pub fn plan_batch(&mut self, key_count: usize) -> (Option<u32>, usize) {
        self.current.plan_batch(&self.databases, key_count)
    }

    /// The number of entries in the current window.
    pub fn count_current_entries(&self) -> usize {
        self.entries.len() - self.entries.partition_point(|entry| entry.sampled_at < self.current.started_at)
    }

    /// `None` until a batch has been scanned, unless the node has no keys.
    pub fn estimate_keyspace(&self, now_seconds: f64) -> Option<KeyspaceEstimate> {
        let window = self.get_reported_window();
        let totals = self.totals.filter(|totals| totals.key_count == 0.0 || window.count_keys() > 0.0)?;
        Some(self.estimate_window(now_seconds, window, &totals))
    }

    /// The prefixes of the keys that the cache held before any surge.
    pub fn list_cached_prefixes(&self) -> impl Iterator<Item = &Prefix> {
        self.entries.iter().filter(|entry| !entry.is_during_surge).map(|entry| &entry.prefix)
    }
}
