//! Consecutive polls with excess misses, from the test's score reaching `EPISODE_START_SCORE` until it returns to zero.

use super::{MissBaseline, MissLevel};
use crate::evidence::{CapturedMisses, LostKeys, MissShares};
use crate::measure::{ReadCounts, ReadWindow};
use crate::parameters::detection::*;
use crate::parameters::evidence::CONTINUOUS_CAPTURE_SECONDS;

pub struct Episode {
    pub started_at: f64,
    /// When it started, or when its misses last had a step increase.
    pub changed_at: f64,
    /// The interval of that change, and those after it.
    initial_counts: ReadCounts,
    window: ReadWindow,
    /// The level over up to `WINDOW_SECONDS`, and over `RECENT_SECONDS`.
    pub sustained: MissLevel,
    pub recent: MissLevel,
    /// The extra misses since `changed_at`.
    pub extra_miss_count: f64,
    /// Whether the test's score has reached `ALARM_SCORE`.
    pub has_alarmed: bool,
    /// Whether the misses have been over the alert multiple.
    pub has_exceeded_threshold: bool,
    pub captured: Option<CapturedMisses>,
    /// The evidence that replaces `captured` where MONITOR is unavailable.
    pub miss_shares: Option<Box<MissShares>>,
    pub lost_keys: Option<Box<LostKeys>>,
}

impl Episode {
    pub fn new(now_seconds: f64, counts: ReadCounts, level: MissLevel) -> Self {
        Self {
            started_at: now_seconds,
            changed_at: now_seconds,
            initial_counts: counts,
            window: ReadWindow::default(),
            sustained: level,
            recent: level,
            extra_miss_count: level.get_extra_count(),
            has_alarmed: false,
            has_exceeded_threshold: false,
            captured: None,
            miss_shares: None,
            lost_keys: None,
        }
    }

    pub fn extend(&mut self, now_seconds: f64, counts: ReadCounts, baseline: MissBaseline) {
        let level = baseline.measure(&counts);
        if !self.is_new(now_seconds) && self.is_step_increase(&level) {
            let Self { started_at, has_alarmed, has_exceeded_threshold, .. } = *self;
            *self = Self { started_at, has_alarmed, has_exceeded_threshold, ..Self::new(now_seconds, counts, level) };
            return;
        }
        self.window.push(counts);
        let measure_latest = |seconds| {
            let sum = self.window.sum_latest(seconds).unwrap_or(counts);
            let is_sufficient = sum.seconds >= MIN_LEVEL_SECONDS || sum.reads >= MIN_LEVEL_READS;
            baseline.measure(&if is_sufficient { sum } else { sum.add(self.initial_counts) })
        };
        (self.sustained, self.recent) = (measure_latest(WINDOW_SECONDS), measure_latest(RECENT_SECONDS));
        let multiple = self.sustained.unfilled.map_or(0.0, |(_, multiple)| multiple).max(self.sustained.get_multiple());
        self.has_exceeded_threshold |= self.has_alarmed && multiple > baseline.limits.alert;
        self.extra_miss_count += level.get_extra_count();
    }

    fn is_step_increase(&self, level: &MissLevel) -> bool {
        let baseline = &level.baseline;
        let variance = baseline.dispersion.get_factor() * level.miss_rate / level.seconds;
        let margin = (STEP_CHANGE_DEVIATIONS * variance.sqrt()).max(baseline.limits.harm);
        // The extra misses of one cause grow in proportion to the traffic.
        let traffic_growth =
            (level.read_rate - level.extra_rate) / (self.sustained.read_rate - self.sustained.extra_rate).max(1.0);
        let expected_rate = traffic_growth.max(1.0) * self.sustained.extra_rate.max(self.recent.extra_rate);
        level.extra_rate > STEP_CHANGE_FACTOR * expected_rate + margin
    }

    pub fn get_initial_counts(&self) -> &ReadCounts {
        &self.initial_counts
    }

    pub fn get_age(&self, now_seconds: f64) -> f64 {
        now_seconds - self.changed_at
    }

    pub fn is_new(&self, now_seconds: f64) -> bool {
        self.get_age(now_seconds) < CONTINUOUS_CAPTURE_SECONDS
    }

    /// Whether the test has alarmed, a second poll has seen the change too, and the excess has not ended since.
    pub fn is_ongoing(&self, now_seconds: f64) -> bool {
        self.has_alarmed
            && self.get_age(now_seconds) > 0.0
            && self.sustained.extra_rate > 0.0
            && self.recent.extra_rate >= MIN_ONGOING_SHARE * self.sustained.extra_rate
    }
}
