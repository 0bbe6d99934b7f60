//! Caches each node's latest replies, which its poll task writes and scrapes read.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus::{Gauge, IntGauge, Opts, Registry};

use super::register_metric;
use crate::collect::info::Replies;
use crate::collect::key_checks::KeyMetricSample;
use crate::model::NodeId;

pub struct ScrapeCache {
    entries: Mutex<BTreeMap<NodeId, Arc<ScrapeCacheEntry>>>,
    /// The first node with each address. Prometheus scrapes every node, so a linear search would be quadratic.
    nodes_by_address: Mutex<HashMap<Arc<str>, NodeId>>,
}

#[derive(Default)]
pub struct ScrapeCacheEntry(Mutex<PollState>);

#[derive(Default)]
struct PollState {
    /// `None` after a failed poll, so that no stale value is exported.
    replies: Option<Arc<Replies>>,
    key_samples: Option<Arc<[KeyMetricSample]>>,
    success_count: u64,
    failure_count: u64,
}

impl ScrapeCache {
    /// Also registers the daemon's version and start time in `registry`.
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let build_info = Opts::new("cachewarden_build_info", "Always 1.");
        register_metric(registry, IntGauge::with_opts(build_info.const_label("version", env!("CARGO_PKG_VERSION"))))?
            .set(1);
        let start_time = Gauge::new("cachewarden_start_time_seconds", "When the daemon started, since the epoch.");
        register_metric(registry, start_time)?.set(crate::clock::now().time.as_seconds());
        Ok(Self { entries: Mutex::default(), nodes_by_address: Mutex::default() })
    }

    pub fn replace_entries(&self, entries: BTreeMap<NodeId, Arc<ScrapeCacheEntry>>) {
        *self.nodes_by_address.lock() = entries.keys().rev().map(|id| (id.address.clone(), id.clone())).collect();
        *self.entries.lock() = entries;
    }

    pub fn list_node_ids(&self) -> Vec<NodeId> {
        self.entries.lock().keys().cloned().collect()
    }

    /// Omits the nodes whose first poll is still in progress, since they are neither up nor down.
    pub(super) fn list_polled_entries(&self, node_filter: Option<&NodeId>) -> Vec<(NodeId, Arc<ScrapeCacheEntry>)> {
        let entries = self.entries.lock();
        let selected = node_filter.map_or_else(|| entries.range::<NodeId, _>(..), |id| entries.range(id..=id));
        let polled = selected.filter(|(_, entry)| entry.get_poll_counts() != (0, 0));
        polled.map(|(id, entry)| (id.clone(), entry.clone())).collect()
    }

    pub fn find_node(&self, address: &str) -> Option<NodeId> {
        self.nodes_by_address.lock().get(address).cloned()
    }
}

impl ScrapeCacheEntry {
    /// `replies` is `None` for a failed poll.
    pub fn record_poll(&self, replies: Option<Arc<Replies>>) {
        let mut state = self.0.lock();
        *(if replies.is_some() { &mut state.success_count } else { &mut state.failure_count }) += 1;
        state.replies = replies;
    }

    pub fn set_key_samples(&self, samples: Option<Arc<[KeyMetricSample]>>) {
        self.0.lock().key_samples = samples;
    }

    /// `None` after a failed poll.
    pub(super) fn get_key_samples(&self) -> Option<Arc<[KeyMetricSample]>> {
        let state = self.0.lock();
        state.replies.as_ref().and(state.key_samples.clone())
    }

    pub(super) fn get_replies(&self) -> Option<Arc<Replies>> {
        self.0.lock().replies.clone()
    }

    /// Returns the counts of successful and failed polls.
    pub(super) fn get_poll_counts(&self) -> (u64, u64) {
        let state = self.0.lock();
        (state.success_count, state.failure_count)
    }
}
