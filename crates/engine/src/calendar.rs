//! Resolves the active periods and the effective thresholds for a cache at a given time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use strum::{EnumCount, VariantArray};

use cachewarden_model::{
    DeclaredPeriods, Limits, LocalTime, Period, PrefixRule, Rules, Signal, Threshold, Time, Zone, matches_pattern,
};

use crate::parameters::paging::DEFAULT_DURATION_SECONDS;

/// The default multiples outside periods, and for a period that sets none.
pub const DEFAULT_LIMITS: Limits =
    Limits { watch: 3.0, alert: 5.0, harm: f64::INFINITY, duration_seconds: DEFAULT_DURATION_SECONDS };
pub const PERIOD_LIMITS: Limits = Limits { watch: 10.0, alert: 50.0, ..DEFAULT_LIMITS };
/// A period that starts within this many seconds is upcoming.
const LOOKAHEAD_SECONDS: f64 = 86_400.0;

#[derive(Clone, Default)]
pub struct Calendar {
    rules: Rules,
    declared: DeclaredPeriods,
    /// No period starts or ends within this range, so each cache's resolved rules are cached for it.
    valid_range: Range<Time>,
    resolved_rules: BTreeMap<Box<str>, Arc<ResolvedRules>>,
}

/// An active or future occurrence of a period.
pub struct Occurrence<'a> {
    pub period: &'a Period,
    pub span: Range<Time>,
    /// Declared through the API instead of the settings.
    pub is_declared: bool,
}

struct ResolvedRules {
    limits: [Limits; Signal::COUNT],
    prefix_rules: Vec<PrefixRule>,
    /// The name of an active period.
    period: Option<String>,
    /// The active or next occurrence of each of the cache's periods.
    spans: Vec<Range<Time>>,
}

impl Calendar {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn set_rules(&mut self, rules: Rules) {
        (self.rules, self.valid_range) = (rules, Range::default());
    }

    pub fn set_declared_periods(&mut self, declared: DeclaredPeriods) {
        (self.declared, self.valid_range) = (declared, Range::default());
    }

    pub(super) fn remove_cache(&mut self, cache: &str) {
        self.resolved_rules.remove(cache);
    }

    pub fn zone(&self) -> &Zone {
        &self.rules.zone
    }

    pub fn declared(&self) -> &DeclaredPeriods {
        &self.declared
    }

    /// The occurrence of each period that is active at `time`, or else its next one.
    pub fn list_occurrences(&self, time: Time) -> impl Iterator<Item = Occurrence<'_>> {
        let configured_periods = self.rules.periods.iter().map(|period| (period, false));
        let periods = configured_periods.chain(self.declared.periods.iter().map(|period| (period, true)));
        periods.filter_map(move |(period, is_declared)| {
            let was_ended = |span: &Range<Time>| {
                !is_declared
                    && self.declared.ended.iter().any(|(name, start)| *name == period.name && *start == span.start)
            };
            let span = period.list_occurrences(self.zone(), time).find(|span| !was_ended(span))?;
            Some(Occurrence { period, span, is_declared })
        })
    }

    pub fn get_context(&mut self, cache: &str, time: Time) -> EvaluationContext {
        if !self.valid_range.contains(&time) {
            let boundaries =
                self.list_occurrences(time).flat_map(|occurrence| [occurrence.span.start, occurrence.span.end]);
            self.valid_range =
                time..boundaries.filter(|boundary| *boundary > time).min().unwrap_or(Time::from_millis(i64::MAX));
            self.resolved_rules.clear();
        }
        let resolved_rules = self.resolved_rules.get(cache).cloned().unwrap_or_else(|| {
            let resolved_rules = Arc::new(self.resolve_rules(cache, time));
            self.resolved_rules.insert(cache.into(), resolved_rules.clone());
            resolved_rules
        });
        self.create_context(time, resolved_rules)
    }

    /// As [`Self::get_context`], without its cache.
    pub fn compute_context(&self, cache: &str, time: Time) -> EvaluationContext {
        self.create_context(time, Arc::new(self.resolve_rules(cache, time)))
    }

    fn create_context(&self, time: Time, resolved_rules: Arc<ResolvedRules>) -> EvaluationContext {
        EvaluationContext { time, local: self.zone().to_local_time(time), zone: self.zone().clone(), resolved_rules }
    }

    fn resolve_rules(&self, cache: &str, time: Time) -> ResolvedRules {
        let applies_to_cache = |caches: &[String]| caches.is_empty() || caches.iter().any(|name| name == cache);
        let occurrences: Vec<_> =
            self.list_occurrences(time).filter(|occurrence| applies_to_cache(&occurrence.period.caches)).collect();
        let active_periods: Vec<_> = occurrences
            .iter()
            .filter(|occurrence| occurrence.span.start <= time)
            .map(|occurrence| occurrence.period)
            .collect();
        let mut thresholds: Vec<_> =
            self.rules.thresholds.iter().filter(|rule| applies_to_cache(&rule.caches)).collect();
        // More specific rules sort last, and so take precedence.
        thresholds.sort_by_key(|rule| (!rule.caches.is_empty(), !rule.signals.is_empty()));
        ResolvedRules {
            limits: std::array::from_fn(|index| compute_limits(Signal::VARIANTS[index], &thresholds, &active_periods)),
            prefix_rules: self.rules.prefixes.iter().filter(|rule| applies_to_cache(&rule.caches)).cloned().collect(),
            period: active_periods.first().map(|period| period.name.clone()),
            spans: occurrences.into_iter().map(|occurrence| occurrence.span).collect(),
        }
    }
}

/// Among overlapping periods, the one with the highest alert multiple applies.
fn compute_limits(signal: Signal, thresholds: &[&Threshold], periods: &[&Period]) -> Limits {
    let apply_thresholds = |limits: Limits, period: Option<&str>| {
        let applies = |rule: &&&Threshold| {
            rule.period.as_deref() == period && (rule.signals.is_empty() || rule.signals.contains(&signal))
        };
        let apply_threshold = |limits: Limits, rule: &&Threshold| Limits {
            harm: rule.harm.unwrap_or(limits.harm),
            duration_seconds: rule.duration_seconds.unwrap_or(limits.duration_seconds),
            ..rule.multiples.apply_to(limits)
        };
        thresholds.iter().filter(applies).fold(limits, apply_threshold)
    };
    let default_limits = apply_thresholds(
        Limits { harm: signal.get_harm_floor().unwrap_or(DEFAULT_LIMITS.harm), ..DEFAULT_LIMITS },
        None,
    );
    let period_limits = Limits {
        watch: default_limits.watch.max(PERIOD_LIMITS.watch),
        alert: default_limits.alert.max(PERIOD_LIMITS.alert),
        ..default_limits
    };
    let limits_by_period =
        periods.iter().map(|period| apply_thresholds(period.multiples.apply_to(period_limits), Some(&period.name)));
    limits_by_period.max_by(|left, right| left.alert.total_cmp(&right.alert)).unwrap_or(default_limits)
}

/// The time and the effective rules for one cache.
pub struct EvaluationContext {
    pub time: Time,
    pub local: LocalTime,
    pub zone: Zone,
    resolved_rules: Arc<ResolvedRules>,
}

impl EvaluationContext {
    pub fn get_limits(&self, signal: Signal) -> Limits {
        self.resolved_rules.limits[signal as usize]
    }

    /// The first rule that matches `prefix`, and its index.
    pub fn find_prefix_rule(&self, prefix: &str) -> Option<(usize, &PrefixRule)> {
        self.resolved_rules
            .prefix_rules
            .iter()
            .enumerate()
            .find(|(_, rule)| matches_pattern(rule.pattern.as_bytes(), prefix.as_bytes()))
    }

    /// The limits for the misses under `rule`. Its multiples do not lower those of a period.
    pub fn get_prefix_limits(&self, rule: &PrefixRule) -> Limits {
        let cache_limits = self.get_limits(Signal::MissRatio);
        let limits = rule.multiples.apply_to(cache_limits);
        let floor = if self.get_period_name().is_some() { cache_limits } else { limits };
        Limits {
            watch: limits.watch.max(floor.watch),
            alert: limits.alert.max(floor.alert),
            harm: if rule.is_silenced { f64::INFINITY } else { rule.harm.unwrap_or(limits.harm) },
            duration_seconds: rule.duration_seconds.unwrap_or(limits.duration_seconds),
        }
    }

    /// The lowest limits for misses, of the cache and of any prefix.
    pub fn get_min_miss_limits(&self) -> Limits {
        let prefix_limits = self.resolved_rules.prefix_rules.iter().map(|rule| self.get_prefix_limits(rule));
        prefix_limits.fold(self.get_limits(Signal::MissRatio), |min, limits| Limits {
            watch: min.watch.min(limits.watch),
            alert: min.alert.min(limits.alert),
            harm: min.harm.min(limits.harm),
            duration_seconds: min.duration_seconds.min(limits.duration_seconds),
        })
    }

    pub fn list_prefix_rules(&self) -> &[PrefixRule] {
        &self.resolved_rules.prefix_rules
    }

    /// The name of the active period.
    pub fn get_period_name(&self) -> Option<&str> {
        self.resolved_rules.period.as_deref()
    }

    /// The latest end of the periods that are active or start within a day.
    pub fn find_upcoming_period_end(&self) -> Option<Time> {
        let upcoming =
            self.resolved_rules.spans.iter().filter(|span| span.start.seconds_since(self.time) <= LOOKAHEAD_SECONDS);
        upcoming.map(|span| span.end).max()
    }
}

#[cfg(test)]
mod tests;
