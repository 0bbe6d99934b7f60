// Runs a table panel's transformations with `@grafana/data`, on frames shaped like those of the Prometheus data source.

import { createRequire } from "node:module";

// The package's ES module build requires a bundler.
export const grafanaData = createRequire(import.meta.url)("@grafana/data");
// The package reads these globals at call time. If `window` exists during the import, it also requires `document`.
Reflect.set(globalThis, "window", {});
Reflect.set(globalThis, "navigator", { languages: ["en-US"] });

// Grafana's frontend does this registration at startup. The object has aliases, hence the set.
grafanaData.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(grafanaData.standardTransformers))].map((transformer) => ({
    id: transformer.id,
    name: transformer.name,
    transformation: async () => transformer,
  })),
);

/** The labels of a table query's result. The end-to-end test verifies this against Prometheus. @param {string} expr */
export const parseResultLabels = (expr) => /by \(([^)]*)\)/.exec(expr)?.[1].split(", ") ?? [];

/** An empty result has no label fields. @param {{ refId: string, expr: string }} target @param {[rowIndex: number, value: number][]} samples */
function createFrame({ refId, expr }, samples) {
  const labels = samples.length > 0 ? parseResultLabels(expr).sort() : [];
  const fields = [
    { name: "Time", type: "time", values: samples.map(() => 1_800_000_000_000) },
    ...labels.map((name) => ({ name, type: "string", values: samples.map(([rowIndex]) => `${name}-${rowIndex}`) })),
    { name: `Value #${refId}`, type: "number", values: samples.map(([, value]) => value) },
  ];
  return grafanaData.createDataFrame({ refId, fields });
}

/** Returns the displayed column names, and the rows sorted by their first cell.
 * @param {any} panel @param {(queryIndex: number) => [rowIndex: number, value: number][]} getSamples */
export async function transformTable(panel, getSamples) {
  const input = panel.targets.map((/** @type {any} */ target, /** @type {number} */ index) =>
    createFrame(target, getSamples(index)),
  );
  /** @type {any[]} */
  const frames = await new Promise((next, error) =>
    grafanaData.transformDataFrame(panel.transformations, input).subscribe({ next, error }),
  );
  if (frames.length !== 1) throw new Error(`expected 1 frame from the transformations, got ${frames.length}`);
  /** @type {any[]} */
  const fields = frames[0].fields;
  const rows = Array.from({ length: frames[0].length }, (_, index) => fields.map((field) => field.values[index] ?? null));
  return { columns: fields.map((field) => grafanaData.getFieldDisplayName(field, frames[0], frames)), rows: rows.sort() };
}
