//! The evidence that is in use on a node, what it cannot show, and what would show it.

use cachewarden_model::{Role, Source, TrafficSource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::evidence::SkipReason;
use crate::node::Node;
use crate::planner::find_capture_blocker;

/// A restart or a failover makes at most two consecutive samples incomparable.
const MAX_DISCONTINUITIES: u32 = 4;
/// Together these decide whether captures are taken, so they are described by one blind spot.
const BURST_SOURCES: [Source; 4] = [Source::Capture, Source::CaptureWait, Source::CaptureGuard, Source::MissEvents];

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EvidenceView {
    /// The best source in use.
    pub source: TrafficSource,
    /// `source` as a noun phrase.
    pub description: String,
    pub blind_spots: Vec<BlindSpot>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BlindSpot {
    /// What cannot be seen, and why.
    pub description: String,
    /// The smallest ACL or setting that would show it.
    pub advice: Option<String>,
}

impl std::fmt::Display for BlindSpot {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.description)?;
        self.advice.iter().try_for_each(|advice| write!(formatter, " {advice}"))
    }
}

/// `None` for a sentinel, and for a node that is not serving.
pub(super) fn create_evidence_view(node: &Node) -> Option<EvidenceView> {
    let sample = node.get_serving_sample().filter(|sample| sample.role != Role::Sentinel)?;
    let skip = find_capture_blocker(node, sample).or(node.captures.skip);
    let source = find_traffic_source(node, skip);
    let read_blind_spot = match source {
        TrafficSource::None => find_measurement_blind_spot(node),
        TrafficSource::Reports => Some(BlindSpot {
            description: "Reads are seen only as applications report them: INFO has no hits or misses.".into(),
            advice: None,
        }),
        _ => skip.map(|skip| describe_skipped_captures(skip, source)),
    };
    let refused_sources = node.refused.iter().filter(|source| !BURST_SOURCES.contains(source));
    let refusals = refused_sources.map(|source| BlindSpot {
        description: format!("The server refuses a command, so {}.", source.describe_impact()),
        advice: Some(source.format_advice()),
    });
    let blind_spots = read_blind_spot.into_iter().chain(refusals).collect();
    Some(EvidenceView { source, description: source.describe_source().into(), blind_spots })
}

/// The reason, if any, why the hits and misses of a serving node cannot be measured.
pub(super) fn find_measurement_blind_spot(node: &Node) -> Option<BlindSpot> {
    let sample = node.get_serving_sample()?;
    let (reason, advice) = if node.consecutive_discontinuities > MAX_DISCONTINUITIES {
        (
            "consecutive INFO replies are not comparable, as behind a load balancer",
            "Monitor each server by its own address.",
        )
    } else if !sample.has_read_counts() && node.reported_reads.is_none() {
        ("INFO has no hits or misses", "Have the application report them to `POST /api/v1/reports`.")
    } else {
        return None;
    };
    Some(BlindSpot { description: format!("Reads cannot be measured: {reason}."), advice: Some(advice.into()) })
}

fn find_traffic_source(node: &Node, skip: Option<SkipReason>) -> TrafficSource {
    let now_seconds = node.last.as_ref().map_or(0.0, |(sampled_at, _)| *sampled_at);
    let is_allowed = |source| !node.refused.contains(&source);
    if find_measurement_blind_spot(node).is_some() {
        TrafficSource::None
    } else if node.reported_reads.is_some() {
        TrafficSource::Reports
    } else if node.captures.is_fresh(now_seconds) && matches!(skip, None | Some(SkipReason::Budget)) {
        TrafficSource::Monitor
    } else if node.captures.has_fresh_miss_sample(now_seconds) && is_allowed(Source::MissEvents) {
        TrafficSource::Keymiss
    } else if !node.key_sample.entries.is_empty() && is_allowed(Source::KeySample) {
        TrafficSource::KeySample
    } else {
        TrafficSource::Info
    }
}

fn describe_skipped_captures(skip: SkipReason, source: TrafficSource) -> BlindSpot {
    let has_miss_events = source == TrafficSource::Keymiss;
    let advice = match skip {
        SkipReason::Off => Some("Set `capture = true`.".into()),
        SkipReason::Refused => Some(Source::Capture.format_advice()),
        SkipReason::Replica => Some(Source::CaptureGuard.format_advice()),
        SkipReason::NoWait => Some(format!(
            "Under an ACL, grant `{}`, or else `{}`.",
            Source::CaptureWait.get_acl_rules(),
            Source::CaptureGuard.get_acl_rules()
        )),
        SkipReason::Failed => Some("The log gives the cause.".into()),
        _ => None,
    };
    let needs_miss_events = skip.is_specific_to_monitor() && !has_miss_events;
    let advice: Vec<String> =
        advice.into_iter().chain(needs_miss_events.then(|| Source::MissEvents.format_advice())).collect();
    let subject = if has_miss_events { "Reads that hit, and clients," } else { "Reads" };
    BlindSpot {
        description: format!("{subject} cannot be seen: {}.", skip.describe_reason()),
        advice: (!advice.is_empty()).then(|| advice.join(" ")),
    }
}
