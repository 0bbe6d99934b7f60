//! The sums per database and prefix over consecutive SCAN batches, and INFO's totals at their start.

use cachewarden_model::{KeyScan, Prefix, PrefixSums, Sample};

/// Beyond this many prefixes in a database, the smallest quarter is merged into `*`.
const MAX_PREFIXES: usize = 256;
/// The bytes of the server's hash tables that MEMORY USAGE omits, per key and per key with a TTL: the midpoint and the
/// half-width of their range over versions and load factors.
const TABLE_BYTES_PER_KEY: (f64, f64) = (10.0, 8.0);
const TABLE_BYTES_PER_TTL: (f64, f64) = (28.0, 16.0);
/// The dataset's size has this relative and absolute standard error: MEMORY USAGE samples collections, and the server
/// allocates statistics on demand.
const RELATIVE_DATASET_ERROR: f64 = 0.06;
const MIN_DATASET_ERROR_BYTES: f64 = 1e6;
/// Buffers move `used_memory` by this much on an idle server.
const MEMORY_NOISE_BYTES: f64 = 262_144.0;
/// The drift of a smaller keyspace is relative to these.
const MIN_DRIFT_KEYS: f64 = 50.0;
const MIN_DRIFT_BYTES: f64 = 1e6;
/// The drift that is assumed for a window that later samples contradict.
const CONTRADICTED_DRIFT: f64 = 0.3;
const MIN_REPLACEMENT_KEYS: f64 = 50.0;

/// What INFO reports about the keyspace.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub key_count: f64,
    pub expiring_count: Option<f64>,
    /// The expected sum of MEMORY USAGE over all keys.
    pub dataset_bytes: Option<f64>,
    /// The keys that were created since monitoring began.
    pub created_count: f64,
}

impl Totals {
    pub fn from_sample(sample: &Sample, overhead_bytes: Option<f64>, created_count: f64) -> Option<Self> {
        let (key_count, expiring_count) = (sample.keys?, sample.expiring_keys);
        let mut totals = Self { key_count, expiring_count, dataset_bytes: sample.used_memory, created_count };
        let table_bytes = TABLE_BYTES_PER_KEY.0 * key_count + TABLE_BYTES_PER_TTL.0 * expiring_count.unwrap_or(0.0);
        totals
            .subtract_overhead(table_bytes + sample.client_buffer_bytes.unwrap_or(0.0) + overhead_bytes.unwrap_or(0.0));
        Some(totals)
    }

    pub fn subtract_overhead(&mut self, overhead_bytes: f64) {
        let has_keys = self.key_count > 0.0;
        self.dataset_bytes = self.dataset_bytes.map(|bytes| f64::from(has_keys) * (bytes - overhead_bytes).max(0.0));
    }

    /// The standard error of `dataset_bytes`.
    pub fn get_dataset_error(&self) -> f64 {
        let table_error =
            TABLE_BYTES_PER_KEY.1 * self.key_count + TABLE_BYTES_PER_TTL.1 * self.expiring_count.unwrap_or(0.0);
        (RELATIVE_DATASET_ERROR * self.dataset_bytes.unwrap_or(0.0)).hypot(0.5 * table_error) + MIN_DATASET_ERROR_BYTES
    }

    pub fn differs_from(&self, other: &Self) -> bool {
        self.key_count != other.key_count || self.compute_memory_drift(other) > 0.0
    }

    fn compute_memory_drift(&self, other: &Self) -> f64 {
        self.dataset_bytes.zip(other.dataset_bytes).map_or(0.0, |(left, right)| {
            ((left - right).abs() - MEMORY_NOISE_BYTES).max(0.0) / left.max(right).max(MIN_DRIFT_BYTES)
        })
    }
}

/// The part of a window that is in one database.
#[derive(Default)]
pub struct Stratum {
    pub db: u32,
    /// Sorted by prefix.
    pub prefixes: Vec<(Prefix, PrefixSums)>,
    pub key_count: f64,
    /// The sum of the keys' sampling times.
    pub time_sum: f64,
    /// Whether every key has been scanned once.
    pub is_complete: bool,
    /// Includes the batches whose results have not arrived.
    requested_count: f64,
    /// Whether the cursor has been 0 in this window.
    has_first_batch: bool,
}

#[derive(Default)]
pub struct Window {
    pub started_at: f64,
    pub totals: Totals,
    pub strata: Vec<Stratum>,
    pub is_contradicted: bool,
}

impl Window {
    pub fn new(started_at: f64, totals: Totals) -> Self {
        Self { started_at, totals, ..Self::default() }
    }

    pub fn count_keys(&self) -> f64 {
        self.strata.iter().map(|stratum| stratum.key_count).sum()
    }

    pub fn find_stratum(&self, db: u32) -> Option<&Stratum> {
        self.strata.iter().find(|stratum| stratum.db == db)
    }

    fn get_or_insert_stratum(&mut self, db: u32) -> &mut Stratum {
        let index = self.strata.iter().position(|stratum| stratum.db == db).unwrap_or_else(|| {
            self.strata.reserve_exact(1);
            self.strata.push(Stratum { db, ..Stratum::default() });
            self.strata.len() - 1
        });
        &mut self.strata[index]
    }

    pub fn is_complete(&self, databases: &[(u32, f64)]) -> bool {
        databases.iter().all(|(db, _)| self.find_stratum(*db).is_some_and(|stratum| stratum.is_complete))
    }

    pub fn has_sampled_all(&self, databases: &[(u32, f64)]) -> bool {
        let is_sampled = |stratum: &Stratum| stratum.is_complete || stratum.key_count > 0.0;
        databases.iter().all(|(db, _)| self.find_stratum(*db).is_some_and(is_sampled))
    }

    pub fn has_all_sizes(&self, databases: &[(u32, f64)]) -> bool {
        let prefixes = self.strata.iter().flat_map(|stratum| &stratum.prefixes);
        // Some keys expire between SCAN and MEMORY USAGE.
        self.is_complete(databases)
            && prefixes.map(|(_, sums)| sums.size_count).sum::<f64>() >= 0.95 * self.count_keys()
    }

    /// The largest relative change of INFO's totals since the window's start.
    pub fn compute_drift(&self, totals: &Totals) -> f64 {
        let key_count = totals.key_count.max(self.totals.key_count).max(MIN_DRIFT_KEYS);
        let expiring_change = totals.expiring_count.unwrap_or(0.0) - self.totals.expiring_count.unwrap_or(0.0);
        let key_drift = (totals.key_count - self.totals.key_count).abs().max(expiring_change.abs()) / key_count;
        key_drift
            .max(totals.compute_memory_drift(&self.totals))
            .max(CONTRADICTED_DRIFT * f64::from(self.is_contradicted))
    }

    /// The keys that were created since the window's start, as a share of all keys.
    pub fn compute_turnover(&self, totals: &Totals) -> f64 {
        (totals.created_count - self.totals.created_count) / totals.key_count.max(MIN_DRIFT_KEYS)
    }

    /// The size at which a newer window has a smaller sampling error than this one's error and drift.
    pub fn count_keys_to_replace(&self, totals: &Totals) -> f64 {
        (4.0 / self.compute_drift(totals).powi(2)).max(MIN_REPLACEMENT_KEYS).min(self.count_keys())
    }

    /// Selects the database of which the smallest share has been requested, so that all are sampled in proportion.
    pub fn plan_batch(&mut self, databases: &[(u32, f64)], key_count: usize) -> (Option<u32>, usize) {
        let compute_progress = |(db, database_key_count): &(u32, f64)| {
            self.find_stratum(*db).map_or(0.0, |stratum| match stratum.is_complete {
                true => f64::INFINITY,
                false => stratum.requested_count / database_key_count,
            })
        };
        let selected =
            databases.iter().min_by(|left, right| compute_progress(left).total_cmp(&compute_progress(right)));
        let Some(&(db, database_key_count)) = selected else { return (None, key_count) };
        let stratum = self.get_or_insert_stratum(db);
        let remaining_count = (database_key_count - stratum.requested_count).max(0.0) as usize;
        // A pass that did not start at cursor 0 ends by its key count, and must not scan its first keys again.
        let is_last_batch = (1..key_count).contains(&remaining_count) && database_key_count > key_count as f64;
        let key_count = if is_last_batch { remaining_count } else { key_count };
        stratum.requested_count += key_count as f64;
        (Some(db), key_count)
    }

    pub fn add_scan(&mut self, now_seconds: f64, scan: &KeyScan, databases: &[(u32, f64)]) {
        let find_key_count = |db: u32| databases.iter().find(|(other, _)| *other == db).map(|(_, count)| *count);
        self.strata.retain(|stratum| find_key_count(stratum.db).is_some());
        let stratum = self.get_or_insert_stratum(scan.db);
        if scan.is_first_batch && scan.is_last_batch {
            *stratum = Stratum { db: scan.db, ..Stratum::default() };
        } else if stratum.is_complete {
            return;
        }
        stratum.has_first_batch |= scan.is_first_batch;
        stratum.key_count += scan.key_count;
        stratum.requested_count = stratum.requested_count.max(stratum.key_count);
        stratum.time_sum += now_seconds * scan.key_count;
        stratum.is_complete = (stratum.has_first_batch && scan.is_last_batch)
            || find_key_count(scan.db).is_some_and(|count| stratum.key_count >= count);
        scan.prefixes.iter().for_each(|(prefix, sums)| stratum.add_sums(prefix, sums));
        stratum.merge_smallest_prefixes();
    }
}

impl Stratum {
    fn find_index(&self, prefix: &str) -> Result<usize, usize> {
        self.prefixes.binary_search_by(|(other, _)| (**other).cmp(prefix))
    }

    pub fn find_sums(&self, prefix: &str) -> Option<&PrefixSums> {
        Some(&self.prefixes[self.find_index(prefix).ok()?].1)
    }

    fn add_sums(&mut self, prefix: &Prefix, sums: &PrefixSums) {
        match self.find_index(prefix) {
            Ok(index) => self.prefixes[index].1.add(sums),
            Err(index) => self.prefixes.insert(index, (prefix.clone(), *sums)),
        }
    }

    fn merge_smallest_prefixes(&mut self) {
        if self.prefixes.len() <= MAX_PREFIXES {
            return;
        }
        let get_rank = |sums: &PrefixSums| sums.key_count * (sums.bytes / sums.size_count.max(1.0)).max(1.0);
        self.prefixes.sort_by(|left, right| get_rank(&right.1).total_cmp(&get_rank(&left.1)));
        let mut merged_sums = PrefixSums::default();
        self.prefixes.drain(MAX_PREFIXES * 3 / 4..).for_each(|(_, sums)| merged_sums.add(&sums));
        self.prefixes.sort_by(|left, right| left.0.cmp(&right.0));
        self.add_sums(&"*".into(), &merged_sums);
    }
}
