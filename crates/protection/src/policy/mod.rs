//! The protection policy. Its inputs are visits, incidents and commands, and its outputs are bans, rule states and
//! switches.

mod actions;
mod attribution;
mod automatic_bans;
mod ban_groups;
mod bans;
mod clock_step;
mod enforced;
mod expiry_map;
mod forwarding;
mod journal;
mod load;
mod mitigations;
mod rates;
mod reports;
mod routes;
mod undo;
mod visitors;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cachewarden_model::protection::{
    Access, AuditEntry, Ban, Condition, IpNetwork, ManualOverride, ManualSwitch, MeasureStatus, MitigationKind,
    MitigationRule, MitigationState, Mode, PolicyRules, Switch, Visit,
};
use cachewarden_model::{ClockStepDetector, Incident, Now, Signal, text};

pub use actions::IncidentActions;
pub use automatic_bans::{VisitSource, triggers_bans};
pub use ban_groups::{BanGroup, get_ban_sort_key};
pub use bans::describe_network;
pub use enforced::EnforcedBans;
pub use journal::{Record, RecordKey, UnsavedBatch};
pub use undo::UndoTarget;

use automatic_bans::{AutomaticBans, BanContext};
use bans::BanList;
use journal::Journal;

const MAX_BAN_COUNT: usize = 500_000;
/// Small enough to be written well within the store's timeout.
const MAX_SAVE_BATCH_SIZE: usize = 20_000;
const MAX_MANUAL_SWITCHES: usize = 1000;

/// The external state that one [`Policy::step`] evaluates.
#[derive(Default)]
pub struct PolicyInput {
    pub incidents: Vec<Incident>,
    /// The maximum over the cache's nodes, for each of [`Policy::list_watched_signals`] that has a value.
    pub signal_maxima: BTreeMap<(Arc<str>, Signal), f64>,
    /// The hosts' load per core.
    pub load: Option<f64>,
    /// The requests blocked since the last step, by banned visitor.
    pub blocked_counts: BTreeMap<IpNetwork, u32>,
    /// The requests matched since the last step, rejected or not, by rule name.
    pub match_counts: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Policy {
    pub host_loads: load::HostLoads,
    rules: PolicyRules,
    bans: BanList,
    automatic_bans: AutomaticBans,
    rule_states: BTreeMap<String, mitigations::RuleState>,
    manual_switches: BTreeMap<String, ManualSwitch>,
    /// The key prefixes to which a penetration is attributed, by cache.
    attributed_prefixes: BTreeMap<String, Vec<String>>,
    action_reports: actions::ActionReports,
    journal: Journal,
    undo_log: undo::UndoLog,
    last_step_seconds: Option<f64>,
    clock_step_detector: ClockStepDetector,
    has_suspected_attack: bool,
}

impl Policy {
    pub fn new(now: Now, rules: PolicyRules, records: Vec<Record>, seed: u64) -> Self {
        let mut policy = Self { automatic_bans: AutomaticBans::new(seed), rules, ..Self::default() };
        policy.restore_state(now, records);
        policy
    }

    /// Merges the `records` of an earlier run. Unsaved changes of this run take precedence.
    pub fn restore_state(&mut self, now: Now, records: Vec<Record>) {
        self.apply_clock_step(now);
        for record in records.into_iter().filter(|record| !self.journal.dirty_keys.contains(&record.key())) {
            match record {
                Record::Ban(ban) => self.bans.restore(ban),
                Record::BanHistory(address, history) => drop(self.automatic_bans.histories.insert(address, history)),
                Record::Switch(switch) => drop(self.manual_switches.insert(switch.name.clone(), switch)),
                Record::MitigationRule(name, state) => {
                    drop(self.rule_states.insert(name, mitigations::RuleState::from_persisted(state)))
                }
            }
        }
        self.remove_expired(now);
        self.set_rules(now, self.rules.clone());
    }

    pub fn set_rules(&mut self, now: Now, rules: PolicyRules) {
        self.apply_clock_step(now);
        let removed_states =
            self.rule_states.extract_if(.., |name, _| rules.mitigations.iter().all(|rule| rule.name != *name));
        self.journal.dirty_keys.extend(removed_states.map(|(name, _)| RecordKey::MitigationRule(name)));
        for rule in &rules.mitigations {
            self.rule_states.entry(rule.name.clone()).or_default();
        }
        self.rules = rules;
        self.apply_ban_rules(now);
    }

    fn apply_ban_rules(&mut self, now: Now) {
        self.automatic_bans.apply_rules(&mut BanContext {
            now,
            rules: &self.rules,
            bans: &mut self.bans,
            journal: &mut self.journal,
        });
    }

    pub fn record_visits(&mut self, now: Now, cache: &Arc<str>, source: VisitSource, visits: &[Visit]) {
        self.automatic_bans.record_visits(now, cache, source, visits);
    }

    /// Advances the bans and rule states to `now`, and returns the action lists that changed.
    pub fn step(&mut self, now: Now, input: &PolicyInput) -> Vec<IncidentActions> {
        // Capped, because no condition was observed while the policy was idle.
        let elapsed_seconds = (now.monotonic_seconds
            - self.last_step_seconds.replace(now.monotonic_seconds).unwrap_or(now.monotonic_seconds))
        .min(5.0);
        self.apply_clock_step(now);
        self.remove_expired(now);
        self.attributed_prefixes = reports::get_attributed_prefixes(&input.incidents);
        let mut context = BanContext { now, rules: &self.rules, bans: &mut self.bans, journal: &mut self.journal };
        self.automatic_bans.step(&mut context, input);
        for rule in &self.rules.mitigations {
            let state = self.rule_states.entry(rule.name.clone()).or_default();
            state.step(now, elapsed_seconds, (rule, self.rules.mode), input, &mut self.journal);
        }
        self.has_suspected_attack =
            input.incidents.iter().any(|incident| automatic_bans::is_suspected_attack(now, incident));
        self.collect_incident_actions(now, &input.incidents)
    }

    fn remove_expired(&mut self, now: Now) {
        self.bans.remove_expired(now, &mut self.journal);
        for (name, _) in self.manual_switches.extract_if(.., |_, switch| switch.expires_at <= now.time) {
            self.journal.record_automatic_action(now, "unset", &name, "expired");
            self.journal.dirty_keys.insert(RecordKey::Switch(name));
        }
    }

    /// The seconds until the next step is due, or `None` while the policy is idle.
    pub fn get_step_interval(&self, now: Now) -> Option<f64> {
        if self.has_suspected_attack && self.automatic_bans.has_visitors() {
            return Some(0.25);
        }
        if !self.automatic_bans.is_idle() || !self.rules.mitigations.iter().all(MitigationRule::is_permanent) {
            return Some(1.0);
        }
        let override_expiries =
            self.rule_states.values().filter_map(|state| Some(state.persisted.manual_override?.until));
        let switches = self.manual_switches.values().map(|switch| switch.expires_at);
        // The wall clock may step, so even a distant expiry is checked periodically.
        let next_expiry = override_expiries.chain(switches).chain(self.bans.next_expiry).min()?;
        Some(next_expiry.seconds_since(now.time).clamp(1.0, 5.0))
    }

    /// The signals that the rules' conditions refer to.
    pub fn list_watched_signals(&self) -> Vec<(Arc<str>, Signal)> {
        let conditions = self
            .rules
            .mitigations
            .iter()
            .flat_map(|rule| rule.conditions.iter().map(move |condition| (rule, condition)));
        let to_signal = |(rule, condition): (&MitigationRule, &Condition)| match condition {
            Condition::Above(signal, _) => Some((rule.cache.clone(), *signal)),
            _ => None,
        };
        conditions.filter_map(to_signal).collect()
    }

    /// Atomic: on an error, none of `bans` is added.
    pub fn add_bans(&mut self, now: Now, bans: Vec<Ban>) -> Result<(), String> {
        self.apply_clock_step(now);
        for address in bans.iter().map(|ban| ban.address) {
            let min_prefix_length = enforced::get_min_prefix_length(address);
            if address.0.prefix_len() < min_prefix_length {
                return Err(format!("{address} is too wide to ban; the widest is /{min_prefix_length}"));
            }
            if self.rules.access.exempt.covers(address) {
                return Err(format!("{address} cannot be banned: it is loopback, a trusted proxy or in never_ban"));
            }
        }
        if self.bans.by_address.len()
            + bans.iter().filter(|ban| !self.bans.by_address.contains_key(&ban.address)).count()
            > MAX_BAN_COUNT
        {
            return Err(format!("the ban list is limited to {} entries", text::format_number(MAX_BAN_COUNT as f64)));
        }
        self.bans.add_manual_bans(now, bans, &mut self.journal);
        Ok(())
    }

    /// Returns the wider ban that still covers `address`, if any.
    pub fn remove_ban(&mut self, now: Now, address: IpNetwork, reason: &str) -> Result<Option<IpNetwork>, String> {
        self.remove_bans(now, &[address], reason).remove(0)
    }

    /// Returns a result for each of `addresses`: the wider ban that covers it after all removals, if any.
    pub fn remove_bans(
        &mut self,
        now: Now,
        addresses: &[IpNetwork],
        reason: &str,
    ) -> Vec<Result<Option<IpNetwork>, String>> {
        self.apply_clock_step(now);
        let removed_bans: Vec<_> =
            addresses.iter().filter_map(|address| self.bans.remove(*address, &mut self.journal)).collect();
        for (subject, _) in bans::list_audit_subjects(&removed_bans) {
            self.journal.record_manual_action(now, "unban", subject, reason);
        }
        let removed_addresses: BTreeSet<_> = removed_bans.iter().map(|ban| ban.address).collect();
        for address in &removed_addresses {
            self.automatic_bans.exempt_address(now, *address, &mut self.journal);
        }
        let to_result = |address: &IpNetwork| match (
            removed_addresses.contains(address),
            self.bans.enforced.find_covering_ban(*address),
        ) {
            (true, covering_ban) => Ok(covering_ban),
            (false, None) => Err(format!("{address} is not banned")),
            (false, Some(covering_ban)) => {
                Err(format!("{address} has no ban of its own, but lies in the banned range {covering_ban}"))
            }
        };
        addresses.iter().map(to_result).collect()
    }

    pub fn set_switch(&mut self, now: Now, switch: ManualSwitch) -> Result<(), String> {
        self.apply_clock_step(now);
        if self.manual_switches.len() >= MAX_MANUAL_SWITCHES && !self.manual_switches.contains_key(&switch.name) {
            return Err(format!("at most {MAX_MANUAL_SWITCHES} switches can be set manually"));
        }
        let duration = text::format_duration(switch.expires_at.seconds_since(now.time).round());
        self.journal.record_manual_action(
            now,
            "set",
            format!("{} = {} for {duration}", switch.name, switch.value),
            &switch.reason,
        );
        self.journal.dirty_keys.insert(RecordKey::Switch(switch.name.clone()));
        self.manual_switches.insert(switch.name.clone(), switch);
        Ok(())
    }

    pub fn unset_switch(&mut self, now: Now, name: &str, reason: &str) -> Result<(), String> {
        self.manual_switches.remove(name).ok_or_else(|| format!("no switch named `{name}` has a manual value"))?;
        self.journal.record_manual_action(now, "unset", name, reason);
        self.journal.dirty_keys.insert(RecordKey::Switch(name.to_owned()));
        Ok(())
    }

    /// With `None`, the rule's conditions determine its state again.
    pub fn set_manual_override(
        &mut self,
        now: Now,
        name: &str,
        manual_override: Option<ManualOverride>,
        reason: &str,
    ) -> Result<(), String> {
        self.apply_clock_step(now);
        let state = self.rule_states.get_mut(name).ok_or_else(|| format!("no measure is named `{name}`"))?;
        state.persisted.manual_override = manual_override;
        match manual_override {
            Some(ManualOverride { enforced, until }) => {
                let subject = format!("{name} for {}", text::format_duration(until.seconds_since(now.time).round()));
                self.journal.record_manual_action(now, if enforced { "enforce" } else { "suspend" }, subject, reason);
            }
            None => self.journal.record_manual_action(now, "resume", name, reason),
        }
        self.journal.dirty_keys.insert(RecordKey::MitigationRule(name.to_owned()));
        Ok(())
    }

    pub fn mode(&self) -> Mode {
        self.rules.mode
    }

    pub fn list_bans(&self) -> impl ExactSizeIterator<Item = &Arc<Ban>> {
        self.bans.by_address.values()
    }

    pub fn list_ban_groups(&self) -> Vec<BanGroup> {
        self.bans.groups.list_groups()
    }

    /// The bans that contain `network` or lie in it.
    pub fn list_overlapping_bans(&self, network: IpNetwork) -> Vec<Arc<Ban>> {
        self.bans.list_overlapping_bans(network).cloned().collect()
    }

    pub fn get_ban(&self, address: IpNetwork) -> Option<&Arc<Ban>> {
        self.bans.by_address.get(&address)
    }

    /// The bans on the culprits of `incident`, including manual ones.
    pub fn list_incident_bans(&self, incident: &str) -> Vec<Arc<Ban>> {
        let culprits = self.automatic_bans.list_culprits(incident).into_iter();
        culprits.filter_map(|(address, _)| self.get_ban(address).cloned()).collect()
    }

    pub fn get_manual_switch(&self, name: &str) -> Option<&ManualSwitch> {
        self.manual_switches.get(name)
    }

    pub fn count_automatic_bans(&self) -> usize {
        self.automatic_bans.count_active_bans()
    }

    pub fn enforced_bans(&self) -> &Arc<EnforcedBans> {
        &self.bans.enforced
    }

    fn list_mitigations(&self) -> impl Iterator<Item = (&MitigationRule, &mitigations::RuleState)> {
        self.rules.mitigations.iter().filter_map(|rule| Some((rule, self.rule_states.get(&rule.name)?)))
    }

    pub fn access(&self) -> &Arc<Access> {
        &self.rules.access
    }

    /// The share of the requests matching `rule` that the gate rejects, from 0 to 1.
    pub fn get_reject_ratio(&self, rule: &MitigationRule) -> f64 {
        self.rule_states.get(&rule.name).map_or(0.0, |state| state.get_reject_ratio(rule, self.rules.mode))
    }

    pub fn list_rule_statuses(&self) -> Vec<MeasureStatus> {
        let to_status = |(rule, state): (&MitigationRule, &mitigations::RuleState)| MeasureStatus {
            name: rule.name.clone(),
            kind: <&str>::from(&rule.kind).to_owned(),
            state: state.get_state(rule, self.rules.mode),
            cache: Some(rule.cache.to_string()).filter(|cache| !cache.is_empty()),
            effect: rule.effect.clone(),
            reason: state.format_reason(rule, self.rules.mode),
            override_expires_at: state.persisted.manual_override.map(|manual_override| manual_override.until),
        };
        self.list_mitigations().map(to_status).collect()
    }

    /// Sorted by name. A manual value overrides a rule's value, which overrides the default.
    pub fn list_switches(&self) -> Vec<Switch> {
        let mut switches = BTreeMap::new();
        let mut insert_switch = |name: &String, value: &serde_json::Value, set_by: &str, expires_at, reason| {
            let switch = Switch { name: name.clone(), value: value.clone(), set_by: set_by.into(), expires_at, reason };
            switches.insert(name.clone(), switch);
        };
        self.rules
            .switch_defaults
            .iter()
            .for_each(|(name, value)| insert_switch(name, value, "default", None, String::new()));
        for (rule, state) in self.list_mitigations() {
            if let (MitigationKind::Switch(value), MitigationState::Enforced) =
                (&rule.kind, state.get_state(rule, self.rules.mode))
            {
                insert_switch(&rule.name, value, "rule", None, state.format_reason(rule, self.rules.mode));
            }
        }
        for ManualSwitch { name, value, expires_at, reason } in self.manual_switches.values() {
            insert_switch(name, value, "hand", Some(*expires_at), reason.clone());
        }
        switches.into_values().collect()
    }

    pub fn record_audit_entry(&mut self, entry: AuditEntry) {
        self.journal.record_audit_entry(entry);
    }

    pub fn take_unlogged_entries(&mut self) -> Vec<AuditEntry> {
        std::mem::take(&mut self.journal.unlogged_entries)
    }

    pub fn has_unsaved_changes(&self) -> bool {
        !self.journal.dirty_keys.is_empty() || !self.journal.audit_entries.is_empty()
    }

    /// Takes up to `MAX_SAVE_BATCH_SIZE` records, and all unsaved audit entries.
    pub fn take_unsaved_batch(&mut self) -> UnsavedBatch {
        let dirty_keys: Vec<_> =
            std::iter::from_fn(|| self.journal.dirty_keys.pop_first()).take(MAX_SAVE_BATCH_SIZE).collect();
        let get_record = |key: &RecordKey| match key {
            RecordKey::Ban(address) => self.bans.by_address.get(address).cloned().map(Record::Ban),
            RecordKey::BanHistory(address) => {
                self.automatic_bans.histories.get(address).map(|history| Record::BanHistory(*address, history.clone()))
            }
            RecordKey::Switch(name) => self.manual_switches.get(name).cloned().map(Record::Switch),
            RecordKey::MitigationRule(name) => {
                self.rule_states.get(name).map(|state| Record::MitigationRule(name.clone(), state.persisted.clone()))
            }
        };
        let records = dirty_keys.into_iter().map(|key| (key.clone(), get_record(&key))).collect();
        UnsavedBatch { records, audit_entries: std::mem::take(&mut self.journal.audit_entries).into() }
    }

    /// Marks `batch` as unsaved again after a failed write.
    pub fn requeue_batch(&mut self, batch: &UnsavedBatch) {
        self.journal.requeue_batch(batch);
    }
}
