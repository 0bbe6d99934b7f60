//! The sentences of a [`SizingReport`].

use cachewarden_model::text::{format_approximate, format_bytes, format_duration, format_list, round_significant};

use crate::estimator::Estimator;
use crate::observations::Observations;
use crate::report::{CurvePoint, ReportOptions, SizingReport, SkipReason, find_crossing};

/// A key count this far above its mean indicates that the cache is still filling.
const FILLING_KEY_MULTIPLE: f64 = 1.1;
const MIN_READ_SHARE: f64 = 0.8;

/// Three significant digits from 10%, since the estimates differ by less than a percentage point.
pub fn format_ratio(ratio: f64) -> String {
    match ratio * 100.0 {
        ..0.005 => "0%".to_owned(),
        percent => format!("{}%", round_significant(percent, if percent < 10.0 { 2 } else { 3 })),
    }
}

pub fn describe_skip_reason(skip_reason: &SkipReason) -> String {
    let reason = match skip_reason {
        SkipReason::NotPrimary => "the node is not a primary".to_owned(),
        SkipReason::NoIdleTimes(policy) => format!("under {policy} the server keeps no time of last access"),
        SkipReason::OtherPolicy(policy) => format!("the node evicts by {policy}, and only LRU is modelled"),
        SkipReason::Refused(commands) => format!("the server refuses {commands}"),
        SkipReason::IncompleteInfo => "INFO lacks the hit, memory or key counts".to_owned(),
        SkipReason::Small(min_bytes) => format!(
            "the daemon does not probe a node that has no maxmemory and uses under {}; `cachewarden size` does",
            format_bytes(*min_bytes)
        ),
        SkipReason::Paused => "the node is idle or in an incident, or its key sample is off".to_owned(),
    };
    format!("No curve: {reason}.")
}

pub fn describe_short_run(observed_seconds: f64, needed_seconds: f64) -> String {
    format!(
        "No curve yet: {} of observation is too short, and it needs at least {}.",
        format_duration(observed_seconds),
        format_duration(needed_seconds)
    )
}

fn describe_state(state_bytes: f64) -> String {
    format!(
        "About {} is in queues, sessions, locks or counters, which cannot be rebuilt. A lower maxmemory would evict them or refuse writes, so move them to another server first.",
        format_bytes(state_bytes)
    )
}

/// `unmodelled_policy` is the present policy, if it must change first.
fn describe_lower_limit(min_bytes: f64, miss_ratio: &str, unmodelled_policy: Option<&str>) -> String {
    let effect = format!("maxmemory of {} would keep misses near the present {miss_ratio}", format_bytes(min_bytes));
    match unmodelled_policy {
        None => format!("A {effect}."),
        Some(name) if name.starts_with("allkeys-") => format!("With allkeys-lru, a {effect}."),
        Some(name) => format!(
            "If every key can be rebuilt, allkeys-lru with a {effect}. Change the policy first: under {name}, that limit can refuse writes."
        ),
    }
}

fn format_target(hit_ratio: f64) -> String {
    format!("A hit ratio of {}%", round_significant(100.0 * hit_ratio, 6))
}

/// For a node that holds keys that cannot be rebuilt.
pub fn describe_reached_target(hit_ratio: f64, present_bytes: f64) -> String {
    format!(
        "{} is reached at the present {}. Less would evict keys that cannot be rebuilt.",
        format_target(hit_ratio),
        format_bytes(present_bytes)
    )
}

pub fn describe_curve(report: &SizingReport, observations: &Observations, estimator: &Estimator) -> String {
    let (present, miss_ratio) = (format_bytes(estimator.present_bytes), format_ratio(estimator.miss_ratio));
    if let Some(working_set) = report.working_set {
        let conclusion = match (estimator.state_bytes, report.min_memory_bytes) {
            (Some(state_bytes), _) => describe_state(state_bytes),
            (None, Some(min_bytes)) if min_bytes < 0.95 * estimator.present_bytes => {
                describe_lower_limit(min_bytes, &miss_ratio, observations.find_unmodelled_policy())
            }
            (None, _) => format!("With less memory, misses could rise above the present {miss_ratio}."),
        };
        return format!(
            "The node uses {present} and does not evict. Its working set is {}, accessed within {}. {conclusion}",
            format_bytes(working_set.bytes),
            format_duration(working_set.window_seconds)
        );
    }
    let describe_point = |point: CurvePoint| {
        let extra_reads = (point.miss_ratio - estimator.miss_ratio) * estimator.read_rate;
        let effect = match format_ratio(point.miss_ratio) {
            new_ratio if new_ratio == miss_ratio => format!("stay at {miss_ratio}"),
            new_ratio => format!(
                "go from {miss_ratio} to {new_ratio}: about {} {} database reads a second",
                format_approximate(extra_reads.abs()),
                if extra_reads > 0.0 { "more" } else { "fewer" }
            ),
        };
        let caveat = if point.is_extrapolated { " (extrapolated)" } else { "" };
        format!("At {} in place of {present}, misses {effect}{caveat}.", format_bytes(point.memory_bytes))
    };
    let estimate_at = |factor: f64| estimator.estimate_point(factor * estimator.present_bytes);
    let points = [[0.5, 0.75].into_iter().find_map(estimate_at), estimate_at(2.0)];
    points.into_iter().flatten().map(describe_point).collect::<Vec<_>>().join(" ")
}

pub fn describe_target(curve: &[CurvePoint], hit_ratio: f64) -> String {
    let subject = format_target(hit_ratio);
    let find_bytes = |get_miss_ratio| find_crossing(curve, 1.0 - hit_ratio, get_miss_ratio);
    match (find_bytes(|point| point.miss_ratio), curve.first(), curve.last()) {
        (Some((bytes, _)), Some(first), _) if bytes <= first.memory_bytes => {
            format!("{subject} needs at most {}.", format_bytes(bytes))
        }
        (Some((bytes, point)), ..) => {
            let low = format_bytes(find_bytes(|point| point.low).map_or(bytes, |(bytes, _)| bytes));
            let range = match find_bytes(|point| point.high) {
                Some((high_bytes, _)) => format!("{low} to {}", format_bytes(high_bytes)),
                None => format!("{low} or more"),
            };
            let caveat = if point.is_extrapolated { ", extrapolated" } else { "" };
            format!("{subject} needs about {} ({range}{caveat}).", format_bytes(bytes))
        }
        (None, _, last) => last.map_or_else(String::new, |last| {
            format!(
                "{subject} is not reached: {} gives {}{}.",
                format_bytes(last.memory_bytes),
                format_ratio(1.0 - last.miss_ratio),
                if last.is_extrapolated { " (extrapolated)" } else { "" }
            )
        }),
    }
}

pub fn list_notes(
    report: &SizingReport,
    observations: &Observations,
    estimator: &Estimator,
    options: &ReportOptions,
) -> Vec<String> {
    let mut notes = Vec::new();
    let is_larger_extrapolation =
        |point: &&CurvePoint| point.is_extrapolated && point.memory_bytes > estimator.present_bytes;
    if let Some(point) = report.curve.iter().find(is_larger_extrapolation) {
        let size = format_bytes(point.memory_bytes);
        let needed_age = estimator.find_state(point.memory_bytes).map_or(0.0, |state| 1.5 * state.eviction_age);
        let needed_seconds =
            report.observed_seconds + (needed_age - estimator.max_observed_age).max(0.25 * report.observed_seconds);
        notes.push(format!(
            "Sizes from {size} are extrapolated, so a periodic scan of more keys is not accounted for. Observing {size} takes about {}.",
            format_duration(needed_seconds)
        ));
    }
    if let Some(first) = report.curve.first().filter(|point| point.memory_bytes > 0.51 * estimator.present_bytes) {
        notes.push(format!(
            "Sizes under {} are omitted: they would hold no keys, or evict them within 2 s.",
            format_bytes(first.memory_bytes)
        ));
    }
    notes.extend(estimator.state_bytes.filter(|_| report.working_set.is_none()).map(describe_state));
    if let Some(name) = observations.find_unmodelled_policy() {
        notes.push(format!("Smaller sizes assume allkeys-lru in place of {name}."));
    }
    if observations.traffic.rejected_writes >= 1.0 && !report.is_evicting {
        notes.push("The node rejects writes for lack of memory, so the effect of more memory is unknown.".to_owned());
    }
    if !report.is_evicting && observations.memory.key_count > FILLING_KEY_MULTIPLE * observations.get_mean_key_count() {
        notes.push("The cache is still filling, so its working set may be larger.".to_owned());
    }
    if estimator.read_share < MIN_READ_SHARE {
        notes.push(format!(
            "{} of accesses are overwrites or deletes. They are assumed to be spread over the keys as reads are.",
            format_ratio(1.0 - estimator.read_share)
        ));
    }
    notes.extend(
        options.ttls.iter().filter_map(|(prefix, seconds)| explain_missing_ttl(report, observations, prefix, *seconds)),
    );
    notes
}

/// `None` if `report` has the estimate for `prefix` at `ttl_seconds`.
fn explain_missing_ttl(
    report: &SizingReport,
    observations: &Observations,
    prefix: &str,
    ttl_seconds: f64,
) -> Option<String> {
    let reason = match report.ttl_effects.iter().find(|effect| *effect.prefix == *prefix) {
        Some(effect) if effect.points.iter().any(|point| point.ttl_seconds == ttl_seconds) => return None,
        Some(effect) => format!(
            "the TTL must be 0.1 to 4 times the present {}, and end before keys are evicted",
            format_duration(effect.present.ttl_seconds)
        ),
        None if observations.prefixes.contains_key(prefix) => {
            "it needs 500 samples of keys that are filled on a miss with one steady TTL, and expire before they are evicted".to_owned()
        }
        None if observations.prefixes.is_empty() => "no sampled key has a TTL".to_owned(),
        None => format!("the prefixes with TTLs are {}", format_list(&observations.prefixes.keys().collect::<Vec<_>>(), "and")),
    };
    Some(format!("No estimate for {prefix} at a TTL of {}: {reason}.", format_duration(ttl_seconds)))
}
