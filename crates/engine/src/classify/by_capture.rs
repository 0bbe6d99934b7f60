//! Classifies the excess misses of each prefix independently, from captures.

use cachewarden_model::{Client, KeyRole, Kind, Outcomes, Signal};

use super::attribution::{MissAttribution, PrefixAttribution};
use super::fill_fault::{FillFault, find_fill_fault};
use super::key_change::find_old_prefix;
use super::{Cause, ClassificationContext, Confidence, Explanation};
use crate::evidence::{CapturedMisses, Loss, LossKind};
use crate::parameters::classification::*;

#[derive(Clone, Copy, PartialEq)]
enum MissOutcome {
    Empty,
    Filled,
}

/// The excess of one outcome under one prefix, and its cause.
struct ClassifiedExcess<'a> {
    entry: &'a PrefixAttribution<'a>,
    outcome: MissOutcome,
    rate: f64,
    explanation: Explanation,
    confidence: Confidence,
}

pub fn classify(context: &ClassificationContext<'_>, captured: &CapturedMisses) -> Vec<Cause> {
    let attribution = MissAttribution::compute(context, captured);
    let harmful = || attribution.prefixes.iter().filter(|entry| entry.role == KeyRole::CacheAside);
    let mut hot_rate: f64 = attribution.lost_hot_keys.iter().map(|(_, rate)| rate).sum();
    let filled_rate: f64 = harmful().map(|entry| entry.excess.filled).sum();
    let harmful_rate = hot_rate + filled_rate + harmful().map(|entry| entry.excess.empty).sum::<f64>();
    let loss = context.find_loss(hot_rate + filled_rate).filter(|_| hot_rate < DOMINANT_SHARE * harmful_rate);
    let shared_fault = harmful().find_map(|entry| find_fill_fault(context, entry, loss));
    let mut parts: Vec<ClassifiedExcess<'_>> = harmful()
        .flat_map(|entry| {
            let fault = find_fill_fault(context, entry, loss).or(shared_fault.filter(|fault| fault.may_affect(entry)));
            classify_prefix(context, captured, &attribution, entry, loss, fault, hot_rate + filled_rate)
        })
        .collect();
    parts.retain(|part| part.rate > 0.0);
    parts.sort_by(|a, b| b.rate.total_cmp(&a.rate));

    let mut causes = Vec::new();
    while let Some(kind) = parts.first().map(|part| part.explanation.get_kind()) {
        let same_kind_parts: Vec<_> = parts.extract_if(.., |part| part.explanation.get_kind() == kind).collect();
        let includes_hot_keys =
            matches!(same_kind_parts[0].explanation, Explanation::Loss(_) | Explanation::FillFailure(_));
        let included_rate = if includes_hot_keys { std::mem::take(&mut hot_rate) } else { 0.0 };
        causes.push(create_cause(context, captured, &attribution, &same_kind_parts, included_rate));
    }
    if hot_rate > 0.0 {
        causes.push(create_breakdown(context, &attribution, hot_rate));
    }
    let total_rate: f64 = causes.iter().map(|cause| cause.extra_rate).sum();
    causes.retain(|cause| cause.get_kind() != Kind::MissSurge || cause.extra_rate >= MIN_RESIDUAL_SHARE * total_rate);
    for cause in causes.iter_mut().filter(|cause| cause.extra_rate < MIN_SHARE_OF_HARMLESS * attribution.harmless_rate)
    {
        cause.confidence = cause.confidence.min(Confidence::Inconclusive);
    }
    if attribution.harmless_rate >= DOMINANT_SHARE * context.level.extra_rate {
        causes.extend(create_harmless_cause(context, &attribution));
    }
    causes
}

fn classify_prefix<'a>(
    context: &ClassificationContext<'_>,
    captured: &CapturedMisses,
    attribution: &MissAttribution<'_>,
    entry: &'a PrefixAttribution<'a>,
    loss: Option<Loss>,
    fault: Option<FillFault>,
    total_filled_rate: f64,
) -> [ClassifiedExcess<'a>; 2] {
    let (level, excess) = (context.level, entry.excess);
    let is_confirmed = entry.confirmed_share >= MIN_UNFILLED_SHARE;
    let has_lost_hits = attribution.lost_hit_rate >= MIN_LOST_HIT_SHARE * total_filled_rate
        || entry.relative_hit_share.is_some_and(|share| share < REDUCED_SHARE);
    // If the hit rate is unchanged, the absent keys may belong to a flood.
    let is_affected = entry.observed_fill_share >= MIN_RESIDUAL_SHARE || entry.hit_rate_share < Some(UNCHANGED_SHARE);
    let usual_reads = entry.usual.outcomes.reads;
    let normally_hits = usual_reads < MIN_BASELINE_READS || entry.usual.get_hits() >= MIN_HIT_SHARE * usual_reads;
    let key_change = find_old_prefix(context, captured, entry, attribution.lost_hit_rate)
        .filter(|_| loss.is_none_or(|loss| !loss.is_majority()));
    let follows_loss = |loss: &Loss| {
        let is_wiped = loss.is_wipe() && context.starts_with(loss);
        // On a full cache, the fills of added reads cause evictions, and not the reverse.
        let is_consequence =
            loss.kind == LossKind::Eviction && excess.filled > MAX_TRAFFIC_GROWTH * entry.max_usual_hit_rate;
        is_wiped || (normally_hits && has_lost_hits && is_affected && !is_consequence)
    };
    let unexplained = (Explanation::Unexplained, Confidence::Inconclusive);
    let mut filled = match (key_change, loss.filter(follows_loss)) {
        (Some((old_prefix, confidence)), _) => (Explanation::KeyChange { old_prefix }, confidence),
        (None, Some(loss)) => (Explanation::Loss(loss), context.get_loss_confidence(&loss)),
        (None, None) => unexplained.clone(),
    };
    // Keys that replace hits may be absent because the database is slow or fills have stopped. A flood adds reads.
    let adds_reads = level.extra_rate - attribution.lost_hit_rate >= (1.0 - DOMINANT_SHARE) * excess.empty;
    let caches_nulls = entry.current.get_null_fill_share() >= MIN_UNFILLED_SHARE;
    if let Some(fault) = fault.filter(|_| filled.0.get_kind() != Kind::KeyChange) {
        let is_certain = is_confirmed || matches!(fault, FillFault::ShortTtl { .. });
        filled =
            (Explanation::FillFailure(fault), if is_certain { Confidence::Confirmed } else { Confidence::Unconfirmed });
    }
    // `loss` was selected for the filled misses, and may be far too small for the empty ones.
    let empty = match &filled.0 {
        Explanation::Loss(loss) if !context.is_sufficient_for_unfilled(loss, excess.empty) => unexplained.clone(),
        _ => filled.clone(),
    };
    // Hits that are lost beyond the extra misses are a decrease in traffic, as when a flood slows the application.
    let replaced_hit_rate = attribution.lost_hit_rate.min(level.extra_rate);
    let is_flood = match &empty.0 {
        Explanation::FillFailure(_) => false,
        Explanation::KeyChange { .. } => is_confirmed && adds_reads,
        // Null placeholders can replace only the hits on earlier ones.
        Explanation::Loss(_) if caches_nulls && entry.usual_null_hit_rate < MIN_RESIDUAL_SHARE * excess.empty => true,
        // Under eviction a key may be filled and evicted again before it is probed.
        Explanation::Loss(loss) => {
            let stays_absent = is_confirmed && !caches_nulls && loss.kind != LossKind::Eviction;
            adds_reads && (stays_absent || entry.hit_rate_share >= Some(REDUCED_SHARE))
        }
        _ => adds_reads || caches_nulls || level.read_rate - level.miss_rate >= replaced_hit_rate,
    };
    // With a larger flood on the same prefix, the remainder is mostly the error of the estimated shares.
    if is_flood && is_confirmed && excess.empty > excess.filled {
        filled = unexplained;
    }
    let confidence = if is_confirmed { Confidence::Confirmed } else { Confidence::Unconfirmed };
    let empty = if is_flood { (Explanation::Penetration { caches_nulls }, confidence) } else { empty };
    [(MissOutcome::Empty, excess.empty, empty), (MissOutcome::Filled, excess.filled, filled)].map(
        |(outcome, rate, (explanation, confidence))| ClassifiedExcess { entry, outcome, rate, explanation, confidence },
    )
}

/// `parts` have one kind, and the largest comes first. `hot_rate` is that of the lost hot keys that the cause includes.
fn create_cause(
    context: &ClassificationContext<'_>,
    captured: &CapturedMisses,
    attribution: &MissAttribution<'_>,
    parts: &[ClassifiedExcess<'_>],
    hot_rate: f64,
) -> Cause {
    let sum = |get_part: &dyn Fn(&ClassifiedExcess<'_>) -> f64| parts.iter().map(get_part).sum::<f64>();
    let get_read_rate = |part: &ClassifiedExcess<'_>| part.rate / part.entry.get_lookups_per_read();
    let (lookup_rate, read_rate) = (sum(&|part| part.rate), sum(&get_read_rate));
    let mut cause =
        Cause::new(parts[0].explanation.clone(), context.level, lookup_rate + hot_rate, lookup_rate / read_rate);
    // The null share is specific to a penetration, and deviates even where the miss ratio is usually high.
    if let (Explanation::Penetration { .. }, Some(estimate)) =
        (&cause.explanation, context.node.signals[Signal::NullRatio].estimate)
    {
        cause.multiple = cause.multiple.max(lookup_rate / context.level.read_rate / estimate.fluctuation);
    }
    let has_majority =
        |confidence| sum(&|part| if part.confidence >= confidence { part.rate } else { 0.0 }) >= 0.5 * lookup_rate;
    cause.confidence = [Confidence::Confirmed, Confidence::Inconclusive]
        .into_iter()
        .find(|confidence| has_majority(*confidence))
        .unwrap_or(Confidence::Unconfirmed);

    let select_rate = |part: &ClassifiedExcess<'_>, rates: super::attribution::MissRates| {
        if part.outcome == MissOutcome::Empty { rates.empty } else { rates.filled }
    };
    let (rate, usual_rate) =
        (sum(&|part| select_rate(part, part.entry.rates)), sum(&|part| select_rate(part, part.entry.usual_rates)));
    let min_lookup_rate = attribution.get_min_excess(rate + hot_rate, usual_rate);
    cause.min_extra_rate = cause.extra_rate.min(min_lookup_rate * read_rate / lookup_rate);
    cause.prefixes = parts.iter().map(|part| (part.entry.prefix.clone(), get_read_rate(part))).collect();
    match cause.explanation {
        Explanation::Loss(Loss { kind, .. }) => {
            let hot_keys = attribution.lost_hot_keys.iter();
            cause.prefixes.extend(hot_keys.map(|(key, rate)| (key.prefix.clone(), rate * read_rate / lookup_rate)));
            // Refills are not what evicts keys while client buffers take the memory.
            let is_caused_by_writes =
                kind == LossKind::Eviction && context.node.client_list.get_large_buffers().is_none();
            let writers = captured.traffic.clients.iter().filter(|_| is_caused_by_writes);
            cause.writers = writers
                .map(|((prefix, client), usage)| (prefix.clone(), client.clone(), usage.unsolicited_bytes))
                .collect();
        }
        Explanation::KeyChange { .. } => {}
        _ => {
            cause.clients =
                parts.iter().flat_map(|part| divide_among_clients(captured, part.entry, get_read_rate(part))).collect();
            let is_attributed = |prefix| parts.iter().any(|part| part.entry.prefix == prefix);
            let keys = captured.absent_hot_keys.iter().filter(|key| !key.had_value && is_attributed(&key.prefix));
            cause.keys = keys.map(|key| (key.label.clone(), key.miss_count * attribution.scale)).collect();
            cause.keys.retain(|(_, rate)| *rate >= MIN_RESIDUAL_SHARE * cause.extra_rate);
        }
    }
    cause
}

/// Divides `rate` by each client's misses beyond those expected from its hits at the prefix's usual ratio.
fn divide_among_clients(captured: &CapturedMisses, entry: &PrefixAttribution<'_>, rate: f64) -> Vec<(Client, f64)> {
    let usual_misses_per_hit = entry.usual.outcomes.count_misses() / entry.usual.get_hits().max(MIN_BASELINE_READS);
    let get_excess = |outcomes: &Outcomes| {
        (outcomes.count_misses() - usual_misses_per_hit * (outcomes.reads - outcomes.count_misses()).max(0.0)).max(0.0)
    };
    let clients = captured.traffic.clients.range((entry.prefix.clone(), Client::default())..);
    let clients = clients.take_while(|((prefix, _), _)| prefix == entry.prefix);
    let excesses: Vec<_> = clients.map(|((_, client), usage)| (client, get_excess(&usage.outcomes))).collect();
    let total = excesses.iter().map(|(_, excess)| excess).sum::<f64>().max(get_excess(&entry.current.outcomes));
    excesses
        .into_iter()
        .filter(|(_, excess)| *excess > 0.0)
        .map(|(client, excess)| (client.clone(), rate * excess / total))
        .collect()
}

fn create_breakdown(context: &ClassificationContext<'_>, attribution: &MissAttribution<'_>, hot_rate: f64) -> Cause {
    let entry = attribution.prefixes.iter().find(|entry| *entry.prefix == attribution.lost_hot_keys[0].0.prefix);
    let lookups_per_read = entry.map_or(1.0, PrefixAttribution::get_lookups_per_read);
    let keys = attribution.lost_hot_keys.iter();
    Cause {
        clients: keys.clone().filter_map(|(key, rate)| Some((key.deleted_by.clone()?, *rate))).collect(),
        keys: keys.clone().map(|(key, rate)| (key.label.clone(), rate / lookups_per_read)).collect(),
        prefixes: keys.map(|(key, rate)| (key.prefix.clone(), rate / lookups_per_read)).collect(),
        min_extra_rate: attribution.get_min_excess(hot_rate, 0.0).max(MIN_UNFILLED_SHARE * hot_rate) / lookups_per_read,
        ..Cause::new(Explanation::Breakdown, context.level, hot_rate, lookups_per_read)
    }
}

fn create_harmless_cause(context: &ClassificationContext<'_>, attribution: &MissAttribution<'_>) -> Option<Cause> {
    let harmless = attribution.prefixes.iter().filter(|entry| entry.role != KeyRole::CacheAside);
    let get_rate = |entry: &PrefixAttribution<'_>| entry.excess.empty + entry.excess.filled;
    let largest = harmless.clone().max_by(|a, b| get_rate(a).total_cmp(&get_rate(b)))?;
    Some(Cause {
        prefixes: harmless.map(|entry| (entry.prefix.clone(), get_rate(entry))).collect(),
        ..Cause::new(Explanation::Harmless(largest.role), context.level, attribution.harmless_rate, 1.0)
    })
}
