//! Stall: the node accepts requests but does not respond. Its slow log is readable only once it responds again.

use super::{DiagnosisContext, DiagnosisResult, recurrence, slow_commands};
use crate::incidents::Finding;
use crate::paging_policy::Persistence;
use crate::parameters::recurrence::{MIN_TOTAL_STALL_SECONDS, STALLS};
use cachewarden_model::{Culprit, FaultCause, Kind, Severity, Signal, text};

const UNRESPONSIVE_ADVICE: &str = "If a script is running, end it with SCRIPT KILL. Otherwise check the host for swapping, a fork or a full disk, and the network.";
const SLOW_COMMAND_ADVICE: &str =
    "Move that command off this node, or split it into small steps: SCAN for KEYS, UNLINK for DEL, short scripts.";
const UNKNOWN_CAUSE_ADVICE: &str =
    "Check the host for swapping, a fork, a slow disk or a paused machine, and the network.";
const FORK_ADVICE: &str = "Turn off transparent huge pages, take snapshots on a replica, or split the data over more nodes. A pure cache needs no snapshots.";
/// The slow log is read within this time of the first reply.
const SLOW_LOG_DELAY_SECONDS: f64 = 2.0;

pub fn diagnose(context: &DiagnosisContext<'_>) -> DiagnosisResult {
    match (&context.node.outage, context.node.last_stall) {
        // An expected fault is not a stall, but neither is it a recovery from one that paged, even before a restart.
        (Some(outage), _) if outage.fault.is_expected => {
            match context.node.last.is_none() || context.node.paged_kinds.contains(&Kind::Stall) {
                true => DiagnosisResult::Unknown,
                false => DiagnosisResult::Clear,
            }
        }
        (Some(outage), _) if matches!(outage.fault.cause, FaultCause::Unresponsive | FaultCause::Busy) => {
            let summary = format!(
                "{} {}. Every client has been waiting for {}.",
                context.address,
                outage.fault,
                context.format_outage_duration()
            );
            let persistence = context.get_outage_persistence(outage.since);
            Finding { persistence, ..Finding::new(Kind::Stall, Severity::Critical, summary, UNRESPONSIVE_ADVICE) }
                .into()
        }
        (None, Some(stall)) if context.now.monotonic_seconds - stall.ended_at < SLOW_LOG_DELAY_SECONDS => {
            let (culprits, cause, advice) = find_cause(context, stall.seconds, stall.seconds);
            let summary = format!(
                "{} did not answer for about {}.{cause}",
                context.address,
                text::format_duration(stall.seconds)
            );
            Finding {
                culprits,
                persistence: Persistence::Outage { since: stall.ended_at - stall.seconds, seconds: stall.seconds },
                primary_signal: Some(Signal::RoundTrip),
                ..Finding::new(Kind::Stall, Severity::Critical, summary, advice)
            }
            .into()
        }
        _ => diagnose_short_stalls(context).map_or(DiagnosisResult::Clear, Into::into),
    }
}

fn diagnose_short_stalls(context: &DiagnosisContext<'_>) -> Option<Finding> {
    let node = context.node;
    let is_reported = node.paged_kinds.iter().any(|kind| matches!(kind, Kind::Cpu | Kind::Latency));
    let recurrence = recurrence::find_current(context, node.events.stalls.find_recurrence(STALLS))
        .filter(|recurrence| recurrence.total_size >= MIN_TOTAL_STALL_SECONDS && !is_reported)?;
    let mean_seconds = recurrence.total_size / recurrence.count as f64;
    let (culprits, cause, advice) = find_cause(context, recurrence.max_gap_seconds.min(10.0), mean_seconds);
    let summary =
        format!("{} made every client wait for about {}.{cause}", context.address, text::format_duration(mean_seconds));
    Some(Finding {
        culprits,
        recurrence: Some(recurrence),
        ..Finding::new(Kind::Stall, Severity::Warning, summary, advice)
    })
}

/// The culprits, description and advice for a stall of `stall_seconds` within the last `window_seconds`.
fn find_cause(
    context: &DiagnosisContext<'_>,
    window_seconds: f64,
    stall_seconds: f64,
) -> (Vec<Culprit>, String, &'static str) {
    let window_seconds = window_seconds + SLOW_LOG_DELAY_SECONDS;
    let fork = context.node.events.latest_fork.filter(|(observed_at, seconds)| {
        context.now.monotonic_seconds - observed_at <= window_seconds + SLOW_LOG_DELAY_SECONDS
            && *seconds >= 0.3 * stall_seconds
    });
    if let Some((_, seconds)) = fork {
        let cause =
            format!(" The fork for a snapshot, an AOF rewrite or a full sync took {}.", text::format_duration(seconds));
        return (Vec::new(), cause, FORK_ADVICE);
    }
    let culprits = slow_commands::find_logged_culprits(context, window_seconds, stall_seconds);
    let (cause, advice) = match culprits.is_empty() {
        true => (" No slow command is on record, so the cause is unknown.".to_owned(), UNKNOWN_CAUSE_ADVICE),
        false => (slow_commands::format_sentence(&culprits), SLOW_COMMAND_ADVICE),
    };
    (culprits, cause, advice)
}
