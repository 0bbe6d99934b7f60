//! One cache: its nodes, its application reports and its incidents.

use std::collections::BTreeMap;
use std::sync::Arc;

use cachewarden_model::{Change, Incident, Kind, Now, Plan, Reading, Role, Sample, Signal, Topology};

use crate::calendar::EvaluationContext;
use crate::classify::{CacheCauses, TotalCause, classify_misses};
use crate::evidence::ApplicationReports;
use crate::incidents::{Finding, IncidentTracker};
use crate::node::{Node, Promotion};
use crate::paging_policy::{PagingPolicy, assess_cause};
use crate::peers::Peers;
use crate::{Probing, diagnose, planner, render};

pub struct Cache {
    pub nodes: BTreeMap<Arc<str>, Box<Node>>,
    pub peers: Peers,
    pub application_reports: ApplicationReports,
    causes: CacheCauses,
    policy: PagingPolicy,
    pub incidents: IncidentTracker,
}

impl Cache {
    pub fn new(name: &str) -> Self {
        Self {
            nodes: BTreeMap::new(),
            peers: Peers::default(),
            application_reports: ApplicationReports::default(),
            causes: CacheCauses::default(),
            policy: PagingPolicy::default(),
            incidents: IncidentTracker::new(name),
        }
    }

    pub fn set_nodes(&mut self, now: Now, addresses: &[Arc<str>], probing: Probing, changes: &mut Vec<Change>) {
        let mut previous_nodes = std::mem::take(&mut self.nodes);
        for address in addresses {
            let mut node = previous_nodes.remove(address).unwrap_or_default();
            node.probing = probing;
            self.nodes.insert(address.clone(), node);
        }
        self.causes.retain_nodes(|address| self.nodes.contains_key(address));
        self.incidents.retain_nodes(now, |address| self.nodes.contains_key(address), changes);
    }

    pub fn set_topology(&mut self, now_seconds: f64, topology: Topology) {
        for (address, slot_count) in &topology.slot_counts {
            if let Some(node) = self.nodes.get_mut(address) {
                node.losses.set_slot_count(now_seconds, *slot_count);
            }
        }
        self.peers.set_topology(now_seconds, topology);
    }

    pub fn restore(&mut self, now: Now, incident: Incident, changes: &mut Vec<Change>) {
        self.incidents.restore(now, incident);
        self.incidents.retain_nodes(now, |address| self.nodes.contains_key(address), changes);
    }

    /// `Err` gives the reason why the incident `id` has no level that could become the baseline.
    pub fn check_acceptable(&self, id: &str) -> Result<(), String> {
        let incident = self
            .incidents
            .list_open_incidents()
            .find(|incident| incident.id == id)
            .ok_or("the incident is not open")?;
        let mut nodes = incident.nodes.iter().filter_map(|address| self.nodes.get(address.as_str()));
        if nodes.any(|node| node.get_serving_sample().is_none()) {
            return Err("a node of this incident is unresponsive, so there is no level to accept".into());
        }
        match diagnose::is_relative_to_baseline(incident) {
            true => Ok(()),
            false => Err(format!(
                "this `{}` is a fixed limit and not a deviation from a baseline: fix it, or silence the incident",
                incident.kind.name()
            )),
        }
    }

    pub fn accept(&mut self, now: Now, id: &str, accepted_by: &str, note: &str) -> Option<Change> {
        self.check_acceptable(id).ok()?;
        let (change, signals) = self.incidents.accept(now, id, accepted_by, note)?;
        for address in &change.incident.nodes {
            if let Some(node) = self.nodes.get_mut(address.as_str()) {
                node.accept_levels(&signals);
            }
        }
        self.application_reports.accept_levels(&signals);
        Some(change)
    }

    /// A promoted replica receives the primary's traffic, so it inherits the baselines of the node that it replaces.
    fn handle_promotion(&mut self, now: Now, address: &str, sample: &Sample) {
        let was_replica = |node: &Node| {
            node.last
                .as_ref()
                .is_some_and(|(_, last)| last.role == Role::Replica && last.run_id_hash == sample.run_id_hash)
        };
        if sample.role != Role::Primary || !self.nodes.get(address).is_some_and(|node| was_replica(node)) {
            return;
        }
        let mut other_nodes = self.nodes.iter_mut().filter(|(other, _)| ***other != *address);
        let old_primary = other_nodes.find(|(_, node)| {
            node.primary_replication_id.is_some() && node.primary_replication_id == sample.previous_replication_id
        });
        let (replaced, baselines) =
            old_primary.map(|(address, node)| (address.clone(), node.transfer_baselines())).unzip();
        if let Some(node) = self.nodes.get_mut(address) {
            node.promote(Promotion { promoted_at: now.monotonic_seconds, replaced }, baselines.unwrap_or_default());
        }
    }

    /// Reports cover a whole cache, so they replace INFO's reads on one node, and only if no node's INFO has any.
    fn should_use_reported_reads(&self, address: &Arc<str>, sample: &Sample) -> bool {
        let mut other_samples = self.nodes.iter().filter_map(|(other_address, node)| {
            let other_sample = node.get_serving_sample().filter(|sample| sample.role != Role::Sentinel)?;
            (other_address != address).then_some((other_address, other_sample))
        });
        !sample.has_read_counts()
            && sample.role != Role::Sentinel
            && other_samples
                .all(|(other_address, other_sample)| other_address > address && !other_sample.has_read_counts())
    }

    /// Runs every stage for `reading`: measurement, detection, classification, diagnosis, paging policy, learning,
    /// planning and incident tracking.
    pub fn process_reading(
        &mut self,
        now: Now,
        evaluation: &EvaluationContext,
        address: &Arc<str>,
        reading: Reading,
        changes: &mut Vec<Change>,
    ) -> Plan {
        let mut reported_reads = None;
        if let Reading::Poll(poll) = &reading {
            self.handle_promotion(now, address, &poll.sample);
            if self.should_use_reported_reads(address, &poll.sample) {
                reported_reads = self.application_reports.take_read_totals(now.monotonic_seconds);
            }
        }
        self.peers.update_totals(now.monotonic_seconds, &self.nodes);
        let Some(node) = self.nodes.get_mut(address) else { return Plan::default() };
        node.paged_kinds = self.incidents.list_paged_kinds(address);
        node.reported_reads = reported_reads;
        node.observe(now, evaluation, reading, &self.application_reports, &self.peers);
        let causes = classify_misses(now.monotonic_seconds, evaluation, node, &self.application_reports);
        let to_finding = |total: Arc<TotalCause>| {
            let (severity, persistence) = assess_cause(&total.cause, evaluation)?;
            Some(Finding {
                persistence,
                ..render::render_cause(now.monotonic_seconds, &total, severity, &node.signals, evaluation)
            })
        };
        let miss_findings =
            self.causes.update(now.monotonic_seconds, address, causes).into_iter().filter_map(to_finding).collect();
        let mut assessment =
            diagnose::assess(now, evaluation, address, node, &self.application_reports, &self.peers, miss_findings);
        // After a daemon restart, the role of a node that is still down may be unknown, but its incident's severity is
        // not.
        if let Some(severity) = self.incidents.get_paged_severity(Kind::Down, address).filter(|_| node.last.is_none()) {
            assessment.findings.iter_mut().for_each(|finding| finding.severity = finding.severity.min(severity));
        }
        self.policy.apply(now.monotonic_seconds, address, evaluation, &mut assessment.findings);
        assessment.adopted = node.learn(now, evaluation, &assessment, &self.incidents.get_paging_signals(address));
        self.application_reports.learn(
            now.monotonic_seconds,
            node.is_frozen(now.monotonic_seconds, &assessment) || assessment.is_signal_frozen(Signal::NullRatio),
        );
        self.application_reports.accept_levels(&assessment.adopted);
        let plan = planner::create_plan(now, evaluation, node, &assessment);
        self.incidents.update(
            now,
            address,
            assessment,
            |signal| node.signals.create_trace(signal, evaluation),
            changes,
        );
        plan
    }
}
