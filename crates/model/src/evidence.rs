//! Evidence other than INFO: counts, prefixes and masked key names, never values.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Key, Prefix, Source};

/// Read counts by outcome. Only some keys are probed, so all fields except `reads` are estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    pub reads: f64,
    /// Reads of keys that were absent and remained absent.
    pub absent: f64,
    /// Misses followed by a write of a value.
    pub refilled: f64,
    /// Misses followed by a write of a null placeholder.
    pub null_filled: f64,
    /// Hits on a null placeholder.
    pub null_hits: f64,
}

impl Outcomes {
    pub fn count_misses(&self) -> f64 {
        self.absent + self.refilled + self.null_filled
    }

    /// Misses for which the database also returned no row.
    pub fn count_empty_misses(&self) -> f64 {
        self.absent + self.null_filled
    }

    /// Reads with a null result, from the database or from a placeholder.
    pub fn count_nulls(&self) -> f64 {
        self.count_empty_misses() + self.null_hits
    }

    /// Adds `weight` times `other`.
    pub fn add(&mut self, other: &Self, weight: f64) {
        self.reads += weight * other.reads;
        self.absent += weight * other.absent;
        self.refilled += weight * other.refilled;
        self.null_filled += weight * other.null_filled;
        self.null_hits += weight * other.null_hits;
    }

    pub fn scale_by(&self, weight: f64) -> Self {
        let mut scaled = Self::default();
        scaled.add(self, weight);
        scaled
    }
}

/// Counts of the operations that indicate a prefix's role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OperationCounts {
    pub writes: f64,
    /// Of `writes`, those that apply only to an absent key, and those that increment a number.
    pub conditional_writes: f64,
    pub increments: f64,
    pub pops: f64,
    pub deletes: f64,
    /// Reads that return presence or a size, and no content.
    pub existence_reads: f64,
    /// Lookups that the server counts and that are not requests: GET after PTTL, or a read after the client's own fill.
    pub repeated_hits: f64,
    pub repeated_misses: f64,
    /// Of `repeated_hits`, those after the client's own fill.
    pub reads_after_fill: f64,
    /// The number of TTLs that were set on values, the sum of their seconds, and the sum of their logarithms.
    pub ttl_count: f64,
    pub ttl_sum: f64,
    pub ttl_log_sum: f64,
    /// Of `ttl_count`, those that are zero or negative.
    pub invalid_ttl_count: f64,
}

impl OperationCounts {
    /// Adds `weight` times `other`.
    pub fn add(&mut self, other: &Self, weight: f64) {
        self.writes += weight * other.writes;
        self.conditional_writes += weight * other.conditional_writes;
        self.increments += weight * other.increments;
        self.pops += weight * other.pops;
        self.deletes += weight * other.deletes;
        self.existence_reads += weight * other.existence_reads;
        self.repeated_hits += weight * other.repeated_hits;
        self.reads_after_fill += weight * other.reads_after_fill;
        self.ttl_count += weight * other.ttl_count;
        self.ttl_sum += weight * other.ttl_sum;
        self.ttl_log_sum += weight * other.ttl_log_sum;
        self.invalid_ttl_count += weight * other.invalid_ttl_count;
        self.repeated_misses += weight * other.repeated_misses;
    }

    pub fn add_ttl(&mut self, seconds: f64) {
        let clamped_seconds = seconds.clamp(0.001, 1e9);
        self.ttl_count += 1.0;
        self.ttl_sum += clamped_seconds;
        self.ttl_log_sum += clamped_seconds.ln();
        self.invalid_ttl_count += f64::from(seconds <= 0.0);
    }
}

/// The operations of one client on one prefix during a capture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub prefix: Prefix,
    /// An empty host denotes the sum of all unlisted clients.
    pub client: Client,
    pub outcomes: Outcomes,
    /// Writes of values to keys with no read in the capture: late refills, or writes by a batch job.
    pub other_writes: f64,
    /// Writes of null placeholders to such keys.
    pub late_null_fills: f64,
    pub written_bytes: f64,
    #[serde(default)]
    pub operations: OperationCounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Client {
    /// From CLIENT SETNAME.
    pub name: Option<Arc<str>>,
    /// Without the port, so that a pool of connections is one client.
    pub host: Arc<str>,
}

/// A key that was read several times during a capture.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotKey {
    pub key: Key,
    /// The name, with tokens and personal data masked.
    pub label: Arc<str>,
    pub prefix: Prefix,
    pub outcomes: Outcomes,
    pub writes: f64,
    /// The client that deleted it, if it was deleted, missed and written again within the capture.
    pub deleted_by: Option<Client>,
}

/// A lock whose acquisition attempts and reads are most of a capture's operations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolledLock {
    pub key: Key,
    pub label: Arc<str>,
    pub prefix: Prefix,
    /// Its share of the capture's operations, and of its reads.
    pub share: f64,
    pub read_share: f64,
    /// The number of attempts by each client.
    pub clients: Vec<(Client, f64)>,
}

/// The connections of one client that have the same last command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClientTotal {
    pub client: Client,
    /// In upper case. Empty for idle connections.
    pub last_command: Arc<str>,
    pub connection_count: f64,
    pub output_bytes: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CapturePlan {
    /// [`Source::Capture`] for MONITOR, or [`Source::MissEvents`].
    pub source: Source,
    pub window: Duration,
    /// The maximum number of captured keys to probe afterwards.
    pub max_probes: usize,
    /// Look up the names of clients not seen before, which costs a CLIENT LIST.
    pub should_list_clients: bool,
}

impl CapturePlan {
    /// The size limit for both planning and reading a capture.
    pub const MAX_BYTES: usize = 1_000_000;
}

/// A digest of the commands that a node ran during a fraction of a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub flows: Vec<Flow>,
    /// By descending read count.
    pub hot_keys: Vec<HotKey>,
    pub polled_lock: Option<PolledLock>,
    /// A sample of the keys that were read and absent at the end of the burst, to be probed again later.
    #[serde(default)]
    pub absent_keys: Vec<(Key, Prefix)>,
    /// The number of keys that each probed key represents.
    #[serde(default)]
    pub probe_weight: f64,
    /// The call count per command and client, in descending order.
    pub commands: Vec<(Arc<str>, Client, f64)>,
    /// Each key that was read, by [`super::stable_hash`] of its name, and how often it was read.
    #[serde(skip)]
    pub read_counts: Vec<(u64, f32)>,
    #[serde(rename = "lines")]
    pub line_count: f64,
    /// The size of the MONITOR stream, and the size of the command arguments in it before escaping.
    pub bytes: f64,
    pub argument_bytes: f64,
    #[serde(default)]
    pub max_command_bytes: f64,
    /// Commands sent afterwards to check keys.
    #[serde(rename = "probes")]
    pub probe_count: f64,
    #[serde(rename = "listed_clients")]
    pub has_listed_clients: bool,
}

/// A digest of the `keymiss` events of a fraction of a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MissSample {
    /// The miss count of each prefix.
    pub prefixes: Vec<(Prefix, f64)>,
    /// The masked name, prefix and miss count of the most missed key, if it missed several times.
    pub top_key: Option<(Arc<str>, Prefix, f64)>,
}

impl MissSample {
    pub fn count_misses(&self) -> f64 {
        self.prefixes.iter().map(|(_, count)| count).sum()
    }
}

/// An entry of the slow log, without its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowCommand {
    pub id: i64,
    /// When it was logged, on the server's clock.
    pub logged_at: f64,
    pub seconds: f64,
    pub command: Arc<str>,
    pub client: Option<Client>,
}

/// The totals of one command since the server's statistics were reset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandTotal {
    pub command: Arc<str>,
    pub seconds: f64,
    /// The calls that were rejected or returned an error.
    #[serde(default)]
    pub failed_calls: f64,
}
