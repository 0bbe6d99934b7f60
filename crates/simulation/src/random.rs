//! Seeded probability distributions. Counts are whole numbers of type `f64`, as the server's counters are.

/// From this mean up, a count is drawn from its normal approximation.
const MIN_NORMAL_MEAN: f64 = 25.0;

pub struct Random(fastrand::Rng);

impl Random {
    pub fn from_seed(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(mix_bits(seed)))
    }

    pub fn draw_uniform(&mut self, min: f64, max: f64) -> f64 {
        min + (max - min) * self.0.f64()
    }

    pub fn draw_log_uniform(&mut self, min: f64, max: f64) -> f64 {
        self.draw_uniform(min.ln(), max.ln()).exp()
    }

    pub fn draw_integer(&mut self, range: impl std::ops::RangeBounds<u64>) -> u64 {
        self.0.u64(range)
    }

    pub fn draw_bool(&mut self, probability: f64) -> bool {
        self.0.f64() < probability
    }

    pub fn draw_element<T: Copy>(&mut self, elements: &[T]) -> T {
        elements[self.0.usize(..elements.len())]
    }

    pub fn draw_exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.0.f64()).ln()
    }

    /// Mean 0 and variance 1, by Marsaglia's polar method.
    pub fn draw_normal(&mut self) -> f64 {
        loop {
            let (x, y) = (self.draw_uniform(-1.0, 1.0), self.draw_uniform(-1.0, 1.0));
            let square = x * x + y * y;
            if square > 0.0 && square < 1.0 {
                return x * (-2.0 * square.ln() / square).sqrt();
            }
        }
    }

    pub fn draw_normal_count(&mut self, mean: f64, variance: f64) -> f64 {
        (mean + variance.sqrt() * self.draw_normal()).round().max(0.0)
    }

    pub fn draw_poisson(&mut self, mean: f64) -> f64 {
        if mean >= MIN_NORMAL_MEAN {
            self.draw_normal_count(mean, mean)
        } else if mean > 0.0 {
            self.invert_distribution((-mean).exp(), |count| mean / count)
        } else {
            0.0
        }
    }

    pub fn draw_binomial(&mut self, trials: f64, probability: f64) -> f64 {
        if trials <= 0.0 || probability <= 0.0 {
            0.0
        } else if probability > 0.5 {
            trials - self.draw_binomial(trials, 1.0 - probability)
        } else if trials * probability >= MIN_NORMAL_MEAN {
            self.draw_normal_count(trials * probability, trials * probability * (1.0 - probability)).min(trials)
        } else {
            let odds = probability / (1.0 - probability);
            let zero_mass = (1.0 - probability).powf(trials);
            self.invert_distribution(zero_mass, |count| odds * (trials + 1.0 - count) / count).min(trials)
        }
    }

    /// Rounds up or down so that the expected result is `value`.
    pub fn round_stochastically(&mut self, value: f64) -> f64 {
        (value + self.0.f64()).floor()
    }

    /// `get_ratio(count)` is the probability of `count` over that of `count - 1`.
    fn invert_distribution(&mut self, zero_mass: f64, get_ratio: impl Fn(f64) -> f64) -> f64 {
        let (mut count, mut mass, mut remainder) = (0.0, zero_mass, self.0.f64());
        while remainder > mass && mass > 0.0 {
            remainder -= mass;
            count += 1.0;
            mass *= get_ratio(count);
        }
        count
    }
}

/// SplitMix64's output function.
pub fn mix_bits(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A number in `0..1` that depends only on `value`.
pub fn hash_to_fraction(value: u64) -> f64 {
    (mix_bits(value) >> 11) as f64 / (1u64 << 53) as f64
}
