//! Checks the daemon's access to a node by probing each command that it uses.

use redis::{ServerError, Value};

use super::capabilities::{self, Capability, Impact};
use super::keys::KeyObservations;
use super::server::ServerInfo;
use super::{COMMAND_TIMEOUT, Check, Verdict};
use crate::engine::view::KeysView;
use crate::model::{Counter, Fault, Role, Source, TrafficSource, text};
use crate::redis_io::{ReadOnlyClient, ReadPipeline};

/// The result of the polling run's captures.
pub struct CaptureStatus {
    source: TrafficSource,
    is_monitor_refused: bool,
    /// Why reads cannot be seen, with advice.
    limitation: Option<String>,
}

impl CaptureStatus {
    pub fn from_observations(observations: &KeyObservations, view: &KeysView) -> Self {
        let source = match () {
            _ if observations.has_capture => TrafficSource::Monitor,
            _ if observations.has_miss_sample => TrafficSource::Keymiss,
            _ if view.reads_per_second.is_none() => TrafficSource::None,
            _ if view.sampled_keys > 0 => TrafficSource::KeySample,
            _ => TrafficSource::Info,
        };
        Self {
            source,
            is_monitor_refused: observations.refused_sources.contains(&Source::Capture),
            limitation: view.limitations.iter().find(|line| line.starts_with("Reads")).cloned(),
        }
    }

    fn create_source_check(&self) -> Check {
        let finding = format!("In use: {}.", self.source.describe_source());
        let verdict = match self.source {
            TrafficSource::Monitor => Verdict::Ok,
            TrafficSource::None => Verdict::Warning,
            _ => Verdict::Note,
        };
        Check::new("Evidence", verdict, finding)
    }
}

pub async fn check_access(
    mut connection: ReadOnlyClient,
    server: &ServerInfo,
    capture_status: CaptureStatus,
) -> Result<Vec<Check>, Fault> {
    let mut checks = vec![check_info_fields(server)];
    for capability in capabilities::list_supported(server) {
        let is_capture = matches!(capability.impact, Impact::Evidence(Source::Capture));
        let build_rejected_check = |reason: String| {
            let (verdict, source) = match capability.impact {
                Impact::Evidence(source) => (Verdict::Warning, Some(source)),
                Impact::Discovery => (Verdict::Warning, None),
                Impact::Metrics(source) | Impact::Fallback(source) => (Verdict::Note, Some(source)),
                Impact::Minor(_) => (Verdict::Note, None),
            };
            let needs_miss_events = is_capture && capture_status.source != TrafficSource::Keymiss;
            let sources = source.into_iter().chain(needs_miss_events.then_some(Source::MissEvents));
            let advice = sources.map(Source::format_advice).reduce(|text, sentence| format!("{text} {sentence}"));
            let finding = format!("{reason}, so {}.", capability.impact.describe());
            Check { advice, ..Check::new(capability.subject, verdict, finding) }
        };
        let passed_check = Check { subject: capability.subject, verdict: Verdict::Ok, finding: None, advice: None };
        checks.push(if is_capture && capture_status.source == TrafficSource::Monitor {
            passed_check
        } else if is_capture && !capture_status.is_monitor_refused {
            let finding = capture_status.limitation.as_deref().unwrap_or("No capture could be taken in this time.");
            Check::new(capability.subject, Verdict::Note, finding)
        } else {
            match find_first_rejection(&mut connection, capability).await? {
                Some(reason) => build_rejected_check(reason),
                None if !is_capture => passed_check,
                None if checks.iter().any(is_key_size_rejection) => {
                    build_rejected_check("A capture needs key sizes".into())
                }
                None => build_rejected_check("The server refuses MONITOR".into()),
            }
        });
    }
    checks.extend((server.sample.role != Role::Sentinel).then(|| capture_status.create_source_check()));
    Ok(checks)
}

fn is_key_size_rejection(check: &Check) -> bool {
    check.finding.as_ref().is_some_and(|finding| finding.contains(Source::KeySizes.describe_impact()))
}

/// Proxies and managed services omit some INFO fields.
fn check_info_fields(server: &ServerInfo) -> Check {
    let sample = &server.sample;
    let signals = [
        ("the hit ratio", sample.counters[Counter::Misses]),
        ("CPU", sample.counters[Counter::CpuSeconds]),
        ("memory", sample.used_memory),
        ("expiries", sample.counters[Counter::Expired]),
        ("evictions", sample.counters[Counter::Evicted]),
        ("clients", sample.clients),
    ];
    let missing_signals: Vec<&str> =
        signals.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| *name).collect();
    match missing_signals.is_empty() || sample.role == Role::Sentinel {
        true => Check { subject: "INFO", verdict: Verdict::Ok, finding: None, advice: None },
        false => Check::new(
            "INFO",
            Verdict::Warning,
            format!("It says nothing of {}.", text::format_list(&missing_signals, "or")),
        ),
    }
}

/// Sends one command at a time, since each guard command of a capture is safe only after the previous one has
/// succeeded.
async fn find_first_rejection(
    connection: &mut ReadOnlyClient,
    capability: &Capability,
) -> Result<Option<String>, Fault> {
    for (command, rule) in capability.commands {
        let mut probe = ReadPipeline::from_command_line(command).expect("every listed command is a ReadCommand");
        if let [Value::ServerError(error)] = &connection.execute_pipeline(&mut probe, COMMAND_TIMEOUT).await?[..]
            && let Some(reason) = describe_rejection(rule, error)
        {
            return Ok(Some(reason));
        }
    }
    Ok(None)
}

/// Returns `None` for errors that occur only after the server has accepted the command, such as a cluster redirection.
fn describe_rejection(rule: &str, error: &ServerError) -> Option<String> {
    let command_name = rule.split(' ').next()?.trim_start_matches('+').replace('|', " ").to_uppercase();
    let denies_access_to =
        |resource| error.details().is_some_and(|details| details.contains("access") && details.contains(resource));
    Some(match error.code() {
        "NOPERM" if denies_access_to(" key") => format!("This user may not run {command_name} on all keys"),
        "NOPERM" if denies_access_to(" channel") => {
            format!("This user may not {command_name} to the channel cachewarden:guard")
        }
        "NOPERM" => format!("This user may not run {command_name}"),
        "ERR" if error.details().is_some_and(|details| details.starts_with("No such master")) => return None,
        "ERR" | "NOPROTO" => format!("The server does not offer {command_name}"),
        _ => return None,
    })
}
