// The actions on an incident: acknowledge, silence, accept its level, and download its post-mortem.

import { sendRequest } from "../api.js";
import { createDurationField, openFormDialog, renderActionButton, runAction } from "../dialog.js";

const AUTHOR_STORAGE_KEY = "cachewarden.name";
const DOWNLOAD_URL_LIFETIME_MS = 60_000;

/** @param {IncidentDetails} incident */
export function renderIncidentButtons(incident) {
  const { id, resolved_at, acknowledged, silenced_by, can_accept } = incident;
  const path = `incidents/${encodeURIComponent(id)}`;
  return [
    !resolved_at && [
      !acknowledged && renderActionButton("Acknowledge", () => openAcknowledgeDialog(path), undefined, ".primary"),
      acknowledged && renderActionButton("Unacknowledge", () => openUnacknowledgeDialog(path)),
      silenced_by.length === 0 && renderActionButton("Silence", () => openSilenceDialog(incident)),
      can_accept && renderActionButton("Accept level", () => openAcceptDialog(path)),
    ],
    renderActionButton("Download post-mortem", () =>
      runAction(() => downloadPostmortem(path, `postmortem-${id}.md`), "Post-mortem downloaded."),
    ),
  ];
}

/** A link cannot send the `Authorization` header, so the file is fetched first. @param {string} path @param {string} fileName */
async function downloadPostmortem(path, fileName) {
  const markdown = await sendRequest("GET", `${path}/postmortem`);
  const href = URL.createObjectURL(new Blob([markdown], { type: "text/markdown" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}

/**
 * Opens a dialog that also asks for the author, prefilled from the previous submission, and a note.
 * @param {{ title: string, description: string, successMessage: string, fields?: import("../dialog.js").Field[] }} form
 * @param {(formValues: Record<string, string>) => Promise<unknown>} action
 */
function openAttributedDialog({ fields = [], ...form }, action) {
  const authorFields = [
    { name: "by", label: "Your name", value: localStorage.getItem(AUTHOR_STORAGE_KEY) ?? "" },
    { name: "note", label: "Note", hint: "Optional" },
  ];
  openFormDialog({ ...form, submitLabel: form.title, fields: [...fields, ...authorFields] }, (formValues) => {
    localStorage.setItem(AUTHOR_STORAGE_KEY, formValues.by);
    return action(formValues);
  });
}

/** @param {string} path */
function openAcknowledgeDialog(path) {
  const description = "Reminders and escalation stop. Receivers are still notified of the resolution.";
  openAttributedDialog({ title: "Acknowledge", description, successMessage: "Acknowledged." }, (author) =>
    sendRequest("POST", `${path}/ack`, author),
  );
}

/** @param {string} path */
function openUnacknowledgeDialog(path) {
  const description = "Reminders and escalation resume.";
  openAttributedDialog({ title: "Unacknowledge", description, successMessage: "Acknowledgement removed." }, (author) =>
    sendRequest("DELETE", `${path}/ack`, author),
  );
}

/** @param {string} path */
function openAcceptDialog(path) {
  const description = "The current level becomes the baseline, and the incident is resolved. This cannot be undone.";
  const successMessage = "The current level is now the baseline.";
  openAttributedDialog({ title: "Accept level", description, successMessage }, (author) =>
    sendRequest("POST", `${path}/accept`, author),
  );
}

/** @param {Incident} incident */
function openSilenceDialog({ id, cache, culprits }) {
  const prefix = culprits.find((culprit) => culprit.type === "prefix")?.name;
  /** @type {Record<string, object>} */
  const matchers = {
    incident: { incident: id },
    prefix: { caches: [cache], prefixes: [prefix] },
    cache: { caches: [cache] },
  };
  const scopes = [
    ["incident", "This incident"],
    ...(prefix ? [["prefix", `Prefix ${prefix} on ${cache}`]] : []),
    ["cache", `Every incident on ${cache}`],
  ];
  const fields = [
    { name: "scope", label: "Scope", choices: scopes },
    createDurationField("", [["", "Until recovery"]]),
  ];
  const description = "No alert is sent for matching incidents. They are still detected and listed.";
  openAttributedDialog(
    { title: "Silence", description, fields, successMessage: "Silenced." },
    ({ scope, duration, ...author }) =>
      sendRequest("POST", "silences", { ...matchers[scope], duration: duration || null, ...author }),
  );
}
