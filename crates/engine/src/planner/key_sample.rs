//! Plans the next batch of the key sample. A node without reads, whose estimates are current, gets none.

use cachewarden_model::{Key, Now, Plan, Signal};

use super::capture::SATURATED_CPU;
use crate::evidence::{Budget, ScanMode};
use crate::node::Node;

/// Other monitors count a PTTL as a hit, so TTL probes are limited to a small share of the node's own reads.
const TTL_PROBE_SHARE: f64 = 0.02;
const TTL_PROBE_RATES: (f64, f64) = (1.0, 50.0);
/// The limit while a large keyspace is refreshed, which leaves the budget to the cheaper probes.
const MAX_TTL_PROBE_RATE_IN_REFRESH: f64 = 10.0;
/// Below this read rate, too few tokens accrue for the TTLs of a refresh.
const LOW_READ_RATE: f64 = TTL_PROBE_RATES.0 / TTL_PROBE_SHARE;
/// On an idle or rarely read node, a refresh reads the TTLs of this share of each batch, up to this many in all.
const REFRESH_TTL_PROBE_SHARE: f64 = 0.2;
const MAX_REFRESH_TTL_PROBES: usize = 200;
/// Smaller batches cost more for each key.
const MIN_TTL_BATCH_SIZE: f64 = 10.0;
const SCAN_BATCH_SIZES: (f64, f64) = (100.0, 500.0);
const SURVEY_BATCH_SIZE: usize = 750;
const SURVEY_TTL_COUNT: usize = 250;

/// A refresh may use this share of the budget, and at most this share of a core.
const SCAN_BUDGET_SHARE: f64 = 0.5;
const MAX_SCAN_CPU_SHARE: f64 = 0.001;
/// The capacity of `scan_tokens`, in server CPU seconds.
const MAX_SCAN_TOKENS: f64 = 0.002;
/// One small batch, since all nodes of a tick scan at once after a start, and that sets the daemon's peak memory.
const INITIAL_SCAN_TOKENS: f64 = 0.0005;
/// The shares of the budget that TTL probes and a refresh leave for captures.
const TTL_PROBE_RESERVE: f64 = 0.08;
const SCAN_RESERVE: f64 = 0.15;
/// From this read rate, the first captures and the TTL probes need the whole budget of a node's first minute.
const MIN_WARM_UP_READ_RATE: f64 = 200.0;
const WARM_UP_SECONDS: f64 = 60.0;
/// In a keyspace above this size, a refresh reads only some sizes of a frequent prefix, to count more keys.
const MIN_LARGE_KEY_COUNT: f64 = 20_000.0;
const BATCH_SIZE_PER_PREFIX_SIZE: usize = 8;

pub fn plan_key_sample(now: Now, node: &mut Node, plan: &mut Plan) {
    let now_seconds = now.monotonic_seconds;
    let key_count = node.get_serving_sample().and_then(|sample| sample.keys).unwrap_or(0.0);
    if !node.probing.key_sample || key_count == 0.0 {
        return;
    }
    if node.key_sample.plan_big_key_recheck(now_seconds) {
        plan.key_scan.big_keys = list_big_key_candidates(node);
    }
    if node.probing.survey {
        if node.budget.get_remaining_seconds() > 0.0 {
            (plan.key_scan.db, plan.key_scan.key_count) = node.key_sample.plan_batch(SURVEY_BATCH_SIZE);
            plan.sample_key_count = SURVEY_TTL_COUNT;
        }
        return;
    }
    let mode = node.key_sample.get_scan_mode(now_seconds);
    let is_large_refresh = mode == Some(ScanMode::Refresh) && key_count > MIN_LARGE_KEY_COUNT;
    let mut ttl_count =
        take_ttl_tokens(node, if is_large_refresh { MAX_TTL_PROBE_RATE_IN_REFRESH } else { TTL_PROBE_RATES.1 });
    let batch_size = ttl_count + take_scan_tokens(node, mode.is_some(), ttl_count);
    if batch_size == 0 {
        return;
    }
    let is_rarely_read = node.interval.as_ref().is_some_and(|interval| interval.get_read_rate() < Some(LOW_READ_RATE));
    let sample = &mut node.key_sample;
    let needs_ttls = sample.is_idle(now_seconds) || (is_rarely_read && mode == Some(ScanMode::Refresh));
    if needs_ttls && sample.count_current_entries() < MAX_REFRESH_TTL_PROBES {
        ttl_count = ttl_count.max((REFRESH_TTL_PROBE_SHARE * batch_size as f64) as usize);
    }
    (plan.key_scan.db, plan.key_scan.key_count) = sample.plan_batch(batch_size);
    plan.key_scan.max_sizes_per_prefix = is_large_refresh.then_some(batch_size / BATCH_SIZE_PER_PREFIX_SIZE + 1);
    plan.sample_key_count = ttl_count.min(plan.key_scan.key_count);
}

/// A huge key is often a hot one, such as a queue or a leaderboard, which a scan would take hours to reach.
fn list_big_key_candidates(node: &Node) -> Vec<Key> {
    let mut keys: Vec<_> = node.key_sample.big_keys.iter().map(|(big_key, _)| big_key.key.clone()).collect();
    for (tracked, _) in node.store.hot_keys.iter().filter(|_| node.key_sample.has_unattributed_memory()) {
        if !keys.contains(&tracked.key) {
            keys.push(tracked.key.clone());
        }
    }
    keys
}

fn get_available_seconds(budget: &Budget, reserved_share: f64) -> f64 {
    budget.get_remaining_seconds() - reserved_share * budget.get_limit_seconds()
}

/// Returns the number of TTLs to read now. Tokens accrue only in intervals with reads.
fn take_ttl_tokens(node: &mut Node, max_rate: f64) -> usize {
    let interval = node.interval.as_ref().filter(|interval| interval.count_reads() != Some(0.0));
    let rate = (TTL_PROBE_SHARE * node.signals[Signal::Reads].value.unwrap_or(0.0)).clamp(TTL_PROBE_RATES.0, max_rate);
    let tokens = &mut node.key_sample.tokens;
    *tokens = (*tokens + interval.map_or(0.0, |interval| interval.seconds) * rate).min(2.0 * TTL_PROBE_RATES.1);
    let is_due = *tokens >= MIN_TTL_BATCH_SIZE
        && get_available_seconds(&node.budget, TTL_PROBE_RESERVE) >= Budget::estimate_scan_cost(*tokens, 2.0 * *tokens);
    if is_due { std::mem::take(tokens) as usize } else { 0 }
}

/// Returns the number of keys to scan now, besides the `ttl_count` whose TTLs are read.
fn take_scan_tokens(node: &mut Node, should_scan: bool, ttl_count: usize) -> usize {
    let (sample, budget) = (&mut node.key_sample, &node.budget);
    let rate = (SCAN_BUDGET_SHARE * budget.tier.get_cpu_share()).min(MAX_SCAN_CPU_SHARE);
    let new_tokens = node.interval.as_ref().map_or(INITIAL_SCAN_TOKENS, |interval| interval.seconds * rate);
    sample.scan_tokens = (sample.scan_tokens + new_tokens).min(MAX_SCAN_TOKENS);
    sample.observed_seconds += node.interval.as_ref().map_or(0.0, |interval| interval.seconds);
    let is_warming_up = sample.observed_seconds < WARM_UP_SECONDS
        && node.interval.as_ref().is_none_or(|interval| interval.get_read_rate() >= Some(MIN_WARM_UP_READ_RATE));
    if !should_scan || is_warming_up || node.signals[Signal::Cpu].value >= Some(SATURATED_CPU) {
        return 0;
    }
    let key_cost = Budget::estimate_scan_cost(1.0, sample.probes_per_key.unwrap_or(1.0).min(1.2));
    let ttl_cost = Budget::estimate_scan_cost(ttl_count as f64, 2.0 * ttl_count as f64);
    let available_seconds = sample.scan_tokens.min(get_available_seconds(budget, SCAN_RESERVE) - ttl_cost);
    let key_count = (available_seconds / key_cost).min(SCAN_BATCH_SIZES.1).floor();
    if key_count < SCAN_BATCH_SIZES.0 {
        return 0;
    }
    sample.scan_tokens -= key_count * key_cost;
    key_count as usize
}
