// The protection view: bans, measures, switches and the audit log.

import { UserError, createResponseCache, fetchJson, formatError, sendRequest } from "../api.js";
import { AUDIT_REASON_QUERY, createDurationField, openFormDialog, renderActionButton, runAction } from "../dialog.js";
import { h } from "../dom.js";
import {
  PAGE_SIZE,
  getPageOffset,
  renderBadge,
  renderCard,
  renderList,
  renderListItem,
  renderMutedText,
  renderNotice,
  renderPagination,
} from "../components.js";
import { createFilterControls, readFilters, renderSearchableList } from "../filters.js";
import { capitalizeText, formatElapsed, formatRangeSize, formatRemaining, formatTimestamp } from "../format.js";
import { renderProtectionErrors } from "../status.js";
import { REASON_FIELD, renderBanItem, renderMeasureItem } from "./measures.js";

/** @typedef {{ audit?: AuditEntry[], errorMessage?: string }} AuditPage */

const MODE_DESCRIPTIONS = {
  propose: "Automatic bans and measures are only proposed. Manual ones are enforced.",
  enforce: "Automatic bans and measures are enforced.",
};
const ORIGIN_CHOICES = [
  ["true", "Automatic"],
  ["false", "Manual"],
];
const BAN_STATE_CHOICES = [
  ["true", "Enforced"],
  ["false", "Proposed"],
];
const SWITCH_ORIGINS = { hand: "Set manually", rule: "Set by a measure", default: "Default value" };
/** Prefixes a duration choice that never shortens the current expiry. */
const EXTEND_ONLY = "+";
const DEFAULT_DURATION_CHOICE = [`${EXTEND_ONLY}1h`, "1 hour (extend only)"];

const getCachedAudit = createResponseCache();

/** @type {import("../app.js").View} */
export async function loadProtectionView(query) {
  const banFilters = readFilters(query, { search: "search", enforced: "enforced", automatic: "automatic" });
  const auditFilters = readFilters(query, { search: "audit_search", automatic: "audit_automatic" });
  // The extra entry indicates whether there is a next page.
  const auditQuery = { ...auditFilters, offset: getPageOffset(query, "audit"), limit: PAGE_SIZE + 1 };
  const scansAuditLog = Object.keys(auditFilters).length > 0 || auditQuery.offset > 0;
  /** @type {[Protection, BanPage, { switches: Switch[] }, AuditPage]} */
  const [protection, banPage, { switches }, auditPage] = await Promise.all([
    fetchJson("protection"),
    fetchJson("bans", { ...banFilters, offset: getPageOffset(query, "bans"), limit: PAGE_SIZE }),
    fetchJson("switches"),
    // Only the audit log needs the store, and removing a ban must work while the store is unavailable.
    getCachedAudit(JSON.stringify(auditQuery), scansAuditLog ? 10 : 0, () => fetchJson("audit", auditQuery)).catch(
      (error) => ({ errorMessage: formatError(error) }),
    ),
  ]);
  const { mode, measures } = protection;
  const title = h("div.title", null, h("h1", null, "Protection"), renderBadge(`${mode} mode`, `${mode}d`));
  const renderView = () => [
    h("div.heading", null, h("div", null, title, h("p.subtitle.muted", null, MODE_DESCRIPTIONS[mode]))),
    renderProtectionErrors(protection),
    h(
      "div.two-columns",
      null,
      h(
        "div.stack",
        null,
        renderBans(query, banPage, Object.keys(banFilters).length > 0),
        renderMeasures(query, measures),
        renderSwitches(query, switches),
      ),
      renderAuditLog(query, auditPage, scansAuditLog),
    ),
  ];
  return { title: "Protection", render: renderView };
}

/** @param {URLSearchParams} query @param {BanPage} page @param {boolean} isFiltered */
function renderBans(query, { bans, total }, isFiltered) {
  const controls = createFilterControls(query, "bans");
  return renderCard(
    "Bans",
    renderActionButton("Ban", openBanDialog, "an address"),
    h(
      "div.filters",
      null,
      controls.renderSearch("search", "Search bans"),
      controls.renderSelect("enforced", "State", BAN_STATE_CHOICES),
      controls.renderSelect("automatic", "Origin", ORIGIN_CHOICES),
    ),
    renderList(
      bans.map((ban) => renderBanItem(ban, true)),
      isFiltered || total > 0 ? "No bans match." : "No bans.",
    ),
    renderPagination("bans", getPageOffset(query, "bans"), total),
  );
}

/** @param {URLSearchParams} query @param {Measure[]} measures */
function renderMeasures(query, measures) {
  const list = renderSearchableList(
    query,
    "measures",
    measures,
    ({ name, cache, state, effect, reason }) => [name, cache, state, effect, reason],
    (page) => renderList(page.map(renderMeasureItem), "No measures are configured."),
  );
  return renderCard("Measures", null, list);
}

/** @param {URLSearchParams} query @param {Switch[]} switches */
function renderSwitches(query, switches) {
  const list = renderSearchableList(
    query,
    "switches",
    switches,
    ({ name, value_json, set_by, reason }) => [name, value_json, SWITCH_ORIGINS[set_by], reason],
    (page) => renderList(page.map(renderSwitchItem), "No switches. Applications read them to disable features."),
  );
  return renderCard(
    "Switches",
    renderActionButton("Set", () => openSwitchDialog(), "a switch"),
    list,
  );
}

/** @param {URLSearchParams} query @param {AuditPage} page @param {boolean} isFiltered */
function renderAuditLog(query, { audit = [], errorMessage }, isFiltered) {
  const [controls, offset] = [createFilterControls(query, "audit"), getPageOffset(query, "audit")];
  return renderCard(
    "Audit log",
    null,
    h(
      "div.filters",
      null,
      controls.renderSearch("audit_search", "Search the audit log"),
      controls.renderSelect("audit_automatic", "Origin", ORIGIN_CHOICES),
    ),
    errorMessage
      ? renderNotice(`The audit log cannot be read. ${errorMessage}`)
      : renderList(audit.slice(0, PAGE_SIZE).map(renderAuditItem), isFiltered ? "No entries match." : "No entries."),
    renderPagination("audit", offset, offset + audit.length, false),
  );
}

/** @param {string} choice */
const parseDurationChoice = (choice) => ({
  duration: choice.replace(EXTEND_ONLY, ""),
  extend_only: choice.startsWith(EXTEND_ONLY),
});

function openBanDialog() {
  const fields = [
    { name: "address", label: "Address or range", hint: "203.0.113.0/24", required: true },
    createDurationField(DEFAULT_DURATION_CHOICE[0], [DEFAULT_DURATION_CHOICE]),
    REASON_FIELD,
  ];
  openFormDialog(
    {
      title: "Ban an address",
      description: "Gateways reject its requests, in any mode. A blank reason keeps that of an existing ban.",
      fields,
      submitLabel: "Ban",
      getWarning: ({ address = "" }) => formatRangeSize(address) && `This range covers ${formatRangeSize(address)}.`,
      successMessage: ({ address }, { expires_at }) => {
        const size = formatRangeSize(address);
        return `${address}${size && ` (${size})`} is banned for ${formatElapsed(null, expires_at)}.`;
      },
    },
    ({ duration, ...ban }) => sendRequest("POST", "bans", [{ ...ban, ...parseDurationChoice(duration) }]),
  );
}

/** @param {Switch} [current] */
function openSwitchDialog(current) {
  const durationChoice = current?.expires_at
    ? [`${EXTEND_ONLY}1s`, `Unchanged (${formatRemaining(current.expires_at)})`]
    : DEFAULT_DURATION_CHOICE;
  const fields = [
    { name: "name", label: "Name", value: current?.name, required: true },
    { name: "value", label: "Value", value: current?.value_json ?? "true", required: true },
    createDurationField(durationChoice[0], [durationChoice]),
    { ...REASON_FIELD, value: current?.expires_at ? current.reason : "" },
  ];
  openFormDialog(
    {
      title: "Set a switch",
      description: 'The value is JSON, such as false, 20 or "static".',
      fields,
      submitLabel: "Set",
      successMessage: ({ name }, { expires_at }) => `${name} is set for ${formatElapsed(null, expires_at)}.`,
    },
    ({ name, value, duration, reason }) => {
      try {
        JSON.parse(value);
      } catch {
        throw new UserError("the value is not valid JSON; a string needs double quotes");
      }
      // Under another name there is no expiry to keep.
      const isRenamed = duration === durationChoice[0] && name !== current?.name;
      const expiry = parseDurationChoice(isRenamed ? DEFAULT_DURATION_CHOICE[0] : duration);
      // `value` is sent as typed, because `JSON.parse` rounds integers above 2^53.
      const body = `{"value":${value},${JSON.stringify({ ...expiry, reason }).slice(1)}`;
      return sendRequest("PUT", `switches/${encodeURIComponent(name)}`, body);
    },
  );
}

/** @param {Switch} setting */
function renderSwitchItem(setting) {
  const { name, value_json, set_by, expires_at, reason } = setting;
  const clearSwitch = () =>
    runAction(
      () => sendRequest("DELETE", `switches/${encodeURIComponent(name)}${AUDIT_REASON_QUERY}`),
      `${name} is cleared.`,
    );
  return renderListItem(
    name,
    [name, h("code.chip", null, value_json)],
    [SWITCH_ORIGINS[set_by], formatRemaining(expires_at), reason].filter(Boolean).join(" · "),
    renderActionButton("Change", () => openSwitchDialog(setting), name),
    set_by === "hand" && renderActionButton("Clear", clearSwitch, name),
  );
}

/** @param {AuditEntry} entry */
function renderAuditItem({ time, action, subject, reason, automatic }) {
  const title = [capitalizeText(action.replaceAll("_", " ")), h("code", null, subject)];
  const timeLabel = h(
    "div.timestamp",
    null,
    formatTimestamp(time),
    renderMutedText(automatic ? "automatic" : "manual"),
  );
  return renderListItem(`${time} ${action} ${subject}`, title, reason, timeLabel);
}
