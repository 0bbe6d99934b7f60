//! Inputs for baselines and periods, and the views and saved state of the baselines.

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::Engine;
use super::baseline::{Baseline, FluctuationComponents, Observation, ObservationClass};
use super::calendar::Calendar;
use super::detect::DetectorState;
use super::evidence::{KeyCount, LargeWriteHistory, MemoryPeaks, Usage};
use super::node::Node;
use cachewarden_model::{DeclaredPeriods, NodeId, Prefix, Role, Rules, Signal, Time};

/// A node's learned state, persisted while the node is not monitored or the daemon is stopped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LearnedState {
    role: Option<Role>,
    baselines: Vec<(Signal, Baseline)>,
    prefixes: Vec<(Prefix, Usage)>,
    #[serde(rename = "holding")]
    key_count: KeyCount,
    large_writes: LargeWriteHistory,
    detector: Box<DetectorState>,
    memory_peaks: Box<MemoryPeaks>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BaselineCommand {
    /// The settings have been reloaded.
    Rules(Rules),
    /// All the periods that have been started and ended through the API.
    Declared(DeclaredPeriods),
    /// The saved state, if any, of a newly monitored node.
    #[serde(rename = "Recall")]
    Restore(NodeId, Option<LearnedState>),
    /// The result of [`learn_from_history`] for a signal.
    Seed(NodeId, Signal, Box<Baseline>),
}

/// A node's current baselines and their components.
#[derive(Serialize, Deserialize)]
pub struct NodeBaselines {
    pub cache: String,
    pub node: String,
    pub period: Option<String>,
    pub signals: Vec<SignalBaseline>,
}

#[derive(Serialize, Deserialize)]
pub struct SignalBaseline {
    pub name: Signal,
    pub value: Option<f64>,
    pub usual: Option<f64>,
    pub fluctuation: Option<f64>,
    #[serde(rename = "grounds")]
    pub components: Option<FluctuationComponents>,
    pub days: usize,
    pub watch: f64,
    pub alert: f64,
    pub harm: Option<f64>,
}

/// Learns a baseline from `points` as if they were live. It takes milliseconds, so it runs outside the engine.
pub fn learn_from_history(mut calendar: Calendar, cache: &str, signal: Signal, points: &[(Time, f64)]) -> Baseline {
    let (mut baseline, min_fluctuation) = (Baseline::default(), |usual| signal.get_min_fluctuation(usual));
    for &(time, value) in points {
        let evaluation = calendar.get_context(cache, time);
        let estimate = baseline.compute_estimate(&evaluation, Some(value), min_fluctuation);
        let is_paging = signal
            .get_harm_floor()
            .and(estimate)
            .is_some_and(|estimate| estimate.compute_multiple(value) > evaluation.get_limits(signal).alert);
        baseline.learn(
            &evaluation,
            Observation::exact(value, if is_paging { ObservationClass::Harmful } else { ObservationClass::Harmless }),
            min_fluctuation,
        );
    }
    baseline
}

impl Engine {
    pub(super) fn apply_baseline_command(&mut self, command: BaselineCommand) {
        match command {
            BaselineCommand::Rules(rules) => self.calendar.set_rules(rules),
            BaselineCommand::Declared(declared) => self.calendar.set_declared_periods(declared),
            BaselineCommand::Restore(id, learned) => {
                let Some(node) = self.node_mut(&id) else { return };
                node.is_restored = true;
                let Some(LearnedState { role, baselines, prefixes, key_count, large_writes, detector, memory_peaks }) =
                    learned
                else {
                    return;
                };
                node.detector.restore_state(*detector);
                node.large_writes.restore(large_writes);
                node.memory_trend.earlier_peaks = *memory_peaks;
                (node.signals.role, node.stored_key_count) = (role, key_count);
                baselines.into_iter().for_each(|(signal, baseline)| node.signals[signal].baseline = baseline);
                node.store.profile.restore_baseline(prefixes);
            }
            BaselineCommand::Seed(id, signal, history) => {
                if let Some(node) = self.node_mut(&id) {
                    node.signals.seed(signal, *history);
                }
            }
        }
    }

    fn node_mut(&mut self, id: &NodeId) -> Option<&mut Node> {
        Some(self.caches.get_mut(&id.cache)?.nodes.get_mut(&id.address)?)
    }

    pub fn calendar(&self) -> &Calendar {
        &self.calendar
    }

    fn filter_node_ids(&self, predicate: impl Fn(&Node) -> bool) -> Vec<NodeId> {
        let nodes = self.caches.iter().flat_map(|(name, cache)| cache.nodes.iter().map(move |node| (name, node)));
        let matching_nodes = nodes.filter(|(_, (_, node))| predicate(node));
        matching_nodes.map(|(cache, (address, _))| NodeId { cache: cache.clone(), address: address.clone() }).collect()
    }

    pub fn list_node_ids(&self) -> Vec<NodeId> {
        self.filter_node_ids(|_| true)
    }

    /// The nodes that have not yet received a [`BaselineCommand::Restore`].
    pub fn list_nodes_to_restore(&self) -> Vec<NodeId> {
        self.filter_node_ids(|node| !node.is_restored)
    }

    pub fn list_nodes_to_save(&self) -> Vec<NodeId> {
        self.filter_node_ids(|node| {
            node.is_restored && (node.signals.is_due_for_saving() || node.large_writes.needs_saving)
        })
    }

    /// Copies a node's learned state and marks it as saved. `None` until the node is restored, since its few seconds of
    /// data would overwrite weeks of stored data.
    pub fn export_learned_state(&mut self, id: &NodeId) -> Option<LearnedState> {
        let node = self.node_mut(id).filter(|node| node.is_restored)?;
        let prefixes = node.store.profile.usual.prefixes.clone().into_iter().collect();
        let key_count = node.last.as_ref().map_or(node.stored_key_count, |(_, sample)| sample.into());
        node.large_writes.needs_saving = false;
        let large_writes = node.large_writes.history;
        Some(LearnedState {
            role: node.signals.role,
            baselines: node.signals.save(),
            prefixes,
            key_count,
            large_writes,
            detector: Box::new(node.detector.save_state()),
            memory_peaks: Box::new(node.memory_trend.earlier_peaks),
        })
    }

    pub fn describe_baselines(&mut self, id: &NodeId, time: Time) -> Option<NodeBaselines> {
        let signals = &self.caches.get(&id.cache)?.nodes.get(&id.address)?.signals;
        let evaluation = self.calendar.get_context(&id.cache, time);
        let describe_signal = |&signal: &Signal| {
            let (state, limits) = (&signals[signal], evaluation.get_limits(signal));
            SignalBaseline {
                name: signal,
                value: state.value,
                usual: state.get_usual(),
                fluctuation: state.estimate.map(|estimate| estimate.fluctuation),
                components: state.baseline.get_components(|usual| signal.get_min_fluctuation(usual)),
                days: state.baseline.count_complete_days(),
                watch: limits.watch,
                alert: limits.alert,
                harm: signal.get_harm_floor().map(|_| limits.harm),
            }
        };
        Some(NodeBaselines {
            cache: id.cache.to_string(),
            node: id.address.to_string(),
            period: evaluation.get_period_name().map(str::to_owned),
            signals: Signal::VARIANTS
                .iter()
                .filter(|signal| !signals[**signal].baseline.is_empty())
                .map(describe_signal)
                .collect(),
        })
    }
}
