// The table of a node's prefixes.

import { renderBar, renderCard, renderEmptyState, renderMutedText } from "../components.js";
import { renderDataTable, renderTableSearch } from "../data-table.js";
import { h } from "../dom.js";
import { formatBytes, formatCount, formatDuration, formatNumber, formatPercent } from "../format.js";

/** @param {number | null} ratio */
export const renderShare = (ratio) => h("span.share", null, formatPercent(ratio), ratio != null && renderBar(ratio));

/** @param {number | null} ageSeconds */
export const formatAge = (ageSeconds) => ageSeconds != null && `${formatDuration(Math.round(ageSeconds))} old`;

/** Has one decimal, because `formatPercent` rounds 99.6% to 100%. @param {number | null} ratio */
const formatHitRatio = (ratio) => (ratio == null ? formatPercent(ratio) : `${Number((100 * ratio).toFixed(1))}%`);

/** @param {PrefixDetails} row */
const formatRole = (row) => row.role?.replaceAll("_", " ");

/** @param {PrefixDetails} row */
function renderMemory({ bytes, bytes_interval, age_seconds }) {
  if (bytes == null) return formatBytes(bytes);
  const [low, high] = bytes_interval?.map(formatBytes) ?? [];
  const notes = [low !== high && `${low} to ${high}`, formatAge(age_seconds)].filter(Boolean);
  return [h("b", null, formatBytes(bytes)), h("small", null, notes.join(" · "))];
}

/** @param {PrefixDetails} row */
function renderTtl({ mean_ttl_seconds, persistent_ratio }) {
  if (persistent_ratio === 1) return "none";
  return [
    formatDuration(mean_ttl_seconds),
    !!persistent_ratio && h("small", null, `${formatPercent(persistent_ratio)} have none`),
  ];
}

/** @type {import("../data-table.js").TableDefinition<PrefixDetails>} */
const PREFIX_TABLE = {
  name: "prefixes",
  searchLabel: "Search by prefix or role",
  defaultSort: "-memory",
  columns: [
    {
      id: "prefix",
      title: "Prefix",
      isText: true,
      getValue: (row) => row.prefix,
      renderCell: (row) => [
        h("code", null, row.prefix),
        !!row.unread_bytes && h("small", null, "written, but no read captured"),
      ],
    },
    { id: "role", title: "Role", isText: true, getValue: formatRole, renderCell: (row) => formatRole(row) ?? "–" },
    {
      id: "memory",
      title: "Memory",
      description: "The estimate, its 95% interval, and the mean age of its samples",
      getValue: (row) => row.bytes,
      renderCell: renderMemory,
    },
    { id: "keys", title: "Keys", getValue: (row) => row.keys, renderCell: (row) => formatNumber(row.keys) },
    {
      id: "ttl",
      title: "TTL",
      description: "The mean remaining TTL of the keys that have one",
      getValue: (row) => (row.persistent_ratio === 1 ? Number.MAX_VALUE : row.mean_ttl_seconds),
      renderCell: renderTtl,
    },
    {
      id: "reads",
      title: "Reads",
      description: "The prefix's share of the node's reads",
      getValue: (row) => row.read_share,
      renderCell: (row) => renderShare(row.read_share),
    },
    {
      id: "hits",
      title: "Hit ratio",
      description: "The estimate and its 95% interval, from 30 observed reads",
      getValue: (row) => row.hit_ratio,
      renderCell: ({ hit_ratio, hit_ratio_interval }) => [
        formatHitRatio(hit_ratio),
        hit_ratio_interval && h("small", null, hit_ratio_interval.map(formatHitRatio).join(" to ")),
      ],
    },
    {
      id: "nulls",
      title: "Nulls",
      getValue: (row) => row.null_ratio,
      renderCell: (row) => formatPercent(row.null_ratio),
    },
    {
      id: "return",
      title: "Return on memory",
      description: "Database reads saved a second for each GB, for cache-aside prefixes",
      getValue: (row) => row.saved_reads_per_gb,
      renderCell: ({ saved_reads_per_gb }) => [
        formatNumber(saved_reads_per_gb),
        saved_reads_per_gb != null && h("small", null, "hits/s per GB"),
      ],
    },
  ],
};

/** @param {KeyspaceView} keys */
function describeMissingPrefixes({ keys: keyCount }) {
  if (keyCount == null) return "Unknown: the node reports no key count.";
  return keyCount === 0 ? "The node has no keys." : "No key has been sampled yet.";
}

/** @param {URLSearchParams} query @param {KeyspaceView} keys */
export function renderPrefixes(query, keys) {
  const { prefixes, captured_reads, sampled_keys, null_source, dataset_bytes, unattributed_bytes } = keys;
  if (prefixes.length === 0) return renderCard("Prefixes", null, renderEmptyState(describeMissingPrefixes(keys)));
  const readSource = null_source === "reports" ? "application reports" : formatCount(captured_reads, "captured read");
  const sourceNote = renderMutedText(
    `Estimated from ${formatCount(sampled_keys, "sampled key")} and ${readSource}.`,
    keys.has_unattributed_memory &&
      ` ${formatBytes(unattributed_bytes)} of the ${formatBytes(dataset_bytes)} dataset is attributed to no prefix.`,
  );
  return renderCard(
    "Prefixes",
    renderTableSearch(query, PREFIX_TABLE),
    h("p.prose", null, sourceNote),
    renderDataTable(query, PREFIX_TABLE, prefixes),
  );
}
