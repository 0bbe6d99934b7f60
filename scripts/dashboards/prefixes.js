// The cache dashboard's panels by key prefix, aggregated over the cache's nodes.

import { createTablePanel, createTimeSeriesPanel } from "./builders.js";
import { CACHE_SELECTOR, aggregateByNode, selectNodesByRole } from "./queries.js";

/** @param {string} metric */
const aggregateByNodePrefix = (metric) => `max by (cache, node, prefix) (${metric}{${CACHE_SELECTOR}})`;

/** Excludes replicas, which hold copies of the same keys. @param {string} expr */
const filterPrimaries = (expr) => `${expr} and on (cache, node) ${selectNodesByRole("master")}`;

/** @param {string} expr */
const sumByPrefix = (expr) => `sum by (cache, prefix) (${expr})`;

const nodeReads = aggregateByNodePrefix("cachewarden_prefix_reads_per_second");
const nodeHitRatio = aggregateByNodePrefix("cachewarden_prefix_hit_ratio");
const reads = sumByPrefix(nodeReads);
const hits = sumByPrefix(`${nodeReads} * ${nodeHitRatio}`);
const hitRatio = `${hits} / (${sumByPrefix(`${nodeReads} and ${nodeHitRatio}`)} > 0)`;
const memory = sumByPrefix(filterPrimaries(aggregateByNodePrefix("cachewarden_prefix_memory_bytes")));
// The nodes are sampled independently, so their errors add in quadrature.
const memoryError = `${sumByPrefix(filterPrimaries(`${aggregateByNodePrefix("cachewarden_prefix_memory_error_bytes")} ^ 2`))} ^ 0.5`;
// If the nodes infer different roles, the most frequent one applies.
const roleCounts = `count by (cache, prefix, role) (cachewarden_prefix_role_info{${CACHE_SELECTOR}})`;
const role = `max by (cache, prefix, role) (topk by (cache, prefix) (1, ${roleCounts}))`;
const isCacheAside = `cachewarden_prefix_role_info{${CACHE_SELECTOR}, role="cache_aside"}`;

export const prefixTable = createTablePanel(
  "Prefixes",
  ["cache", "prefix", "role"],
  [
    ["Memory", "bytes", memory],
    ["Margin of error", "bytes", memoryError],
    ["Keys", "short", sumByPrefix(filterPrimaries(aggregateByNodePrefix("cachewarden_prefix_keys")))],
    ["Reads", "ops", reads],
    ["Hit ratio", "percentunit", hitRatio],
    ["Saved reads per GB", "ops", `${hits} / (${memory} > 0) * 1e9 and on (cache, prefix) ${isCacheAside}`],
  ],
  [role],
).description(
  "Each node's largest and most read prefixes. Memory is estimated from the primaries' key samples, with a 95% margin of error. " +
    "Saved reads per GB is the return on memory: hits a second for each GB of a cache-aside prefix. An empty cell is unknown.",
);

export const prefixMemoryPanel = createTimeSeriesPanel("Memory by prefix", "bytes", {
  "{{prefix}}": memory,
  unattributed: `sum(${filterPrimaries(aggregateByNode("cachewarden_unattributed_memory_bytes"))})`,
}).description("Estimated from the primaries' key samples. Shows which prefix grew before a `memory` or `eviction` incident.");

export const prefixHitRatioPanel = createTimeSeriesPanel("Hit ratio by prefix", "percentunit", { "{{prefix}}": hitRatio })
  .max(1)
  .description("From captures or application reports. In a `fill_failure`, one prefix's hit ratio falls as its keys expire.");

export const prefixReadsPanel = createTimeSeriesPanel("Reads by prefix", "ops", { "{{prefix}}": reads }).description(
  "From captures or application reports. In a `key_change`, reads move from one prefix to a new one.",
);
