// Runs an action, immediately or from a form dialog, then shows the result in a toast and refreshes the view.

import { formatError, isSignedIn, sendRequest } from "./api.js";
import { h, render, requestUpdate } from "./dom.js";
import { showToast } from "./toast.js";

/**
 * @import { Child } from "./dom.js"
 * @typedef {object} Field
 * @property {string} name
 * @property {string} label
 * @property {string} [value]
 * @property {string} [hint]
 * @property {boolean} [required]
 * @property {string[][]} [choices] Pairs of a value and its label.
 * @typedef {Record<string, string>} FormValues
 */

/** The reason that the audit log records for actions without a form. */
export const AUDIT_REASON_QUERY = "?reason=from+the+web+UI";

const DOUBLE_TAP_MS = 500;

const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
let isActionPending = false;
let lastTapTime = -Infinity;

// After the first click of a double click, another row's button or a dialog may be under the pointer.
addEventListener(
  "click",
  (event) => {
    if (!(event.target instanceof Element && event.target.closest("button.action"))) return;
    const isTap = event instanceof PointerEvent && event.pointerType === "touch";
    if (event.detail > 1 || (isTap && event.timeStamp - lastTapTime < DOUBLE_TAP_MS)) {
      event.preventDefault();
      event.stopPropagation();
    }
    if (isTap) lastTapTime = event.timeStamp;
  },
  { capture: true },
);

/**
 * A button that changes the daemon's state, or opens a dialog that does. It ignores the second click of a double click.
 * @param {string} label @param {() => unknown} onclick @param {string} [ariaContext] @param {string} [classes]
 */
export function renderActionButton(label, onclick, ariaContext, classes = "") {
  const props = { type: "button", key: label, onclick, "aria-label": ariaContext && `${label} ${ariaContext}` };
  return h(`button.action${classes}`, props, label);
}

/** @param {string} message @param {CommandResponse | null} response @param {() => Promise<any>} [undo] */
function showResult(message, response, undo) {
  const { store_error: storeError, undo_id: undoId } = response ?? {};
  if (undoId) undo = () => sendRequest("POST", `undo/${undoId}${AUDIT_REASON_QUERY}`);
  const onUndo = undo && (() => runAction(undo, "Undone."));
  if (!storeError) return showToast(message, "done", onUndo);
  showToast(`${message} The change is not stored yet, and a restart would lose it: ${storeError}`, "warning", onUndo);
}

/**
 * @param {() => Promise<any>} action
 * @param {string | ((response: any) => string)} successMessage
 * @param {() => Promise<any>} [undo] For an action whose response has no `undo_id`.
 */
export async function runAction(action, successMessage, undo) {
  if (isActionPending) return showToast("Not done: the previous action is still in progress.", "failed");
  isActionPending = true;
  try {
    const response = await action();
    showResult(typeof successMessage === "string" ? successMessage : successMessage(response), response, undo);
  } catch (error) {
    showToast(formatError(error), "failed");
  }
  isActionPending = false;
  requestUpdate("refresh");
}

export const closeDialog = () => dialog.close();

/**
 * On an error, the dialog stays open with its input and shows the message.
 * @param {object} form
 * @param {string} form.title
 * @param {Child} form.description
 * @param {Field[]} form.fields
 * @param {string} form.submitLabel
 * @param {string | ((formValues: FormValues, response: any) => string)} form.successMessage
 * @param {(formValues: FormValues) => string | false} [form.getWarning] Evaluated while the user types.
 * @param {(formValues: FormValues) => Promise<any>} action
 */
export function openFormDialog({ title, description, fields, submitLabel, successMessage, getWarning }, action) {
  let [isSubmitting, errorMessage] = [false, ""];
  const readFormValues = () => {
    const entries = [...new FormData(dialog.querySelector("form") ?? undefined)];
    return Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()]));
  };
  const onsubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    const [form, formValues] = [/** @type {Element} */ (event.target), readFormValues()];
    [isSubmitting, errorMessage] = [true, ""];
    renderForm();
    // The user may cancel the dialog, or open another one, while the request is pending.
    const isOpen = () => dialog.open && form.isConnected;
    try {
      const response = await action(formValues);
      if (isOpen()) closeDialog();
      showResult(typeof successMessage === "string" ? successMessage : successMessage(formValues, response), response);
    } catch (error) {
      [isSubmitting, errorMessage] = [false, formatError(error)];
      if (isOpen()) renderForm();
      else if (isSignedIn()) showToast(errorMessage, "failed");
    }
    requestUpdate("refresh");
  };
  const renderForm = () => {
    const warning = getWarning?.(readFormValues());
    const submitButton = h("button.action.primary", { disabled: isSubmitting }, submitLabel);
    const content = [
      h("h2", { id: "dialog-title" }, title),
      h("p.muted", null, description),
      fields.map(renderField),
      warning && h("p.notice", { role: "status" }, warning),
      errorMessage && h("p.error-message", { role: "alert" }, errorMessage),
      h("div.buttons", null, renderActionButton("Cancel", closeDialog), submitButton),
    ];
    render(dialog, h("form", { onsubmit, oninput: renderForm }, content));
  };
  render(dialog, null);
  renderForm();
  dialog.showModal();
}

/** @param {Field} field */
function renderField({ name, label, value, hint, required, choices }) {
  const options = choices?.map(([choice, text]) => h("option", { value: choice, selected: choice === value }, text));
  const input = options ? h("select", { name }, options) : h("input", { name, value, required, placeholder: hint });
  return h("label", null, label, input);
}

/** @param {string} value @param {string[][]} [extraChoices] Choices listed before the default durations. @returns {Field} */
export function createDurationField(value, extraChoices = []) {
  const defaultChoices = [
    ["10m", "10 minutes"],
    ["1h", "1 hour"],
    ["4h", "4 hours"],
    ["24h", "24 hours"],
    ["7d", "7 days"],
  ];
  return { name: "duration", label: "Duration", value, choices: [...extraChoices, ...defaultChoices] };
}
