//! The effect of another TTL on a prefix whose keys are filled on a miss, and expire before they are evicted.
//!
//! A key that is read at rate r with TTL L misses r / (1 + r × L) times a second. The distribution of r is fitted to
//! the sampled ages: a key is older than t if it was filled before then, and has not been read since.

use serde::{Deserialize, Serialize};

use crate::age_bins::{find_bin, get_bin_start};

const MIN_SAMPLES: f64 = 500.0;
/// Shorter TTLs are too close to the LRU clock's resolution.
const MIN_TTL_SECONDS: f64 = 8.0;
/// With one TTL in a steady state, the remaining TTLs are uniform. This is the accepted distance from that.
const MAX_UNIFORM_DISTANCE: f64 = 0.1;
/// The fitted values of r × L.
const READS_PER_TTL: [f64; 12] = [0.0, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0, 4096.0];
const FIT_ITERATIONS: usize = 400;

/// The sampled keys of one prefix that have a TTL.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TtlSamples {
    pub count: f64,
    pub bytes: f64,
    remaining_seconds: f64,
    /// Per bin, the number of keys with that age, and with that remaining TTL.
    histogram: Vec<(f32, f32)>,
}

pub struct TtlModel {
    pub ttl_seconds: f64,
    /// The share of resident keys at each of `READS_PER_TTL`.
    shares: [f64; READS_PER_TTL.len()],
}

impl TtlSamples {
    pub fn add_sample(&mut self, bytes: f64, age: f64, remaining_seconds: f64) {
        let (age_bin, remaining_bin) = (find_bin(age), find_bin(remaining_seconds));
        self.histogram.resize(self.histogram.len().max(age_bin.max(remaining_bin) + 1), (0.0, 0.0));
        self.histogram[age_bin].0 += 1.0;
        self.histogram[remaining_bin].1 += 1.0;
        self.count += 1.0;
        self.bytes += bytes;
        self.remaining_seconds += remaining_seconds;
    }

    pub fn scale_counts(&mut self, factor: f64) {
        for sum in [&mut self.count, &mut self.bytes, &mut self.remaining_seconds] {
            *sum *= factor;
        }
        self.histogram.iter_mut().for_each(|counts| *counts = (counts.0 * factor as f32, counts.1 * factor as f32));
    }

    /// `None` if there are too few samples, or the TTLs are mixed, sliding, or not in a steady state.
    pub fn fit_model(&self) -> Option<TtlModel> {
        let ttl_seconds = 2.0 * self.remaining_seconds / self.count;
        if self.count < MIN_SAMPLES || ttl_seconds < MIN_TTL_SECONDS {
            return None;
        }
        // In a steady state, the time since the fill has the same distribution as the remaining TTL.
        let mut filled_before = vec![0.0; self.histogram.len() + 1];
        for (bin, (_, remaining_count)) in self.histogram.iter().enumerate().rev() {
            filled_before[bin] = filled_before[bin + 1] + f64::from(*remaining_count) / self.count;
        }
        let get_ttl_share = |bin| get_bin_start(bin) / ttl_seconds;
        let is_uniform =
            |(bin, share): (usize, &f64)| (share - (1.0 - get_ttl_share(bin)).max(0.0)).abs() <= MAX_UNIFORM_DISTANCE;
        if !filled_before.iter().enumerate().all(is_uniform) {
            return None;
        }
        let get_survival = |bin: usize, reads: f64| filled_before[bin] * (-reads * get_ttl_share(bin)).exp();
        let list_likelihoods = |bin| READS_PER_TTL.map(|reads| get_survival(bin, reads) - get_survival(bin + 1, reads));
        let bins: Vec<_> = self
            .histogram
            .iter()
            .enumerate()
            .map(|(bin, (count, _))| (f64::from(*count), list_likelihoods(bin)))
            .collect();

        // Expectation maximization.
        let mut shares = [1.0 / READS_PER_TTL.len() as f64; READS_PER_TTL.len()];
        for _ in 0..FIT_ITERATIONS {
            let mut counts = [0.0; READS_PER_TTL.len()];
            for (count, likelihoods) in &bins {
                let weights: [f64; READS_PER_TTL.len()] =
                    std::array::from_fn(|index| shares[index] * likelihoods[index]);
                let scale = count / weights.iter().sum::<f64>().max(1e-100);
                counts.iter_mut().zip(weights).for_each(|(count, weight)| *count += scale * weight);
            }
            let total_count: f64 = counts.iter().sum();
            shares = counts.map(|count| count / total_count);
        }
        shares.iter().all(|share| share.is_finite()).then_some(TtlModel { ttl_seconds, shares })
    }
}

impl TtlModel {
    /// The misses at `ttl_seconds`, as a multiple of the present ones.
    pub fn estimate_miss_multiple(&self, ttl_seconds: f64) -> f64 {
        let ttl_multiple = ttl_seconds / self.ttl_seconds;
        let shares = self.shares.iter().zip(READS_PER_TTL);
        shares.map(|(share, reads)| share * (1.0 + reads) / (1.0 + reads * ttl_multiple)).sum()
    }
}
