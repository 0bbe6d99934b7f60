//! The baseline value and fluctuation of one signal. `docs/baselines.md` explains the method.
//!
//! usual = level + adopted shift + seasonal offset; fluctuation = the maximum of four components. Incidents, jobs and
//! periods change neither the level nor the deviation. Each sample takes constant time, at any sample interval.

mod days;
mod seasonal_forecast;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::calendar::{DEFAULT_LIMITS, EvaluationContext};
use cachewarden_model::{BaselineEstimate, LocalTime};
use days::{Days, Hour};
use seasonal_forecast::SeasonalForecast;

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;

/// An estimate needs this many samples, and no later sample has a larger weight than one of them.
const WARM_UP_SAMPLES: u32 = 20;
/// The averaging window as a fraction of the baseline's age: a new baseline quickly discards unrepresentative first
/// samples, and an old one does not track a gradual degradation.
const WINDOW_AGE_RATIO: f64 = 0.1;
const MIN_WINDOW_SECONDS: f64 = 900.0;
const LEVEL_WINDOW_SECONDS: f64 = DAY;
const DEVIATION_WINDOW_SECONDS: f64 = 7.0 * DAY;
/// The largest harmless deviation of two weeks maps to this multiple: above `watch`, but below `alert`.
const MAX_DEVIATION_MULTIPLE: f64 = 4.0;
/// An hour with fewer samples has no meaningful extremes, and the deviation already covers its values.
const MIN_SAMPLES_FOR_EXTREMES: u32 = 4;
/// A job's recurring peak maps to this multiple, so the job pages when its peak doubles.
const JOB_MULTIPLE: f64 = 2.5;
/// Seconds until an excursion is adopted as the baseline: long if it pages or belongs to a job, short if harmless.
const LONG_ADOPTION_DELAY: f64 = 3.0 * HOUR;
const SHORT_ADOPTION_DELAY: f64 = 900.0;
/// An interval that exceeds this multiple of the previous one contains a gap or a clock step.
const MAX_INTERVAL_RATIO: f64 = 3.0;
/// For this long after a shift is adopted, a return to the former level is a recovery. It covers a weekend.
const SHIFT_REVERSAL_SECONDS: f64 = 3.0 * DAY;

/// The deviations above and below the baseline value.
type Deviations = [f64; 2];
const ABOVE: usize = 0;

fn get_side_index(residual: f64) -> usize {
    usize::from(residual < 0.0)
}

/// The diagnosis's classification of a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObservationClass {
    Harmless,
    /// It pages, but its harm is unknown. It raises the fluctuation only as much as a harmless value would.
    UnknownHarm,
    /// It belongs to an episode that has not paged. It is not learned, and is adopted as a harmless value would be.
    InEpisode,
    /// It belongs to an incident, and is adopted if it lasts.
    Harmful,
    /// It belongs to an incident that has paged. Only [`Baseline::accept_level`] adopts it.
    Paging,
}

/// A value to be learned.
#[derive(Clone, Copy)]
pub struct Observation {
    pub value: f64,
    /// The sampling error: large for a ratio over few reads, and zero for most signals.
    pub standard_error: f64,
    pub class: ObservationClass,
}

impl Observation {
    pub fn exact(value: f64, class: ObservationClass) -> Self {
        Self { value, standard_error: 0.0, class }
    }
}

/// An interval during which the signal deviates from the baseline.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Excursion {
    seconds: f64,
    #[serde(rename = "patience")]
    adoption_delay: f64,
    /// The moving average of the deviation over the last minutes.
    distance: f64,
}

/// The components whose maximum is the fluctuation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FluctuationComponents {
    pub deviation: f64,
    #[serde(rename = "reach")]
    pub max_deviation: f64,
    pub job: f64,
    pub floor: f64,
}

impl FluctuationComponents {
    pub fn get_largest_name(self) -> &'static str {
        let named_components =
            [(self.job, "job"), (self.max_deviation, "reach"), (self.deviation, "deviation"), (self.floor, "floor")];
        named_components.into_iter().max_by(|left, right| left.0.total_cmp(&right.0)).map_or("", |(_, name)| name)
    }

    fn get_max_without_job(self) -> f64 {
        self.deviation.max(self.max_deviation).max(self.floor)
    }

    fn get_fluctuation(self) -> f64 {
        self.get_max_without_job().max(self.job)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    samples: u32,
    /// Seconds of learning, without gaps and periods.
    age: f64,
    /// The timestamp of the latest value, in seconds.
    latest: Option<f64>,
    /// The time between the last two values.
    #[serde(default)]
    interval_seconds: f64,
    level: f64,
    variance: f64,
    shift: f64,
    /// The age at which the shift becomes part of the level.
    shift_until: f64,
    #[serde(rename = "absence")]
    excursion: Option<Excursion>,
    /// The baseline was not warm when the current period began, so it has to learn from the period.
    #[serde(rename = "born_in_period")]
    started_in_period: bool,
    hour: Hour,
    /// The elapsed fraction of the hour, from 0 to 1.
    progress: f64,
    #[serde(rename = "outlook")]
    forecast: SeasonalForecast,
    days: Days,
}

impl Baseline {
    pub fn is_empty(&self) -> bool {
        self.latest.is_none() && self.age == 0.0
    }

    fn is_warm(&self) -> bool {
        self.samples >= WARM_UP_SAMPLES
    }

    /// Ends the warm-up early, if there are at least `min_sample_count` samples.
    pub fn end_warm_up(&mut self, min_sample_count: u32) {
        if self.samples >= min_sample_count {
            self.samples = self.samples.max(WARM_UP_SAMPLES);
        }
    }

    /// The number of complete days in the daily seasonality.
    pub fn count_complete_days(&self) -> usize {
        self.days.count_complete_days(self.hour.number)
    }

    /// Advances to the time of `evaluation`, and returns the estimate for upward deviations; `None` while warming up.
    /// `min_fluctuation` maps a baseline value to its minimum fluctuation.
    pub fn compute_estimate(
        &mut self,
        evaluation: &EvaluationContext,
        value: Option<f64>,
        min_fluctuation: impl Fn(f64) -> f64,
    ) -> Option<BaselineEstimate> {
        self.advance_to(evaluation.local);
        let usual = value
            .and_then(|value| self.find_pre_shift_level(value, &min_fluctuation))
            .unwrap_or_else(|| self.get_usual());
        self.is_warm().then(|| BaselineEstimate {
            usual,
            fluctuation: self.compute_components(ABOVE, min_fluctuation(usual)).get_fluctuation(),
        })
    }

    /// The fluctuation for values below `usual`.
    pub fn get_lower_fluctuation(&self, usual: f64, min_fluctuation: impl Fn(f64) -> f64) -> f64 {
        self.compute_components(1 - ABOVE, min_fluctuation(usual)).get_fluctuation()
    }

    pub fn get_components(&self, min_fluctuation: impl Fn(f64) -> f64) -> Option<FluctuationComponents> {
        self.is_warm().then(|| self.compute_components(ABOVE, min_fluctuation(self.get_usual())))
    }

    fn get_usual(&self) -> f64 {
        self.level + self.shift + self.forecast.get_seasonal_offset(self.progress)
    }

    fn compute_components(&self, side: usize, floor: f64) -> FluctuationComponents {
        FluctuationComponents {
            deviation: self.variance.sqrt(),
            max_deviation: self.forecast.max_deviation[side] / MAX_DEVIATION_MULTIPLE,
            job: self.forecast.get_recurring_peak(self.progress, side) / JOB_MULTIPLE,
            floor,
        }
    }

    /// The baseline value before the adopted shift, if `value` has returned to it.
    fn find_pre_shift_level(&self, value: f64, min_fluctuation: impl Fn(f64) -> f64) -> Option<f64> {
        if self.shift == 0.0 {
            return None;
        }
        let pre_shift_level = self.get_usual() - self.shift;
        let tolerance = DEFAULT_LIMITS.alert
            * self
                .compute_components(get_side_index(value - pre_shift_level), min_fluctuation(pre_shift_level))
                .get_max_without_job();
        ((value - pre_shift_level).abs() < tolerance.min((value - self.get_usual()).abs())).then_some(pre_shift_level)
    }

    fn advance_to(&mut self, local: LocalTime) {
        let number = local.as_millis().div_euclid(LocalTime::HOUR_MILLIS);
        self.progress = local.as_millis().rem_euclid(LocalTime::HOUR_MILLIS) as f64 / LocalTime::HOUR_MILLIS as f64;
        if number == self.hour.number {
            return;
        }
        let mut completed_hour = std::mem::replace(&mut self.hour, Hour { number, ..Hour::default() });
        // Extremes in a baseline's first minutes reflect its warm-up, not the signal.
        if completed_hour.count < MIN_SAMPLES_FOR_EXTREMES || self.age < MIN_WINDOW_SECONDS {
            completed_hour.max_deviation = Deviations::default();
        }
        // A new baseline cannot distinguish a job from normal values. Later days exclude a job's hours, so this hour's
        // mean would be the only one recorded.
        if self.age <= LONG_ADOPTION_DELAY {
            completed_hour.count = 0;
        }
        if completed_hour.count > 0 || completed_hour.peak != Deviations::default() {
            self.days.record(&completed_hour);
        }
        if number == completed_hour.number + 1 {
            self.forecast.advance(&self.days, number);
        } else {
            self.forecast = SeasonalForecast::new(&self.days, number);
        }
    }

    /// Learns the value last passed to [`Self::compute_estimate`]. Returns true if it adopts a shift for which an
    /// incident may be open.
    pub fn learn(
        &mut self,
        evaluation: &EvaluationContext,
        observation: Observation,
        min_fluctuation: impl Fn(f64) -> f64,
    ) -> bool {
        let Observation { value, standard_error, class } = observation;
        // A gap or a clock step counts as at most an hour of learning time.
        let now = evaluation.time.as_seconds();
        let seconds = self.latest.replace(now).map_or(0.0, |latest| (now - latest).clamp(0.0, HOUR));
        let in_period = evaluation.get_period_name().is_some();
        self.started_in_period = in_period && (self.started_in_period || !self.is_warm());

        let pre_shift_level = self.find_pre_shift_level(value, &min_fluctuation);
        let usual = pre_shift_level.unwrap_or_else(|| self.get_usual());
        let (residual, side) = (value - usual, get_side_index(value - usual));
        let components = self.compute_components(side, min_fluctuation(usual));
        let limit = if self.is_warm() {
            DEFAULT_LIMITS.alert * components.get_max_without_job().max(standard_error)
        } else {
            f64::INFINITY
        };
        let is_outlier = residual.abs() > limit;
        let is_job = is_outlier && residual.abs() <= DEFAULT_LIMITS.alert * components.job && !in_period;
        let is_frozen = class != ObservationClass::Harmless || is_job;

        if !in_period {
            self.age += seconds;
        }
        if !in_period && self.is_warm() {
            let sampling_margin = DEFAULT_LIMITS.alert * standard_error;
            // An incident that lasts for days must not become a daily job.
            let is_prolonged = self.excursion.is_some_and(|excursion| excursion.seconds >= LONG_ADOPTION_DELAY);
            if !is_prolonged && (class != ObservationClass::InEpisode || is_job) {
                self.hour.peak[side] = self.hour.peak[side].max(residual.abs() - sampling_margin);
            }
            // An excursion raises the fluctuation once, regardless of its duration.
            let is_continuation = is_outlier && self.excursion.is_some_and(|excursion| excursion.seconds > 0.0);
            if matches!(class, ObservationClass::Harmless | ObservationClass::UnknownHarm)
                && !is_job
                && !is_continuation
            {
                self.hour.max_deviation[side] =
                    self.hour.max_deviation[side].max(residual.abs().min(limit) - sampling_margin);
            }
        }
        if !is_frozen && pre_shift_level.is_none() && (!in_period || self.started_in_period) {
            // Sampling noise at low read rates must not raise the fluctuation used at high read rates.
            let is_low_precision = self.is_warm() && standard_error > 2.0 * components.get_max_without_job();
            self.update_averages(residual.clamp(-limit, limit), seconds, in_period, is_low_precision);
        }
        if self.shift != 0.0 && self.age >= self.shift_until {
            self.level += std::mem::take(&mut self.shift);
        }

        let is_deviating = pre_shift_level.is_some() || (is_outlier && !in_period);
        let adoption_delay = match class {
            ObservationClass::Paging => Some(f64::MAX),
            ObservationClass::InEpisode if !is_job => Some(SHORT_ADOPTION_DELAY),
            _ if is_frozen => Some(LONG_ADOPTION_DELAY),
            _ => is_deviating.then_some(SHORT_ADOPTION_DELAY),
        };
        // A gap must not extend an excursion, or an incident of a few seconds would be adopted before it pages.
        let observed_seconds = seconds.min(MAX_INTERVAL_RATIO * std::mem::replace(&mut self.interval_seconds, seconds));
        self.update_excursion(value - self.get_usual(), observed_seconds, adoption_delay);
        let is_adoptable = |excursion: &mut Excursion| excursion.seconds >= excursion.adoption_delay;
        let Some(Excursion { distance, .. }) = self.excursion.take_if(is_adoptable) else { return false };
        self.shift = if pre_shift_level.is_some() && !is_frozen { 0.0 } else { self.shift + distance };
        self.shift_until = self.age + SHIFT_REVERSAL_SECONDS;
        is_frozen || (pre_shift_level.is_none() && distance > 0.0)
    }

    fn update_averages(&mut self, residual: f64, seconds: f64, in_period: bool, is_low_precision: bool) {
        if !in_period {
            self.hour.sum += self.get_usual() - self.shift + residual;
            self.hour.count += 1;
        }
        self.samples = self.samples.saturating_add(1);
        let uniform_weight = 1.0 / f64::from(self.samples);
        let get_weight = |max_window: f64| {
            let window = (WINDOW_AGE_RATIO * self.age).clamp(MIN_WINDOW_SECONDS, max_window);
            (seconds / window).min(1.0 / f64::from(WARM_UP_SAMPLES)).max(uniform_weight)
        };
        self.level += get_weight(LEVEL_WINDOW_SECONDS) * residual;
        if !is_low_precision {
            self.variance +=
                get_weight(DEVIATION_WINDOW_SECONDS) * ((1.0 - uniform_weight) * residual * residual - self.variance);
        }
    }

    /// `adoption_delay` is `None` for a value within the baseline range.
    fn update_excursion(&mut self, distance: f64, seconds: f64, adoption_delay: Option<f64>) {
        let Some(adoption_delay) = adoption_delay else {
            // The duration decays four times as fast as it grows, so that a shift near the threshold still accumulates.
            self.excursion.iter_mut().for_each(|excursion| excursion.seconds -= 4.0 * seconds);
            self.excursion.take_if(|excursion| excursion.seconds <= 0.0);
            return;
        };
        let Some(excursion) = &mut self.excursion else {
            self.excursion = Some(Excursion { seconds: 0.0, adoption_delay, distance });
            return;
        };
        excursion.seconds = (excursion.seconds + seconds).min(LONG_ADOPTION_DELAY);
        excursion.adoption_delay = excursion.adoption_delay.max(adoption_delay);
        excursion.distance += (distance - excursion.distance) * (3.0 * seconds / SHORT_ADOPTION_DELAY).min(1.0);
    }

    /// Shifts the baseline so that its current value is `value`.
    pub fn accept_level(&mut self, value: f64) {
        if !self.is_warm() {
            (self.level, self.samples) = (value, WARM_UP_SAMPLES);
        }
        self.shift += value - self.get_usual();
        (self.shift_until, self.excursion) = (self.age + SHIFT_REVERSAL_SECONDS, None);
    }

    /// Merges the days of `history`, learned from another source. The level and the deviation are kept, since that
    /// source has a longer sample interval and so underestimates the fluctuation.
    pub fn seed(&mut self, history: Self) {
        let usual = self.get_usual();
        self.days.merge_from(history.days);
        self.forecast = SeasonalForecast::new(&self.days, self.hour.number);
        self.level += usual - self.get_usual();
        self.age = self.age.max(history.age);
    }
}
