//! Builds an incident's post-mortem: one self-contained Markdown document, from its timeline and the signal history.

mod baseline_hold;
mod chart;
mod extra_reads;
mod markdown;
mod prevention;
mod report;
mod timeline;

pub use timeline::{describe_culprit, describe_entry, describe_event, list_timeline_caveats};

use crate::dispatch::TrackedIncident;
use crate::history::{History, Window};
use crate::model::{Kind, NodeId, Time, Zone};
use baseline_hold::BaselineHold;
use chart::{ChartLayout, NodeColumns};
use extra_reads::{ExtraReads, MissIntegral};

/// Detection follows the onset by a few seconds, so the integral starts this long before it.
const LEAD_SECONDS: i64 = 5;
/// A sample describes the poll interval before it, so the integral ends this long after the resolution.
const LAG_SECONDS: i64 = 1;
/// Bounds the history rows that one report reads, as the product of nodes and minutes.
const MAX_NODE_MINUTES: i64 = 200_000;

/// What the history holds about an incident.
struct Measurements {
    extra_reads: ExtraReads,
    layout: ChartLayout,
    /// One entry for each node.
    columns: Vec<NodeColumns>,
}

/// Times are shown in `zone`. If the history is unavailable, the report says so and omits the figures that need it.
pub async fn generate_report(tracked: &TrackedIncident, history: &History, zone: &Zone, now: Time) -> String {
    let measurements = read_measurements(tracked, history, now).await.map_err(|error| format!("{error:#}"));
    report::render_report(tracked, &measurements, zone, now)
}

/// The first detection, which precedes `started_at` if the incident was at `watch` before it paged.
fn get_detection_time(TrackedIncident { incident, state }: &TrackedIncident) -> Time {
    state.timeline.entries.first().map_or(incident.started_at, |entry| entry.at.min(incident.started_at))
}

async fn read_measurements(tracked: &TrackedIncident, history: &History, now: Time) -> anyhow::Result<Measurements> {
    let TrackedIncident { incident, state } = tracked;
    anyhow::ensure!(!incident.nodes.is_empty(), "the incident has no Redis node");
    anyhow::ensure!(state.clock_step_seconds == 0.0, "the system clock stepped during the incident");
    // The current second may not have been sampled yet.
    let (detected_at, latest) = (get_detection_time(tracked), now.add_seconds(-1.0));
    let end = incident.resolved_at.map_or(latest, |resolved_at| resolved_at.min(latest)).max(detected_at);
    let span = Window::new(detected_at, end).map_err(|_| anyhow::anyhow!("the incident outlasted the history"))?;
    let node_minutes = incident.nodes.len() as i64 * ((span.to - span.from) / 60 + 1);
    anyhow::ensure!(
        node_minutes <= MAX_NODE_MINUTES,
        "the incident spans {node_minutes} node-minutes of history, and the limit is {MAX_NODE_MINUTES}"
    );
    let layout = ChartLayout::new(span, latest.as_millis() / 1000);
    let integral_window = Window { from: span.from - LEAD_SECONDS, to: span.to + LAG_SECONDS };
    let (mut integral, mut columns) = (MissIntegral::new(span), Vec::new());
    for address in &incident.nodes {
        let node = NodeId { cache: incident.cache.as_str().into(), address: address.as_str().into() };
        integral = history.scan_window(node.clone(), integral_window, BaselineHold::new(integral)).await?.sink;
        columns.push(history.scan_window(node, layout.window, BaselineHold::new(NodeColumns::new(layout))).await?.sink);
    }
    let extra_reads = match incident.kind {
        // The engine sets no rate if the misses are those of locks, queues or another role without a database.
        Kind::MissSurge if incident.extra_reads.is_none() => ExtraReads::NotDatabaseReads,
        _ => integral.into_total(incident.nodes.len(), state.timeline.is_partial),
    };
    Ok(Measurements { extra_reads, layout, columns })
}
