// The fields of API responses that the web UI reads. Times are RFC 3339.

type Severity = "watch" | "warning" | "critical";
type Unit = "ratio" | "seconds" | "per_second" | "count";
type SeriesValues = (number | null)[];

interface Incident {
  id: string;
  cache: string;
  nodes: string[];
  kind: string;
  severity: Severity;
  exceeds_threshold: boolean;
  started_at: string;
  resolved_at: string | null;
  summary: string;
  advice: string;
  signals: { name: string; value: number; usual: number | null; multiple: number | null }[];
  culprits: { type: string; name: string; share: number }[];
  ruled_out: string[];
  extra_reads: number | null;
  actions: string[];
}

interface IncidentDetails extends Incident {
  acknowledged: { at: string; by: string; note: string } | null;
  silenced_by: string[];
  /** Absent from lists. */
  can_accept?: boolean;
  deliveries: { receiver: string; state: string; delivered: number; delivered_at: string | null; error: string | null }[];
}

interface TimelineEntry {
  at: string;
  type: string;
  text: string;
  severity?: Severity;
  result?: string;
  repeats?: { count: number; last_at: string };
}

interface Timeline {
  entries: TimelineEntry[];
  caveats: string[];
}

interface Receiver {
  name: string;
  waiting: number;
  waiting_since: string | null;
  error: string | null;
}

interface CommandResponse {
  store_error?: string;
  undo_id?: string;
}

interface Silence {
  id: string;
  incident: string | null;
  caches: string[];
  labels: Record<string, string>;
  kinds: string[];
  prefixes: string[];
  ends_at: string | null;
  by: string;
  note: string;
}

interface NodeView {
  address: string;
  state: "up" | "connecting" | "loading" | "down";
  fault: string | null;
  role: string | null;
  used_memory_bytes: number | null;
  evidence: { description: string } | null;
  signals: Partial<Record<string, { value: number; usual: number | null; multiple: number | null }>>;
}

interface CacheView {
  name: string;
  labels: Record<string, string>;
  health: "healthy" | "learning" | "unknown" | Severity;
  health_reason: string | null;
  signals: Partial<Record<string, number>>;
  miss_trend?: SeriesValues;
  nodes: NodeView[];
  incidents: Incident[];
}

interface Overview {
  totals: {
    caches: number;
    in_trouble: number;
    unknown: number;
    nodes: number;
    nodes_down: number;
    reads: number | null;
    miss_ratio: number | null;
  };
  matching: number;
  caches: CacheView[];
}

interface Series {
  unit: Unit;
  mean: SeriesValues;
  peak?: SeriesValues;
  usual: SeriesValues;
  fluctuation: SeriesValues;
}

interface SignalHistory {
  from: string;
  step_seconds: number;
  signals: Partial<Record<string, Series>>;
  periods: { name: string; start: string; end: string }[];
  error: string | null;
}

interface KeysView {
  node: string;
  keys: number | null;
  sampled_keys: number;
  captured_reads: number;
  null_source: string | null;
  blind_spots: string[];
  hot_keys: { key: string; db: number; read_share: number }[];
  big_keys: { key: string; bytes: number }[];
  prefixes: {
    prefix: string;
    role: string | null;
    read_share: number | null;
    hit_ratio: number | null;
    null_ratio: number | null;
    keys: number | null;
    bytes: number | null;
  }[];
  expiry: { within_seconds: number | null; never: boolean; keys: number }[];
}

interface Ban {
  address: string;
  since: string;
  expires_at: string;
  reason: string;
  enforced: boolean;
  incident: string | null;
}

interface BanPage {
  bans: Ban[];
  total: number;
}

interface Measure {
  name: string;
  cache: string | null;
  state: "ready" | "proposed" | "enforced" | "suspended";
  effect: string;
  override_expires_at: string | null;
  reason: string;
}

interface Protection {
  mode: "propose" | "enforce";
  measures: Measure[];
  access_logs: { path: string; cache: string; problem: string | null }[];
  outputs: Record<string, string | null>;
}

interface Switch {
  name: string;
  value_json: string;
  set_by: "hand" | "rule" | "default";
  expires_at: string | null;
  reason: string;
}

interface AuditEntry {
  time: string;
  action: string;
  subject: string;
  reason: string;
  automatic: boolean;
}
