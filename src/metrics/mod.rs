//! The Prometheus exposition. A scrape reads the cached replies and the engine's views, and never waits for Redis.

mod derived;
mod exposition;
pub mod redis;
mod scrape_cache;
mod thresholds;

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use prometheus::core::Collector;
use prometheus::{Encoder, Registry, TextEncoder};

pub use exposition::ExpositionWriter;
pub use scrape_cache::{ScrapeCache, ScrapeCacheEntry};

use crate::clock;
use crate::config::SettingsReceiver;
use crate::engine_handle::EngineHandle;
use crate::model::{NodeId, Now};

/// Adds one of the daemon's own metrics to `registry`, and returns it.
pub fn register_metric<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

/// The data sources of a scrape.
#[derive(Clone)]
pub struct MetricSources {
    pub engine: EngineHandle,
    pub settings: SettingsReceiver,
    pub scrape_cache: Arc<ScrapeCache>,
    /// The daemon's own metrics.
    pub registry: Registry,
}

impl MetricSources {
    /// Renders every node and the daemon's own metrics, or only the node in `node_filter`.
    pub fn render_exposition(
        &self,
        node_filter: Option<&NodeId>,
    ) -> anyhow::Result<impl Iterator<Item = Vec<u8>> + Send + use<>> {
        let (now, mut writer, mut daemon_metrics) = (clock::now(), ExpositionWriter::default(), Vec::new());
        let entries = self.scrape_cache.list_polled_entries(node_filter);
        if let Some(node) = node_filter {
            // Service discovery supplies the cache's custom labels with the target.
            self.write_nodes(&mut writer, &entries, vec![("cache", node.cache.as_bytes())], now);
        } else {
            self.write_caches(&mut writer, &entries, now);
            self.engine.read_view(|engine| derived::write_incidents(&mut writer, engine.list_open_incidents()));
            TextEncoder::new().encode(&self.registry.gather(), &mut daemon_metrics)?;
        }
        Ok(writer.into_chunks().chain([daemon_metrics]))
    }

    /// `entries` must be sorted by cache.
    fn write_caches(&self, writer: &mut ExpositionWriter, entries: &[(NodeId, Arc<ScrapeCacheEntry>)], now: Now) {
        let settings = self.settings.borrow().clone();
        let labels_by_cache: HashMap<_, _> = settings.caches.iter().map(|cache| (&cache.name, &cache.labels)).collect();
        for cache_entries in entries.chunk_by(|(left, _), (right, _)| left.cache == right.cache) {
            let cache = &cache_entries[0].0.cache;
            let custom_labels = labels_by_cache.get(cache).copied().into_iter().flatten();
            let mut labels = vec![("cache", cache.as_bytes())];
            labels.extend(custom_labels.map(|(name, value)| (name.as_str(), value.as_bytes())));
            writer.start_scope(&labels);
            derived::write_cache_totals(writer, &self.engine.read_view(|engine| engine.compute_totals(cache)));
            self.write_nodes(writer, cache_entries, labels, now);
        }
    }

    fn write_nodes<'a>(
        &self,
        writer: &mut ExpositionWriter,
        entries: &'a [(NodeId, Arc<ScrapeCacheEntry>)],
        mut labels: Vec<(&'a str, &'a [u8])>,
        now: Now,
    ) {
        if let Some((id, _)) = entries.first() {
            writer.start_scope(&labels);
            self.engine.read_view(|engine| thresholds::write_thresholds(writer, engine, &id.cache, now.time));
        }
        for (id, entry) in entries {
            labels.push(("node", id.address.as_bytes()));
            writer.start_scope(&labels);
            labels.pop();
            redis::write_server_metrics(writer, entry.get_replies().as_deref(), now.time);
            redis::write_key_metrics(writer, entry.get_key_samples().as_deref().unwrap_or_default());
            if let Some(view) = self.engine.read_view(|engine| engine.get_node_view(now, id)) {
                derived::write_node_view(writer, &view, entry);
            }
            if let Some(usage) = self.engine.read_view(|engine| engine.get_keyspace_usage(now, id)) {
                derived::write_keyspace_usage(writer, &usage);
            }
        }
    }
}

pub fn compress_chunks(mut chunks: impl Iterator<Item = Vec<u8>>) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    chunks.try_for_each(|chunk| encoder.write_all(&chunk))?;
    encoder.finish()
}
