// The table of a node's slow commands.

import { renderCard, renderEmptyState, renderNotice } from "../components.js";
import { renderDataTable, renderTableSearch } from "../data-table.js";
import { h } from "../dom.js";
import { formatDuration, formatTimestamp } from "../format.js";

/** @type {import("../data-table.js").TableDefinition<SlowLog["entries"][number]>} */
const SLOW_LOG_TABLE = {
  name: "commands",
  searchLabel: "Search by command or client",
  defaultSort: "-time",
  columns: [
    {
      id: "command",
      title: "Command",
      isText: true,
      getValue: (row) => row.command,
      renderCell: (row) => h("code", null, row.command),
    },
    {
      id: "client",
      title: "Client",
      isText: true,
      getValue: (row) => row.client,
      renderCell: (row) => row.client ?? "–",
    },
    {
      id: "duration",
      title: "Duration",
      getValue: (row) => row.seconds,
      renderCell: (row) => formatDuration(row.seconds),
    },
    {
      id: "time",
      title: "Time",
      getValue: (row) => Date.parse(row.time),
      renderCell: (row) => formatTimestamp(row.time),
    },
  ],
};

/** @param {URLSearchParams} query @param {FetchResult<SlowLog>} result */
export function renderSlowLog(query, { response: slowLog, errorMessage }) {
  if (!slowLog) return renderCard("Slow log", null, renderNotice(errorMessage));
  const hasEntries = slowLog.entries.length > 0;
  return renderCard(
    "Slow log",
    hasEntries && renderTableSearch(query, SLOW_LOG_TABLE),
    renderNotice(slowLog.error && `Part of the slow log is missing: ${slowLog.error}`),
    hasEntries
      ? renderDataTable(query, SLOW_LOG_TABLE, slowLog.entries)
      : renderEmptyState("No slow command was recorded in this time range."),
  );
}
