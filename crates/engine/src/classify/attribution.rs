//! Attributes an episode's misses to prefixes and read outcomes. Captures provide the shares, and INFO the totals.

use cachewarden_model::{KeyRole, Prefix};

use super::ClassificationContext;
use crate::evidence::{AbsentHotKey, CapturedMisses, FillEstimates, Usage, infer_role};
use crate::measure::compute_wilson_bound;
use crate::parameters::classification::*;
use crate::parameters::evidence::MAX_CAPTURE_AGE_SECONDS;
use crate::parameters::roles::MIN_DOMINANT_SHARE;

/// Misses per second, as the server counts them.
#[derive(Clone, Copy, Default)]
pub struct MissRates {
    /// Of keys that stay absent past the refill latency, or get a null placeholder.
    pub empty: f64,
    /// Of keys that get a value, or may still get one.
    pub filled: f64,
}

pub struct PrefixAttribution<'a> {
    pub prefix: &'a Prefix,
    pub role: KeyRole,
    pub current: &'a Usage,
    pub usual: Usage,
    /// Without the misses of lost hot keys.
    pub rates: MissRates,
    pub usual_rates: MissRates,
    /// The part of the node's excess that this prefix has.
    pub excess: MissRates,
    /// The share of `rates.empty` for which a slow refill is excluded.
    pub confirmed_share: f64,
    /// The share of `rates.filled` whose fill has been seen.
    pub observed_fill_share: f64,
    /// The current hits as a share of the usual ones: per second, and relative to the other prefixes.
    pub hit_rate_share: Option<f64>,
    pub relative_hit_share: Option<f64>,
    pub usual_null_hit_rate: f64,
    /// An upper estimate of the usual hits per second, which bounds the misses that a key loss can cause.
    pub max_usual_hit_rate: f64,
}

impl PrefixAttribution<'_> {
    pub fn get_lookups_per_read(&self) -> f64 {
        (self.current.get_miss_lookups() / self.current.outcomes.count_misses().max(1e-9)).max(1.0)
    }

    /// Whether most missed keys were seen to get a value, in a capture or by a later probe.
    pub fn has_observed_fills(&self) -> bool {
        self.observed_fill_share * self.rates.filled > MIN_UNFILLED_SHARE * (self.rates.filled + self.rates.empty)
    }
}

pub struct MissAttribution<'a> {
    pub prefixes: Vec<PrefixAttribution<'a>>,
    /// Each with its misses per second.
    pub lost_hot_keys: Vec<(&'a AbsentHotKey, f64)>,
    /// The excess of the prefixes that reach no database.
    pub harmless_rate: f64,
    /// The decrease in hits per second, without the reads that follow a client's own fill.
    pub lost_hit_rate: f64,
    /// Misses per second that one captured miss represents.
    pub scale: f64,
    /// The effective sample sizes of the current and the usual shares.
    sample_sizes: (f64, f64),
    miss_rates: (f64, f64),
}

impl<'a> MissAttribution<'a> {
    pub fn compute(context: &ClassificationContext<'a>, captured: &'a CapturedMisses) -> Self {
        let (level, store) = (context.level, &context.node.store);
        let (current, usual) = (&captured.traffic, &store.profile.usual);
        let (miss_count, usual_miss_count) = (current.sum(Usage::get_miss_lookups), usual.sum(Usage::get_miss_lookups));
        let cluster_size = level.baseline.dispersion.get_factor().min(MAX_CLUSTER_SIZE);
        let mut attribution = Self {
            prefixes: Vec::new(),
            lost_hot_keys: Vec::new(),
            harmless_rate: 0.0,
            lost_hit_rate: 0.0,
            scale: level.miss_rate / miss_count,
            sample_sizes: (miss_count / cluster_size.max(captured.probe_weight), usual_miss_count / cluster_size),
            miss_rates: (level.miss_rate, level.get_usual_miss_rate()),
        };
        let fills_start = context.episode.started_at.max(context.now_seconds - MAX_CAPTURE_AGE_SECONDS);
        let fills = store.fills.estimate(fills_start, context.confirmation_age);
        let usual_scale = level.get_usual_miss_rate() / (usual_miss_count + PRIOR_MISS_COUNT);
        let prior_share = PRIOR_MISS_COUNT * usual_scale / level.miss_rate;
        let get_hits = |usage: &Usage| usage.get_hit_lookups() - usage.operations.reads_after_fill;
        let hit_counts = (current.sum(get_hits), usual.sum(get_hits));
        let lookup_rate = level.read_rate - level.miss_rate;
        let hit_rate = lookup_rate * hit_counts.0 / current.sum(Usage::get_hit_lookups).max(1e-9);
        let usual_request_share =
            if hit_counts.1 > 0.0 { hit_counts.1 / usual.sum(Usage::get_hit_lookups) } else { 1.0 };
        let usual_hit_rate = (lookup_rate + level.lost_hit_rate) * usual_request_share;
        let hit_rate_share = hit_rate / usual_hit_rate.max(1e-9);
        attribution.lost_hit_rate = usual_hit_rate - hit_rate;
        for (prefix, usage) in current.prefixes.iter().filter(|(_, usage)| usage.outcomes.count_misses() > 0.0) {
            let usual = usual.get_usage(prefix);
            let usual_hit_share = get_hits(&usual) / hit_counts.1;
            let relative_hit_share = (usual.get_hits() >= MIN_BASELINE_READS)
                .then(|| get_hits(usage) / hit_counts.0.max(1.0) / usual_hit_share);
            let mut entry = PrefixAttribution {
                prefix,
                role: get_role(context, captured, prefix, usage),
                current: usage,
                usual,
                rates: MissRates::default(),
                usual_rates: MissRates::default(),
                excess: MissRates::default(),
                confirmed_share: 0.0,
                observed_fill_share: 0.0,
                hit_rate_share: relative_hit_share.map(|share| share * hit_rate_share),
                relative_hit_share,
                usual_null_hit_rate: usual_hit_rate * usual.outcomes.null_hits / hit_counts.1.max(1.0),
                max_usual_hit_rate: usual_hit_rate
                    * compute_wilson_bound(
                        get_hits(&usual) / hit_counts.1.max(1.0),
                        hit_counts.1.max(1.0) / MAX_CLUSTER_SIZE,
                        CONFIDENCE_DEVIATIONS,
                    ),
            };
            let hot_miss_count = attribution.take_lost_hot_keys(context, captured, &entry);
            split_misses(context, &mut entry, &fills, hot_miss_count, attribution.scale);
            let lookup_scale = usual_scale * usual.get_miss_lookups() / usual.outcomes.count_misses().max(1e-9);
            // The prefix's usual empty results grow in proportion to its reads of existing rows.
            let existing_rate = hit_rate * get_hits(usage) / hit_counts.0.max(1.0) + entry.rates.filled;
            let usual_existing_rate = usual_hit_rate * usual_hit_share + lookup_scale * usual.outcomes.refilled;
            let traffic_growth = hit_rate_share.max(1.0);
            let growth =
                relative_hit_share.map_or(1.0, |_| (existing_rate / usual_existing_rate / traffic_growth).max(1.0));
            entry.usual_rates = MissRates {
                empty: lookup_scale * growth * usual.outcomes.count_empty_misses() + prior_share * entry.rates.empty,
                filled: lookup_scale * usual.outcomes.refilled + prior_share * entry.rates.filled,
            };
            attribution.prefixes.push(entry);
        }
        attribution.divide_excess(level.extra_rate);
        attribution
    }

    /// Lists the lost hot keys of `entry`'s prefix, and returns their captured misses.
    fn take_lost_hot_keys(
        &mut self,
        context: &ClassificationContext<'_>,
        captured: &'a CapturedMisses,
        entry: &PrefixAttribution<'_>,
    ) -> f64 {
        let (level, mut miss_count) = (context.level, 0.0);
        let keys = captured
            .absent_hot_keys
            .iter()
            .filter(|key| key.prefix == *entry.prefix && entry.role == KeyRole::CacheAside);
        for key in keys {
            let rate = key.miss_count * self.scale * entry.get_lookups_per_read();
            // With few captures so far, a hot key may never have been seen. Its lost hits then show that it had a
            // value.
            let expected_capture_count = context.node.store.profile.usual.count_reads() * rate / level.read_rate;
            let is_unseen = expected_capture_count < 2.0 * MIN_BASELINE_READS
                && rate >= MIN_RESIDUAL_SHARE * level.extra_rate
                && level.lost_hit_rate >= DOMINANT_SHARE * rate;
            if key.had_value || is_unseen {
                self.lost_hot_keys.push((key, rate));
                miss_count += key.miss_count;
            }
        }
        miss_count
    }

    /// Sums differences before clipping them, since the positive differences of many sparse prefixes are mostly
    /// sampling noise.
    fn divide_excess(&mut self, extra_rate: f64) {
        let sum = |is_harmful: bool, get_part: &dyn Fn(&PrefixAttribution<'_>) -> f64| -> f64 {
            self.prefixes.iter().filter(|entry| (entry.role == KeyRole::CacheAside) == is_harmful).map(get_part).sum()
        };
        let get_empty = |entry: &PrefixAttribution<'_>| entry.rates.empty - entry.usual_rates.empty;
        let get_filled = |entry: &PrefixAttribution<'_>| entry.rates.filled - entry.usual_rates.filled;
        let hot_rate: f64 = self.lost_hot_keys.iter().map(|(_, rate)| rate).sum();
        let remaining_rate = (extra_rate - hot_rate).max(0.0);
        let [harmless, harmful] =
            [false, true].map(|is_harmful| sum(is_harmful, &|entry| get_empty(entry) + get_filled(entry)).max(0.0));
        // Prefixes that miss usually and were not captured now are missing from both sums.
        let normalization = (remaining_rate / (harmless + harmful).max(1e-9)).min(1.0);
        let empty = normalization * sum(true, &get_empty).clamp(0.0, harmful);
        let filled = normalization * harmful - empty;
        let empty_scale = empty / sum(true, &|entry| get_empty(entry).max(0.0)).max(1e-9);
        let filled_scale = filled / sum(true, &|entry| get_filled(entry).max(0.0)).max(1e-9);
        self.harmless_rate = normalization * harmless;
        self.lost_hot_keys.iter_mut().for_each(|(_, rate)| *rate *= (extra_rate / hot_rate).min(1.0));
        for entry in &mut self.prefixes {
            let (empty_scale, filled_scale) =
                if entry.role == KeyRole::CacheAside { (empty_scale, filled_scale) } else { (1.0, 1.0) };
            entry.excess = MissRates {
                empty: empty_scale * get_empty(entry).max(0.0),
                filled: filled_scale * get_filled(entry).max(0.0),
            };
        }
    }

    /// A lower confidence bound on the excess of misses whose current and usual rates are estimated as given.
    pub fn get_min_excess(&self, rate: f64, usual_rate: f64) -> f64 {
        let ((sample_size, usual_sample_size), (miss_rate, usual_miss_rate)) = (self.sample_sizes, self.miss_rates);
        let lower_share = compute_wilson_bound(rate / miss_rate, sample_size, -CONFIDENCE_DEVIATIONS);
        let upper_share =
            compute_wilson_bound(usual_rate / usual_miss_rate.max(1e-9), usual_sample_size, CONFIDENCE_DEVIATIONS);
        lower_share * miss_rate - upper_share * usual_miss_rate
    }
}

/// A prefix that has never held a key is polled, and not flooded, if its reads repeat a few keys or are existence
/// checks.
fn get_role(context: &ClassificationContext<'_>, captured: &CapturedMisses, prefix: &Prefix, usage: &Usage) -> KeyRole {
    let (node, evaluation) = (context.node, context.evaluation);
    let role = infer_role(prefix, usage, &node.store.profile, evaluation);
    let hot_keys = captured.absent_hot_keys.iter().filter(|key| key.prefix == *prefix && !key.had_value);
    let polled_count = hot_keys.map(|key| key.miss_count).sum::<f64>().max(usage.operations.existence_reads);
    let is_polled = role == KeyRole::CacheAside
        && polled_count >= MIN_DOMINANT_SHARE * usage.outcomes.reads
        && usage.outcomes.absent >= MIN_DOMINANT_SHARE * usage.outcomes.reads
        && usage.operations.writes == 0.0
        && node.store.profile.usual.get_usage(prefix).get_hits() == 0.0
        && evaluation.find_prefix_rule(prefix).is_none_or(|(_, rule)| rule.role.is_none())
        && !node.key_sample.list_cached_prefixes().any(|cached_prefix| cached_prefix == prefix);
    if is_polled { KeyRole::ExistenceCheck } else { role }
}

fn split_misses(
    context: &ClassificationContext<'_>,
    entry: &mut PrefixAttribution<'_>,
    fills: &FillEstimates<'_>,
    hot_miss_count: f64,
    scale: f64,
) {
    let usage = entry.current;
    let absent = (usage.outcomes.absent - hot_miss_count).max(0.0);
    let (filled_share, overdue_share, confirmed_share) = match fills.get(entry.prefix) {
        Some(estimate) => {
            (estimate.get_filled_share(), estimate.get_overdue_share(), estimate.get_min_confirmed_share())
        }
        // No key was sampled. A slow refill then shows as a write whose read preceded the capture.
        None => {
            let filled_share = ((usage.unpaired_writes + usage.late_null_fills) / absent.max(1e-9)).min(1.0);
            let get_share = |age: f64| (context.get_age() >= age).then_some(1.0 - filled_share);
            (filled_share, get_share(MIN_UNFILLED_SECONDS), get_share(context.confirmation_age))
        }
    };
    let overdue_share = overdue_share.unwrap_or(0.0);
    let confirmed_share = confirmed_share.unwrap_or(0.0).min(overdue_share);
    let unfilled_share = if overdue_share >= MIN_UNFILLED_SHARE { overdue_share } else { confirmed_share };
    let late_null_count = absent * filled_share * usage.get_null_fill_share();
    let null_count = usage.outcomes.null_filled + late_null_count;
    let empty_count = null_count + absent * unfilled_share;
    let filled_count = (absent + usage.outcomes.refilled + usage.outcomes.null_filled - empty_count).max(0.0);
    let scale = scale * entry.get_lookups_per_read();
    entry.rates = MissRates { empty: scale * empty_count, filled: scale * filled_count };
    entry.confirmed_share = (null_count + absent * confirmed_share) / empty_count.max(1e-9);
    entry.observed_fill_share =
        (usage.outcomes.refilled + absent * filled_share - late_null_count) / filled_count.max(1e-9);
}
