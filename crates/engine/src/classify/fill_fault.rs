//! Recognises misses that follow from fills which have stopped, or which expire at once.

use cachewarden_model::{Kind, Signal};

use super::ClassificationContext;
use super::attribution::PrefixAttribution;
use crate::evidence::{Loss, LossKind};
use crate::parameters::classification::*;
use crate::parameters::fills::*;
use crate::parameters::losses::MAX_GAP_SECONDS;

#[derive(Clone, Copy, Debug)]
pub enum FillFault {
    Stopped,
    /// The TTLs are in seconds.
    ShortTtl {
        ttl: f64,
        usual_ttl: Option<f64>,
    },
}

impl FillFault {
    /// Whether the observed fills of `entry` are too few to contradict this fault of another prefix.
    pub fn may_affect(self, entry: &PrefixAttribution<'_>) -> bool {
        match self {
            Self::Stopped => entry.current.operations.writes < 0.5 && !entry.has_observed_fills(),
            Self::ShortTtl { .. } => entry.current.operations.ttl_count < MIN_TTL_COUNT,
        }
    }
}

/// Whether the extra misses are added reads. A flood can overload the database, and so stop the fills too.
fn has_added_reads(context: &ClassificationContext<'_>) -> bool {
    let (level, node) = (context.level, context.node);
    let added_rate = level.extra_rate - level.lost_hit_rate;
    if node.paged_kinds.contains(&Kind::FillFailure) {
        return false;
    }
    if node.paged_kinds.contains(&Kind::Penetration) {
        return added_rate >= MIN_RESIDUAL_SHARE * level.extra_rate;
    }
    let fluctuation = node.signals[Signal::Reads].estimate.map_or(0.0, |estimate| estimate.fluctuation);
    added_rate >= (DOMINANT_SHARE * level.extra_rate).max(MIN_ADDED_READ_MULTIPLE * fluctuation)
}

/// Keys that are no longer rewritten expire one after another, unlike those of a mass expiry.
fn is_gradual_expiry(context: &ClassificationContext<'_>, loss: &Loss) -> bool {
    let is_gradual = context.now_seconds - loss.ended_at <= MAX_GAP_SECONDS
        && loss.ended_at - loss.started_at >= MIN_GRADUAL_EXPIRY_SECONDS;
    loss.kind == LossKind::Expiry && (is_gradual || context.node.paged_kinds.contains(&Kind::FillFailure))
}

/// Whether the keys of a gradual expiry stay absent. This needs no usual fill rate, which on a cache with few misses
/// is too low for a significant deficit.
fn has_unfilled_expiry(context: &ClassificationContext<'_>, entry: &PrefixAttribution<'_>, loss: &Loss) -> bool {
    is_gradual_expiry(context, loss)
        && context.starts_with(loss)
        && context.is_sufficient_for_unfilled(loss, entry.excess.empty)
        && entry.current.outcomes.count_misses() >= MIN_EXPECTED_FILLS
        && entry.excess.empty >= DOMINANT_SHARE * (entry.excess.empty + entry.rates.filled)
        && entry.usual.get_hits() >= MIN_BASELINE_READS
        && !has_added_reads(context)
}

/// When the fills of the node, or of `prefix`, stopped. `None` if `loss` or added reads explain the misses instead.
pub fn find_stop_time(context: &ClassificationContext<'_>, prefix: Option<&str>, loss: Option<Loss>) -> Option<f64> {
    context.node.store.fill_deficits.find_stop_time(prefix).filter(|stopped_at| {
        let follows_stop =
            |loss: &Loss| loss.kind == LossKind::Expiry && loss.started_at > stopped_at + MIN_PRECEDENCE_SECONDS;
        !has_added_reads(context) && loss.is_none_or(|loss| follows_stop(&loss) || is_gradual_expiry(context, &loss))
    })
}

/// `loss` is the loss of keys that could explain the misses of `entry` instead.
pub fn find_fill_fault(
    context: &ClassificationContext<'_>,
    entry: &PrefixAttribution<'_>,
    loss: Option<Loss>,
) -> Option<FillFault> {
    let (current, usual) = (&entry.current.operations, &entry.usual.operations);
    if current.ttl_count >= MIN_TTL_COUNT && !has_added_reads(context) && loss.is_none_or(|loss| !loss.is_majority()) {
        // The geometric mean follows the short TTLs of a rolling deploy, and the arithmetic mean ignores them.
        let ttl = (current.ttl_log_sum / current.ttl_count).exp();
        let usual_ttl = (usual.ttl_count >= 1.0).then(|| usual.ttl_sum / usual.ttl_count);
        if ttl <= usual_ttl.map_or(MAX_ABSOLUTE_SHORT_TTL, |usual_ttl| (usual_ttl / MIN_TTL_FACTOR).min(MAX_SHORT_TTL))
        {
            return Some(FillFault::ShortTtl { ttl, usual_ttl });
        }
    }
    let has_no_writes = current.writes <= STOPPED_FILL_SHARE * entry.current.outcomes.count_misses();
    let has_stopped = find_stop_time(context, Some(entry.prefix), loss).is_some()
        || loss.is_some_and(|loss| has_unfilled_expiry(context, entry, &loss));
    // The fills of a batch read can all fall outside the captures, and then only the later probes show them.
    (has_stopped && has_no_writes && !entry.has_observed_fills()).then_some(FillFault::Stopped)
}
