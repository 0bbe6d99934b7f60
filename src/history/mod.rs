//! Stores the history of each node's signals, prefixes and slow log.
//!
//! The current minute is in memory. Earlier minutes are in `history.db`, whose worker no other subsystem waits for.

mod database;
mod growth;
mod keyspace;
#[cfg(test)]
mod keyspace_tests;
mod persistence;
mod query;
mod record;
mod recorder;
mod samples;
mod slow_log;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;

pub use database::HistoryDatabase;
pub use growth::PrefixGrowth;
pub use keyspace::KeyspaceHistory;
pub use query::{HistoryResponse, PeriodSpan, Series, Window};
pub use record::Point;
pub use recorder::Recorder;
pub use samples::{HistorySample, SampleSink};
pub use slow_log::SlowLogResponse;

use crate::clock;
use crate::config::SettingsReceiver;
use crate::engine::Engine;
use crate::engine_handle::EngineHandle;
use crate::model::{NodeId, Time};
use crate::store::database_file::HISTORY_DATABASE;
use crate::store::worker::SqliteWorker;
use keyspace::{KeyspaceGrid, KeyspaceRecord};
use persistence::HistoryPersistence;
use query::PointGrid;

const QUEUE_CAPACITY: usize = 16;
/// The part of `QUEUE_CAPACITY` that queries cannot use.
const CAPACITY_RESERVED_FOR_SAVES: usize = QUEUE_CAPACITY / 2;

pub struct History {
    engine: EngineHandle,
    settings: SettingsReceiver,
    recorder: Mutex<Recorder>,
    worker: SqliteWorker<HistoryPersistence>,
    save_failed: IntGauge,
}

impl History {
    pub fn open(engine: EngineHandle, settings: SettingsReceiver, registry: &prometheus::Registry) -> Self {
        let save_failed = IntGauge::new("cachewarden_history_failed", "1 if the last minute of history was not saved.")
            .expect("a valid metric name");
        let _ = registry.register(Box::new(save_failed.clone()));
        let path = settings.borrow().state_dir.join(HISTORY_DATABASE);
        let persistence = HistoryPersistence::new(path.clone(), save_failed.clone());
        let worker = SqliteWorker::spawn("history", &path, QUEUE_CAPACITY, persistence);
        // Detects a corrupt file now, so that the first minute's save does not fail.
        worker.try_submit_job(|persistence| drop(persistence.with_database(|_| Ok(()))));
        Self { engine, settings, recorder: Mutex::default(), worker, save_failed }
    }

    /// Samples every node once per second. Never returns.
    pub async fn run_sampling_loop(self: Arc<Self>) {
        let mut receiver = self.engine.subscribe_changes();
        loop {
            let epoch_millis = clock::now().time.as_millis();
            self.sample_nodes(epoch_millis / 1000);
            // Drained once per second, so that a change causes no wake-up.
            let changes = (0..receiver.len()).filter_map(|_| receiver.try_recv().ok());
            for change in changes.filter(|change| change.event.is_some()) {
                self.recorder.lock().retain_incident_minutes(&change.incident);
            }
            // Wakes 50 ms into the next second, so that a late wake-up is still within that second.
            tokio::time::sleep(Duration::from_millis(1050 - epoch_millis.rem_euclid(1000) as u64)).await;
        }
    }

    /// Saves the current minute, and waits for the queued saves.
    pub async fn stop(&self) {
        self.flush_minute(&mut self.recorder.lock(), 0, Vec::new());
        let _ = self.run_query(|_| Ok(())).await;
    }

    /// If the database is unavailable, the response has the error and the current minute.
    pub async fn read_window(&self, node: NodeId, window: Window) -> HistoryResponse {
        let (now, cache) = (clock::now().time, node.cache.to_string());
        let (minute, record) = {
            let recorder = self.recorder.lock();
            (recorder.minute, recorder.records.get(&node).cloned())
        };
        let query = self.run_query(move |persistence| {
            let (grid, periods) = persistence.with_database(|database| {
                Ok((database.read_points(&node, window, now.as_millis() / 60_000)?, database.read_periods(window)?))
            })?;
            Ok((grid, periods, persistence.save_error.clone()))
        });
        let (mut grid, mut periods, error) = query.await.unwrap_or_else(|error| {
            (PointGrid::new(window, window.select_step(1)), Vec::new(), Some(format!("{error:#}")))
        });
        record.iter().for_each(|record| grid.add_minute(minute, record));
        let active_periods = self.engine.read_view(|engine| list_active_periods(engine, now));
        for active in active_periods.into_iter().filter(|period| period.start.as_millis() / 1000 <= window.to) {
            periods.retain(|period| (&period.name, period.start) != (&active.name, active.start));
            periods.push(active);
        }
        periods.retain(|period| period.caches.is_empty() || period.caches.contains(&cache));
        grid.into_response(periods, error)
    }

    /// Passes the samples of `node` in `window` to `sink`, each at the finest retained resolution, and returns `sink`.
    pub async fn scan_window<S: SampleSink>(&self, node: NodeId, window: Window, mut sink: S) -> anyhow::Result<S> {
        let current_minute = {
            let recorder = self.recorder.lock();
            recorder.records.get(&node).map(|record| (recorder.minute, record.clone()))
        };
        self.run_query(move |persistence| {
            let current_minute = current_minute.as_ref().map(|(minute, record)| (*minute, &**record));
            persistence.with_database(|database| database.scan_samples(&node, window, current_minute, &mut sink))?;
            Ok(sink)
        })
        .await
    }

    /// Sums the primaries among `nodes`, or all of them with `includes_replicas`. If the database is unavailable, the
    /// response has the error and the current values.
    pub async fn read_keyspace(&self, nodes: Vec<NodeId>, includes_replicas: bool, window: Window) -> KeyspaceHistory {
        let now = clock::now();
        let minute = now.time.as_millis() / 60_000;
        let add_current_record = |node: NodeId| {
            let usage = self.engine.read_view(|engine| engine.get_keyspace_usage(now, &node));
            (node, usage.map(|usage| (minute, KeyspaceRecord::new(now.time, usage))))
        };
        let nodes: Arc<[_]> = nodes.into_iter().map(add_current_record).collect();
        let build_grid = move |database: Option<&HistoryDatabase>| {
            let mut grid = KeyspaceGrid::new(window, minute, nodes.len(), includes_replicas);
            nodes.iter().try_for_each(|(node, current)| grid.add_node(database, node, current.as_ref())).map(|()| grid)
        };
        let build_stored_grid = build_grid.clone();
        let query = self.run_query(move |persistence| {
            let grid = persistence.with_database(|database| build_stored_grid(Some(database)))?;
            Ok((grid, persistence.save_error.clone()))
        });
        let (grid, error) = query.await.unwrap_or_else(|error| {
            (build_grid(None).expect("only a database query can fail"), Some(format!("{error:#}")))
        });
        grid.into_response(error)
    }

    /// If the database is unavailable, the response has the error and the entries that are in memory.
    pub async fn read_slow_log(&self, nodes: Vec<NodeId>, window: Window) -> SlowLogResponse {
        let mut records = Vec::new();
        for node in &nodes {
            let latest_records =
                self.engine.read_view(|engine| recorder::list_slow_commands(engine, clock::now(), node));
            records.extend(latest_records.into_iter().map(|record| (node.address.clone(), record)));
        }
        let query = self.run_query(move |persistence| {
            let records = persistence.with_database(|database| database.read_slow_commands(&nodes, window))?;
            Ok((records, persistence.save_error.clone()))
        });
        let (stored_records, error) = query.await.unwrap_or_else(|error| (Vec::new(), Some(format!("{error:#}"))));
        records.extend(stored_records);
        SlowLogResponse::new(records, window, error)
    }

    fn sample_nodes(&self, epoch_second: i64) {
        let mut recorder = self.recorder.lock();
        if recorder.minute != epoch_second / 60 {
            let now = Time::from_millis(epoch_second * 1000);
            let periods = self.engine.read_view(|engine| list_active_periods(engine, now));
            self.flush_minute(&mut recorder, epoch_second / 60, periods);
        }
        let settings = self.settings.borrow().clone();
        for cache in &settings.caches {
            self.engine.read_view(|engine| {
                for summary in engine.get_node_summaries(&cache.name) {
                    let node = NodeId { cache: cache.name.clone(), address: summary.address.clone() };
                    recorder.record_node(node, (epoch_second % 60) as usize, &summary);
                }
            });
        }
    }

    fn flush_minute(&self, recorder: &mut Recorder, next_minute: i64, periods: Vec<PeriodSpan>) {
        let (minute, mut entries) = recorder.rotate_minute(next_minute);
        self.engine.read_view(|engine| recorder.add_evidence(engine, clock::now(), minute, &mut entries));
        if !entries.is_empty()
            && !self.worker.try_submit_job(move |persistence| persistence.save_minute(minute, entries, &periods))
        {
            self.save_failed.set(1);
        }
    }

    async fn run_query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut HistoryPersistence) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let has_capacity = self.worker.get_free_capacity() > CAPACITY_RESERVED_FOR_SAVES;
        anyhow::ensure!(has_capacity, "SQLite query queue is full: path={}", self.worker.path.display());
        self.worker.run_job(query).await
    }
}

fn list_active_periods(engine: &Engine, now: Time) -> Vec<PeriodSpan> {
    let occurrences = engine.calendar().list_occurrences(now).filter(|occurrence| occurrence.span.contains(&now));
    let periods = occurrences.map(|occurrence| PeriodSpan {
        name: occurrence.period.name.clone(),
        start: occurrence.span.start,
        end: now,
        caches: occurrence.period.caches.clone(),
    });
    periods.collect()
}
