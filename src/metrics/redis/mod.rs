//! The `redis_*` families: the server's own statistics, under redis_exporter's names.

mod extras;
mod fields;
mod keys;
mod lists;

use std::sync::LazyLock;

use foldhash::HashMap;

pub use keys::write_key_metrics;

use super::exposition::{ExpositionWriter, Family, MetricType};
use crate::collect::info::{self, Replies, parse_non_negative, parse_number};
use crate::model::Time;

const UP: Family = Family::gauge("redis_up", "1 if the last poll returned a sample.");
const INSTANCE: Family = Family::gauge("redis_instance_info", "The server's identity, in labels.");
const START_TIME: Family = Family::gauge("redis_start_time_seconds", "When the server started, since the epoch.");
const FORK_DURATION: Family = Family::gauge("redis_latest_fork_seconds", "How long the last fork took.");

/// The labels of `redis_instance_info`. The last two appear only on Valkey.
const IDENTITY_LABELS: [&str; 12] = [
    "role",
    "redis_version",
    "redis_build_id",
    "redis_mode",
    "os",
    "maxmemory_policy",
    "tcp_port",
    "run_id",
    "process_id",
    "master_replid",
    "valkey_version",
    "valkey_release_stage",
];

static SCALAR_FAMILIES: LazyLock<HashMap<&[u8], &Family>> = LazyLock::new(|| {
    fields::GAUGES.iter().chain(fields::COUNTERS).map(|(field, family)| (field.as_bytes(), family)).collect()
});

pub fn write_server_metrics(writer: &mut ExpositionWriter, replies: Option<&Replies>, now: Time) {
    writer.add_sample(&UP, &[], f64::from(replies.is_some()));
    let Some(replies) = replies else { return };
    let mut identity = IDENTITY_LABELS.map(|label| (label, &b""[..]));
    let mut labelled_fields = lists::LabelledFieldWriter::default();
    for (name, value) in info::parse_fields(&replies.info) {
        if !write_scalar_field(writer, name, value) {
            labelled_fields.write_field(writer, name, value);
        }
        let label = if name == b"server_mode" { b"redis_mode" } else { name };
        match identity.iter_mut().find(|(known_label, _)| known_label.as_bytes() == label) {
            Some((_, label_value)) => *label_value = value,
            None if name == b"uptime_in_seconds" => writer.add_sample(
                &START_TIME,
                &[],
                parse_non_negative(value).map(|uptime| now.as_seconds().floor() - uptime),
            ),
            None if name == b"latest_fork_usec" => {
                writer.add_sample(&FORK_DURATION, &[], parse_non_negative(value).map(|micros| micros / 1e6))
            }
            None => {}
        }
    }
    let is_valkey = !identity[IDENTITY_LABELS.len() - 2].1.is_empty();
    writer.add_sample(&INSTANCE, &identity[..IDENTITY_LABELS.len() - if is_valkey { 0 } else { 2 }], 1.0);
    labelled_fields.finish(writer, replies);
    extras::write_extra_fields(writer, replies);
}

/// Returns whether the field `name` maps to an unlabelled family.
fn write_scalar_field(writer: &mut ExpositionWriter, name: &[u8], value: &[u8]) -> bool {
    let Some(family) = SCALAR_FAMILIES.get(name) else { return false };
    // Servers report -1 for an unknown count, and a signed counter can overflow. Some counts are exported as gauges.
    let is_count = || family.kind == MetricType::Counter || family.name.ends_with("_total");
    writer.add_sample(family, &[], parse_field_value(value).filter(|value| *value >= 0.0 || !is_count()));
    true
}

fn parse_field_value(value: &[u8]) -> Option<f64> {
    match value {
        b"ok" | b"true" | b"up" => Some(1.0),
        b"err" | b"fail" | b"false" | b"down" => Some(0.0),
        _ => parse_number(value),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::PathBuf;

    use super::*;

    fn list_fixtures(directory: &str) -> Vec<PathBuf> {
        let directory =
            std::fs::read_dir(format!("{}/tests/fixtures/{directory}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        directory.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "info").collect()
    }

    /// Returns the name, labels and value of each series.
    fn parse_series(text: &str) -> Vec<(String, BTreeSet<String>, f64)> {
        let lines = text.lines().filter(|line| line.starts_with("redis_"));
        let parse = |line: &str| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
            (name.to_owned(), labels.split_terminator(',').map(str::to_owned).collect(), value.parse().unwrap())
        };
        lines.map(parse).collect()
    }

    fn scrape_fixture(path: &PathBuf) -> Vec<(String, BTreeSet<String>, f64)> {
        scrape_info(std::fs::read(path).unwrap())
    }

    fn scrape_info(info: Vec<u8>) -> Vec<(String, BTreeSet<String>, f64)> {
        let mut writer = ExpositionWriter::default();
        writer.start_scope(&[("node", b"a")]);
        write_server_metrics(&mut writer, Some(&Replies { info, ..Replies::default() }), Time::default());
        parse_series(&String::from_utf8(writer.into_chunks().flatten().collect()).unwrap())
    }

    #[test]
    fn negative_counter_yields_no_sample() {
        let mut info: String = fields::COUNTERS.iter().map(|(field, _)| format!("{field}:-5\n")).collect();
        info += "rdb_saves:-1\ncmdstat_get:calls=-1,usec=-2\nerrorstat_ERR:count=-3\nsecond_repl_offset:-1\n";
        let names: Vec<String> = scrape_info(info.into()).into_iter().map(|(name, ..)| name).collect();
        assert_eq!(names, ["redis_up", "redis_second_repl_offset", "redis_instance_info"]);
    }

    #[test]
    fn each_dialect_yields_exactly_its_expected_values() {
        for path in list_fixtures("dialects") {
            let (actual, expected) =
                (scrape_fixture(&path), std::fs::read_to_string(path.with_extension("expect")).unwrap());
            for (name, labels, value) in parse_series(&expected) {
                let values: Vec<f64> = actual
                    .iter()
                    .filter(|other| other.0 == name && labels.is_subset(&other.1))
                    .map(|other| other.2)
                    .collect();
                assert_eq!(values, [value], "{name} {labels:?} in {path:?}");
            }
            for name in expected.lines().filter_map(|line| line.strip_prefix("absent ")) {
                assert!(actual.iter().all(|other| other.0 != name), "{name} in {path:?}");
            }
        }
    }

    #[test]
    fn every_captured_server_has_identity_labels_and_no_duplicate_series() {
        for path in list_fixtures("info") {
            let actual = scrape_fixture(&path);
            assert_eq!(
                actual.iter().map(|(name, labels, _)| (name, labels)).collect::<BTreeSet<_>>().len(),
                actual.len()
            );
            let (_, labels, _) = actual.iter().find(|(name, ..)| name == "redis_instance_info").unwrap();
            assert!(!labels.contains("redis_mode=\"\"") && !labels.contains("run_id=\"\""), "{path:?}");
        }
    }
}
