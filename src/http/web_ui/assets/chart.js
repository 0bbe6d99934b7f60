// Charts a signal with its baseline band. The plot is a scaled SVG and the labels are HTML, so no layout is measured.

import { h, requestUpdate } from "./dom.js";
import { formatTickLabel, formatTimestamp, formatWithUnit, getKindTitle, getSignalTitle } from "./format.js";

/** @typedef {{ from: number, to: number, label: string, className: string }} Annotation */

/** The half-width of the band in baseline fluctuations: the default `watch` threshold. */
const BAND_MULTIPLE = 3;
const MIN_STEP_COUNT = 60;
const TICK_INTERVALS_SECONDS = [
  15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400, 172_800, 604_800, 864_000,
];

/** The cursor position, from 0 to 1, shared by all charts. @type {number | null} */
let cursorPosition = null;

/** @param {number | null} position */
function setCursor(position) {
  cursorPosition = position == null ? null : Math.min(1, Math.max(0, position));
  requestUpdate("redraw");
}

addEventListener("hashchange", () => setCursor(null));

/** Drops the steps before the first value, which would fill most of a chart soon after startup. @param {SignalHistory} signalHistory @returns {SignalHistory} */
export function trimLeadingGap(signalHistory) {
  const entries = /** @type {[string, Series][]} */ (Object.entries(signalHistory.signals));
  const firstIndexes = entries.map(([, { mean }]) =>
    Math.min(mean.findIndex(Number.isFinite), mean.length - MIN_STEP_COUNT),
  );
  const startIndex = firstIndexes.length > 0 ? Math.max(0, Math.min(...firstIndexes)) : 0;
  const signals = entries.map(([signal, { unit, ...columns }]) => {
    const trimmedColumns = Object.entries(columns).map(([name, values]) => [name, values.slice(startIndex)]);
    return [signal, { unit, ...Object.fromEntries(trimmedColumns) }];
  });
  const from = new Date(Date.parse(signalHistory.from) + startIndex * signalHistory.step_seconds * 1000).toISOString();
  return { ...signalHistory, from, signals: Object.fromEntries(signals) };
}

/** @param {SignalHistory} signalHistory @param {Incident[]} incidents @returns {Annotation[]} */
export function createAnnotations(signalHistory, incidents) {
  const periods = signalHistory.periods.map(({ name, start, end }) => ({
    from: Date.parse(start),
    to: Date.parse(end),
    label: name,
    className: "period",
  }));
  const incidentAnnotations = incidents.map(({ started_at, resolved_at, kind, severity }) => ({
    from: Date.parse(started_at),
    to: resolved_at ? Date.parse(resolved_at) : Infinity,
    label: getKindTitle(kind),
    className: severity,
  }));
  return [...periods, ...incidentAnnotations];
}

/**
 * @param {SignalHistory} signalHistory
 * @param {string} signal
 * @param {Annotation[]} annotations
 * @param {"small" | "large"} size
 * @param {NodeView["signals"]} [currentSignals] The caption's values. Without them, it shows the last step and its time.
 */
export function renderChart(signalHistory, signal, annotations, size, currentSignals) {
  const series = signalHistory.signals[signal];
  if (!series) return null;
  const { unit, mean, peak, usual } = series;
  const [start, step, lastIndex] = [
    Date.parse(signalHistory.from),
    signalHistory.step_seconds * 1000,
    Math.max(1, mean.length - 1),
  ];
  const toPosition = (/** @type {number} */ time) => (time - start) / (step * lastIndex);
  const { axisMax, paths } = getCachedPlot(series);
  // The last two steps may not have arrived yet. An older value is not shown as the current value.
  const newestIndex = mean.findLastIndex((value) => value != null);
  const selectedIndex =
    cursorPosition != null
      ? Math.round(cursorPosition * lastIndex)
      : newestIndex >= lastIndex - 2
        ? newestIndex
        : lastIndex;
  const value = mean[selectedIndex];
  const notes = [
    cursorPosition != null && peak?.[selectedIndex] != null && `peak ${formatWithUnit(peak[selectedIndex], unit)}`,
    formatTimestamp(start + selectedIndex * step),
  ];
  const isAboveBand = value != null && value > (computeBandLimit(series, selectedIndex, BAND_MULTIPLE) ?? Infinity);
  // A step may be minutes long, so its mean is not the current value.
  const current = currentSignals?.[signal];
  const valueLabel =
    currentSignals && cursorPosition == null
      ? renderValueLabel(unit, current?.value, current?.usual, Number(current?.multiple) > BAND_MULTIPLE, [])
      : renderValueLabel(unit, value, usual[selectedIndex], isAboveBand, notes);
  const handlers = {
    onpointermove: (/** @type {PointerEvent & { currentTarget: Element }} */ event) => {
      const bounds = event.currentTarget.getBoundingClientRect();
      setCursor((event.clientX - bounds.left) / bounds.width);
    },
    onpointerleave: () => setCursor(null),
    onblur: () => setCursor(null),
    onkeydown: (/** @type {KeyboardEvent} */ event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (direction) setCursor((cursorPosition ?? 1) + (direction * (event.shiftKey ? 20 : 1)) / lastIndex);
    },
  };
  const plot = h(
    "div.plot",
    { tabindex: 0, role: "img", "aria-label": `${getSignalTitle(signal)} over time; arrow keys read it`, ...handlers },
    renderAnnotations(annotations, toPosition, size === "large"),
    h("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none" }, paths),
    cursorPosition != null && h("span.cursor", { style: `left: ${(100 * selectedIndex) / lastIndex}%` }),
    value != null &&
      h("span.dot", { style: `left: ${(100 * selectedIndex) / lastIndex}%; bottom: ${(100 * value) / axisMax}%` }),
  );
  const axisLabels = [axisMax, axisMax / 2, 0].map((level) =>
    h("span", null, level ? formatWithUnit(level, unit) : "0"),
  );
  return h(
    `figure.chart.${size}`,
    { key: signal },
    h("figcaption", null, h("h3", null, getSignalTitle(signal)), valueLabel),
    h("div.axis-labels", { "aria-hidden": "true" }, axisLabels),
    plot,
    h("div.ticks", { "aria-hidden": "true" }, renderTicks(start, step * lastIndex, size === "large" ? 6 : 4)),
  );
}

/**
 * @param {Unit} unit @param {number | null | undefined} value @param {number | null | undefined} baseline
 * @param {boolean} isAboveBand @param {(string | false)[]} notes
 */
function renderValueLabel(unit, value, baseline, isAboveBand, notes) {
  const text = [baseline != null && `usually ${formatWithUnit(baseline, unit)}`, ...notes].filter(Boolean).join(" · ");
  return h("span.value-label", null, h(isAboveBand ? "b.high" : "b", null, formatWithUnit(value, unit)), " ", text);
}

export function renderLegend() {
  const renderEntry = (/** @type {string[]} */ [className, text]) => h(`span.${className}`, null, text);
  const entries = [
    ["line", "value"],
    ["band", "baseline band"],
    ["critical", "incident"],
    ["period", "period"],
  ];
  return h("div.legend", null, entries.map(renderEntry));
}

/** @param {SeriesValues} ratios */
export function renderSparkline(ratios) {
  // A minimum scale of 25% keeps noise in a stable ratio from looking significant.
  const axisMax = Math.max(0.25, ...ratios.map((ratio) => ratio ?? 0)) * 1.05;
  const zeros = ratios.map(() => 0);
  const paths = [
    h("path.fill", { d: buildAreaPath(ratios, zeros, axisMax) }),
    h("path.line", { d: buildLinePath(ratios, axisMax) }),
  ];
  return h("svg.sparkline", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", "aria-hidden": "true" }, paths);
}

/** @param {Series} series @param {number} index @param {number} multiple */
function computeBandLimit({ usual, fluctuation }, index, multiple) {
  const [baseline, deviation] = [usual[index], fluctuation[index]];
  return baseline == null || deviation == null ? null : Math.max(0, baseline + multiple * deviation);
}

/** Cached, because cursor movement renders far more often than data arrives. @type {WeakMap<Series, ReturnType<typeof buildPlot>>} */
const plotCache = new WeakMap();

/** @param {Series} series */
function getCachedPlot(series) {
  const plot = plotCache.get(series) ?? buildPlot(series);
  plotCache.set(series, plot);
  return plot;
}

/** @param {Series} series */
function buildPlot(series) {
  const { mean, peak, usual, unit } = series;
  const [lowerLimits, upperLimits] = [-BAND_MULTIPLE, BAND_MULTIPLE].map((multiple) =>
    mean.map((_, index) => computeBandLimit(series, index, multiple)),
  );
  const maxValue = Math.max(...[...(peak ?? mean), ...upperLimits].map((value) => value ?? 0));
  const axisMax = Math.min(
    roundUpAxisMax(maxValue || 1),
    unit === "ratio" ? Math.max(1, ...mean.map(Number)) : Infinity,
  );
  const excessValues = mean.map((value, index) =>
    value == null || upperLimits[index] == null ? null : Math.max(value, upperLimits[index]),
  );
  const paths = [
    h("path.band", { d: buildAreaPath(upperLimits, lowerLimits, axisMax) }),
    h("path.excess", { d: buildAreaPath(excessValues, upperLimits, axisMax) }),
    h("path.usual", { d: buildLinePath(usual, axisMax) }),
    peak && h("path.peak", { d: buildLinePath(peak, axisMax) }),
    h("path.line", { d: buildLinePath(mean, axisMax) }),
  ];
  return { axisMax, paths };
}

/** Rounds up to an axis maximum whose half is also a round number. @param {number} value */
function roundUpAxisMax(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * power >= value * 1.02) ?? 12);
}

/** Returns the indexes of each run of non-null values. A single null does not end a run. @param {SeriesValues} values */
function findRuns(values) {
  /** @type {number[][]} */
  const runs = [];
  let previousIndex = -Infinity;
  values.forEach((value, index) => {
    if (value == null) return;
    if (index - previousIndex > 2) runs.push([]);
    runs[runs.length - 1].push(index);
    previousIndex = index;
  });
  return runs;
}

/** @param {SeriesValues} values @param {number[]} indexes @param {number} axisMax */
function formatPoints(values, indexes, axisMax) {
  const formatX = (/** @type {number} */ index) => ((1000 * index) / Math.max(1, values.length - 1)).toFixed(1);
  return indexes.map(
    (index) => `${formatX(index)},${Math.max(0, 100 - (100 * Number(values[index])) / axisMax).toFixed(1)}`,
  );
}

/** `h0` renders an isolated value as a dot. @param {SeriesValues} values @param {number} axisMax */
function buildLinePath(values, axisMax) {
  return findRuns(values).reduce(
    (path, indexes) => `${path}M${formatPoints(values, indexes, axisMax).join(" ")}h0`,
    "",
  );
}

/** @param {SeriesValues} upper @param {SeriesValues} lower @param {number} axisMax */
function buildAreaPath(upper, lower, axisMax) {
  const buildOutline = (/** @type {number[]} */ run) => [
    ...formatPoints(upper, run, axisMax),
    ...formatPoints(lower, run, axisMax).reverse(),
  ];
  return findRuns(upper).reduce((path, run) => `${path}M${buildOutline(run).join(" ")}Z`, "");
}

/** @param {Annotation[]} annotations @param {(time: number) => number} toPosition @param {boolean} showLabels */
function renderAnnotations(annotations, toPosition, showLabels) {
  const visible = annotations.filter(
    (annotation) => toPosition(annotation.to) >= 0 && toPosition(annotation.from) <= 1,
  );
  return visible.map(({ from, to, label, className }) => {
    const [left, right] = [Math.max(0, toPosition(from)), Math.min(1, toPosition(to))];
    const props = { title: label, style: `left: ${100 * left}%; width: ${100 * (right - left)}%` };
    return h(`span.annotation.${className}`, props, showLabels && h("span", null, label));
  });
}

/** Places ticks at round times in the browser's time zone. @param {number} start @param {number} durationMs @param {number} maxTickCount */
function renderTicks(start, durationMs, maxTickCount) {
  const seconds = TICK_INTERVALS_SECONDS.find((interval) => durationMs / (interval * 1000) <= maxTickCount) ?? 864_000;
  const [interval, offset] = [seconds * 1000, new Date(start).getTimezoneOffset() * 60_000];
  const firstTick = Math.ceil((start - offset) / interval) * interval + offset;
  const times = Array.from({ length: maxTickCount + 1 }, (_, index) => firstTick + index * interval);
  return times
    .map((time) => ({ time, left: (100 * (time - start)) / durationMs }))
    .filter(({ left }) => left > 3 && left < 96)
    .map(({ time, left }) => h("span", { style: `left: ${left}%` }, formatTickLabel(time, seconds)));
}

export { buildLinePath, renderTicks, roundUpAxisMax };
