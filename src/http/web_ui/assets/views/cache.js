// The cache view: its nodes, and the signal charts and keys of the selected node.

import { createResponseCache, fetchJson, getDaemonTime } from "../api.js";
import { createAnnotations, renderChart, renderLegend, trimLeadingGap } from "../chart.js";
import { h, updateQuery } from "../dom.js";
import {
  buildIncidentUrl,
  renderBadge,
  renderCard,
  renderEmptyState,
  renderIncidentItem,
  renderLabelChips,
  renderList,
  renderMutedText,
  renderNotice,
  renderTable,
} from "../components.js";
import { renderSearchableList } from "../filters.js";
import {
  SIGNALS,
  formatBytes,
  formatCount,
  formatIncidentAge,
  formatMemory,
  formatPercent,
  formatSignalValue,
  getKindTitle,
  getSignalTitle,
} from "../format.js";
import { loadKeysSection } from "./keys.js";

/** In seconds. @type {Record<string, number>} */
const RANGE_SECONDS = {
  "5m": 300,
  "15m": 900,
  "1h": 3600,
  "6h": 21_600,
  "24h": 86_400,
  "7d": 604_800,
  "30d": 2_592_000,
};
const MAX_LISTED_INCIDENTS = 8;

const [getCachedHistory, getCachedIncidents] = [createResponseCache(), createResponseCache()];

/** The node selected when the view opened. It stays selected when the order of nodes changes. */
let pinnedNode = { cache: "", address: "" };
addEventListener("hashchange", () => (pinnedNode = { cache: "", address: "" }));

/** @type {import("../app.js").View} */
export async function loadCacheView(query, name) {
  /** @type {CacheView} */
  const cache = (await fetchJson("caches", { cache: name })).caches[0];
  const findNode = (/** @type {string | null} */ address) => cache.nodes.find((node) => node.address === address);
  const requestedAddress = query.get("node");
  /** @type {NodeView | undefined} */
  const node = requestedAddress
    ? findNode(requestedAddress)
    : (findNode(pinnedNode.cache === name ? pinnedNode.address : null) ?? cache.nodes[0]);
  if (!node) {
    const message = requestedAddress ? `${name} has no node ${requestedAddress}.` : "No node has been discovered yet.";
    const renderView = () => [
      renderHeading(cache),
      renderNotice(message),
      cache.nodes.length > 0 && renderNodes(query, cache.nodes),
    ];
    return { title: name, render: renderView };
  }
  pinnedNode = { cache: name, address: node.address };
  const range = Object.keys(RANGE_SECONDS).find((range) => range === query.get("range")) ?? "5m";
  const nodeQuery = { cache: name, node: node.address };
  const from = new Date(getDaemonTime() - RANGE_SECONDS[range] * 1000).toISOString();
  const openIncidentKeys = cache.incidents.map((incident) => incident.id + incident.severity);
  /** @type {[SignalHistory, () => import("../dom.js").Child, { incidents: IncidentDetails[] }]} */
  const [signalHistory, renderKeysSection, { incidents }] = await Promise.all([
    getCachedHistory(JSON.stringify([nodeQuery, range]), RANGE_SECONDS[range] > 900 ? 20 : 0, () =>
      fetchJson("history", { ...nodeQuery, from }).then(trimLeadingGap),
    ),
    loadKeysSection(query, name, node),
    getCachedIncidents(`${name} ${openIncidentKeys}`, 5, () => fetchJson("incidents", { cache: name, limit: 200 })),
  ]);
  const annotations = createAnnotations(
    signalHistory,
    incidents.filter((incident) => incident.nodes.includes(node.address)),
  );
  const renderView = () => {
    const chartedSignals = Object.keys(SIGNALS).filter((signal) => signalHistory.signals[signal]);
    const charts = chartedSignals.map((signal, index) =>
      renderChart(signalHistory, signal, annotations, index === 0 ? "large" : "small", getCurrentSignals(node)),
    );
    return [
      renderHeading(cache, node),
      renderNotice(cache.health_reason),
      cache.incidents.map(renderIncidentBanner),
      cache.nodes.length > 1 && renderNodes(query, cache.nodes, node),
      renderNotice(node.fault && `${node.address} ${node.fault}.`),
      renderNotice(signalHistory.error && `Part of the history is missing: ${signalHistory.error}`),
      h(
        "div.toolbar",
        null,
        renderRangePicker(range),
        cache.nodes.length > 1 && renderMutedText(formatNodeDetails(node)),
        renderLegend(),
      ),
      charts.length > 0 ? h("div.charts", null, charts) : renderEmptyState("No data in this time range."),
      renderKeysSection(),
      renderCard(
        "Incidents",
        incidents.length > 0 && h("a", { href: `#/incidents?${new URLSearchParams({ cache: name })}` }, "Show all"),
        renderList(incidents.slice(0, MAX_LISTED_INCIDENTS).map(renderIncidentItem), "No incidents."),
      ),
    ];
  };
  return { title: name, render: renderView };
}

/** A node that is not up has no current values. @param {NodeView} node */
const getCurrentSignals = (node) => (node.state === "up" ? node.signals : {});

/** @param {NodeView} node */
function formatMemoryUsage({ used_memory_bytes, signals }) {
  if (used_memory_bytes == null) return null;
  const limitText = signals.memory ? `, ${formatPercent(signals.memory.value)} of maxmemory` : "";
  return `${formatBytes(used_memory_bytes)} used${limitText}`;
}

/** The selected node's address, role, memory and evidence source. @param {NodeView} node */
function formatNodeDetails(node) {
  const evidenceText = node.evidence && `Evidence: ${node.evidence.description}`;
  return [node.address, node.role, formatMemoryUsage(node), evidenceText].filter(Boolean).join(" · ");
}

/** @param {CacheView} cache @param {NodeView} [node] */
function renderHeading({ name, health, labels, nodes }, node) {
  const details = node && nodes.length === 1 ? formatNodeDetails(node) : formatCount(nodes.length, "node");
  const subtitle = h("p.subtitle", null, renderMutedText(details), renderLabelChips(labels));
  return h(
    "div.heading",
    null,
    h("div", null, h("div.title", null, h("h1", null, name), renderBadge(health)), subtitle),
  );
}

/** @param {Incident} incident */
function renderIncidentBanner(incident) {
  const { id, kind, severity, summary } = incident;
  const title = h("b", null, `${getKindTitle(kind)}, ${formatIncidentAge(incident)}`);
  return h(`a.banner.${severity}`, { key: id, href: buildIncidentUrl(id) }, title, h("span.clamp", null, summary));
}

/** @param {string} label @param {boolean} isSelected @param {Record<string, string>} query */
function renderToggleButton(label, isSelected, query) {
  return h("button", { type: "button", "aria-pressed": String(isSelected), onclick: () => updateQuery(query) }, label);
}

/** @param {string} selected */
function renderRangePicker(selected) {
  const choices = Object.keys(RANGE_SECONDS).map((range) => renderToggleButton(range, range === selected, { range }));
  return h("div.segments", { role: "group", "aria-label": "Time range" }, choices);
}

/** @param {URLSearchParams} query @param {NodeView[]} nodes @param {NodeView} [selected] */
function renderNodes(query, nodes, selected) {
  const list = renderSearchableList(
    query,
    "nodes",
    nodes,
    (node) => [node.address, node.state, node.role],
    (page) => renderNodeTable(page, selected),
  );
  return renderCard("Nodes", renderMutedText("select one to chart it"), list);
}

/** @param {NodeView[]} nodes @param {NodeView} [selected] */
function renderNodeTable(nodes, selected) {
  /** @returns {[string, string, (node: NodeView) => string]} */
  const createSignalColumn = (/** @type {string} */ signal) => [
    getSignalTitle(signal),
    signal === "miss_ratio" ? ".numeric" : ".numeric.desktop-only",
    (node) => formatSignalValue(signal, getCurrentSignals(node)[signal]?.value),
  ];
  const rows = renderTable(
    [
      ["State", ".state", (node) => renderBadge(node.state)],
      ["Node", "", (node) => renderToggleButton(node.address, node === selected, { node: node.address })],
      ["Role", ".desktop-only", (node) => node.role ?? "–"],
      ...["miss_ratio", "reads", "round_trip", "cpu", "clients"].map(createSignalColumn),
      ["Memory", ".numeric.desktop-only", (node) => formatMemory(getCurrentSignals(node).memory?.value, [node])],
    ],
    nodes,
    (node) => node.address,
  );
  return h("div.nodes", null, rows);
}
