// Formats numbers, times and names for display. An unknown value is a dash, never zero.

import { getDaemonTime } from "./api.js";

/** @typedef {number | null | undefined} OptionalNumber */

/** @type {Record<string, string>} */
export const KIND_TITLES = await (await fetch("page/kinds.json")).json();

/** In chart order. @type {Record<string, [title: string, unit: Unit]>} */
export const SIGNALS = {
  miss_ratio: ["Miss ratio", "ratio"],
  null_ratio: ["Null share", "ratio"],
  reads: ["Reads", "per_second"],
  round_trip: ["Round trip", "seconds"],
  cpu: ["CPU", "ratio"],
  execution_time: ["Time per command", "seconds"],
  memory: ["Memory", "ratio"],
  backend_latency: ["Database latency", "seconds"],
  evictions: ["Evictions", "per_second"],
  expiries: ["Expiries", "per_second"],
  clients: ["Clients", "count"],
  errors: ["Errors", "per_second"],
  replication_lag: ["Replication lag", "seconds"],
  threads: ["Threads", "count"],
};

const SMALL_NUMBER_FORMAT = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const SHORT_TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {OptionalNumber} value */
export function formatNumber(value) {
  if (value == null) return "–";
  return (value < 10 ? SMALL_NUMBER_FORMAT : value < 10_000 ? INTEGER_FORMAT : COMPACT_FORMAT).format(value);
}

/** @param {OptionalNumber} ratio */
export function formatPercent(ratio) {
  return ratio == null ? "–" : `${formatNumber(ratio < 0.000_05 ? 0 : ratio * 100)}%`;
}

/** @type {[below: number, scale: number, unit: string][]} */
const DURATION_UNITS = [
  [0.001, 1e-6, "µs"],
  [1, 0.001, "ms"],
  [100, 1, "s"],
  [3600, 60, "min"],
  [172_800, 3600, "h"],
];

/** @param {OptionalNumber} seconds */
export function formatDuration(seconds) {
  if (!seconds) return seconds === 0 ? "0 s" : "–";
  const [, scale, unit] = DURATION_UNITS.find(([upperBound]) => seconds < upperBound) ?? [0, 86_400, "days"];
  return `${formatNumber(seconds / scale)} ${unit}`;
}

/** @param {OptionalNumber} count */
export function formatBytes(count) {
  if (count == null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${formatNumber(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {OptionalNumber} value @param {Unit} unit */
export function formatWithUnit(value, unit) {
  if (unit === "ratio") return formatPercent(value);
  if (unit === "seconds") return formatDuration(value);
  return formatNumber(value) + (unit === "per_second" && value != null ? "/s" : "");
}

/** @param {string} signal */
export const getSignalTitle = (signal) => SIGNALS[signal]?.[0] ?? capitalizeText(signal.replaceAll("_", " "));

/** @param {string} signal @param {OptionalNumber} value */
export const formatSignalValue = (signal, value) => formatWithUnit(value, SIGNALS[signal]?.[1] ?? "count");

/** @param {string} kind */
export const getKindTitle = (kind) => KIND_TITLES[kind] ?? kind;

/** @param {Incident} incident */
export const formatHeadline = (incident) => `${getKindTitle(incident.kind)} on ${incident.cache}`;

/** @param {string} text */
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {number} count @param {string} noun */
export const formatCount = (count, noun) => `${INTEGER_FORMAT.format(count)} ${noun}${count === 1 ? "" : "s"}`;

/** In the browser's time zone, with the date unless it is today. @param {string | number} time */
export function formatTimestamp(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date(getDaemonTime()).toDateString();
  return isToday ? TIME_FORMAT.format(date) : `${DATE_FORMAT.format(date)}, ${TIME_FORMAT.format(date)}`;
}

/** For an axis whose ticks are `intervalSeconds` apart. @param {number} time @param {number} intervalSeconds */
export const formatTickLabel = (time, intervalSeconds) =>
  (intervalSeconds >= 86_400 ? DATE_FORMAT : intervalSeconds >= 60 ? SHORT_TIME_FORMAT : TIME_FORMAT).format(time);

/** Formats the duration between `from` and `to`; null means now. @param {string | null} from @param {string | null} to */
export function formatElapsed(from, to) {
  const millis = (to ? Date.parse(to) : getDaemonTime()) - (from ? Date.parse(from) : getDaemonTime());
  return formatDuration(Math.max(0, Math.round(millis / 1000)));
}

/** The time until `expiry`, or "" if there is none. @param {string | null} expiry */
export const formatRemaining = (expiry) => (expiry ? `expires in ${formatElapsed(null, expiry)}` : "");

/** The size of a CIDR range, or "" if it is one visitor: an IPv4 address or an IPv6 /64. @param {string} range */
export function formatRangeSize(range) {
  const [, address = "", prefixLength] = /^(.*)\/(\d{1,3})$/.exec(range) ?? [];
  const isIpv4 = address.includes(".");
  // An IPv4-mapped range has an IPv6 prefix length.
  const bitCount = (address.includes(":") ? (isIpv4 ? 128 : 64) : 32) - Number(prefixLength);
  return bitCount > 0 ? `${INTEGER_FORMAT.format(2 ** bitCount)} ${isIpv4 ? "addresses" : "/64 networks"}` : "";
}

/** The share of `maxmemory` if there is a limit, or else the bytes in use. @param {OptionalNumber} ratio @param {NodeView[]} nodes */
export function formatMemory(ratio, nodes) {
  if (ratio != null) return formatPercent(ratio);
  const byteCounts = nodes.flatMap((node) => node.used_memory_bytes ?? []);
  return formatBytes(byteCounts.length > 0 ? byteCounts.reduce((sum, count) => sum + count) : null);
}

/** `started_at` is reset when an incident first alerts, so this can be shorter than a duration in its summary. @param {Incident} incident */
export const formatIncidentAge = ({ severity, started_at }) =>
  `${severity === "watch" ? "watched" : "alerting"} for ${formatElapsed(started_at, null)}`;
