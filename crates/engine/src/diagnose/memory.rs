//! Memory: writes fail, or soon will. A full cache that evicts by policy is normal.

use super::{DiagnosisContext, DiagnosisResult, culprits, memory_holders};
use crate::evidence::MemoryForecast;
use crate::incidents::Finding;
use crate::paging_policy::Persistence;
use cachewarden_model::{Counter, CulpritType, Kind, Severity, Signal, SignalSnapshot, text};

pub const AT_LIMIT_ADVICE: &str =
    "Raise maxmemory, or delete what is not needed. For a cache, set maxmemory-policy to allkeys-lru or allkeys-lfu.";
const NO_LIMIT_ADVICE: &str =
    "Set maxmemory below the host's memory, with an eviction policy, before the system ends the process.";
const GROWTH_ADVICE: &str = "Stop the growth, or give those keys a TTL. Otherwise raise maxmemory before then. `cachewarden keys` with the cache's name shows what grew, and since when.";

pub fn diagnose(context: &DiagnosisContext<'_>) -> DiagnosisResult {
    let Some((sample, used_bytes)) =
        context.node.get_serving_sample().and_then(|sample| Some((sample, sample.used_memory?)))
    else {
        return DiagnosisResult::Unknown;
    };
    let threshold_ratio = context.evaluation.get_limits(Signal::Memory).harm;
    let rejected_rate =
        context.node.second.as_ref().and_then(|second| second.get_rate(Counter::OutOfMemory)).unwrap_or(0.0);
    let format_usage = |limit: f64| {
        format!(
            "{} uses {} of {} ({})",
            context.address,
            text::format_bytes(used_bytes),
            text::format_bytes(limit),
            text::format_percent(used_bytes / limit)
        )
    };
    let eviction_clause = match sample.max_memory.is_some() && !sample.cannot_evict() {
        true => "has almost no keys with a TTL to evict",
        false => "can evict nothing",
    };
    let (severity, summary, advice) = match (sample.max_memory, sample.system_memory) {
        (Some(limit), _) if rejected_rate > 0.0 => (
            Severity::Critical,
            format!(
                "{}, and refuses {} writes a second with OOM.",
                format_usage(limit),
                text::format_approximate(rejected_rate)
            ),
            AT_LIMIT_ADVICE,
        ),
        (Some(limit), _) if context.node.memory_trend.cannot_evict(sample) && used_bytes >= threshold_ratio * limit => {
            (
                Severity::Warning,
                format!("{}, and {eviction_clause}: at the limit, writes will fail.", format_usage(limit)),
                AT_LIMIT_ADVICE,
            )
        }
        (None, Some(host_bytes)) if host_bytes > 0.0 && used_bytes >= threshold_ratio * host_bytes => (
            Severity::Warning,
            format!("{}, which is all that its host has, and has no limit.", format_usage(host_bytes)),
            NO_LIMIT_ADVICE,
        ),
        _ => {
            // A replica holds the same data as its primary.
            let forecast = context.node.memory_trend.forecast.as_ref().filter(|_| context.node.is_primary());
            return forecast.map_or(DiagnosisResult::Clear, |forecast| {
                let usage = format!("{}, and {eviction_clause}", format_usage(forecast.limit_bytes));
                create_forecast_finding(context, forecast, &usage).into()
            });
        }
    };
    let mut finding = Finding::new(Kind::Memory, severity, summary, advice);
    memory_holders::attribute_memory(context, &mut finding);
    context.attach_signals(finding, &[Signal::Memory, Signal::Errors]).into()
}

/// `usage` is a clause on the node's used memory, its limit and its policy.
fn create_forecast_finding(context: &DiagnosisContext<'_>, forecast: &MemoryForecast, usage: &str) -> Finding {
    let remaining_seconds = (forecast.full_at - context.now.monotonic_seconds).max(0.0);
    let culprits = culprits::rank(CulpritType::Prefix, forecast.prefixes.iter().cloned());
    let summary = format!(
        "{usage}. It has grown by {} an hour for {}, and will be full in about {}.{}",
        text::format_bytes(3600.0 * forecast.bytes_per_second),
        text::format_duration(forecast.window_seconds),
        text::format_duration(remaining_seconds.max(60.0)),
        culprits::format_sentence(&culprits, CulpritType::Prefix, |share, name| {
            format!("{share} of the growth is under {name}.")
        }),
    );
    let severity = if forecast.should_page { Severity::Warning } else { Severity::Watch };
    let finding = Finding {
        culprits,
        persistence: Persistence::Immediate,
        ..Finding::new(Kind::Memory, severity, summary, GROWTH_ADVICE)
    };
    let mut finding = context.attach_signals(finding, &[Signal::Memory]);
    finding.signals.push(SignalSnapshot::new("seconds_to_full", remaining_seconds.round(), None));
    finding
}
