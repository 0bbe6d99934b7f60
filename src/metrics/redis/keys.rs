//! The families of the key checks.

use crate::collect::key_checks::{KeyMetric, KeyMetricSample};
use crate::metrics::exposition::{ExpositionWriter, Family};

const KEY_LABELS: &[&str] = &["key"];
const STREAM_LABELS: &[&str] = &["stream", "group", "consumer"];

/// Returns the family of `metric`, and the label for each of a sample's names.
fn get_family(metric: KeyMetric) -> (Family, &'static [&'static str]) {
    let (name, help) = match metric {
        KeyMetric::KeySize => ("redis_key_size", "A key's element count or string length, or 0 if it is absent."),
        KeyMetric::KeyValue => ("redis_key_value", "A key's numeric value."),
        KeyMetric::KeyCount => ("redis_keys_count", "Keys that match a pattern."),
        KeyMetric::StreamLength => ("redis_stream_length", "A stream's entries."),
        KeyMetric::StreamGroups => ("redis_stream_groups", "A stream's consumer groups."),
        KeyMetric::GroupConsumers => ("redis_stream_group_consumers", "A group's consumers."),
        KeyMetric::GroupPending => ("redis_stream_group_messages_pending", "A group's unacknowledged entries."),
        KeyMetric::GroupLastDeliveredId => {
            ("redis_stream_group_last_delivered_id", "The milliseconds of the last id delivered to a group.")
        }
        KeyMetric::GroupEntriesRead => ("redis_stream_group_entries_read", "Entries delivered to a group."),
        KeyMetric::GroupLag => ("redis_stream_group_lag", "Entries not yet delivered to a group."),
        KeyMetric::ConsumerPending => {
            ("redis_stream_group_consumer_messages_pending", "A consumer's unacknowledged entries.")
        }
        KeyMetric::ConsumerIdle => {
            ("redis_stream_group_consumer_idle_seconds", "Time since a consumer's last request.")
        }
    };
    (Family::gauge(name, help), if name.starts_with("redis_stream_") { STREAM_LABELS } else { KEY_LABELS })
}

pub fn write_key_metrics(writer: &mut ExpositionWriter, samples: &[KeyMetricSample]) {
    for sample in samples {
        let ((family, label_names), db) = (get_family(sample.metric), format!("db{}", sample.db));
        let mut labels = vec![("db", db.as_bytes())];
        labels.extend(label_names.iter().copied().zip(sample.names.iter().map(|name| name.as_bytes())));
        writer.add_sample(&family, &labels, sample.value);
    }
}
