// The incidents of all caches, and the active silences.

import { createResponseCache, fetchJson, getDaemonTime, sendRequest } from "../api.js";
import { renderActionButton, runAction } from "../dialog.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  buildIncidentUrl,
  getPageOffset,
  renderCard,
  renderIncidentItem,
  renderList,
  renderListItem,
  renderMutedText,
  renderNotice,
  renderPagination,
} from "../components.js";
import { createFilterControls, readFilters, renderSearchableList } from "../filters.js";
import { KIND_TITLES, capitalizeText, formatNumber, formatRemaining, getKindTitle } from "../format.js";
import { renderReceiverErrors } from "../status.js";

/** @typedef {{ incidents: IncidentDetails[], open: number, store_error?: string }} IncidentsResponse */

const SEVERITIES = ["critical", "warning", "watch"];

const getCachedResolved = createResponseCache();

/** The API's filters. The URL's dates are inclusive, and in the browser's time zone. @param {URLSearchParams} query */
function readIncidentFilters(query) {
  const filters = readFilters(query, { search: "search", kind: "kind", severity: "severity", cache: "cache" });
  for (const [name, time] of Object.entries({ since: "00:00:00", until: "24:00:00" })) {
    // A year that is still being typed, such as 0002, is ignored.
    const timestamp = Date.parse(`${query.get(name)}T${time}`);
    if (timestamp > 0) filters[name] = new Date(timestamp).toISOString();
  }
  return filters;
}

/** @type {import("../app.js").View} */
export async function loadIncidentsView(query) {
  const [openOffset, resolvedOffset] = [getPageOffset(query, "open"), getPageOffset(query, "resolved")];
  const filters = readIncidentFilters(query);
  /** @type {[IncidentsResponse, { silences: Silence[] }, { receivers: Receiver[] }]} */
  const [{ incidents: open, open: openCount }, { silences }, { receivers }] = await Promise.all([
    fetchJson("incidents", { ...filters, state: "open", offset: openOffset, limit: PAGE_SIZE }),
    fetchJson("silences"),
    fetchJson("receivers"),
  ]);
  // The extra item indicates whether there is a next page.
  const resolvedQuery = { ...filters, state: "resolved", offset: resolvedOffset, limit: PAGE_SIZE + 1 };
  const isFiltered = Object.keys(filters).length > 0;
  /** @type {IncidentsResponse} */
  const { incidents: resolved, store_error } = await getCachedResolved(
    JSON.stringify([resolvedQuery, openCount]),
    isFiltered || resolvedOffset > 0 ? 10 : 0,
    () => fetchJson("incidents", resolvedQuery),
  );
  open.sort((left, right) => SEVERITIES.indexOf(left.severity) - SEVERITIES.indexOf(right.severity));
  const matchSuffix = isFiltered ? " match" : "";
  const renderView = () => [
    renderHeading(filters.cache),
    renderReceiverErrors(receivers),
    renderNotice(store_error && `Resolved incidents are missing: ${store_error}`),
    renderFilters(query),
    renderCard(
      "Open",
      renderMutedText(openCount > 0 && formatNumber(openCount)),
      renderList(open.map(renderIncidentItem), openCount > 0 ? "No more." : `No open incidents${matchSuffix}.`),
      renderPagination("open", openOffset, openCount),
    ),
    silences.length > 0 && renderSilences(query, silences),
    renderCard(
      "Resolved",
      null,
      renderList(resolved.slice(0, PAGE_SIZE).map(renderIncidentItem), `No resolved incidents${matchSuffix}.`),
      renderPagination("resolved", resolvedOffset, resolvedOffset + resolved.length, false),
    ),
  ];
  return { title: "Incidents", render: renderView };
}

/** @param {string | undefined} cache */
function renderHeading(cache) {
  const title = h("h1", null, cache ? `Incidents on ${cache}` : "Incidents");
  return h("div.heading", null, title, cache && h("a", { href: "#/incidents" }, "All caches"));
}

/** @param {URLSearchParams} query */
function renderFilters(query) {
  const controls = createFilterControls(query, "open", "resolved");
  const kindChoices = Object.entries(KIND_TITLES).sort(([, left], [, right]) => left.localeCompare(right));
  const severityChoices = SEVERITIES.map((severity) => [severity, capitalizeText(severity)]);
  return h(
    "div.filters",
    null,
    controls.renderSearch("search", "Search by cache, node, culprit or id"),
    controls.renderSelect("kind", "Kind", kindChoices),
    controls.renderSelect("severity", "Severity", severityChoices),
    controls.renderDate("since", "From"),
    controls.renderDate("until", "To"),
  );
}

/** @param {URLSearchParams} query @param {Silence[]} silences */
function renderSilences(query, silences) {
  const list = renderSearchableList(
    query,
    "silences",
    silences,
    (silence) => [formatScope(silence), silence.id, silence.incident, silence.by, silence.note],
    (page) => h("ul.items", null, page.map(renderSilenceItem)),
  );
  return renderCard("Silences", null, list);
}

/** Empty for a silence of one incident or of all. @param {Silence} silence */
function formatScope({ kinds, prefixes, caches, labels }) {
  const subjects = [...kinds.map(getKindTitle), ...prefixes.map((prefix) => `Prefix ${prefix}`)];
  const locations = [...caches, ...Object.entries(labels).map((label) => label.join("="))];
  return [subjects.join(", "), locations.join(", ")].filter(Boolean).join(" on ");
}

/** @param {Silence} silence */
export function renderSilenceItem(silence) {
  const { id, incident, caches, labels, kinds, prefixes, ends_at, by, note } = silence;
  const scope = formatScope(silence);
  const scopeLabel = incident
    ? h("a", { href: buildIncidentUrl(incident) }, `Incident ${incident}`)
    : scope || "Everything";
  const restoreSilence = () => {
    const duration = ends_at && `${Math.max(1, Math.round((Date.parse(ends_at) - getDaemonTime()) / 1000))}s`;
    const all = !incident && !scope;
    return sendRequest("POST", "silences", { incident, caches, labels, kinds, prefixes, all, duration, by, note });
  };
  const endSilence = () =>
    runAction(
      () => sendRequest("DELETE", `silences/${encodeURIComponent(id)}`),
      "The silence has ended.",
      restoreSilence,
    );
  return renderListItem(
    id,
    h("span", null, scopeLabel, " is silenced"),
    [formatRemaining(ends_at) || "until recovery", [by, note].filter(Boolean).join(": ")].filter(Boolean).join(" · "),
    renderActionButton("End", endSilence, "the silence"),
  );
}
