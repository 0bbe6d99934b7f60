//! The detection engine: a state machine from timestamped inputs to plans and incident changes.
//!
//! It reads no clock, socket, file or random source, so a replay produces the same output as the daemon.

pub mod baseline;
mod cache;
pub mod calendar;
mod classify;
mod detect;
mod diagnose;
mod evidence;
pub mod incidents;
pub mod learning;
mod measure;
mod node;
mod paging_policy;
mod parameters;
mod peers;
mod planner;
mod render;
pub mod series;
pub mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use cache::Cache;
use cachewarden_model::{Change, Culprit, Incident, NodeId, Now, Plan, Reading, Report, Rules, Topology};
use calendar::Calendar;
pub use measure::{Discontinuity, Interval};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// The complete set of caches to monitor. Caches that remain in the set keep their learned state.
    Watch(Vec<CacheSetup>),
    /// Incidents that an earlier run left open.
    Restore(Vec<Incident>),
    Reading(NodeId, Reading),
    Topology(Arc<str>, Topology),
    Reports(Vec<Report>),
    Learn(learning::BaselineCommand),
    /// A user accepts the current level of an incident as the baseline, which ends the incident.
    Accept {
        cache: String,
        incident: String,
        by: String,
        note: String,
    },
    /// The actions taken for an incident. With `should_notify`, the change triggers a notification.
    Actions {
        cache: String,
        incident: String,
        actions: Vec<String>,
        /// The visitors to which access logs and reports attribute the incident.
        visitors: Vec<Culprit>,
        #[serde(rename = "tell")]
        should_notify: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheSetup {
    pub name: Arc<str>,
    pub nodes: Vec<Arc<str>>,
    pub probing: Probing,
}

/// The enabled evidence sources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probing {
    pub capture: bool,
    pub key_sample: bool,
    /// A user is waiting for a key survey, so the incident budget applies.
    pub survey: bool,
}

#[derive(Debug, Default)]
pub struct Output {
    /// For the node that a reading came from.
    pub plan: Plan,
    pub changes: Vec<Change>,
}

pub struct Engine {
    caches: BTreeMap<Arc<str>, Cache>,
    calendar: Calendar,
}

impl Engine {
    pub fn new(rules: Rules) -> Self {
        Self { caches: BTreeMap::new(), calendar: Calendar::new(rules) }
    }

    pub fn step(&mut self, now: Now, input: Input) -> Output {
        let mut output = Output::default();
        match input {
            Input::Watch(setups) => self.set_caches(now, setups, &mut output.changes),
            Input::Restore(incidents) => self.restore(now, incidents, &mut output.changes),
            Input::Reading(node, reading) => {
                if let Some(cache) = self.caches.get_mut(&node.cache) {
                    let evaluation = self.calendar.get_context(&node.cache, now.time);
                    output.plan = cache.process_reading(now, &evaluation, &node.address, reading, &mut output.changes);
                }
            }
            Input::Learn(command) => self.apply_baseline_command(command),
            Input::Actions { cache, incident, actions, visitors, should_notify } => {
                let cache = self.caches.get_mut(cache.as_str());
                output.changes.extend(
                    cache.and_then(|cache| {
                        cache.incidents.set_actions(now, &incident, actions, visitors, should_notify)
                    }),
                );
            }
            Input::Accept { cache, incident, by: accepted_by, note } => {
                let cache = self.caches.get_mut(cache.as_str());
                output.changes.extend(cache.and_then(|cache| cache.accept(now, &incident, &accepted_by, &note)));
            }
            Input::Topology(cache, topology) => {
                if let Some(cache) = self.caches.get_mut(&cache) {
                    cache.set_topology(now.monotonic_seconds, topology);
                }
            }
            Input::Reports(reports) => {
                for batch in reports.chunk_by(|left, right| left.cache == right.cache) {
                    if let Some(cache) = self.caches.get_mut(batch[0].cache.as_str()) {
                        cache.application_reports.add(now.monotonic_seconds, batch);
                    }
                }
            }
        }
        output
    }

    fn set_caches(&mut self, now: Now, setups: Vec<CacheSetup>, changes: &mut Vec<Change>) {
        let mut previous_caches = std::mem::take(&mut self.caches);
        for setup in setups {
            let mut cache = previous_caches.remove(&setup.name).unwrap_or_else(|| Cache::new(&setup.name));
            cache.set_nodes(now, &setup.nodes, setup.probing, changes);
            self.caches.insert(setup.name, cache);
        }
        for (name, mut removed_cache) in previous_caches {
            self.calendar.remove_cache(&name);
            removed_cache.incidents.retain_nodes(now, |_| false, changes);
        }
    }

    fn restore(&mut self, now: Now, incidents: Vec<Incident>, changes: &mut Vec<Change>) {
        for incident in incidents {
            match self.caches.get_mut(incident.cache.as_str()) {
                Some(cache) => cache.restore(now, incident, changes),
                None => Cache::new(&incident.cache).restore(now, incident, changes),
            }
        }
    }

    /// `Err` gives the reason why [`Input::Accept`] would have no effect.
    pub fn check_acceptable(&self, cache: &str, incident: &str) -> Result<(), String> {
        self.caches.get(cache).ok_or("the cache is not monitored")?.check_acceptable(incident)
    }

    /// Whether the first capture of a node still waits for large writes to be ruled out.
    pub fn is_observing(&self, id: &NodeId) -> bool {
        let node = self.caches.get(&id.cache).and_then(|cache| cache.nodes.get(&id.address));
        node.and_then(|node| planner::find_capture_blocker(node, node.get_serving_sample()?))
            == Some(evidence::SkipReason::Observing)
    }

    pub fn is_monitoring(&self, cache: &str) -> bool {
        self.caches.contains_key(cache)
    }

    pub fn list_open_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.caches.values().flat_map(|cache| cache.incidents.list_open_incidents())
    }
}
