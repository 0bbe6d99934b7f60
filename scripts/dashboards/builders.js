// Builders for the dashboard settings, variables and panel types that the dashboards share.

import * as common from "@grafana/grafana-foundation-sdk/common";
import * as grafana from "@grafana/grafana-foundation-sdk/dashboard";
import * as prometheus from "@grafana/grafana-foundation-sdk/prometheus";
import * as stat from "@grafana/grafana-foundation-sdk/stat";
import * as statetimeline from "@grafana/grafana-foundation-sdk/statetimeline";
import * as table from "@grafana/grafana-foundation-sdk/table";
import * as timeseries from "@grafana/grafana-foundation-sdk/timeseries";

import { CACHE_SELECTOR, PAGING_SEVERITIES, selectIncidents, selectIntervalMax } from "./queries.js";

const datasource = { type: "prometheus", uid: "${datasource}" };

/** @param {string} name @param {string} title @param {string} description */
export function createDashboard(name, title, description) {
  return new grafana.DashboardBuilder(`cachewarden / ${title}`)
    .uid(`cachewarden-${name}`)
    .description(description)
    .tags(["cachewarden", "redis"])
    .time({ from: "now-1h", to: "now" })
    .refresh("30s")
    .tooltip(grafana.DashboardCursorSync.Crosshair)
    .link(
      new grafana.DashboardLinkBuilder("cachewarden")
        .type(grafana.DashboardLinkType.Dashboards)
        .tags(["cachewarden"])
        .keepTime(true),
    )
    .withVariable(new grafana.DatasourceVariableBuilder("datasource").label("Data source").type("prometheus"))
    .annotation(
      new grafana.AnnotationQueryBuilder()
        .name("Incidents")
        .datasource(datasource)
        .enable(true)
        .iconColor("red")
        .expr(`max by (cache, kind, severity) (${selectIntervalMax(selectIncidents(PAGING_SEVERITIES))})`)
        .step("15s")
        .titleFormat("{{kind}} on {{cache}}")
        .tagKeys("severity"),
    )
    .annotation(
      new grafana.AnnotationQueryBuilder()
        .name("Periods")
        .datasource(datasource)
        .enable(true)
        .iconColor("purple")
        .expr(`max by (period) (${selectIntervalMax(`cachewarden_period_active{${CACHE_SELECTOR}}`)})`)
        .titleFormat("{{period}}"),
    );
}

/** A variable that selects a value of `label` from `series`. @param {string} label @param {string} series */
export function createLabelVariable(label, series) {
  return new grafana.QueryVariableBuilder(label)
    .label(label[0].toUpperCase() + label.slice(1))
    .datasource(datasource)
    .query(`label_values(${series}, ${label})`)
    .refresh(grafana.VariableRefresh.OnTimeRangeChanged)
    .sort(grafana.VariableSort.AlphabeticalAsc);
}

export const createCacheVariable = () =>
  createLabelVariable("cache", "redis_up").multi(true).includeAll(true).allValue(".+").current({ text: "All", value: "$__all" });

/** @param {string} title */
export const createRow = (title) => new grafana.RowBuilder(title);

/** @param {string} expr @param {number} index */
const createQuery = (expr, index) =>
  new prometheus.DataqueryBuilder()
    .datasource(datasource)
    .refId(String.fromCharCode(65 + index))
    .expr(expr);

/** `baseColor` applies below the first threshold; `colorSteps` pairs each threshold with its color.
 * @param {string} baseColor @param {[number, string][]} colorSteps */
function createThresholds(baseColor, colorSteps = []) {
  const steps = [{ value: null, color: baseColor }, ...colorSteps.map(([value, color]) => ({ value, color }))];
  return new grafana.ThresholdsConfigBuilder().mode(grafana.ThresholdsMode.Absolute).steps(steps);
}

/** @param {string} title @param {string} unit @param {string} expr @param {[number, string][]} colorSteps */
export function createStatPanel(title, unit, expr, colorSteps = []) {
  return new stat.PanelBuilder()
    .title(title)
    .datasource(datasource)
    .span(4)
    .height(4)
    .unit(unit)
    .noValue("unknown")
    .graphMode(common.BigValueGraphMode.None)
    .colorMode(common.BigValueColorMode.Value)
    .thresholds(createThresholds(colorSteps.length > 0 ? "green" : "text", colorSteps))
    .reduceOptions(new common.ReduceDataOptionsBuilder().calcs(["lastNotNull"]))
    .withTarget(createQuery(expr, 0).instant());
}

/** @param {string} title @param {string} unit @param {Record<string, string>} queryByLegend The query for each legend. */
export function createTimeSeriesPanel(title, unit, queryByLegend) {
  return new timeseries.PanelBuilder()
    .title(title)
    .datasource(datasource)
    .span(8)
    .height(8)
    .unit(unit)
    .min(0)
    .showPoints(common.VisibilityMode.Never)
    .legend(new common.VizLegendOptionsBuilder().showLegend(true).placement(common.LegendPlacement.Bottom))
    .tooltip(new common.VizTooltipOptionsBuilder().mode(common.TooltipDisplayMode.Multi).sort(common.SortOrder.Descending))
    .targets(Object.entries(queryByLegend).map(([legend, expr], index) => createQuery(expr, index).range().legendFormat(legend)));
}

/** The name and color of each state, by its number. @typedef {Record<number, [string, string]>} States */

/** @type {States} */
export const SEVERITIES = { 0: ["no incident", "green"], 1: ["watch", "blue"], 2: ["warning", "orange"], 3: ["critical", "red"] };

/** @param {States} states @returns {grafana.ValueMapping[]} */
export function createValueMappings(states) {
  const options = Object.entries(states).map(([value, [text, color]], index) => [value, { text, color, index }]);
  return [{ type: grafana.MappingType.ValueToText, options: Object.fromEntries(options) }];
}

/** @param {string} title @param {string} legend @param {string} expr @param {States} states */
export function createTimelinePanel(title, legend, expr, states) {
  return new statetimeline.PanelBuilder()
    .title(title)
    .datasource(datasource)
    .span(24)
    .height(6)
    .noValue("None in this time range")
    .mappings(createValueMappings(states))
    .colorScheme(new grafana.FieldColorBuilder().mode(grafana.FieldColorModeId.Fixed).fixedColor("transparent"))
    .mergeValues(true)
    .showValue(common.VisibilityMode.Auto)
    .legend(new common.VizLegendOptionsBuilder().showLegend(false))
    .withTarget(createQuery(expr, 0).range().legendFormat(legend));
}

/** A row for each set of `labels`, sorted by the first column, highest first. Each query starts with an aggregation by labels.
 * @param {string} title @param {string[]} labels The label columns, which precede `columns`.
 * @param {[heading: string, unit: string, expr: string][]} columns At least two.
 * @param {string[]} labelQueries Queries that contribute only a label. */
export function createTablePanel(title, labels, columns, labelQueries = []) {
  const targets = [...columns.map(([, , expr]) => expr), ...labelQueries].map((expr, index) =>
    createQuery(expr, index).instant().format(prometheus.PromQueryFormat.Table),
  );
  const valueFields = targets.map((target) => `Value #${target.build().refId}`);
  const options = {
    excludeByName: Object.fromEntries(["Time", ...valueFields.slice(columns.length)].map((name) => [name, true])),
    indexByName: Object.fromEntries([...labels, ...valueFields].map((name, index) => [name, index])),
    renameByName: Object.fromEntries(columns.map(([heading], index) => [valueFields[index], heading])),
  };
  const panel = new table.PanelBuilder()
    .title(title)
    .datasource(datasource)
    .span(24)
    .height(9)
    .targets(targets)
    .withTransformation({ id: "merge", options: {} })
    .withTransformation({ id: "organize", options })
    .sortBy([new common.TableSortByFieldStateBuilder().displayName(columns[0][0]).desc(true)]);
  columns.forEach(([heading, unit]) => panel.overrideByName(heading, [{ id: "unit", value: unit }]));
  return panel;
}
