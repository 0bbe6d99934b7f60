//! Confidence bounds on a sampled share.

/// One end of the Wilson score interval of `share`: the lower one for negative `deviations`.
pub fn compute_wilson_bound(share: f64, sample_size: f64, deviations: f64) -> f64 {
    let (share, sample_size, squared) = (share.clamp(0.0, 1.0), sample_size.max(1e-9), deviations * deviations);
    let margin = deviations * (share * (1.0 - share) * sample_size + squared / 4.0).sqrt();
    (share * sample_size + squared / 2.0 + margin) / (sample_size + squared)
}
