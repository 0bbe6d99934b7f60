// The fleet view, by descending severity. The daemon searches and sorts, so the cost here is independent of fleet size.

import { createResponseCache, fetchJson } from "../api.js";
import { renderSparkline } from "../chart.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  buildCacheUrl,
  buildIncidentUrl,
  getPageOffset,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderLabelChips,
  renderMutedText,
  renderPagination,
  renderTable,
  renderTile,
} from "../components.js";
import { createFilterControls, readFilters } from "../filters.js";
import {
  capitalizeText,
  formatCount,
  formatIncidentAge,
  formatMemory,
  formatNumber,
  formatPercent,
  formatSignalValue,
  getKindTitle,
  getSignalTitle,
} from "../format.js";
import { renderProtectionErrors, renderReceiverErrors } from "../status.js";

const HEALTH_CHOICES = ["critical", "warning", "watch", "unknown", "learning", "healthy"].map((health) => [
  health,
  capitalizeText(health),
]);
const STATUS_MAX_AGE_SECONDS = 5;

const getCachedStatus = createResponseCache();

/** @type {import("../app.js").View} */
export async function loadFleetView(query) {
  const [filters, offset] = [
    readFilters(query, { search: "search", health: "health" }),
    getPageOffset(query, "caches"),
  ];
  /** @type {[Overview, [Protection, { receivers: Receiver[] }]]} */
  const [{ totals, matching, caches }, [protection, { receivers }]] = await Promise.all([
    fetchJson("caches", { ...filters, offset, limit: PAGE_SIZE, brief: true }),
    getCachedStatus("", STATUS_MAX_AGE_SECONDS, () => Promise.all([fetchJson("protection"), fetchJson("receivers")])),
  ]);
  const controls = createFilterControls(query, "caches");
  const renderView = () => [
    h("div.heading", null, h("h1", null, formatHeading(totals))),
    renderReceiverErrors(receivers),
    renderProtectionErrors(protection),
    renderTotals(totals),
    renderCard(
      "Caches",
      h(
        "div.filters",
        null,
        controls.renderSearch("search", "Name, label, address or state"),
        controls.renderSelect("health", "Health", HEALTH_CHOICES),
      ),
      caches.length > 0 ? h("div.fleet", null, renderCacheTable(caches)) : renderEmptyState("No caches match."),
      renderPagination("caches", offset, matching),
    ),
  ];
  return { title: totals.in_trouble ? `(${totals.in_trouble}) Fleet` : "Fleet", render: renderView };
}

/** @param {Overview["totals"]} totals */
function formatHeading({ in_trouble: unhealthyCount, unknown: unknownCount }) {
  if (unhealthyCount) return `${formatCount(unhealthyCount, "cache")} need${unhealthyCount === 1 ? "s" : ""} attention`;
  return unknownCount ? `The health of ${formatCount(unknownCount, "cache")} is unknown` : "No cache is alerting";
}

/** @param {Overview["totals"]} totals */
function renderTotals({ caches, in_trouble, unknown, nodes, nodes_down, reads, miss_ratio }) {
  const cacheNote = [in_trouble > 0 && `${in_trouble} alerting`, unknown > 0 && `${unknown} unknown`].filter(Boolean);
  const cacheStatus = in_trouble ? "critical" : unknown ? "unknown" : "plain";
  return h(
    "dl.tiles",
    null,
    renderTile("Caches", formatNumber(caches), cacheNote.join(", "), cacheStatus),
    renderTile("Nodes", formatNumber(nodes), `${nodes_down || "none"} down`, nodes_down ? "critical" : "plain"),
    renderTile("Reads", formatNumber(reads), "per second"),
    renderTile("Miss ratio", formatPercent(miss_ratio), "of all reads"),
  );
}

/** @param {CacheView[]} caches */
function renderCacheTable(caches) {
  /** @returns {[string, string, (cache: CacheView) => string]} */
  const createSignalColumn = (/** @type {string} */ signal, classes = ".desktop-only") => [
    getSignalTitle(signal),
    `.numeric${classes}`,
    (cache) => formatSignalValue(signal, cache.signals[signal]),
  ];
  return renderTable(
    [
      ["State", ".state", (cache) => renderBadge(cache.health)],
      ["Cache", ".name", renderCacheSummary],
      [
        "Misses, last 2 min",
        ".trend",
        (cache) => h(`div.${cache.health}`, null, renderSparkline(cache.miss_trend ?? [])),
      ],
      createSignalColumn("miss_ratio", ".primary-metric"),
      createSignalColumn("reads"),
      createSignalColumn("round_trip"),
      createSignalColumn("cpu"),
      ["Memory", ".numeric.desktop-only", (cache) => formatMemory(cache.signals.memory, cache.nodes)],
    ],
    caches,
    (cache) => cache.name,
  );
}

/** @param {CacheView} cache */
function renderCacheSummary({ name, labels, nodes, incidents, health_reason }) {
  const downCount = nodes.filter((node) => node.state === "down").length;
  const locationText =
    nodes.length === 1
      ? nodes[0].address
      : formatCount(nodes.length, "node") + (downCount ? `, ${downCount} down` : "");
  const incidentRows = incidents.map(renderIncidentRow);
  const title = h("a.stretched-link", { href: buildCacheUrl(name) }, name);
  return [
    h("div.title", null, title, locationText !== name && renderMutedText(locationText), renderLabelChips(labels)),
    incidentRows,
    health_reason && h("div.incident-row.muted.clamp", null, health_reason),
  ];
}

/** @param {Incident} incident */
function renderIncidentRow(incident) {
  const { id, kind, severity, culprits } = incident;
  return h(
    "div.incident-row",
    { key: id },
    h(`a.${severity}`, { href: buildIncidentUrl(id) }, getKindTitle(kind)),
    renderMutedText(` ${formatIncidentAge(incident)} `),
    culprits.length > 0 && h("code", null, culprits[0].name),
  );
}
