//! Selects the source of the next capture, and sizes it.

use std::time::Duration;

use cachewarden_model::{CapturePlan, Counter, Key, Plan, Role, Sample, Source};

use crate::evidence::{Budget, CaptureLog, LossKind, LostKeys, SkipReason};
use crate::node::Node;

const MAX_CAPTURE_SECONDS: f64 = 0.2;
const MIN_CAPTURE_SECONDS: f64 = 0.002;
/// More commands would barely improve the precision of a share.
const MAX_CAPTURE_COMMANDS: f64 = 2000.0;
const MAX_CAPTURE_PROBES: usize = 400;
pub(super) const SATURATED_CPU: f64 = 0.85;
/// The framing of a `keymiss` event takes up to as many bytes as that of this many MONITOR lines.
const LINES_PER_MISS_EVENT: f64 = 2.0;

/// Estimates for one second of a burst.
struct StreamRates {
    bytes: f64,
    lines: f64,
    cpu_seconds: f64,
}

pub fn plan_monitor_burst(node: &Node, is_incident_tier: bool) -> Result<CapturePlan, SkipReason> {
    let sample = node.get_serving_sample().ok_or(SkipReason::Traffic)?;
    find_capture_blocker(node, sample).map_or(Ok(()), Err)?;
    let (commands, input) = (get_peak_rate(node, Counter::Commands)?, get_peak_rate(node, Counter::InputBytes)?);
    let rates = StreamRates {
        bytes: CaptureLog::estimate_stream_bytes(commands, input),
        lines: commands,
        cpu_seconds: Budget::estimate_stream_cost(commands, input),
    };
    let name_clients = is_incident_tier && sample.clients.is_some_and(|count| count <= Plan::MAX_LISTED_CLIENTS);
    let reads = node.interval.as_ref().and_then(|interval| interval.get_read_rate()).unwrap_or(commands);
    let window = compute_window(node, rates, |seconds| {
        let probe_count = (reads * seconds).min(MAX_CAPTURE_PROBES as f64);
        Budget::estimate_capture_overhead(probe_count, name_clients.then_some(sample))
    })?;
    Ok(CapturePlan {
        source: Source::Capture,
        window,
        max_probes: MAX_CAPTURE_PROBES,
        should_list_clients: name_clients,
    })
}

/// Replaces a MONITOR burst that was skipped for `skip`.
pub fn plan_miss_event_burst(node: &Node, skip: SkipReason) -> Option<CapturePlan> {
    if !skip.is_specific_to_monitor()
        || node.refused.contains(&Source::MissEvents)
        || find_load_blocker(node, node.get_serving_sample()?).is_some()
    {
        return None;
    }
    let [hits, misses, input] =
        [Counter::Hits, Counter::Misses, Counter::InputBytes].map(|counter| get_peak_rate(node, counter).ok());
    let rates = StreamRates {
        // Every read may start to miss at any moment.
        bytes: CaptureLog::estimate_stream_bytes(LINES_PER_MISS_EVENT * (hits? + misses?), input?),
        lines: misses?,
        cpu_seconds: Budget::estimate_stream_cost(misses?, 0.0),
    };
    let window = compute_window(node, rates, |_| Budget::estimate_capture_overhead(0.0, None)).ok()?;
    Some(CapturePlan { source: Source::MissEvents, window, max_probes: 0, should_list_clients: false })
}

/// The higher rate of the last interval and the last second, since traffic is bursty.
fn get_peak_rate(node: &Node, counter: Counter) -> Result<f64, SkipReason> {
    let rates = [&node.interval, &node.second].into_iter().filter_map(|interval| interval.as_ref()?.get_rate(counter));
    rates.reduce(f64::max).ok_or(SkipReason::Traffic)
}

/// `estimate_overhead` gives the server CPU seconds beyond the stream's, for a burst of the given seconds.
fn compute_window(
    node: &Node,
    rates: StreamRates,
    estimate_overhead: impl FnOnce(f64) -> f64,
) -> Result<Duration, SkipReason> {
    let max_seconds = CapturePlan::MAX_BYTES as f64 / rates.bytes;
    if max_seconds < MIN_CAPTURE_SECONDS {
        return Err(SkipReason::Traffic);
    }
    let target_seconds =
        max_seconds.min(MAX_CAPTURE_COMMANDS / rates.lines).clamp(MIN_CAPTURE_SECONDS, MAX_CAPTURE_SECONDS);
    // Cap the cost of one capture, to leave budget for the next few and to tolerate a slightly low cost estimate.
    let available_cpu_seconds = node.budget.get_remaining_seconds().min(node.budget.get_limit_seconds() / 10.0)
        - estimate_overhead(target_seconds);
    let budgeted_seconds = available_cpu_seconds / rates.cpu_seconds;
    if budgeted_seconds < MIN_CAPTURE_SECONDS {
        return Err(SkipReason::Budget);
    }
    Ok(Duration::from_secs_f64(target_seconds.min(budgeted_seconds)))
}

/// The reason, if any, that prevents a MONITOR burst of any size.
pub fn find_capture_blocker(node: &Node, sample: &Sample) -> Option<SkipReason> {
    let is_refused = |source| node.refused.contains(&source);
    let reasons = [
        (!node.probing.capture || sample.role == Role::Sentinel).then_some(SkipReason::Off),
        is_refused(Source::Capture).then_some(SkipReason::Refused),
        (is_refused(Source::CaptureGuard) && sample.role == Role::Replica).then_some(SkipReason::Replica),
        (is_refused(Source::CaptureGuard) && is_refused(Source::CaptureWait)).then_some(SkipReason::NoWait),
        find_load_blocker(node, sample),
        node.large_writes.is_active.then_some(SkipReason::LargeWrites),
        node.large_writes.is_observing().then_some(SkipReason::Observing),
    ];
    reasons.into_iter().flatten().next()
}

/// The reason, if any, that prevents a burst from any source.
fn find_load_blocker(node: &Node, sample: &Sample) -> Option<SkipReason> {
    let cpu = node.interval.as_ref().and_then(|interval| interval.get_rate(Counter::CpuSeconds));
    let headroom = sample.max_memory.zip(sample.used_memory).map(|(limit, used)| limit - used);
    let is_full = sample.cannot_evict() && headroom.is_some_and(|bytes| bytes < 4.0 * CapturePlan::MAX_BYTES as f64);
    (cpu >= Some(SATURATED_CPU)).then_some(SkipReason::Cpu).or(is_full.then_some(SkipReason::Memory))
}

/// The sampled keys to probe again, during an episode that follows a loss of keys and that no burst can describe.
pub fn plan_lost_key_probes(now_seconds: f64, node: &mut Node) -> Vec<Key> {
    let is_uncaptured = node.captures.skip.is_some() && !node.captures.has_fresh_miss_sample(now_seconds);
    let Some(episode) = node.detector.episode.as_mut().filter(|_| is_uncaptured) else { return Vec::new() };
    if episode.lost_keys.is_none() {
        let losses = node.losses.list_since(episode.started_at).filter(|loss| loss.kind != LossKind::Eviction);
        let loss = losses.max_by_key(|loss| (loss.coincides_with(episode.started_at), loss.key_count as u64));
        episode.lost_keys = loss.map(|loss| Box::new(LostKeys::new(&node.key_sample, loss)));
    }
    episode.lost_keys.as_mut().map_or_else(Vec::new, |lost_keys| lost_keys.plan_probes(now_seconds))
}
