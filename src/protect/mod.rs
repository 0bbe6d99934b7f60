//! The protection service: feeds visits and incidents to the policy, and publishes and stores its decisions.
//! Its tasks do not wake while the policy is idle.

mod evaluators;
mod export;
mod health;
mod id_list;
mod metrics;
mod mirror;
mod publication;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use prometheus::Registry;
use tokio::sync::{Notify, watch};

pub use evaluators::validate_settings;
pub use health::{ProtectionStatus, RefusedPeer, run_fault_alerts};
pub use id_list::{IdList, IdListStatus};
pub use metrics::VerdictCounters;
pub use publication::{CacheableBody, PublishedBans};
pub use tasks::run_tasks;

use crate::access_log::{LogFollower, LogReader};
use crate::clock;
use crate::config::{AccessLog, Protection, Settings};
use crate::engine::Input;
use crate::model::protection::AuditEntry;
use crate::model::{Change, Incident, Now, Report};
use crate::protection::gate;
use crate::protection::policy::{IncidentActions, Policy, Record, VisitSource, triggers_bans};
use crate::store::{self, Store};
use health::Health;

type Gate = gate::Gate<IdList>;
type GateSnapshot = gate::GateSnapshot<IdList>;
type RuleEvaluator = gate::RuleEvaluator<IdList>;

pub struct ProtectionService {
    pub gate: Arc<Gate>,
    pub verdict_counters: VerdictCounters,
    pub switches: watch::Sender<CacheableBody>,
    bans: watch::Sender<Arc<PublishedBans>>,
    /// Held for microseconds, or for milliseconds by a large batch of bans. The gate never locks it.
    policy: Arc<Mutex<Policy>>,
    settings: watch::Sender<Arc<Protection>>,
    health: Arc<Health>,
    step_requested: Notify,
    save_requested: Notify,
    /// Serializes saves, so that a failed batch is requeued before a later one is written.
    save_lock: tokio::sync::Mutex<()>,
    store: Store,
    state_directory: PathBuf,
}

impl ProtectionService {
    pub fn new(settings: &Settings, store: Store, registry: &Registry) -> anyhow::Result<Self> {
        let policy = Policy::new(clock::now(), settings.protection.policy.clone(), Vec::new(), fastrand::u64(..));
        let (policy, gate) = (Arc::new(Mutex::new(policy)), Arc::<Gate>::default());
        let health = Arc::new(Health::new(policy.clone(), gate.clone()));
        metrics::register_collector(registry, health.clone(), gate.clone())?;
        let protector = Self {
            health,
            verdict_counters: VerdictCounters::new(registry)?,
            gate,
            policy,
            switches: watch::Sender::default(),
            bans: watch::Sender::default(),
            settings: watch::Sender::default(),
            step_requested: Notify::new(),
            save_requested: Notify::new(),
            save_lock: tokio::sync::Mutex::default(),
            store,
            state_directory: settings.state_dir.clone(),
        };
        protector.apply_settings(settings)?;
        protector.publish_changes(protector.lock_policy(), None);
        Ok(protector)
    }

    pub fn restore_state(&self, records: Vec<Record>) {
        self.update_policy(|policy, now| policy.restore_state(now, records));
        self.step_requested.notify_one();
    }

    /// Called under the engine's lock, so it must not block or use the engine.
    pub fn observe_changes(&self, changes: &[Change]) {
        if changes.iter().any(|change| change.event.is_some() || triggers_bans(&change.incident)) {
            self.step_requested.notify_one();
        }
    }

    pub fn record_reports(&self, reports: &[Report]) {
        if reports.iter().all(|report| report.visitor.is_none()) {
            return;
        }
        let (mut policy, now) = (self.lock_policy(), clock::now());
        if policy.get_step_interval(now).is_none_or(|interval_seconds| interval_seconds > 1.0) {
            self.step_requested.notify_one();
        }
        policy.record_reports(now, reports);
    }

    /// Returns the engine input that adds a remedy's `description` to the actions of `incident`.
    pub fn record_remedy(&self, incident: &Incident, description: String, should_notify: bool) -> Input {
        to_engine_input(self.lock_policy().record_remedy(incident, description, should_notify))
    }

    /// On an error, the previous settings remain active.
    pub fn apply_settings(&self, settings: &Settings) -> anyhow::Result<()> {
        let (protection, snapshot) = (&settings.protection, self.gate.load_snapshot());
        let evaluators = evaluators::build_evaluators(settings, &snapshot, &self.state_directory)?;
        // Discovery also reloads the settings, which must not reset the rate limiters or drop access log lines.
        if **self.settings.borrow() == *protection && evaluators::has_same_secrets(&evaluators, &snapshot) {
            return Ok(());
        }
        let followers = protection.logs.iter().map(|log| self.start_follower(log, protection));
        *self.health.followers.lock() = followers.collect::<Result<_, _>>()?;
        let mut policy = self.lock_policy();
        policy.set_rules(clock::now(), protection.policy.clone());
        self.publish_changes(policy, Some(evaluators));
        self.settings.send_replace(Arc::new(protection.clone()));
        self.step_requested.notify_one();
        Ok(())
    }

    fn start_follower(&self, log: &AccessLog, protection: &Protection) -> std::io::Result<LogFollower> {
        let (policy, cache) = (self.policy.clone(), log.cache.clone());
        let reader = LogReader::new(log.clone(), protection.policy.access.clone());
        LogFollower::start(reader, move |visits| {
            policy.lock().record_visits(clock::now(), &cache, VisitSource::Log, visits);
        })
    }

    pub async fn flush_state(&self) {
        let _ = self.save_changes().await;
    }

    /// A change made through the guard is neither published nor stored. Use [`Self::execute_command`] for that.
    pub fn lock_policy(&self) -> MutexGuard<'_, Policy> {
        self.policy.lock()
    }

    /// Adds `entry` to the audit log.
    pub fn record_audit_entry(&self, entry: AuditEntry) {
        self.update_policy(|policy, _| policy.record_audit_entry(entry));
    }

    pub fn get_published_bans(&self) -> Arc<PublishedBans> {
        self.bans.borrow().clone()
    }

    pub fn get_status(&self) -> ProtectionStatus {
        self.health.get_status()
    }

    /// Applies and publishes a manual `command`. Returns its value, and the store's error if it was not persisted.
    pub async fn execute_command<T, E>(
        &self,
        command: impl FnOnce(&mut Policy, Now) -> Result<T, E>,
    ) -> Result<(T, Option<String>), E> {
        let value = self.update_policy(command)?;
        self.step_requested.notify_one();
        Ok((value, self.save_changes().await.err()))
    }

    fn update_policy<T>(&self, update: impl FnOnce(&mut Policy, Now) -> T) -> T {
        let mut policy = self.lock_policy();
        let value = update(&mut policy, clock::now());
        self.publish_changes(policy, None);
        value
    }

    /// Publishes under the policy's lock, which orders the snapshots. `evaluators` replaces the gate's current ones.
    fn publish_changes(&self, mut policy: MutexGuard<'_, Policy>, evaluators: Option<Vec<Arc<RuleEvaluator>>>) {
        self.gate.publish_snapshot(&policy, evaluators);
        self.publish_outputs(&policy);
        if policy.has_unsaved_changes() {
            self.save_requested.notify_one();
        }
        let entries = policy.take_unlogged_entries();
        drop(policy);
        for entry in entries {
            let origin = if entry.automatic { "" } else { " (manual)" };
            tracing::warn!("{} {}{origin}: {}", entry.action, entry.subject, entry.reason);
        }
    }

    async fn save_changes(&self) -> Result<(), String> {
        let _guard = self.save_lock.lock().await;
        while self.lock_policy().has_unsaved_changes() {
            let batch = Arc::new(self.lock_policy().take_unsaved_batch());
            let shared_batch = batch.clone();
            let result = self.store.run_job(move |db| store::protection::save_batch(db, &shared_batch)).await;
            if let Some(error) = self.health.record_output_result("store", result) {
                self.lock_policy().requeue_batch(&batch);
                return Err(error);
            }
        }
        Ok(())
    }
}

pub fn to_engine_input(
    IncidentActions { cache, incident, actions, visitors, should_notify }: IncidentActions,
) -> Input {
    Input::Actions { cache, incident, actions, visitors, should_notify }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::SettingsSources;
    use crate::protection::gate::GateRequest;

    #[tokio::test]
    async fn reload_never_admits_a_request_that_both_settings_reject() {
        let directory = tempfile::tempdir().unwrap();
        let settings = ["integer", "uuid"].map(|format| {
            let path = directory.path().join("settings.toml");
            let text = format!("[[protect.whitelist]]\nname = 'p'\nroute = '/p/{{id}}'\nformat = '{format}'");
            std::fs::write(&path, text).unwrap();
            SettingsSources { file: Some(path), ..SettingsSources::default() }.load().unwrap()
        });
        let protector =
            ProtectionService::new(&settings[0], Store::open(directory.path()).unwrap(), &Registry::new()).unwrap();
        let request = GateRequest { visitor: [203, 0, 113, 9].into(), method: b"GET", uri: b"/p/invalid" };
        let is_rejected =
            || protector.gate.evaluate_request(clock::now(), &protector.gate.load_snapshot(), &request).is_some();
        std::thread::scope(|scope| {
            // Stalls the first reload where it waits for the policy, so that any earlier publication is observed.
            let policy = protector.lock_policy();
            let reloader =
                scope.spawn(|| (1..1000).for_each(|index| protector.apply_settings(&settings[index % 2]).unwrap()));
            std::thread::sleep(std::time::Duration::from_millis(100));
            assert!(is_rejected());
            drop(policy);
            while !reloader.is_finished() {
                assert!(is_rejected());
            }
        });
        assert!(is_rejected());
    }
}
