//! Decides which findings page. A cause is listed at `watch` immediately, and pages once it persists or recurs.

use std::collections::BTreeMap;
use std::sync::Arc;

use cachewarden_model::{Kind, Limits, Severity, Signal};

use crate::calendar::EvaluationContext;
use crate::classify::{Cause, Confidence, Explanation};
use crate::incidents::Finding;
use crate::measure::EventLog;
use crate::parameters::classification::DOMINANT_SHARE;
use crate::parameters::paging::*;
use crate::parameters::recurrence::OUTAGES;

/// How long a finding must last before it pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Persistence {
    /// It is an event or a forecast.
    Immediate,
    /// The configured duration, and at least `min_seconds`.
    Duration { min_seconds: f64 },
    /// A node has not served for `seconds` from `since` on. Short outages page when they recur.
    Outage { since: f64, seconds: f64 },
    /// A named cause of misses. While it is not confirmed, its time counts but it does not page.
    Cause { duration_seconds: f64, is_confirmed: bool },
    /// Misses with no certain cause, at `rate` per second, page when their sum reaches `budget`.
    Budget { duration_seconds: f64, rate: f64, budget: f64, leak_rate: f64 },
}

/// The severity that `cause` has if it lasts, and how long that is. `None` if it is too small to list.
pub fn assess_cause(cause: &Cause, evaluation: &EvaluationContext) -> Option<(Severity, Persistence)> {
    // Prefixes that match a rule are evaluated separately, with its limits. All others are evaluated together.
    let mut rule_rates: BTreeMap<usize, (Limits, f64)> = BTreeMap::new();
    for (prefix, rate) in &cause.prefixes {
        if let Some((index, rule)) = evaluation.find_prefix_rule(prefix) {
            rule_rates.entry(index).or_insert_with(|| (evaluation.get_prefix_limits(rule), 0.0)).1 += rate;
        }
    }
    let remaining_rate = cause.extra_rate - rule_rates.values().map(|(_, rate)| rate).sum::<f64>();
    let cache_limits = evaluation.get_limits(Signal::MissRatio);
    let groups = rule_rates.into_values().chain([(cache_limits, remaining_rate)]);
    let assessed =
        groups.filter_map(|(limits, rate)| Some((get_severity(cause, limits, cache_limits, rate)?, limits, rate)));
    let (severity, limits, rate) = assessed.max_by_key(|(severity, _, rate)| (*severity, *rate as u64))?;
    let duration_seconds = limits.duration_seconds;
    let persistence = match cause.confidence {
        Confidence::Inconclusive => {
            let usual_budget = BUDGET_USUAL_DURATIONS * cause.level.get_usual_miss_rate();
            let budget = duration_seconds * (BUDGET_HARM_DURATIONS * limits.harm).max(usual_budget);
            Persistence::Budget {
                duration_seconds,
                rate,
                budget,
                leak_rate: budget / (BUDGET_HARM_DURATIONS * duration_seconds).max(1.0),
            }
        }
        confidence => Persistence::Cause { duration_seconds, is_confirmed: confidence == Confidence::Confirmed },
    };
    Some((severity, persistence))
}

/// For `rate` of `cause`'s extra reads. A silenced prefix has an infinite `limits.harm`, and is listed by
/// `cache_limits`.
fn get_severity(cause: &Cause, limits: Limits, cache_limits: Limits, rate: f64) -> Option<Severity> {
    let (level, share) = (&cause.level, rate / cause.extra_rate);
    let (multiple, min_rate) = (cause.multiple * share, cause.min_extra_rate * share);
    let usual_hit_ratio = 1.0 - level.estimate.usual;
    let is_halved = usual_hit_ratio >= MIN_HALVED_HIT_RATIO
        && 1.0 - level.get_ratio() < 0.5 * usual_hit_ratio
        && rate >= (1.0 - DOMINANT_SHARE) * level.extra_rate
        // A job that does this every night has widened the fluctuation for its hour.
        && level.get_multiple() >= crate::calendar::DEFAULT_LIMITS.watch;
    let has_harm = |harm: f64| rate >= harm && min_rate >= LISTED_HARM_SHARE * harm;
    // Unless applications report them, unfilled misses may be existence checks.
    let is_unattributed = matches!(cause.explanation, Explanation::InferredPenetration { is_reported: false });
    let is_certain = cause.confidence != Confidence::Inconclusive && !is_unattributed;
    let is_large = is_certain || rate >= MIN_SURGE_SHARE * level.get_usual_miss_rate();
    let exceeds_threshold = (multiple > limits.alert && has_harm(limits.harm) && is_large)
        || (is_halved && has_harm(HALVED_HARM_SHARE * limits.harm));
    if exceeds_threshold && !matches!(cause.explanation, Explanation::Harmless(_)) {
        let is_critical = rate >= (CRITICAL_READ_SHARE * level.read_rate).max(CRITICAL_HARM_FACTOR * limits.harm);
        return Some(if is_critical { Severity::Critical } else { Severity::Warning });
    }
    let is_listed = multiple >= limits.watch && has_harm(LISTED_HARM_SHARE * limits.harm.min(cache_limits.harm));
    is_listed.then_some(Severity::Watch)
}

#[derive(Default)]
struct Timer {
    updated_at: f64,
    seconds: f64,
    /// Extra database reads, for [`Persistence::Budget`].
    read_count: f64,
    outages: EventLog,
}

/// The timers of one cache: by kind and node, and by kind alone for causes of misses.
#[derive(Default)]
pub struct PagingPolicy {
    timers: BTreeMap<(Kind, Option<Arc<str>>), Timer>,
    pruned_at: f64,
}

impl PagingPolicy {
    /// Lowers to `watch` each of `findings` that has not reached its minimum duration.
    pub fn apply(
        &mut self,
        now_seconds: f64,
        address: &Arc<str>,
        evaluation: &EvaluationContext,
        findings: &mut [Finding],
    ) {
        if now_seconds - self.pruned_at > OUTAGES.window_seconds {
            self.timers.retain(|_, timer| now_seconds - timer.updated_at <= OUTAGES.window_seconds);
            self.pruned_at = now_seconds;
        }
        for finding in findings.iter_mut().filter(|finding| !finding.is_harmless) {
            finding.sustained_severity = finding.severity;
            if !finding.severity.is_paging() && !matches!(finding.persistence, Persistence::Cause { .. }) {
                continue;
            }
            let key = (finding.kind, (!finding.is_cache_wide()).then(|| address.clone()));
            let timer = self.timers.entry(key).or_insert_with(|| Timer { updated_at: now_seconds, ..Timer::default() });
            let duration_seconds =
                evaluation.get_limits(finding.primary_signal.unwrap_or(Signal::RoundTrip)).duration_seconds;
            if !timer.advance(now_seconds, finding, duration_seconds) && finding.recurrence.is_none() {
                finding.severity = Severity::Watch;
            }
        }
    }
}

impl Timer {
    /// Returns whether `finding` has lasted long enough. `duration_seconds` applies unless it has its own.
    fn advance(&mut self, now_seconds: f64, finding: &mut Finding, duration_seconds: f64) -> bool {
        let elapsed = now_seconds - std::mem::replace(&mut self.updated_at, now_seconds);
        let (step, gap) = if elapsed <= MAX_GAP_SECONDS { (elapsed, 0.0) } else { (0.0, elapsed) };
        self.seconds = (self.seconds - LEAK_RATE * gap).max(0.0);
        let mut add_time = |max_seconds: f64| {
            self.seconds = (self.seconds + step).min(max_seconds.max(self.seconds));
            self.seconds
        };
        match finding.persistence {
            Persistence::Immediate => true,
            Persistence::Duration { min_seconds } => {
                let required_seconds = duration_seconds.max(min_seconds);
                add_time(required_seconds + MAX_GAP_SECONDS) >= required_seconds
            }
            // Time under the alert threshold counts for at most half of the duration.
            Persistence::Cause { duration_seconds, .. } if !finding.severity.is_paging() => {
                add_time(0.5 * duration_seconds);
                false
            }
            Persistence::Cause { duration_seconds, is_confirmed } => {
                add_time(duration_seconds + MAX_GAP_SECONDS) >= duration_seconds && is_confirmed
            }
            Persistence::Budget { duration_seconds, rate, budget, leak_rate } => {
                let seconds = add_time(MAX_SURGE_DURATIONS * duration_seconds);
                self.read_count = ((self.read_count - leak_rate * gap).max(0.0) + rate * step).min(budget);
                seconds >= MAX_SURGE_DURATIONS * duration_seconds
                    || (seconds >= MIN_SURGE_DURATIONS * duration_seconds && self.read_count >= budget)
            }
            Persistence::Outage { since, seconds } => {
                self.outages.add_event(since, seconds, 0.5, f64::max);
                finding.recurrence = finding.recurrence.or(self.outages.find_recurrence(OUTAGES));
                self.seconds = seconds.min(duration_seconds);
                seconds >= duration_seconds
            }
        }
    }
}
