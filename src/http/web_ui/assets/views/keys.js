// The cache view's keyspace section for one node: its data, its layout, and the hot keys, big keys and expiry histogram.

import { ApiError, createResponseCache, fetchJson, formatError, getDaemonTime } from "../api.js";
import { renderCard, renderEmptyState, renderMutedText, renderNotice, renderTable } from "../components.js";
import { h, updateQuery } from "../dom.js";
import { formatBytes, formatCount, formatDuration, formatNumber } from "../format.js";
import { renderPrefixMemory } from "./prefix-memory.js";
import { formatAge, renderPrefixes, renderShare } from "./prefixes.js";
import { renderSizing } from "./sizing.js";
import { renderSlowLog } from "./slow-log.js";

/** The time ranges of the prefix history and the slow log, in hours. @type {Record<string, number>} */
const RANGE_HOURS = { "1h": 1, "6h": 6, "24h": 24, "7d": 168, "30d": 720 };
const RANGE_PARAMETER = "keyspace_range";
const MAX_AGE_SECONDS = 5;
/** For ranges over one hour. */
const LONG_RANGE_MAX_AGE_SECONDS = 20;

const [getCachedKeys, getCachedHistory, getCachedSlowLog, getCachedSizing] = [
  createResponseCache(),
  createResponseCache(),
  createResponseCache(),
  createResponseCache(),
];

/**
 * Returns an API error as a value, so that it replaces one card and not the whole view.
 * @param {string} path @param {Record<string, string>} query @returns {Promise<FetchResult<any>>}
 */
async function fetchResult(path, query) {
  try {
    return { response: await fetchJson(path, query) };
  } catch (error) {
    if (!(error instanceof ApiError) || error.status === 401) throw error;
    return { errorMessage: formatError(error) };
  }
}

/**
 * Fetches the section's data, and returns its render function.
 * @param {URLSearchParams} query @param {string} cache @param {NodeView} node
 * @returns {Promise<() => import("../dom.js").Child>}
 */
export async function loadKeysSection(query, cache, node) {
  if (node.role === "sentinel")
    return () => renderEmptyState("A sentinel stores no keys. Select a primary or a replica.");
  const range = Object.keys(RANGE_HOURS).find((range) => range === query.get(RANGE_PARAMETER)) ?? "24h";
  const nodeQuery = { cache, node: node.address };
  const rangeQuery = { ...nodeQuery, from: new Date(getDaemonTime() - RANGE_HOURS[range] * 3_600_000).toISOString() };
  const [nodeKey, rangeKey] = [JSON.stringify(nodeQuery), JSON.stringify([nodeQuery, range])];
  const rangeMaxAgeSeconds = RANGE_HOURS[range] > 1 ? LONG_RANGE_MAX_AGE_SECONDS : MAX_AGE_SECONDS;
  /** @type {[{ nodes: KeyspaceView[] }, FetchResult<PrefixHistory>, FetchResult<SlowLog>, SizingResult]} */
  const [{ nodes }, history, slowLog, sizing] = await Promise.all([
    getCachedKeys(nodeKey, MAX_AGE_SECONDS, () => fetchJson("keys", nodeQuery)),
    getCachedHistory(rangeKey, rangeMaxAgeSeconds, () => fetchResult("keys/history", rangeQuery)),
    getCachedSlowLog(rangeKey, rangeMaxAgeSeconds, () => fetchResult("slow-log", rangeQuery)),
    node.role === "replica" ? null : getCachedSizing(nodeKey, MAX_AGE_SECONDS, () => fetchResult("sizing", nodeQuery)),
  ]);
  const keys = nodes.at(0);
  return () =>
    h(
      "div.stack.keyspace",
      null,
      renderSectionHeading("Keyspace", renderMutedText(node.address)),
      keys && [renderMemoryForecast(keys), renderLimitations(keys), renderPrefixes(query, keys), renderKeyCards(keys)],
      renderSizing(sizing),
      renderSectionHeading("Keyspace history", renderRangePicker(range)),
      renderPrefixMemory(history),
      renderSlowLog(query, slowLog),
    );
}

/** @param {string} title @param {import("../dom.js").Child} content */
const renderSectionHeading = (title, content) => h("div.toolbar", { key: title }, h("h2", null, title), content);

/** @param {string} selected */
function renderRangePicker(selected) {
  const buttons = Object.keys(RANGE_HOURS).map((range) => {
    const props = {
      type: "button",
      "aria-pressed": String(range === selected),
      "aria-label": `${range} of keyspace history`,
    };
    return h("button", { ...props, onclick: () => updateQuery({ [RANGE_PARAMETER]: range }) }, range);
  });
  return h("div.segments", { role: "group", "aria-label": "Time range of the keyspace history" }, buttons);
}

/** @param {KeyspaceView} keys */
function renderMemoryForecast({ memory_forecast }) {
  if (!memory_forecast) return null;
  const { full_in_seconds, bytes_per_second, prefix } = memory_forecast;
  const growth = `${formatBytes(3600 * bytes_per_second)}/h${prefix ? `, mostly under ${prefix}` : ""}`;
  return renderNotice(
    `Memory will be full in about ${formatDuration(full_in_seconds)}, and the policy cannot evict. It grows by ${growth}.`,
  );
}

/** @param {KeyspaceView} keys */
function renderLimitations({ blind_spots }) {
  // The API puts commands and ACL rules between backticks.
  const renderItem = (/** @type {string} */ text) =>
    h(
      "li",
      null,
      text.split("`").map((part, index) => (index % 2 === 1 ? h("code", null, part) : part)),
    );
  return (
    blind_spots.length > 0 &&
    renderCard("What cannot be seen", null, h("ul.prose.blind-spots", null, blind_spots.map(renderItem)))
  );
}

/** @param {KeyspaceView} keys */
function renderKeyCards(keys) {
  const keyColumn = h("div.stack", null, renderHotKeys(keys), keys.big_keys.length > 0 && renderBigKeys(keys));
  return h("div.two-columns", null, renderExpiryHistogram(keys), keyColumn);
}

/** @param {KeyspaceView} keys */
function renderHotKeys({ hot_keys, hot_keys_unknown, hot_keys_age_seconds }) {
  const rows = renderTable(
    [
      [
        "Key",
        "",
        (row) => [
          h("code", null, row.key),
          row.db > 0 && renderMutedText(` db ${row.db}`),
          row.absent && renderMutedText(" absent"),
        ],
      ],
      ["Reads", ".numeric", (row) => renderShare(row.read_share)],
    ],
    hot_keys,
    (row) => `${row.db} ${row.key}`,
  );
  const emptyText = hot_keys_unknown ? `Unknown: ${hot_keys_unknown}.` : "No key is read far more than the others.";
  return renderCard(
    "Hot keys",
    renderMutedText(formatAge(hot_keys_age_seconds)),
    hot_keys.length > 0 ? rows : renderEmptyState(emptyText),
  );
}

/** @param {KeyspaceView} keys */
function renderBigKeys({ big_keys }) {
  const rows = renderTable(
    [
      ["Key", "", (row) => h("code", null, row.key)],
      ["Size", ".numeric", (row) => [formatBytes(row.bytes), h("small", null, formatAge(row.age_seconds))]],
    ],
    big_keys,
    (row) => row.key,
  );
  return renderCard("Big keys", null, rows);
}

/** @param {KeyspaceView} keys */
function renderExpiryHistogram({ expiry, sampled_keys }) {
  const maxKeyCount = Math.max(1, ...expiry.map((bucket) => bucket.keys));
  const columns = expiry.map(({ within_seconds, never, keys }) => {
    const label = never ? "never" : within_seconds == null ? "later" : `≤\u00a0${formatDuration(within_seconds)}`;
    const column = h(never ? "span.column.never" : "span.column", { style: `--share: ${keys / maxKeyCount}` });
    return h("li", null, h("b", null, formatNumber(keys)), column, renderMutedText(label));
  });
  const sourceNote = renderMutedText(`estimated from ${formatCount(sampled_keys, "key")}`);
  const timeline = expiry.length > 0 ? h("ol.expiry", null, columns) : renderEmptyState("No key has been sampled yet.");
  return renderCard("Keys by time to expiry", sourceNote, timeline);
}
