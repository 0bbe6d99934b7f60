//! Checks a cache's readiness for a period: expiries during it, hot keys at risk, memory and CPU headroom, and the
//! cost of a cold start. Read-only.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cachewarden_sizing::ReportOptions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::access_stats::HotKeyShare;
use super::cache_context::CacheContext;
use super::keep_alive::KeepAlivePolicy;
use super::rate_limiter::AdaptiveRateLimiter;
use super::roles::PrefixRoles;
use super::routing_client::{AccessMode, RequestBatch, RoutingClient, check_reply};
use super::{DEFAULT_RATE, run_on_dedicated_thread};
use crate::clock;
use crate::config::{Endpoint, Settings};
use crate::keyspace::{Grouper, mask};
use crate::model::{Prefix, Sample, Signal, Time, Zone, commands, text};
use crate::redis_io::as_integer;
use crate::remedy::Remedies;
use crate::sizing::SizingStore;

/// Gives shares a margin of error of about two percentage points.
const SAMPLED_KEYS_PER_NODE: usize = 2000;
const WINDOW_SECONDS: f64 = 60.0;
const MIN_COHORT_KEYS: usize = 10;
/// In a steady state, expiry density never increases with time. A cohort is this many times denser than the adjacent
/// windows.
const MIN_DENSITY_RATIO: f64 = 4.0;
/// The share of its node's reads from which a key is checked.
const MIN_HOT_KEY_SHARE: f64 = 0.01;
const MAX_UTILIZATION: f64 = 0.8;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Readiness {
    pub cache: String,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ready,
    AtRisk,
    Unknown,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub topic: String,
    pub verdict: Verdict,
    pub finding: String,
    pub command: Option<String>,
}

impl Check {
    fn new(topic: &str, verdict: Verdict, finding: String) -> Self {
        Self { topic: topic.to_owned(), verdict, finding, command: None }
    }

    fn at_risk(topic: &str, finding: String, command: impl Into<Option<String>>) -> Self {
        Self { command: command.into(), ..Self::new(topic, Verdict::AtRisk, finding) }
    }
}

#[derive(Clone)]
pub struct ReadinessRequest {
    pub period: String,
    pub span: Range<Time>,
    /// The expected traffic during the period, as a multiple of the current traffic.
    pub traffic_multiplier: f64,
}

pub async fn assess_readiness(
    remedies: Arc<Remedies>,
    sizing: Arc<SizingStore>,
    cache: String,
    request: ReadinessRequest,
) -> Readiness {
    let context = remedies.create_cache_context(cache.clone());
    let result = run_on_dedicated_thread(async move || run_checks(&context, &sizing, &request).await).await.flatten();
    let report_error =
        |error| vec![Check::new("keys", Verdict::Unknown, format!("It cannot be inspected: {error:#}."))];
    Readiness { cache, checks: result.unwrap_or_else(report_error) }
}

async fn run_checks(
    context: &CacheContext,
    sizing: &SizingStore,
    request: &ReadinessRequest,
) -> anyhow::Result<Vec<Check>> {
    let (cache, settings) = (context.cache.as_str(), context.settings.borrow().clone());
    let db = settings.remedy.get(cache).map_or(0, |remedy| remedy.db);
    let database = context.get_database(db)?;
    let mut client =
        RoutingClient::connect(&database, AccessMode::Write, Rc::new(AdaptiveRateLimiter::new(DEFAULT_RATE))).await?;
    let nodes: Vec<_> = client.iter_samples().map(|(endpoint, sample)| (endpoint.clone(), sample.clone())).collect();
    let db_suffix = if db == 0 { String::new() } else { format!("/{db}") };
    let address = format!("{}{db_suffix}", nodes[0].0);
    let roles = context.get_prefix_roles();
    let evaluator = ReadinessEvaluator {
        request,
        roles: &roles,
        address: &address,
        zone: &settings.rules.zone,
        time: clock::now().time,
    };

    let patterns = settings
        .caches
        .iter()
        .filter(|candidate| *candidate.name == *cache)
        .flat_map(|candidate| candidate.evidence.prefixes.clone());
    let (mut grouper, mut samples) = (Grouper::new(&patterns.collect::<Vec<_>>()), Vec::new());
    for (endpoint, _) in &nodes {
        samples.extend(sample_node(&mut client, endpoint, &mut grouper).await?);
    }
    let mut checks = evaluator.check_expiry(&samples);

    let mut hot_keys = context.list_hot_keys(evaluator.time);
    let has_captures = !hot_keys.is_empty() || !context.get_read_distribution().recent.is_empty();
    hot_keys.retain(|hot_key| {
        hot_key.key.db == db && hot_key.share >= MIN_HOT_KEY_SHARE && !roles.is_ttl_protected(hot_key.key.name(), None)
    });
    let expiries = fetch_expiries(&mut client, hot_keys.iter().map(|hot_key| hot_key.key.name())).await?;
    checks.extend(match has_captures {
        true => evaluator.check_hot_keys(&hot_keys, &expiries, |key| is_pinned(&settings, cache, &roles, request, key)),
        false => vec![Check::new("hot keys", Verdict::Unknown, "No reads have been captured.".into())],
    });

    let most_utilized_node = nodes
        .iter()
        .max_by(|a, b| a.1.get_memory_ratio().unwrap_or(0.0).total_cmp(&b.1.get_memory_ratio().unwrap_or(0.0)));
    checks.extend(most_utilized_node.map(|(endpoint, sample)| check_memory(endpoint, sample)));
    let max_cpu = context.engine.read_view(|engine| engine.list_signal_values(cache, Signal::Cpu).reduce(f64::max));
    checks.push(evaluator.check_cpu(max_cpu));
    checks.extend(describe_cold_start(sizing, cache, request.traffic_multiplier));
    Ok(checks)
}

/// For the primary with the most reads. Never at risk, since the database's capacity is unknown.
fn describe_cold_start(sizing: &SizingStore, cache: &str, traffic_multiplier: f64) -> Option<Check> {
    let node_ids = sizing.list_node_ids(Some(cache));
    let reports = node_ids.iter().filter_map(|id| sizing.create_report(id, &ReportOptions::default()));
    let (node, cold_start) = reports
        .filter_map(|report| Some((report.node, report.cold_start?)))
        .max_by(|left, right| left.1.peak_reads_per_second.total_cmp(&right.1.peak_reads_per_second))?;
    let finding = format!(
        "{node}: {} At {traffic_multiplier}x the traffic the peak is {}.",
        cold_start.summary,
        text::format_approximate(traffic_multiplier * cold_start.peak_reads_per_second)
    );
    Some(Check::new("restart", Verdict::Ready, finding))
}

fn is_pinned(settings: &Settings, cache: &str, roles: &PrefixRoles, request: &ReadinessRequest, key: &[u8]) -> bool {
    let rules = settings.remedy.get(cache).map_or(&[][..], |remedy| &remedy.keep_alive);
    let get_period_end = |name: &str| (name == request.period).then_some(request.span.end);
    super::automatic::is_enforced(settings)
        && KeepAlivePolicy::from_rules(key, rules, roles, request.span.start, get_period_end)
            .pin_duration_millis
            .is_some()
}

struct ExpirySample {
    prefix: Prefix,
    expires_at: Option<Time>,
    /// The number of keys that this sample represents.
    weight: f64,
}

async fn sample_node(
    client: &mut RoutingClient,
    endpoint: &Endpoint,
    grouper: &mut Grouper,
) -> anyhow::Result<Vec<ExpirySample>> {
    let (mut keys, mut cursor) = (Vec::new(), Vec::new());
    let is_complete = loop {
        let (next_cursor, scanned_keys) = client.scan_node(endpoint, &cursor, "*").await?;
        keys.extend(scanned_keys);
        cursor = next_cursor;
        if cursor.is_empty() || keys.len() >= SAMPLED_KEYS_PER_NODE {
            break cursor.is_empty();
        }
    };
    let weight = if is_complete { 1.0 } else { client.count_node_keys(endpoint) / keys.len() as f64 };
    let expiries = fetch_expiries(client, keys.iter().map(Vec::as_slice)).await?;
    let prefixes = grouper.group(keys.iter().map(Vec::as_slice));
    Ok(prefixes
        .into_iter()
        .zip(expiries)
        .map(|(prefix, expires_at)| ExpirySample { prefix, expires_at, weight })
        .collect())
}

/// Uses PTTL, since the monitoring user may not be allowed to run scripts.
async fn fetch_expiries<'a>(
    client: &mut RoutingClient,
    keys: impl Iterator<Item = &'a [u8]>,
) -> anyhow::Result<Vec<Option<Time>>> {
    let mut expiries = Vec::new();
    for keys in keys.collect::<Vec<_>>().chunks(client.rate_limiter.get_batch_size()) {
        client.rate_limiter.acquire_permits(keys.len()).await;
        let mut batch = RequestBatch::default();
        keys.iter().for_each(|key| batch.add_request(key, [redis::cmd("PTTL").arg(key).clone()]));
        for reply in client.execute_reads(batch).await? {
            let ttl_millis = as_integer(&check_reply(reply, "PTTL")?).filter(|ttl_millis| *ttl_millis >= 0);
            expiries.push(ttl_millis.map(|ttl_millis| clock::now().time.add_seconds(ttl_millis as f64 / 1000.0)));
        }
    }
    Ok(expiries)
}

struct ReadinessEvaluator<'a> {
    request: &'a ReadinessRequest,
    roles: &'a PrefixRoles,
    address: &'a str,
    zone: &'a Zone,
    time: Time,
}

impl ReadinessEvaluator<'_> {
    fn format_time(&self, time: Time) -> String {
        self.zone.format(time, "%Y-%m-%d %H:%M %Z")
    }

    fn check_expiry(&self, samples: &[ExpirySample]) -> Vec<Check> {
        let span = &self.request.span;
        let mut by_prefix: BTreeMap<&Prefix, Vec<(Time, f64)>> = BTreeMap::new();
        for key in samples {
            by_prefix.entry(&key.prefix).or_default().extend(key.expires_at.map(|expires_at| (expires_at, key.weight)));
        }
        let format_key_count = |range: Range<Time>| {
            text::format_approximate(
                by_prefix
                    .values()
                    .flatten()
                    .filter(|key| range.contains(&key.0))
                    .fold(0.0, |sum, key| sum + key.1)
                    .round(),
            )
        };
        let overview = format!(
            "Of about {} keys, {} expire during it and {} before it.",
            text::format_approximate(samples.iter().fold(0.0, |sum, key| sum + key.weight)),
            format_key_count(span.clone()),
            format_key_count(self.time..span.start),
        );
        let cohorts = by_prefix.into_iter().filter_map(|(prefix, keys)| {
            let (window_start, keys) = self.find_cohort(keys)?;
            let finding = format!(
                "About {} keys of {prefix} expire within a minute at {}.",
                text::format_approximate(keys),
                self.format_time(window_start)
            );
            let command = commands::format_spread_command(self.address, &[prefix]);
            Some(Check::at_risk(
                "expiry",
                finding,
                command.filter(|_| !self.roles.is_ttl_protected(prefix.as_bytes(), None)),
            ))
        });
        let mut checks: Vec<_> = cohorts.collect();
        let (verdict, suffix) =
            if checks.is_empty() { (Verdict::Ready, " None expire together.") } else { (Verdict::AtRisk, "") };
        checks.insert(0, Check::new("expiry", verdict, overview + suffix));
        checks
    }

    /// Returns the start and key count of the period's densest minute, if its density exceeds the cohort threshold.
    fn find_cohort(&self, mut keys: Vec<(Time, f64)>) -> Option<(Time, f64)> {
        const CONTEXT_WINDOWS: f64 = 10.0;
        keys.sort_by_key(|key| key.0);
        let find_index = |time: Time| keys.partition_point(|key| key.0 < time);
        let windows = keys.iter().enumerate().filter(|(_, key)| self.request.span.contains(&key.0));
        let cohorts = windows.filter_map(|(first_index, &(window_start, _))| {
            let members = &keys[first_index..find_index(window_start.add_seconds(WINDOW_SECONDS))];
            // The first minute of an already spread cohort is denser than the preceding ones, so the following minutes
            // are compared too.
            let lookback_seconds = window_start.seconds_since(self.time).clamp(1.0, CONTEXT_WINDOWS * WINDOW_SECONDS);
            let earlier_density =
                (first_index - find_index(window_start.add_seconds(-lookback_seconds)).min(first_index)) as f64
                    * WINDOW_SECONDS
                    / lookback_seconds;
            let later_density = (find_index(window_start.add_seconds((1.0 + CONTEXT_WINDOWS) * WINDOW_SECONDS))
                - first_index
                - members.len()) as f64
                / CONTEXT_WINDOWS;
            let exceeds_threshold = members.len() as f64
                >= (MIN_DENSITY_RATIO * earlier_density.max(later_density)).max(0.05 * keys.len() as f64);
            let has_lead_time = window_start.seconds_since(self.time) >= 15.0;
            (members.len() >= MIN_COHORT_KEYS && exceeds_threshold && has_lead_time)
                .then(|| (window_start, members.iter().map(|key| key.1).sum()))
        });
        cohorts.max_by(|a: &(Time, f64), b| a.1.total_cmp(&b.1))
    }

    fn check_hot_keys(
        &self,
        hot_keys: &[HotKeyShare],
        expiries: &[Option<Time>],
        is_pinned: impl Fn(&[u8]) -> bool,
    ) -> Vec<Check> {
        let end = self.request.span.end;
        let risk_checks = hot_keys.iter().zip(expiries).filter_map(|(hot_key, expires_at)| {
            let expires_at = expires_at.filter(|expires_at| *expires_at < end && !is_pinned(hot_key.key.name()))?;
            let (key, share) = (mask(hot_key.key.name()), text::format_percent(hot_key.share));
            let finding =
                format!("{key} takes {share} of its node's reads and expires at {}.", self.format_time(expires_at));
            let minutes = (end.seconds_since(self.time) / 60.0).ceil();
            Some(Check::at_risk("hot keys", finding, commands::format_extend_ttl_command(self.address, &key, minutes)))
        });
        let checks: Vec<_> = risk_checks.collect();
        let ready_finding = match hot_keys.len() {
            0 => format!("No key takes {} of the reads.", text::format_percent(MIN_HOT_KEY_SHARE)),
            count => format!("Each of the {count} hottest outlives it or is pinned for it."),
        };
        if checks.is_empty() { vec![Check::new("hot keys", Verdict::Ready, ready_finding)] } else { checks }
    }

    fn check_cpu(&self, max_cpu: Option<f64>) -> Check {
        let Some(utilization) = max_cpu else {
            return Check::new("cpu", Verdict::Unknown, "It is not known yet.".into());
        };
        let traffic = self.request.traffic_multiplier;
        let finding = format!(
            "The busiest node uses {} of its core, and would use {} at {traffic}x the traffic.",
            text::format_percent(utilization),
            text::format_percent(utilization * traffic)
        );
        match utilization * traffic < MAX_UTILIZATION {
            true => Check::new("cpu", Verdict::Ready, finding),
            false => Check::at_risk(
                "cpu",
                finding + " Add shards or replicas, or hold the most read keys in the application; this lists them.",
                format!("cachewarden keys {}", commands::quote_argument(self.address)),
            ),
        }
    }
}

fn check_memory(endpoint: &Endpoint, sample: &Sample) -> Check {
    let Some((used, limit)) = sample.used_memory.zip(sample.max_memory.or(sample.system_memory)) else {
        return Check::new("memory", Verdict::Unknown, format!("{endpoint} does not say how much it has."));
    };
    let limit_name = if sample.max_memory.is_some() { "maxmemory" } else { "machine's memory" };
    let finding = format!(
        "{endpoint} uses {}, {} of its {limit_name} of {}.",
        text::format_bytes(used),
        text::format_percent(used / limit),
        text::format_bytes(limit)
    );
    let connection_flags = match endpoint {
        Endpoint::Tcp { host, port, tls } => {
            format!("-h {} -p {port}{}", commands::quote_argument(host), if *tls { " --tls" } else { "" })
        }
        Endpoint::Unix(path) => format!("-s {}", commands::quote_argument(&path.to_string_lossy())),
    };
    let format_limit_command =
        |bytes: f64| format!("redis-cli {connection_flags} CONFIG SET maxmemory {:.0}mb", (bytes / 1_048_576.0).ceil());
    match sample.max_memory {
        _ if used < MAX_UTILIZATION * limit => Check::new("memory", Verdict::Ready, finding),
        None => Check::at_risk(
            "memory",
            finding + " Nothing stops it from taking the rest.",
            format_limit_command(used.max(MAX_UTILIZATION * limit)),
        ),
        Some(_) => {
            let consequence = if sample.cannot_evict() { "writes will fail" } else { "new keys will evict others" };
            Check::at_risk(
                "memory",
                format!("{finding} When it is full, {consequence}. If the machine has room:"),
                format_limit_command(1.5 * used),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether keys with TTLs from `compute_ttl` form a cohort in a period from `start` seconds to two hours from now.
    fn is_cohort(start: f64, compute_ttl: impl Fn(f64) -> f64) -> bool {
        let (time, mut random) = (Time::from_millis(0), fastrand::Rng::with_seed(1));
        let request = ReadinessRequest {
            period: "sale".into(),
            span: time.add_seconds(start)..time.add_seconds(7200.0),
            traffic_multiplier: 3.0,
        };
        let keys = (0..2000).map(|_| (time.add_seconds(compute_ttl(random.f64())), 1.0)).collect();
        ReadinessEvaluator { request: &request, roles: &PrefixRoles::default(), address: "", zone: &Zone::UTC, time }
            .find_cohort(keys)
            .is_some()
    }

    #[test]
    fn cohort_requires_clustered_expiries_within_the_period() {
        assert!(is_cohort(600.0, |quantile| 3600.0 + 5.0 * quantile));
        assert!(is_cohort(600.0, |quantile| if quantile < 0.2 { 3600.0 } else { 7200.0 * quantile }));
        assert!(!is_cohort(600.0, |quantile| 300.0 + 5.0 * quantile));
        assert!(!is_cohort(600.0, |quantile| 3600.0 + 1200.0 * quantile), "once spread");
        for ttl in [30.0, 60.0, 300.0, 3600.0, 86_400.0] {
            assert!(!is_cohort(0.0, |quantile| ttl * quantile), "a steady state of {ttl} s");
        }
    }
}
