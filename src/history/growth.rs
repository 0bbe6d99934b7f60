//! Finds whether a prefix grew in a window of its history, and since when.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Prefix, Time};

/// A smaller increase, in bytes or as a share of the first size, is not listed.
const MIN_GROWTH_BYTES: f64 = 1e6;
const MIN_GROWTH_SHARE: f64 = 0.05;
/// The growth starts at the last size that has at most this share of the increase.
const ONSET_SHARE: f64 = 0.02;

#[derive(Clone, Copy)]
pub struct SizePoint {
    pub bytes: f64,
    /// Half of the 95% interval.
    pub error_bytes: f64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PrefixGrowth {
    pub prefix: Prefix,
    /// The last time at which it had its earlier size, or the first time with a size.
    pub since: Time,
    pub from_bytes: f64,
    pub to_bytes: f64,
    /// The mean rate since `since`.
    pub bytes_per_second: f64,
}

/// `sizes` is in time order.
pub fn find_growth(prefix: &Prefix, sizes: &[(Time, SizePoint)]) -> Option<PrefixGrowth> {
    let ((end_time, last), earlier_sizes) = sizes.split_last()?;
    // The first sizes after a start of the daemon are imprecise, so a later one is used if it lies within their error.
    let first = earlier_sizes.iter().map(|(_, size)| *size).take(3).reduce(|best, size| {
        let is_better = size.error_bytes < best.error_bytes && (size.bytes - best.bytes).abs() <= best.error_bytes;
        if is_better { size } else { best }
    })?;
    let increase = last.bytes - first.bytes;
    if increase < (first.error_bytes + last.error_bytes).max(MIN_GROWTH_BYTES).max(MIN_GROWTH_SHARE * first.bytes) {
        return None;
    }
    let max_bytes = first.bytes + first.error_bytes.min(0.1 * increase).max(ONSET_SHARE * increase);
    let (since, _) = earlier_sizes.iter().rfind(|(_, size)| size.bytes <= max_bytes)?;
    Some(PrefixGrowth {
        prefix: prefix.clone(),
        since: *since,
        from_bytes: first.bytes.round(),
        to_bytes: last.bytes.round(),
        bytes_per_second: (increase / end_time.seconds_since(*since).max(1.0)).round(),
    })
}
