//! The protocol between a node's collector and the engine: the collector sends a reading and receives a plan.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Capture, CapturePlan, ClientTotal, CommandTotal, Fault, Key, KeyScan, KeyScanPlan, KeyTtl, MissSample, Sample,
    SampledKey, SlowCommand, Source,
};

/// A cache's name and a node's address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    pub cache: std::sync::Arc<str>,
    pub address: std::sync::Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Poll(Box<Poll>),
    Fault(Fault),
}

/// A sample, with the evidence that the previous plan requested.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Poll {
    pub sample: Sample,
    /// Taken between the previous sample and this one.
    pub capture: Option<Capture>,
    /// Replaces `capture` if the plan's source was [`Source::MissEvents`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub miss_sample: Option<MissSample>,
    /// The planned capture failed for a reason other than a refusal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_capture_failed: bool,
    /// The TTLs of [`Plan::ttl_probe_keys`].
    #[serde(rename = "watched")]
    pub key_ttls: Vec<(Key, KeyTtl)>,
    /// The keys of [`Plan::recheck_keys`] that now exist.
    #[serde(default)]
    pub filled_keys: Vec<Key>,
    #[serde(rename = "sampled")]
    pub sampled_keys: Vec<SampledKey>,
    /// The sums over the SCAN batch that `sampled_keys` is a part of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_scan: Option<Box<KeyScan>>,
    /// The memory usage in bytes of [`KeyScanPlan::big_keys`]; `None` for an absent key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub big_key_sizes: Vec<(Key, Option<f64>)>,
    /// The largest sampled value that is a string, and so was written by one command; 0 if none is large.
    #[serde(default)]
    pub max_string_bytes: f64,
    pub slow_commands: Vec<SlowCommand>,
    pub command_totals: Vec<CommandTotal>,
    /// The total number of error replies with each error code.
    #[serde(default)]
    pub error_totals: Vec<(std::sync::Arc<str>, f64)>,
    #[serde(default)]
    pub client_totals: Vec<ClientTotal>,
    /// The memory usage in bytes of [`Plan::size_probe_keys`].
    #[serde(default)]
    pub key_sizes: Vec<(Key, f64)>,
    /// The commands sent, plus the keys scanned, for the miss-ratio curve.
    #[serde(default)]
    pub sizing_probe_count: usize,
    /// The sources that are currently unavailable on this node.
    #[serde(rename = "refused")]
    pub refused_sources: Vec<Source>,
}

/// The collector's instructions for the time up to and including the next poll.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Poll again after [`Plan::EARLY_POLL_DELAY`] instead of at the next tick.
    pub poll_early: bool,
    /// Capture immediately, then poll as for `poll_early`.
    pub capture: Option<CapturePlan>,
    /// Read the TTLs of this many of the keys that `key_scan` returns.
    pub sample_key_count: usize,
    pub key_scan: KeyScanPlan,
    /// Read the slow log alone, for its history.
    pub should_record_slow_log: bool,
    /// The commands per second for the miss-ratio curve. `None` also excludes the traffic from the curve.
    pub sizing_command_rate: Option<f64>,
    /// Omit the commands that only the exporter metrics need. Redis 7 allocates a histogram for each new command.
    pub should_skip_extended_metrics: bool,
    /// Read the TTLs of these keys.
    pub ttl_probe_keys: Vec<Key>,
    /// Probe whether these keys exist, without counting as a read.
    pub recheck_keys: Vec<Key>,
    /// Read the memory usage of these keys.
    pub size_probe_keys: Vec<Key>,
    /// Read the slow log, and the totals of each command and error code.
    pub should_read_slow_log: bool,
    /// Summarize CLIENT LIST, or a sample of it on a node with over [`Plan::MAX_LISTED_CLIENTS`] clients.
    pub should_list_clients: bool,
}

impl Plan {
    pub const EARLY_POLL_DELAY: Duration = Duration::from_millis(250);
    /// CLIENT LIST blocks the server for up to 1.7 µs per client, and its reply takes 430 bytes per client.
    pub const MAX_LISTED_CLIENTS: f64 = 2000.0;
}
