// Charts the memory of a node's largest prefixes over time, and lists the prefixes that grew.

import { buildLinePath, renderTicks, roundUpAxisMax } from "../chart.js";
import {
  renderCard,
  renderEmptyState,
  renderList,
  renderListItem,
  renderMutedText,
  renderNotice,
} from "../components.js";
import { h, requestUpdate } from "../dom.js";
import { formatBytes, formatTimestamp } from "../format.js";

/** The number of series colors in keyspace.css. */
const MAX_CHARTED_PREFIXES = 7;
const MIN_STEP_COUNT = 12;

/** The time at the cursor, in milliseconds. Null selects the latest sample. @type {number | null} */
let cursorTime = null;
addEventListener("hashchange", () => (cursorTime = null));

/** @param {number | null} time */
function setCursorTime(time) {
  cursorTime = time;
  requestUpdate("redraw");
}

/** Rounds up in the binary unit in which the axis is labelled. @param {number} bytes */
function roundUpBytes(bytes) {
  const unitBytes = 1024 ** Math.floor(Math.log2(bytes) / 10);
  return unitBytes * roundUpAxisMax(bytes / unitBytes);
}

/** The series that have a value, without the steps before the first one. @param {PrefixHistory} history */
function selectSeries({ from, step_seconds, prefixes, unattributed_bytes }) {
  const prefixSeries = prefixes
    .slice(0, MAX_CHARTED_PREFIXES)
    .toSorted((left, right) => left.prefix.localeCompare(right.prefix));
  // Colors follow the alphabetical order, so that a prefix keeps its color when its rank changes.
  const series = [
    ...prefixSeries.map(({ prefix, bytes }, index) => ({
      label: h("code", null, prefix),
      className: `series-${index}`,
      values: bytes,
    })),
    { label: renderMutedText("unattributed"), className: "unattributed", values: unattributed_bytes },
  ].filter(({ values }) => values.some(Boolean));
  const firstIndexes = series.map(({ values }) =>
    Math.min(values.findIndex(Number.isFinite), values.length - MIN_STEP_COUNT),
  );
  const startIndex = Math.max(0, Math.min(...firstIndexes));
  return {
    start: Date.parse(from) + startIndex * step_seconds * 1000,
    series: series.map((entry) => ({ ...entry, values: entry.values.slice(startIndex) })),
  };
}

/** @param {PrefixHistory} history */
function renderMemoryChart(history) {
  const { start, series } = selectSeries(history);
  if (series.length === 0) return renderEmptyState("No memory sample was recorded in this time range.");
  const [stepMs, lastIndex] = [history.step_seconds * 1000, Math.max(1, series[0].values.length - 1)];
  const clampIndex = (/** @type {number} */ index) => Math.min(lastIndex, Math.max(0, Math.round(index)));
  const selectedIndex =
    cursorTime == null
      ? Math.max(...series.map(({ values }) => values.findLastIndex(Number.isFinite)))
      : clampIndex((cursorTime - start) / stepMs);
  const selectIndex = (/** @type {number} */ index) => setCursorTime(start + clampIndex(index) * stepMs);
  const axisMax = roundUpBytes(Math.max(1, ...series.flatMap(({ values }) => values.map(Number))));
  const selectedTime = formatTimestamp(start + selectedIndex * stepMs);
  const cursorOffset = `left: ${(100 * selectedIndex) / lastIndex}%`;
  const plotProps = {
    tabindex: 0,
    role: "img",
    "aria-label": "Memory by prefix over time; arrow keys move the cursor",
    onpointermove: (/** @type {PointerEvent & { currentTarget: Element }} */ { clientX, currentTarget }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      selectIndex((lastIndex * (clientX - left)) / width);
    },
    onpointerleave: () => setCursorTime(null),
    onkeydown: (/** @type {KeyboardEvent} */ { key, shiftKey }) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (direction) selectIndex(selectedIndex + direction * (shiftKey ? 20 : 1));
      if (key === "Escape") setCursorTime(null);
    },
  };
  const paths = series.map(({ className, values }) =>
    h(`path.line.${className}`, { d: buildLinePath(values, axisMax) }),
  );
  const dots = series.map(
    ({ className, values: { [selectedIndex]: bytes } }) =>
      bytes != null && h(`span.dot.${className}`, { style: `${cursorOffset}; bottom: ${(100 * bytes) / axisMax}%` }),
  );
  const legendItems = series
    .toSorted((left, right) => Number(right.values[selectedIndex]) - Number(left.values[selectedIndex]))
    .map(({ label, className, values }) =>
      h(`li.${className}`, null, label, h("b", null, formatBytes(values[selectedIndex]))),
    );
  return [
    h(
      "figure.chart.large",
      null,
      h("figcaption", null, h("span.value-label", null, `Values at ${selectedTime}`)),
      h(
        "div.axis-labels",
        { "aria-hidden": "true" },
        [axisMax, axisMax / 2, 0].map((bytes) => h("span", null, formatBytes(bytes))),
      ),
      h(
        "div.plot",
        plotProps,
        h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none" }, paths),
        cursorTime != null && h("span.cursor", { style: cursorOffset }),
        dots,
      ),
      h("div.ticks", { "aria-hidden": "true" }, renderTicks(start, stepMs * lastIndex, 6)),
    ),
    h("ul.series-legend", null, legendItems),
  ];
}

/** @param {PrefixHistory["growth"][number]} growth */
function renderGrowthItem({ prefix, since, from_bytes, to_bytes, bytes_per_second }) {
  const detail = `${formatBytes(from_bytes)} to ${formatBytes(to_bytes)} since ${formatTimestamp(since)}, at ${formatBytes(3600 * bytes_per_second)}/h`;
  return renderListItem(
    prefix,
    h("code", null, prefix),
    detail,
    h("b", null, `+${formatBytes(to_bytes - from_bytes)}`),
  );
}

/** @param {FetchResult<PrefixHistory>} result */
export function renderPrefixMemory({ response: history, errorMessage }) {
  if (!history) return renderCard("Memory by prefix", null, renderNotice(errorMessage));
  const errorNotice = renderNotice(history.error && `Part of the history is missing: ${history.error}`);
  const hasTwoSamples = history.prefixes.some(({ bytes }) => bytes.filter(Number.isFinite).length > 1);
  const emptyText = hasTwoSamples
    ? "No prefix grew significantly in this time range."
    : "Unknown: the history has fewer than two samples.";
  return h(
    "div.two-columns.prefix-memory",
    null,
    renderCard("Memory by prefix", null, errorNotice, renderMemoryChart(history)),
    renderCard("Growth", null, renderList(history.growth.map(renderGrowthItem), emptyText)),
  );
}
