//! Holds each node's observations for its miss-ratio curve, and keeps them across restarts.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cachewarden_sizing::{NodeSizing, Observations, ReportOptions, SizingReport, SkipReason};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clock;
use crate::model::{NodeId, Time};
use crate::store::file;
use crate::store::format::{BinaryFormat, NewerVersionError};

const FILE_NAME: &str = "sizing.bin";
pub const FORMAT: BinaryFormat = BinaryFormat { upgrades: &[] };
const SAVE_INTERVAL: Duration = Duration::from_mins(10);
/// The observations of a node that is no longer watched are kept for this long.
const RETENTION_SECONDS: f64 = 7.0 * 86_400.0;

/// Written by the node's poller.
pub type SharedSizing = Arc<Mutex<NodeSizing>>;

struct Entry {
    sizing: SharedSizing,
    watched_at: Time,
}

impl Entry {
    /// Whether a poll loop holds `sizing`.
    fn is_watched(&self) -> bool {
        Arc::strong_count(&self.sizing) > 1
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredNode {
    pub id: NodeId,
    watched_at: Time,
    pub observations: Box<Observations>,
}

pub struct SizingStore {
    entries: Mutex<BTreeMap<NodeId, Entry>>,
    /// `None` if the file has a newer format, and must not be overwritten.
    path: Option<PathBuf>,
}

impl SizingStore {
    pub fn open(state_directory: &Path) -> Self {
        let path = state_directory.join(FILE_NAME);
        let result: anyhow::Result<Vec<StoredNode>> = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            result => result.map_err(Into::into).and_then(|bytes| FORMAT.decode(&bytes)),
        };
        if let Err(error) = &result {
            tracing::warn!("cannot read {}, so the miss-ratio curves start empty: {error}", path.display());
        }
        let is_newer = result.as_ref().is_err_and(|error| error.is::<NewerVersionError>());
        let time = clock::now().time;
        let nodes = result.unwrap_or_default().into_iter();
        let entries = nodes.filter(|node| time.seconds_since(node.watched_at) < RETENTION_SECONDS).map(|node| {
            let sizing = NodeSizing { skip_reason: None, observations: Some(node.observations) };
            (node.id, Entry { sizing: Arc::new(Mutex::new(sizing)), watched_at: node.watched_at })
        });
        Self { entries: Mutex::new(entries.collect()), path: (!is_newer).then_some(path) }
    }

    /// The node counts as watched until the result is dropped.
    pub fn register_node(&self, id: &NodeId) -> SharedSizing {
        let create_entry = || Entry { sizing: SharedSizing::default(), watched_at: clock::now().time };
        self.entries.lock().entry(id.clone()).or_insert_with(create_entry).sizing.clone()
    }

    /// The watched nodes, of `cache` if it is given.
    pub fn list_node_ids(&self, cache: Option<&str>) -> Vec<NodeId> {
        let is_selected = |id: &NodeId| cache.is_none_or(|name| *name == *id.cache);
        let entries = self.entries.lock();
        entries.iter().filter(|(id, entry)| entry.is_watched() && is_selected(id)).map(|(id, _)| id.clone()).collect()
    }

    /// `None` for a replica or a sentinel. Works on a copy, so that the estimation does not block polling.
    pub fn create_report(&self, id: &NodeId, options: &ReportOptions) -> Option<SizingReport> {
        let sizing = self.entries.lock().get(id)?.sizing.lock().clone();
        (sizing.skip_reason != Some(SkipReason::NotPrimary)).then(|| sizing.create_report(id, options))
    }

    pub async fn run_save_loop(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            self.clone().save_observations().await;
        }
    }

    pub async fn save_observations(self: Arc<Self>) {
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || self.write_file(clock::now().time)).await {
            tracing::warn!("cannot write {FILE_NAME}: {error:#}");
        }
    }

    /// Also removes the entries whose retention has ended.
    fn write_file(&self, time: Time) -> anyhow::Result<()> {
        let mut nodes = Vec::new();
        self.entries.lock().retain(|id, entry| {
            if entry.is_watched() {
                entry.watched_at = time;
            }
            let is_retained = time.seconds_since(entry.watched_at) < RETENTION_SECONDS;
            let observations = entry.sizing.lock().observations.clone().filter(|_| is_retained);
            let has_observations = observations.is_some();
            nodes.extend(observations.map(|observations| StoredNode {
                id: id.clone(),
                watched_at: entry.watched_at,
                observations,
            }));
            has_observations || entry.is_watched()
        });
        if let Some(path) = self.path.as_ref().filter(|path| !nodes.is_empty() || path.exists()) {
            file::replace_atomically(path, &FORMAT.encode(&nodes)?, file::PRIVATE_MODE)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use cachewarden_sizing::{MemoryState, Traffic};

    use super::*;

    fn create_id() -> NodeId {
        NodeId { cache: "shop".into(), address: "node:6379".into() }
    }

    fn record_traffic(store: &SizingStore) -> SharedSizing {
        let sizing = store.register_node(&create_id());
        let traffic = Traffic { seconds: 5.0, ..Traffic::default() };
        sizing.lock().observations.get_or_insert_default().record_traffic(traffic, MemoryState::default());
        sizing
    }

    #[test]
    fn observations_survive_a_restart_until_their_retention_ends() {
        let (directory, time) = (tempfile::TempDir::new().unwrap(), clock::now().time);
        let store = SizingStore::open(directory.path());
        let sizing = record_traffic(&store);
        store.write_file(time).unwrap();

        let store = SizingStore::open(directory.path());
        assert_eq!(store.list_node_ids(None), []);
        assert_eq!(store.register_node(&create_id()).lock().observations, sizing.lock().observations);
        store.write_file(time.add_seconds(RETENTION_SECONDS + 1.0)).unwrap();
        assert!(store.entries.lock().is_empty() && SizingStore::open(directory.path()).entries.lock().is_empty());
    }

    #[test]
    fn damaged_file_is_replaced_and_newer_file_is_kept() {
        let mut newer_header = FORMAT.get_header();
        *newer_header.last_mut().unwrap() += 1;
        for (contents, is_kept) in [(b"damaged".to_vec(), false), (newer_header, true)] {
            let directory = tempfile::TempDir::new().unwrap();
            let path = directory.path().join(FILE_NAME);
            std::fs::write(&path, &contents).unwrap();
            let store = SizingStore::open(directory.path());
            let _sizing = record_traffic(&store);
            store.write_file(clock::now().time).unwrap();
            assert_eq!(std::fs::read(&path).unwrap() == contents, is_kept);
        }
    }
}
