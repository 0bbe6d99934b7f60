// Charts a signal with its baseline, and with the thresholds that were in effect at each time.

import { createTimeSeriesPanel } from "./builders.js";
import { CACHE_SELECTOR, NODE_SELECTOR, aggregateByNode } from "./queries.js";

/** The daemon exports `cachewarden_threshold_multiple` only where it differs from these. */
const DEFAULT_MULTIPLES = { watch: 3, alert: 5 };

/** @param {string} color */
const createColorOverride = (color) => ({ id: "color", value: { mode: "fixed", fixedColor: color } });
const DASHED_LINE_OVERRIDE = { id: "custom.lineStyle", value: { fill: "dash", dash: [6, 6] } };

/** The distance from the baseline to a threshold, in the signal's unit. @param {string} signal @param {"watch" | "alert"} level */
function selectThresholdOffset(signal, level) {
  const fluctuation = aggregateByNode("cachewarden_signal_fluctuation", `${NODE_SELECTOR}, signal="${signal}"`);
  const multiple = `max by (cache) (cachewarden_threshold_multiple{${CACHE_SELECTOR}, signal="${signal}", level="${level}"})`;
  return `(${fluctuation} * on (cache) group_left () ${multiple} or ${fluctuation} * ${DEFAULT_MULTIPLES[level]})`;
}

/** @param {string} title @param {string} unit @param {string} signal @param {string} metric @param {string} description */
export function createBaselinePanel(title, unit, signal, metric, description) {
  const baseline = aggregateByNode("cachewarden_signal_usual", `${NODE_SELECTOR}, signal="${signal}"`);
  const watchOffset = selectThresholdOffset(signal, "watch");
  // A period's multiples can put a ratio's thresholds far above 100%, which would flatten the chart.
  const clampToRange = (/** @type {string} */ expr) => (unit === "percentunit" ? `clamp_max(${expr}, 1)` : expr);
  const bandLimitOverrides = [
    createColorOverride("blue"),
    { id: "custom.lineWidth", value: 0 },
    { id: "custom.hideFrom", value: { legend: true, tooltip: false, viz: false } },
  ];
  return createTimeSeriesPanel(title, unit, {
    value: aggregateByNode(metric, NODE_SELECTOR),
    baseline,
    upper: clampToRange(`${baseline} + ${watchOffset}`),
    lower: `clamp_min(${baseline} - ${watchOffset}, 0)`,
    "alert threshold": clampToRange(`${baseline} + ${selectThresholdOffset(signal, "alert")}`),
  })
    .description(
      `${description}\n\nThe band ends at the watch threshold. Both thresholds follow periods and \`[[threshold]]\` settings.`,
    )
    .overrideByName("value", [createColorOverride("orange"), { id: "custom.lineWidth", value: 2 }])
    .overrideByName("baseline", [createColorOverride("blue"), DASHED_LINE_OVERRIDE])
    .overrideByName("upper", [
      ...bandLimitOverrides,
      { id: "custom.fillBelowTo", value: "lower" },
      { id: "custom.fillOpacity", value: 15 },
    ])
    .overrideByName("lower", bandLimitOverrides)
    .overrideByName("alert threshold", [createColorOverride("red"), DASHED_LINE_OVERRIDE]);
}
