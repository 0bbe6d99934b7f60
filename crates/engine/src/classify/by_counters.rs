//! Classifies an excess without captures: from INFO's counters, TTL probes, `keymiss` events and applications'
//! reports.

use cachewarden_model::Outcomes;

use super::fill_fault::{FillFault, find_stop_time};
use super::missed_keys::{MissedKeys, list_reported_excess, sum_rates};
use super::{Cause, ClassificationContext, Confidence, Explanation};
use crate::evidence::ApplicationReports;
use crate::parameters::classification::*;

pub fn classify(context: &ClassificationContext<'_>, application_reports: &ApplicationReports) -> Vec<Cause> {
    let (level, recent, age) = (context.level, &context.episode.recent, context.get_age());
    let mut remaining_rate = level.extra_rate - level.extra_existence_check_rate;
    if remaining_rate < MIN_RESIDUAL_SHARE * level.extra_rate {
        return Vec::new();
    }
    let mut missed_keys = MissedKeys::compute(context, application_reports);
    if let Some(cause) = missed_keys.find_harmless_cause(context) {
        return vec![cause];
    }
    remaining_rate = remaining_rate.min(level.extra_rate - missed_keys.get_harmless_rate());
    let lost_hit_share = level.lost_hit_rate / remaining_rate;
    // The fills of a slow database start late, so only the recent window shows whether fills occur.
    let unfilled_share = recent.unfilled.map(|(rate, _)| {
        (rate - recent.extra_existence_check_rate) / (recent.extra_rate - recent.extra_existence_check_rate).max(1e-9)
    });
    let is_unfilled = unfilled_share >= Some(DOMINANT_SHARE);
    let loss = context.find_loss(remaining_rate).filter(|loss| {
        lost_hit_share >= MIN_LOST_HIT_SHARE || (loss.coincides_with(context.episode.started_at) && !is_unfilled)
    });
    if let Some(stopped_at) = find_stop_time(context, None, loss) {
        let is_confirmed = context.now_seconds - stopped_at >= context.confirmation_age;
        let confidence = if is_confirmed { Confidence::Confirmed } else { Confidence::Unconfirmed };
        return vec![Cause {
            confidence,
            prefixes: missed_keys.divide_among_prefixes(remaining_rate),
            ..Cause::new(Explanation::FillFailure(FillFault::Stopped), level, remaining_rate, 1.0)
        }];
    }
    if let Some(loss) = loss {
        let lost_keys = context.episode.lost_keys.as_ref();
        return vec![Cause {
            confidence: context.get_loss_confidence(&loss),
            prefixes: missed_keys.divide_among_prefixes(remaining_rate),
            lost_prefixes: lost_keys.map_or_else(Vec::new, |keys| keys.divide_among_prefixes(loss.key_count)),
            ..Cause::new(Explanation::Loss(loss), level, remaining_rate, 1.0)
        }];
    }

    let mut causes = Vec::new();
    let absent_keys = context.node.store.hot_keys.iter().filter(|(tracked, _)| tracked.absent_since.is_some());
    let mut keys: Vec<_> =
        absent_keys.map(|(tracked, share)| (tracked.label.clone(), share * level.read_rate)).collect();
    // The lost hits show that the key had a value.
    if missed_keys.top_key.as_ref().is_some_and(|(.., rate)| level.lost_hit_rate >= DOMINANT_SHARE * rate) {
        let top_key = missed_keys.take_top_key();
        keys.extend(top_key.filter(|(label, _)| keys.iter().all(|(other, _)| other != label)));
    }
    let hot_rate = sum_rates(&keys).min(remaining_rate);
    if hot_rate > 0.0 {
        causes.push(Cause { keys, ..Cause::new(Explanation::Breakdown, level, hot_rate, 1.0) });
        remaining_rate -= hot_rate;
    }
    if remaining_rate < MIN_RESIDUAL_SHARE * level.extra_rate {
        return causes;
    }
    let null_rates = list_reported_excess(context, application_reports, Outcomes::count_nulls);
    let is_reported = sum_rates(&null_rates) >= MIN_RESIDUAL_SHARE * remaining_rate;
    let prefixes = if is_reported { null_rates } else { missed_keys.divide_among_prefixes(remaining_rate) };
    let keys = missed_keys.take_top_key().into_iter().collect();
    let replaces_hits = lost_hit_share >= DOMINANT_SHARE;
    let min_age = if replaces_hits { MIN_UNFILLED_SECONDS_WITH_LOST_HITS } else { MIN_UNFILLED_SECONDS };
    causes.push(if is_reported || (is_unfilled && age >= min_age) {
        let confidence = match is_reported {
            true => Confidence::Confirmed,
            false if context.now_seconds - context.episode.started_at < context.confirmation_age => {
                Confidence::Unconfirmed
            }
            false if replaces_hits => Confidence::Inconclusive,
            false => Confidence::Confirmed,
        };
        let explanation = Explanation::InferredPenetration { is_reported };
        Cause { confidence, prefixes, keys, ..Cause::new(explanation, level, remaining_rate, 1.0) }
    } else {
        Cause {
            confidence: Confidence::Inconclusive,
            prefixes,
            keys,
            ..Cause::new(Explanation::Unexplained, level, remaining_rate, 1.0)
        }
    });
    causes
}
