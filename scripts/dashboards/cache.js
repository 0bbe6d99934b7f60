// The cache dashboard: incidents, prefixes and topology, then the signals of each selected node with their baseline bands.
// Every incident kind is named, between backticks, in the description of a panel that shows its evidence.

import { createBaselinePanel } from "./bands.js";
import {
  SEVERITIES,
  createDashboard,
  createLabelVariable,
  createRow,
  createStatPanel,
  createTimeSeriesPanel,
  createTimelinePanel,
} from "./builders.js";
import { prefixHitRatioPanel, prefixMemoryPanel, prefixReadsPanel, prefixTable } from "./prefixes.js";
import {
  CACHE_SELECTOR,
  NODE_SELECTOR,
  aggregateByNode,
  aggregateRateByNode,
  misses,
  reads,
  selectSeverityRank,
  weightByReads,
} from "./queries.js";
import {
  createExtraReadsPanel,
  createHitRatioPanel,
  createNodesDownPanel,
  createPagingIncidentsPanel,
  createReadsPanel,
} from "./summary.js";
import { nodeRolesPanel, quorumPanel, slotsPanel } from "./topology.js";

/** @param {string} metric */
const aggregateByPrefix = (metric) => `max by (prefix) (${metric}{${NODE_SELECTOR}})`;

/** The eight highest rates of a counter. @param {string} metric @param {string} label */
const selectTopRates = (metric, label) => `topk(8, max by (${label}) (rate(${metric}{${NODE_SELECTOR}}[$__rate_interval])))`;

const overviewPanels = [
  createPagingIncidentsPanel(),
  createExtraReadsPanel(),
  createNodesDownPanel(),
  createReadsPanel(),
  createHitRatioPanel(),
  createStatPanel("Null ratio", "percentunit", weightByReads("cachewarden_null_ratio")).description(
    "The share of reads that return a null result, over all nodes. Requires captures or application reports.",
  ),
  createTimelinePanel("Incidents", "{{kind}}", selectSeverityRank("kind"), SEVERITIES).description(
    "One row for each kind of incident in the time range, colored by severity.",
  ),
  createTimeSeriesPanel("Misses, expiries and evictions", "ops", {
    misses: `sum(${misses})`,
    expiries: `sum(${aggregateByNode("cachewarden_expiries_per_second")})`,
    evictions: `sum(${aggregateByNode("cachewarden_evictions_per_second")})`,
  }).description(
    "Misses rise with expiries in an `avalanche`, and after evictions in an `eviction`. " +
      "They rise alone in a `penetration`, `breakdown`, `cold_start`, `key_change` or `fill_failure`.",
  ),
  createTimeSeriesPanel("Deviation from baseline", "none", {
    "{{signal}}": `max by (signal) (cachewarden_signal_multiple{${CACHE_SELECTOR}})`,
  }).description("Each signal's distance above its baseline, in usual fluctuations, on the node where it is largest."),
  createTimeSeriesPanel("Reads by node", "ops", { "{{node}}": reads }).description(
    "One node is far above the others in a `hot_shard`. All fall to near zero in a `traffic_loss`.",
  ),
];

const nodePanels = [
  createBaselinePanel(
    "Miss ratio",
    "percentunit",
    "miss_ratio",
    "cachewarden_miss_ratio",
    "The share of reads that miss. A sustained rise with no identified cause is a `miss_surge`.",
  ),
  createBaselinePanel("Reads", "ops", "reads", "cachewarden_reads_per_second", "Key lookups, excluding the daemon's probes."),
  createBaselinePanel(
    "Null ratio",
    "percentunit",
    "null_ratio",
    "cachewarden_null_ratio",
    "The share of reads that return a null result. It rises with the miss ratio in a `penetration`, and alone in a `null_surge`.",
  ),
  createTimeSeriesPanel("Null ratio by prefix", "percentunit", {
    "{{prefix}}": aggregateByPrefix("cachewarden_prefix_null_ratio"),
    "{{prefix}} baseline": aggregateByPrefix("cachewarden_prefix_usual_null_ratio"),
  }).description("The share of reads that return a null result, for the most read prefixes."),
  createBaselinePanel(
    "Round-trip time",
    "s",
    "round_trip",
    "cachewarden_round_trip_seconds",
    "The duration of a poll on an open connection. It is high in a `latency` incident, and spikes or has gaps in a `stall`.",
  ),
  createBaselinePanel(
    "Mean execution time",
    "s",
    "execution_time",
    "cachewarden_execution_seconds",
    "The mean duration of a command on the server, excluding blocking commands.",
  ),
  createBaselinePanel(
    "Main-thread CPU",
    "percentunit",
    "cpu",
    "cachewarden_cpu_ratio",
    "The utilization of the thread that runs all commands. It approaches 100% in a `cpu` incident.",
  ),
  createTimeSeriesPanel("Time spent, by command", "percentunit", {
    "{{cmd}}": selectTopRates("redis_commands_duration_seconds_total", "cmd"),
  }).description("The share of each second that the eight most expensive commands take."),
  createTimeSeriesPanel("Calls, by command", "ops", { "{{cmd}}": selectTopRates("redis_commands_total", "cmd") }).description(
    "The eight most frequent commands, including the daemon's probes.",
  ),
  createTimeSeriesPanel("Memory", "bytes", {
    used: aggregateByNode("redis_memory_used_bytes", NODE_SELECTOR),
    resident: aggregateByNode("redis_memory_used_rss_bytes", NODE_SELECTOR),
    maxmemory: `${aggregateByNode("redis_memory_max_bytes", NODE_SELECTOR)} > 0`,
  }).description("At maxmemory the node evicts keys, or rejects writes in a `memory` incident."),
  createBaselinePanel("Evictions", "ops", "evictions", "cachewarden_evictions_per_second", "Keys evicted at maxmemory."),
  createBaselinePanel(
    "Expiries",
    "ops",
    "expiries",
    "cachewarden_expiries_per_second",
    "Expired keys removed. An `expiry_forecast` predicts a spike here.",
  ),
  createTimeSeriesPanel("Keys", "short", {
    all: `sum(max by (db) (redis_db_keys{${NODE_SELECTOR}}))`,
    "with a TTL": `sum(max by (db) (redis_db_keys_expiring{${NODE_SELECTOR}}))`,
  }).description("Keys in all databases. The count drops at the start of a `cold_start`."),
  createBaselinePanel("Clients", "short", "clients", "cachewarden_clients", "Connected clients."),
  createTimeSeriesPanel("Connections", "ops", {
    accepted: aggregateRateByNode("redis_connections_received_total", NODE_SELECTOR),
    rejected: aggregateRateByNode("redis_rejected_connections_total", NODE_SELECTOR),
  }).description("New connections. The node rejects them at maxclients, in a `connections` incident."),
  createBaselinePanel(
    "Errors",
    "ops",
    "errors",
    "cachewarden_errors_per_second",
    "Error replies, excluding redirections. A rise that no other kind explains is an `anomaly`.",
  ),
  createTimeSeriesPanel("Errors, by code", "ops", { "{{err}}": selectTopRates("redis_errors_total", "err") })
    .noValue("No errors")
    .description("The eight most frequent error codes. Requires Redis 6.2 or later."),
  createTimeSeriesPanel("Network", "Bps", {
    in: aggregateRateByNode("redis_net_input_bytes_total", NODE_SELECTOR),
    out: aggregateRateByNode("redis_net_output_bytes_total", NODE_SELECTOR),
  }).description("Bytes that the node receives and sends."),
  createTimeSeriesPanel("Replication lag", "s", {
    "slowest replica": aggregateByNode("cachewarden_replication_lag_seconds", NODE_SELECTOR),
  })
    .span(12)
    .noValue("No replicas")
    .description("On a primary, the time since its slowest replica acknowledged. It grows in a `replication` incident."),
  createTimeSeriesPanel("Threads", "none", { threads: aggregateByNode("cachewarden_threads", NODE_SELECTOR) })
    .span(12)
    .decimals(0)
    .description("Threads that serve clients."),
];

export const cache = createDashboard(
  "cache",
  "Cache",
  "One cache: its incidents, its prefixes, and each signal against its baseline.",
)
  // As a multi-value variable it is escaped for `=~`, which names such as [::1]:6379 need.
  .withVariable(createLabelVariable("cache", "redis_up").multi(true))
  .withVariable(createLabelVariable("node", `redis_up{${CACHE_SELECTOR}}`).multi(true).includeAll(true));

overviewPanels.forEach((panel) => cache.withPanel(panel));
cache
  .withRow(createRow("Keyspace"))
  .withPanel(prefixTable)
  .withPanel(prefixMemoryPanel)
  .withPanel(prefixHitRatioPanel)
  .withPanel(prefixReadsPanel)
  .withRow(createRow("Topology"))
  .withPanel(nodeRolesPanel)
  .withPanel(slotsPanel)
  .withPanel(quorumPanel)
  .withRow(createRow("Node $node").repeat("node"));
nodePanels.forEach((panel) => cache.withPanel(panel));
