// Writes the dashboards to dashboards/. With --check, fails if a file there differs from the generated output.

import console from "node:console";
import { readFileSync, writeFileSync } from "node:fs";
import process from "node:process";
import { URL } from "node:url";

import { cache } from "./cache.js";
import { fleet } from "./fleet.js";
import { protection } from "./protection.js";

for (const [name, builder] of Object.entries({ fleet, cache, protection })) {
  const dashboard = builder.build();
  dashboard.panels?.forEach((panel, index) => (panel.id = index + 1));
  // The SDK defaults `placement` to `inControlsMenu`, which moves these controls from the toolbar into a menu.
  for (const control of [...(dashboard.links ?? []), ...(dashboard.annotations?.list ?? [])]) {
    delete control.placement;
  }
  // The SDK also sets these defaults, which are not in Grafana's schema.
  for (const variable of dashboard.templating?.list ?? []) {
    for (const property of /** @type {const} */ (["auto", "auto_min", "auto_count"])) delete variable[property];
  }
  for (const panel of dashboard.panels ?? []) {
    if (panel.type === "table") delete panel.options.footer;
  }
  const file = new URL(`../../dashboards/${name}.json`, import.meta.url);
  const text = `${JSON.stringify(dashboard, null, 2)}\n`;
  if (!process.argv.includes("--check")) {
    writeFileSync(file, text);
  } else if (readFileSync(file, "utf8") !== text) {
    console.error(`dashboards/${name}.json is out of date: run \`npm --prefix scripts/dashboards run build\``);
    process.exitCode = 1;
  }
}
