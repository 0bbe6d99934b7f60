// An incident's timeline, oldest entry first.

import { renderCard, renderMutedText, renderNotice } from "../components.js";
import { h } from "../dom.js";
import { renderSearchableList } from "../filters.js";
import { formatNumber, formatTimestamp } from "../format.js";

/** @type {Record<string, string>} */
const STATUS_BY_TYPE = { resolved: "resolved", action: "enforced", acknowledged: "enforced", silenced: "enforced" };

/** @param {URLSearchParams} query @param {Timeline} timeline */
export function renderTimeline(query, { entries, caveats }) {
  const renderPage = (/** @type {TimelineEntry[]} */ page) => h("ol.timeline", null, page.map(renderEntry));
  return renderCard(
    "Timeline",
    null,
    caveats.map(renderNotice),
    renderSearchableList(query, "events", entries, (entry) => [entry.text, entry.type], renderPage),
  );
}

/** @param {TimelineEntry} entry */
function renderEntry({ at, type, text, severity, result, repeats }) {
  const repeatText = repeats && ` (${formatNumber(repeats.count)} times, until ${formatTimestamp(repeats.last_at)})`;
  return h(
    `li.${severity ?? result ?? STATUS_BY_TYPE[type] ?? "plain"}`,
    { key: "entry" },
    h("time.muted", { datetime: at }, formatTimestamp(at)),
    h("p", null, text, repeatText && renderMutedText(repeatText)),
  );
}
