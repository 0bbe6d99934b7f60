//! Plans the next evidence to collect, within the node's safety limits.

mod capture;
mod key_sample;
mod sizing;

pub use capture::find_capture_blocker;

use super::calendar::EvaluationContext;
use super::diagnose::Assessment;
use super::evidence::{SkipReason, Tier};
use super::node::Node;
use crate::detect::LossTrigger;
use crate::parameters::evidence::{CAPTURE_INTERVAL_SECONDS, CAPTURE_INTERVALS_BY_AGE};
use crate::parameters::read_loss::MAX_TRIGGER_DELAY_SECONDS;
use cachewarden_model::{Counter, CulpritType, Kind, Now, Plan, Role, Signal, Source};

const BUSY_COMMAND_RATE: f64 = 2000.0;

/// A capture follows when the writes without a miss grow by this share of the reads.
const MIN_OVERWRITE_INCREASE: f64 = 0.3;

pub fn create_plan(now: Now, evaluation: &EvaluationContext, node: &mut Node, assessment: &Assessment) -> Plan {
    if let Some(outage) = &node.outage {
        return Plan { poll_early: now.monotonic_seconds - outage.since < 2.0, ..Plan::default() };
    }
    let cpu = &node.signals[Signal::Cpu];
    let is_cpu_elevated = cpu.get_multiple() >= Some(evaluation.get_limits(Signal::Cpu).watch)
        && cpu.get_excess() >= Some(0.5 * evaluation.get_limits(Signal::ExecutionTime).harm);
    let is_slow =
        is_cpu_elevated || [Kind::Stall, Kind::Cpu, Kind::Latency].iter().any(|kind| assessment.has_finding(*kind));
    let has_traffic_change = detect_traffic_change(evaluation, node);
    let errors = &node.signals[Signal::Errors];
    let has_errors = errors.get_multiple() >= Some(1.0) || assessment.has_finding(Kind::FillFailure);
    let needs_clients = assessment.findings.iter().any(|finding| match finding.kind {
        Kind::Connections => true,
        Kind::Cpu | Kind::Latency | Kind::FillFailure | Kind::Anomaly => {
            finding.culprits.last().is_some_and(|culprit| culprit.kind == CulpritType::Command)
        }
        _ => false,
    });
    let should_list_clients = node.client_list.plan_listing(now.monotonic_seconds, needs_clients);
    // Captures show whether a lock is polled instead, and whether the failing writes have an invalid TTL.
    let is_read_loss_unexplained = node.read_loss.get_loss().is_some_and(|loss| {
        now.monotonic_seconds - loss.started_at <= MAX_TRIGGER_DELAY_SECONDS
            || loss.trigger == Some(LossTrigger::LockPolling)
    });
    let has_failures = assessment
        .findings
        .iter()
        .any(|finding| finding.primary_signal == Some(Signal::Errors) && finding.exceeds_threshold());
    let is_incident_tier = node.detector.episode.is_some()
        || is_slow
        || has_traffic_change
        || should_list_clients
        || is_read_loss_unexplained
        || has_failures
        || assessment.has_finding(Kind::NullSurge)
        || assessment.has_finding(Kind::HotShard)
        || node.probing.survey;
    let commands = node.interval.as_ref().and_then(|interval| interval.get_rate(Counter::Commands));
    node.budget.tier = match commands {
        _ if is_incident_tier => Tier::Incident,
        Some(BUSY_COMMAND_RATE..) => Tier::Busy,
        _ => Tier::Quiet,
    };
    let mut plan = Plan {
        poll_early: needs_early_poll(now.monotonic_seconds, node),
        should_read_slow_log: is_slow || has_errors,
        should_list_clients,
        ..Plan::default()
    };
    if node.get_serving_sample().is_none_or(|sample| sample.role == Role::Sentinel) {
        return plan;
    }
    plan.should_record_slow_log = node.command_stats.plan_slow_log_read(now.monotonic_seconds, node.interval.as_ref());
    if get_capture_interval(now.monotonic_seconds, node, is_incident_tier, has_traffic_change).is_some_and(
        |interval_seconds| {
            node.captures.last_attempt_at.is_none_or(|last| now.monotonic_seconds - last >= interval_seconds)
        },
    ) {
        let result = capture::plan_monitor_burst(node, is_incident_tier);
        plan.capture = result.ok().or_else(|| capture::plan_miss_event_burst(node, result.err()?));
        let log = &mut node.captures;
        log.skip = result.err().or(log.has_failed.then_some(SkipReason::Failed));
        if result != Err(SkipReason::Observing) {
            (log.last_attempt_at, log.attempts) = (Some(now.monotonic_seconds), log.attempts.saturating_add(1));
            log.skipped += u64::from(result.is_err());
        }
    }
    let delay = if plan.poll_early || plan.capture.is_some() { Plan::EARLY_POLL_DELAY.as_secs_f64() } else { 0.75 };
    plan.recheck_keys = node.store.fills.plan_rechecks(now.monotonic_seconds, delay);
    node.budget.recheck_count = plan.recheck_keys.len();
    // A cluster's replica replies to every probe with a redirection.
    if !node.refused.contains(&Source::KeySample)
        && (node.is_primary() || node.get_serving_sample().is_some_and(|sample| !sample.is_clustered))
    {
        let reads = node.signals[Signal::Reads].value.unwrap_or(0.0);
        let min_read_rate = 0.5 * evaluation.get_limits(Signal::MissRatio).harm;
        plan.ttl_probe_keys = node
            .store
            .hot_keys
            .select_keys_to_probe(reads, min_read_rate)
            .chain(node.cohorts.list_due_keys(now.monotonic_seconds))
            .cloned()
            .collect();
        plan.ttl_probe_keys.extend(capture::plan_lost_key_probes(now.monotonic_seconds, node));
        plan.sizing_command_rate = sizing::compute_command_rate(node);
        key_sample::plan_key_sample(now, node, &mut plan);
        if assessment.has_finding(Kind::Latency) || assessment.has_finding(Kind::Cpu) {
            plan.size_probe_keys = node.store.hot_keys.iter().map(|(tracked, _)| tracked.key.clone()).collect();
        }
    }
    plan
}

fn needs_early_poll(now_seconds: f64, node: &Node) -> bool {
    let is_first_discontinuity =
        node.consecutive_discontinuities == 1 && node.signals[Signal::Reads].estimate.is_some();
    is_first_discontinuity
        || node.probing.survey
        || node.detector.episode.as_ref().is_some_and(|episode| episode.is_new(now_seconds))
        || has_recent_hot_key_loss(now_seconds, node)
}

fn has_recent_hot_key_loss(now_seconds: f64, node: &Node) -> bool {
    node.store.hot_keys.iter().any(|(tracked, _)| tracked.absent_since.is_some_and(|since| now_seconds - since < 1.0))
}

/// Whether reads or overwrites exceed those of the last capture. A flood of cached nulls adds only hits, and an
/// application that discards its hits adds only writes.
fn detect_traffic_change(evaluation: &EvaluationContext, node: &Node) -> bool {
    let (state, harm) = (&node.signals[Signal::Reads], evaluation.get_limits(Signal::NullRatio).harm);
    let is_unexplained = node
        .captures
        .read_rate
        .zip(state.value)
        .is_some_and(|(captured_rate, rate)| rate >= (1.1 * captured_rate).max(captured_rate + harm));
    let has_read_spike = is_unexplained && state.get_multiple() >= Some(evaluation.get_limits(Signal::Reads).watch);
    let overwrite_rates =
        node.second.as_ref().and_then(|second| second.get_overwrite_rate()).zip(node.captures.overwrite_rate);
    let min_increase = harm.max(MIN_OVERWRITE_INCREASE * state.value.unwrap_or(0.0));
    let has_write_spike =
        overwrite_rates.is_some_and(|(rate, captured_rate)| rate >= 2.0 * captured_rate + min_increase);
    (has_read_spike || has_write_spike || node.store.rewrites.capture_count == 1)
        && node.get_serving_sample().is_some_and(|sample| find_capture_blocker(node, sample).is_none())
}

/// The current interval between captures in seconds, or `None` if no capture is needed.
fn get_capture_interval(
    now_seconds: f64,
    node: &Node,
    is_incident_tier: bool,
    has_traffic_change: bool,
) -> Option<f64> {
    let reads = node.interval.as_ref()?.get_read_rate()?;
    let log = &node.captures;
    if let Some(episode) = &node.detector.episode {
        let age = if has_recent_hot_key_loss(now_seconds, node) { 0.0 } else { episode.get_age(now_seconds) };
        // Ticks jitter, and an interval of whole seconds must not skip a tick.
        return CAPTURE_INTERVALS_BY_AGE
            .into_iter()
            .find(|(max_age, _)| age < *max_age)
            .map(|(_, interval_seconds)| interval_seconds - 0.1);
    }
    let is_warming_up = log.attempts < 3 || (log.attempts < 8 && log.captured_read_count < 750.0);
    // When reads have stopped, a capture shows what the application does instead.
    let is_idle = reads == 0.0
        && node.read_loss.get_loss().is_none()
        && node.interval.as_ref()?.counts[Counter::Calls].is_none_or(|calls| calls == 0.0);
    Some(match reads {
        _ if node.probing.survey => 0.0,
        _ if has_traffic_change => 0.7,
        _ if is_idle => return None,
        _ if is_incident_tier => 4.0,
        ..5.0 => return None,
        _ if is_warming_up => 1.9,
        _ if log.skip == Some(SkipReason::Budget) => 5.0,

        // Below this rate, a capture holds too few reads to show that the hot keys have changed.
        ..75.0 => 300.0,
        ..200.0 => 60.0,
        _ => CAPTURE_INTERVAL_SECONDS,
    })
}
