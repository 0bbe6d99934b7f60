//! Compares the daemon's `redis_*` series with those of Debian's redis_exporter, on the same servers.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use crate::support::{Cluster, Daemon, Process, Redis, allocate_port, fetch_url, wait_until};

/// Prefixes of the exporter's families that the daemon intentionally omits. `docs/exporter.md` gives the reasons.
const OMITTED_PREFIXES: [&str; 4] =
    ["redis_exporter_", "redis_last_key_groups_", "redis_target_scrape_request_errors_total", "redis_db_keys_cached"];
/// Labels that newer exporter versions add, and `message`, which contains error text.
const IGNORED_LABELS: [&str; 6] =
    ["cache", "node", "master_replid", "valkey_version", "valkey_release_stage", "message"];
/// Gauges that change between scrapes, on their own or because of the scraping connections.
const VOLATILE_GAUGES: [&str; 13] = [
    "allocator_",
    "mem_",
    "memory_used",
    "client_recent",
    "connected_clients",
    "_lag_",
    "last_io",
    "latency_percentiles",
    "avg_ttl",
    "start_time",
    "clients_in_timeout",
    "blocked_clients",
    "pubsub",
];

/// Every name in Grafana's dashboard 763, the exporter's mixin, and awesome-prometheus-alerts.
const REQUIRED_FAMILIES: &str = "blocked_clients commands_duration_seconds_total commands_total connected_clients db_keys db_keys_expiring \
    evicted_keys_total expired_keys_total keyspace_hits_total keyspace_misses_total memory_max_bytes memory_used_bytes \
    net_input_bytes_total net_output_bytes_total up uptime_in_seconds connected_slaves master_last_io_seconds_ago \
    mem_fragmentation_ratio memory_used_rss_bytes cluster_slots_fail cluster_slots_pfail cluster_state total_system_memory_bytes \
    config_maxclients instance_info rdb_last_save_timestamp_seconds rejected_connections_total";

type Series = BTreeMap<(String, BTreeSet<String>), f64>;

pub fn scrape_node(url: &str, node: &Redis) -> Option<(Series, BTreeMap<String, String>)> {
    let exposition = fetch_url("GET", &format!("{url}/scrape?target={}", node.url()), &[], "")?.1;
    let types = exposition
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '))
        .map(|(name, kind)| (name.into(), kind.into()));
    let series = exposition
        .lines()
        .filter(|line| line.starts_with("redis_") && !OMITTED_PREFIXES.iter().any(|start| line.starts_with(start)))
        .map(|line| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.trim_end_matches("\"}").split_once('{').unwrap_or((series, ""));
            let labels = labels
                .split_terminator("\",")
                .filter(|label| !IGNORED_LABELS.contains(&label.split('=').next().unwrap()));
            ((name.to_owned(), labels.map(str::to_owned).collect()), value.parse().unwrap())
        });
    Some((series.collect(), types.collect()))
}

/// Lists the exporter's series that the daemon lacks, or reports outside the range of the exporter's values before and
/// after the daemon's scrape.
fn list_differences(exporter: &str, daemon: &Daemon, node: &Redis) -> Vec<String> {
    let (before, types) = scrape_node(exporter, node).unwrap();
    super::wait_for_polls(daemon, node.port, 2.0);
    let ((actual, actual_types), (after, _)) =
        (scrape_node(&daemon.url, node).unwrap(), scrape_node(exporter, node).unwrap());
    let is_sentinel = before.keys().any(|(name, _)| name == "redis_sentinel_masters");
    let mismatches = before.iter().filter_map(|(series @ (name, labels), &value_before)| {
        // The exporter reports empty databases for a sentinel, and the daemon's percentiles for monitoring commands are
        // up to 30 s old.
        let is_monitoring =
            labels.iter().any(|label| label.starts_with("cmd=") && !matches!(&label[5..], "get" | "set" | "eval"));
        if (is_sentinel && name.starts_with("redis_db_")) || (is_monitoring && name.contains("percentiles")) {
            return None;
        }
        let (Some(&value), value_after) = (actual.get(series), after.get(series).copied().unwrap_or(value_before))
        else {
            return Some(format!("{series:?} is missing"));
        };
        let is_slow_counter = name.contains("cluster_stats") || name.contains("cluster_messages");
        let is_in_range = (value_before.min(value_after) - 1e-9..=value_before.max(value_after) + 1e-9)
            .contains(&value)
            || (is_slow_counter && value <= value_after);
        (!is_in_range && !VOLATILE_GAUGES.iter().any(|part| name.contains(part)))
            .then(|| format!("{series:?} is {value}, expected {value_before} to {value_after}"))
    });
    // That family has been a counter since exporter 1.45.
    let type_mismatches = types.iter().filter(|(name, kind)| {
        actual_types.get(*name).is_some_and(|actual| actual != *kind) && !name.contains("time_cap_reached")
    });
    mismatches.chain(type_mismatches.map(|(name, kind)| format!("{name} is not a {kind}"))).collect()
}

#[test]
fn series_match_redis_exporter_in_name_and_value() {
    let primary = Redis::start(&[
        "--repl-diskless-sync-delay",
        "0",
        "--latency-monitor-threshold",
        "500",
        "--slowlog-log-slower-than",
        "200000",
    ]);
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
    let (cluster, sentinel) = (Cluster::start(3, 0), Redis::start(&["--sentinel"]));
    wait_until("the replica", || replica.call::<String>("INFO").contains("master_link_status:up").then_some(()));
    sentinel.call::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", primary.port));
    wait_until("the sentinel", || sentinel.call::<String>("INFO").contains("slaves=1").then_some(()));
    primary.call::<()>("SET a 1 EX 9000");
    primary.call::<String>("GET a");
    let slow_script = "local t=redis.call('TIME')[1] while redis.call('TIME')[1]-t<2 do for i=1,1e5 do end end return redis.error_reply('ODD no')";
    assert!(redis::cmd("EVAL").arg(slow_script).arg(0).exec(&mut primary.connect()).is_err());

    let nodes = [&primary, &replica, &cluster.nodes[0], &sentinel];
    let daemon =
        Daemon::start(&nodes.map(|node| format!("[[cache]]\nurl = \"{}\"\ndiscover = false\n", node.url())).concat());
    let (listen, mut command) = (format!("127.0.0.1:{}", allocate_port()), Command::new("prometheus-redis-exporter"));
    let _exporter = Process::spawn(
        command.args(["--redis.addr=", "--include-system-metrics", "--web.listen-address", &listen]),
        &daemon.resolve_path("exporter.log"),
    );
    let exporter = format!("http://{listen}");
    wait_until("the exporter", || scrape_node(&exporter, &primary));
    super::wait_for_polls(&daemon, primary.port, 3.0);
    for node in nodes {
        // Under load a gauge may change twice between two scrapes, so the comparison is retried.
        let attempts = (0..4).map(|_| list_differences(&exporter, &daemon, node));
        let mut last_mismatches = Vec::new();
        assert!(
            attempts
                .inspect(|mismatches| last_mismatches.clone_from(mismatches))
                .any(|mismatches| mismatches.is_empty()),
            "{last_mismatches:#?}"
        );
    }
    let exposition = daemon.get_metrics();
    REQUIRED_FAMILIES.split(' ').for_each(|name| assert!(exposition.contains(&format!("\nredis_{name}{{")), "{name}"));
}
