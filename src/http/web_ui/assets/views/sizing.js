// A node's miss-ratio curve, with a slider that selects a memory size.

import { roundUpAxisMax } from "../chart.js";
import { renderCard, renderEmptyState, renderMutedText, renderNotice, renderTile } from "../components.js";
import { h, requestUpdate } from "../dom.js";
import { formatBytes, formatDuration, formatNumber, formatPercent, formatWithUnit } from "../format.js";

const TITLE = "Miss-ratio curve";
/** A size above this share of `maxmemory` is not reported as a smaller one. */
const MAX_SMALLER_SIZE_SHARE = 0.95;

/** `offset` counts curve points from the current size, so it stays valid when a refresh adds points at either end. */
let selection = { nodeKey: "", offset: 0 };

/** The index of the point nearest to the current size. @param {NodeSizing} sizing */
function findCurrentIndex({ curve, is_evicting, max_memory_bytes, used_memory_bytes }) {
  const currentBytes = (is_evicting ? max_memory_bytes : used_memory_bytes) ?? 0;
  const distances = curve.map((point) => Math.abs(point.memory_bytes - currentBytes));
  return distances.indexOf(Math.min(...distances));
}

/** The x axis is logarithmic. @param {CurvePoint[]} curve @param {CurvePoint} current @param {CurvePoint} selected */
function renderCurve(curve, current, selected) {
  const [first, last] = [curve[0], curve[curve.length - 1]];
  const axisMax = Math.min(1, roundUpAxisMax(Math.max(0.001, ...curve.map((point) => point.high))));
  const getPosition = (/** @type {CurvePoint} */ point) =>
    Math.log(point.memory_bytes / first.memory_bytes) / (Math.log(last.memory_bytes / first.memory_bytes) || 1);
  const getOffsetStyle = (/** @type {CurvePoint} */ point) => `left: ${100 * getPosition(point)}%`;
  const formatPoint = (/** @type {CurvePoint} */ point, ratio = point.miss_ratio) =>
    `${(1000 * getPosition(point)).toFixed(1)},${(100 - (100 * ratio) / axisMax).toFixed(1)}`;
  const outline = [
    ...curve.map((point) => formatPoint(point, point.high)),
    ...curve.map((point) => formatPoint(point, point.low)).reverse(),
  ];
  const segments = curve.slice(1).map((point, index) => {
    const tag = point.is_extrapolated || curve[index].is_extrapolated ? "path.line.extrapolated" : "path.line";
    return h(tag, { d: `M${formatPoint(curve[index])} ${formatPoint(point)}` });
  });
  const isTickVisible = (/** @type {CurvePoint} */ point) => Math.abs(getPosition(point) - getPosition(current)) > 0.3;
  const ticks = [...[first, last].filter(isTickVisible), current].map((point) => {
    const style = `${getOffsetStyle(point)}; translate: ${-100 * getPosition(point)}%`;
    return h("b", { style }, formatBytes(point.memory_bytes), point === current && " (current)");
  });
  const legend = h(
    "div.legend",
    null,
    h("span.line", null, "estimate"),
    h("span.interval", null, "interval"),
    curve.some((point) => point.is_extrapolated) && h("span.line.extrapolated", null, "extrapolated"),
  );
  return h(
    "figure.chart.large",
    null,
    h("figcaption", null, legend),
    h(
      "div.axis-labels",
      { "aria-hidden": "true" },
      [axisMax, axisMax / 2, 0].map((ratio) => h("span", null, formatPercent(ratio))),
    ),
    h(
      "div.plot",
      { role: "img", "aria-label": "Miss ratio by memory size" },
      h("span.cursor.current", { style: getOffsetStyle(current) }),
      h(
        "svg",
        { viewBox: "0 0 1000 100", preserveAspectRatio: "none" },
        h("path.fill", { d: `M${outline.join(" ")}Z` }),
        segments,
      ),
      h("span.cursor", { style: getOffsetStyle(selected) }),
      h("span.dot", { style: `${getOffsetStyle(selected)}; bottom: ${(100 * selected.miss_ratio) / axisMax}%` }),
    ),
    h("div.ticks", { "aria-hidden": "true" }, ticks),
  );
}

/** @param {number | null} readsPerSecond @param {CurvePoint} current @param {CurvePoint} selected */
function renderEstimate(readsPerSecond, current, selected) {
  const formatMisses = (/** @type {number} */ ratio) =>
    formatWithUnit(readsPerSecond == null ? null : readsPerSecond * ratio, "per_second");
  const ratioChange = selected.miss_ratio - current.miss_ratio;
  const sizeNote =
    selected === current
      ? "the current size"
      : `${formatNumber(selected.memory_bytes / current.memory_bytes)}× the current size`;
  const intervalNote = `${formatPercent(selected.low)} to ${formatPercent(selected.high)}${selected.is_extrapolated ? ", extrapolated" : ""}`;
  const missesNote =
    readsPerSecond != null &&
    ratioChange !== 0 &&
    `${formatMisses(Math.abs(ratioChange))} ${ratioChange > 0 ? "more" : "fewer"} than at the current size`;
  return h(
    "dl.estimate",
    null,
    renderTile("maxmemory", formatBytes(selected.memory_bytes), sizeNote),
    renderTile("Miss ratio", formatPercent(selected.miss_ratio), intervalNote),
    renderTile("Misses", formatMisses(selected.miss_ratio), missesNote),
  );
}

/** @param {NodeSizing} sizing */
function renderCurveWithSlider(sizing) {
  const { curve, cache, node } = sizing;
  const [nodeKey, currentIndex] = [JSON.stringify([cache, node]), findCurrentIndex(sizing)];
  const [min, max] = [-currentIndex, curve.length - 1 - currentIndex];
  // The browser clamps the slider's value in the same way when the curve shrinks.
  selection = { nodeKey, offset: selection.nodeKey === nodeKey ? Math.min(max, Math.max(min, selection.offset)) : 0 };
  const [current, selected] = [curve[currentIndex], curve[currentIndex + selection.offset]];
  const slider = h("input", {
    key: nodeKey,
    type: "range",
    min,
    max,
    value: selection.offset,
    "aria-valuetext": `${formatBytes(selected.memory_bytes)}: miss ratio ${formatPercent(selected.miss_ratio)}`,
    oninput: (/** @type {{ target: HTMLInputElement }} */ event) => {
      selection = { nodeKey, offset: event.target.valueAsNumber };
      requestUpdate("redraw");
    },
  });
  return h(
    "div.sizing",
    null,
    h("div", null, renderCurve(curve, current, selected), h("label.size-control", null, "Size", slider)),
    renderEstimate(sizing.reads_per_second, current, selected),
  );
}

/** @param {NodeSizing} sizing */
function renderNotes({ notes, working_set, min_memory_bytes, max_memory_bytes, is_evicting, cold_start }) {
  const sentences = [
    working_set &&
      `The keys accessed in the last ${formatDuration(working_set.window_seconds)} use ${formatBytes(working_set.bytes)}.`,
    // The summary of a node that does not evict has this size, with the policy that it needs.
    is_evicting &&
      min_memory_bytes != null &&
      min_memory_bytes < MAX_SMALLER_SIZE_SHARE * (max_memory_bytes ?? 0) &&
      `Misses rise by at most 5% down to a maxmemory of ${formatBytes(min_memory_bytes)}.`,
    cold_start?.summary,
    ...notes,
  ].filter(Boolean);
  return (
    sentences.length > 0 &&
    h(
      "ul.prose.muted",
      null,
      sentences.map((sentence) => h("li", null, sentence)),
    )
  );
}

/** @param {SizingResult} result */
export function renderSizing(result) {
  if (result?.errorMessage) return renderCard(TITLE, null, renderNotice(result.errorMessage));
  const sizing = result?.response?.nodes.at(0);
  if (!sizing)
    return renderCard(TITLE, null, renderEmptyState("The curve is estimated only for a primary that is up."));
  const hasCurve = sizing.curve.length > 0;
  return renderCard(
    TITLE,
    hasCurve && renderMutedText(`observed for ${formatDuration(sizing.observed_seconds)}`),
    h("p.prose", null, sizing.summary),
    hasCurve && renderCurveWithSlider(sizing),
    renderNotes(sizing),
  );
}
