//! Describes timeline entries as plain text, for the report and the terminal.

use crate::dispatch::{DeliveryOutcome, DeliveryRecord, Reason, Timeline, TimelineEntry, TimelineEvent};
use crate::model::{Culprit, Event, Zone, text};

pub fn describe_culprit(culprit: &Culprit) -> String {
    format!("{} {} ({})", <&str>::from(culprit.kind), culprit.name, text::format_percent(culprit.share))
}

/// The result contains untrusted text.
pub fn describe_event(event: &TimelineEvent) -> String {
    match event {
        TimelineEvent::Opened { kind, severity } => format!("Detected: {}, {}.", kind.get_title(), severity.name()),
        TimelineEvent::Started => "Started.".to_owned(),
        TimelineEvent::Reclassified { kind, severity } => format!("Now: {}, {}.", kind.get_title(), severity.name()),
        TimelineEvent::Culprit { culprit } => format!("Top culprit: {}.", describe_culprit(culprit)),
        TimelineEvent::Action { description } => description.clone(),
        TimelineEvent::Delivery(record) => describe_delivery(record),
        TimelineEvent::Acknowledged { by, note } => describe_operation("Acknowledged", by, note),
        TimelineEvent::Unacknowledged { by, note } => describe_operation("Acknowledgement removed", by, note),
        TimelineEvent::AcknowledgementCleared => "Acknowledgement removed, because the severity rose.".to_owned(),
        TimelineEvent::Silenced { by, note } => describe_operation("Silenced", by, note),
        TimelineEvent::Unsilenced => "No longer silenced.".to_owned(),
        TimelineEvent::Recurred { first_incident_id } => {
            format!("Flapping: it continues the alert of incident {first_incident_id}.")
        }
        TimelineEvent::Resolved { description } => format!("Resolved. {description}").trim_end().to_owned(),
    }
}

/// Describes the event of `entry` and its repeats. `zone` applies to the time of the last repeat.
pub fn describe_entry(entry: &TimelineEntry, zone: &Zone) -> String {
    let description = describe_event(&entry.event);
    let Some(repeats) = entry.repeats else { return description };
    let is_same_day = zone.format(entry.at, "%F") == zone.format(repeats.last_at, "%F");
    let last_time = zone.format(repeats.last_at, if is_same_day { "%T" } else { "%F %T" });
    format!("{description} ({} times, until {last_time})", text::format_number(repeats.count.into()))
}

/// What `timeline` lacks, a sentence each.
pub fn list_timeline_caveats(timeline: &Timeline) -> Vec<String> {
    let partial = timeline.is_partial.then(|| {
        "This incident began under a version that stored no timeline, so most earlier entries are missing.".to_owned()
    });
    let omitted = (timeline.omitted_count > 0)
        .then(|| format!("Entries omitted from the middle of the timeline: {}.", timeline.omitted_count));
    partial.into_iter().chain(omitted).collect()
}

fn describe_operation(operation: &str, by: &str, note: &str) -> String {
    let by = if by.is_empty() { String::new() } else { format!(" by {by}") };
    if note.is_empty() { format!("{operation}{by}.") } else { format!("{operation}{by}: \"{note}\"") }
}

fn describe_delivery(DeliveryRecord { receiver, event, reason, result, error }: &DeliveryRecord) -> String {
    let subject = match (event, reason) {
        (None, _) => "Latest message",
        (_, Some(Reason::Escalation)) => "Escalation",
        (_, Some(Reason::Backlog)) => "Backlog summary",
        (_, Some(Reason::Digest)) => "Digest",
        (Some(Event::Resolved), _) => "Resolution",
        (_, Some(Reason::Reminder)) => "Reminder",
        (Some(Event::Opened), _) => "Alert",
        (Some(Event::Updated), _) => "Update",
    };
    let outcome = match result {
        DeliveryOutcome::Delivered => format!("delivered to {receiver}"),
        DeliveryOutcome::PartlyDelivered => format!("delivered to only some recipients of {receiver}"),
        DeliveryOutcome::Failed => format!("to {receiver} failed"),
        DeliveryOutcome::Refused => format!("refused by {receiver}"),
        DeliveryOutcome::Dropped => format!("to {receiver} dropped"),
    };
    error.as_ref().map_or_else(|| format!("{subject} {outcome}."), |error| format!("{subject} {outcome}: {error}"))
}
