//! Histogram bins for durations. The first is 0.4 s wide, and each is 10% wider than the previous one.

use std::ops::Range;

/// Covers 194 days, after which the server's LRU clock wraps.
pub const BIN_COUNT: usize = 160;
/// The first bin in which a reuse is observable, given the LRU clock's resolution of 1 s. It starts at 1.9 s.
pub const FIRST_OBSERVABLE_BIN: usize = 4;
const GROWTH_FACTOR: f64 = 1.1;
const OFFSET_SECONDS: f64 = 4.0;

pub fn find_bin(seconds: f64) -> usize {
    (((seconds / OFFSET_SECONDS).ln_1p() / GROWTH_FACTOR.ln()) as usize).min(BIN_COUNT - 1)
}

pub fn get_bin_start(bin: usize) -> f64 {
    OFFSET_SECONDS * (GROWTH_FACTOR.powi(bin as i32) - 1.0)
}

pub fn get_bin_width(bin: usize) -> f64 {
    get_bin_start(bin + 1) - get_bin_start(bin)
}

pub fn get_bin_center(bin: usize) -> f64 {
    get_bin_start(bin) + get_bin_width(bin) / 2.0
}

/// Each bin that `ages` overlaps, with the overlap in seconds.
pub fn split_into_bins(ages: Range<f64>) -> impl Iterator<Item = (usize, f64)> {
    (find_bin(ages.start)..=find_bin(ages.end))
        .map(move |bin| (bin, (ages.end.min(get_bin_start(bin + 1)) - ages.start.max(get_bin_start(bin))).max(0.0)))
}
