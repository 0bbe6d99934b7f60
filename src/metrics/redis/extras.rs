//! The families from commands other than INFO, parsed from the lines that `collect::extras` produces.

use foldhash::HashMap;

use super::write_scalar_field;
use crate::collect::info::{
    Replies, find_item, parse_fields, parse_items, parse_non_negative, parse_number, trim_stat_list,
};
use crate::metrics::exposition::{ExpositionWriter, Family, MetricType};

const PERCENTILES: Family = Family {
    name: "redis_latency_percentiles_usec",
    kind: MetricType::Summary,
    help: "Percentiles of a command's time since the statistics began.",
};
const HISTOGRAM: Family = Family {
    name: "redis_commands_latencies_usec",
    kind: MetricType::Histogram,
    help: "The distribution of a command's time.",
};
const SPIKE_TIME: Family =
    Family::gauge("redis_latency_spike_last", "When the latency monitor last saw an event, since the epoch.");
const SPIKE_DURATION: Family = Family::gauge("redis_latency_spike_duration_seconds", "How long that took.");
const BUFFER_LIMIT: Family =
    Family::gauge("redis_config_client_output_buffer_limit_bytes", "The output buffer limit of a class of client.");
const BUFFER_SECONDS: Family = Family::gauge(
    "redis_config_client_output_buffer_limit_overcome_seconds",
    "For how long its soft limit may be passed.",
);
const QUORUM_REACHED: Family =
    Family::gauge("redis_sentinel_master_ckquorum_status", "1 if the sentinels can agree on a failover.");
const USABLE_COUNTS: [(&str, Family); 2] = [
    ("usable_slaves", Family::gauge("redis_sentinel_master_ok_slaves", "A master's replicas that are not down.")),
    ("usable_sentinels", Family::gauge("redis_sentinel_master_ok_sentinels", "Its sentinels that are not down.")),
];
const MASTER_SETTINGS: [(&str, Family); 5] = [
    ("quorum", Family::gauge("redis_sentinel_master_setting_ckquorum", "A master's quorum.")),
    ("failover-timeout", Family::gauge("redis_sentinel_master_setting_failover_timeout", "Its failover-timeout.")),
    ("parallel-syncs", Family::gauge("redis_sentinel_master_setting_parallel_syncs", "Its parallel-syncs.")),
    (
        "down-after-milliseconds",
        Family::gauge("redis_sentinel_master_setting_down_after_milliseconds", "Its down-after-milliseconds."),
    ),
    ("config-epoch", Family::gauge("redis_sentinel_master_config_epoch", "Its configuration's epoch.")),
];

pub fn write_extra_fields(writer: &mut ExpositionWriter, replies: &Replies) {
    let command_stats: HashMap<&[u8], &[u8]> = replies.parse_command_lines().collect();
    for (name, value) in replies.parse_extended_fields() {
        if let Some(command) = name.strip_prefix(b"histogram_") {
            for (upper_bound, count) in parse_items(trim_stat_list(value)) {
                match upper_bound {
                    b"sum" => {
                        writer.add_suffixed_sample(&HISTOGRAM, "_sum", &[("cmd", command)], parse_non_negative(count))
                    }
                    _ if !is_valid_bound(upper_bound) => {}
                    _ => writer.add_suffixed_sample(
                        &HISTOGRAM,
                        "_bucket",
                        &[("cmd", command), ("le", upper_bound)],
                        parse_non_negative(count),
                    ),
                }
                if upper_bound == b"+Inf" {
                    writer.add_suffixed_sample(&HISTOGRAM, "_count", &[("cmd", command)], parse_non_negative(count));
                }
            }
        } else if let Some(command) = name.strip_prefix(b"latency_percentiles_usec_") {
            for (percentile, micros) in parse_items(trim_stat_list(value)).filter_map(|(key, micros)| {
                Some((key.strip_prefix(b"p").filter(|bound| is_valid_bound(bound))?, micros))
            }) {
                writer.add_sample(
                    &PERCENTILES,
                    &[("cmd", command), ("quantile", percentile)],
                    parse_non_negative(micros),
                );
            }
            for (suffix, key) in [("_sum", "usec"), ("_count", "calls")] {
                writer.add_suffixed_sample(
                    &PERCENTILES,
                    suffix,
                    &[("cmd", command)],
                    command_stats.get(command).and_then(|list| parse_non_negative(find_item(list, key)?)),
                );
            }
        } else if let Some(event) = name.strip_prefix(b"spike_") {
            writer.add_sample(
                &SPIKE_TIME,
                &[("event_name", event)],
                find_item(value, "time").and_then(parse_non_negative),
            );
            writer.add_sample(
                &SPIKE_DURATION,
                &[("event_name", event)],
                find_item(value, "millis").and_then(parse_non_negative).map(|millis| millis / 1000.0),
            );
        } else if name == b"config_client-output-buffer-limit" {
            write_buffer_limits(writer, value);
        } else if name == b"monitored" {
            write_monitored_master(writer, value, &replies.extended_metrics[0]);
        } else {
            write_scalar_field(writer, name, value);
        }
    }
}

/// A non-numeric bucket bound or quantile would invalidate the whole exposition.
fn is_valid_bound(text: &[u8]) -> bool {
    text.len() < 32 && str::from_utf8(text).is_ok_and(|text| text.parse::<f64>().is_ok())
}

/// `setting` has the form `normal 0 0 0 slave 268435456 67108864 60 ...`.
fn write_buffer_limits(writer: &mut ExpositionWriter, setting: &[u8]) {
    let tokens: Vec<&[u8]> = setting.split(|&byte| byte == b' ').collect();
    for &[class, hard, soft, seconds] in tokens.as_chunks().0 {
        writer.add_sample(&BUFFER_LIMIT, &[("class", class), ("limit", b"hard")], parse_non_negative(hard));
        writer.add_sample(&BUFFER_LIMIT, &[("class", class), ("limit", b"soft")], parse_non_negative(soft));
        writer.add_sample(&BUFFER_SECONDS, &[("class", class), ("limit", b"soft")], parse_non_negative(seconds));
    }
}

fn write_monitored_master(writer: &mut ExpositionWriter, master: &[u8], lines: &[u8]) {
    let labels = ["name", "address"].map(|key| find_item(master, key).unwrap_or_default());
    let labels = [("master_name", labels[0]), ("master_address", labels[1])];
    let find_field = |field: &str| {
        parse_fields(lines)
            .find(|(name, list)| *name == field.as_bytes() && find_item(list, "name") == Some(labels[0].1))
    };
    for (key, family) in &MASTER_SETTINGS {
        writer.add_sample(family, &labels, find_item(master, key).and_then(parse_number));
    }
    for (field, family) in &USABLE_COUNTS {
        writer.add_sample(
            family,
            &labels,
            find_field(field).and_then(|(_, list)| parse_non_negative(find_item(list, "count")?)),
        );
    }
    writer.add_sample(&QUORUM_REACHED, &labels[..1], f64::from(find_field("quorum_reached").is_some()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_numeric_bound_yields_no_series() {
        let lines = &b"latency_percentiles_usec_get:port=1\nhistogram_get:many=1"[..];
        let mut writer = ExpositionWriter::default();
        writer.start_scope(&[("node", b"a")]);
        write_extra_fields(
            &mut writer,
            &Replies { extended_metrics: [lines, b"", b"", b""].map(Into::into).into(), ..Replies::default() },
        );
        assert_eq!(writer.into_chunks().count(), 0);
    }
}
