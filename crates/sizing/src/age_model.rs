//! The keys that a cache of unlimited size would hold, by age, and the hits of a sampled LRU that keeps a part of them.
//!
//! A **size** is a multiple of the memory that evictable keys use now.

use crate::age_bins::{BIN_COUNT, FIRST_OBSERVABLE_BIN, find_bin, get_bin_center, get_bin_start, get_bin_width};
use crate::observations::{Column, Observations, Row, sum_column};

/// With the default `maxmemory-samples` of 5, Redis evicts uniformly from the oldest fifth of its keys.
const EVICTABLE_SHARE: f64 = 0.2;
/// A bin with fewer intervals takes its rates from the nearest observed bins.
const MIN_OBSERVED_INTERVALS: f64 = 8.0;
const REFERENCE_BIN_COUNT: usize = 4;
/// Evicted keys are modelled up to this multiple of the age at which eviction starts.
const MAX_AGE_MULTIPLE: f64 = 40.0;
const MAX_SIZE: f64 = 16.0;
/// The limits of `solve_time_constant`. The tolerance is relative.
const MAX_SECANT_STEPS: u32 = 8;
const MAX_BISECTION_STEPS: u32 = 16;
const KEPT_KEYS_TOLERANCE: f64 = 2e-4;

/// Events per key-second at one age.
#[derive(Clone, Copy, Default)]
struct Rates {
    reuse: f64,
    /// Reuses plus expiries: both remove a key from its age.
    departure: f64,
    byte_departure: f64,
}

#[derive(Clone, Copy, Default)]
struct AgeBin {
    resident_keys: f64,
    /// Resident keys, plus evicted ones that have been neither reused nor expired.
    keys: f64,
    size: f64,
    reuse_rate: f64,
    /// In key-seconds. `None` if `reuse_rate` is extrapolated.
    exposure: Option<f64>,
}

/// The steady state of a sampled LRU that starts to evict at `eviction_age`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheState {
    pub eviction_age: f64,
    pub size: f64,
    /// The part of `size` in keys under `eviction_age`.
    pub recent_size: f64,
    /// The part of `size` at ages whose reuse rate is extrapolated.
    pub extrapolated_size: f64,
    pub reuses_per_second: f64,
    /// The keys at observed ages, and the key-seconds behind their reuse rates.
    pub observed_keys: f64,
    pub exposure: f64,
}

impl CacheState {
    fn add_bin(&mut self, bin: &AgeBin, share: f64) {
        self.size += share * bin.size;
        self.reuses_per_second += share * bin.keys * bin.reuse_rate;
        match bin.exposure {
            Some(exposure) => {
                self.observed_keys += share * bin.keys;
                self.exposure += share * exposure;
            }
            None => self.extrapolated_size += share * bin.size,
        }
    }

    fn interpolate_to(&self, other: &Self, size: f64) -> Self {
        let weight = (size - self.size) / (other.size - self.size);
        let mix = |get_field: fn(&Self) -> f64| get_field(self) + weight * (get_field(other) - get_field(self));
        Self {
            eviction_age: mix(|state| state.eviction_age),
            size,
            recent_size: mix(|state| state.recent_size),
            extrapolated_size: mix(|state| state.extrapolated_size),
            reuses_per_second: mix(|state| state.reuses_per_second),
            observed_keys: mix(|state| state.observed_keys),
            exposure: mix(|state| state.exposure),
        }
    }
}

pub struct AgeModel {
    bins: Vec<AgeBin>,
    /// In ascending `eviction_age`.
    states: Vec<CacheState>,
    /// The most reuses per second that more memory can turn into hits, given the TTLs.
    pub max_gain: f64,
}

/// The bins that have enough intervals for their own rates, in ascending order.
pub fn list_observed_bins(rows: &[Row]) -> Vec<usize> {
    (0..rows.len()).filter(|bin| rows[*bin][Column::Intervals] >= MIN_OBSERVED_INTERVALS).collect()
}

impl AgeModel {
    /// Outside `observed_bins`, the reuse rate is assumed proportional to the age raised to `exponent`.
    pub fn new(observations: &Observations, rows: &[Row], observed_bins: &[usize], exponent: f64) -> Self {
        let sampled_keys = sum_column(rows, Column::Keys);
        let keys_per_sample = observations.get_mean_key_count() / (sampled_keys + sum_column(rows, Column::PinnedKeys));
        let sampled_bytes = sum_column(rows, Column::Bytes);
        let traffic = &observations.traffic;
        let eviction_rate = if observations.is_evicting() { traffic.evictions / traffic.seconds } else { 0.0 };

        let mut evictable_samples = vec![0.0; BIN_COUNT];
        let (mut remaining_samples, mut bin_count) = (EVICTABLE_SHARE * sampled_keys, rows.len().min(BIN_COUNT));
        for bin in (0..bin_count).rev() {
            evictable_samples[bin] = rows[bin][Column::Keys].min(remaining_samples);
            remaining_samples -= evictable_samples[bin];
            if remaining_samples <= 0.0 {
                if eviction_rate > 0.0 {
                    bin_count = bin_count.max(find_bin(MAX_AGE_MULTIPLE * get_bin_center(bin)) + 1);
                }
                break;
            }
        }

        // The evicted keys, and their size, that pass each age per second.
        let (mut key_rate, mut size_rate) = (0.0, 0.0);
        let (mut refill_rate, mut saved_rate) = (0.0, 0.0);
        let mut saved_share =
            divide_or_default(sum_column(rows, Column::SavedMisses), sum_column(rows, Column::Refills), 1.0);
        let mut bins = Vec::with_capacity(bin_count);
        for (bin, evictable_count) in evictable_samples.iter().enumerate().take(bin_count) {
            let row = rows.get(bin).copied().unwrap_or_default();
            let is_observed = observed_bins.binary_search(&bin).is_ok();
            let rates =
                if is_observed { compute_rates(&[row]) } else { extrapolate_rates(rows, observed_bins, bin, exponent) };
            let (resident_keys, resident_size) =
                (keys_per_sample * row[Column::Keys], row[Column::Bytes] / sampled_bytes);
            let key_arrival_rate = eviction_rate * evictable_count / (EVICTABLE_SHARE * sampled_keys);
            let size_arrival_rate = key_arrival_rate * divide_or_default(resident_size, resident_keys, 0.0);
            let evicted_keys = propagate_rate(&mut key_rate, key_arrival_rate, rates.departure, get_bin_width(bin));
            let evicted_size =
                propagate_rate(&mut size_rate, size_arrival_rate, rates.byte_departure, get_bin_width(bin));
            saved_share = divide_or_default(row[Column::SavedMisses], row[Column::Refills], saved_share);
            refill_rate += evicted_keys * rates.reuse;
            saved_rate += evicted_keys * rates.reuse * saved_share;
            bins.push(AgeBin {
                resident_keys,
                keys: resident_keys + evicted_keys,
                size: resident_size + evicted_size,
                reuse_rate: rates.reuse,
                exposure: is_observed.then_some(row[Column::ReuseExposure]),
            });
        }
        let max_gain = if saved_rate < refill_rate { saved_rate } else { f64::INFINITY };
        Self { states: compute_states(&bins), bins, max_gain }
    }

    /// `None` if a cache of `size` would evict keys before a reuse is observable.
    pub fn find_state(&self, size: f64) -> Option<CacheState> {
        match self.states.iter().position(|state| state.size >= size) {
            Some(0) => Some(self.states[0]).filter(|state| state.size - size < 1e-6),
            Some(index) => Some(self.states[index - 1].interpolate_to(&self.states[index], size)),
            None => self.states.last().copied(),
        }
    }

    /// The least time after which a cache that started empty lacks at most `reuses_per_second` of its present hits.
    pub fn find_warm_up_seconds(&self, reuses_per_second: f64) -> f64 {
        let mut older_reuses = 0.0;
        for (index, bin) in self.bins.iter().enumerate().skip(FIRST_OBSERVABLE_BIN).rev() {
            let bin_reuses = bin.resident_keys * bin.reuse_rate;
            if older_reuses + bin_reuses > reuses_per_second {
                return get_bin_start(index + 1)
                    - get_bin_width(index) * (reuses_per_second - older_reuses) / bin_reuses;
            }
            older_reuses += bin_reuses;
        }
        get_bin_start(FIRST_OBSERVABLE_BIN)
    }
}

fn divide_or_default(numerator: f64, denominator: f64, default: f64) -> f64 {
    if denominator > 0.0 { numerator / denominator } else { default }
}

fn compute_rates(rows: &[Row]) -> Rates {
    let get_rate = |events, exposure| divide_or_default(sum_column(rows, events), sum_column(rows, exposure), 0.0);
    let reuse = get_rate(Column::Reuses, Column::ReuseExposure);
    Rates {
        reuse,
        departure: reuse + get_rate(Column::Expiries, Column::ExpiryExposure),
        byte_departure: get_rate(Column::ByteReuses, Column::ByteReuseExposure)
            + get_rate(Column::ByteExpiries, Column::ByteExpiryExposure),
    }
}

/// Scales the pooled rates of the nearest younger observed bins, or else of the youngest.
fn extrapolate_rates(rows: &[Row], observed_bins: &[usize], bin: usize, exponent: f64) -> Rates {
    let end = observed_bins.partition_point(|observed_bin| *observed_bin < bin).max(REFERENCE_BIN_COUNT);
    let reference_bins = &observed_bins[end - REFERENCE_BIN_COUNT..end.min(observed_bins.len())];
    let Some(&middle_bin) = reference_bins.get(reference_bins.len() / 2) else { return Rates::default() };
    let rates = compute_rates(&reference_bins.iter().map(|bin| rows[*bin]).collect::<Vec<_>>());
    let reuse = rates.reuse * (get_bin_center(bin) / get_bin_center(middle_bin)).max(1.0).powf(exponent);
    let reduction = rates.reuse - reuse;
    Rates {
        reuse,
        departure: rates.departure - reduction,
        byte_departure: rates.byte_departure * (1.0 - divide_or_default(reduction, rates.departure, 0.0)),
    }
}

/// Propagates `entry_rate` to the end of a bin, adding `arrival_rate` at its midpoint. Returns the amount in the bin.
fn propagate_rate(entry_rate: &mut f64, arrival_rate: f64, departure_rate: f64, width: f64) -> f64 {
    let get_dwell_seconds =
        |seconds: f64| divide_or_default(-(-departure_rate * seconds).exp_m1(), departure_rate, seconds);
    let amount = *entry_rate * get_dwell_seconds(width) + arrival_rate * get_dwell_seconds(width / 2.0);
    *entry_rate = *entry_rate * (-departure_rate * width).exp() + arrival_rate * (-departure_rate * width / 2.0).exp();
    amount
}

/// One state per bin boundary. Past the boundary, the share of keys that is kept falls exponentially with age.
fn compute_states(bins: &[AgeBin]) -> Vec<CacheState> {
    let widths: Vec<f64> = (0..bins.len()).map(get_bin_width).collect();
    let (mut states, mut recent, mut recent_keys) = (Vec::new(), CacheState::default(), 0.0);
    let mut time_constant = 1.0;
    for (index, bin) in bins.iter().enumerate() {
        if index == FIRST_OBSERVABLE_BIN || (index > FIRST_OBSERVABLE_BIN && bins[index - 1].keys > 0.0) {
            let (older_bins, older_widths) = (&bins[index..], &widths[index..]);
            let kept_keys = recent_keys * EVICTABLE_SHARE / (1.0 - EVICTABLE_SHARE);
            if older_bins.iter().map(|bin| bin.keys).sum::<f64>() > kept_keys {
                time_constant = solve_time_constant(older_bins, older_widths, kept_keys, time_constant);
                let mut state = CacheState { eviction_age: get_bin_start(index), recent_size: recent.size, ..recent };
                for (bin, share) in older_bins.iter().zip(list_kept_shares(older_widths, time_constant)) {
                    state.add_bin(bin, share);
                }
                states.push(state);
                if state.size > MAX_SIZE {
                    return states;
                }
            }
        }
        recent.add_bin(bin, 1.0);
        recent_keys += bin.keys;
    }
    let oldest_bin = bins.iter().rposition(|bin| bin.keys > 0.0).unwrap_or(0);
    states.push(CacheState { eviction_age: get_bin_start(oldest_bin + 1), recent_size: recent.size, ..recent });
    states
}

/// The mean of exp(-age / `time_constant`) over consecutive bins of `widths`, until it is negligible.
fn list_kept_shares(widths: &[f64], time_constant: f64) -> impl Iterator<Item = f64> {
    widths.iter().scan(1.0, move |start_share: &mut f64, width| {
        let loss = -(-width / time_constant).exp_m1() * *start_share;
        (*start_share > 1e-4).then(|| {
            *start_share -= loss;
            loss * time_constant / width
        })
    })
}

fn count_kept_keys(bins: &[AgeBin], widths: &[f64], time_constant: f64) -> f64 {
    bins.iter().zip(list_kept_shares(widths, time_constant)).map(|(bin, share)| bin.keys * share).sum()
}

/// Finds the time constant at which `kept_keys` of the keys in `bins` are kept. Their logarithms are nearly linear in
/// each other, so secant steps from `initial_guess` converge quickly. Bisection is the fallback.
fn solve_time_constant(bins: &[AgeBin], widths: &[f64], kept_keys: f64, initial_guess: f64) -> f64 {
    let (mut low, mut high) = (-8.0_f64, 24.0_f64);
    let (mut estimate, mut previous) = (initial_guess.ln(), None::<(f64, f64)>);
    for step_count in 0..MAX_SECANT_STEPS + MAX_BISECTION_STEPS {
        let error = (count_kept_keys(bins, widths, estimate.exp()) / kept_keys).ln();
        if error.abs() < KEPT_KEYS_TOLERANCE {
            break;
        }
        *(if error < 0.0 { &mut low } else { &mut high }) = estimate;
        let slope =
            previous.map_or(1.0, |(last_estimate, last_error)| (error - last_error) / (estimate - last_estimate));
        previous = Some((estimate, error));
        let secant_estimate = estimate - error / slope;
        let is_usable = step_count < MAX_SECANT_STEPS && low < secant_estimate && secant_estimate < high;
        estimate = if is_usable { secant_estimate } else { low.midpoint(high) };
    }
    estimate.exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_constant_keeps_the_given_key_count_from_any_initial_guess() {
        let widths: Vec<f64> = (0..100).map(get_bin_width).collect();
        // Every bin has keys, then every 7th, then only the last.
        for period in [1, 7, 100] {
            let create_bin = |number: usize| AgeBin {
                keys: if number.is_multiple_of(period) { 1000.0 } else { 0.0 },
                ..AgeBin::default()
            };
            let bins: Vec<_> = (1..=widths.len()).map(create_bin).collect();
            let key_count: f64 = bins.iter().map(|bin| bin.keys).sum();
            for kept_keys in [0.0, 0.01, 0.5, 0.99].map(|share| share * key_count) {
                for initial_guess in [0.001, 1.0, 1e10] {
                    let time_constant = solve_time_constant(&bins, &widths, kept_keys, initial_guess);
                    let error = count_kept_keys(&bins, &widths, time_constant) - kept_keys;
                    // The smallest time constant keeps a fraction of one key.
                    let tolerance = if kept_keys > 0.0 { 0.002 * kept_keys } else { 1.0 };
                    assert!(error.abs() <= tolerance, "{period}, {kept_keys}, {initial_guess}: {error}");
                }
            }
        }
    }
}
