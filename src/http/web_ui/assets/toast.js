// Shows the result of an action, with its undo button and the store's error.

import { h, render } from "./dom.js";

const DISPLAY_DURATION_MS = { done: 4000, withUndo: 15_000, failed: 10_000 };

const container = /** @type {HTMLElement} */ (document.getElementById("toast"));
let hideTimer = 0;

export const hideToast = () => render(container, null);

/**
 * A `warning` stays until it is closed.
 * @param {string} text @param {"done" | "warning" | "failed"} status @param {(() => void) | false} [onUndo]
 */
export function showToast(text, status, onUndo) {
  const buttons = [
    onUndo && h("button.action.undo", { type: "button", title: "Ctrl+Z", onclick: onUndo }, "Undo"),
    status === "warning" && h("button", { type: "button", onclick: hideToast }, "Close"),
  ];
  render(container, h(`div.${status}`, null, h("p", null, text), buttons));
  clearTimeout(hideTimer);
  if (status !== "warning") hideTimer = setTimeout(hideToast, DISPLAY_DURATION_MS[onUndo ? "withUndo" : status]);
}

addEventListener("keydown", (event) => {
  if (event.key !== "z" || !(event.ctrlKey || event.metaKey) || event.repeat) return;
  if (event.target instanceof HTMLInputElement || document.querySelector("dialog[open]")) return;
  /** @type {HTMLElement | null} */ (container.querySelector(".undo"))?.click();
});
