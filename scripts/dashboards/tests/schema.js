// Validates dashboard JSON against Grafana's schema, which `@grafana/schema` publishes as TypeScript declarations.
// Each value is compiled as a literal of its declared type, so unknown, missing and mistyped properties are all errors.

import { URL, fileURLToPath } from "node:url";

import ts from "typescript";

const SOURCE_PATH = fileURLToPath(new URL("generated.ts", import.meta.url));

/** The name of each panel type's schema module. */
const PANEL_SCHEMAS = { stat: "Stat", "state-timeline": "StateTimeline", table: "Table", timeseries: "TimeSeries" };

const panelImports = Object.values(PANEL_SCHEMAS).map(
  (name) =>
    `import type * as ${name} from "@grafana/schema/dist/esm/raw/composable/${name.toLowerCase()}/panelcfg/x/${name}PanelCfg_types.gen";`,
);

// `@grafana/schema` does not describe the Prometheus data source's fields, so their types come from the Foundation SDK.
const DECLARATIONS = `
import type * as schema from "@grafana/schema";
import type * as sdk from "@grafana/grafana-foundation-sdk/dashboard";
import type { Dataquery } from "@grafana/grafana-foundation-sdk/prometheus";
${panelImports.join("\n")}
/** Replaces each string enum with its values, as in JSON. */
type Json<T> = T extends string ? \`\${T}\` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;
type Query = Omit<Dataquery, "_implementsDataqueryVariant">;
type Annotation = schema.AnnotationQuery & Pick<sdk.AnnotationQuery, "expr" | "step" | "titleFormat" | "tagKeys">;
`;

/** @typedef {[description: string, type: string, value: unknown]} TypedValue */

/** @param {any} panel @returns {TypedValue[]} */
function listPanelValues(panel) {
  if (panel.type === "row") return [[panel.title, "schema.RowPanel", panel]];
  const namespace = PANEL_SCHEMAS[/** @type {keyof PANEL_SCHEMAS} */ (panel.type)];
  // Grafana merges a partial `custom` object with the panel's defaults.
  const customType = panel.type === "stat" ? "undefined" : `Partial<${namespace}.FieldConfig>`;
  /** @type {{ id: string, value: unknown }[]} */
  const overrides = panel.fieldConfig.overrides.flatMap((/** @type {any} */ override) => override.properties);
  /** @type {[type: string, value: unknown][]} */
  const values = [
    ["schema.Panel", panel],
    [`${namespace}.Options`, panel.options],
    [customType, panel.fieldConfig.defaults.custom],
    ["Query[]", panel.targets],
  ];
  for (const { id, value } of overrides) {
    values.push([id.startsWith("custom.") ? customType : "schema.FieldConfig", { [id.replace("custom.", "")]: value }]);
  }
  return values.map(([type, value]) => [panel.title, type, value]);
}

/** Returns one message for each schema violation in `dashboards`. @param {any[]} dashboards */
export function findSchemaErrors(dashboards) {
  /** @type {TypedValue[]} */
  const values = dashboards.flatMap(({ panels, annotations, ...settings }) => [
    [settings.title, "schema.Dashboard", settings],
    [settings.title, "{ list: Annotation[] }", annotations],
    ...panels.flatMap(listPanelValues),
  ]);
  const statements = values.map(([, type, value]) => `(${JSON.stringify(value)}) satisfies Json<${type}>;`);
  const source = ts.createSourceFile(SOURCE_PATH, [...statements, DECLARATIONS].join("\n"), ts.ScriptTarget.ES2022);
  const options = { strict: true, types: [], lib: ["lib.es2022.d.ts"], module: ts.ModuleKind.Preserve };
  const host = ts.createCompilerHost(options);
  const readSourceFile = host.getSourceFile;
  host.getSourceFile = (path, ...rest) => (path === SOURCE_PATH ? source : readSourceFile(path, ...rest));
  const program = ts.createProgram([SOURCE_PATH], options, host);
  return [...program.getSyntacticDiagnostics(source), ...program.getSemanticDiagnostics(source)].map(({ start, messageText }) => {
    const description = values[source.getLineAndCharacterOfPosition(start ?? 0).line]?.[0] ?? "declarations";
    return `${description}: ${ts.flattenDiagnosticMessageText(messageText, " ")}`;
  });
}
