// Notices for failures of the daemon's own inputs and outputs.

import { renderNotice } from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatTimestamp } from "./format.js";

/** More failures of one type than this are collapsed into one line. */
const MAX_EXPANDED_NOTICES = 2;

/** @type {Record<string, string>} */
const OUTPUT_FAILURES = {
  store: "Changes to bans, measures and switches are not stored, and a restart would lose them",
  export: "The ban export fails",
  mirror: "The ban mirror fails",
};

/** @param {string[]} messages @param {string} summary */
function renderNotices(messages, summary) {
  if (messages.length <= MAX_EXPANDED_NOTICES) return messages.map(renderNotice);
  const items = messages.map((message) => h("li", null, message));
  return h("details.notice", null, h("summary", null, summary), h("ul", null, items));
}

/** @param {Protection} protection */
export function renderProtectionErrors({ access_logs, outputs }) {
  const logErrors = access_logs
    .filter((log) => log.problem)
    .map(
      ({ path, cache, problem }) => `Access log ${path} of ${cache} is unreadable, so bans may be missed: ${problem}`,
    );
  return [
    renderNotices(logErrors, `${formatCount(logErrors.length, "access log")} are unreadable, so bans may be missed`),
    Object.entries(outputs).map(([name, error]) => renderNotice(error && `${OUTPUT_FAILURES[name] ?? name}: ${error}`)),
  ];
}

/** @param {Receiver[]} receivers */
export function renderReceiverErrors(receivers) {
  const errors = receivers
    .filter((receiver) => receiver.error)
    .map(({ name, error, waiting, waiting_since }) => {
      const backlog =
        waiting_since &&
        `, with ${formatCount(waiting, "notification")} queued since ${formatTimestamp(waiting_since)}`;
      return `Receiver ${name} is failing${backlog ?? ""}: ${error}`;
    });
  return renderNotices(errors, `${formatCount(errors.length, "receiver")} are failing`);
}
