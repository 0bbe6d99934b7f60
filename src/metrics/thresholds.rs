//! A cache's active periods and effective thresholds. A cache with the default thresholds and no period has no series.

use strum::VariantArray;

use super::exposition::{ExpositionWriter, Family};
use crate::engine::Engine;
use crate::engine::calendar::DEFAULT_LIMITS;
use crate::model::{Signal, Time};

const THRESHOLD_MULTIPLE: Family = Family::gauge(
    "cachewarden_threshold_multiple",
    "A signal's effective watch or alert multiple, if a period or threshold changes the default.",
);
const PERIOD_ACTIVE: Family = Family::gauge("cachewarden_period_active", "1 for each active period of a cache.");

pub fn write_thresholds(writer: &mut ExpositionWriter, engine: &Engine, cache: &str, time: Time) {
    let context = engine.calendar().compute_context(cache, time);
    for &signal in Signal::VARIANTS {
        let limits = context.get_limits(signal);
        let levels = [("watch", limits.watch, DEFAULT_LIMITS.watch), ("alert", limits.alert, DEFAULT_LIMITS.alert)];
        for (level, multiple, _) in levels.into_iter().filter(|(_, multiple, default)| multiple != default) {
            let labels = [("signal", signal.name().as_bytes()), ("level", level.as_bytes())];
            writer.add_sample(&THRESHOLD_MULTIPLE, &labels, multiple);
        }
    }
    if context.get_period_name().is_none() {
        return;
    }
    for occurrence in engine.calendar().list_occurrences(time).filter(|occurrence| occurrence.span.contains(&time)) {
        let period = occurrence.period;
        if period.caches.is_empty() || period.caches.iter().any(|name| name == cache) {
            writer.add_sample(&PERIOD_ACTIVE, &[("period", period.name.as_bytes())], 1.0);
        }
    }
}
