//! The `cachewarden_*` families that come from the engine.

use std::collections::BTreeMap;

use strum::VariantArray;

use super::ScrapeCacheEntry;
use super::exposition::{ExpositionWriter, Family};
use crate::engine::view::{CacheTotals, KeyspaceUsage, NodeView, PrefixView, ProbeView};
use crate::model::{Incident, Signal};

const HIT_RATIO: Family = Family::gauge(
    "cachewarden_hit_ratio",
    "Share of the last second's reads that hit, excluding cachewarden's probes.",
);
const USUAL: Family =
    Family::gauge("cachewarden_signal_usual", "A signal's usual value for this time, in the signal's unit.");
const FLUCTUATION: Family =
    Family::gauge("cachewarden_signal_fluctuation", "A signal's usual fluctuation, in the signal's unit.");
const MULTIPLE: Family =
    Family::gauge("cachewarden_signal_multiple", "How many usual fluctuations a signal is above its usual value.");
const LINK_UP: Family =
    Family::gauge("cachewarden_replication_link_up", "On a replica, 1 while the link to its primary is up.");
const NULL_SOURCE: Family =
    Family::gauge("cachewarden_null_source_info", "Where the null share comes from: reports or capture.");
const PREFIX_NULL_RATIO: Family =
    Family::gauge("cachewarden_prefix_null_ratio", "The null share of one of the most read prefixes.");
const PREFIX_USUAL_NULL_RATIO: Family =
    Family::gauge("cachewarden_prefix_usual_null_ratio", "The usual null share of that prefix.");
const SOURCE_REFUSED: Family =
    Family::gauge("cachewarden_source_refused", "1 for a source of evidence that the node refuses.");
const POLLS: Family = Family::counter("cachewarden_polls_total", "Polls that returned a sample.");
const POLL_FAILURES: Family = Family::counter("cachewarden_poll_failures_total", "Polls that returned no sample.");
const BUDGET_USED: Family = Family::gauge(
    "cachewarden_probe_cpu_ratio",
    "Estimated share of a core that probes used on the node over the last minute.",
);
const BUDGET: Family =
    Family::gauge("cachewarden_probe_budget_ratio", "The share of a core that probes may currently use on the node.");
const PROBE_CPU: Family =
    Family::counter("cachewarden_probe_cpu_seconds_total", "Estimated CPU time that probes have used on the node.");
const CAPTURES: Family = Family::counter("cachewarden_captures_total", "Captures taken.");
const CAPTURED_BYTES: Family = Family::counter("cachewarden_captured_bytes_total", "Bytes read in captures.");
const SKIPPED_CAPTURES: Family =
    Family::counter("cachewarden_captures_skipped_total", "Requested captures that were skipped.");
const SKIP_REASON: Family =
    Family::gauge("cachewarden_capture_skipped_info", "Why the last requested capture was skipped.");
const SAMPLED_KEYS: Family = Family::counter("cachewarden_sampled_keys_total", "Keys read by the key sample.");
const OPEN_INCIDENTS: Family = Family::gauge("cachewarden_incidents_open", "Open incidents, by kind and severity.");
const EXTRA_READS: Family = Family::gauge(
    "cachewarden_incident_extra_reads_per_second",
    "Peak extra database reads that open incidents cause.",
);
const UNATTRIBUTED_MEMORY: Family =
    Family::gauge("cachewarden_unattributed_memory_bytes", "Memory of keys and values that no prefix accounts for.");
const SAMPLE_AGE: Family =
    Family::gauge("cachewarden_key_sample_age_seconds", "Mean age of the samples behind the prefixes' sizes.");
const MEMORY_FULL: Family =
    Family::gauge("cachewarden_memory_full_seconds", "Time until a node that cannot evict is forecast to be full.");
const PREFIX_ROLE: Family = Family::gauge("cachewarden_prefix_role_info", "What the application uses a prefix for.");

type GetPrefixValue = fn(&PrefixView) -> Option<f64>;

const PREFIX_FAMILIES: [(&str, &str, GetPrefixValue); 8] = [
    ("cachewarden_prefix_memory_bytes", "Estimated memory of a prefix's keys and values.", |view| view.bytes),
    ("cachewarden_prefix_memory_error_bytes", "Half of that estimate's 95% interval.", PrefixView::get_bytes_error),
    ("cachewarden_prefix_keys", "Estimated number of a prefix's keys.", |view| view.keys),
    ("cachewarden_prefix_reads_per_second", "Reads of a prefix.", |view| view.reads_per_second),
    ("cachewarden_prefix_hit_ratio", "Share of a prefix's reads that hit.", |view| view.hit_ratio),
    ("cachewarden_prefix_persistent_ratio", "Share of a prefix's keys without a TTL.", |view| view.persistent_ratio),
    ("cachewarden_prefix_mean_ttl_seconds", "Mean remaining TTL of a prefix's keys.", |view| view.mean_ttl_seconds),
    ("cachewarden_prefix_unread_bytes", "A prefix's memory, if it is written and never hit.", |view| view.unread_bytes),
];

fn get_signal_family(signal: Signal) -> Family {
    let (name, help) = match signal {
        Signal::Reads => ("cachewarden_reads_per_second", "Key lookups, excluding cachewarden's probes."),
        Signal::MissRatio => {
            ("cachewarden_miss_ratio", "Share of the last second's reads that missed, excluding cachewarden's probes.")
        }
        Signal::NullRatio => ("cachewarden_null_ratio", "Share of reads that return a null result."),
        Signal::RoundTrip => ("cachewarden_round_trip_seconds", "Round-trip time of a poll on an open connection."),
        Signal::ExecutionTime => {
            ("cachewarden_execution_seconds", "Mean time that a command runs, excluding blocking commands.")
        }
        Signal::Cpu => ("cachewarden_cpu_ratio", "Share of the time that the main thread is busy."),
        Signal::Memory => ("cachewarden_memory_ratio", "Share of maxmemory in use."),
        Signal::Evictions => ("cachewarden_evictions_per_second", "Keys evicted."),
        Signal::Expiries => ("cachewarden_expiries_per_second", "Expired keys removed."),
        Signal::Clients => ("cachewarden_clients", "Connected clients."),
        Signal::Threads => ("cachewarden_threads", "Threads that serve clients."),
        Signal::Errors => ("cachewarden_errors_per_second", "Error replies, excluding redirections."),
        Signal::ReplicationLag => {
            ("cachewarden_replication_lag_seconds", "Time since the slowest replica acknowledged.")
        }
        Signal::BackendLatency => {
            ("cachewarden_backend_latency_seconds", "Mean time of a database read, as applications report it.")
        }
    };
    Family::gauge(name, help)
}

/// Rounds to 6 decimals, or 9 below 0.001. This preserves microseconds, and removes about 12 digits of noise per line.
fn round_value(value: f64) -> f64 {
    if value.abs() < 0.001 { (value * 1e9).round() / 1e9 } else { (value * 1e6).round() / 1e6 }
}

pub fn write_node_view(writer: &mut ExpositionWriter, view: &NodeView, entry: &ScrapeCacheEntry) {
    for (&signal, (value, estimate)) in Signal::VARIANTS.iter().zip(view.signals) {
        writer.add_sample(&get_signal_family(signal), &[], value.map(round_value));
        let (Some(estimate), labels) = (estimate, &[("signal", signal.name().as_bytes())]) else { continue };
        writer.add_sample(&USUAL, labels, round_value(estimate.usual));
        writer.add_sample(&FLUCTUATION, labels, round_value(estimate.fluctuation));
        writer.add_sample(
            &MULTIPLE,
            labels,
            value.map(|value| (estimate.compute_multiple(value) * 100.0).round() / 100.0),
        );
    }
    writer.add_sample(
        &HIT_RATIO,
        &[],
        view.signals[Signal::MissRatio as usize].0.map(|miss_ratio| round_value(1.0 - miss_ratio)),
    );
    writer.add_sample(&LINK_UP, &[], view.link_up.map(f64::from));
    if let Some(source) = view.null_source {
        writer.add_sample(&NULL_SOURCE, &[("source", source.as_bytes())], 1.0);
    }
    for (prefix, share, usual) in &view.prefix_nulls {
        writer.add_sample(&PREFIX_NULL_RATIO, &[("prefix", prefix.as_bytes())], *share);
        writer.add_sample(&PREFIX_USUAL_NULL_RATIO, &[("prefix", prefix.as_bytes())], *usual);
    }
    for &source in &view.refused_sources {
        writer.add_sample(&SOURCE_REFUSED, &[("source", <&str>::from(source).as_bytes())], 1.0);
    }
    let (poll_count, failure_count) = entry.get_poll_counts();
    writer.add_sample(&POLLS, &[], poll_count as f64);
    writer.add_sample(&POLL_FAILURES, &[], failure_count as f64);
    write_probes(writer, &view.probes);
}

pub fn write_keyspace_usage(writer: &mut ExpositionWriter, usage: &KeyspaceUsage) {
    writer.add_sample(&UNATTRIBUTED_MEMORY, &[], usage.unattributed_bytes);
    writer.add_sample(&SAMPLE_AGE, &[], usage.sample_age_seconds);
    writer.add_sample(&MEMORY_FULL, &[], usage.memory_forecast.as_ref().map(|forecast| forecast.full_in_seconds));
    for view in &usage.prefixes {
        let prefix_label = ("prefix", view.prefix.as_bytes());
        for (name, help, get_value) in PREFIX_FAMILIES {
            writer.add_sample(&Family::gauge(name, help), &[prefix_label], get_value(view).map(round_value));
        }
        if let Some(role) = view.role {
            writer.add_sample(&PREFIX_ROLE, &[prefix_label, ("role", <&str>::from(role).as_bytes())], 1.0);
        }
    }
}

pub fn write_cache_totals(writer: &mut ExpositionWriter, totals: &CacheTotals) {
    let families = [
        ("cachewarden_cache_nodes", "A cache's nodes.", Some(totals.nodes)),
        ("cachewarden_cache_nodes_up", "A cache's nodes that are serving.", Some(totals.nodes_up)),
        ("cachewarden_cache_reads_per_second", "Key lookups on all of a cache's nodes.", totals.reads),
        (
            "cachewarden_cache_hit_ratio",
            "Share of a cache's lookups that hit.",
            totals.miss_ratio.map(|miss_ratio| 1.0 - miss_ratio),
        ),
        ("cachewarden_cache_null_ratio", "Share of a cache's reads that return a null result.", totals.null_ratio),
        ("cachewarden_cache_keys", "Keys on a cache's serving primaries.", totals.keys),
        ("cachewarden_cache_memory_bytes", "Memory used by a cache's serving primaries.", totals.memory),
    ];
    families
        .into_iter()
        .for_each(|(name, help, value)| writer.add_sample(&Family::gauge(name, help), &[], value.map(round_value)));
}

fn write_probes(writer: &mut ExpositionWriter, probes: &ProbeView) {
    writer.add_sample(&BUDGET_USED, &[], round_value(probes.used_cpu_share));
    writer.add_sample(&BUDGET, &[], probes.allowed_cpu_share);
    writer.add_sample(&PROBE_CPU, &[], round_value(probes.cpu_seconds));
    writer.add_sample(&CAPTURES, &[], probes.captures as f64);
    writer.add_sample(&CAPTURED_BYTES, &[], probes.captured_bytes);
    writer.add_sample(&SKIPPED_CAPTURES, &[], probes.skipped_captures as f64);
    writer.add_sample(&SAMPLED_KEYS, &[], probes.sampled_keys as f64);
    if let Some(reason) = probes.skip_reason {
        writer.add_sample(&SKIP_REASON, &[("reason", reason.as_bytes())], 1.0);
    }
}

pub fn write_incidents<'a>(writer: &mut ExpositionWriter, incidents: impl Iterator<Item = &'a Incident>) {
    let mut groups: BTreeMap<_, (f64, Option<f64>)> = BTreeMap::new();
    for incident in incidents {
        let (count, extra_reads) = groups.entry((&incident.cache, incident.kind, incident.severity)).or_default();
        *count += 1.0;
        *extra_reads = incident.extra_reads.or(*extra_reads);
    }
    for ((cache, kind, severity), (count, extra_reads)) in groups {
        writer.start_scope(&[
            ("cache", cache.as_bytes()),
            ("kind", kind.name().as_bytes()),
            ("severity", severity.name().as_bytes()),
        ]);
        writer.add_sample(&OPEN_INCIDENTS, &[], count);
        writer.add_sample(&EXTRA_READS, &[], extra_reads);
    }
}
