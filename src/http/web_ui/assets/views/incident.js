// The incident view: evidence, timeline, attribution, mitigations and notifications.

import { createResponseCache, fetchJson, getDaemonTime } from "../api.js";
import { createAnnotations, renderChart, renderLegend, trimLeadingGap } from "../chart.js";
import { h, updateQuery } from "../dom.js";
import {
  PAGE_SIZE,
  buildCacheUrl,
  getPageOffset,
  renderBadge,
  renderBar,
  renderButton,
  renderCard,
  renderEmptyState,
  renderIncidentBadge,
  renderList,
  renderListItem,
  renderMutedText,
  renderNotice,
  renderPagination,
  renderTile,
} from "../components.js";
import {
  capitalizeText,
  formatCount,
  formatElapsed,
  formatHeadline,
  formatNumber,
  formatPercent,
  formatSignalValue,
  formatTimestamp,
  getSignalTitle,
} from "../format.js";
import { renderIncidentButtons } from "./incident-dialogs.js";
import { renderSilenceItem } from "./incidents.js";
import { renderBanItem, renderMeasureItem } from "./measures.js";
import { renderTimeline } from "./timeline.js";

/** The daemon stores one-second resolution for ten minutes before and after an incident's start. */
const [MARGIN_BEFORE_MS, MARGIN_AFTER_MS, ONSET_WINDOW_MS] = [120_000, 60_000, 600_000];

const getCachedHistory = createResponseCache();

/** @type {import("../app.js").View} */
export async function loadIncidentView(query, idPrefix) {
  /** @type {IncidentDetails} */
  const incident = await fetchJson(`incidents/${encodeURIComponent(idPrefix)}`);
  const id = incident.id;
  const start = Date.parse(incident.started_at);
  const end = Math.min(
    getDaemonTime(),
    incident.resolved_at ? Date.parse(incident.resolved_at) + MARGIN_AFTER_MS : Infinity,
  );
  const [isLong, showsFullRange] = [end > start + ONSET_WINDOW_MS, query.has("whole")];
  const to = isLong && !showsFullRange ? start + ONSET_WINDOW_MS : end;
  const from = Math.max(start - MARGIN_BEFORE_MS, to - 30 * 86_400_000);
  const node = query.get("node") || (incident.nodes[0] ?? "");
  const banOffset = getPageOffset(query, "bans");
  const historyQuery = {
    cache: incident.cache,
    node,
    from: new Date(from).toISOString(),
    to: new Date(to).toISOString(),
  };
  /** @type {[SignalHistory, { silences: Silence[] }, BanPage, Protection, Timeline]} */
  const [signalHistory, { silences }, banPage, { measures }, timeline] = await Promise.all([
    getCachedHistory(`${id} ${node} ${showsFullRange}`, isLong ? 20 : 0, () =>
      fetchJson("history", historyQuery).then(trimLeadingGap),
    ),
    fetchJson("silences"),
    fetchJson("bans", { incident: id, offset: banOffset, limit: PAGE_SIZE }),
    fetchJson("protection"),
    fetchJson(`incidents/${id}/timeline`),
  ]);
  const relatedMeasures = measures.filter(
    (measure) =>
      !incident.resolved_at && (measure.cache ?? incident.cache) === incident.cache && measure.state !== "ready",
  );
  const relatedSilences = silences.filter((silence) => incident.silenced_by.includes(silence.id));
  const zoomButton =
    isLong &&
    renderButton(showsFullRange ? "Show the start" : "Show the full range", () =>
      updateQuery({ whole: showsFullRange ? "" : "1" }),
    );
  const renderView = () => [
    renderHeading(incident),
    h(`p.summary.${incident.resolved_at ? "resolved" : incident.severity}`, null, incident.summary),
    h(
      "div.two-columns",
      null,
      h(
        "div.stack",
        null,
        renderSignalTiles(incident),
        node && !incident.nodes.includes(node)
          ? renderCard("Evidence", renderNodePicker(incident, node), renderNotice(`This incident has no node ${node}.`))
          : renderEvidence(incident, signalHistory, [renderNodePicker(incident, node), zoomButton]),
        renderTimeline(query, timeline),
      ),
      h(
        "div.stack.mobile-first",
        null,
        renderAttribution(incident),
        renderActions(incident, banPage, banOffset, relatedMeasures),
        renderNotifications(incident, relatedSilences),
      ),
    ),
  ];
  return { title: formatHeadline(incident), render: renderView };
}

/** @param {IncidentDetails} incident */
function renderHeading(incident) {
  const { started_at, resolved_at, cache, nodes } = incident;
  // The summary of a resolved incident has its duration, which excludes the time to confirm the recovery.
  const startText = `${incident.severity === "watch" ? "Detected" : "Alerted"} at ${formatTimestamp(started_at)}`;
  const timeText = resolved_at
    ? `${startText} · resolved at ${formatTimestamp(resolved_at)} · highest severity ${incident.severity}`
    : `${startText}, ${formatElapsed(started_at, null)} ago`;
  const locationText = nodes.length === 1 ? nodes[0] : formatCount(nodes.length, "node");
  const subtitle = h(
    "p.subtitle",
    null,
    renderMutedText(`${timeText} · `, h("a", { href: buildCacheUrl(cache) }, cache), ` · ${locationText}`),
  );
  const title = h("div.title", null, h("h1", null, formatHeadline(incident)), renderIncidentBadge(incident));
  return h(
    "div.heading",
    null,
    h("div", null, title, subtitle),
    h("div.buttons", null, renderIncidentButtons(incident)),
  );
}

/** @param {Incident} incident */
function renderSignalTiles({ signals, extra_reads }) {
  const tiles = signals.map(({ name, value, usual, multiple }) => {
    const note = usual != null && `usually ${formatSignalValue(name, usual)}`;
    const deviationLabel =
      multiple != null &&
      Math.abs(multiple) >= 3 &&
      h("div", null, `${formatNumber(Math.abs(multiple))} fluctuations ${multiple > 0 ? "above" : "below"}`);
    return renderTile(getSignalTitle(name), formatSignalValue(name, value), note && [note, deviationLabel]);
  });
  if (extra_reads != null)
    tiles.push(renderTile("Database load", `+${formatNumber(extra_reads)}`, "extra reads per second"));
  return tiles.length > 0 && h("dl.tiles.tall", null, tiles);
}

/** @param {Incident} incident @param {string} selectedNode */
function renderNodePicker({ nodes }, selectedNode) {
  const onchange = (/** @type {{ target: HTMLSelectElement }} */ event) => updateQuery({ node: event.target.value });
  const options = nodes.map((node) => h("option", { key: node, selected: node === selectedNode }, node));
  const placeholder = !nodes.includes(selectedNode) && h("option", { value: "", selected: true }, "Select a node");
  return nodes.length > (placeholder ? 0 : 1) && h("select", { "aria-label": "Node", onchange }, placeholder, options);
}

/** @param {Incident} incident @param {SignalHistory} signalHistory @param {import("../dom.js").Child} controls */
function renderEvidence(incident, signalHistory, controls) {
  const candidateSignals = new Set([
    ...incident.signals.map((signal) => signal.name),
    "reads",
    "round_trip",
    "miss_ratio",
  ]);
  const signals = [...candidateSignals].filter((signal) => signalHistory.signals[signal]).slice(0, 3);
  const annotations = createAnnotations(signalHistory, [incident]);
  const charts = signals.map((signal, index) =>
    renderChart(signalHistory, signal, annotations, index === 0 ? "large" : "small"),
  );
  const ruledOut = incident.ruled_out.map((cause) => h("li", null, capitalizeText(cause)));
  return renderCard(
    "Evidence",
    [controls, renderLegend()],
    renderNotice(signalHistory.error && `Part of the history is missing: ${signalHistory.error}`),
    charts.length > 0 ? h("div.evidence", null, charts) : renderEmptyState("No history is stored for this time range."),
    ruledOut.length > 0 && h("footer.ruled-out", null, h("h3", null, "Ruled out"), h("ul", null, ruledOut)),
  );
}

/** @param {Incident} incident */
function renderAttribution({ culprits }) {
  const rows = culprits.map(({ type, name, share }) =>
    h(
      "li",
      null,
      renderMutedText(capitalizeText(type)),
      h("code", null, name),
      h("span.share", null, formatPercent(share), renderBar(share)),
    ),
  );
  return rows.length > 0 && renderCard("Culprits", null, h("ul.culprits", null, rows));
}

/** @param {Incident} incident @param {BanPage} banPage @param {number} banOffset @param {Measure[]} measures */
function renderActions({ advice, actions }, { bans, total }, banOffset, measures) {
  const mitigationItems = [...bans.map((ban) => renderBanItem(ban, false)), ...measures.map(renderMeasureItem)];
  return renderCard(
    "Mitigation",
    null,
    h("p.prose", null, advice),
    actions.length > 0 && h("p.prose.muted", null, actions.join(" ")),
    mitigationItems.length > 0 && h("ul.items", null, mitigationItems),
    renderPagination("bans", banOffset, total),
  );
}

/** @param {IncidentDetails} incident @param {Silence[]} silences */
function renderNotifications({ acknowledged, deliveries, severity }, silences) {
  const deliveryItems = deliveries.map(({ receiver, state, delivered, delivered_at, error }) => {
    const deliverySummary =
      delivered_at && `${formatCount(delivered, "message")} delivered, the last at ${formatTimestamp(delivered_at)}`;
    const detail = [deliverySummary, error && `Latest attempt: ${error}`].filter(Boolean).join(" · ");
    return renderListItem(receiver, receiver, detail, renderBadge(state));
  });
  const acknowledgementItem =
    acknowledged &&
    renderListItem(
      "acknowledged",
      `Acknowledged ${acknowledged.by && `by ${acknowledged.by} `}at ${formatTimestamp(acknowledged.at)}`,
      acknowledged.note,
    );
  const items = [
    ...(acknowledgementItem ? [acknowledgementItem] : []),
    ...silences.map(renderSilenceItem),
    ...deliveryItems,
  ];
  const emptyText = severity === "watch" ? "None: the severity is only watch." : "No notification was sent.";
  return renderCard("Notifications", null, renderList(items, emptyText));
}
