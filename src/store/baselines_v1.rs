//! Version 1 of a node's stored baselines, as cachewarden 0.1.0 wrote it.
//!
//! Postcard identifies fields and variants by position, so these types are frozen and import nothing from the engine.
//! Their names are those of version 2: an engine field that is renamed keeps its stored name with `#[serde(rename)]`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::keyspace::mask_pattern;

/// Re-encodes as MessagePack. Prefixes are masked again, and those that become equal are summed.
pub fn upgrade_to_v2(payload: &[u8]) -> anyhow::Result<Vec<u8>> {
    let LearnedState::<UsageV1> { role, baselines, prefixes, holding } = postcard::from_bytes(payload)?;
    let mut masked_prefixes = BTreeMap::<String, UsageV2>::new();
    for (prefix, usage) in &prefixes {
        masked_prefixes.entry(mask_pattern(prefix)).or_default().add_usage(usage);
    }
    let prefixes = masked_prefixes.into_iter().collect();
    Ok(rmp_serde::to_vec_named(&LearnedState { role, baselines, prefixes, holding })?)
}

#[derive(Serialize, Deserialize)]
struct LearnedState<Usage> {
    role: Option<Role>,
    baselines: Vec<(Signal, Baseline)>,
    prefixes: Vec<(String, Usage)>,
    holding: Holding,
}

#[derive(Serialize, Deserialize)]
enum Role {
    Primary,
    Replica,
    Sentinel,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Signal {
    Reads,
    MissRatio,
    NullRatio,
    RoundTrip,
    ExecutionTime,
    Cpu,
    Memory,
    Evictions,
    Expiries,
    Clients,
    Threads,
    Errors,
    ReplicationLag,
    BackendLatency,
}

#[derive(Serialize, Deserialize)]
struct Baseline {
    samples: u32,
    age: f64,
    latest: Option<f64>,
    level: f64,
    variance: f64,
    shift: f64,
    shift_until: f64,
    absence: Option<Absence>,
    born_in_period: bool,
    hour: Hour,
    progress: f64,
    outlook: Outlook,
    days: Vec<Day>,
}

#[derive(Serialize, Deserialize)]
struct Absence {
    seconds: f64,
    patience: f64,
    distance: f64,
}

#[derive(Serialize, Deserialize)]
struct Hour {
    number: i64,
    sum: f64,
    count: u32,
    peak: [f64; 2],
    reach: [f64; 2],
}

#[derive(Serialize, Deserialize)]
struct Outlook {
    seasons: [f64; 3],
    recurring_peaks: [[f64; 2]; 3],
    reach: [f64; 2],
    kind: KindOfDay,
}

#[derive(Serialize, Deserialize)]
struct KindOfDay {
    today: i64,
    has_own_models: bool,
    lift: f32,
    trust: f32,
}

#[derive(Serialize, Deserialize)]
struct Day {
    number: i64,
    known: u32,
    means: [f32; 24],
    centre: f32,
    peaks: [[u16; 2]; 24],
    reach: [u16; 2],
}

#[derive(Deserialize)]
struct UsageV1 {
    outcomes: Outcomes,
    /// A part of `outcomes.refilled` that version 2 does not distinguish.
    _prompt_refills: f64,
    spare_writes: f64,
    /// The sum of the late null fills, `outcomes.null_filled` and `outcomes.null_hits`.
    placeholders: f64,
    written_bytes: f64,
}

#[derive(Default, Serialize)]
struct UsageV2 {
    outcomes: Outcomes,
    spare_writes: f64,
    late_null_fills: f64,
    written_bytes: f64,
}

impl UsageV2 {
    fn add_usage(&mut self, other: &UsageV1) {
        self.outcomes.reads += other.outcomes.reads;
        self.outcomes.absent += other.outcomes.absent;
        self.outcomes.refilled += other.outcomes.refilled;
        self.outcomes.null_filled += other.outcomes.null_filled;
        self.outcomes.null_hits += other.outcomes.null_hits;
        self.spare_writes += other.spare_writes;
        self.late_null_fills += (other.placeholders - other.outcomes.null_filled - other.outcomes.null_hits).max(0.0);
        self.written_bytes += other.written_bytes;
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Outcomes {
    reads: f64,
    absent: f64,
    refilled: f64,
    null_filled: f64,
    null_hits: f64,
}

#[derive(Serialize, Deserialize)]
struct Holding {
    run: Option<u64>,
    keys: Option<f64>,
}
