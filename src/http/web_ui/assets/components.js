// UI components shared by the views.

import { h, updateQuery } from "./dom.js";
import { capitalizeText, formatHeadline, formatIncidentAge, formatNumber, formatTimestamp } from "./format.js";

/** @import { Child } from "./dom.js" */

/** @param {string} name @param {Record<string, string>} [query] */
export function buildCacheUrl(name, query) {
  return `#/caches/${encodeURIComponent(name)}${query ? `?${new URLSearchParams(query)}` : ""}`;
}

/** @param {string} id */
export const buildIncidentUrl = (id) => `#/incidents/${encodeURIComponent(id)}`;

/** A colored status badge. @param {string} label @param {string} [className] */
export const renderBadge = (label, className = label) => h(`span.pill.${className}`, null, capitalizeText(label));

/** @param {Incident} incident */
export const renderIncidentBadge = (incident) => renderBadge(incident.resolved_at ? "resolved" : incident.severity);

/** @param {Record<string, string>} labels */
export function renderLabelChips(labels) {
  return Object.entries(labels).map(([name, value]) => h("span.chip", null, `${name}=${value}`));
}

/** @param {string} title @param {Child} headerContent Rendered next to the title. @param {...Child} content */
export function renderCard(title, headerContent, ...content) {
  return h("section.card", { key: title }, h("header", null, h("h2", null, title), headerContent), content);
}

/** @param {...Child} content */
export const renderMutedText = (...content) => h("span.muted", null, content);

/** @param {string} text */
export const renderEmptyState = (text) => h("p.empty", null, text);

/** @param {string | null | undefined} text */
export const renderNotice = (text) => text && h("p.notice", { role: "status" }, text);

/** @param {string} label @param {string} value @param {Child} [note] @param {string} [className] */
export function renderTile(label, value, note, className = "plain") {
  return h(
    `div.tile.${className}`,
    { key: label },
    h("dt", null, label),
    h("dd", null, h("b", null, value), renderMutedText(note)),
  );
}

/** @param {number} share From 0 to 1. */
export const renderBar = (share) => h("span.bar", { style: `--share: ${share}` });

/** @param {string} label @param {() => unknown} onclick @param {string} [ariaContext] Appended to the label for screen readers. */
export function renderButton(label, onclick, ariaContext) {
  return h(
    "button",
    { type: "button", key: label, onclick, "aria-label": ariaContext && `${label} ${ariaContext}` },
    label,
  );
}

/** @param {string} label @param {string} value @param {(text: string) => void} onSearch */
export function renderSearchBox(label, value, onSearch) {
  const oninput = (/** @type {{ target: HTMLInputElement }} */ event) => onSearch(event.target.value);
  return h("input.search", { type: "search", value, placeholder: label, "aria-label": label, oninput });
}

/** Long lists are paginated, because rendering repeats every second. */
export const PAGE_SIZE = 50;

/** The pagination offset of the list `name`. @param {URLSearchParams} query @param {string} name */
export const getPageOffset = (query, name) => Math.max(0, Math.trunc(Number(query.get(name))) || 0);

/**
 * The pagination footer, or false if the list has only one page.
 * @param {string} name The query parameter that holds the offset.
 * @param {number} offset
 * @param {number} total A lower bound, unless `isTotalExact`.
 */
export function renderPagination(name, offset, total, isTotalExact = true, pageSize = PAGE_SIZE) {
  const createPageHandler = (/** @type {number} */ newOffset) => () =>
    updateQuery({ [name]: newOffset > 0 ? String(newOffset) : "" });
  const previous = offset > 0 && renderButton("Previous", createPageHandler(Math.min(offset, total) - pageSize), name);
  const next = offset + pageSize < total && renderButton("Next", createPageHandler(offset + pageSize), name);
  const range = `${offset + 1} to ${Math.min(offset + pageSize, total)}`;
  const rangeLabel = offset < total && renderMutedText(range, isTotalExact && ` of ${formatNumber(total)}`);
  return (previous || next) && h("footer", null, previous, rangeLabel, next);
}

/**
 * Paginates `items` on the client: returns the current page and its footer.
 * @template Item
 * @param {URLSearchParams} query @param {string} name @param {Item[]} items @param {(page: Item[]) => Child} renderPage
 */
export function renderPaginatedList(query, name, items, renderPage, pageSize = PAGE_SIZE) {
  const offset = getPageOffset(query, name) < items.length ? getPageOffset(query, name) : 0;
  const footer = renderPagination(name, offset, items.length, true, pageSize);
  return [renderPage(items.slice(offset, offset + pageSize)), footer];
}

/**
 * @template Row
 * @param {[title: string, classes: string, cell: (row: Row) => Child][]} columns Classes as in `.numeric.desktop-only`.
 * @param {Row[]} rows
 * @param {(row: Row) => string} key
 */
export function renderTable(columns, rows, key) {
  const renderCells = (/** @type {Row} */ row) =>
    columns.map(([, classes, renderCell]) => h(`td${classes}`, null, renderCell(row)));
  const titles = columns.map(([title, classes]) => h(`th${classes}`, { scope: "col" }, title));
  const body = rows.map((row) => h("tr", { key: key(row) }, renderCells(row)));
  return h("table", null, h("thead", null, h("tr", null, titles)), h("tbody", null, body));
}

/** A list item with a title, a detail line and trailing content. @param {string} key @param {Child} title @param {Child} detail @param {...Child} trailingContent */
export function renderListItem(key, title, detail, ...trailingContent) {
  const text = h("div.text", null, h("div.title", null, title), detail && h("div.muted", null, detail));
  return h("li", { key }, text, h("div.end", null, trailingContent));
}

/** @param {Child[]} items @param {string} emptyText */
export const renderList = (items, emptyText) =>
  items.length > 0 ? h("ul.items", null, items) : renderEmptyState(emptyText);

/** @param {IncidentDetails} incident */
export function renderIncidentItem(incident) {
  const title = [
    renderIncidentBadge(incident),
    h("a.stretched-link", { href: buildIncidentUrl(incident.id) }, formatHeadline(incident)),
    incident.resolved_at && h("span.chip", null, incident.severity),
    incident.acknowledged && h("span.chip", null, "acknowledged"),
    incident.silenced_by.length > 0 && h("span.chip", null, "silenced"),
  ];
  // The summary of a resolved incident has its duration, which excludes the time to confirm the recovery.
  const timeLabel = h(
    "div.timestamp",
    null,
    formatTimestamp(incident.started_at),
    !incident.resolved_at && renderMutedText(formatIncidentAge(incident)),
  );
  return renderListItem(incident.id, title, h("span.clamp", null, incident.summary), timeLabel);
}
