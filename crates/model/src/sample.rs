//! The fields of one INFO reply. A missing field is `None`, never zero.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// A hash of the run id, which changes when the process restarts.
    #[serde(rename = "run")]
    pub run_id_hash: Option<u64>,
    pub uptime: Option<f64>,
    /// The server's own clock, in seconds.
    pub server_clock: Option<f64>,
    pub role: Role,
    #[serde(rename = "clustered")]
    pub is_clustered: bool,
    /// Hashes of the current replication id, and of the id before the node's promotion.
    #[serde(rename = "history")]
    pub replication_id: Option<u64>,
    #[serde(rename = "earlier_history")]
    pub previous_replication_id: Option<u64>,
    /// The loading progress from 0 to 1, while the server loads its data.
    #[serde(rename = "loading")]
    pub loading_progress: Option<f64>,
    pub round_trip: f64,
    /// The round trip including the daemon's own delays.
    #[serde(rename = "waited")]
    pub total_latency_seconds: f64,
    pub counters: Counters,
    /// Hits and misses that the daemon's probes caused since the previous sample.
    pub own_hits: f64,
    pub own_misses: f64,
    /// The daemon's calls of MEMORY USAGE since the previous sample.
    #[serde(default)]
    pub own_size_probes: f64,
    pub keys: Option<f64>,
    pub expiring_keys: Option<f64>,
    pub used_memory: Option<f64>,
    pub resident_memory: Option<f64>,
    pub system_memory: Option<f64>,
    /// `None` when there is no limit.
    pub max_memory: Option<f64>,
    pub eviction_policy: Option<EvictionPolicy>,
    pub clients: Option<f64>,
    pub max_clients: Option<f64>,
    /// The largest input buffer of a connected client in the last 8 s.
    pub max_input_buffer: Option<f64>,
    pub max_output_buffer: Option<f64>,
    /// The memory of all normal clients, most of which is in their buffers.
    pub client_buffer_bytes: Option<f64>,
    /// The duration of the latest fork.
    pub fork_seconds: Option<f64>,
    pub threads: Option<f64>,
    /// On a replica: whether the link to its primary is up.
    pub link_up: Option<bool>,
    pub replicas: Option<f64>,
    /// On a primary: seconds since its slowest online replica last acknowledged.
    pub replication_lag: Option<f64>,
}

impl Sample {
    /// The share of the memory limit in use.
    pub fn get_memory_ratio(&self) -> Option<f64> {
        Some(self.used_memory? / self.max_memory?)
    }

    pub fn has_read_counts(&self) -> bool {
        self.counters[Counter::Hits].is_some() && self.counters[Counter::Misses].is_some()
    }

    /// Whether reaching the memory limit makes writes fail, since nothing can be evicted.
    pub fn cannot_evict(&self) -> bool {
        match self.eviction_policy {
            Some(EvictionPolicy::Never) => true,
            Some(EvictionPolicy::ExpiringKeys) => self.expiring_keys == Some(0.0),
            Some(EvictionPolicy::AnyKey) | None => false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Primary,
    Replica,
    Sentinel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EvictionPolicy {
    Never,
    ExpiringKeys,
    AnyKey,
}

/// The server's cumulative counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount, strum::VariantArray)]
pub enum Counter {
    Hits,
    Misses,
    Commands,
    Connections,
    RejectedConnections,
    InputBytes,
    Expired,
    Evicted,
    /// Error replies, excluding redirections and other routine errors.
    Errors,
    /// Writes refused for lack of memory.
    OutOfMemory,
    /// Writes refused because a snapshot failed.
    SaveFailed,
    /// Writes refused for lack of replicas.
    TooFewReplicas,
    /// CPU time of the main thread, if the server reports it separately.
    CpuSeconds,
    /// Calls of commands that neither block nor administer, and the time that they took.
    Calls,
    CallSeconds,
    /// Calls of the EXPIRE command family, and of the DEL command family.
    ExpireCalls,
    DeleteCalls,
    MigrateCalls,
    /// Calls of commands that carry values, and of those among them that take any number of arguments.
    ValueCalls,
    VariadicCalls,
    /// Calls of MEMORY USAGE, and of the lookups that monitors pair with it: PTTL, TYPE and GETRANGE.
    SizeProbeCalls,
    LookupProbeCalls,
    /// Calls of EXISTS, and of the reads with which workers poll queues.
    ExistenceCheckCalls,
    OutputBytes,
    /// Writes refused by a replica.
    ReadOnly,
    /// WRONGPASS and NOAUTH errors.
    AuthFailures,
    FullSyncs,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters([Option<f64>; <Counter as strum::EnumCount>::COUNT]);

impl Counters {
    pub fn add(&mut self, counter: Counter, amount: f64) {
        *self[counter].get_or_insert(0.0) += amount;
    }

    /// Combines two sets counter by counter. A counter missing from either is missing from the result.
    pub fn zip(&self, other: &Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self(std::array::from_fn(|index| Some(combine(self.0[index]?, other.0[index]?))))
    }
}

impl std::ops::Index<Counter> for Counters {
    type Output = Option<f64>;

    fn index(&self, counter: Counter) -> &Option<f64> {
        &self.0[counter as usize]
    }
}

impl std::ops::IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut Option<f64> {
        &mut self.0[counter as usize]
    }
}
