//! Synthetic observations for the miss-ratio curves, as after hours of probing.

use std::path::Path;
use std::sync::Arc;

use cachewarden::model::{Key, KeyTtl, NodeId};
use cachewarden::sizing::SizingStore;
use cachewarden_sizing::{MemoryState, Observations, ProbeSchedule, ScheduleLimits, Traffic};

use crate::fixture::MAX_MEMORY_BYTES;

const KEY_COUNT: usize = 100_000;
const KEY_BYTES: f64 = 400.0;
const OBSERVED_SECONDS: u32 = 6 * 3600;
const PROBES_PER_SECOND: f64 = 20.0;
const LIMITS: ScheduleLimits =
    ScheduleLimits { poll_interval_seconds: 1.0, max_delay_seconds: 600.0, max_tracked_keys: 512 };

/// Gives every node of `node_ids` the same observations, in the state `directory` of a stopped daemon.
pub fn add_observations(directory: &Path, node_ids: &[NodeId]) {
    let (store, observations) = (Arc::new(SizingStore::open(directory)), Box::new(simulate_observations()));
    node_ids.iter().for_each(|id| store.register_node(id).lock().observations = Some(observations.clone()));
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(store.save_observations());
}

/// Probes a node that does not evict. Each key's reads are a Poisson process, and the rates have a Zipf distribution.
fn simulate_observations() -> Observations {
    let (mut observations, mut schedule) = (Observations::default(), ProbeSchedule::new(LIMITS, fastrand::u64(..)));
    let get_read_rate = |index: usize| 20.0 / (1.0 + index as f64);
    let reads: f64 = (0..KEY_COUNT).map(get_read_rate).sum();
    let memory = MemoryState {
        max_bytes: Some(MAX_MEMORY_BYTES.into()),
        used_bytes: KEY_BYTES * KEY_COUNT as f64,
        key_count: KEY_COUNT as f64,
        ..MemoryState::default()
    };
    // The times of each key's latest probe and latest read.
    let mut key_times = vec![(f64::NEG_INFINITY, 0.0); KEY_COUNT];
    for now in (0..OBSERVED_SECONDS).map(f64::from) {
        let scan_count = schedule.plan_probes(now, PROBES_PER_SECOND, memory.key_count);
        for probe in schedule.get_probes_mut() {
            let index = usize::from_le_bytes(probe.key.name().try_into().unwrap());
            let (probed_at, read_at) = key_times[index];
            let drawn_time = now + (1.0 - fastrand::f64()).ln() / get_read_rate(index);
            let read_at = if drawn_time > probed_at { drawn_time } else { read_at };
            key_times[index] = (now, read_at);
            probe.reply.bytes = probe.needs_size().then_some(KEY_BYTES);
            probe.reply.idle_seconds = probe.needs_idle_time().then_some(now - read_at.floor());
            probe.reply.ttl = probe.needs_ttl().then_some(KeyTtl::Expires(86_400.0));
        }
        let traffic = Traffic { seconds: 1.0, reads, misses: 0.02 * reads, ..Traffic::default() };
        observations.record_traffic(traffic, memory.clone());
        schedule.finish_probes(now, &mut observations);
        observations.apply_decay();
        for index in std::iter::repeat_with(|| fastrand::usize(..KEY_COUNT)).take(scan_count) {
            schedule.add_scanned_key(Key::new(0, &index.to_le_bytes()), format!("table{}:*", index % 8).into());
        }
    }
    observations
}
