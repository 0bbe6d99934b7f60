//! Server replies: INFO, CLUSTER NODES and SENTINEL.

use std::collections::HashSet;
use std::sync::Arc;

use cachewarden::collect::info::{self, Replies};
use cachewarden::config::{Address, Endpoint};
use cachewarden::metrics::{self, ExpositionWriter};
use cachewarden::model::{Quorum, Time};
use cachewarden::redis_io::cluster::{SLOT_COUNT, build_cluster_topology, parse_cluster_nodes};
use cachewarden::redis_io::discovery::DiscoveryResult;
use cachewarden::redis_io::sentinel::build_sentinel_topology;
use redis::Value;

use crate::{assert_non_negative, assert_short_line, split_lines};

/// Every number is finite and non-negative, line endings do not matter, and the metrics exposition is valid.
pub fn check_info(input: &[u8]) {
    let extras = Arc::new([input.into(), Arc::default(), Arc::default(), Arc::default()]);
    let replies = Replies { info: input.to_vec(), command_stats: Vec::new(), extended_metrics: extras };
    let sample = info::parse_sample(&replies);
    assert_json_numbers(&serde_json::to_value(&sample).unwrap());
    assert!(sample.loading_progress.is_none_or(|share| share <= 1.0));
    let crlf_input = split_lines(input).collect::<Vec<_>>().join(&b"\r\n"[..]);
    assert_eq!(info::parse_sample(&Replies { info: crlf_input, ..Replies::default() }), sample);
    for total in info::parse_command_totals(&replies) {
        assert_short_line(&total.command, 81);
        assert_non_negative([total.seconds]);
    }

    let mut exposition = ExpositionWriter::default();
    exposition.start_scope(&[("node", b"a")]);
    metrics::redis::write_server_metrics(&mut exposition, Some(&replies), Time::default());
    let text = String::from_utf8(exposition.into_chunks().flatten().collect()).unwrap();
    let mut seen_series = HashSet::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert!(seen_series.insert(series) && value.parse::<f64>().unwrap().is_finite(), "{line}");
        assert_labels(series);
    }
}

/// The first line is a version. It parses as its two leading numbers do, whatever other product's field precedes it.
pub fn check_version(input: &[u8]) {
    let text = split_lines(input).next().unwrap_or_default();
    let reply = [b"# Server\r\nredis_version:1.2.3\r\nvalkey_version:", text, b"\r\n"].concat();
    assert_eq!(info::parse_version(&reply, "redis"), Some((1, 2)));
    assert_eq!(info::parse_version(&reply, "key"), None);
    let version = info::parse_version(&reply, "valkey");
    let text = String::from_utf8_lossy(text.trim_ascii());
    assert!(version.is_none() || text.starts_with(|character: char| character.is_ascii_digit()));
    let mut numbers =
        text.split(['.', '-']).map(|digits| digits.parse::<u32>().ok().filter(|_| !digits.starts_with('+')));
    if let Some(expected) = numbers.next().flatten().zip(numbers.next().flatten()) {
        assert_eq!(version, Some(expected));
    }
}

fn assert_json_numbers(json: &serde_json::Value) {
    assert_non_negative(json.as_f64());
    json.as_array().into_iter().flatten().for_each(assert_json_numbers);
    json.as_object().into_iter().flat_map(|object| object.values()).for_each(assert_json_numbers);
}

/// Prometheus rejects the whole scrape if one bucket or quantile label is not a number.
fn assert_labels(series: &str) {
    let unescaped = series.replace(r"\\", "").replace(r#"\""#, "'");
    let parts: Vec<&str> = unescaped.split('"').collect();
    let (labels, ["}"]) = parts.as_chunks() else { panic!("{series}") };
    for [name, value] in labels {
        assert!(name.ends_with('=') && !value.contains('\\'), "{series}");
        assert_short_line(value, 251);
        assert!(![",le=", ",quantile="].contains(name) || value.parse::<f64>().is_ok(), "{series}");
    }
}

/// The unserved slots are exactly those that no live primary claims.
pub fn check_cluster(input: &[u8]) {
    let nodes = parse_cluster_nodes(input);
    for (host, tls) in [("10.0.0.1", false), ("seed.example.com", true)] {
        let Some(discovery) = build_cluster_topology(&nodes, &Endpoint::Tcp { host: host.into(), port: 1, tls }) else {
            return;
        };
        assert_valid_discovery(&discovery);
        let list_primaries = || nodes.iter().filter(|node| node.primary_id.is_none());
        let mut served = [false; SLOT_COUNT];
        for range in list_primaries().filter(|node| !node.is_failed).flat_map(|node| &node.slots) {
            served[usize::from(*range.start())..=usize::from(*range.end())].fill(true);
        }
        if list_primaries().any(|node| !node.slots.is_empty()) {
            assert_eq!(discovery.topology.unserved_slots as usize, served.iter().filter(|served| !**served).count());
        }
    }
}

/// Each line is a row of field names and values: first the master's, then a replica's or, after a `+`, a sentinel's.
pub fn check_sentinel(input: &[u8]) {
    let parse_row = |line: &[u8]| {
        Value::Array(line.split(|byte| *byte == b' ').map(|token| Value::BulkString(token.to_vec())).collect())
    };
    let mut rows = split_lines(input);
    let master = parse_row(rows.next().unwrap_or_default());
    let replicas = rows.clone().filter(|line| !line.starts_with(b"+")).map(parse_row).collect();
    let sentinels = rows.filter_map(|line| line.strip_prefix(b"+")).map(parse_row).collect();
    if let Some(discovery) = build_sentinel_topology(&master, &Value::Array(replicas), &Value::Array(sentinels), None) {
        assert_valid_discovery(&discovery);
        assert_eq!(discovery.topology.primaries.len(), 1);
    }
}

/// Each member appears once with a valid address, and the topology refers only to members.
fn assert_valid_discovery(DiscoveryResult { members, topology }: &DiscoveryResult) {
    let mut addresses = HashSet::new();
    for member in members {
        let endpoint = Endpoint::Tcp { host: member.host.clone(), port: member.port, tls: false };
        assert_short_line(&member.host, 253);
        assert!(member.port > 0 && endpoint.to_string().parse::<Address>().is_ok(), "{endpoint}");
        assert!(addresses.insert(endpoint.to_string()));
    }
    assert!(topology.primaries.iter().chain(&topology.unreachable).all(|address| addresses.contains(&**address)));
    assert!(!matches!(topology.quorum, Quorum::Lost { usable, needed } if usable >= needed));
}
