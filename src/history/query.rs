//! The window of a history query, and its response.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::record::{MinuteRecord, Point, SummaryRecord};
use crate::model::{Signal, Time, Unit};

const MAX_WINDOW_SECONDS: i64 = 31 * 86_400;
const MAX_POINTS: i64 = 960;
/// Each step is a multiple of one table's resolution.
const STEP_SECONDS: [i64; 11] = [1, 2, 5, 60, 120, 180, 300, 900, 1800, 2700, 3600];

/// In seconds since the epoch, both ends included.
#[derive(Clone, Copy)]
pub struct Window {
    pub from: i64,
    pub to: i64,
}

impl Window {
    pub fn new(from: Time, to: Time) -> Result<Self, &'static str> {
        let [from, to] = [from, to].map(|time| time.as_millis().div_euclid(1000));
        let is_valid = from >= 0 && (0..=MAX_WINDOW_SECONDS).contains(&(to - from));
        is_valid.then_some(Self { from, to }).ok_or("expected `from` before `to`, and at most 31 days before")
    }

    /// The smallest step of at least `min_step_seconds` that yields at most `MAX_POINTS` points.
    pub fn select_step(self, min_step_seconds: i64) -> i64 {
        STEP_SECONDS
            .into_iter()
            .find(|step| *step >= min_step_seconds && (self.to - self.from) / step < MAX_POINTS)
            .unwrap_or(3600)
    }
}

/// Accumulates points at a fixed `step`, in seconds.
pub struct PointGrid {
    from: i64,
    step: i64,
    points: Vec<[Option<Point>; Signal::VARIANTS.len()]>,
}

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Past")]
pub struct HistoryResponse {
    /// The start of the first step.
    pub from: Time,
    /// The smallest retained step that yields under 1,000 points.
    pub step_seconds: i64,
    /// The signals that have at least one value.
    pub signals: BTreeMap<Signal, Series>,
    pub periods: Vec<PeriodSpan>,
    /// The error, if part of the history is unavailable.
    pub error: Option<String>,
}

/// The span in which a period was active, to the minute. An active period ends at the current time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Spell")]
pub struct PeriodSpan {
    pub name: String,
    pub start: Time,
    pub end: Time,
    /// Empty if the period applies to all caches.
    pub caches: Vec<String>,
}

/// An entry for each step, null where there was no value.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Series {
    pub unit: Unit,
    pub mean: Vec<Option<f32>>,
    /// The maximum per-second value. Absent when the step is 1 second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak: Option<Vec<Option<f32>>>,
    pub usual: Vec<Option<f32>>,
    pub fluctuation: Vec<Option<f32>>,
}

impl PointGrid {
    pub fn new(window: Window, step: i64) -> Self {
        let from = window.from - window.from % step;
        Self { from, step, points: vec![Default::default(); ((window.to - from) / step + 1) as usize] }
    }

    /// The first minute of each row that overlaps the grid.
    pub fn list_row_minutes(&self, minutes_per_row: i64) -> impl Iterator<Item = i64> + use<> {
        let end = self.from + self.step * self.points.len() as i64 - 1;
        RangeInclusive::new(self.from / 60 / minutes_per_row, end / 60 / minutes_per_row)
            .map(move |row| row * minutes_per_row)
    }

    pub fn add_minute(&mut self, minute: i64, record: &MinuteRecord) {
        for second in 0..60 {
            self.add_points(minute * 60 + second as i64, |signal| record.get_point(signal, second));
        }
    }

    pub fn add_summary(&mut self, minute: i64, summary: &SummaryRecord) {
        self.add_points(minute * 60, |signal| summary.get_point(signal));
    }

    fn add_points(&mut self, epoch_second: i64, get_point: impl Fn(Signal) -> Option<Point>) {
        let index = usize::try_from((epoch_second - self.from).div_euclid(self.step)).ok();
        let slots = index.and_then(|index| self.points.get_mut(index)).into_iter().flatten();
        for (slot, &signal) in slots.zip(Signal::VARIANTS) {
            *slot = slot.take().into_iter().chain(get_point(signal)).reduce(Point::merge);
        }
    }

    pub fn into_response(self, periods: Vec<PeriodSpan>, error: Option<String>) -> HistoryResponse {
        let has_values = |signal: &&Signal| self.points.iter().any(|step| step[**signal as usize].is_some());
        let signals = Signal::VARIANTS.iter().filter(has_values).map(|&signal| {
            let collect_column = |get_field: fn(Point) -> Option<f32>| {
                self.points
                    .iter()
                    .map(|step| step[signal as usize].and_then(get_field).map(round_to_four_digits))
                    .collect()
            };
            let series = Series {
                unit: signal.get_unit(),
                mean: collect_column(|point| Some(point.mean)),
                peak: (self.step > 1).then(|| collect_column(|point| Some(point.peak))),
                usual: collect_column(|point| Some(point.baseline?.0)),
                fluctuation: collect_column(|point| Some(point.baseline?.1)),
            };
            (signal, series)
        });
        HistoryResponse {
            from: Time::from_millis(self.from * 1000),
            step_seconds: self.step,
            signals: signals.collect(),
            periods,
            error,
        }
    }
}

/// Equivalent to `text::round_significant`, whose string conversion is too slow for the 50,000 numbers of a response.
pub fn round_to_four_digits(value: f32) -> f32 {
    let scale = 10_f64.powi(3 - value.max(1e-12).log10().floor() as i32);
    ((f64::from(value) * scale).round() / scale) as f32
}
