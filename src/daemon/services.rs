//! Constructs the subsystems, connects them to the engine, and starts and stops their tasks.

use std::path::Path;
use std::sync::Arc;

use prometheus::Registry;
use tokio::sync::watch;

use crate::clock;
use crate::config::Settings;
use crate::engine::{Engine, Input};
use crate::engine_handle::{EngineHandle, EngineObserver};
use crate::history::History;
use crate::http::ApiState;
use crate::metrics::{self, MetricSources};
use crate::model::{Change, Now};
use crate::notify::Notifier;
use crate::protect::{self, ProtectionService};
use crate::remedy::{self, Remedies};
use crate::replay::Recorder;
use crate::sizing::SizingStore;
use crate::store::Store;
use crate::supervisor::{SUPERVISOR, ServiceTask};

pub struct Services {
    pub state: ApiState,
    pub settings_sender: watch::Sender<Arc<Settings>>,
    pub recorder: Option<Arc<Recorder>>,
}

/// The subsystems that must see every input or change of the engine.
struct EngineSubscribers {
    recorder: Option<Arc<Recorder>>,
    protector: Arc<ProtectionService>,
    notifier: Arc<Notifier>,
}

impl EngineObserver for EngineSubscribers {
    fn record_input(&self, now: Now, input: &Input) {
        if let Some(recorder) = &self.recorder {
            recorder.record_input(now, input);
        }
    }

    fn submit_changes(&self, changes: Vec<Change>) {
        self.protector.observe_changes(&changes);
        self.notifier.submit_changes(changes);
    }
}

impl Services {
    pub fn new(initial_settings: &Settings, recording_path: Option<&Path>) -> anyhow::Result<Self> {
        let (registry, store) = (Registry::new(), Store::open(&initial_settings.state_dir)?);
        let (settings_sender, settings) = watch::channel(Arc::new(initial_settings.clone()));
        let notifier = Arc::new(Notifier::new(initial_settings, store.clone(), &registry)?);
        let protector = Arc::new(ProtectionService::new(initial_settings, store.clone(), &registry)?);
        let recorder = recording_path.map(|path| Recorder::create(path, initial_settings).map(Arc::new)).transpose()?;
        let subscribers =
            EngineSubscribers { recorder: recorder.clone(), protector: protector.clone(), notifier: notifier.clone() };
        let engine = EngineHandle::new(Engine::new(initial_settings.rules.clone()), subscribers);
        let history = Arc::new(History::open(engine.clone(), settings.clone(), &registry));
        let remedies =
            Arc::new(Remedies::open(engine.clone(), settings.clone(), store.clone(), protector.clone(), &registry));
        let board = Arc::new(metrics::ScrapeCache::new(&registry)?);
        let metrics =
            MetricSources { engine: engine.clone(), settings: settings.clone(), scrape_cache: board, registry };
        let sizing = Arc::new(SizingStore::open(&initial_settings.state_dir));
        let state = ApiState { engine, settings, store, metrics, history, notifier, protector, remedies, sizing };
        Ok(Self { state, settings_sender, recorder })
    }

    /// Call after the first attempt to restore the open incidents. Dropping the result cancels the tasks.
    pub fn spawn_tasks(&self) -> [ServiceTask; 7] {
        let ApiState { engine, history, notifier, protector, remedies, sizing, .. } = self.state.clone();
        let heartbeat_notifier = notifier.clone();
        let check_health = || SUPERVISOR.check_health(clock::now().monotonic_seconds);
        [
            SUPERVISOR.spawn_task("protection alerts", protect::run_fault_alerts(protector.clone(), notifier.clone())),
            SUPERVISOR.spawn_task("notifier", async move { notifier.run().await }),
            SUPERVISOR.spawn_task("heartbeat", async move { heartbeat_notifier.run_heartbeat(check_health).await }),
            SUPERVISOR.spawn_task("protection", protect::run_tasks(protector, engine)),
            SUPERVISOR.spawn_task("history sampler", async move { history.run_sampling_loop().await }),
            SUPERVISOR.spawn_task("remedies", remedy::run_remedies(remedies)),
            SUPERVISOR.spawn_task("sizing", sizing.run_save_loop()),
        ]
    }

    /// Saves each subsystem's state, and waits for the notifications in flight.
    pub async fn stop_subsystems(&self) {
        self.state.remedies.stop().await;
        self.state.sizing.clone().save_observations().await;
        self.state.history.stop().await;
        self.state.protector.flush_state().await;
        self.state.protector.stop_export().await;
        self.state.notifier.stop().await;
    }
}
