//! Builds each incident's action list. Only the first batch of actions triggers a notification.

use std::collections::{BTreeMap, BTreeSet};

use cachewarden_model::protection::{Ban, IpNetwork, MitigationState};
use cachewarden_model::{Culprit, CulpritType, Incident, Now, text};

use self::NotificationState::{BatchingSince, Sent, Unsent};
use super::{Policy, mitigations, triggers_bans};

/// Actions within this time of the first share one notification.
const BATCHING_SECONDS: f64 = 1.5;
const MAX_LISTED_ADDRESSES: usize = 3;

/// The current list of the actions taken for one incident.
#[derive(Debug)]
pub struct IncidentActions {
    pub cache: String,
    pub incident: String,
    pub actions: Vec<String>,
    /// The visitors to which the incident is attributed.
    pub visitors: Vec<Culprit>,
    pub should_notify: bool,
}

/// The state of the one update that reports actions taken after the page.
#[derive(Clone, Copy)]
enum NotificationState {
    Unsent,
    /// Monotonic seconds at the first such action.
    BatchingSince(f64),
    Sent,
}

/// Each map is keyed by the id of an open incident.
#[derive(Default)]
pub struct ActionReports {
    notifications: BTreeMap<String, NotificationState>,
    /// The denominator of visitors' shares. The current `extra_reads` excludes those who are already banned.
    max_extra_reads: BTreeMap<String, f64>,
    remedy_descriptions: BTreeMap<String, String>,
}

impl Policy {
    /// Merges a remedy's `description` into the action list, so that neither it nor the policy's actions are
    /// overwritten.
    pub fn record_remedy(&mut self, incident: &Incident, description: String, should_notify: bool) -> IncidentActions {
        self.action_reports.remedy_descriptions.insert(incident.id.clone(), description);
        self.build_incident_actions(incident, self.describe_actions(incident), should_notify)
    }

    fn build_incident_actions(
        &self,
        incident: &Incident,
        actions: Vec<String>,
        should_notify: bool,
    ) -> IncidentActions {
        let (cache, visitors) = (incident.cache.clone(), self.list_visitor_culprits(incident));
        IncidentActions { cache, incident: incident.id.clone(), actions, visitors, should_notify }
    }

    pub(super) fn collect_incident_actions(&mut self, now: Now, incidents: &[Incident]) -> Vec<IncidentActions> {
        let is_open = |id: &String| incidents.iter().any(|incident| incident.id == *id);
        self.action_reports.notifications.retain(|id, _| is_open(id));
        self.action_reports.max_extra_reads.retain(|id, _| is_open(id));
        self.action_reports.remedy_descriptions.retain(|id, _| is_open(id));
        incidents.iter().filter_map(|incident| self.update_actions(now, incident)).collect()
    }

    fn update_actions(&mut self, now: Now, incident: &Incident) -> Option<IncidentActions> {
        let is_paging = incident.severity.is_paging();
        // A ban lowers the miss rate, so `exceeds_threshold` may be false again while the ban is active.
        if !is_paging && !triggers_bans(incident) && !self.action_reports.notifications.contains_key(&incident.id) {
            return None;
        }
        let max_extra_reads = self.action_reports.max_extra_reads.entry(incident.id.clone()).or_default();
        *max_extra_reads = max_extra_reads.max(incident.extra_reads.unwrap_or(0.0));
        let actions = self.describe_actions(incident);
        if actions.is_empty() {
            return None;
        }
        let has_new_actions = actions != incident.actions;
        // An incident that is first seen paging with actions was restored after a restart.
        let initial_state = if is_paging && !incident.actions.is_empty() { Sent } else { Unsent };
        let state = self.action_reports.notifications.entry(incident.id.clone()).or_insert(initial_state);
        let should_notify = match *state {
            Unsent if is_paging && has_new_actions => {
                *state = BatchingSince(now.monotonic_seconds);
                return None;
            }
            BatchingSince(start) if now.monotonic_seconds - start < BATCHING_SECONDS => return None,
            BatchingSince(_) => {
                *state = Sent;
                true
            }
            // Only receivers of `watch` incidents get this event. The others get the actions with the page.
            Unsent => incident.actions.is_empty(),
            Sent => false,
        };
        let has_new_shares =
            || self.list_visitor_culprits(incident).iter().any(|visitor| !incident.culprits.contains(visitor));
        (has_new_actions || has_new_shares()).then(|| self.build_incident_actions(incident, actions, should_notify))
    }

    /// The visitors that were selected for a ban, each with its share of the incident's extra reads.
    fn list_visitor_culprits(&self, incident: &Incident) -> Vec<Culprit> {
        let culprits = self.automatic_bans.list_culprits(&incident.id).into_iter();
        let excess_rates: Vec<_> =
            culprits.map(|(address, history)| (address, f64::from(history.excess_rate))).collect();
        let extra_reads = self.action_reports.max_extra_reads.get(&incident.id).copied().or(incident.extra_reads);
        let total_rate = excess_rates
            .iter()
            .map(|(_, excess_rate)| excess_rate)
            .sum::<f64>()
            .max(extra_reads.unwrap_or(0.0))
            .max(1.0);
        excess_rates
            .into_iter()
            .take(MAX_LISTED_ADDRESSES)
            .map(|(address, excess_rate)| {
                Culprit::new(CulpritType::Visitor, address.to_string(), excess_rate / total_rate)
            })
            .collect()
    }

    fn describe_actions(&self, incident: &Incident) -> Vec<String> {
        let mitigations = self
            .list_mitigations()
            .filter(|(rule, _)| !rule.is_permanent() && mitigations::is_affected_by(incident, rule));
        let mitigations = mitigations.filter_map(|(rule, state)| {
            let suffix = format!(": {}.", rule.effect);
            // An inactive rule is listed only to replace an earlier action that is no longer true.
            let is_listed = incident.actions.iter().any(|action| action.ends_with(&suffix));
            let label = match state.get_state(rule, self.rules.mode) {
                MitigationState::Enforced => "Enforced",
                MitigationState::Proposed => "Proposed",
                MitigationState::Suspended if is_listed => "Suspended",
                MitigationState::Ready if is_listed => "No longer active",
                MitigationState::Ready | MitigationState::Suspended => return None,
            };
            Some(format!("{label}{suffix}"))
        });
        let skipped_culprits = self.automatic_bans.describe_skipped_culprits(&incident.id, &self.bans);
        let remedy = self.action_reports.remedy_descriptions.get(&incident.id).cloned();
        self.describe_culprit_bans(incident).chain(skipped_culprits).chain(mitigations).chain(remedy).collect()
    }

    /// A sentence each for the enforced, the proposed and the manually removed bans on the culprits of `incident`.
    fn describe_culprit_bans(&self, incident: &Incident) -> impl Iterator<Item = String> {
        let (mut bans, mut exempt_addresses) = (Vec::new(), Vec::new());
        let mut banned_networks = BTreeSet::new();
        for (address, history) in self.automatic_bans.list_culprits(&incident.id) {
            match self.bans.find_effective_ban(address) {
                // One range may cover several culprits.
                Some(ban) => bans.extend(banned_networks.insert(ban.address).then_some(ban)),
                None => exempt_addresses.extend(history.is_exempt.then_some(address)),
            }
        }
        let (enforced, proposed): (Vec<_>, Vec<_>) = bans.into_iter().partition(|ban| ban.enforced);
        let removed = (!exempt_addresses.is_empty())
            .then(|| format!("Ban removed manually: {}.", format_addresses(&exempt_addresses)));
        [describe_bans(&enforced), describe_bans(&proposed), removed].into_iter().flatten()
    }
}

fn format_addresses(addresses: &[IpNetwork]) -> String {
    let mut names: Vec<String> = addresses.iter().take(MAX_LISTED_ADDRESSES).map(IpNetwork::to_string).collect();
    if addresses.len() > MAX_LISTED_ADDRESSES {
        names.push(format!("{} more", text::format_number((addresses.len() - MAX_LISTED_ADDRESSES) as f64)));
    }
    text::format_list(&names, "and")
}

/// `bans` are either all enforced or all proposed.
fn describe_bans(bans: &[&Ban]) -> Option<String> {
    let verb = if bans.first()?.enforced { "Banned" } else { "Proposed: ban" };
    let addresses = format_addresses(&bans.iter().map(|ban| ban.address).collect::<Vec<_>>());
    let durations = bans.iter().map(|ban| ban.expires_at.seconds_since(ban.since));
    let (min_duration, max_duration) = (durations.clone().fold(f64::MAX, f64::min), durations.fold(0.0, f64::max));
    let up_to = if min_duration < max_duration { "up to " } else { "" };
    Some(format!("{verb} {addresses} for {up_to}{}.", text::format_duration(max_duration)))
}
