//! Failover: a replica has become a primary.

use super::{DiagnosisContext, DiagnosisResult};
use crate::incidents::Finding;
use crate::paging_policy::Persistence;
use cachewarden_model::{Kind, Severity};

const ADVICE: &str = "Check that applications have followed. If this was not planned, find out why the old primary failed, and bring it back as a replica.";
/// Replicas take this long to follow a new primary.
pub(super) const RECONFIGURATION_SECONDS: f64 = 10.0;

pub fn diagnose(context: &DiagnosisContext<'_>) -> DiagnosisResult {
    let Some(promotion) = context
        .node
        .promotion
        .as_ref()
        .filter(|promotion| context.now.monotonic_seconds - promotion.promoted_at < RECONFIGURATION_SECONDS)
    else {
        return DiagnosisResult::Clear;
    };
    let replaced = promotion.replaced.as_ref().map_or_else(String::new, |old| format!(" in place of {old}"));
    let summary =
        format!("{} has been promoted to primary{replaced}. Writes that had not reached it are lost.", context.address);
    let replaced_primary = promotion.replaced.as_deref().map(str::to_owned);
    Finding {
        persistence: Persistence::Immediate,
        replaced_primary,
        ..Finding::new(Kind::Failover, Severity::Warning, summary, ADVICE)
    }
    .into()
}
