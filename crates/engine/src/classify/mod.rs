//! Divides an episode's extra misses among causes, so that each miss is counted once and several causes can coexist.

mod attribution;
mod by_capture;
mod by_counters;
mod exclusions;
mod fill_fault;
mod key_change;
mod missed_keys;
mod totals;

use std::sync::Arc;

use cachewarden_model::{Client, KeyRole, Kind, Prefix};

pub use fill_fault::FillFault;
pub use totals::{CacheCauses, TotalCause};

use crate::calendar::EvaluationContext;
use crate::detect::{Episode, MissLevel};
use crate::evidence::{ApplicationReports, Loss, LossKind, SkipReason};
use crate::node::Node;
use crate::parameters::classification::*;
use crate::parameters::evidence::{
    CAPTURE_TIMEOUT_SECONDS, CONFIRMATION_SECONDS, MAX_CAPTURE_AGE_SECONDS, MIN_CAPTURED_MISSES,
};
use crate::parameters::losses::{COINCIDENCE_SECONDS, DECAY_SECONDS, MIN_KEYS_PER_MISS, UNFILLED_MARGIN_SECONDS};
use crate::planner::find_capture_blocker;

/// A cause, with its kind-specific data.
#[derive(Clone, Debug)]
pub enum Explanation {
    Penetration {
        caches_nulls: bool,
    },
    /// Inferred from INFO, or from applications' reports.
    InferredPenetration {
        is_reported: bool,
    },
    FillFailure(FillFault),
    Loss(Loss),
    Breakdown,
    KeyChange {
        old_prefix: Prefix,
    },
    Unexplained,
    /// The misses reach no database.
    Harmless(KeyRole),
}

impl Explanation {
    pub fn get_kind(&self) -> Kind {
        match self {
            Self::Penetration { .. } | Self::InferredPenetration { .. } => Kind::Penetration,
            Self::Loss(Loss { kind: LossKind::Expiry, .. }) => Kind::Avalanche,
            Self::Loss(Loss { kind: LossKind::Eviction, .. }) => Kind::Eviction,
            Self::Loss(_) => Kind::ColdStart,
            Self::FillFailure(_) => Kind::FillFailure,
            Self::Breakdown => Kind::Breakdown,
            Self::KeyChange { .. } => Kind::KeyChange,
            Self::Unexplained | Self::Harmless(_) => Kind::MissSurge,
        }
    }
}

/// The strength of the evidence for a cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Confidence {
    /// A slow refill is not yet excluded.
    Unconfirmed,
    /// Healthy traffic could produce the same evidence by coincidence, so the misses must last as unexplained ones do.
    Inconclusive,
    Confirmed,
}

/// One cause's part of the extra misses. Rates are database reads per second.
#[derive(Clone)]
pub struct Cause {
    pub explanation: Explanation,
    pub confidence: Confidence,
    pub extra_rate: f64,
    /// A lower confidence bound on `extra_rate`.
    pub min_extra_rate: f64,
    /// The multiple of the usual fluctuation that this cause alone accounts for.
    pub multiple: f64,
    /// Of all misses on the affected nodes.
    pub level: MissLevel,
    pub prefixes: Vec<(Prefix, f64)>,
    /// For a loss without `prefixes`: the number of lost keys by prefix, estimated from the key sample.
    pub lost_prefixes: Vec<(Prefix, f64)>,
    pub clients: Vec<(Client, f64)>,
    pub keys: Vec<(Arc<str>, f64)>,
    /// For an eviction: bytes written beyond refills, by prefix and client.
    pub writers: Vec<(Prefix, Client, f64)>,
    pub ruled_out: Vec<&'static str>,
    /// Why no capture describes it, if none does.
    pub capture_skip: Option<SkipReason>,
}

impl Cause {
    /// `lookup_rate` is its part of `level`'s extra misses, and each database read makes `lookups_per_read` of them.
    fn new(explanation: Explanation, level: &MissLevel, lookup_rate: f64, lookups_per_read: f64) -> Self {
        let is_unfilled = matches!(
            explanation,
            Explanation::Penetration { caches_nulls: false }
                | Explanation::InferredPenetration { .. }
                | Explanation::FillFailure(FillFault::Stopped)
        );
        let scale_multiple = |(rate, multiple): (f64, f64)| multiple * (lookup_rate / rate.max(1e-9)).min(1.0);
        let unfilled_multiple = level.unfilled.filter(|_| is_unfilled).map_or(0.0, scale_multiple);
        Self {
            explanation,
            confidence: Confidence::Confirmed,
            extra_rate: lookup_rate / lookups_per_read,
            min_extra_rate: lookup_rate / lookups_per_read,
            multiple: scale_multiple((level.extra_rate, level.get_multiple())).max(unfilled_multiple),
            level: *level,
            prefixes: Vec::new(),
            lost_prefixes: Vec::new(),
            clients: Vec::new(),
            keys: Vec::new(),
            writers: Vec::new(),
            ruled_out: Vec::new(),
            capture_skip: None,
        }
    }

    pub fn get_kind(&self) -> Kind {
        self.explanation.get_kind()
    }
}

/// One node's episode at one moment.
struct ClassificationContext<'a> {
    now_seconds: f64,
    evaluation: &'a EvaluationContext,
    node: &'a Node,
    episode: &'a Episode,
    level: &'a MissLevel,
    /// Seconds for which keys must stay absent before a penetration may page.
    confirmation_age: f64,
}

impl ClassificationContext<'_> {
    fn get_age(&self) -> f64 {
        self.episode.get_age(self.now_seconds)
    }

    /// The loss that can explain `rate` of the extra misses.
    fn find_loss(&self, rate: f64) -> Option<Loss> {
        let miss_count = self.episode.extra_miss_count * (rate / self.level.extra_rate).min(1.0);
        self.node.losses.find_cause(
            self.episode.started_at,
            miss_count,
            self.level.extra_rate - (1.0 - DOMINANT_SHARE) * rate,
        )
    }

    /// Whether `loss` has enough keys for `rate` misses a second of keys that stay absent. Such keys miss
    /// indefinitely, so the episode's total is no measure, and a loss that has paged stays sufficient.
    fn is_sufficient_for_unfilled(&self, loss: &Loss, rate: f64) -> bool {
        let seconds = (loss.ended_at - loss.started_at).min(DECAY_SECONDS) + UNFILLED_MARGIN_SECONDS;
        loss.is_majority()
            || loss.key_count >= MIN_KEYS_PER_MISS * rate * seconds
            || self.node.paged_kinds.contains(&Explanation::Loss(*loss).get_kind())
    }

    /// Whether `loss` and the episode started together.
    fn starts_with(&self, loss: &Loss) -> bool {
        (loss.started_at - self.episode.started_at).abs() <= COINCIDENCE_SECONDS
    }

    fn get_loss_confidence(&self, loss: &Loss) -> Confidence {
        let is_certain = loss.is_majority() || loss.coincides_with(self.episode.started_at);
        if is_certain { Confidence::Confirmed } else { Confidence::Inconclusive }
    }
}

/// The causes of `node`'s extra misses. Empty if there are none, or if there is not yet enough evidence.
pub fn classify_misses(
    now_seconds: f64,
    evaluation: &EvaluationContext,
    node: &Node,
    application_reports: &ApplicationReports,
) -> Vec<Cause> {
    let episode =
        node.detector.episode.as_ref().filter(|episode| node.interval.is_some() && episode.is_ongoing(now_seconds));
    let Some((episode, sample)) = episode.zip(node.get_serving_sample()) else { return Vec::new() };
    let level = &episode.sustained;
    let confirmation_age = CONFIRMATION_SECONDS.min(level.baseline.limits.duration_seconds);
    let context = ClassificationContext { now_seconds, evaluation, node, episode, level, confirmation_age };
    let captured = episode.captured.as_ref().filter(|captured| {
        now_seconds - captured.captured_at < MAX_CAPTURE_AGE_SECONDS
            && captured.traffic.sum(|usage| usage.outcomes.count_misses()) >= MIN_CAPTURED_MISSES
    });
    let capture_skip = find_capture_blocker(node, sample).or(node.captures.skip).filter(|_| captured.is_none());
    let mut causes = match captured {
        Some(captured) => by_capture::classify(&context, captured),
        None if capture_skip.is_none() && context.get_age() < CAPTURE_TIMEOUT_SECONDS => return Vec::new(),
        None => by_counters::classify(&context, application_reports),
    };
    let captured_miss_count =
        captured.map_or(0.0, |captured| captured.traffic.sum(|usage| usage.outcomes.count_misses()));
    let ruled_out = exclusions::list_excluded(&context, &causes, captured_miss_count);
    let is_listed = |cause: &Cause| match cause.explanation {
        // Without a baseline, refilled misses are normal cache warm-up.
        _ if level.baseline.is_assumed && cause.get_kind() != Kind::Penetration => false,
        Explanation::Unexplained | Explanation::Harmless(_) => {
            now_seconds - episode.started_at >= MIN_UNEXPLAINED_SECONDS
        }
        _ => true,
    };
    causes.retain(is_listed);
    for cause in &mut causes {
        cause.capture_skip = capture_skip;
        cause.ruled_out.clone_from(&ruled_out);
    }
    causes
}
