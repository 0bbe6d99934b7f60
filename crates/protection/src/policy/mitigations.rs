//! The state machine that activates and deactivates a mitigation rule.
//!
//! An effective rule ends its own incident, so it also stays active while its match rate is far above its baseline.

use cachewarden_model::protection::{Condition, ManualOverride, MitigationRule, MitigationState, Mode};
use cachewarden_model::{Incident, Kind, Now, Time, text};
use serde::{Deserialize, Serialize};

use super::PolicyInput;
use super::journal::{Journal, RecordKey};

/// A threshold must be exceeded for this long, so that one slow command activates nothing.
const CONFIRMATION_SECONDS: f64 = 3.0;
const RATE_TIME_CONSTANT_SECONDS: f64 = 2.0;
const BASELINE_WINDOW_SECONDS: f64 = 300.0;
/// A reactivation within this time means that the rule ended too early, and doubles its hold duration.
const REACTIVATION_WINDOW_SECONDS: f64 = 300.0;
const MAX_REACTIVATIONS: u8 = 5;
/// The shed ratio increases quickly and decreases slowly. It stays below 1, so that a recovery is observable.
const SHED_INCREASE_PER_SECOND: f64 = 0.1;
const SHED_DECREASE_PER_SECOND: f64 = 0.02;
const INITIAL_SHED_RATIO: f64 = 0.1;
const MAX_SHED_RATIO: f64 = 0.9;

/// The part of a rule's state that persists across restarts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PersistedRuleState {
    /// The condition that activated the rule, while it is enforced or proposed.
    pub cause: Option<String>,
    #[serde(rename = "overruled")]
    pub manual_override: Option<ManualOverride>,
    #[serde(rename = "lifted_at")]
    deactivated_at: Option<Time>,
    #[serde(rename = "relapses")]
    reactivation_count: u8,
    /// Matching requests per second outside incidents.
    #[serde(rename = "usual")]
    baseline_rate: f64,
}

impl PersistedRuleState {
    pub fn shift_timestamps(&mut self, step_seconds: f64) {
        let expiry = self.manual_override.iter_mut().map(|manual_override| &mut manual_override.until);
        expiry.chain(&mut self.deactivated_at).for_each(|time| *time = time.add_seconds(step_seconds));
    }
}

#[derive(Default)]
pub struct RuleState {
    pub persisted: PersistedRuleState,
    exceeded_since: Option<f64>,
    inactive_seconds: f64,
    learned_seconds: f64,
    match_rate: f64,
    peak_match_rate: f64,
    shed_ratio: f64,
}

impl RuleState {
    pub fn from_persisted(persisted: PersistedRuleState) -> Self {
        Self { persisted, ..Self::default() }
    }

    pub fn get_state(&self, rule: &MitigationRule, mode: Mode) -> MitigationState {
        match self.persisted {
            PersistedRuleState { manual_override: Some(ManualOverride { enforced: true, .. }), .. } => {
                MitigationState::Enforced
            }
            PersistedRuleState { manual_override: Some(_), .. } => MitigationState::Suspended,
            _ if rule.is_permanent() => MitigationState::Enforced,
            PersistedRuleState { cause: None, .. } => MitigationState::Ready,
            _ if mode == Mode::Enforce => MitigationState::Enforced,
            _ => MitigationState::Proposed,
        }
    }

    /// The share of the matching requests that the gate rejects.
    pub fn get_reject_ratio(&self, rule: &MitigationRule, mode: Mode) -> f64 {
        match self.get_state(rule, mode) {
            MitigationState::Enforced if rule.kind.is_shed() => self.shed_ratio,
            MitigationState::Enforced => 1.0,
            _ => 0.0,
        }
    }

    pub fn step(
        &mut self,
        now: Now,
        elapsed_seconds: f64,
        (rule, mode): (&MitigationRule, Mode),
        input: &PolicyInput,
        journal: &mut Journal,
    ) {
        let mut record_transition = |action, reason: &str| {
            journal.record_automatic_action(now, action, &rule.name, reason);
            journal.dirty_keys.insert(RecordKey::MitigationRule(rule.name.clone()));
        };
        if self.persisted.manual_override.take_if(|manual_override| manual_override.until <= now.time).is_some() {
            record_transition("resume", "the manual override expired");
        }
        if rule.is_permanent()
            || self.persisted.manual_override.is_some_and(|manual_override| !manual_override.enforced)
        {
            (self.persisted.cause, self.shed_ratio) = (None, 0.0);
            return;
        }
        let match_rate =
            input.match_counts.get(&rule.name).map_or(0.0, |count| *count as f64) / elapsed_seconds.max(1e-3);
        self.match_rate +=
            (match_rate - self.match_rate) * (1.0 - (-elapsed_seconds / RATE_TIME_CONSTANT_SECONDS).exp());
        let cause = self.find_cause(now, rule, input);
        if self.persisted.cause.is_some() {
            if self.update_hold_timer(elapsed_seconds, rule, cause.is_some()) {
                (self.persisted.cause, self.persisted.deactivated_at) = (None, Some(now.time));
                record_transition("lift", "its conditions are false and its match rate is back to the baseline");
            }
        } else if let Some(cause) = cause {
            let action = if mode == Mode::Enforce { "enforce" } else { "propose" };
            record_transition(action, &format!("{cause}: {}", rule.effect));
            self.activate(now, cause);
        } else if self.exceeded_since.is_none()
            && !input.incidents.iter().any(|incident| is_affected_by(incident, rule))
        {
            self.learned_seconds = (self.learned_seconds + elapsed_seconds).min(BASELINE_WINDOW_SECONDS);
            self.persisted.baseline_rate +=
                (match_rate - self.persisted.baseline_rate) * elapsed_seconds / self.learned_seconds.max(1e-3);
        }
    }

    fn find_cause(&mut self, now: Now, rule: &MitigationRule, input: &PolicyInput) -> Option<String> {
        let exceeded_condition = rule.conditions.iter().find(|condition| match **condition {
            Condition::Above(signal, threshold) => {
                input.signal_maxima.get(&(rule.cache.clone(), signal)) > Some(&threshold)
            }
            Condition::Load(threshold) => input.load > Some(threshold),
            Condition::Always | Condition::Incident(_) => false,
        });
        self.exceeded_since = exceeded_condition.map(|_| self.exceeded_since.unwrap_or(now.monotonic_seconds));
        let is_confirmed = self.persisted.cause.is_some()
            || self.exceeded_since.is_some_and(|since| now.monotonic_seconds - since >= CONFIRMATION_SECONDS);
        let is_trigger = |incident: &&Incident| {
            let matches_any_kind =
                rule.conditions.contains(&Condition::Incident(None)) && is_affected_by(incident, rule);
            let matches_kind =
                rule.conditions.contains(&Condition::Incident(Some(incident.kind))) && incident.cache == *rule.cache;
            incident.severity.is_paging() && (matches_any_kind || matches_kind)
        };
        let incident = input.incidents.iter().find(is_trigger).map(Incident::format_headline);
        incident.or_else(|| exceeded_condition.filter(|_| is_confirmed).map(Condition::to_string))
    }

    fn activate(&mut self, now: Now, cause: String) {
        let PersistedRuleState { deactivated_at, reactivation_count, .. } = self.persisted;
        let is_reactivation =
            deactivated_at.is_some_and(|deactivated| now.time.seconds_since(deactivated) < REACTIVATION_WINDOW_SECONDS);
        self.persisted.reactivation_count =
            if is_reactivation { (reactivation_count + 1).min(MAX_REACTIVATIONS) } else { 0 };
        (self.persisted.cause, self.inactive_seconds, self.peak_match_rate, self.shed_ratio) =
            (Some(cause), 0.0, 0.0, INITIAL_SHED_RATIO);
    }

    /// Also adjusts the shed ratio. Returns whether the rule can be deactivated.
    fn update_hold_timer(&mut self, elapsed_seconds: f64, rule: &MitigationRule, has_cause: bool) -> bool {
        self.peak_match_rate = self.peak_match_rate.max(self.match_rate);
        let is_shedding_rule = rule.kind.is_shed();
        let is_match_rate_elevated = !is_shedding_rule
            && self.match_rate > (2.0 * self.persisted.baseline_rate + 2.0).max(0.1 * self.peak_match_rate);
        self.inactive_seconds =
            if has_cause || is_match_rate_elevated { 0.0 } else { self.inactive_seconds + elapsed_seconds };
        let has_hold_elapsed = self.inactive_seconds
            >= rule.hold_duration.as_secs_f64() * 2f64.powi(self.persisted.reactivation_count.into());
        if has_cause {
            self.shed_ratio = (self.shed_ratio + SHED_INCREASE_PER_SECOND * elapsed_seconds).min(MAX_SHED_RATIO);
        } else if has_hold_elapsed {
            self.shed_ratio = (self.shed_ratio - SHED_DECREASE_PER_SECOND * elapsed_seconds).max(0.0);
        }
        has_hold_elapsed && !has_cause && (!is_shedding_rule || self.shed_ratio <= 0.0)
    }

    pub fn format_reason(&self, rule: &MitigationRule, mode: Mode) -> String {
        let conditions: Vec<String> = rule.conditions.iter().map(Condition::to_string).collect();
        match &self.persisted {
            PersistedRuleState { manual_override: Some(_), .. } => "manual override".to_owned(),
            PersistedRuleState { cause: Some(cause), .. } => match self.get_reject_ratio(rule, mode) {
                ratio if ratio > 0.0 && ratio < 1.0 => format!("{cause}; shedding {}", text::format_percent(ratio)),
                _ => cause.clone(),
            },
            _ if rule.is_permanent() => Condition::Always.to_string(),
            _ => format!("activates on {}", text::format_list(&conditions, "or")),
        }
    }
}

/// A forecast does not count, since it has no impact yet.
pub fn is_affected_by(incident: &Incident, rule: &MitigationRule) -> bool {
    incident.cache == *rule.cache && incident.kind != Kind::ExpiryForecast
}
