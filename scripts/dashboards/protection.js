// The protection dashboard: bans, measures and gate verdicts, next to the miss rate that they should reduce.

import {
  createCacheVariable,
  createDashboard,
  createRow,
  createStatPanel,
  createTimeSeriesPanel,
  createTimelinePanel,
} from "./builders.js";
import { CACHE_SELECTOR, misses, selectIntervalMax, sumOrZero, weightByReads } from "./queries.js";
import { createExtraReadsPanel, createPagingIncidentsPanel } from "./summary.js";

/** @param {string} verdicts */
const selectRequestRate = (verdicts) => `rate(cachewarden_gate_requests_total{verdict=~"${verdicts}"}[$__rate_interval])`;
const rejectedRate = selectRequestRate("banned|unknown_id|limited|shed");

/** @param {string} state */
const selectMeasures = (state) => `cachewarden_measure_state{state="${state}"}`;

const states = ["suspended", "proposed", "enforced"].map(
  (state, index) => `(${selectIntervalMax(selectMeasures(state))}) * ${index + 1}`,
);

/** @param {string} state */
const countMeasures = (state) => sumOrZero(`max by (measure) (${selectMeasures(state)})`);

export const protection = createDashboard(
  "protection",
  "Protection",
  "Bans, measures and the gate. These belong to a daemon, so the cache variable filters only incidents, misses and logs.",
)
  .withVariable(createCacheVariable())
  .withPanel(createPagingIncidentsPanel())
  .withPanel(createExtraReadsPanel())
  .withPanel(
    createStatPanel("Rejected requests", "reqps", `sum(${rejectedRate})`).description(
      "Requests that the gate rejects because of a ban, an unknown id, a rate limit or load shedding.",
    ),
  )
  .withPanel(
    createStatPanel("Bans", "none", "sum(max by (origin) (cachewarden_bans))").description("Current bans, enforced or proposed."),
  )
  .withPanel(
    createStatPanel("Enforced measures", "none", countMeasures("enforced"), [[1, "orange"]]).description(
      "Measures that are in effect now.",
    ),
  )
  .withPanel(
    createStatPanel("Proposed measures", "none", countMeasures("proposed"), [[1, "blue"]]).description(
      "Measures whose condition holds, and that have no effect until an operator applies them.",
    ),
  )
  .withPanel(
    createTimelinePanel("Measures and switches", "{{measure}}", `max by (measure) (${states.join(" or ")})`, {
      0: ["ready", "green"],
      1: ["suspended", "purple"],
      2: ["proposed", "blue"],
      3: ["enforced", "orange"],
    }).description("The state of each measure that was proposed, enforced or suspended in the time range."),
  )
  .withPanel(
    createTimeSeriesPanel("Misses and rejected requests", "ops", {
      misses: `sum(${misses})`,
      "rejected requests": `sum(${rejectedRate})`,
    }).description("If the mitigation is effective, misses fall as rejections rise."),
  )
  .withPanel(
    createTimeSeriesPanel("Gate verdicts", "reqps", {
      "{{verdict}}": `sum by (verdict) (${selectRequestRate(".+")})`,
    }).description("Gate requests by verdict. An invalid request comes from an untrusted proxy, or has no visitor address."),
  )
  .withPanel(
    createTimeSeriesPanel("Matched requests, by measure", "reqps", {
      "{{measure}}": "sum by (measure) (rate(cachewarden_measure_caught_total[$__rate_interval]))",
    }).description("Requests that a measure rejected, or would reject if it were enforced."),
  )
  .withRow(createRow("Bans and inputs"))
  .withPanel(
    createTimeSeriesPanel("Bans by origin", "none", { "{{origin}}": "max by (origin) (cachewarden_bans)" })
      .description("Manual and automatic bans, enforced or proposed.")
      .span(6),
  )
  .withPanel(
    createTimeSeriesPanel("Null ratio", "percentunit", {
      "{{cache}}": `topk(10, ${weightByReads("cachewarden_null_ratio", "cache")})`,
    })
      .description("The share of reads that return a null result. Shows the ten highest caches at each time.")
      .span(6),
  )
  .withPanel(
    createTimeSeriesPanel("Access log lines", "ops", {
      "{{path}}: {{outcome}}": `sum by (path, outcome) (rate(cachewarden_access_log_lines_total{${CACHE_SELECTOR}}[$__rate_interval]))`,
    })
      .description("Lines by outcome. Unreadable lines do not match the log format, and count towards no ban.")
      .span(6),
  )
  .withPanel(
    createTimeSeriesPanel("Whitelist size", "short", { "{{measure}}": "min by (measure) (cachewarden_whitelist_ids)" })
      .description("The ids in each whitelist. Zero while the list is missing or stale, in which case it admits every id.")
      .span(6),
  );
