// PromQL that the dashboards share. Two daemons may watch one node, so a node's series are merged before any sum.

export const CACHE_SELECTOR = 'cache=~"$cache"';
export const NODE_SELECTOR = `${CACHE_SELECTOR}, node=~"$node"`;

/** @param {string} metric @param {string} selector */
export const aggregateByNode = (metric, selector = CACHE_SELECTOR) => `max by (cache, node) (${metric}{${selector}})`;

/** @param {string} metric @param {string} selector */
export const aggregateRateByNode = (metric, selector = CACHE_SELECTOR) =>
  `max by (cache, node) (rate(${metric}{${selector}}[$__rate_interval]))`;

export const reads = aggregateByNode("cachewarden_reads_per_second");
export const misses = `${reads} * ${aggregateByNode("cachewarden_miss_ratio")}`;

/** One series for each node that has `role`. @param {"master" | "slave" | "sentinel"} role */
export const selectNodesByRole = (role) => aggregateByNode("redis_instance_info", `${CACHE_SELECTOR}, role="${role}"`);

/** The mean of a ratio over several nodes, weighted by each node's read rate.
 * @param {string} metric @param {string} groupLabels */
export function weightByReads(metric, groupLabels = "") {
  const share = aggregateByNode(metric);
  return `sum by (${groupLabels}) (${reads} * ${share}) / (sum by (${groupLabels}) (${reads} and ${share}) > 0)`;
}

/** A sum that is zero if it has no terms, but only while the daemon is scraped: unknown is not zero.
 * @param {string} terms */
export const sumOrZero = (terms) => `sum(${terms}) or 0 * max(cachewarden_build_info)`;

/** The maximum since the previous data point, so that an event shorter than the step is still visible.
 * @param {string} selector */
export const selectIntervalMax = (selector) => `max_over_time(${selector}[$__interval]) or ${selector}`;

/** @param {string} severities */
export const selectIncidents = (severities) => `cachewarden_incidents_open{${CACHE_SELECTOR}, severity=~"${severities}"}`;

export const PAGING_SEVERITIES = "warning|critical";
export const pagingIncidents = `max by (cache, kind, severity) (${selectIncidents(PAGING_SEVERITIES)})`;
export const extraReads = `max by (cache, kind) (cachewarden_incident_extra_reads_per_second{${CACHE_SELECTOR}, severity!="watch"})`;

/** 1 for watch, 2 for warning and 3 for critical. @param {string} groupLabels */
export function selectSeverityRank(groupLabels) {
  const ranks = ["watch", "warning", "critical"].map(
    (name, index) => `(${selectIntervalMax(selectIncidents(name))}) * 0 + ${index + 1}`,
  );
  return `max by (${groupLabels}) (${ranks.join(" or ")})`;
}
