// List items for bans and measures, with their buttons.

import { sendRequest } from "../api.js";
import { AUDIT_REASON_QUERY, createDurationField, openFormDialog, renderActionButton, runAction } from "../dialog.js";
import { h } from "../dom.js";
import { buildIncidentUrl, renderBadge, renderListItem } from "../components.js";
import { capitalizeText, formatElapsed, formatRangeSize, formatRemaining } from "../format.js";

export const REASON_FIELD = { name: "reason", label: "Reason", hint: "For the audit log" };

/** @param {Ban} ban @param {boolean} showIncidentLink Whether to link to its incident. */
export function renderBanItem({ address, expires_at, reason, enforced, incident }, showIncidentLink) {
  // The manual ban keeps the proposal's reason, and its expiry unless that is within a minute.
  const applyBan = () =>
    runAction(
      () => sendRequest("POST", "bans", [{ address, duration: "1m", extend_only: true }]),
      (response) => `${address} is banned for ${formatElapsed(null, response.expires_at)}.`,
    );
  const removeBan = () =>
    runAction(
      () => sendRequest("DELETE", `bans/${encodeURIComponent(address)}${AUDIT_REASON_QUERY}`),
      ({ still_banned_by: coveringBan }) => {
        if (coveringBan) return `That ban is removed, but ${coveringBan} still covers the address.`;
        return enforced ? `The ban on ${address} is lifted.` : `The proposed ban on ${address} is dismissed.`;
      },
    );
  const link = showIncidentLink && incident && [" · ", h("a", { href: buildIncidentUrl(incident) }, "incident")];
  return renderListItem(
    address,
    [enforced ? renderBadge("banned", "enforced") : [renderBadge("proposed"), "Ban"], h("code", null, address)],
    [[formatRangeSize(address), formatRemaining(expires_at), reason].filter(Boolean).join(" · "), link],
    !enforced && renderActionButton("Apply", applyBan, `the ban on ${address}`),
    renderActionButton(enforced ? "Lift" : "Dismiss", removeBan, `the ban on ${address}`),
  );
}

/** @param {Measure} measure */
export function renderMeasureItem({ name, state, effect, reason, override_expires_at }) {
  const path = `measures/${encodeURIComponent(name)}`;
  const clearOverride = () =>
    runAction(() => sendRequest("DELETE", path + AUDIT_REASON_QUERY), `${name} follows its conditions again.`);
  /** @param {boolean} enforced @param {string} submitLabel @param {string} description */
  const renderOverrideButton = (enforced, submitLabel, description) => {
    const form = {
      title: `${submitLabel} ${name}`,
      description,
      fields: [createDurationField(enforced ? "10m" : "1h"), REASON_FIELD],
      submitLabel,
      successMessage: `${name} is ${enforced ? "enforced" : "suspended"}.`,
    };
    return renderActionButton(
      submitLabel,
      () => openFormDialog(form, (formValues) => sendRequest("PUT", path, { enforced, ...formValues })),
      name,
    );
  };
  return renderListItem(
    `measure ${name}`,
    [renderBadge(state), name],
    [capitalizeText(effect), reason, formatRemaining(override_expires_at)].filter(Boolean).join(" · "),
    (state === "proposed" || state === "ready") &&
      renderOverrideButton(true, "Apply", `${capitalizeText(effect)}, in any mode.`),
    override_expires_at && renderActionButton(state === "enforced" ? "Undo" : "Resume", clearOverride, name),
    state === "enforced" &&
      renderOverrideButton(false, "Suspend", "It is disabled for this duration, whatever its conditions are."),
  );
}
