// The fleet dashboard: all caches by descending severity, and the daemon's health.

import {
  SEVERITIES,
  createCacheVariable,
  createDashboard,
  createRow,
  createStatPanel,
  createTablePanel,
  createTimeSeriesPanel,
  createTimelinePanel,
  createValueMappings,
} from "./builders.js";
import { aggregateByNode, aggregateRateByNode, misses, reads, selectSeverityRank, weightByReads } from "./queries.js";
import {
  createExtraReadsPanel,
  createHitRatioPanel,
  createNodesDownPanel,
  createPagingIncidentsPanel,
  createReadsPanel,
} from "./summary.js";

const up = aggregateByNode("redis_up");

/** @param {string} metric */
const aggregateMaxByCache = (metric) => `max by (cache) (${aggregateByNode(metric)})`;

const nullRatio = weightByReads("cachewarden_null_ratio", "cache");
const roundTripTime = aggregateMaxByCache("cachewarden_round_trip_seconds");
const cpu = aggregateMaxByCache("cachewarden_cpu_ratio");

/** Limited to ten series, because a chart of a whole fleet is unreadable.
 * @param {string} title @param {string} unit @param {string} expr @param {string} description */
const createTopCachesPanel = (title, unit, expr, description) =>
  createTimeSeriesPanel(title, unit, { "{{cache}}": `topk(10, ${expr})` }).description(
    `${description} Shows the ten highest caches at each time.`,
  );

const cacheLink = {
  title: "Open this cache",
  url: "/d/cachewarden-cache?var-cache=${__value.text:percentencode}&${datasource:queryparam}&${__url_time_range}",
};

const cacheTable = createTablePanel(
  "Caches by severity",
  ["cache"],
  [
    ["State", "none", `${selectSeverityRank("cache")} or 0 * count by (cache) (${up})`],
    ["Nodes down", "none", `sum by (cache) (1 - ${up})`],
    ["Reads", "ops", `sum by (cache) (${reads})`],
    ["Hit ratio", "percentunit", weightByReads("cachewarden_hit_ratio", "cache")],
    ["Null ratio", "percentunit", nullRatio],
    ["Round-trip time", "s", roundTripTime],
    ["CPU", "percentunit", cpu],
    ["Memory", "percentunit", aggregateMaxByCache("cachewarden_memory_ratio")],
  ],
)
  .description(
    "Round-trip time, CPU and memory are maxima over the nodes. Memory is a share of maxmemory. An empty cell is unknown.",
  )
  .overrideByName("cache", [{ id: "links", value: [cacheLink] }])
  .overrideByName("State", [
    { id: "mappings", value: createValueMappings(SEVERITIES) },
    { id: "custom.cellOptions", value: { type: "color-background" } },
  ]);

export const fleet = createDashboard("fleet", "Fleet", "Every cache by descending severity, and the daemon's health.")
  .withVariable(createCacheVariable())
  .withPanel(createPagingIncidentsPanel())
  .withPanel(createExtraReadsPanel())
  .withPanel(createNodesDownPanel())
  .withPanel(createStatPanel("Nodes", "none", `count(${up})`).description("Monitored nodes, including replicas and sentinels."))
  .withPanel(createReadsPanel())
  .withPanel(createHitRatioPanel())
  .withPanel(cacheTable)
  .withPanel(
    createTimelinePanel("Incidents", "{{cache}}: {{kind}}", selectSeverityRank("cache, kind"), SEVERITIES).description(
      "One row for each cache and kind of incident in the time range, colored by severity.",
    ),
  )
  .withRow(createRow("Load"))
  .withPanel(createTopCachesPanel("Misses", "ops", `sum by (cache) (${misses})`, "Reads that miss, on all nodes."))
  .withPanel(createTopCachesPanel("Reads", "ops", `sum by (cache) (${reads})`, "Key lookups on all nodes."))
  .withPanel(createTopCachesPanel("Null ratio", "percentunit", nullRatio, "The share of reads that return a null result."))
  .withPanel(createTopCachesPanel("Round-trip time", "s", roundTripTime, "The duration of a poll, on the slowest node."))
  .withPanel(createTopCachesPanel("Main-thread CPU", "percentunit", cpu, "The main thread's utilization, on the busiest node."))
  .withPanel(
    createTopCachesPanel(
      "Memory",
      "bytes",
      aggregateMaxByCache("cachewarden_cache_memory_bytes"),
      "Memory used by all primaries.",
    ),
  )
  .withRow(createRow("Daemon"))
  .withPanel(
    createTimeSeriesPanel("Polls", "ops", {
      succeeded: `sum(${aggregateRateByNode("cachewarden_polls_total")})`,
      failed: `sum(${aggregateRateByNode("cachewarden_poll_failures_total")})`,
    }).description("Polls of all nodes. A failed poll returns no sample."),
  )
  .withPanel(
    createTopCachesPanel(
      "Probe overhead",
      "percentunit",
      aggregateMaxByCache("cachewarden_probe_cpu_ratio"),
      "The estimated share of one core that the daemon's probes use, on the node where it is largest.",
    ),
  )
  .withPanel(
    createTimeSeriesPanel("Notifications", "none", {
      "{{receiver}}: {{outcome}}": "sum by (receiver, outcome) (increase(cachewarden_deliveries_total[$__rate_interval]))",
      "{{receiver}}: queued": "sum by (receiver) (cachewarden_outbox_waiting)",
    }).description("Delivery attempts by outcome, and the length of each receiver's queue. The cache variable does not apply."),
  );
