// The fields of the API responses that the cache view's keyspace section reads. `null` means unknown.

/** The lower and upper bound of a 95% interval. */
type Interval = [low: number, high: number];

/** A response, or the message of the error that its request returned. */
type FetchResult<Response> = { response: Response; errorMessage?: undefined } | { response?: undefined; errorMessage: string };

type PrefixDetails = KeysView["prefixes"][number] & {
  bytes_interval: Interval | null;
  hit_ratio_interval: Interval | null;
  age_seconds: number | null;
  persistent_ratio: number | null;
  mean_ttl_seconds: number | null;
  saved_reads_per_gb: number | null;
  unread_bytes: number | null;
};

interface KeyspaceView extends KeysView {
  dataset_bytes: number | null;
  unattributed_bytes: number | null;
  has_unattributed_memory: boolean;
  memory_forecast: { full_in_seconds: number; bytes_per_second: number; prefix: string | null } | null;
  hot_keys_unknown: string | null;
  hot_keys_age_seconds: number | null;
  hot_keys: (KeysView["hot_keys"][number] & { absent: boolean })[];
  big_keys: (KeysView["big_keys"][number] & { age_seconds: number | null })[];
  prefixes: PrefixDetails[];
}

interface PrefixHistory {
  from: string;
  step_seconds: number;
  unattributed_bytes: SeriesValues;
  prefixes: { prefix: string; bytes: SeriesValues }[];
  growth: { prefix: string; since: string; from_bytes: number; to_bytes: number; bytes_per_second: number }[];
  error: string | null;
}

interface SlowLog {
  entries: { time: string; seconds: number; command: string; client: string | null }[];
  error: string | null;
}

interface CurvePoint {
  memory_bytes: number;
  miss_ratio: number;
  low: number;
  high: number;
  is_extrapolated: boolean;
}

interface NodeSizing {
  cache: string;
  node: string;
  summary: string;
  notes: string[];
  observed_seconds: number;
  max_memory_bytes: number | null;
  used_memory_bytes: number | null;
  is_evicting: boolean;
  reads_per_second: number | null;
  curve: CurvePoint[];
  working_set: { bytes: number; window_seconds: number } | null;
  min_memory_bytes: number | null;
  cold_start: { summary: string } | null;
}

/** Null for a replica, which has no curve. */
type SizingResult = FetchResult<{ nodes: NodeSizing[] }> | null;
