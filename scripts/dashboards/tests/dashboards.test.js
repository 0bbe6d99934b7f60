// Checks the JSON files in dashboards/ with Grafana's own packages. The queries are tested end to end, with Prometheus.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { test } from "node:test";
import { URL } from "node:url";

import { findSchemaErrors } from "./schema.js";
import { grafanaData, parseResultLabels, transformTable } from "./tables.js";

const GRID_WIDTH = 24;
const DASHBOARD_DIRECTORY = new URL("../../../dashboards/", import.meta.url);

/** @returns {{ uid: string, title: string, panels: any[], templating: { list: { name: string }[] } }[]} */
const loadDashboards = () =>
  readdirSync(DASHBOARD_DIRECTORY)
    .filter((name) => name.endsWith(".json"))
    .map((name) => JSON.parse(readFileSync(new URL(name, DASHBOARD_DIRECTORY), "utf8")));

const dashboards = loadDashboards();
const panels = dashboards.flatMap((dashboard) => dashboard.panels).filter((panel) => panel.type !== "row");

/** The expected label columns and value columns of each table. @type {Record<string, [string[], string[]]>} */
const TABLE_COLUMNS = {
  "Caches by severity": [
    ["cache"],
    ["State", "Nodes down", "Reads", "Hit ratio", "Null ratio", "Round-trip time", "CPU", "Memory"],
  ],
  Prefixes: [
    ["cache", "prefix", "role"],
    ["Memory", "Margin of error", "Keys", "Reads", "Hit ratio", "Saved reads per GB"],
  ],
};

test("dashboards match Grafana's schema", () => {
  assert.equal(dashboards.length, 3);
  assert.deepEqual(findSchemaErrors(dashboards), []);
});

test("schema validation rejects unknown, missing and mistyped properties", () => {
  const [dashboard] = loadDashboards();
  const invalidPanels = dashboard.panels.filter((panel) => panel.type === "timeseries").slice(0, 5);
  invalidPanels[0].descriptoin = "";
  delete invalidPanels[1].gridPos.h;
  invalidPanels[2].options.legend.placement = "center";
  invalidPanels[3].fieldConfig.overrides.push({ matcher: { id: "byName" }, properties: [{ id: "custom.lineWidht", value: 1 }] });
  invalidPanels[4].targets[0].range = "true";
  const invalidTitles = findSchemaErrors([dashboard]).map((error) => error.split(":")[0]);
  assert.deepEqual(
    invalidTitles,
    invalidPanels.map((panel) => panel.title),
  );
});

test("every panel has a description", () => {
  const titles = panels.filter((panel) => !panel.description?.trim()).map((panel) => panel.title);
  assert.deepEqual(titles, []);
});

test("panels have unique ids, and cover the grid without overlaps or gaps", () => {
  for (const { title, panels } of dashboards) {
    assert.equal(new Set(panels.map((panel) => panel.id)).size, panels.length, title);
    const titleByCell = new Map();
    for (const panel of panels) {
      const { x, y, w, h } = panel.gridPos;
      assert.ok(x >= 0 && y >= 0 && w > 0 && h > 0 && x + w <= GRID_WIDTH, `${panel.title} is outside the grid`);
      for (let index = 0; index < w * h; index++) {
        const cell = (y + Math.floor(index / w)) * GRID_WIDTH + x + (index % w);
        assert.ok(!titleByCell.has(cell), `${panel.title} overlaps ${titleByCell.get(cell)}`);
        titleByCell.set(cell, panel.title);
      }
    }
    assert.equal(
      titleByCell.size,
      GRID_WIDTH * Math.max(...panels.map(({ gridPos }) => gridPos.y + gridPos.h)),
      `${title} has a gap`,
    );
  }
});

test("units, variables and linked dashboards exist", () => {
  const formatters = grafanaData.getValueFormatterIndex();
  for (const dashboard of dashboards) {
    const json = JSON.stringify(dashboard);
    for (const [, unit] of json.matchAll(/"unit"(?:,"value")?:"([^"]*)"/g)) {
      assert.ok(unit in formatters, `unknown unit ${unit}`);
    }
    for (const [, name] of json.matchAll(/\$\{?([a-z]\w*)/g)) {
      assert.ok(
        dashboard.templating.list.some((variable) => variable.name === name),
        `unknown variable ${name}`,
      );
    }
    for (const [, uid] of json.matchAll(/"\/d\/([\w-]+)/g)) {
      assert.ok(
        dashboards.some((target) => target.uid === uid),
        `unknown dashboard ${uid}`,
      );
    }
  }
});

test("overrides, band fills and sort orders refer to existing fields", () => {
  for (const { title, type, targets, fieldConfig, options } of panels) {
    const fieldNames =
      type === "table" ? TABLE_COLUMNS[title].flat() : targets.map((/** @type {any} */ target) => target.legendFormat);
    const referencedNames = (options.sortBy ?? []).map((/** @type {any} */ order) => order.displayName);
    for (const { matcher, properties } of fieldConfig.overrides) {
      referencedNames.push(matcher.options);
      for (const { id, value } of properties) if (id === "custom.fillBelowTo") referencedNames.push(value);
    }
    for (const name of referencedNames) assert.ok(fieldNames.includes(name), `${title} has no field ${name}`);
  }
});

for (const panel of panels.filter((panel) => panel.type === "table")) {
  const [labels, headings] = TABLE_COLUMNS[panel.title];
  const rowIndexes = [0, 1, 2];
  const getValue = (/** @type {number} */ rowIndex, /** @type {number} */ queryIndex) => 10 * rowIndex + queryIndex;

  /** @type {Record<string, (rowIndex: number, queryIndex: number) => boolean>} */
  const cases = {
    "every query has every row": () => true,
    "each query lacks one row": (rowIndex, queryIndex) => rowIndex !== queryIndex % rowIndexes.length,
    "the first query is empty": (_, queryIndex) => queryIndex !== 0,
    "only two queries have rows": (_, queryIndex) => queryIndex === 0 || queryIndex === panel.targets.length - 1,
  };
  for (const [description, hasSample] of Object.entries(cases)) {
    test(`table "${panel.title}" has one row for each label set when ${description}`, async () => {
      const actual = await transformTable(panel, (queryIndex) => {
        const orderedIndexes = queryIndex % 2 === 0 ? rowIndexes : [...rowIndexes].reverse();
        return orderedIndexes
          .filter((index) => hasSample(index, queryIndex))
          .map((index) => [index, getValue(index, queryIndex)]);
      });
      const hasLabel = (/** @type {number} */ rowIndex, /** @type {string} */ label) =>
        panel.targets.some(
          (/** @type {any} */ { expr }, /** @type {number} */ index) =>
            hasSample(rowIndex, index) && parseResultLabels(expr).includes(label),
        );
      const expectedRows = rowIndexes.map((rowIndex) => [
        ...labels.map((label) => (hasLabel(rowIndex, label) ? `${label}-${rowIndex}` : null)),
        ...headings.map((_, queryIndex) => (hasSample(rowIndex, queryIndex) ? getValue(rowIndex, queryIndex) : null)),
      ]);
      assert.deepEqual(actual, { columns: [...labels, ...headings], rows: expectedRows });
    });
  }
}
