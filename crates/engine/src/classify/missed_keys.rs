//! Attributes an episode's extra misses without a capture: from `keymiss` events, or else from applications' reports.

use std::sync::Arc;

use cachewarden_model::{KeyRole, Outcomes, Prefix};

use super::{Cause, ClassificationContext, Explanation};
use crate::evidence::{ApplicationReports, Usage, infer_role};
use crate::parameters::classification::{DOMINANT_SHARE, MIN_RESIDUAL_SHARE};
use crate::parameters::evidence::{MAX_CAPTURE_AGE_SECONDS, MIN_CAPTURED_MISSES};

/// All rates are extra misses per second. Empty if there is no such evidence.
#[derive(Default)]
pub struct MissedKeys {
    /// The prefixes whose misses reach a database.
    prefixes: Vec<(Prefix, f64)>,
    harmless_prefixes: Vec<(Prefix, KeyRole, f64)>,
    /// The label and prefix of one key that has a large part of the extra misses.
    pub top_key: Option<(Arc<str>, Prefix, f64)>,
}

impl MissedKeys {
    pub fn compute(context: &ClassificationContext<'_>, application_reports: &ApplicationReports) -> Self {
        let (level, store) = (context.level, &context.node.store);
        let shares = context.episode.miss_shares.as_ref().filter(|shares| {
            context.now_seconds - shares.sampled_at < MAX_CAPTURE_AGE_SECONDS
                && shares.count_misses() >= MIN_CAPTURED_MISSES
        });
        let Some(shares) = shares else { return Self::from_reports(context, application_reports) };
        let get_role = |prefix: &str| infer_role(prefix, &Usage::default(), &store.profile, context.evaluation);
        let mut missed_keys = Self::default();
        for (prefix, share) in shares.divide_excess(&store.usual_misses, level.miss_rate, level.get_usual_miss_rate()) {
            match get_role(&prefix) {
                KeyRole::CacheAside => missed_keys.prefixes.push((prefix, share * level.extra_rate)),
                role => missed_keys.harmless_prefixes.push((prefix, role, share * level.extra_rate)),
            }
        }
        missed_keys.top_key = shares.get_top_key().and_then(|(label, prefix, share)| {
            let (_, prefix_rate) = missed_keys.prefixes.iter().find(|(other, _)| other == prefix)?;
            let rate = prefix_rate.min(share * level.miss_rate);
            (rate >= MIN_RESIDUAL_SHARE * level.extra_rate).then(|| (label.clone(), prefix.clone(), rate))
        });
        missed_keys
    }

    /// Reports may cover only some of the traffic, so they are used only if they account for most of the excess.
    fn from_reports(context: &ClassificationContext<'_>, application_reports: &ApplicationReports) -> Self {
        let prefixes = list_reported_excess(context, application_reports, Outcomes::count_misses);
        let is_covered = sum_rates(&prefixes) >= DOMINANT_SHARE * context.level.extra_rate;
        Self { prefixes: if is_covered { prefixes } else { Vec::new() }, ..Self::default() }
    }

    pub fn get_harmless_rate(&self) -> f64 {
        self.harmless_prefixes.iter().map(|(.., rate)| rate).sum()
    }

    /// The cause, if the prefixes that reach no database have most of the excess.
    pub fn find_harmless_cause(&self, context: &ClassificationContext<'_>) -> Option<Cause> {
        let (_, role, _) = self.harmless_prefixes.iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
        (self.get_harmless_rate() >= DOMINANT_SHARE * context.level.extra_rate).then(|| Cause {
            prefixes: self.harmless_prefixes.iter().map(|(prefix, _, rate)| (prefix.clone(), *rate)).collect(),
            ..Cause::new(Explanation::Harmless(*role), context.level, self.get_harmless_rate(), 1.0)
        })
    }

    /// Removes the misses of `top_key` from its prefix, and returns its label and rate.
    pub fn take_top_key(&mut self) -> Option<(Arc<str>, f64)> {
        let (label, prefix, key_rate) = self.top_key.take()?;
        self.prefixes.iter_mut().filter(|(other, _)| *other == prefix).for_each(|(_, rate)| *rate -= key_rate);
        Some((label, key_rate))
    }

    /// Divides `total_rate` in proportion to the prefixes' extra misses.
    pub fn divide_among_prefixes(&self, total_rate: f64) -> Vec<(Prefix, f64)> {
        let scale = total_rate / sum_rates(&self.prefixes).max(1e-9);
        self.prefixes.iter().map(|(prefix, rate)| (prefix.clone(), scale * rate)).collect()
    }
}

/// For each reported prefix, the reads per second that `get_count` selects beyond its usual share.
pub fn list_reported_excess(
    context: &ClassificationContext<'_>,
    application_reports: &ApplicationReports,
    get_count: fn(&Outcomes) -> f64,
) -> Vec<(Prefix, f64)> {
    let profile = application_reports.get_profile(context.now_seconds);
    let shares = profile.map(|profile| profile.get_extra_shares(get_count)).unwrap_or_default();
    shares.into_iter().map(|(prefix, share)| (prefix, share * context.level.read_rate)).collect()
}

pub fn sum_rates<T>(rates: &[(T, f64)]) -> f64 {
    rates.iter().map(|(_, rate)| rate).sum()
}
